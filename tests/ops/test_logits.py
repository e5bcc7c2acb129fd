"""Distillation against torch and worked values, and sampling against the softmax; in chunks and over shards."""

import pytest
import torch
import torch.nn.functional as F

from maskwork.ops import TeacherLogits, VocabShard, dropout_ids, dropout_key, reference
from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.cpu.cross_entropy import CpuCrossEntropy
from maskwork.ops.cpu.library import Library, usable_builds
from maskwork.ops.cpu.logits import CpuLogits
from maskwork.ops.fused.cross_entropy import VocabParallelCrossEntropy
from maskwork.ops.fused.distillation import VocabParallelDistillation
from maskwork.ops.fused.sampling import VocabParallelSampling
from maskwork.ops.matmul import Matmul
from tests.ops.shards import assert_shards_give, on_three_shards


class Fused:
    def __init__(self, logits_per_chunk, build=None):
        library = Library(build)
        loss, logits = (
            VocabParallelCrossEntropy(CpuCrossEntropy(library), Matmul(), logits_per_chunk),
            CpuLogits(library),
        )
        self.linear_distillation = VocabParallelDistillation(loss, logits).linear_distillation
        self.linear_sample = VocabParallelSampling(logits.noisy_maxima, Matmul(), logits_per_chunk).linear_sample


@pytest.fixture(params=["reference", "one chunk", "many chunks"])
def backend(request):
    return reference if request.param == "reference" else Fused({"one chunk": 10**7, "many chunks": 200}[request.param])


@pytest.mark.parametrize(("temperature", "divergence"), [(1, 0.9130), (2, 0.2728)])
def test_a_worked_example(backend, temperature, divergence):
    student, eye = torch.tensor([[0.0, 1, 0]], requires_grad=True), torch.eye(3)
    teacher = TeacherLogits(torch.tensor([[2.0, 0, -1]]), eye, None, 3, temperature, torch.ones(1))
    total, _, by_row = backend.linear_distillation(student, eye, None, torch.tensor([1]), torch.zeros(1), teacher)
    total.backward()
    assert total.item() == by_row.item() == pytest.approx(temperature**2 * divergence, abs=3e-4)
    if temperature == 1:
        assert student.grad[0].tolist() == pytest.approx([-0.6319, 0.4619, 0.1699], abs=1e-4)


def test_the_loss_is_torchs_with_smoothing_weights_and_ids_that_the_teacher_lacks(backend):
    def oracle(x, weight, bias, labels, loss_weights, teacher, **options):
        total, entropies = reference.linear_cross_entropy(x, weight, bias, labels, loss_weights, **options)
        log_q = (F.linear(x, weight, bias) / 2).log_softmax(1)[:, : teacher.size]
        p = (F.linear(teacher.x, teacher.weight, teacher.bias)[:, : teacher.size] / 2).softmax(1)
        divergences = 4 * F.kl_div(log_q, p, reduction="none").sum(1) * (labels >= 0)
        return total + divergences @ teacher.loss_weights, entropies, divergences.detach()

    case = Cases().linear_distillation(unknown=30, label_smoothing=0.1, z_loss=0.01)
    assert disagreement(backend.linear_distillation, case, oracle) is None


@pytest.mark.parametrize("build", usable_builds())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("logits_per_chunk", [900, 10**6])
def test_each_build_and_type(build, dtype, logits_per_chunk):
    fused, cases, vocab = Fused(logits_per_chunk, build), Cases(dtype=dtype), VocabShard(0, 190, None)
    assert disagreement(fused.linear_distillation, cases.linear_distillation(vocab=vocab, unsmoothed=2)) is None
    assert disagreement(fused.linear_sample, cases.linear_sample(200, vocab=vocab)) is None


def test_a_second_backward_pass_gives_the_same_gradients(backend):
    case = Cases().linear_distillation()
    total, learned = 3 * case.call(backend.linear_distillation)[0], list(case.learned().values())
    first = torch.autograd.grad(total, learned, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, learned), first)


def test_samples_follow_the_softmax_and_are_independent_of_their_neighbours():
    count, logits = 40_000, torch.linspace(-3, 2, 40)
    ids, key = (
        dropout_ids(torch.arange(200)[:, None], torch.arange(200)).flatten(),
        torch.tensor(dropout_key(0, 1, "a")),
    )
    samples = Fused(10**6).linear_sample(torch.ones(count, 1), logits[:, None], None, key, ids)
    p = logits.softmax(0)
    # With 39 degrees of freedom, chi-squared passes 100 once in three million times.
    assert ((samples.bincount(minlength=40) - count * p).square() / (count * p)).sum() < 100
    assert (samples[1:] == samples[:-1]).float().mean() == pytest.approx(float(p @ p), abs=0.007)


@pytest.mark.parametrize("unknown", [0, 9])
def test_shards_give_the_divergence_of_the_whole_vocabulary(backend, unknown, monkeypatch):
    whole = Cases().linear_distillation(vocabulary=23, unknown=unknown, label_smoothing=0.1)
    ranks, expected = (
        on_three_shards(whole, backend.linear_distillation, monkeypatch),
        whole.results(reference.linear_distillation),
    )
    assert_shards_give(expected, ranks, outputs=("output 0", "output 1", "output 2"))


def test_shards_give_the_samples_of_the_whole_vocabulary(backend, monkeypatch):
    whole = Cases().linear_sample(100, 23)
    for results in on_three_shards(whole, backend.linear_sample, monkeypatch):
        torch.testing.assert_close(results, whole.results(reference.linear_sample))
