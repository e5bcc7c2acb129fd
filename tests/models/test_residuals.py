"""What a pass computes and keeps: residual sums across blocks, and both kinds of recomputation."""

from collections import Counter

import numpy as np
import pytest
import torch

from maskwork import ops
from maskwork.collation import collate
from maskwork.models import ForwardContext
from maskwork.models.layers.cost import Workload
from maskwork.ops.matmul import Matmul
from tests.corpus import tiny
from tests.models.support import loaded, random_model
from tests.objectives.support import choices, example_of
from tests.ranks import assert_same_run, launch

TRANSFORMERS = ["gpt", "llama", "modernbert", "t5", "bert", "xlnet"]
LENGTH, ROWS = 32, 2


def model_and_batch(family):
    objective = choices(family, LENGTH)[0].objective
    batch = collate([example_of(objective, seed)[1] for seed in range(ROWS)], 0)
    return loaded(random_model(family, vocab_size=4000)).requires_grad_(), batch


def loss(model, batch, recompute=False):
    return model(ForwardContext(batch, training=True, dropout=0.1), recompute=recompute).total


def gradients(model, batch, recompute=False):
    model.zero_grad()
    loss(model, batch, recompute).backward()
    return {name: each.grad for name, each in model.params.by_name.items() if each.grad is not None}


def counted(monkeypatch, *names):
    calls = Counter()
    for name in names:

        def op(*arguments, name=name, original=getattr(ops, name), **options):  # noqa: B008
            calls[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(ops, name, op)
    return calls


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_neither_recomputation_nor_settled_blocks_change_a_gradient(family):
    model, batch = model_and_batch(family)
    fused = gradients(model, batch)
    for recompute in ("light", True):
        torch.testing.assert_close(gradients(model, batch, recompute), fused)
    for layer in model.layers:
        layer.self_contained = True
    torch.testing.assert_close(gradients(model, batch), fused)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_no_residual_sum_takes_a_pass_of_its_own(family, monkeypatch):
    model, batch = model_and_batch(family)
    calls = counted(monkeypatch, "dropout_add")
    loss(model, batch)
    model.predict(ForwardContext(batch))
    assert calls == {}


@pytest.mark.parametrize("family", ["gpt", "bert"])
def test_autograd_adds_no_gradients_at_a_residual(family):
    """It would add those of a tensor that has two readers. In BERT only the embedding has, and the last block."""
    model, batch = model_and_batch(family)
    readers, nodes = Counter(), [loss(model, batch).grad_fn]
    for node in nodes:
        for source, output in node.next_functions:
            readers[source, output] += 1
            nodes += [source] if source and source not in nodes else []
    shared = [count for (source, _), count in readers.items() if count > 1 and source and "AddNorm" in source.name()]
    assert shared == ([2, 2] if family == "bert" else [])


@pytest.mark.parametrize("family", ["gpt", "t5"])
def test_a_trace_gives_each_blocks_whole_output(family):
    model, batch = model_and_batch(family)
    traced = [states[:2] for _, states in model.trace(ForwardContext(batch))]
    for layer in model.layers:
        layer.self_contained = True
    torch.testing.assert_close(traced, [states[:2] for _, states in model.trace(ForwardContext(batch))])


@pytest.mark.parametrize(("recompute", "again"), [(True, 3 * 5), ("light", 0)])
def test_recomputation_repeats_no_product_that_no_gradient_needs(recompute, again, monkeypatch):
    """A block of GPT has six: queries, keys, values, attention's output, and the feed-forward network's two."""
    model, batch = model_and_batch("gpt")
    products = []

    class Counting(Matmul):
        joins_layers = False

        def output(self, x, weight, bias):
            products.append(weight)
            return super().output(x, weight, bias)

    monkeypatch.setattr(ops, "linear", Counting().linear)
    monkeypatch.setattr(ops, "linears", Counting().linears)
    total = loss(model, batch, recompute)
    products.clear()
    total.backward()
    assert len(products) == again


@pytest.mark.parametrize("family", ["gpt", "llama", "bert"])
def test_light_recomputation_frees_what_the_cost_model_says(family):
    model, batch = model_and_batch(family)

    def held(recompute):
        with torch.profiler.profile(profile_memory=True) as profile:
            total = loss(model, batch, recompute)
        assert total.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.key_averages())

    costs = [layer.cost(Workload(LENGTH, batch.targets.shape[1])) for layer in model.layers]
    modelled = 4 * ROWS * sum(cost.cheap_by_channel + cost.cheap_gathered for cost in costs)
    held(False)  # It fills the caches.
    np.testing.assert_allclose(held(False) - held("light"), modelled, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.zero=3", "parallel.tensor=2 parallel.sequence=true"])
def test_light_recomputation_on_two_ranks_matches_one_process(layout, corpus, trained, tmp_path):
    launch(*tiny("gpt", corpus, tmp_path, "parallel.recompute=light", *layout.split()), ranks=2).ok()
    assert_same_run(tmp_path, trained("gpt"))
