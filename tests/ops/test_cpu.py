"""Each build of the C++ kernels against the reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskwork import ops
from maskwork.ops import cpu, reference
from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.cpu.library import usable_builds
from maskwork.ops.reference.activation import ACTIVATIONS

sizes = st.integers(1, 150)
types = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16])
rates = st.sampled_from([0.0, 0.3])


@pytest.fixture(scope="module", params=["avx512", "avx2", "portable"])
def backend(request):
    assert usable_builds(), "the C++ kernels are not built"
    if request.param not in usable_builds():
        pytest.skip(f"this CPU does not run {request.param}")
    return cpu.Backend(torch.device("cpu"), request.param, own_matmul=True)


def agree(backend, case):
    assert disagreement(getattr(backend, case.op), case) is None


@given(st.integers(0, 300), st.integers(1, 600), st.integers(1, 600), st.booleans())
def test_linear(backend, rows, inputs, outputs, bias):
    agree(backend, Cases().linear(rows, inputs, outputs, bias=bias))
    agree(backend, Cases().linears(rows, inputs, outputs, bias=bias))


@given(
    sizes,
    sizes,
    st.sampled_from([1, 7, 16, 64, 80]),
    st.sampled_from(["none", "offset", "relative", "segments"]),
    st.sampled_from(["full", "causal", "packed", "mixed"]),
    rates,
    types,
)
def test_attention(backend, queries, more_keys, size, terms, pattern, p, dtype):
    keys = queries + more_keys - 1
    agree(backend, Cases(dtype=dtype).attention(2, queries, keys, 2, size, terms=terms, pattern=pattern, p=p))


@given(
    sizes,
    sizes,
    st.sampled_from([1, 3]),
    st.none() | st.integers(0, 90),
    st.sampled_from(["none", "none", "offset", "segments"]),
    st.sampled_from(["full", "causal", "packed", "mixed"]),
    rates,
)
def test_grouped_heads_and_windows(backend, queries, more_keys, group, radius, terms, pattern, p):
    options = {"terms": terms, "pattern": pattern, "p": p, "group": group, "radius": radius}
    agree(backend, Cases().attention(2, queries, queries + more_keys - 1, 2 * group, 8, **options))


@pytest.mark.parametrize(
    ("queries", "keys", "pattern", "radius", "p"),
    [
        (1, 1, "private", None, 0),
        (53, 131, "private", 40, 0.2),
        (421, 421, "copies", None, 0.2),  # Long enough for a gap of whole panels between the copies.
        (250, 421, "copies", 30, 0),
    ],
)
def test_private_keys(backend, queries, keys, pattern, radius, p):
    agree(backend, Cases().attention(2, queries, keys, 2, 8, pattern=pattern, radius=radius, p=p, group=2))


def test_the_keys_between_two_copies_are_skipped(backend):
    """A value that is read spreads its NaN, even with a probability of zero."""
    case = Cases().attention(1, 48, 640, 1, 8, pattern="copies")
    expected = case.call(backend.attention)
    case.arguments["v"].detach()[:, 384:512] = torch.nan
    torch.testing.assert_close(case.call(backend.attention), expected)


@pytest.mark.parametrize(("spoilt", "beyond"), [(250, slice(410, 600)), (550, slice(0, 390))])
def test_keys_far_outside_the_window_are_never_read(backend, spoilt, beyond):
    """A hidden value that is multiplied by zero would still spread its NaN. Token 400 starts a document."""
    case = Cases().attention(1, 1200, 1200, 1, pattern="packed", p=0, radius=8)
    case.arguments["v"].data[:, spoilt] = torch.nan
    results = case.results(backend.attention)
    for name in ("output 0", "gradient of q"):
        assert results[name][:, spoilt].isnan().all() and results[name][:, beyond].isfinite().all()


@given(st.integers(1, 40), st.sampled_from([2, 14, 32, 80]), st.booleans(), st.none() | st.integers(1, 9), types)
def test_rotary(backend, length, size, norm, queries, dtype):
    case = Cases(dtype=dtype).rotary(2, length, 6, size, group=3, norm=norm, queries=queries)
    agree(backend, case.with_main_grads() if dtype == torch.bfloat16 else case)


def test_shapes_that_would_read_past_a_tensors_end_are_refused(backend):
    cases = Cases()
    with pytest.raises(ValueError, match="cannot pair q"):
        cases.attention(heads=5, group=2).call(backend.attention)
    call = cases.attention(radius=3).arguments
    window = replace(call["visibility"].window, key_position=call["visibility"].query_rank)
    with pytest.raises(ValueError, match=r"key_in_window is \[2, 37\], not \[2, 71\]"):
        backend.attention(**call | {"visibility": replace(call["visibility"], window=window)})
    with pytest.raises(ValueError, match="radius must be from 0"):
        replace(window, radius=-1)
    call = cases.rotary(queries=5).arguments
    for wrong, message in (
        ({"key_rotation": call["query_rotation"]}, "The positions are"),
        ({"key_rotation": replace(call["key_rotation"], frequencies=torch.ones(16))}, "cannot turn heads of 16"),
        ({"q_weight": torch.ones(8)}, "cannot scale heads of 16"),
    ):
        with pytest.raises(ValueError, match=message):
            backend.rotary(**call | wrong)


@given(sizes, st.integers(3, 150), rates, st.booleans(), st.booleans(), types)
def test_dropout_residual_and_norm(backend, rows, channels, p, rms, bias, dtype):
    cases = Cases(dtype=dtype)
    agree(backend, cases.dropout(rows, channels))
    agree(backend, cases.dropout_add(rows, channels, p=p, bias=bias))
    agree(backend, cases.norm(rows, channels, rms=rms, bias=bias))
    agree(backend, cases.dropout_add_norm(rows, channels, p=p, rms=rms, bias=bias, norm_bias=bias))


@given(sizes, sizes, st.sampled_from(list(ACTIVATIONS)), rates, st.booleans(), st.booleans(), types)
def test_activation(backend, rows, channels, kind, p, bias, gate, dtype):
    agree(backend, Cases(dtype=dtype).activation(rows, channels, kind=kind, p=p, bias=bias, gate=gate))


@given(sizes, st.integers(4, 700), st.booleans(), st.sampled_from([0.0, 0.1]), types)
def test_loss(backend, rows, vocabulary, bias, extra, dtype):
    options = {"label_smoothing": extra, "z_loss": extra / 10}
    agree(backend, Cases(dtype=dtype).linear_cross_entropy(rows, 24, vocabulary, bias=bias, **options))


@given(st.integers(1, 9), st.integers(1, 6), sizes, sizes, st.sampled_from([None, 0.7]))
def test_lstm(backend, batch, steps, cell, projection, clip):
    agree(backend, Cases().lstm(batch, steps, cell, projection, clip=clip))


def test_gradients_add_up_over_micro_batches(backend):
    def squares(case, module):
        return sum(out.square().sum() for out in case.call(getattr(module, case.op)) if out.requires_grad)

    cases = Cases()
    for case in (
        cases.linear(),
        cases.linears(),
        cases.embedding(),
        cases.linear_cross_entropy(),
        cases.dropout_add_norm(),
    ):
        learned = list(case.learned().values())
        once = torch.autograd.grad(squares(case, reference), learned)
        for _ in range(3):
            squares(case, backend).backward()
        for tensor, expected in zip(learned, once, strict=True):
            assert (tensor.grad / 3 - expected).abs().max() < 1e-4 * expected.abs().max(), case.op


def test_results_do_not_depend_on_the_number_of_threads(backend):
    cases, before = Cases(), torch.get_num_threads()
    for case in (
        cases.linear(200, 300, 200),
        cases.attention(1, 130, 150, 1, terms="segments"),
        cases.attention(1, 130, 150, 2, group=2, radius=20),
        cases.rotary(2, 300, norm=True),
        cases.dropout_add_norm(400, 75),
    ):
        results = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(case.results(getattr(backend, case.op)))
        torch.set_num_threads(before)
        assert all(torch.equal(results[0][name], results[1][name]) for name in results[0])


def test_a_nan_reaches_the_output(backend):
    cases = Cases()
    for case in (
        cases.attention(pattern="full"),
        cases.activation(kind="relu", p=0),
        cases.linear_cross_entropy(),
        cases.lstm(),
    ):
        next(iter(case.arguments.values())).data.fill_(torch.nan)
        assert case.call(getattr(backend, case.op))[0].isnan().any(), case.op


@pytest.mark.parametrize("op", ["linear", "linear_cross_entropy"])
def test_a_later_micro_batch_adds_to_the_gradient_in_place_and_still_runs_its_hooks(op):
    case, calls = getattr(Cases(), op)(), []
    weight = case.arguments["weight"]
    weight.register_post_accumulate_grad_hook(calls.append)
    case.call(getattr(ops, op))[0].sum().backward()
    first = {name: x.grad.clone() for name, x in case.learned().items()}
    (2 * case.call(getattr(ops, op))[0]).sum().backward()
    assert len(calls) == 2
    torch.testing.assert_close({name: x.grad / 3 for name, x in case.learned().items()}, first, atol=1e-5, rtol=1e-4)


def test_gradients_summed_in_place_equal_torchs():
    cases, ids = Cases(), torch.tensor([3, 1, 3, 0])
    table, weight = cases.floats(5, 4), cases.floats(4, 4)

    def backward(rows, linear):
        x = rows(table, ids)
        (x + linear(x, weight)).square().sum().backward()

    backward(ops.embedding, ops.linear)
    backward(ops.embedding, ops.linear)
    summed, table.grad, weight.grad = (table.grad, weight.grad), None, None
    backward(torch.Tensor.__getitem__, torch.nn.functional.linear)
    torch.testing.assert_close(summed, (2 * table.grad, 2 * weight.grad))
