"""The self-check that guards the fast back ends."""

import functools

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from maskwork import ops
from maskwork.collation import collate
from maskwork.config import read_settings
from maskwork.distributed.collective import Collective
from maskwork.distributed.devices import tf32_products
from maskwork.errors import UserError
from maskwork.models import ForwardContext, build_model, op_shapes
from maskwork.models.cache import RecurrentMemory
from maskwork.ops import backends, cpu, reference
from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.selfcheck import self_check_cases
from maskwork.ops.triton import Backend, attention, launching
from maskwork.training.job import pretraining_job
from maskwork.training.resolve import resolve_settings
from tests.corpus import FAMILIES, tiny


@pytest.fixture
def selecting(monkeypatch):
    monkeypatch.setattr(backends, "_selected", {})
    return lambda force="auto": ops.select_backends(torch.device("cpu"), torch.float32, force)


@pytest.mark.parametrize("broken", [lambda self, x, drop: x * 1, lambda self, x, drop: 1 / 0])
def test_an_op_that_fails_its_self_check_is_replaced_loudly(broken, selecting, monkeypatch, caplog):
    monkeypatch.setattr(cpu.Backend, "dropout", broken)
    chosen = selecting()
    assert chosen["dropout"] == "reference" and chosen["attention"].startswith("cpu")
    assert "SELF-CHECK FAILED: dropout" in caplog.text
    assert disagreement(ops.dropout, Cases().dropout()) is None


def test_without_the_kernels_the_reference_runs_and_says_so(selecting, monkeypatch, caplog):
    monkeypatch.setattr(cpu.library, "usable_builds", tuple)
    assert set(selecting().values()) == {"reference"} and "were not built" in caplog.text
    with pytest.raises(UserError, match="were not built"):
        selecting("cpu")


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
    job = pretraining_job(*resolve_settings(read_settings(preset, settings)), Collective(), None)
    config, host, dtype, variants = job.config, torch.device("cpu"), torch.bfloat16, set()
    compiler, backend = make_backend(GPUTarget("cuda", 90, 32)), Backend(torch.device("cuda"))
    binder = functools.cache(lambda kernel: create_function_from_signature(kernel.signature, kernel.params, compiler))

    def record(kernel, grid, **arguments):
        _, specialisation, options = binder(kernel)(**arguments)
        variants.add(f"{kernel.__name__} {specialisation} {sorted(options.items())}")

    fast = backends._offered(backend)
    attention._column_words.cache_clear()
    monkeypatch.setattr(launching, "launch", record)
    monkeypatch.setitem(backends._selected, "cpu", fast)
    for case in self_check_cases(op_shapes(config.model, config.data.seq_len), host, dtype):
        case.results(getattr(ops, case.op))
    checked = variants.copy()
    variants.clear()

    model = build_model(config.model, padded=True)
    model.params.allocate(model, host, dtype)
    batch = collate(next(job.loaders.train.batches(range(12))).examples, 0, host)
    job.loaders.close()
    memory = RecurrentMemory(model.memory_shapes, range(12), host, dtype)
    model(ForwardContext(batch, training=True, dropout=config.model.dropout, memory=memory)).total.backward()
    assert variants
    assert variants - checked == set()
