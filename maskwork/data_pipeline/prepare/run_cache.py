"""The prepared copies of a run's raw text. Each is named by a hash of its text and tokenizer."""

import hashlib
import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.prepare.text_tokenizer import StoredTokenizer
from maskwork.data_pipeline.readers import InputFile, ReadOptions
from maskwork.data_pipeline.readers.pairs import PairFields
from maskwork.data_pipeline.shard_format import MANIFEST, UNFINISHED
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError
from maskwork.io.files import visible_entries, write_atomically
from maskwork.io.manifest import NewerFormat
from maskwork.io.storage import is_url

logger = logging.getLogger(__name__)

_STAMP = ".stamp"
"""Holds a hash of the files' sizes and times, by which their copy is found without reading them."""


class PreparedCopies:
    """Those in the folder `cache` that have this tokenizer."""

    def __init__(self, cache: Path, tokenizer: Tokenizer | ModelTokenizer) -> None:
        self.cache, self._tokenizer = cache, StoredTokenizer(tokenizer)
        self._stamped = {path.read_text(): path.parent for path in cache.glob(f"*/{_STAMP}")}

    def of(self, files: list[InputFile], is_for_training: bool = True, pair: PairFields | None = None) -> Path:
        """The folder with these files prepared. It is made unless there is one of the same content."""
        stamp = self._key(files, pair)
        if (folder := self._stamped.get(stamp)) and _is_usable(folder):
            return folder
        files = [file if is_url(file.url) else replace(file, version=_content_hash(file)) for file in files]
        folder = self.cache / self._key(files, pair)
        if _is_of_an_earlier_release(earlier := self.cache / self._key(files, pair, with_template=False)):
            folder = earlier  # Its run continues with the text that it began on.
        if not _is_usable(folder):
            Preparation(
                files, folder, self._tokenizer, options=ReadOptions(pair=pair), is_for_training=is_for_training
            ).run()
        with suppress(OSError):  # Without it, the next start reads the files.
            write_atomically(folder / _STAMP, stamp)
        return folder

    def _key(self, files: list[InputFile], pair: PairFields | None, with_template: bool = True) -> str:
        template = self._tokenizer.chat_template if with_template else None
        described = f"{files}{self._tokenizer.fingerprint}{template.description if template else ''}{pair or ''}"
        return hashlib.sha256(described.encode(errors="replace")).hexdigest()[:16]


def remove_unused_copies(cache: Path, locations: Sequence[str]) -> None:
    """Call this once the run is sure to use `locations`: a refused command must leave the run's own copies."""
    used = {Path(location).resolve() for location in locations}
    for folder in visible_entries(cache):
        is_copy = re.fullmatch("[0-9a-f]{16}", folder.name) and any(
            (folder / n).exists() for n in (MANIFEST, UNFINISHED)
        )
        if is_copy and folder.resolve() not in used:
            shutil.rmtree(folder, ignore_errors=True)


def _is_of_an_earlier_release(folder: Path) -> bool:
    """Whether this is a copy from before chat templates were applied."""
    return _is_usable(folder) and "chats" not in Corpus(folder).manifest.model_fields_set


def _is_usable(folder: Path) -> bool:
    """Whether the copy is finished and complete. A damaged one is removed, because the text is there to make another.

    Shards are read through only if they have been written to since the manifest.
    """
    if not (folder / MANIFEST).is_file():
        return False
    try:
        finished_at = (folder / MANIFEST).stat().st_mtime_ns
        problems = Corpus(folder).verify(is_trusted=lambda shard: (folder / shard).stat().st_mtime_ns <= finished_at)
    except NewerFormat:
        raise
    except UserError as error:
        problems = [str(error)]
    if problems:
        logger.warning("%s That text is prepared again.", problems[0])
        shutil.rmtree(folder, ignore_errors=True)
    return not problems


def _content_hash(file: InputFile) -> str:
    try:
        with Path(file.url).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {error.strerror}.") from error
