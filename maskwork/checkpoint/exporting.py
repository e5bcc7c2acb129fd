"""Writing a model as other programs expect it, a tensor at a time."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors
from torch import Tensor

from maskwork.checkpoint.hf import adapter_for
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import read_whole
from maskwork.errors import UserError, require
from maskwork.io.files import make_folder, refuse_to_overwrite

SHARD_BYTES = 1 << 30

_BERT_TEMPLATE = ("{cls} $A {sep}", "{cls} $A {sep} $B:1 {sep}:1")
_TEMPLATES = {
    "xlnet": ("$A {sep} {cls}:2", "$A {sep} $B:1 {sep}:1 {cls}:2"),
    "t5": ("$A {eos}", "$A {eos} $B {eos}"),
    "bert": _BERT_TEMPLATE,
    "unilm": _BERT_TEMPLATE,
    "gpt": ("$A", "$A $B"),
}


def export_model(saved: SavedModel, out: Path) -> None:
    refuse_to_overwrite(out)
    partial = out.absolute().with_name(f".{out.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    make_folder(partial)
    try:
        (_write_elmo if saved.config.family == "elmo" else _write_transformers)(saved, partial)
        partial.replace(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def their_tensors(saved: SavedModel) -> Iterator[tuple[str, Tensor]]:
    config = saved.config
    unused_pooler = config.head == "qa" or (config.head == "lm" and not config.next_sentence)
    for entry in adapter_for(config).entries(config):
        if entry.ours[0] in saved.specs and not (unused_pooler and entry.ours[0].startswith("pooler.")):
            yield (entry.theirs, entry.to_theirs([read_whole(saved.weights, saved.specs[name]) for name in entry.ours]))


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _write_elmo(saved: SavedModel, out: Path) -> None:
    _write_json(out / "options.json", adapter_for(saved.config).to_hf_config(saved.config))
    with require("h5py", extra="elmo", purpose="Exporting ELMo").File(out / "weights.hdf5", "w") as file:
        for name, tensor in their_tensors(saved):
            file.create_dataset(name, data=tensor.numpy())
    if saved.has_tokenizer:
        saved.bundle.save(out)


def _write_transformers(saved: SavedModel, out: Path) -> None:
    config = saved.config
    table = adapter_for(saved.config)
    named = dict(saved.bundle.vocabulary.named)
    if "eos" in named:
        named.setdefault("pad", named["eos"])  # GPT-2 has none, and could not make batches.
    settings: dict[str, Any] = {
        "model_type": table.model_type,
        "architectures": [table.class_name(config)],
        "dtype": "float32",
    }
    settings |= table.to_hf_config(config) | {
        "pad_token_id": named.get("pad"),
        "eos_token_id": named.get("eos"),
        "bos_token_id": named.get("eos"),
    }
    extra: dict[str, Any] = (
        {"decoder_start_token_id": named.get("pad"), "bos_token_id": None} if config.family == "t5" else {}
    )
    if config.labels:
        extra |= {
            "id2label": dict(enumerate(config.labels)),
            "label2id": {label: index for index, label in enumerate(config.labels)},
        }
    _write_json(out / "config.json", settings | extra)
    _write_tokenizer(saved, named, out)
    _write_shards(their_tensors(saved), out)


def _write_tokenizer(saved: SavedModel, named: dict[str, int], out: Path) -> None:
    config = saved.config
    tokenizer = Tokenizer.from_str(saved.bundle.tokenizer.to_str())
    tokens = {role: str(tokenizer.id_to_token(index)) for role, index in named.items()}
    try:
        single, pair = (template.format(**tokens) for template in _TEMPLATES[config.family])
    except KeyError as error:
        raise UserError(f"The tokenizer of {saved.name} has no {error} token, which {config.family} needs.") from None
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[(tokens[role], named[role]) for role in named if tokens[role] in pair]
    )
    tokenizer.save(str(out / "tokenizer.json"))
    typed = config.family == "xlnet" or bool(config.segments)
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * typed, "attention_mask"],
        "padding_side": "left" if config.family == "xlnet" else "right",
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": token for role, token in tokens.items()},
    }
    _write_json(
        out / "tokenizer_config.json", settings | ({"model_max_length": config.positions} if config.positions else {})
    )


def _write_shards(tensors: Iterator[tuple[str, Tensor]], out: Path) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(pending, out / f"{len(shards)}.partial", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(waiting.nbytes for waiting in pending.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        pending[name], total = tensor, total + tensor.nbytes
    flush()
    files = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (out / f"{number}.partial").rename(out / file)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        _write_json(out / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})
