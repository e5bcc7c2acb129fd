"""The weights of a step's networks: what a new run starts from, and the teacher, which every job reads again."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from maskwork.checkpoint.init import PretrainedWeights, WordVectorWeights
from maskwork.checkpoint.networks import PaddedWithZeros, Renamed, Summed, content_digest, generator_of
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import InitialWeights, Weights
from maskwork.config import ModelConfig, named_family, validate
from maskwork.config.loading import extended
from maskwork.config.methods.networks import GENERATOR, GeneratorSettings, TeacherSettings
from maskwork.data_pipeline.tokenizer.adopting import TokenSources
from maskwork.distributed.collective import Collective
from maskwork.errors import AnotherRun, UserError
from maskwork.model_parallel.param_spec import Box
from maskwork.models import build_model
from maskwork.models.forward_context import MAIN, TEACHER
from maskwork.planning.facts import StoredRun
from maskwork.planning.freezing import frozen_tensors
from maskwork.planning.run_plan import RunPlan
from maskwork.runs.models import open_model, open_on_all
from maskwork.steps import Step
from maskwork.training.inputs import TrainingInputs

logger = logging.getLogger(__name__)


def teacher_settings(values: Mapping[str, Any], stored: StoredRun | None) -> TeacherSettings | None:
    """The command's, over the resumed run's. A stored file never decides what code is imported."""
    own = stored.first.teacher if stored else None
    kept = {TEACHER: own.model_dump(exclude={"family"})} if own else {}
    section = extended(kept, {TEACHER: values[TEACHER]} if TEACHER in values else {}).get(TEACHER)
    if section is None:
        return None
    settings = validate(TeacherSettings, section, TEACHER)
    return settings.changed(family=settings.family or named_family(values))


def open_teacher(settings: TeacherSettings, collective: Collective) -> SavedModel:
    """It is a collective."""
    name = settings.model
    try:
        teacher = open_on_all(name, collective, settings.family)
        if not teacher.has_tokenizer:
            raise UserError(f"{name} has no tokenizer to compare with the run's. Copy it into {teacher.folder}.")
        collective.run_on_all(lambda: teacher.tokenizer)
    except UserError as error:
        error.args = (f"teacher.model: {error}",)  # Its class says whether it may pass, and which rank reports it.
        raise
    return teacher


def teacher_record(teacher: SavedModel, stored: StoredRun | None, collective: Collective) -> dict[str, str]:
    """What checkpoints hold in the place of the teacher's weights. A run that has begun refuses any others."""
    digest = content_digest(teacher, collective)
    step = f", at step {teacher.checkpoint.manifest.progress.step:,}" if teacher.checkpoint else ""
    known, _, described = (stored.digests.get(TEACHER, "") if stored else "").partition(" ")
    if stored and known not in ("", digest):
        raise AnotherRun(
            f"The teacher {teacher.name}{step} is not the one that {stored.folder} has learned from, which was "
            f"{described}. Name that one as teacher.model, which may be a folder in a run's `checkpoints`. To go on "
            f"with another, choose another `out`, with model.init_from={stored.folder}."
        )
    config = teacher.config
    described = f"a {config.family} of {sum(spec.size for spec in teacher.specs.values()):,} parameters{step}"
    logger.info("The teacher is %s: %s.", teacher.name, described)
    return {TEACHER: f"{digest} {described}"}


def teachers_weights(teacher: SavedModel) -> Weights:
    return _under(TEACHER, PaddedWithZeros(teacher))


def first_weights(plan: RunPlan, inputs: TrainingInputs, step: Step) -> Weights:
    """For all of a new run's networks. One that has no model to start from starts from the seed."""
    config, specs = plan.config, plan.model.params.specs
    seeded = InitialWeights(specs, config.seed)

    def fitted(saved: SavedModel, model: ModelConfig, tokens: TokenSources = inputs.token_sources) -> PretrainedWeights:
        return PretrainedWeights(saved, model, build_model(model).params.specs, config.seed, tokens)

    sources: dict[str, Weights] = dict.fromkeys(step.networks, seeded)
    if inputs.initial_model:
        sources[MAIN] = pretrained = fitted(inputs.initial_model, config.model)
        if stuck := sorted(frozen_tensors(plan.model, config.train.only).intersection(pretrained.random)):
            logger.warning(
                "train.only freezes %s while they are still random, so the rest learns to suit random weights. "
                "Leave train.only out, or start from a model that has them.",
                ", ".join(stuck),
            )
    elif config.model.word_vectors and inputs.tokenizer:
        sources[MAIN] = WordVectorWeights(config.model.word_vectors, inputs.tokenizer, specs, config.seed)
    for name, origin in step.origins().items():
        model = step.networks[name].model.config
        sources[name] = _under(name, fitted(open_model(origin, family=model.family), model, TokenSources()))
    if inputs.teacher:
        sources[TEACHER] = teachers_weights(inputs.teacher)
    weights = _ByNetwork(sources)
    if not (replacing := GeneratorSettings.of(config.objective)):
        return weights
    added_to, model = replacing.added_to, step.networks[GENERATOR].model.config
    if (earlier := _earlier_generator(inputs.initial_model, model)) is not None:
        sources[GENERATOR] = _under(GENERATOR, fitted(earlier, model))
        return Summed(weights, added_to, sign=-1)
    own = {generators: name for name, generators in added_to.items()}  # The differences so start at zero.
    return Summed(Renamed(weights, lambda name: own.get(name, name)), added_to, sign=-1)


def _earlier_generator(initial: SavedModel | None, wanted: ModelConfig) -> SavedModel | None:
    found = initial and generator_of(initial)
    if found and (found.config.layers, found.config.width) == (wanted.layers, wanted.width):
        return replace(found, name=f"the generator of {found.name}")
    if initial:
        logger.warning("%s has no generator of this size. All of it starts random but the embedding.", initial.name)
    return None


def _under(network: str, weights: Weights) -> Weights:
    return Renamed(weights, lambda name: name.removeprefix(f"{network}."))


class _ByNetwork(NamedTuple):
    sources: Mapping[str, Weights]

    def read(self, name: str, box: Box) -> Tensor:
        return self.sources.get(name.partition(".")[0], self.sources[MAIN]).read(name, box)
