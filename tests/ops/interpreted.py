"""Triton's kernels against the reference. `test_triton.py` runs this file under the interpreter.

`assembly.py` teaches the interpreter our inline assembly and bf16, so that it runs the code that a GPU does.
"""

import itertools
from dataclasses import replace

import numpy
import pytest
import torch
import triton.language as tl

from maskwork.ops import OpShapes, T5RelativeBias, VocabShard, reference
from maskwork.ops.cases import Case, Cases, disagreement
from maskwork.ops.fused.attention import FusedAttention
from maskwork.ops.reference.activation import ACTIVATIONS
from maskwork.ops.row_column_statistics import find_problem
from maskwork.ops.slices import side_by_side
from maskwork.ops.triton import Backend, launching
from maskwork.ops.triton.attention import launches, xlnet_sorted
from maskwork.ops.triton.attention.launches import TILINGS, Tiling, TritonAttention, find_spans
from maskwork.ops.triton.attention.trials import checks
from maskwork.ops.triton.row_column_statistics import TritonRowColumnStatistics
from maskwork.ops.triton.rows import add_partial_sums
from tests.ops import assembly

TYPES = [torch.float32, torch.float16, torch.bfloat16]
assembly.add_assembly()
assembly.add_bf16()


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Fewer groups of XLNet's queries, in shorter runs, spare the interpreter hundreds of nearly empty programs."""
    monkeypatch.setattr(launching, "runs_assembly", lambda: True)
    monkeypatch.setattr(xlnet_sorted, "RUN", 128)
    monkeypatch.setattr(xlnet_sorted, "ALIGN", tl.constexpr(2))


def agree(case):
    assert disagreement(getattr(Backend(torch.device("cpu")), case.op), case) is None


@pytest.fixture
def nan_in_empty_tensors():
    """A kernel that lets unwritten scratch memory reach a result then fails."""
    torch.use_deterministic_algorithms(True)
    with numpy.errstate(invalid="ignore"):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize("terms", ["none", "offset", "relative", "segments"])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "pattern", "p", "dtype"),
    [
        (1, 1, 16, "full", 0.2, torch.float32),
        (37, 71, 24, "mixed", 0.2, torch.float32),
        (37, 71, 24, "mixed", 0.2, torch.bfloat16),
        (67, 99, 64, "causal", 0.0, torch.float16),
        (70, 70, 32, "packed", 0.2, torch.float32),
        (9, 67, 128, "mixed", 0.2, torch.float16),
        (9, 67, 256, "mixed", 0.2, torch.float16),
    ],
)
def test_attention(queries, keys, size, pattern, p, terms, dtype):
    agree(
        Cases(dtype=dtype).attention(2, queries, keys, 2 if size == 24 else 1, size, terms=terms, pattern=pattern, p=p)
    )


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize(
    ("queries", "keys", "group", "radius", "terms", "pattern", "dtype"),
    [
        (37, 71, 3, None, "none", "mixed", torch.float16),
        (37, 71, 1, 9, "none", "mixed", torch.float32),
        (1, 70, 2, 0, "none", "causal", torch.float32),
        (9, 20, 2, 5, "offset", "full", torch.float32),
        (9, 20, 2, 5, "segments", "packed", torch.float32),
    ],
)
def test_grouped_heads_and_windows(queries, keys, group, radius, terms, pattern, dtype):
    options = {"terms": terms, "pattern": pattern, "group": group, "radius": radius}
    agree(Cases(dtype=dtype).attention(2 if queries < 10 else 1, queries, keys, 2 * group, **options))


