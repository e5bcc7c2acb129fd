"""Loading tokenizers, and telling whether two are the same."""

import hashlib
import json
from pathlib import Path

from tokenizers import Tokenizer

from maskwork.data_pipeline.tokenizer.published import PROBES, SETTINGS_FILES, load_published
from maskwork.data_pipeline.tokenizer.roles import declare_roles, declared_roles
from maskwork.errors import UserError
from maskwork.io.hub import locate

_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model")


def parse_tokenizer(description: str | bytes, origin: str) -> Tokenizer:
    """A tokenizer that adds nothing to a text, and neither pads nor truncates it."""
    try:
        settings = json.loads(description) | {"padding": None, "truncation": None}
        tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(settings))
    except Exception as error:  # the library raises bare exceptions
        raise UserError(f"{origin} is not a readable tokenizer: {error}") from error
    declare_roles(tokenizer, declared_roles(tokenizer))
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _FILES)


def is_published(folder: Path) -> bool:
    """Whether transformers must load this folder's tokenizer. Runs and corpora have a tokenizer.json that says all."""
    return not (folder / "tokenizer.json").is_file() or any((folder / file).is_file() for file in SETTINGS_FILES)


def require_tokenizer(folder: Path, name: str | Path) -> None:
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer that can be used: none of {', '.join(_FILES)}.")


def tokenizer_folder(name: str | Path) -> Path | None:
    """The folder that holds the tokenizer of this name; None if the name is that of a file that stands alone."""
    path = Path(name)
    if not path.is_file():
        return locate(str(name), weights=False)
    return path.parent if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file() else None


def load_tokenizer(name: str | Path) -> Tokenizer:
    """From a tokenizer.json, a folder (prepared, exported or a run's) or a Hugging Face name."""
    if not (folder := tokenizer_folder(name)):
        return parse_tokenizer(Path(name).read_bytes(), str(name))
    require_tokenizer(folder, name)
    if is_published(folder):
        return load_published(folder)[0]
    return parse_tokenizer((folder / "tokenizer.json").read_bytes(), str(folder / "tokenizer.json"))


def same_ids(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether text that one has tokenised will do for the other. Their settings may be spelled differently.

    Either may have more special tokens after its last id in common with the other, since a corpus holds none.
    """
    size = min(first.get_vocab_size(), second.get_vocab_size())

    def behaviour(tokenizer: Tokenizer) -> object:
        merges = json.loads(tokenizer.to_str())["model"].get("merges")
        extra = {
            index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special and index >= size
        }
        ids = {token: index for token, index in tokenizer.get_vocab().items() if index not in extra}
        return ids, merges, [tokenizer.encode(text).ids for text in PROBES]

    return behaviour(first) == behaviour(second)


def fingerprint(tokenizer: Tokenizer) -> str:
    """A hash that names a tokenizer's prepared text. Runs store it, so it must not change."""
    settings = json.loads(tokenizer.to_str())
    essentials = [sorted(tokenizer.get_vocab().items()), settings["model"].get("merges"), settings["normalizer"]]
    return hashlib.sha256(json.dumps(essentials, sort_keys=True).encode()).hexdigest()
