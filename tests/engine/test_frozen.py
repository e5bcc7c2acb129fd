"""Parameters that the optimizer does not hold: frozen ones of the trained model, and a whole second network."""

from dataclasses import replace

import pytest
import torch

from maskwork.checkpoint.weights import InitialWeights
from maskwork.model_parallel.param_spec import Box
from maskwork.models import build_model
from maskwork.runs.models import open_model
from maskwork.steps import Step
from tests.corpus import tiny
from tests.ranks import assert_same_run, history, launch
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