@pytest.mark.usefixtures("nan_in_empty_tensors")
def test_a_window_with_skipped_full_and_masked_tiles(monkeypatch):
    monkeypatch.setattr(launches, "NARROW_RADIUS", 8)
    case = Cases().attention(1, 90, 90, 2, pattern="full", p=0, group=2, radius=20)
    tiling = Tiling(16, 16, 4, 1)
    assert find_spans(case.arguments["visibility"], "key", tiling)["spans"][0, 3].tolist() == [1, 3, 4, 6]
    assert disagreement(FusedAttention(TritonAttention(tiling, tiling)).attention, case) is None


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize(
    ("length", "size", "norm", "queries", "dtype"),
    [
        (1, 16, False, None, torch.float32),
        (19, 24, True, None, torch.float16),
        (45, 128, True, 3, torch.float32),
        (5, 2, False, 9, torch.float16),
    ],
)
def test_rotary(length, size, norm, queries, dtype, monkeypatch):
    """90 tokens are six blocks of heads of 128, for two programs. The queries leave one of them nothing."""
    monkeypatch.setattr("maskwork.ops.triton.rotary.PROGRAMS", 16)
    case = Cases(dtype=dtype).rotary(2, length, 4, size, group=2, norm=norm, queries=queries)
    agree(case.with_main_grads() if dtype == torch.float16 else case)


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize(
    ("terms", "dtype"), [("none", torch.bfloat16), ("offset", torch.float16), ("segments", torch.float32)]
)
def test_the_plain_path(terms, dtype):
    cases = Cases(dtype=dtype)
    case = cases.projected(cases.attention(1, 67, 67, 1, terms=terms, radius=30), rotary=True, bias=True)
    assert disagreement(Backend(torch.device("cpu")).plain["attention"], case) is None


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize(
    ("size", "group", "pattern", "dtype"),
    [(16, 2, "full", torch.float32), (24, 1, "mixed", torch.float32), (256, 1, "causal", torch.bfloat16)],
)
def test_attention_rotates_and_sums_for_its_projection(size, group, pattern, dtype):
    """Full tiles give the keys past a row's end a gradient, which must not reach the bias."""
    cases = Cases(dtype=dtype)
    agree(cases.projected(cases.attention(2, 37, 37, 2, size, pattern=pattern, group=group), rotary=True, bias=True))


def test_attention_rotates_queries_that_are_other_tokens_than_the_keys():
    cases = Cases()
    agree(cases.projected(cases.attention(2, 5, 37), rotary=True, bias=True))


def test_rows_too_long_for_a_table_of_their_masks(monkeypatch):
    monkeypatch.setattr(launches, "MOST_KEYS_TABULATED", 70)
    case = Cases().attention(1, 37, 71, 1, radius=9)
    agree(case)
    assert not any(name[0] == "visible" for name in case.arguments["visibility"].derived)


@pytest.mark.usefixtures("nan_in_empty_tensors")
def test_xlnets_queries_in_all_their_groups(monkeypatch):
    monkeypatch.setattr(xlnet_sorted, "ALIGN", tl.constexpr(16))
    monkeypatch.setattr(xlnet_sorted, "RUN", 64)
    agree(Cases(dtype=torch.float16).attention(1, 20, 70, 1, terms="segments"))


@pytest.mark.usefixtures("nan_in_empty_tensors")
def test_xlnets_gradient_is_zero_in_a_hidden_tile_between_visible_ones(monkeypatch):
    """No query sees the second block of keys, so only the queries' spans hold it. A group fills several runs."""
    monkeypatch.setattr(xlnet_sorted, "RUN", 32)
    case = Cases().attention(1, 70, 90, 1, terms="segments", pattern="full")
    case.arguments["visibility"].key_document[:, 32:64] = -1
    tiling = Tiling(32, 16, 4, 1)
    assert disagreement(FusedAttention(TritonAttention(tiling, tiling)).attention, case) is None


def test_a_new_key_in_the_same_memory_draws_new_masks():
    cases = Cases()
    for case in (cases.dropout(3, 33), cases.activation(3, 33), cases.attention(1, 5, 9, 1)):
        op = getattr(Backend(torch.device("cpu")), case.op)
        [before] = case.call(op)
        case.arguments["drop"].key.fill_(7)
        assert not torch.equal(case.call(op)[0], before)
        agree(case)


@pytest.mark.parametrize("unused", [None, 0, 1])
def test_a_post_norm_adds_its_two_gradients(unused):
    case = replace(Cases().dropout_add_norm(7, 33, post_norm=True), unused_output=unused)
    agree(case)
    assert disagreement(Backend(torch.device("cpu")).plain["dropout_add_norm"], case) is None


