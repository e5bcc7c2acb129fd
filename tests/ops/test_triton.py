"""The GPU path, as far as it can be shown without a GPU. Triton reads its mode at import, so each runs apart."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from maskwork import ops
from maskwork.collation import collate
from maskwork.config import ModelSettings
from maskwork.errors import UserError
from maskwork.models import ForwardContext, build_model, resolve_model
from maskwork.models.layers.cost import Workload
from maskwork.models.memory import RecurrentMemory
from maskwork.ops import apex
from maskwork.ops.cases import Case, Cases
from tests.corpus import FAMILIES, tiny
from tests.marks import exhaustive
from tests.ranks import assert_same_run

INTERPRETED = os.environ | {"TRITON_INTERPRET": "1"}
ROOT = Path(__file__).parents[2]


def run(*arguments, environment=INTERPRETED):
    ended = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout[-4000:] + ended.stderr[-4000:]
    return ended


@pytest.mark.slow
def test_every_kernel_matches_the_reference_in_the_interpreter():
    assert " passed" in run("pytest", "-q", "tests/ops/interpreted.py").stdout


@pytest.mark.slow
@pytest.mark.parametrize("family", ["xlnet", "gpt", *map(exhaustive, ["t5", "unilm", "bert", "modernbert"])])
def test_a_tiny_model_trains_through_the_kernels(family, corpus, trained, tmp_path):
    small = (
        "model.layers=1" if family == "t5" else "model.layers=2",
        "model.heads=2",
        "batch.global_size=2",
        "data.seq_len=12",
        "train.steps=3",
        "train.valid_every=0",
    )
    sharded = ["parallel.tensor=2", "--ranks", 2] * (family == "gpt")
    log = run("maskwork", *tiny(family, corpus, tmp_path, *small, "train.backend=triton", *sharded)).stderr
    fused = ", ".join(op for op in ops.reference.__all__ if op != "embedding")
    assert f"(interpreted): {fused}." in log
    assert_same_run(tmp_path, trained(family, *small))


@pytest.mark.slow
def test_the_variants_compile_within_shared_memory():
    report = run("benchmarks.compile_kernels", environment=os.environ).stdout
    print(report)
    rows = list(csv.DictReader(report.splitlines(), delimiter="\t"))
    attention = [row for row in rows if row["variant"].startswith("terms=")]
    assert len({(row["type"], row["sm"], row["variant"]) for row in attention}) == 40
    without_products = (
        "rotary",
        "find_spans",
        "narrow_spans",
        "tabulate_visible",
        "tabulate_columns",
        "shift_copies",
        "prepare_backward",
    )
    for row in attention:
        if row["kernel"] not in without_products:
            # In fp32, most tiles are too small for Hopper's products.
            expected = ["mma"] if row["sm"] == "80" else ["mma", "mma+wgmma"] if row["type"] == "fp32" else ["wgmma"]
            assert row["products"] in expected, row
            assert row["serialised"] == "False" or not re.search("size=64 .* tiling=triton ", row["variant"]), row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "forward", "backward"),
    [
        ("plain", (15, 18), (28, 35)),
        ("window", (14, 14), (27, 27)),
        ("private", (12, 15), (20, 27)),
        ("t5", (19, 22), (44, 51)),
        ("xlnet", (27, 30), (52, 56)),
    ],
)
def test_instructions_per_score(scheme, forward, backward):
    """Each pair of limits is for full tiles and for masked ones."""
    from benchmarks.attention_instructions import count_instructions, totals

    counts = count_instructions(scheme)
    for phase, (full_limit, masked_limit) in {"forward": forward, "backward": backward}.items():
        full, masked = totals(counts, phase)
        assert 9 < full <= full_limit and full <= masked <= masked_limit
    assert all(count.opcodes["HGMMA"] and not count.opcodes["HMMA"] for count in counts if count.full)


def test_kernels_compile_ahead_in_threads_without_running(monkeypatch):
    """The stand-in driver can launch nothing. A call that fails does not stop the others."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    from maskwork.ops.triton import Backend, norm

    active = SimpleNamespace(
        get_current_device=lambda: "stand-in",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=active))
    backend = Backend(torch.device("cuda"))
    backend.compile_ahead([lambda: 1 / 0, lambda: Cases().norm().results(backend.norm)])
    for kernel in (norm.add_norm_forward, norm.add_norm_backward):
        [compiled] = kernel.device_caches.pop("stand-in")[0].values()
        assert compiled.asm["cubin"]


