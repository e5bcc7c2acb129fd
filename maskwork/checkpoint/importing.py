"""Another program's model, seen through its table under our names."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maskwork.checkpoint.hf import ADAPTERS, StateDictAdapter
from maskwork.checkpoint.hf.weight_files import ForeignTensors, read_json
from maskwork.config import ModelSettings, validate
from maskwork.errors import UserError
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.models import build_model, resolve_model

logger = logging.getLogger(__name__)

_SETTINGS = ("config.json", "bert_config.json", "*options*.json")
# What a bare backbone's file puts at the top level, where others have a prefix.
_BACKBONE = re.compile(r"(embeddings|encoder|pooler|transformer\.layer|wte|wpe|h|ln_f|word_embedding|mask_emb|layer)\b")


class Imported:
    def __init__(self, path: Path) -> None:
        """`path` is a folder, or a weight file with the other files beside it."""
        folder = path.parent if path.is_file() else path
        found = [file for pattern in _SETTINGS for file in sorted(folder.glob(pattern))]
        settings = read_json(found[0]) if found else {}
        self.table = _table(settings, path)
        self.tensors = ForeignTensors(path)
        self.tensors.rename(self._current_name)
        if not found and not any(name.startswith("bert.") for name in self.tensors.shapes):
            raise UserError(f"{folder} has no config.json, and its weights are not UniLM's.")
        try:
            self.config = resolve_model(
                validate(ModelSettings, self.table.from_hf_config(settings, self.tensors), "model"), 1
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"The configuration of {path} lacks or misstates {error}.") from error
        except UserError as error:
            raise UserError(f"{path} cannot be imported. {error}") from error
        self.specs = self._match()
        self._converted = functools.lru_cache(1)(self._convert)

    def read(self, name: str, box: Box) -> Tensor:
        return self._converted(name)[box.slices()].clone()

    def _current_name(self, name: str) -> str:
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        bare = _BACKBONE.match(name) and not name.startswith(self.table.prefix)
        return self.table.prefix + name if bare else name

    def _match(self) -> dict[str, ParamSpec]:
        """The parameters that the files supply. Anything missing, misshapen or unknown is an error."""
        needed = build_model(self.config).store.specs
        # A bare BERT has a pooler that only another head would use.
        optional = (
            build_model(self.config.changed(head="classify", labels=("",))).store.specs if self.config.segments else {}
        )
        specs = {name: spec for name, spec in optional.items() if name.startswith("pooler.")} | needed
        entries = list(self.table.entries(self.config))
        self.entries = {
            name: entry for entry in entries for name in entry.ours if name in specs and entry.theirs in self.tensors
        }
        if missing := [
            entry.theirs for entry in entries if entry.ours[0] in needed and entry.theirs not in self.tensors
        ]:
            raise UserError(f"{self.tensors.path} lacks {len(missing)} tensors: {', '.join(missing[:5])}.")
        for entry in self.entries.values():
            expected = tuple(
                entry.to_theirs([torch.empty(specs[name].shape, device="meta") for name in entry.ours]).shape
            )
            if self.tensors.shape(entry.theirs) != expected:
                raise UserError(
                    f"{self.tensors.path}: {entry.theirs} is {self.tensors.shape(entry.theirs)}, "
                    f"but the configuration implies {expected}."
                )
        known = {entry.theirs for entry in entries}
        if unknown := [
            name for name in self.tensors.shapes if name not in known and not re.search(self.table.redundant, name)
        ]:
            if any(name.startswith(self.table.prefix) for name in unknown):
                raise UserError(
                    f"{self.tensors.path} has tensors that its architecture does not: {', '.join(unknown[:5])}."
                )
            logger.warning("Not using the head of %s: %s.", self.tensors.path, ", ".join(unknown))
        return {name: specs[name] for name in self.entries}

    def _convert(self, name: str) -> Tensor:
        entry, shape = self.entries[name], self.specs[name].shape
        return entry.to_ours(self.tensors[entry.theirs], shape)[entry.ours.index(name)].reshape(shape[0], -1)


def _table(settings: dict[str, Any], path: Path) -> StateDictAdapter:
    # Early BERT files, and UniLM's, name no type.
    kind = settings.get("model_type") or (
        "elmo" if "char_cnn" in settings else "bert" if not settings or "hidden_size" in settings else None
    )
    if (kind := "bert" if kind == "unilm" else kind) not in ADAPTERS:
        raise UserError(
            f"{path} has the architecture '{kind}'. These can be imported: {', '.join(ADAPTERS)}, and UniLM."
        )
    return ADAPTERS[kind]
