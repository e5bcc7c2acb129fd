"""Adafactor and Muon, which need whole matrices: against transformers and torch, and across layouts."""

import functools
import json
import math
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers.optimization import Adafactor

from benchmarks.gpu_budget.one_rank import prepare_corpus
from maskwork.config import OptimizerConfig, read_settings
from maskwork.distributed.context import init_distributed
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.optim.flat_partition import Cuts, FlatPartition, ParamFragment
from maskwork.optim.matrix_exchange import deal, matrices_of
from maskwork.optim.muon import orthogonalised
from maskwork.optim.optimizer import Optimizer
from maskwork.optim.update_rule import Setup
from tests.benchmarks.test_gpu_budget import print_counts
from tests.corpus import tiny
from tests.ranks import assert_same_run, launch
from tests.simulated_cuda import SimulatedGpu
from tests.training.test_resume import final_state
from tests.training.test_simulated_gpu import scaled_down

TOLERANCE = {"adafactor": 1e-4, "muon": 1e-3}
PHASE = "phases=[{after_step: 3, data: {seq_len: 24}, optimizer: {weight_decay: 0.1}}]"
HIDDEN = {"query": (24, 24), "key": (24, 24), "up": (40, 24), "down": (24, 40)}
OTHERS = {"table": (50, 24), "bias": (23,), "stack": (2, 3, 8), "classes": (3, 24)}
STACKS = ("expand", "contract")
SPECS = {
    name: ParamSpec(name, shape, {}, 1, 0, name != "bias", is_linear_map=name in (*HIDDEN, "classes"))
    for name, shape in (OTHERS | HIDDEN).items()
} | {
    name: ParamSpec(name, (3, 20, 8), {"expert": 0}, 1, 0, True, is_linear_map=True, is_transposed=name == "contract")
    for name in STACKS
}


def matrices(name, values):
    """A tensor as torch would have it: each expert's matrix is a parameter, of [outputs, inputs]."""
    return list(values.mT if SPECS[name].is_transposed else values) if name in STACKS else [values]


def groups(weights, names):
    return [{"params": weights[name], "weight_decay": 0.1 * SPECS[name].decays} for name in names]


def moved_by_both(make_references, **settings):
    """How far six steps on the same gradients move each parameter: with our optimizer, and with the references."""
    generator, sizes = torch.Generator().manual_seed(0), [math.prod(spec.shape) for spec in SPECS.values()]

    def by_name(flat):
        return {name: part.view(SPECS[name].shape) for name, part in zip(SPECS, flat.split(sizes), strict=True)}

    first = torch.randn(sum(sizes), generator=generator)
    by_name(first)["bias"].zero_()
    by_name(first)["expand"][1].mul_(5)
    ours, theirs = first.clone(), by_name(first.clone())
    fragments = [
        ParamFragment(SPECS[name], 0, slice(x.storage_offset(), x.storage_offset() + x.numel()), True)
        for name, x in theirs.items()
    ]
    partition = FlatPartition(
        ours, fragments, Mesh(), {each.spec.name: Cuts(each.length, 0, each.length) for each in fragments}
    )
    config = OptimizerConfig(weight_decay=0.1, clip=0, **settings)
    parameters = {name: matrices(name, values) for name, values in theirs.items()}
    depths, references = {name: int(name != "classes") for name in SPECS}, make_references(parameters)
    with init_distributed():
        optimizer = Optimizer([partition], Setup(config, SPECS, depths, torch.device("cpu")))
        for number, scale in enumerate((1, 0.1, 1, 30, 1, 1e-3), start=1):  # A jump makes Adafactor clip its update.
            grad = scale * torch.randn(len(ours), generator=generator) * torch.rand(len(ours), generator=generator)
            by_name(grad)["table"][7] = 0
            by_name(grad)["contract"][number % 3] *= 20 * (number % 2)  # An expert may have many tokens, or none.
            for name, values in by_name(grad.clone()).items():
                for parameter, gradient in zip(parameters[name], matrices(name, values), strict=True):
                    parameter.grad = gradient
            if number == 5:  # A phase begins.
                optimizer.settings = config.changed(weight_decay=0.3, muon_momentum=0.5)
                for group in (group for reference in references for group in reference.param_groups):
                    group.update(weight_decay=3 * group["weight_decay"], momentum=0.5)
            ours.grad = grad
            optimizer.step(partition, 0.01, number, [float(norm.square()) for norm in optimizer.weight_norms()])
            for reference in references:
                reference.step()
    return by_name(ours - first), {name: theirs[name] - values for name, values in by_name(first).items()}