def launches_of(case, monkeypatch):
    """The names of the kernels, ours and torch's, that an op launches on meta tensors: forward, and backward."""
    from maskwork.ops.triton import Backend, launching

    launched = []

    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.__name__:
                launched.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    monkeypatch.setattr(launching, "launch", lambda kernel, grid, **given: launched.append(kernel.__name__))
    with Launches():
        outputs = case.call(getattr(Backend(torch.device("meta")), case.op))
        forward = len(launched)
        upstream = [torch.empty_like(out) for out in outputs]
        torch.autograd.grad(outputs, list(case.learned().values()), upstream, allow_unused=True)
    return launched[:forward], launched[forward:]


@pytest.mark.parametrize(("terms", "launches"), [("none", (2, 2)), ("offset", (2, 3)), ("segments", (3, 9))])
def test_the_launches_of_attention_in_layers_after_the_first(terms, launches, monkeypatch):
    """The first makes the tables: the spans, T5's copies and the order of XLNet's queries."""
    case = Cases("meta", torch.bfloat16).attention(terms=terms)
    for name, x in case.learned().items():
        if name not in ("q", "k", "v", "position_keys"):  # The others are parameters.
            x.main_grad = x.detach().float()
    launches_of(case, monkeypatch)
    launched = launches_of(case, monkeypatch)
    assert tuple(map(len, launched)) == launches, launched


