"""The files of a published model that only other programs read, such as its licence and its SentencePiece model.

A run keeps them in one archive, and an export gets back those that are still true. Only files of known kinds are
carried: a model's folder may hold anything, and an export is made to be published.
"""

import hashlib
import io
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from tokenizers import Tokenizer

from maskwork.errors import UserError
from maskwork.io.files import read_json, visible_entries
from maskwork.io.hub import LEGAL_FILES, SENTENCE_FILES

_VOCABULARY = (
    *("spiece.model", "tokenizer.model", "sentencepiece*.model", "spm.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
"""Other forms of the tokenizer. They hold for as long as tokens are only added to it."""
_REWRITTEN = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "*options*.json"),
    *("model*.safetensors", "model.safetensors.index.json", "weights.hdf5", "words.txt", "README.md"),
)
"""An export has its own."""
_MODULES = SENTENCE_FILES[0]
"""sentence-transformers' list of the steps that follow the model, each with its folder."""
_INDEX = ".index.json"


@dataclass(frozen=True)
class SourceFiles:
    """By name, the content of each file that is carried. Those of a model that began here are none."""

    files: dict[str, bytes] = field(default_factory=dict)
    others: tuple[str, ...] = ()
    """The names of the rest, which an export leaves out."""
    vocabulary: str = ""
    """A hash of the tokens that the files describe."""

    @classmethod
    def of_folder(cls, folder: Path, tokenizer: Tokenizer | None) -> "SourceFiles":
        try:
            entries = [entry for entry in visible_entries(folder) if not _matches(entry.name, _REWRITTEN)]
            known = [entry for entry in entries if _matches(entry.name, (*LEGAL_FILES, *_VOCABULARY))]
            carried = [entry for entry in known if entry.is_file()] + _sentence_files(folder)
            files = {entry.relative_to(folder).as_posix(): entry.read_bytes() for entry in carried}
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
        others = {entry.name for entry in entries} - {PurePosixPath(name).parts[0] for name in files}
        return cls(files, tuple(sorted(others)), _digest(tokenizer))

    @classmethod
    def of_archive(cls, path: Path) -> "SourceFiles":
        """The reverse of `archive`. A run that has none has no such files."""
        if not path.is_file():
            return cls()
        try:
            with zipfile.ZipFile(path) as archive:
                index = json.loads(archive.read(_INDEX))
                files = {name: archive.read(name) for name in archive.namelist() if _lies_within(name)}
            return cls(files, tuple(index["others"]), index["vocabulary"])
        except Exception as error:  # zipfile and zlib each have their own kinds
            raise UserError(f"{path} is damaged: {error}. Remove it, to do without the first model's files.") from error

    @property
    def has_vocabulary(self) -> bool:
        return any(_matches(name, _VOCABULARY) for name in self.files if name != "chat_template.jinja")

    @property
    def has_steps(self) -> bool:
        """Whether they make it a model of sentence-transformers."""
        return _MODULES in self.files

    def archive(self) -> bytes:
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_INDEX, json.dumps({"others": self.others, "vocabulary": self.vocabulary}))
            for name, data in self.files.items():
                archive.writestr(name, data)
        return content.getvalue()

    def still_true(self, tokenizer: Tokenizer | None, is_trained: bool, has_task_head: bool) -> "SourceFiles":
        """Those that hold for a model that descends from this one, and now has this tokenizer."""
        sentence = [name for name in self.files if "/" in name or name in SENTENCE_FILES]
        false = [name for name in self.files if _matches(name, _VOCABULARY) and _digest(tokenizer) != self.vocabulary]
        # Pooling suits any weights. A further layer was trained on the old ones.
        if is_trained and (has_task_head or not all(name.endswith(".json") for name in sentence)):
            false += sentence
        files = {name: content for name, content in self.files.items() if name not in false}
        others = {*self.others, *(PurePosixPath(name).parts[0] for name in false)}
        return SourceFiles(files, tuple(sorted(others)), self.vocabulary)


def _sentence_files(folder: Path) -> list[Path]:
    """What makes it a model of sentence-transformers: all of that, or nothing if a step's folder is missing."""
    with suppress(OSError, ValueError, KeyError, TypeError, UserError):
        found = [folder / name for name in SENTENCE_FILES if (folder / name).is_file()]
        for module in json.loads((folder / _MODULES).read_bytes()):
            if module["path"] and not module["type"].endswith("Normalize"):
                if not _lies_within(module["path"]):
                    return []
                read_json(folder / module["path"] / "config.json")
                found += [entry for entry in visible_entries(folder / module["path"]) if entry.is_file()]
        return found
    return []


def _lies_within(name: str) -> bool:
    """Whether it is a relative path without hidden parts, such as `..`."""
    return not any(part.startswith(("/", ".")) for part in PurePosixPath(name).parts)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name.lower(), pattern.lower()) for pattern in patterns)


def _digest(tokenizer: Tokenizer | None) -> str:
    tokens = sorted(tokenizer.get_vocab(with_added_tokens=False).items()) if tokenizer else []
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()