def assert_close(ours, theirs, tolerance):
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= tolerance * expected.norm(), name


def test_adafactor_is_that_of_transformers():
    moved = moved_by_both(lambda w: [Adafactor(groups(w, SPECS), lr=0.01, relative_step=False)], name="adafactor")
    assert_close(*moved, 2e-5)


@pytest.mark.parametrize(
    ("precision", "scale"), [("fp32", "match_rms_adamw"), ("fp32", "original"), ("bf16", "match_rms_adamw")]
)
def test_muon_is_that_of_torch(precision, scale, monkeypatch):
    def references(weights):
        muon = torch.optim.Muon(groups(weights, [*HIDDEN, *STACKS]), lr=0.01, momentum=0.9, adjust_lr_fn=scale)
        return [muon, torch.optim.AdamW(groups(weights, OTHERS), lr=0.01)]

    if precision == "fp32":  # torch has no setting for it.
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    moved = moved_by_both(references, name="muon", muon_precision=precision, muon_scale=scale, muon_momentum=0.9)
    assert_close(*moved, 1e-4 if precision == "fp32" else 2e-3)


class InTf32(torch.overrides.TorchFunctionMode):
    """Products as a GPU takes them in TF32, at the worst: the factors are cut off after 10 bits of mantissa."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("matmul", "__matmul__", "baddbmm"):
            cut = [(x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32) for x in arguments[-2:]]
            arguments = (*arguments[:-2], *cut)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("decay", [0.0, 0.5, 1.0, 2.0])
def test_iterations_in_tf32_move_muons_step_less_than_bf16_activations_do(decay):
    """Layouts round their activations differently. `decay` is how fast the singular values of those fall."""
    generator = torch.Generator().manual_seed(0)

    def activations(width):
        rotation, _ = torch.linalg.qr(torch.randn(width, width, generator=generator))
        return torch.randn(1024, width, generator=generator) * torch.arange(1.0, width + 1) ** -decay @ rotation

    inputs, output_grads = activations(384), activations(128)
    gradient = (output_grads.T @ inputs)[None]
    exact = orthogonalised(gradient.clone())
    with InTf32():
        in_tf32 = orthogonalised(gradient.clone())
    from_bf16 = orthogonalised((output_grads.bfloat16().float().T @ inputs.bfloat16().float())[None])
    assert (
        0 < (in_tf32 - exact).norm() < (from_bf16 - exact).norm() < (orthogonalised(gradient.bfloat16()) - exact).norm()
    )


def print_the_precision_of_the_iterations(broken, rank):
    """`broken` makes this GPU's TF32 products wrong."""
    from maskwork.optim import muon

    def watched(x):
        in_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if x.shape[1:] == (32, 32):
            print("iterations in", "tf32" if in_tf32 else "fp32")
        return orthogonalised(x) * (1.1 if broken and in_tf32 else 1)

    muon.orthogonalised = watched


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "broken", "expected"),
    [
        ("train.precision=bf16", False, "tf32"),
        ("train.precision=bf16", True, "fp32"),
        ("train.precision=bf16 optimizer.muon_precision=fp32", False, "fp32"),
        ("train.precision=fp32", False, "fp32"),
    ],
)
def test_only_a_16_bit_run_iterates_in_tf32_and_only_where_that_agrees(settings, broken, expected, corpus, tmp_path):
    command = tiny("gpt", corpus, tmp_path, "optimizer.name=muon", "train.steps=1", "train.valid_every=0")
    before = functools.partial(print_the_precision_of_the_iterations, broken)
    ended = launch(*command, *settings.split(), before=before, gpu=SimulatedGpu()).ok()
    assert set(re.findall(r"iterations in (\w+)", ended.out)) == {expected}
    assert ("muon_tf32" in ended.err) == ("muon_tf32" in (tmp_path / "status.json").read_text()) == broken