def test_a_rotation_leaves_its_gradients_as_the_product_takes_them():
    cases = Cases()
    arguments = cases.rotary(heads=4, group=2).arguments
    case = Case("rotary", arguments | {"q": cases.floats(2, 4, 19, 16).transpose(1, 2)})
    agree(case)
    found = case.results(Backend(torch.device("cpu")).rotary)
    assert side_by_side([found[f"gradient of {name}"].view(38, -1) for name in "qkv"], 1) is not None


def tile_kinds(spans, blocks):
    """Spans [rows, own blocks, 4] written out as two masks [rows, own blocks, blocks]: not skipped, and full."""
    first, first_full, end_full, end = spans[..., None].unbind(2)
    block = torch.arange(blocks)
    return (block >= first) & (block < end), (block >= first_full) & (block < end_full)


@pytest.mark.parametrize("owner", ["query", "key"])
@pytest.mark.parametrize("pattern", ["full", "causal", "packed", "mixed"])
@pytest.mark.parametrize("radius", [None, 5, 70])
def test_spans_skip_only_hidden_tiles_and_leave_only_visible_ones_unmasked(radius, pattern, owner):
    """300 tokens in steps of 16 take the scan round its loop twice."""
    visibility = Cases().attention(1, 300, 300, 1, pattern=pattern, radius=radius).arguments["visibility"]
    visibility.query_document[:, 290:] = visibility.key_document[:, 290:] = -1
    seen = visibility.dense()[0] if owner == "query" else visibility.dense()[0].T
    tiles = [band.split(16, 1) for band in seen.split(64)]
    needed = torch.tensor([[bool(tile.any()) for tile in band] for band in tiles])
    whole = torch.tensor([[bool(tile.all()) for tile in band] for band in tiles])
    [visited], [full] = tile_kinds(find_spans(visibility, owner, Tiling(64, 16, 4, 1))["spans"], 19)
    assert visited[needed].all() and torch.equal(full, whole)
    assert pattern == "mixed" or torch.equal(visited, needed)


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize("terms", ["none", "offset", "segments"])
def test_skipped_full_and_masked_tiles_in_one_row(terms):
    """The second document's blocks have all three kinds, with masked tiles on both sides of the full ones."""
    case = Cases().attention(1, 107, 107, 1, terms=terms, pattern="causal")
    visibility = case.arguments["visibility"]
    visibility.query_document[:, 20:] = visibility.key_document[:, 20:] = 1
    forward, backward = Tiling(16, 16, 4, 1), Tiling(32, 16, 4, 1)
    assert find_spans(visibility, "query", backward)["spans"][0, 2].tolist() == [1, 2, 4, 6]
    assert find_spans(visibility, "key", backward)["spans"][0, 1].tolist() == [2, 4, 6, 7]
    assert disagreement(FusedAttention(TritonAttention(forward, backward)).attention, case) is None


@pytest.mark.parametrize("owner", ["query", "key"])
@pytest.mark.parametrize(("pattern", "radius"), [("copies", None), ("copies", 40), ("private", None)])
def test_private_keys_leave_two_spans_with_no_hidden_tile(pattern, radius, owner):
    visibility = Cases().attention(1, 250, 250, 1, pattern=pattern, radius=radius).arguments["visibility"]
    seen = visibility.dense()[0] if owner == "query" else visibility.dense()[0].T
    tiles = [band.split(16, 1) for band in seen.split(32)]
    needed = torch.tensor([[bool(tile.any()) for tile in band] for band in tiles])
    whole = torch.tensor([[bool(tile.all()) and tile.shape[1] == 16 for tile in band] for band in tiles])
    found = find_spans(visibility, owner, Tiling(32, 16, 4, 1))
    visited, full = (kinds.sum(0) for kinds in tile_kinds(torch.cat((found["spans"], found["second_spans"])), 16))
    assert visited.max() == 1 and visited[needed].all() and not full[~whole].any()
    if pattern == "copies":
        assert torch.equal(visited.bool(), needed) and torch.equal(full.any(1), whole.any(1))
        # The first keys have two runs of full tiles with no gap between them, and the second is masked in vain.
        assert owner == "key" or torch.equal(full.bool(), whole)


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("length", "pattern", "radius"), [(122, "copies", None), (70, "copies", 9), (37, "private", 20)]
)
def test_private_keys(length, pattern, radius, plain):
    case = Cases().attention(1 + (pattern == "private"), length, length, 1, pattern=pattern, radius=radius)
    kernels = TritonAttention(Tiling(16, 16, 4, 1), Tiling(32, 16, 4, 1), plain)
    assert disagreement(FusedAttention(kernels).attention, case) is None


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize("name", list(TILINGS)[1:])
@pytest.mark.parametrize("terms", ["offset", "segments"])
def test_the_other_tilings(name, terms):
    case = Cases(dtype=torch.float16).attention(1, 135, 135, 1, terms=terms, pattern="causal")
    assert disagreement(FusedAttention(TILINGS[name]).attention, case) is None


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize(("offsets", "zero"), [(1, 0), (2, 1), (33, 16), (257, 128), (40, 170)])
def test_t5_tables_of_any_length(offsets, zero):
    """Keys up to 200 away lie beyond both ends of the table, and of the margin of its copies."""
    cases = Cases(dtype=torch.float16)
    arguments = cases.attention(1, 24, 200, 1, pattern="full").arguments
    terms = T5RelativeBias(cases.floats(offsets, 1), torch.arange(offsets), zero, cases.integers(0, 200, 1, 24))
    agree(Case("attention", arguments | {"terms": terms}))


