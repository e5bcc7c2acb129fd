"""Parameters that the optimizer does not hold: those that `train.only` or a step freezes, and a second network.

`tests/optim/test_optimizers.py` compares freezing with torch's optimizers.
"""

from dataclasses import replace

import pytest
import torch

from maskwork.checkpoint.weights import InitialWeights
from maskwork.config import read_settings
from maskwork.model_parallel.param_spec import Box
from maskwork.models import build_model
from maskwork.planning.estimates.memory_model import Replica
from maskwork.planning.freezing import tensor_kinds
from maskwork.runs.models import open_model
from maskwork.steps import Step
from tests.checkpoint.support import weights_of
from tests.corpus import tiny
from tests.ranks import assert_same_run, history, launch
from tests.recipes import config_of
from tests.simulated_cuda import SimulatedGpu
from tests.tasks.support import finetune, labelled
from tests.training.test_resume import final_state

SETTINGS = ("step.name=tests.engine.test_frozen:WithTeacher", "train.steps=4", "batch.micro_size=2")


class WithTeacher(Step):
    """Freezes the tied embedding and the first block. The loss that it reports includes a frozen network's."""

    def declare_networks(self):
        params = self.model.params
        params.freeze(name for layer in self.model.layers[:2] for name in params.used_by(layer))
        return super().declare_networks() | {"teacher": self.network("teacher", self.model.config, trained=False)}

    def run(self, engine, micro_batches, learn):
        teachers = engine.forward([replace(ctx, network="teacher") for ctx in micro_batches])
        return [*teachers, *super().run(engine, micro_batches, learn)]


@pytest.mark.parametrize(
    "layouts",
    [
        ((2, "parallel.zero=3"), (2, "parallel.pipeline=2")),
        pytest.param(
            ((4, "parallel.tensor=2", "parallel.sequence=true"), (2, "parallel.zero=2")), marks=pytest.mark.slow
        ),
        pytest.param(((2, "parallel.offload=true"), (3, "parallel.zero=3")), marks=pytest.mark.slow),
    ],
)
def test_frozen_weights_are_loaded_saved_and_resumed_on_any_layout(layouts, corpus, trained, tmp_path):
    for stop, (ranks, *layout) in zip((2, 4), layouts, strict=True):
        launch(*tiny("gpt", corpus, tmp_path, *SETTINGS, *layout, f"train.stop_at={stop}"), ranks=ranks).ok()
    assert_same_run(tmp_path, trained("gpt", *SETTINGS))
    assert history(tmp_path)[0]["loss"] > 1.9 * history(trained("gpt"))[0]["loss"], "the teacher has run too"

    state, config = final_state(tmp_path), open_model(tmp_path).config
    model = build_model(config)
    networks, specs = WithTeacher(model).networks, model.params.specs
    frozen = {name for name, spec in specs.items() if not spec.trainable}
    frozen |= set(model.params.used_by(networks["teacher"].model))
    assert {"embedding.tokens", "teacher.embedding.tokens"} < frozen < set(specs)
    for name, spec in specs.items():
        first = InitialWeights(specs, 0).read(name, Box.whole(spec.shape))
        assert torch.equal(state[f"weights/{name}"], first) == (name in frozen), name
        assert (f"exp_avg/{name}" in state) == (name not in frozen), name


PHASES = (
    "train.only=[embedding]",
    "phases=[{after_step: 1, train: {only: [output, vectors]}}, {after_step: 2, train: {only: [matrices]}}, "
    "{after_step: 3, train: {only: null}}]",
    "train.steps=4",
    "train.valid_batches=1",
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "optimizer", "ranks", "layout"),
    [
        ("gpt", "adamw", 3, "parallel.pipeline=3"),  # At first the middle stage has nothing to train.
        slow("t5", "adafactor", 3, "parallel.pipeline=3 parallel.offload=true"),
        slow("bert", "muon", 2, "parallel.zero=3 parallel.recompute=true"),
        slow("xlnet", "adafactor", 4, "parallel.tensor=2 parallel.sequence=true"),
        slow("elmo", "adagrad", 2, "parallel.zero=2"),
    ],
)
def test_every_layout_freezes_by_phase_as_one_process_does(family, optimizer, ranks, layout, corpus, trained, tmp_path):
    settings = (*PHASES, f"optimizer.name={optimizer}")
    launch(*tiny(family, corpus, tmp_path, *settings, *layout.split(), "batch.micro_size=3"), ranks=ranks).ok()
    assert_same_run(tmp_path, reference := trained(family, *settings))
    ours, expected = final_state(tmp_path), final_state(reference)
    assert ours.keys() == expected.keys()
    for name in (name for name in expected if name.startswith("weights/") and not name.endswith("key.bias")):
        torch.testing.assert_close(ours[name], expected[name], atol=1e-4, rtol=1e-3, msg=name)