@pytest.mark.parametrize("op", ["attention", "linear_cross_entropy"])
def test_a_biass_gradient_is_summed_from_what_the_kernels_leave(op, monkeypatch):
    """The sum that torch takes has a row for each block of tokens, not for each token."""
    from maskwork.ops.triton import Backend, launching

    class Sums(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ == "sum" and args[0].dim() == 2:
                rows.append(len(args[0]))
            return op(*args, **kwargs or {})

    rows, cases = [], Cases("meta", torch.bfloat16)
    case = cases.linear_cross_entropy(128)
    if op == "attention":
        case = cases.projected(cases.attention(2, 128, 128), rotary=False, bias=True)
    monkeypatch.setattr(launching, "launch", lambda *given, **named: None)
    with Sums():
        case.results(getattr(Backend(torch.device("meta")), op))
    assert rows == [4]


def test_attention_rotates_in_one_launch_and_turns_back_in_none(monkeypatch):
    cases = Cases("meta", torch.bfloat16)
    case = Case("attention", cases.attention(2, 9, 9, p=0).arguments | {"rotations": 2 * (cases.rotation(2, 9, 16),)})
    launches_of(case, monkeypatch)
    assert launches_of(case, monkeypatch) == (["rotary", "forward"], ["backward_queries", "backward_keys"])


def test_grouped_heads_and_a_window_add_no_launch(monkeypatch):
    case = Cases("meta", torch.bfloat16).attention(heads=6, group=3, radius=9, p=0)
    assert launches_of(case, monkeypatch) == (
        ["find_spans", "tabulate_visible", "forward"],
        ["find_spans", "tabulate_visible", "backward_queries", "backward_keys"],
    )
    assert launches_of(case, monkeypatch) == (["forward"], ["backward_queries", "backward_keys"])


@pytest.mark.parametrize("norm", [False, True])
def test_a_rotation_is_one_launch_each_way_once_its_table_is_made(norm, monkeypatch):
    case = Cases("meta", torch.bfloat16).rotary(heads=6, group=3, norm=norm)
    for name in ("q_weight", "k_weight") * norm:
        case.arguments[name].main_grad = case.arguments[name].detach().float()
    backward = ["rotary"] + ["add_partial_sums"] * norm
    assert launches_of(case, monkeypatch) == (["mul", "cos", "sin", "rotary"], backward)
    assert launches_of(case, monkeypatch) == (["rotary"], backward)


def test_a_time_step_of_the_lstm_takes_four_launches_each_way(monkeypatch):
    short, long = (launches_of(Cases("meta").lstm(steps=steps), monkeypatch) for steps in (6, 7))
    assert [len(more) - len(fewer) for fewer, more in zip(short, long, strict=True)] == [4, 4]


def launches_of_a_step(family, kernels, corpus, monkeypatch, *settings, recompute):
    """Runs a micro-batch on meta tensors. Returns the Triton kernels that it launched, each with its arguments."""
    from maskwork.config import read_settings
    from maskwork.ops.triton import Backend, launching
    from tests.recipes import prepared

    meta, launched = torch.device("meta"), []
    if kernels == "triton":
        monkeypatch.setattr(launching, "launch", lambda kernel, grid, **given: launched.append((kernel, given)))
        for op in set(ops.reference.__all__) - {"embedding"}:
            monkeypatch.setattr(ops, op, getattr(Backend(meta), op))
    _, preset, *overrides = tiny(family, corpus, "unused", *settings)
    config, inputs = prepared(read_settings(preset, overrides))
    model = build_model(config.model).to(meta, torch.bfloat16)
    batch = collate(next(inputs.loaders.train.batches(range(12))).examples, 0, meta)
    model.head.z_loss = 1e-4
    memory = RecurrentMemory(model.memory_shapes, range(12), meta, torch.bfloat16)
    model(ForwardContext(batch, training=True, dropout=0.1, memory=memory), recompute=recompute).total.backward()
    memory.commit()
    assert all(parameter.grad is not None and parameter.grad.is_meta for parameter in model.parameters())
    return launched


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_a_step_needs_no_values_from_the_device(family, kernels, corpus, monkeypatch):
    """On meta tensors, `.item()` raises, and so does a tensor left on the host."""
    launched = launches_of_a_step(family, kernels, corpus, monkeypatch, recompute=True)
    devices = {x.device.type for _, given in launched for x in given.values() if torch.is_tensor(x)}
    assert devices == ({"meta"} if kernels == "triton" else set())


def test_the_memory_model_counts_the_matrices_of_xlnets_position_term(corpus, monkeypatch):
    """The lengths are multiples of the kernels' padding, which the model leaves out.

    It counts the plain path, which keeps the bias beside its gradient.
    """
    monkeypatch.setattr("maskwork.ops.triton.attention.launches._MOST_KEYS_UNSORTED", 384)
    settings = ("model.memory=128", "model.layers=2", "data.seq_len=256", "objective.num_predict=128")
    launched = launches_of_a_step("xlnet", "triton", corpus, monkeypatch, *settings, recompute=False)
    *_, first_layer = (given for kernel, given in launched if kernel.__name__ == "backward_queries")
    config = resolve_model(ModelSettings(family="xlnet", vocab_size=601, heads=first_layer["heads"], memory=128), 256)
    cost = build_model(config).layers[1].cost(Workload(256, 128))
    assert cost.workspace == first_layer["bias"][0].numel() + first_layer["dbias"][0].numel()


@pytest.mark.parametrize(("family", "spans", "copies"), [("gpt", 2, 0), ("bert", 4, 0), ("xlnet", 4, 0), ("t5", 6, 2)])
def test_a_models_tables_are_made_once_for_all_its_layers(family, spans, copies, corpus, monkeypatch):
    """Spans are found by query and by key: for each stack, for cross-attention, and for a last block's few queries."""
    launched = launches_of_a_step(family, "triton", corpus, monkeypatch, "model.layers=3", recompute=False)
    names = [kernel.__name__ for kernel, _ in launched]
    assert names.count("tabulate_visible") == spans
    assert (names.count("find_spans"), names.count("shift_copies")) == (spans, copies)


def test_the_namesake_of_apex_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex" / "__init__.py").write_text("raise SystemExit('the web toolkit was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    assert apex.fused_adam.__wrapped__() is None
    with pytest.raises(UserError, match="PyPI's `apex` is another package"):
        ops.select_backends(torch.device("cuda"), torch.float32, "apex")
