"""The layer, its grouped products and its settings."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from maskwork import ops
from maskwork.batch import Example, Tokens
from maskwork.collation import collate
from maskwork.config import ModelSettings
from maskwork.errors import UserError
from maskwork.models import ForwardContext, resolve_model
from maskwork.models.layers.cost import Workload
from maskwork.models.layers.experts.mixture import MixtureOfExperts
from maskwork.models.layers.experts.router import load_figures
from maskwork.models.registry import tensor_problem
from maskwork.ops.cases import Cases, disagreement
from maskwork.ops.fused import grouped
from tests.models.support import loaded, random_model


def mixture(**settings):
    model = loaded(random_model("llama", layers=1, **settings))
    return next(module for module in model.modules() if isinstance(module, MixtureOfExperts))


def context(*lengths):
    rows = [torch.arange(length).numpy() for length in lengths]
    return ForwardContext(collate([Example(Tokens(ids), ids, ids) for ids in rows], 0), training=True)


@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 20), st.booleans(), st.sampled_from([5, 16]))
def test_it_equals_running_every_expert_on_every_token(experts, chosen, tokens, rescale, inner):
    chosen = min(chosen, experts)
    layer = mixture(experts=experts, experts_per_token=chosen, rescale_routing=rescale, expert_ffn=inner)
    x, upstream = torch.randn(2, tokens, 32, generator=torch.Generator().manual_seed(tokens))
    x.requires_grad_()
    weights, indices = (x @ layer.router.weight.T).softmax(1).topk(chosen)
    weights = torch.zeros(tokens, experts).scatter(1, indices, weights / weights.sum(1, True) if rescale else weights)
    by_expert = (F.silu(x @ layer.up_proj.mT) * (x @ layer.gate.mT)) @ layer.down_proj
    outputs = layer(x, None, context(tokens))[0], (weights.T[:, :, None] * by_expert).sum(0)
    got, expected = ((out, *torch.autograd.grad(out, [x, *layer.parameters()], upstream)) for out in outputs)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_ties_go_to_the_lower_index_and_padding_has_no_load():
    layer, ctx = mixture(experts=40, experts_per_token=3), context(5, 2)
    layer.router.weight.data.zero_()
    assert layer.router(torch.ones(10, 32), ctx).experts.tolist() == [[0, 1, 2]] * 10
    load, balance = (loss.terms for loss in ctx.added_losses)
    assert load["blocks.0"].tolist() == [[5] * 3 + [0] * 37, [2] * 3 + [0] * 37]
    assert balance["balance"].flatten().tolist() == pytest.approx([5, 2])


def test_sixteen_bits_route_by_logits_that_are_not_rounded():
    router = mixture(experts=2, experts_per_token=1).bfloat16().router
    router.weight.data = F.pad(torch.tensor([[1, 0], [1, 2**-12]]), (0, 30)).bfloat16()
    assert router(torch.ones(1, 32).bfloat16(), context(1)).experts.item() == 1


def test_the_figures_of_a_collapsed_router():
    figures = load_figures({"blocks.2": [0, 2, 38, 60]})
    assert [by_layer["blocks.2"] for by_layer in figures.values()] == [0, 2.4, 0.5]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("at_once", [False, True])
def test_the_grouped_products_equal_the_reference(at_once, dtype, transposed, monkeypatch):
    if at_once:  # The GPU's path. A CPU has `grouped_mm` too.
        monkeypatch.setattr(grouped, "_OneByOne", lambda ends, matmul: grouped._AllAtOnce(ends))
    case = Cases("cpu", dtype).grouped_linears(24, 40, transposed=transposed)
    for variant in (case, case.with_main_grads()) if dtype == torch.bfloat16 else (case,):
        assert disagreement(ops.grouped_linears, variant) is None


def test_an_expert_without_tokens_has_no_gradient_where_the_kernel_leaves_one(monkeypatch):
    def as_on_blackwell(left, right, offs):
        out = torch._grouped_mm(left, right, offs=offs)
        if right.dim() == 2:
            out[offs == F.pad(offs[:-1], (1, 0))] = torch.nan
        return out

    monkeypatch.setattr(F, "grouped_mm", as_on_blackwell)
    monkeypatch.setattr(grouped, "_OneByOne", lambda ends, matmul: grouped._AllAtOnce(ends))
    case = Cases("cpu", torch.float32).grouped_linears(24, 40)
    assert disagreement(ops.grouped_linears, case)
    monkeypatch.setattr(grouped, "_spoils_empty_groups", lambda device: True)
    assert disagreement(ops.grouped_linears, case) is None


def test_its_cost_is_what_it_computes_and_keeps(monkeypatch):
    layer, x = mixture(experts=8, expert_ffn=24).bfloat16(), torch.randn(64, 32).bfloat16().requires_grad_()
    cost, kept = layer.cost(Workload(64, 64)), {}

    def keep(tensor):
        if tensor.is_floating_point() and not isinstance(tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        monkeypatch.setattr(torch.Tensor, "addmm_", lambda total, a, b: total.add_(a @ b))  # It counts no `addmm_`.
        layer(x, None, context(64))
    assert counter.get_total_flops() == cost.flops
    elements = sum(tensor.nbytes for tensor in kept.values()) / 2
    assert elements == pytest.approx(cost.by_channel + cost.gathered, rel=0.05)


def settings(**given):
    return ModelSettings(family="llama", layers=2, ffn=48, vocab_size=9, **given)


@pytest.mark.parametrize(
    ("given", "parent", "cause"),
    [
        ({"experts": 1}, None, "cannot go to 2 of 1 experts"),
        ({"experts": 4, "dense_layers": [2]}, None, "the layers are 0 to 1"),
        ({"experts": 4, "dense_layers": [0, 1]}, None, "leaves none"),
        ({"qk_norm": "across_heads"}, None, "needs model.experts"),
        ({"experts": 4, "expert_ffn": 8}, {}, "whose size is 48"),
        ({"experts": 8}, {"experts": 4}, "has 4 experts of size 48 in 2 layers"),
        ({"experts": 0}, {"experts": 4}, "cannot change"),
        ({"experts": 4, "dense_layers": [1]}, {"experts": 4}, "cannot change"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, parent, cause):
    with pytest.raises(UserError, match=cause):
        resolve_model(settings(**given), 8, earlier=[] if parent is None else [resolve_model(settings(**parent), 8)])


def test_a_tensor_group_must_divide_an_expert():
    assert "size of an expert, 6" in tensor_problem(resolve_model(settings(experts=4, expert_ffn=6), 8), 4)
