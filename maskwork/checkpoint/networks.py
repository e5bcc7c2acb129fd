"""Saved models as a step's other networks need them: a teacher, some of its layers, and ELECTRA's two networks."""

import hashlib
import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import Weights
from maskwork.config import ObjectiveConfig
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.model_parallel.param_spec import Box
from maskwork.models import build_model
from maskwork.objectives.cloze import MaskingSettings
from maskwork.objectives.replaced_tokens import ReplacedSettings

_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_HASHED_AT_ONCE = 2**24


class Renamed(NamedTuple):
    """Weights that are stored under other names."""

    weights: Weights
    stored_name: Callable[[str], str]

    def read(self, name: str, box: Box) -> Tensor:
        return self.weights.read(self.stored_name(name), box)


class Summed(NamedTuple):
    """Weights of which some are stored as a difference from another tensor. With a `sign` of -1, the reverse."""

    weights: Weights
    added_to: Mapping[str, str]
    sign: int = 1

    def read(self, name: str, box: Box) -> Tensor:
        values = self.weights.read(name, box).float()
        if name not in self.added_to:
            return values
        return values + self.sign * self.weights.read(self.added_to[name], box).float()


class PaddedWithZeros(NamedTuple):
    """A model's weights, for tables of tokens that may be longer than its own."""

    saved: SavedModel

    def read(self, name: str, box: Box) -> Tensor:
        values, own = torch.zeros(box.rows, box.columns), box.overlap(Box.whole(self.saved.specs[name].shape))
        if own.size:
            values[own.slices(within=box)] = self.saved.read(name, own)
        return values


def with_layers(saved: SavedModel, layers: Sequence[int]) -> SavedModel:
    """A model of only these blocks, in this order. An encoder-decoder model keeps them in both stacks."""
    depth = min(saved.config.layers, saved.config.get("decoder_layers") or saved.config.layers)
    if max(layers) >= depth:
        raise UserError(f"teacher.layers names layer {max(layers)}, but {saved.name} has the layers 0 to {depth - 1}.")

    def stored_name(name: str) -> str:
        return _BLOCK_NUMBER.sub(lambda number: str(layers[int(number[0])]), name, count=1)

    config = saved.config.with_layers(layers)
    specs = {name: spec for name, spec in build_model(config).params.specs.items() if stored_name(name) in saved.specs}
    return replace(saved, config=config, specs=specs, weights=Renamed(saved.weights, stored_name))


def generator_of(saved: SavedModel) -> SavedModel | None:
    """The masked language model beside a discriminator. Only the checkpoints of its run have that."""
    settings = saved.run_config and ReplacedSettings.of(saved.run_config.objective)
    if not (settings and saved.checkpoint):
        return None
    config = settings.generator(saved.config)
    masking = ObjectiveConfig(name="masked_lm", **settings.model_dump(include=set(MaskingSettings.model_fields)))
    return replace(
        saved,
        config=config,
        specs=build_model(config).params.specs,
        weights=Renamed(saved.weights, settings.stored_name),
        training=saved.training.model_copy(update={"objective": masking, "objective_parts": (masking.name,)}),
    )


def content_digest(saved: SavedModel, collective: Collective) -> str:
    """A hash of a model's shape and of all its weights, which the ranks share out. Runs store it."""
    names = sorted(build_model(saved.config).params.specs)

    def of_tensor(name: str) -> str:
        digest, whole = hashlib.sha256(), Box.whole(saved.specs[name].shape)
        rows = max(1, _HASHED_AT_ONCE // whole.columns)
        for first in range(0, whole.rows, rows):
            band = saved.read(name, whole._replace(row=first, rows=min(rows, whole.rows - first)))
            digest.update(band.float().contiguous().numpy().data)
        return digest.hexdigest()

    own = collective.run_on_all(lambda: {name: of_tensor(name) for name in names[collective.rank :: collective.size]})
    shape = saved.config.model_dump(mode="json", exclude=saved.config.run_choices(), exclude_defaults=True)
    described = json.dumps([shape, collective.all_reduce(own, operator.or_)], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()
