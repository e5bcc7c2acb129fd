"""`monitoring.layers_every`: against hooks on transformers' model, and across layouts."""

import math
from functools import partial
from itertools import islice

import pytest
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from maskwork.collation import collate
from maskwork.config import read_settings
from maskwork.data_pipeline.loader.build import SourceCatalog
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from tests.corpus import tiny
from tests.marks import exhaustive, slow
from tests.ranks import assert_same_run, history, launch
from tests.recipes import config_of
from tests.simulated_cuda import SimulatedGpu
from tests.simulated_cuda.gpu import TRAINING_SECTIONS
from tests.training.test_simulated_gpu import scaled_down

FIELDS = ("layer_grad_norm", "layer_weight_norm", "layer_max_activation")
EVERY = "monitoring.layers_every=2"


def test_the_figures_are_those_of_hooks_on_transformers_model(corpus, cli, tmp_path):
    run, export = tmp_path / "run", tmp_path / "export"
    command = tiny("llama", corpus, run, EVERY, "model.dropout=0", "optimizer.lr=0.05", "batch.micro_size=4")
    launch(*command, "train.stop_at=1").ok()
    assert cli("export", run, "--out", export).status == 0
    launch(*command, "train.stop_at=2").ok()
    first, line = history(run)
    assert not first.keys() & FIELDS

    theirs = AutoModelForCausalLM.from_pretrained(export, attn_implementation="sdpa")
    blocks = {f"blocks.{index}": block for index, block in enumerate(theirs.model.layers)}
    layers, largest = {"embedding": theirs.model.embed_tokens, **blocks}, {}
    catalog = SourceCatalog(ModelTokenizer.load(run), {str(corpus): str(corpus)})
    (rows,) = islice(catalog.mixture(config_of(read_settings(run / "config.yaml"))).batches(range(12)), 1, 2)
    batch = collate(rows.examples, 0)
    document = batch.inputs.document
    for name, layer in layers.items():
        layer.register_forward_hook(
            lambda _, __, x, name=name: largest.update({name: x[document >= 0].abs().max().item()})
        )
    mask = (document[:, :, None] == document[:, None]).tril()[:, None]
    logits = theirs(batch.inputs.ids.long(), mask, batch.inputs.position.long()).logits
    at_targets = logits.take_along_dim(batch.targets.long()[:, :, None], 1)
    F.cross_entropy(at_targets[batch.labels >= 0], batch.labels[batch.labels >= 0].long()).backward()

    own = {name: set(layer.parameters()) for name, layer in layers.items()}
    own["head"] = set(theirs.parameters()).difference(*own.values())

    def norms(of):
        return {name: math.hypot(*(of(each).norm().item() for each in parameters)) for name, parameters in own.items()}

    assert list(line["layer_grad_norm"]) == list(own)
    assert line["layer_grad_norm"] == pytest.approx(norms(lambda each: each.grad), rel=1e-4)
    assert line["layer_weight_norm"] == pytest.approx(norms(lambda each: each), rel=1e-5)
    assert line["layer_max_activation"] == pytest.approx(largest, rel=1e-4)


def assert_same_figures(run, reference, tolerance=1e-4):
    for line, expected in zip(history(run), history(reference), strict=True):
        for field in FIELDS:
            assert (field in line) == (line["step"] % 2 == 0)
            assert line.get(field, {}) == pytest.approx(expected.get(field, {}), rel=tolerance), field
        if "layer_grad_norm" in line:
            assert math.hypot(*line["layer_grad_norm"].values()) == pytest.approx(line["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("t5", 2, "parallel.zero=3 batch.micro_size=1"),
        slow("xlnet", 4, "parallel.tensor=2 parallel.sequence=true parallel.pipeline=2 parallel.recompute=true"),
        exhaustive("bert", 4, "parallel.context=2 parallel.tensor=2 parallel.sequence=true batch.micro_size=2"),
        exhaustive("t5", 4, "parallel.pipeline=2 parallel.interleave=2 parallel.offload=true batch.micro_size=3"),
        exhaustive("elmo", 2, "parallel.zero=2 batch.micro_size=1"),
    ],
)
def test_every_layout_gives_the_same_figures_and_the_same_run(family, ranks, layout, corpus, trained, tmp_path):
    launch(*tiny(family, corpus, tmp_path, EVERY, *layout.split()), ranks=ranks).ok()
    assert_same_figures(tmp_path, trained(family, EVERY))
    assert_same_run(tmp_path, trained(family))


@pytest.mark.slow
def test_a_frozen_layer_has_weights_and_no_gradient(corpus, tmp_path):
    launch(*tiny("gpt", corpus, tmp_path, EVERY, "train.only=embedding", "train.precision=bf16"), ranks=2).ok()
    _, early, _, late, *_ = history(tmp_path)
    assert early["layer_grad_norm"] == pytest.approx({"embedding": early["grad_norm"]})
    assert early["layer_weight_norm"]["blocks.1"] == late["layer_weight_norm"]["blocks.1"] > 0


@pytest.mark.slow
def test_cuda_graphs_give_the_same_figures(corpus, trained, tmp_path):
    """A measured pass is captured at step 2, and is a replay from step 4."""
    command = tiny("gpt", corpus, tmp_path, EVERY, "train.graphs=on", "batch.micro_size=6")
    assert "CUDA graphs agree" in launch(*command, gpu=SimulatedGpu(bf16=False)).ok().err
    assert_same_figures(tmp_path, trained("gpt", EVERY))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_other_steps_launch_nothing_for_it(corpus, tmp_path):
    def counts(every):
        gpu = SimulatedGpu(sections=TRAINING_SECTIONS, reports=tmp_path / f"reports-{every}")
        settings = (f"monitoring.layers_every={every}", "train.steps=3", "train.valid_every=0", "train.graphs=off")
        launch(*tiny("gpt", corpus, tmp_path / str(every), *settings), gpu=gpu).ok()
        return gpu.report()["sections"]["step"]

    without, measured = counts(0), counts(2)
    assert without[1] != measured[1] and without[2] == measured[2]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_fp16_with_offload_gives_no_gradient_norms_until_its_loss_scale_fits(corpus, tmp_path):
    settings = ("train.precision=fp16", "parallel.zero=3", "parallel.offload=true", "parallel.tensor=2")
    command = tiny("gpt", corpus, tmp_path, "monitoring.layers_every=1", "train.valid_every=0", *settings)
    launch(*command, ranks=2, gpu=SimulatedGpu(), before=partial(scaled_down, first_scale_power=21)).ok()
    first, *_, last = history(tmp_path)
    assert first["skipped"] and "layer_grad_norm" not in first and first["layer_max_activation"]
    assert math.hypot(*last["layer_grad_norm"].values()) == pytest.approx(last["grad_norm"], rel=1e-3)