@pytest.mark.parametrize("terms", ["none", "segments"])
@pytest.mark.parametrize("fused", ["qkv", "kv"])
def test_views_of_one_product_are_read_in_place_and_get_one_gradient(fused, terms):
    cases = Cases()
    arguments = cases.attention(2, 19, 19, terms=terms).arguments
    product = cases.floats(2, 19, len(fused), 2, 16)
    case = Case("attention", arguments | dict(zip(fused, product.unbind(2), strict=True)))
    found = case.results(Backend(torch.device("cpu")).attention)
    torch.testing.assert_close(found, case.results(reference.attention), atol=1e-4, rtol=1e-4)
    gradients = [found[f"gradient of {name}"] for name in fused]
    assert [x.stride() for x in gradients] == [case.arguments[name].stride() for name in fused]
    assert [x.data_ptr() - gradients[0].data_ptr() for x in gradients] == [128 * n for n in range(len(fused))]


@pytest.mark.usefixtures("nan_in_empty_tensors")
def test_t5_sums_more_shares_of_its_gradient_than_it_loads_at_once():
    agree(Cases().attention(17, 3, 5, 1, terms="offset", pattern="full", p=0))


def test_heads_that_are_not_dense_and_a_table_changed_in_place():
    cases = Cases()
    arguments = cases.attention(1, 5, 9, terms="offset").arguments
    case = Case("attention", arguments | {"q": cases.floats(1, 2, 5, 16).transpose(1, 2)})
    agree(case)
    with torch.no_grad():
        arguments["terms"].table.neg_()
    agree(case)


def test_more_queries_than_keys():
    agree(Cases().attention(1, 70, 5, 1, terms="none", pattern="mixed"))


@pytest.mark.parametrize("kind", ["whole", "packed", "banded"])
def test_rows_with_a_pattern_before_any_choice(kind):
    for case in checks(kind, Cases(), OpShapes(heads=1, head_size=16, seq_len=33, windows=(4,))):
        agree(case)


@pytest.mark.parametrize("dtype", TYPES)
def test_rows(dtype, monkeypatch):
    monkeypatch.setattr("maskwork.ops.triton.rows.PROGRAMS", 3)
    cases = Cases(dtype=dtype)
    agree(cases.dropout(13, 33))
    for p, rms, bias in itertools.product((0, 0.2), (False, True), (False, True)):
        agree(cases.dropout_add(7, 33, p=p, bias=bias))
        agree(cases.norm(7, 33, rms=rms, bias=bias))
        agree(cases.dropout_add_norm(7, 33, p=p, rms=rms, bias=bias, norm_bias=bias))
    for kind, p, gate in itertools.product(ACTIVATIONS, (0, 0.2), (False, True)):
        agree(cases.activation(5, 131, kind=kind, p=p, bias=not gate, gate=gate))
    agree(cases.activation(101, 384))  # Each program takes several tiles of rows.


