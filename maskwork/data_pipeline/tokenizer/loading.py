"""Loading tokenizers, and telling whether two are the same."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer, implementations, models, pre_tokenizers

from maskwork.data_pipeline.tokenizer.published import PROBES, SETTINGS_FILES, converted_sentencepiece, load_published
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
    says_all = (folder / "tokenizer.json").is_file() or (folder / "vocab.json").is_file()
    return not says_all or any((folder / file).is_file() for file in SETTINGS_FILES)


def require_tokenizer(folder: Path, name: str | Path) -> None:
    if not has_tokenizer(folder):
        others = sorted(file.name for pattern in ("*.model", "*vocab.json") for file in folder.glob(pattern))
        advice = f" To use {others[0]}, name that file." if others else ""
        raise UserError(f"{name} has no tokenizer that can be used: none of {', '.join(_FILES)}.{advice}")


def tokenizer_folder(name: str | Path) -> Path | None:
    """The folder that holds the tokenizer of this name; None if the name is that of a file that stands alone."""
    path = Path(name)
    if not path.is_file():
        return locate(str(name), weights=False)
    is_described = path.name in (*_FILES, "merges.txt") and path.with_name("tokenizer_config.json").is_file()
    return path.parent if is_described or path.name in ("vocab.txt", "tokenizer_config.json") else None


def load_tokenizer(name: str | Path) -> Tokenizer:
    """From a folder (prepared, exported or a run's), a Hugging Face name, or one of a tokenizer's files."""
    if not (folder := tokenizer_folder(name)):
        return _from_file(Path(name))
    require_tokenizer(folder, name)
    if is_published(folder):
        return load_published(folder)[0]
    return _from_file(folder / ("tokenizer.json" if (folder / "tokenizer.json").is_file() else "vocab.json"))


def _from_file(path: Path) -> Tokenizer:
    if found := re.fullmatch(r"(.*)(?:vocab\.json|merges\.txt)", path.name):
        return _from_merges(path.with_name(f"{found[1]}vocab.json"), path.with_name(f"{found[1]}merges.txt"))
    if path.suffix == ".model":
        return parse_tokenizer(converted_sentencepiece(path).to_str(), str(path))
    return parse_tokenizer(path.read_bytes(), str(path))


def _from_merges(vocabulary: Path, merges: Path) -> Tokenizer:
    """As `save_model` of the tokenizers library writes them. They do not name their kind, but their tokens show it."""
    for file in (vocabulary, merges):
        if not file.is_file():
            raise UserError(f"{file} is missing. A BPE needs both {vocabulary.name} and {merges.name}.")
    try:
        ids, pairs = models.BPE.read_file(str(vocabulary), str(merges))
        if ids.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
            kind: Callable[..., implementations.BaseTokenizer] = implementations.ByteLevelBPETokenizer
        elif any(token.endswith("</w>") for token in ids):
            kind = implementations.CharBPETokenizer
        elif any(token.startswith("▁") for token in ids):
            kind = implementations.SentencePieceBPETokenizer
        else:
            raise ValueError("they do not show how text is cut into words. Save the tokenizer as a tokenizer.json")
        tokenizer = kind(ids, pairs)
    except Exception as error:  # the library raises bare exceptions
        raise UserError(f"Cannot load {vocabulary} and {merges.name}: {error}.") from error
    # No merge makes a special token.
    made = {left + right for left, right in pairs}
    tokenizer.add_special_tokens(
        [
            token
            for token in ids
            if re.fullmatch(r"<.+>|\[.+\]", token) and token not in made and not token.endswith("</w>")
        ]
    )
    return parse_tokenizer(tokenizer.to_str(), str(vocabulary))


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


def keeps_ids(old: Tokenizer, new: Tokenizer) -> bool:
    """Whether the new one has every token of the old, under the same id."""
    return bool(old.get_vocab().items() <= new.get_vocab().items())


def fingerprint(tokenizer: Tokenizer) -> str:
    """A hash that names a tokenizer's prepared text. Runs store it, so it must not change."""
    settings = json.loads(tokenizer.to_str())
    essentials = [sorted(tokenizer.get_vocab().items()), settings["model"].get("merges"), settings["normalizer"]]
    return hashlib.sha256(json.dumps(essentials, sort_keys=True).encode()).hexdigest()
