"""The self-check that guards the fast back ends."""

import functools
import json

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from maskwork import ops
from maskwork.collation import collate
from maskwork.config import read_settings
from maskwork.distributed.devices import tf32_products
from maskwork.errors import UserError
from maskwork.models import ForwardContext, build_model, op_shapes
from maskwork.models.memory import RecurrentMemory
from maskwork.ops import backends, cpu, reference
from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.fused.attention import FusedAttention
from maskwork.ops.row_column_statistics import RowColumnStatistics
from maskwork.ops.selfcheck import self_check_cases
from maskwork.ops.triton import Backend, launching
from tests.corpus import FAMILIES, tiny
from tests.ranks import assert_same_run, history, launch
from tests.recipes import prepared

CPU = torch.device("cpu")


@pytest.fixture
def selecting(monkeypatch):
    for state in ("_selected", "_fallbacks", "_row_column_statistics"):
        monkeypatch.setattr(backends, state, {})
    return functools.partial(ops.select_backends, CPU, torch.float32)


@pytest.mark.parametrize("broken", [lambda self, x, drop: x * 1, lambda self, x, drop: 1 / 0])
def test_an_op_that_fails_its_self_check_is_replaced_only_with_consent(broken, selecting, monkeypatch, caplog):
    monkeypatch.setattr(cpu.Backend, "dropout", broken)
    with pytest.raises(UserError, match=r"SELF-CHECK FAILED: dropout .* train.backend=cpu rules out"):
        selecting("cpu", allow_fallback=True)
    with pytest.raises(UserError, match=r"SELF-CHECK FAILED: dropout .* set train.allow_fallback=true"):
        selecting(allow_fallback=False)
    chosen = selecting(allow_fallback=True)
    assert chosen["dropout"] == "reference" and chosen["attention"].startswith("cpu")
    assert "SELF-CHECK FAILED: dropout" in caplog.text and ops.fallbacks(CPU) == {"dropout"}
    assert disagreement(ops.dropout, Cases().dropout()) is None


def test_a_fast_path_that_fails_gives_way_to_the_plain_kernels_unless_forced(selecting, monkeypatch, caplog):
    sound = cpu.Backend(CPU).dropout
    monkeypatch.setattr(cpu.Backend, "dropout", lambda self, x, drop: x * 1)
    monkeypatch.setattr(cpu.Backend, "plain", {"dropout": sound}, raising=False)
    assert selecting(allow_fallback=False)["dropout"].startswith("cpu")
    assert "the fast path of dropout: output 0 is off" in caplog.text and ops.fallbacks(CPU) == {"dropout_fast_path"}
    assert disagreement(ops.dropout, Cases().dropout()) is None
    with pytest.raises(UserError, match=r"train.backend=cpu rules out"):
        selecting("cpu")
    monkeypatch.setattr(cpu.Backend, "plain", {"dropout": lambda x, drop: x * 1})
    with pytest.raises(UserError, match=r"set train.allow_fallback=true"):
        selecting(allow_fallback=False)


def test_without_the_kernels_the_reference_runs_only_with_consent(selecting, monkeypatch, caplog):
    monkeypatch.setattr(cpu.library, "usable_builds", tuple)
    assert set(selecting().values()) == {"reference"} and "were not built" in caplog.text
    assert ops.fallbacks(CPU) == set(reference.__all__)
    for refused in ({"force": "cpu"}, {"allow_fallback": False}):
        with pytest.raises(UserError, match="were not built"):
            selecting(**refused)
    selecting("reference", allow_fallback=False)
    assert not ops.fallbacks(CPU)


def test_heads_too_wide_for_the_kernels_are_a_fallback(selecting, monkeypatch):
    monkeypatch.setattr(cpu.Backend, "largest_head", 32, raising=False)
    with pytest.raises(UserError, match="heads of at most 32, not 64"):
        selecting(allow_fallback=False)
    selecting("cpu", allow_fallback=True)
    assert ops.fallbacks(CPU) == {"attention"}


