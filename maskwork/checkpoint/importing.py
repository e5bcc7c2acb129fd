"""Importing: another program's model, read under our names and in our shapes."""

import functools
import json
import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maskwork.checkpoint.hf import ADAPTERS
from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter
from maskwork.checkpoint.hf.config import BOOKKEEPING, INERT, LABELS, HFConfig, changing_options
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.checkpoint.training_record import RECORD_KEY, TrainingRecord
from maskwork.config import ModelSettings, validate
from maskwork.errors import UserError
from maskwork.io.files import read_json
from maskwork.io.manifest import parse
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.models import build_model, resolve_model

logger = logging.getLogger(__name__)

HEAD_PARAMETERS = ("head.", "task.", "pooler.")
"""What the names of parameters outside the backbone start with."""

_CONFIG_FILES = ("config.json", "bert_config.json", "*options*.json")
# Options of every architecture in transformers, each with the only value that is supported.
_FIXED: dict[str, Any] = {
    **dict.fromkeys(("is_decoder", "is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
    "cross_attention_hidden_size": None,
    "pruned_heads": {},
}
# What DistributedDataParallel and torch.compile add to the names of the model that they wrap.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
# What a bare backbone's file puts at the top level, where others have a prefix.
_BACKBONE = re.compile(
    r"(embeddings|embeddings_project|encoder|pooler|transformer\.layer|wte|wpe|h|ln_f|word_embedding|mask_emb|layer"
    r"|embed_tokens|layers|norm|final_norm)\b"
)


class ImportedWeights:
    """The files of another program's model as a source of `Weights`, with the settings that build the same model."""

    def __init__(self, path: Path) -> None:
        """`path` is a folder, or a weight file with the other files beside it."""
        self.folder = path.parent if path.is_file() else path
        found = [file for pattern in _CONFIG_FILES for file in sorted(self.folder.glob(pattern))]
        options = read_json(found[0]) if found else {}
        self.adapter = _choose_adapter(HFConfig(options), path)
        hf_config = HFConfig(self.adapter.own_options(options))
        self.tensors = WeightFiles(path)
        self.tensors.rename(self._standard_name)
        if not found and not any(name.startswith(self.adapter.prefix) for name in self.tensors.shapes):
            raise UserError(f"{self.folder} has no config.json, and its weights are not UniLM's.")
        if (self.folder / "adapter_config.json").is_file():
            raise UserError(f"{path} has a PEFT adapter, in adapter_config.json. Merge it into the weights first.")
        stored = json.dumps(hf_config.get(RECORD_KEY, {})).encode()
        self.training = parse(TrainingRecord, stored, f"The entry '{RECORD_KEY}' in the configuration of {path}")
        self.dropouts = {key: hf_config.values.get(key, rate) or 0 for key, rate in self.adapter.dropouts.items()}
        """Its dropout rates, by option."""
        try:
            self.config = resolve_model(validate(ModelSettings, self._settings(hf_config), "model"), 1)
            self.options = self._inert_options(hf_config)
            """Options that change nothing here, for an export of these same weights to hand on."""
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise UserError(f"The configuration of {path} lacks or misstates {error}.") from error
        except UserError as error:
            raise UserError(f"{path} cannot be imported. {error}") from error
        self.specs = self._supplied_specs()
        entries = list(self.adapter.entries(self.config))
        self._entries = {name: entry for entry in entries for name in entry.names if name in self.specs}
        self._check_shapes()
        self._check_unused(entries)
        # A rank reads the boxes of one parameter one after another.
        self._converted = functools.lru_cache(1)(self._convert)

    def read(self, name: str, box: Box) -> Tensor:
        if not self.specs[name].is_by_expert:
            return self._converted(name)[box.slices()].clone()
        entry, (_, columns), out = self._entries[name], box.slices(), torch.empty(box.rows, box.columns)
        shapes = [(1, *self.specs[other].shape[1:]) for other in entry.names]
        for expert, values in enumerate(out, start=box.row):  # A layer's experts may be many gigabytes.
            values.copy_(entry.from_hf(self.tensors.row(entry.hf_name, expert), shapes)[name].flatten()[columns])
        return out

    def _convert(self, name: str) -> Tensor:
        entry = self._entries[name]
        part = entry.from_hf(self.tensors[entry.hf_name], [self.specs[other].shape for other in entry.names])[name]
        return part.reshape(len(part), -1)

    def _settings(self, hf_config: HFConfig) -> dict[str, Any]:
        """The `model` settings. On the way, each tied tensor is checked against its original and dropped."""
        hf_config.require(**_FIXED | self.adapter.fixed)
        absent = [copy for copy in self.adapter.copies if copy not in self.tensors]
        for copy, original in self.adapter.copies.items():
            self.tensors.tie(copy, original)
        settings = self.adapter.from_hf_config(hf_config, self.tensors)
        untied = hf_config.get("tie_word_embeddings") is False
        if untied and absent and settings.get("head") == "lm":
            raise UserError(f"Its configuration has tie_word_embeddings=False, but its files lack {absent[0]}.")
        if settings.get("head", "lm") == "lm":
            settings["labels"] = self.training.labels
        # One rate serves all sites here. The lowest gives no site more dropout than the model knows.
        lowest = min(self.dropouts.values(), default=0.0)
        return settings | {"dropout": lowest if self.training.dropout is None else self.training.dropout}

    def _inert_options(self, hf_config: HFConfig) -> dict[str, Any]:
        """The options that the adapter did not read. Any that would change the model in its own program is refused."""
        unread = {key: value for key, value in hf_config.unread().items() if key[:1] != "_" and key not in BOOKKEEPING}
        known = {*INERT, *LABELS, *self.adapter.inert, *self.adapter.dropouts}
        if unread.get("is_causal") == self.config.is_causal:
            known.add("is_causal")
        if unknown := {key: value for key, value in unread.items() if key not in known}:
            for_transformers = self.adapter.file_format == "transformers"
            if refused := changing_options(self.adapter.model_type, unknown) if for_transformers else list(unknown):
                listed = ", ".join(f"{key}={unknown[key]!r:.60}" for key in refused)
                raise UserError(
                    f"Its configuration has options that are not supported here: {listed}. "
                    "If they do not change what the model computes, remove them in a copy of its folder."
                )
            logger.warning(
                "Ignoring options of %s that change nothing in transformers: %s.", self.folder, ", ".join(unknown)
            )
        return {
            key: value
            for key, value in unread.items()
            if key in hf_config.values and (self.config.labels or key not in LABELS)
        }

    def _standard_name(self, hf_name: str) -> str:
        """The name that the adapter uses. Older files call a norm's tensors gamma and beta."""
        hf_name = _WRAPPERS.sub("", hf_name)
        hf_name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", hf_name))
        bare = _BACKBONE.match(hf_name) and not hf_name.startswith(self.adapter.prefix)
        return self.adapter.prefix + hf_name if bare else hf_name

    def _supplied_specs(self) -> dict[str, ParamSpec]:
        """The parameters that the files supply: all that the model needs, and a pooler for a later classifier."""
        needed = build_model(self.config).params.specs
        hf_names = {name: entry.hf_name for entry in self.adapter.entries(self.config) for name in entry.names}
        if missing := sorted({hf_names[name] for name in needed} - self.tensors.shapes.keys()):
            others = sorted(self.tensors.shapes.keys() - hf_names.values() - self.adapter.copies.keys())
            raise UserError(
                f"{self.tensors.path} lacks {len(missing)} tensors: {', '.join(missing[:5])}."
                + f" It has others, such as {', '.join(others[:3])}." * bool(others)
            )
        pooler = [name for name in hf_names if name.startswith("pooler.") and hf_names[name] in self.tensors]
        if len(pooler) < 2:  # A weight and a bias.
            return needed
        classifier = build_model(self.config.changed(head="classify", labels=("",))).params.specs
        return {name: classifier[name] for name in pooler} | needed

    def _check_shapes(self) -> None:
        for entry in self._entries.values():
            found = self.tensors.shape(entry.hf_name)
            implied = entry.shape_in_hf([self.specs[name].shape for name in entry.names])
            if found != implied:
                raise UserError(
                    f"{self.tensors.path}: {entry.hf_name} is {found}, but the configuration implies {implied}."
                )

    def _check_unused(self, entries: list[Entry]) -> None:
        """Refuse any tensor that is left over, unless it belongs to a known head, which a run can do without."""
        path, adapter = self.tensors.path, self.adapter
        used = {entry.hf_name for entry in self._entries.values()}
        unused = [name for name in self.tensors.shapes if name not in used and not re.search(adapter.buffers, name)]
        heads = {entry.hf_name for entry in entries if entry.names[0].startswith(HEAD_PARAMETERS)}
        heads |= {f"{module}.{kind}" for module in adapter.other_heads for kind in ("weight", "bias")}
        if unknown := [name for name in unused if name not in heads]:
            raise UserError(f"{path} has tensors that its architecture does not: {', '.join(unknown[:5])}.")
        if unused:
            logger.warning("Leaving out a head of %s, which cannot be used here: %s.", path, ", ".join(unused))
        if adapter.head_tensors.get("classify") in unused:
            logger.warning(
                "That head counts as a classifier of whole texts only if config.json has %s as its `architectures`.",
                adapter.hf_classes["classify"],
            )


def _choose_adapter(hf_config: HFConfig, path: Path) -> StateDictAdapter[Any]:
    model_type = hf_config.get("model_type")
    for adapter in ADAPTERS.values():
        if model_type == adapter.model_type or adapter.recognises(hf_config):
            return adapter
    raise UserError(
        f"{path} has the architecture '{model_type}'. These can be imported: {', '.join(ADAPTERS)}, and UniLM."
    )
