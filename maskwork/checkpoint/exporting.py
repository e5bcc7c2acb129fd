"""Exporting: a model written as other programs expect it, a tensor at a time."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor

from maskwork.checkpoint.format import save_tensors
from maskwork.checkpoint.hf import adapter_for, export_problem
from maskwork.checkpoint.hf.config import versions_needed
from maskwork.checkpoint.model_card import model_card
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.sentence_files import sentence_files
from maskwork.checkpoint.training_record import RECORD_KEY
from maskwork.checkpoint.weights import read_whole
from maskwork.config import ModelConfig, StorageConfig
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.data_pipeline.tokenizer.roles import roles_of
from maskwork.distributed.precision import DTYPES
from maskwork.errors import UserError, did_you_mean
from maskwork.io.downloads import cache_root
from maskwork.io.files import make_folder, read_json, refuse_to_overwrite
from maskwork.io.hdf5 import write_hdf5
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import StorageError
from maskwork.models import get_model_spec

logger = logging.getLogger(__name__)

SHARD_BYTES = 1 << 30
"""The size of a weight file, and so about the most that an export holds in memory."""
_MOST_NAMED = 20
_STANDARD_TOKENS = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def export_model(saved: SavedModel, out: Path | str, dtype: str = "fp32") -> None:
    """Write the folder `out`, which is a path or the URL of a store. It opens only once it is complete."""
    if dtype not in DTYPES:
        raise UserError(f"There is no dtype '{dtype}'. {did_you_mean(str(dtype), DTYPES)}")
    if problem := export_problem(saved.config):
        raise UserError(problem)
    if isinstance(out, str):
        _export_to_store(saved, ObjectStore(out, StorageConfig(retries=5)), dtype)
        return
    write = {"transformers": _write_transformers, "hdf5": _write_hdf5}[adapter_for(saved.config).file_format]
    refuse_to_overwrite(out)
    partial = out.absolute().with_name(f".{out.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    make_folder(partial)
    try:
        notes = write(saved, partial, DTYPES[dtype])
        (partial / "README.md").write_text(model_card(saved, notes), "utf-8")
        _carry_source_files(saved, partial)
        partial.replace(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _export_to_store(saved: SavedModel, store: ObjectStore, dtype: str) -> None:
    """By way of the local disk. The configuration goes last, because without it no program opens the folder."""
    if store.entries() or store.has(""):
        raise UserError(
            f"{store.name_of('')} already exists, and nothing is overwritten. Remove it, or choose another name."
        )
    with tempfile.TemporaryDirectory(dir=cache_root()) as scratch:
        export_model(saved, folder := Path(scratch, "export"), dtype)
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        try:
            for name in sorted(names, key=lambda name: name in ("config.json", "options.json")):
                store.upload(folder / name, name)
        except StorageError as error:
            raise UserError(f"{error} Delete what has arrived there, and export again.") from error


def _carry_source_files(saved: SavedModel, out: Path) -> None:
    """So that the export works wherever the published model did."""
    tokenizer = saved.tokenizer.backend if saved.has_tokenizer else None
    is_trained = saved.run_config is not None
    source = saved.source_files().still_true(tokenizer, is_trained, saved.config.head not in ("lm", "none"))
    for name, content in source.files.items():
        if not (out / name).exists():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(content)
    if tokenizer and source.has_vocabulary:
        _list_added_tokens(tokenizer, out / "added_tokens.json")
    if left_out := [name for name in source.others if not (out / name).exists()]:
        more = f", and {len(left_out) - _MOST_NAMED:,} more" if len(left_out) > _MOST_NAMED else ""
        logger.info(
            "Left out of the first model's files, as unknown or no longer true: %s%s.",
            ", ".join(left_out[:_MOST_NAMED]),
            more,
        )


def _list_added_tokens(tokenizer: Tokenizer, path: Path) -> None:
    """Programs that read the older forms of a vocabulary look here for the tokens that those lack."""
    own = tokenizer.get_vocab(with_added_tokens=False)
    added = {token: index for token, index in tokenizer.get_vocab().items() if token not in own}
    listed = read_json(path) if path.is_file() else {}
    if not added.items() <= listed.items():
        _write_json(path, dict(sorted((listed | added).items(), key=lambda entry: entry[1])))


def _hf_state_dict(saved: SavedModel, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors under the other program's names, each read when it is asked for."""
    adapter = adapter_for(saved.config)
    for entry in adapter.entries(saved.config):
        if entry.names[0] in saved.specs:
            exact = entry.to_hf([read_whole(saved.weights, saved.specs[name]) for name in entry.names])
            rounded = exact.to(dtype)
            if dtype == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
                raise UserError(f"{entry.hf_name} of {saved.name} is too large for fp16. Export it in bf16 or fp32.")
            yield from adapter.in_files(entry.hf_name, rounded)


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _with_record(options: dict[str, Any], saved: SavedModel) -> dict[str, Any]:
    """A configuration file's options, and what they cannot say of how the model was trained."""
    record, rates = saved.training, adapter_for(saved.config).dropouts
    if saved.config.dropout != min((options.get(key, rate) or 0 for key, rate in rates.items()), default=0):
        record = record.model_copy(update={"dropout": saved.config.dropout})
    return options | ({RECORD_KEY: stored} if (stored := record.as_stored()) else {})