def test_the_gelu_of_16_bit_types_is_exact_but_for_their_rounding():
    x = torch.cat((torch.linspace(-9, 9, 4094), torch.tensor([-6e4, 6e4]))).half().view(16, -1).requires_grad_()
    exact = x.detach().double().requires_grad_()
    got, expected = Backend(torch.device("cpu")).activation(x, None, "gelu"), torch.nn.functional.gelu(exact)
    for out in (got, expected):
        out.backward(torch.ones_like(out))
    torch.testing.assert_close(got.double(), expected, rtol=2**-11, atol=3e-5)
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=2**-11, atol=1.2e-4)


@pytest.mark.usefixtures("nan_in_empty_tensors")
def test_the_gradients_of_vectors_add_to_their_fp32_totals(monkeypatch):
    """`add_partial_sums` takes 128 programs and 32 columns at once. A norm without biases leaves two totals out."""
    launched, launch = [], launching.launch
    monkeypatch.setattr(
        launching, "launch", lambda *given, **named: launched.append(given[0]) or launch(*given, **named)
    )
    cases = Cases(dtype=torch.float16)
    agree(cases.activation(131 * 32, 35, p=0).with_main_grads())
    agree(cases.dropout_add_norm(3, 35).with_main_grads())
    agree(cases.dropout_add_norm(3, 35, bias=False, norm_bias=False).with_main_grads())
    assert launched.count(add_partial_sums) == 3


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize("layout", ["halves", "swapped", "apart"])
def test_a_gate_is_read_in_place_if_it_follows_in_the_same_product(layout):
    cases = Cases()
    first, second = (half.requires_grad_() for half in cases.floats(5, 66).detach().chunk(2, 1))
    x, gate = {"halves": (first, second), "swapped": (second, first), "apart": (first, cases.floats(5, 33))}[layout]
    case = Case("activation", cases.activation(5, 33, kind="silu").arguments | {"x": x, "gate": gate})
    agree(case)
    found = case.results(Backend(torch.device("cpu")).activation)
    joined = side_by_side((found["gradient of x"], found["gradient of gate"]), 1)
    assert (joined is not None) == (layout == "halves")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("vocabulary", [5, 2500])
def test_loss(vocabulary, dtype):
    agree(Cases(dtype=dtype).linear_cross_entropy(7, 16, vocabulary, label_smoothing=0.1, z_loss=0.01))
    agree(Cases(dtype=dtype).linear_cross_entropy(7, 16, vocabulary, bias=False))
    padded = VocabShard(0, vocabulary - 1, None)
    agree(Cases(dtype=dtype).linear_cross_entropy(7, 16, vocabulary, vocab=padded, label_smoothing=0.1, unsmoothed=2))
    agree(Cases(dtype=dtype).linear_distillation(7, vocabulary, vocab=padded, label_smoothing=0.1))
    agree(Cases(dtype=dtype).linear_sample(7, vocabulary, padded))


@pytest.mark.usefixtures("nan_in_empty_tensors")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("batch", "steps", "cell", "projection", "clip"), [(3, 4, 21, 10, 0.7), (2, 1, 515, 513, None), (0, 2, 4, 4, 0.7)]
)
def test_lstm(batch, steps, cell, projection, clip, dtype):
    """Rows stop at different steps. A direction that no row of a micro-batch reads gives a batch of none."""
    agree(Cases(dtype=dtype).lstm(batch, steps, cell, projection, clip=clip))


@pytest.mark.usefixtures("nan_in_empty_tensors")
def test_the_lstms_clipping_lets_nan_through():
    case = Cases().lstm(1, 2)
    case.arguments["c0"].data.fill_(torch.nan)
    assert all(out.isnan().all() for out in case.call(Backend(torch.device("cpu")).lstm))


def test_the_loss_sums_its_biass_gradient_over_several_programs():
    case = Cases().linear_cross_entropy(70, 8, 21)
    agree(case)
    assert disagreement(Backend(torch.device("cpu")).plain["linear_cross_entropy"], case) is None


def test_the_row_and_column_statistics():
    assert find_problem(TritonRowColumnStatistics, torch.device("cpu")) is None
