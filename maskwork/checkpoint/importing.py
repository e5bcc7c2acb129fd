"""Importing: another program's model, read under our names and in our shapes."""

import functools
import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from maskwork.checkpoint.hf import ADAPTERS
from maskwork.checkpoint.hf.adapter import StateDictAdapter
from maskwork.checkpoint.hf.config import HFConfig
from maskwork.checkpoint.hf.weight_files import WeightFiles, read_json
from maskwork.config import ModelSettings, validate
from maskwork.errors import UserError
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.models import build_model, resolve_model

logger = logging.getLogger(__name__)

_CONFIG_FILES = ("config.json", "bert_config.json", "*options*.json")
# What a bare backbone's file puts at the top level, where others have a prefix.
_BACKBONE = re.compile(r"(embeddings|encoder|pooler|transformer\.layer|wte|wpe|h|ln_f|word_embedding|mask_emb|layer)\b")


class ImportedWeights:
    """The files of another program's model as a source of `Weights`, with the settings that build the same model."""

    def __init__(self, path: Path) -> None:
        """`path` is a folder, or a weight file with the other files beside it."""
        self.folder = path.parent if path.is_file() else path
        found = [file for pattern in _CONFIG_FILES for file in sorted(self.folder.glob(pattern))]
        hf_config = read_json(found[0]) if found else {}
        self.adapter = _choose_adapter(hf_config, path)
        self.tensors = WeightFiles(path)
        self.tensors.rename(self._standard_name)
        if not found and not any(name.startswith(self.adapter.prefix) for name in self.tensors.shapes):
            raise UserError(f"{self.folder} has no config.json, and its weights are not UniLM's.")
        try:
            settings = self.adapter.from_hf_config(hf_config, self.tensors)
            self.config = resolve_model(validate(ModelSettings, settings, "model"), 1)
        except (KeyError, TypeError) as error:
            raise UserError(f"The configuration of {path} lacks or misstates {error}.") from error
        except UserError as error:
            raise UserError(f"{path} cannot be imported. {error}") from error
        self.specs = self._supplied_specs()
        entries = list(self.adapter.entries(self.config))
        self._entries = {name: entry for entry in entries for name in entry.names if name in self.specs}
        self._check_shapes()
        self._check_unused({entry.hf_name for entry in entries})
        # A rank reads the boxes of one parameter one after another.
        self._converted = functools.lru_cache(1)(self._convert)

    def read(self, name: str, box: Box) -> Tensor:
        return self._converted(name)[box.slices()].clone()

    def _convert(self, name: str) -> Tensor:
        entry, shape = self._entries[name], self.specs[name].shape
        return entry.from_hf(self.tensors[entry.hf_name], shape)[name].reshape(shape[0], -1)

    def _standard_name(self, hf_name: str) -> str:
        """The name that the adapter uses. Older files call a norm's tensors gamma and beta."""
        hf_name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", hf_name))
        bare = _BACKBONE.match(hf_name) and not hf_name.startswith(self.adapter.prefix)
        return self.adapter.prefix + hf_name if bare else hf_name

    def _supplied_specs(self) -> dict[str, ParamSpec]:
        """The parameters that the files supply: all that the model needs, and a pooler for a later classifier."""
        needed = build_model(self.config).params.specs
        hf_names = {name: entry.hf_name for entry in self.adapter.entries(self.config) for name in entry.names}
        if missing := sorted({hf_names[name] for name in needed} - self.tensors.shapes.keys()):
            raise UserError(f"{self.tensors.path} lacks {len(missing)} tensors: {', '.join(missing[:5])}.")
        pooler = [name for name in hf_names if name.startswith("pooler.") and hf_names[name] in self.tensors]
        if not pooler:
            return needed
        classifier = build_model(self.config.changed(head="classify", labels=("",))).params.specs
        return {name: classifier[name] for name in pooler} | needed

    def _check_shapes(self) -> None:
        for entry in self._entries.values():
            parts = [torch.empty(self.specs[name].shape, device="meta") for name in entry.names]
            found, implied = self.tensors.shape(entry.hf_name), tuple(entry.to_hf(parts).shape)
            if found != implied:
                raise UserError(
                    f"{self.tensors.path}: {entry.hf_name} is {found}, but the configuration implies {implied}."
                )

    def _check_unused(self, known: set[str]) -> None:
        """Refuse unknown tensors in the backbone. Any others belong to a head, which a run can do without."""
        path = self.tensors.path
        unknown = [name for name in self.tensors.shapes if name not in known]
        unknown = [name for name in unknown if not re.search(self.adapter.redundant, name)]
        if any(name.startswith(self.adapter.prefix) for name in unknown):
            raise UserError(f"{path} has tensors that its architecture does not: {', '.join(unknown[:5])}.")
        if unknown:
            logger.warning("Not using the head of %s: %s.", path, ", ".join(unknown))


def _choose_adapter(hf_config: HFConfig, path: Path) -> StateDictAdapter:
    model_type = hf_config.get("model_type")
    for adapter in ADAPTERS.values():
        if model_type == adapter.model_type or adapter.recognises(hf_config):
            return adapter
    raise UserError(
        f"{path} has the architecture '{model_type}'. These can be imported: {', '.join(ADAPTERS)}, and UniLM."
    )
