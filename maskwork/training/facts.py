"""Opening a run, its initial model and its devices, and taking from them the plain facts that planning needs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from maskwork.checkpoint.importing import ImportedWeights
from maskwork.checkpoint.networks import with_layers
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import dotted
from maskwork.config.loading import Command
from maskwork.config.methods.networks import OpenedTeacher
from maskwork.config.urls import is_url
from maskwork.data_pipeline.corpus import Corpus, is_prepared
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.distributed.collective import Collective
from maskwork.distributed.context import DistContext
from maskwork.distributed.precision import has_bf16
from maskwork.errors import UserError
from maskwork.ops.fused.grouped import grouped_products_wait
from maskwork.planning.amendment import stored_phases
from maskwork.planning.facts import Devices, Facts, InitialModel, StoredRun, TeacherModel
from maskwork.planning.recipe import Recipe
from maskwork.planning.resolve import resolve, with_vocab_size
from maskwork.runs.models import open_initial_model, open_model
from maskwork.runs.writer import RunWriter
from maskwork.training.networks import open_teacher, teacher_settings
from maskwork.training.written import Places, places_in

logger = logging.getLogger(__name__)


class Opened(NamedTuple):
    """The facts of a run, and the models that it reads."""

    facts: Facts
    initial_model: SavedModel | None
    teacher: SavedModel | None


def open_facts(command: Command, places: Places, writer: RunWriter, world: DistContext, amend: bool) -> Opened:
    """For the run that this job holds. It is a collective."""
    saved = _initial_model(places, world.collective)
    family = places.family or (saved.config.family if saved else "")
    facts = run_facts(writer, family, world, amend)
    if not saved and facts.stored and not facts.stored.step:  # It begins again, from what it began from.
        saved = _initial_model(places._replace(init_from=facts.stored.first.model.init_from), world.collective)
    return _with_models(command, facts, saved, world.collective)


def _with_models(command: Command, facts: Facts, initial: SavedModel | None, collective: Collective) -> Opened:
    """Opens the teacher, if the run has one. A student that takes some layers starts from a model of just those."""
    teacher = None
    if settings := collective.run_on_all(lambda: teacher_settings(command.values, facts.stored)):
        teacher = open_teacher(settings, collective)
        facts = replace(facts, teacher=TeacherModel(teacher.config, teacher.training.objective_parts, teacher.folder))
        if (layers := settings.layers) and (whole := initial) and not whole.is_resumed:
            initial = collective.run_on_all(lambda: with_layers(whole, layers))
    return Opened(replace(facts, initial_model=facts_of(initial) if initial else None), initial, teacher)


def run_facts(writer: RunWriter, family: str, world: DistContext, amend: bool = False) -> Facts:
    """All but those of an initial model. It is a collective."""
    stored = world.collective.run_on_all(lambda: _stored_run(writer, family, amend))
    return Facts(stored=stored, has_bf16=not world.collective.any(not has_bf16(world.device)))


def facts_of(saved: SavedModel) -> InitialModel:
    record = saved.training
    return InitialModel(
        name=saved.name,
        config=saved.config,
        longest_row=saved.longest_row,
        base_model=record.base_model,
        objective=record.objective,
        seq_len=record.seq_len,
        memory=record.memory,
        negatives=record.negatives,
        sentence_model=saved.sentence_model,
        dropouts=saved.weights.dropouts if isinstance(saved.weights, ImportedWeights) else {},
        resumed=saved.run_config if saved.is_resumed else None,
    )


def devices_of(world: DistContext) -> Devices:
    """As this rank sees them. What is free for micro-batches is known only once the kernels are chosen."""
    on_gpu = world.device.type == "cuda"
    gpu_memory = torch.cuda.get_device_properties(world.device).total_memory if on_gpu else 0
    host_memory = psutil.virtual_memory().total
    grouped = on_gpu and not grouped_products_wait(world.device, torch.bfloat16)
    return Devices(
        ranks=world.size,
        type=world.device.type,
        gpu_memory=gpu_memory,
        host_memory=host_memory,
        has_grouped_kernel=grouped,
    )


def resolve_new_run(
    command: Command, defaults: Mapping[str, Any] | None = None, has_bf16: bool | None = None
) -> tuple[Recipe, SavedModel | None]:
    """The recipe that the command would begin, and its initial model, for those who only look. It needs no `out`."""
    given = dotted(command.values)
    if "out" in given:
        saved = _initial_model(places_in(command.values), Collective())
    else:
        name = given.get("model.init_from")
        saved = open_model(str(name), family=given.get("model.family")) if name else None
    facts, saved, _ = _with_models(command, Facts(has_bf16=has_bf16), saved, Collective())
    return resolve(command, facts, defaults), saved


def with_named_tokenizer(recipe: Recipe) -> Recipe:
    """With the size of `data.tokenizer`, for those who only look."""
    if (name := recipe.first.data.tokenizer) and not recipe.first.model.rows.predicts_words:
        try:
            return with_vocab_size(recipe, ModelTokenizer.named(name).vocabulary.size)
        except UserError as error:  # It may lie only on the cluster.
            logger.warning("%s The plan leaves that tokenizer out; model.vocab_size can stand in for it.", error)
    return recipe


def with_expected_vocabulary(recipe: Recipe) -> Recipe:
    """With the vocabulary that the run will probably have, for planning before its data is prepared."""
    first = recipe.first
    path, size = first.data.train[0].path, first.model.vocab_size
    if not size and not is_url(path) and is_prepared(path):
        size = Corpus(path).manifest.vocab_size
    if not size and isinstance(first.teacher, OpenedTeacher):
        size = first.teacher.shape.vocab_size
    return with_vocab_size(recipe, size or first.data.vocab_size)


def _initial_model(places: Places, collective: Collective) -> SavedModel | None:
    if not places.init_from:
        return None
    remote = places.checkpoint.remote
    return open_initial_model(places.init_from, places.out, places.branch_from, remote, places.family, collective)


def _stored_run(writer: RunWriter, family: str, amend: bool) -> StoredRun | None:
    """The run that the command would continue. Making a branch is an amendment too."""
    if not writer.stored_settings:
        return None
    folder = writer.parent or writer.files.folder
    run = StoredRun(folder, stored_phases(writer.stored_settings, family, folder), 0, amend or bool(writer.parent))
    if not writer.checkpoint:
        return run
    manifest = writer.checkpoint.manifest
    run = replace(run, step=manifest.progress.step)
    begun = {place.origin: key.rpartition("-")[0] for key, place in manifest.places.items()}
    current = {source.origin: each for source, each in zip(run.last.data.train, manifest.fingerprints, strict=True)}
    return replace(
        run,
        batches=manifest.progress.batches,
        fingerprints=begun | current,
        digests=manifest.digests,
        missing=frozenset(source.path for source in run.first.data.train if not Path(source.path).exists()),
        held_out_by_position=manifest.progress.held_out_by_position,
    )