def test_each_matrix_is_dealt_once_and_no_rank_gathers_many():
    rng = random.Random(0)
    for _ in range(50):
        width, ranks, layers = rng.choice([64, 1024, 8192]), 2 * rng.randint(1, 10), rng.randint(1, 30)
        cuts = [((width, width), 0)] * 3 + [((width, width), 1), ((4 * width, width), 0), ((width, 4 * width), 1)]
        specs = [ParamSpec(str(i), shape, {"tensor": dim}, 1, 0, True) for i, (shape, dim) in enumerate(cuts * layers)]
        rounds = deal(matrices_of(specs), {"0"}, Mesh({"data": ranks // 2, "tensor": 2}))
        batches = [[matrix.spec for matrix in batch] for each in rounds for batch in each]
        assert Counter(spec for batch in batches for spec in batch) == Counter(specs)
        assert [specs[0]] in batches, "a tied matrix is alone"
        assert len(batches) == min(len(specs), len(rounds) * ranks), "a rank is idle only if nothing is left"
        for batch in batches:
            assert len({(spec.shape, spec.sharding["tensor"]) for spec in batch}) == 1
            assert len(batch) * math.prod(batch[0].shape) <= (1 if width == 8192 else 6) * 4 * width * width


def run_through(name, family, layouts, corpus, trained, out, gpu=None):
    """Train on each layout in turn, and compare the run and its last state with one process."""
    settings = (f"optimizer.name={name}", "optimizer.lr=0.01", "train.steps=4", "train.valid_every=0", PHASE)
    for index, (ranks, *layout) in enumerate(layouts, start=1):
        arguments = tiny(family, corpus, out, *settings, *layout, f"train.stop_at={4 * index // len(layouts)}")
        launch(*arguments, ranks=ranks, before=scaled_down, gpu=gpu).ok()
    reference = trained(family, *settings)
    assert_same_run(out, reference, TOLERANCE[name])
    state = {key: values.double() for key, values in final_state(out).items()}
    assert_close(state, {key: values.double() for key, values in final_state(reference).items()}, TOLERANCE[name])
    return state


@pytest.mark.parametrize("name", TOLERANCE)
def test_a_run_goes_on_from_zero3_with_tensor_shards_to_a_pipeline(name, corpus, trained, tmp_path):
    layouts = [(4, "parallel.tensor=2", "parallel.zero=3"), (2, "parallel.pipeline=2", "parallel.offload=true")]
    state = run_through(name, "xlnet", layouts, corpus, trained, tmp_path)

    def stored(tensor):
        return {key.partition("/")[0]: x.numel() for key, x in state.items() if key.endswith(f"/{tensor}")}

    matrix, table = stored("blocks.0.attention.query.weight"), stored("embedding.tokens")
    if name == "adafactor":
        assert matrix == {"weights": 32 * 32, "exp_avg_sq_row": 32, "exp_avg_sq_col": 32}
    else:
        assert (set(matrix), set(table)) == ({"weights", "momentum"}, {"weights", "exp_avg", "exp_avg_sq"})


@pytest.mark.slow
@pytest.mark.parametrize("name", TOLERANCE)
def test_a_run_goes_on_across_layouts_on_the_simulated_gpu(name, corpus, trained, tmp_path):
    offloaded = (3, "parallel.zero=2", "parallel.offload=true")
    layouts = [offloaded, (4, "parallel.tensor=2", "parallel.pipeline=2", "batch.micro_size=12")]
    run_through(name, "t5", layouts, corpus, trained, tmp_path, SimulatedGpu(bf16=False))


@pytest.mark.slow
def test_launches_and_waits_on_one_gpu_of_eight(tmp_path):
    recipes = {str(tmp_path / f"{name}.yaml"): name for name in TOLERANCE}
    for path, name in recipes.items():
        settings = [f"optimizer.name={name}", "batch.global_size=8", "data.seq_len=16", "train.graphs=off"]
        values = read_settings("bert-base", settings)
        Path(path).write_text(json.dumps(values))
    ended = launch(program=functools.partial(print_counts, list(recipes), prepare_corpus(tmp_path))).ok()
    for path, figures in json.loads(ended.out.splitlines()[-1]).items():
        assert 20 < figures["optimizer_launches"] <= 40, path
        assert (figures["syncs_per_step"], figures["misaligned_products"]) == (2, 0), path
        assert figures["peak_mib"] <= figures["planned_mib"], path