def _write_hdf5(saved: SavedModel, out: Path, dtype: torch.dtype) -> list[str]:
    if dtype != torch.float32:
        raise UserError(
            f"The programs that read an export of {saved.config.family} take only fp32. Leave the dtype out."
        )
    _write_json(out / "options.json", _with_record(adapter_for(saved.config).to_hf_config(saved.config), saved))
    write_hdf5(out / "weights.hdf5", ((name, tensor.numpy(), {}) for name, tensor in _hf_state_dict(saved, dtype)))
    if saved.has_tokenizer:
        saved.tokenizer.save(out)
    return []


def _write_transformers(saved: SavedModel, out: Path, dtype: torch.dtype) -> list[str]:
    """Returns what its user must know."""
    config, adapter, conventions = saved.config, adapter_for(saved.config), saved.tokenizer.conventions
    # A model that was only imported leaves as it came. One that was trained here has learned our end token.
    untouched = conventions is not None and saved.run_config is None
    named = {} if untouched else _roles(saved)
    hf_config: dict[str, Any] = {"model_type": adapter.model_type, "architectures": [adapter.class_name(config)]}
    if not untouched:
        own = conventions.token_ids if conventions else {}
        hf_config |= adapter.token_ids(named) | {key: ids for key, ids in own.items() if ids is not None}
    hf_config |= (
        dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
        | adapter.to_hf_config(config)
        | _direction(config)
        | saved.hf_options
    )
    if adapter.rotary and saved.run_config:
        hf_config["max_position_embeddings"] = saved.longest_row
    if config.labels:
        hf_config["id2label"] = dict(enumerate(config.labels))
        hf_config["label2id"] = {label: index for index, label in enumerate(config.labels)}
    if config.regresses and not untouched:
        hf_config["problem_type"] = "regression"
    _write_json(out / "config.json", _with_record(hf_config, saved))
    if config.head == "lm" and config.rows.writes and (generation := saved.generation_config):
        _write_json(out / "generation_config.json", generation)
    _write_tokenizer(saved, named, out)
    # An import's own files are carried instead: sentence-transformers may have saved it anew, with other steps.
    if saved.training.embeds and saved.sentence_model and (saved.run_config or not saved.source_files().has_steps):
        for name, content in sentence_files(saved.sentence_model, config.width).items():
            (out / name).parent.mkdir(exist_ok=True)
            _write_json(out / name, content)
    if adapter.imposes_tokenizer and _splitting(load_tokenizer(out)) != _splitting(saved.tokenizer.backend):
        logger.warning(
            "For a %s model, AutoTokenizer splits text by that architecture's rules, and may give other ids than "
            "this model was trained on. Load the export's tokenizer with PreTrainedTokenizerFast.",
            adapter.model_type,
        )
    _write_shards(_hf_state_dict(saved, dtype), out)
    notes = list(versions_needed(hf_config))
    for note in notes:
        logger.warning(note)
    return notes


