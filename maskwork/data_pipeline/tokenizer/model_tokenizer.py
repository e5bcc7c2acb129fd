"""All that is stored with a model so that it can read text."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError
from tokenizers import Tokenizer, models, processors

from maskwork.data_pipeline.tokenizer.loading import (
    fingerprint,
    is_published,
    load_tokenizer,
    require_tokenizer,
    tokenizer_folder,
)
from maskwork.data_pipeline.tokenizer.published import Conventions, load_published
from maskwork.data_pipeline.tokenizer.vocabulary import vocabulary_of
from maskwork.errors import UserError
from maskwork.io.files import read_json, write_atomically
from maskwork.rows import Vocabulary
from maskwork.rows.words import SPECIAL_WORDS

TOKENIZER, WORDS, CONVENTIONS = "tokenizer.json", "words.txt", "conventions.json"

# What `clean_up_tokenization_spaces` joins to the word before it.
_CLITICS = re.compile(r" (?:(') |([.?!,]|n't|'m|'s|'ve|'re))")


@dataclass(frozen=True)
class ModelTokenizer:
    """A tokenizer, the words that a family which reads whole words predicts, and an imported model's conventions."""

    backend: Tokenizer
    words: tuple[bytes, ...] = ()
    conventions: Conventions | None = None

    def __post_init__(self) -> None:
        self.backend.encode_special_tokens = self._is_set("split_special_tokens")

    def __reduce__(self) -> tuple[object, ...]:
        """Another rank builds it anew: the setting above does not travel with a tokenizer."""
        return type(self), (self.backend, self.words, self.conventions)

    def _is_set(self, key: str) -> bool:
        return bool(self.conventions and self.conventions.tokenizer_config.get(key))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        template = self.conventions.template if self.conventions else None
        keeps_end = bool(self.conventions and self.conventions.tokenizer_config.get("truncation_side") == "left")
        return replace(vocabulary_of(self.backend), words=self.words, template=template, keeps_end=keeps_end)

    @cached_property
    def digest(self) -> str:
        """A hash of the tokens and words. Checkpoints store it, so it must not change."""
        parts = [fingerprint(self.backend).encode(), *(word.strip() for word in self.words)]
        return hashlib.sha256(b"\n".join(parts)).hexdigest()

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens at which an imported model stops writing, if it names any."""
        ids = self.conventions.generation_config.get("eos_token_id") if self.conventions else None
        return (ids,) if isinstance(ids, int) else tuple(ids or ())

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a model's output, without special tokens."""
        text: str = self.backend.decode(list(ids))
        if self._is_set("clean_up_tokenization_spaces") and not isinstance(self.backend.model, models.BPE):
            return _CLITICS.sub(r"\1\2", text)
        return text

    @classmethod
    def load(cls, folder: Path) -> "ModelTokenizer":
        require_tokenizer(folder, folder)
        words = _parse_words((folder / WORDS).read_bytes()) if (folder / WORDS).is_file() else ()
        if is_published(folder):
            tokenizer, conventions = load_published(folder)
            return cls(tokenizer, words, conventions)
        return cls(load_tokenizer(folder), words, _read_conventions(folder / CONVENTIONS))

    @classmethod
    def named(cls, name: str | Path) -> "ModelTokenizer":
        """By any name that `load_tokenizer` takes."""
        folder = tokenizer_folder(name)
        if folder:
            require_tokenizer(folder, name)
        return cls.load(folder) if folder else cls(load_tokenizer(name))

    def laying_out(self, templates: Sequence[str], purpose: str) -> Tokenizer:
        """A copy of `backend` that puts the special tokens of these templates around one text, and around two."""
        tokenizer, used = Tokenizer.from_str(self.backend.to_str()), dict[str, int]()

        def spell(name: re.Match[str]) -> str:
            index = self.vocabulary.need(name[1], purpose)
            used[token := str(tokenizer.id_to_token(index))] = index
            return token

        single, pair = (re.sub(r"{(\w+)}", spell, template) for template in templates)
        tokenizer.post_processor = template = processors.TemplateProcessing(single, pair, list(used.items()))
        if self.conventions and (trimming := self.conventions.trimming):
            tokenizer.post_processor = processors.Sequence([processors.ByteLevel(**trimming), template])
        tokenizer.encode_special_tokens = self.backend.encode_special_tokens
        return tokenizer

    def publish(self, folder: Path) -> None:
        """Write it without a model. One that came from transformers opens there again, with its template."""
        if not self.conventions:
            self.save(folder)
            return
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self.conventions.tokenizer_config}
        if "extra_special_tokens" in settings:  # By this name, transformers 4 takes a list too.
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        write_atomically(folder / "tokenizer_config.json", json.dumps(settings, indent=2) + "\n")
        write_atomically(folder / TOKENIZER, self.laying_out(self.conventions.template, "Its template").to_str())

    def save(self, folder: Path) -> None:
        write_atomically(folder / TOKENIZER, self.backend.to_str())
        if self.words:
            write_atomically(folder / WORDS, b"".join(word.strip() + b"\n" for word in self.words))
        if self.conventions:
            write_atomically(folder / CONVENTIONS, self.conventions.model_dump_json(indent=2))
        else:
            (folder / CONVENTIONS).unlink(missing_ok=True)


def _read_conventions(path: Path) -> Conventions | None:
    try:
        return Conventions.model_validate(read_json(path)) if path.is_file() else None
    except ValidationError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def _parse_words(listing: bytes) -> tuple[bytes, ...]:
    return (*SPECIAL_WORDS, *listing.split(b"\n")[len(SPECIAL_WORDS) : -1])
