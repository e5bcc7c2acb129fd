"""The self-check that guards the fast back ends."""

import pytest
import torch

from maskwork import ops
from maskwork.errors import UserError
from maskwork.ops import backends, cpu, reference
from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.selfcheck import self_check_cases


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


def test_no_op_is_trusted_without_a_case():
    cases = self_check_cases(ops.OpShapes(), torch.device("cpu"), torch.float32)
    assert {case.op for case in cases} == set(reference.__all__)
