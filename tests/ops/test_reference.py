"""The reference against torch's own functions, and the self-check that guards the other back ends."""

import pytest
import torch
import torch.nn.functional as F

from maskwork import ops
from maskwork.errors import UserError
from maskwork.ops import backends, cpu, reference
from maskwork.ops.cases import Cases, disagreement


def test_attention_is_torchs_under_the_dense_mask():
    def oracle(q, k, v, visibility, scale, terms, drop):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, visibility.dense()[:, None], scale=scale).transpose(1, 2)

    for pattern in ("full", "causal", "packed", "mixed"):
        case = Cases().attention(pattern=pattern, p=0)
        assert disagreement(reference.attention, case, oracle) is None
    blind = ~case.arguments["visibility"].dense().any(2)
    assert blind.any() and not case.call(reference.attention)[0][blind].any()


def test_the_chunked_loss_is_torchs():
    def oracle(x, weight, bias, labels, weights, label_smoothing, z_loss):
        logits = F.linear(x, weight, bias)
        labels = labels.masked_fill(labels < 0, -100)
        losses = (
            F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
            + z_loss * logits.logsumexp(1) ** 2
        )
        return (losses * weights * (labels >= 0)).sum(), F.cross_entropy(logits, labels, reduction="none").detach()

    chunked = reference.VocabParallelCrossEntropy(reference.Matmul(), logits_per_chunk=900).linear_cross_entropy
    assert disagreement(chunked, Cases().linear_cross_entropy(label_smoothing=0.1, z_loss=0.01), oracle) is None


def test_unilms_smoothing_is_the_published_divergence():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log().requires_grad_()
    loss, _ = ops.linear_cross_entropy(
        logits, torch.eye(4), None, torch.tensor([3]), torch.ones(1), label_smoothing=0.1, unsmoothed=0
    )
    loss.backward()
    assert loss.item() == pytest.approx(0.570935, abs=1e-6)
    assert logits.grad[0].tolist() == pytest.approx([0.1, 0.15, 0.25, -0.5], abs=1e-6)


def test_dropout_has_its_rate_and_no_pattern():
    places = ops.places(torch.arange(8)[:, None], torch.arange(256)).flatten()
    keep, other = (
        ops.Dropout(0.1, ops.dropout_key(0, step, "site"), places).keep_channels(512).float() for step in (1, 2)
    )
    assert keep.mean().item() == pytest.approx(0.9, abs=2e-3)
    for a, b in ((keep[1:], keep[:-1]), (keep[:, 1:], keep[:, :-1]), (keep, other)):
        assert abs(torch.corrcoef(torch.stack((a.flatten(), b.flatten())))[0, 1]) < 5e-3
    share = ops.Dropout(0.1, ops.dropout_key(0, 1, "site"), places[100:], offset=128).keep_channels(64)
    assert torch.equal(share.float(), keep[100:, 128:192])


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


@pytest.mark.parametrize("op", ["linear", "linear_cross_entropy"])
def test_a_later_micro_batch_adds_to_the_gradient_in_place_and_still_runs_its_hooks(op):
    case, calls = getattr(Cases(), op)(), []
    weight = case.arguments["weight"]
    weight.register_post_accumulate_grad_hook(calls.append)
    case.call(getattr(reference, op))[0].sum().backward()
    first = {name: x.grad.clone() for name, x in case.learned().items()}
    (2 * case.call(getattr(reference, op))[0]).sum().backward()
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