def test_adafactors_kernels_are_checked_where_they_are_needed(selecting, monkeypatch):
    class Idle(RowColumnStatistics):
        def scale(self, *tensors):
            pass

    monkeypatch.setattr(cpu.Backend, "row_column_statistics", Idle, raising=False)
    selecting("cpu")
    with pytest.raises(UserError, match="SELF-CHECK FAILED: row_column_statistics"):
        selecting("cpu", ops.OpShapes(factored=True))
    selecting("auto", ops.OpShapes(factored=True))
    assert backends.row_column_statistics(CPU) is RowColumnStatistics and ops.fallbacks(CPU) == {
        "row_column_statistics"
    }


def double_attention_on_rank_1(rank):
    attend = FusedAttention.attention
    if rank == 1:
        FusedAttention.attention = lambda *given, **named: 2 * attend(*given, **named)


def test_a_run_falls_back_only_with_consent_and_shows_it(corpus, trained, tmp_path, cli):
    def train(*settings):
        return launch(*tiny("gpt", corpus, tmp_path, *settings), ranks=2, before=double_attention_on_rank_1)

    refused = train()
    assert refused.status == 2 and "train.allow_fallback=true" in refused.err and not history(tmp_path)
    train("train.allow_fallback=true").ok()
    assert_same_run(tmp_path, trained("gpt"))
    assert all(line["fallback_ranks"] == {"attention": 1} for line in history(tmp_path))
    assert json.loads(cli("status", tmp_path, "--json").out)["fallbacks"] == ["attention"]
    assert "fallback_ranks" not in history(trained("gpt"))[-1]


def test_the_check_is_in_full_precision_during_a_run_with_tf32():
    matmul, seen = torch.backends.cuda.matmul, []

    def linear(x, **arguments):
        seen.append(matmul.fp32_precision)
        return reference.linear(x, **arguments)

    with tf32_products(torch.device("cuda"), allowed=True):
        assert disagreement(linear, Cases().linear(), oracle=linear) is None
        assert seen == ["ieee", "ieee"] and matmul.allow_tf32


def test_no_op_is_trusted_without_a_case():
    cases = self_check_cases(ops.OpShapes(), torch.device("cpu"), torch.float32)
    assert {case.op for case in cases} == set(reference.__all__)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, ()) for family in FAMILIES),
        ("t5", ("model.version=1.1", "model.ffn=50")),
        ("gpt", ("model.dropout=0",)),
        ("modernbert", ("model.heads=2", "model.dropout=0.1")),
        ("llama", ("model.head_size=16", "model.qk_norm=true", "model.window=4", "model.global_layers=[0]")),
    ],
)
def test_the_check_compiles_every_kernel_that_trains(family, overrides, corpus, monkeypatch):
    """Nothing is launched; Triton's own binder says which compiled variant each launch would take."""
    _, preset, *settings = tiny(family, corpus, "unused", *overrides)
    config, inputs = prepared(read_settings(preset, settings))
    host, dtype, variants = torch.device("cpu"), torch.bfloat16, set()
    compiler, backend = make_backend(GPUTarget("cuda", 90, 32)), Backend(torch.device("cuda"))
    binder = functools.cache(lambda kernel: create_function_from_signature(kernel.signature, kernel.params, compiler))

    def record(kernel, grid, **arguments):
        _, specialisation, options = binder(kernel)(**arguments)
        variants.add(f"{kernel.__name__} {specialisation} {sorted(options.items())}")

    fast = backends._offered(backend)
    monkeypatch.setattr(launching, "launch", record)
    monkeypatch.setitem(backends._selected, "cpu", fast)
    for case in self_check_cases(op_shapes(config.model, config.data.seq_len), host, dtype):
        case.results(getattr(ops, case.op))
    checked = variants.copy()
    variants.clear()

    model = build_model(config.model, padded=True)
    model.params.allocate(model, host, dtype)
    batch = collate(next(inputs.loaders.train.batches(range(12))).examples, 0, host)
    inputs.loaders.close()
    memory = RecurrentMemory(model.memory_shapes, range(12), host, dtype)
    model(ForwardContext(batch, training=True, dropout=config.model.dropout, memory=memory)).total.backward()
    assert variants
    assert variants - checked == set()
