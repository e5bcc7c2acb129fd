"""The reference loss against torch and a published value; the fast one against it, in chunks and over shards."""

import pytest
import torch
import torch.nn.functional as F

from maskwork.ops import reference
from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.cpu.cross_entropy import CpuCrossEntropy
from maskwork.ops.cpu.library import Library
from maskwork.ops.fused.cross_entropy import VocabParallelCrossEntropy
from maskwork.ops.matmul import Matmul
from tests.ops.shards import assert_shards_give, on_three_shards


def fused(logits_per_chunk):
    return VocabParallelCrossEntropy(CpuCrossEntropy(Library()), Matmul(), logits_per_chunk).linear_cross_entropy


@pytest.fixture(params=["reference", "one chunk", "many chunks"])
def loss(request):
    if request.param == "reference":
        return reference.linear_cross_entropy
    return fused({"one chunk": 10**6, "many chunks": 90}[request.param])


def test_the_loss_is_torchs(loss):
    def oracle(x, weight, bias, labels, loss_weights, label_smoothing, z_loss):
        logits = F.linear(x, weight, bias)
        labels = labels.masked_fill(labels < 0, -100)
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
        losses = losses + z_loss * logits.logsumexp(1) ** 2
        return (losses * loss_weights * (labels >= 0)).sum(), F.cross_entropy(logits, labels, reduction="none").detach()

    assert disagreement(loss, Cases().linear_cross_entropy(label_smoothing=0.1, z_loss=0.01), oracle) is None


def test_unilms_smoothing_is_the_published_divergence(loss):
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log().requires_grad_()
    total, _ = loss(logits, torch.eye(4), None, torch.tensor([3]), torch.ones(1), label_smoothing=0.1, unsmoothed=0)
    total.backward()
    assert total.item() == pytest.approx(0.570935, abs=1e-6)
    assert logits.grad[0].tolist() == pytest.approx([0.1, 0.15, 0.25, -0.5], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_chunks_in_16_bits(dtype):
    assert disagreement(fused(900), Cases(dtype=dtype).linear_cross_entropy(label_smoothing=0.1)) is None


def test_a_second_backward_pass_gives_the_same_gradients(loss):
    case = Cases().linear_cross_entropy()
    total, learned = 3 * case.call(loss)[0], list(case.learned().values())
    first = torch.autograd.grad(total, learned, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, learned), first)


@pytest.mark.parametrize("unsmoothed", [None, 0, 17])
def test_shards_give_what_the_whole_vocabulary_gives(loss, unsmoothed, monkeypatch):
    whole = Cases().linear_cross_entropy(vocabulary=23, label_smoothing=0.1, unsmoothed=unsmoothed, z_loss=0.01)
    expected = whole.results(reference.linear_cross_entropy)
    assert_shards_give(expected, on_three_shards(whole, loss, monkeypatch), outputs=("output 0", "output 1"))