def _splitting(tokenizer: Tokenizer) -> tuple[object, object]:
    """The rules by which a tokenizer cleans a text and cuts it into words."""
    settings = json.loads(tokenizer.to_str())
    return settings["normalizer"], settings["pre_tokenizer"]


def _direction(config: ModelConfig) -> dict[str, bool]:
    """The option that says so, if an objective has made an encoder causal or a decoder bidirectional."""
    adapter = adapter_for(config)
    if config.is_causal == get_model_spec(config.family).causal:
        return {}
    if not adapter.other_direction:
        raise UserError(
            f"This model is {'causal' if config.is_causal else 'bidirectional'}, and transformers has no option that "
            f"makes a {adapter.model_type} so. An export would compute something else there."
        )
    return adapter.other_direction


def _roles(saved: SavedModel) -> dict[str, int]:
    """The ids of special tokens by role, with the stand-ins that a model which writes text was trained with."""
    named = roles_of(saved.tokenizer.backend)
    if (rows := saved.config.rows).writes and rows.stop_role == "eos":
        named |= saved.tokenizer.vocabulary.named
    if "eos" in named:
        named.setdefault("pad", named["eos"])  # GPT-2 has none, and could not make batches.
    return named


def row_tokenizer(saved: SavedModel) -> Tokenizer:
    """A copy of the model's tokenizer that lays texts out in the model's rows, with their special tokens."""
    family = saved.config.family
    templates = saved.tokenizer.vocabulary.template or get_model_spec(family).template
    return saved.tokenizer.laying_out(templates, f"A row of {family}")


def _write_tokenizer(saved: SavedModel, named: dict[str, int], out: Path) -> None:
    """`named` has the special tokens' ids by role."""
    config, spec, conventions = saved.config, get_model_spec(saved.config.family), saved.tokenizer.conventions
    tokenizer = row_tokenizer(saved)
    (out / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), "utf-8")  # `save` raises no OSError.
    token_types = ["token_type_ids"] if adapter_for(config).token_types else []
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *token_types, "attention_mask"],
        "padding_side": "left" if spec.rows.cls_last else "right",
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.id_to_token(index) for role, index in named.items()},
        **(conventions.tokenizer_config if conventions else {}),
    }
    if adapter_for(config).imposes_tokenizer:  # That class would fall back on its own defaults for these.
        spaced = tokenizer.decode(tokenizer.encode("a").ids).startswith(" ")
        settings = dict.fromkeys(("unk_token", "eos_token", "pad_token")) | settings | {"add_prefix_space": spaced}
    if config.head == "classify" and saved.training.task:  # So that transformers cuts a text where `predict` does.
        settings["model_max_length"] = saved.training.task.max_length
    elif config.max_positions and (saved.run_config or not conventions):
        settings["model_max_length"] = config.max_positions
    elif adapter_for(config).rotary and saved.run_config:
        settings["model_max_length"] = saved.longest_row
    _write_json(out / "tokenizer_config.json", _for_every_version(settings))


def _for_every_version(settings: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer's settings under the names that transformers 4 and 5 both read.

    `extra_special_tokens` is a list in 5. In 4 it names tokens with roles of their own, such as `image_token`.
    """
    settings = dict(settings)
    if listed := settings.pop("extra_special_tokens", None):
        settings["additional_special_tokens"] = listed
    named = {key: token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str)}
    if own_roles := {key: token for key, token in named.items() if key not in _STANDARD_TOKENS}:
        settings["extra_special_tokens"] = own_roles
    if isinstance(templates := settings.get("chat_template"), dict):
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return settings


def _write_shards(tensors: Iterator[tuple[str, Tensor]], out: Path) -> None:
    """One model.safetensors, or several files and their index. They are named last, when their number is known."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_tensors(pending, out / f"{len(shards)}.partial", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for hf_name, tensor in tensors:
        if pending and sum(waiting.nbytes for waiting in pending.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        pending[hf_name] = tensor
        total += tensor.nbytes
    flush()
    if len(shards) == 1:
        (out / "0.partial").rename(out / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, hf_names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (out / f"{number}.partial").rename(out / file)
        weight_map |= dict.fromkeys(hf_names, file)
    _write_json(out / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})