@pytest.mark.parametrize("options", [{}, slow({"gpu": SimulatedGpu()})])
def test_a_16_bit_run_saves_frozen_weights_unchanged_and_without_state_until_it_is_amended(options, corpus, tmp_path):
    settings = ("train.precision=bf16", "train.valid_every=0", *["train.graphs=on"] * bool(options))
    command = tiny("gpt", corpus, tmp_path, *settings, "train.steps=4")
    assert "Only " in launch(*command, "train.only=matrices", "train.stop_at=3", ranks=2, **options).ok().err
    specs, state = build_model(open_model(tmp_path).config).params.specs, final_state(tmp_path)
    for name, spec in specs.items():
        first = InitialWeights(specs, 0).read(name, Box.whole(spec.shape))
        assert (f"exp_avg/{name}" in state) == spec.is_linear_map != torch.equal(state[f"weights/{name}"], first), name

    refused = launch(*command, "train.only=embedding", **options)
    assert refused.status == 2 and "train.only" in refused.err and "--amend" in refused.err
    launch(*command, "train.only=embedding", "--amend", **options).ok()
    later = {name: values for name, values in final_state(tmp_path).items() if name.startswith(("weights", "exp_avg"))}
    changed = {name for name, values in later.items() if name not in state or not torch.equal(values, state[name])}
    tables = ("embedding.tokens", "embedding.positions")
    assert changed == {f"{kind}/{name}" for kind in ("weights", "exp_avg", "exp_avg_sq") for name in tables}
    assert all(name in later for name in state if name.startswith("exp_avg")), "the matrices' moments rest"


def test_fine_tuning_can_train_the_tasks_layer_alone(trained, tmp_path):
    examples = labelled(tmp_path / "examples.csv", 24)
    finetune("classify", trained("bert"), examples, examples, tmp_path / "run", "train.only=output")
    before, after = weights_of(trained("bert")), weights_of(tmp_path / "run")
    assert len(shared := before.keys() & after.keys()) > 40
    assert [name for name in shared if not torch.equal(before[name], after[name])] == []
    assert after["task.classes.bias"].any(), "it starts as zeros"


def config_with(preset, *settings):
    return config_of(read_settings(preset, ["data.train=text", "out=run", *settings]))


def test_the_kinds_of_tensor():
    def named(kind, config):
        return {name for name, each in tensor_kinds(build_model(config)).items() if each == kind}

    bert, t5 = config_with("bert-tiny").model, config_with("t5-tiny", "model.version=1.1").model
    assert named("embedding", bert) == {"embedding.tokens", "embedding.positions", "embedding.segments"}
    assert named("output", bert) == {"head.bias"}
    assert named("output", bert.changed(head="classify", labels=("a", "b"))) == {
        "task.classes.weight",
        "task.classes.bias",
    }
    assert len(named("output", t5)) == len(named("embedding", t5)) == 1
    assert {"encoder.position_bias", "decoder.norm.weight"} < named("vectors", t5)


def test_the_plan_gives_frozen_tensors_no_gradient_and_no_state():
    config = config_with("gpt-tiny", "train.only=[embedding]", "train.precision=bf16")
    model = build_model(config.model)
    memory = Replica.of(config, Step(model), [range(len(model.parts()))]).memory(replicas=1, micro_size=1)
    sizes = {name: spec.size for name, spec in model.params.specs.items()}
    tables = sizes["embedding.tokens"] + sizes["embedding.positions"]
    assert (memory["weights"], memory["gradients"], memory["optimizer"]) == (
        2 * sum(sizes.values()),
        4 * tables,
        12 * tables,
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.only=[output]", "Its output layer is its embedding table"),
        ("phases=[{after_step: 2, train: {only: output}}]", "leaves nothing of this model to train"),
        ("train.only=[]", "To train everything, give null"),
        ("train.only=[embeddings]", "'embedding'"),
    ],
)
def test_a_choice_that_trains_nothing_is_refused_before_the_first_step(setting, message, corpus, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, setting))
    assert ended.status == 2 and message in ended.err and not history(tmp_path), ended.err
