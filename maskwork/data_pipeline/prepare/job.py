"""A preparation that has begun: what its tasks read, and with what, wherever they run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from maskwork.data_pipeline.prepare.job_folder import JobFolder
from maskwork.data_pipeline.prepare.stages import OnProgress, Task
from maskwork.data_pipeline.prepare.text_tokenizer import ChineseSegmenter, StoredTokenizer, TextTokenizer
from maskwork.data_pipeline.readers import BadRecord, InputFile, Piece, ReadOptions, read_pieces
from maskwork.data_pipeline.shard_format import CorpusManifest
from maskwork.data_pipeline.tokenizer.loading import parse_tokenizer
from maskwork.data_pipeline.tokenizer.model_tokenizer import TOKENIZER

_END_OF_A_TRAINED_TOKENIZER = "</s>"
_LEAST_TURN_BYTES = 16 << 20
"""Compressed, that is about a shard's text."""
_MOST_TURNS = 32


class Rebuilt:
    """A dataclass that another process gets without what it has cached."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def reading(options: ReadOptions, given: StoredTokenizer | None, applies_chat_template: bool) -> ReadOptions:
    """The options with what readers need of the tokenizer."""
    if not given:
        return replace(options, end_token=_END_OF_A_TRAINED_TOKENIZER)
    return replace(
        options, end_token=given.end_token, chat_template=given.chat_template if applies_chat_template else None
    )


@dataclass(frozen=True)
class Job(Rebuilt):
    folder: JobFolder
    parts: Mapping[int, Sequence[InputFile]]
    """By number. Each is read on its own, and has its own series of shards."""
    options: ReadOptions
    given: StoredTokenizer | None
    """None if the folder's tokenizer was trained for it."""
    block_tokens: int
    skip_bad: bool
    segmenter: ChineseSegmenter | None
    applies_chat_template: bool
    keeps_special: bool
    earlier: CorpusManifest | None
    """That of the corpus which is appended to."""

    def tasks(self, workers: int) -> list[Task]:
        """One for each part. A part that is several workers' share gets as many, which read it and take turns."""
        sizes = {part: sum(file.size for file in files) for part, files in self.parts.items()}
        total, tasks = max(1, sum(sizes.values())), []
        for part, size in sizes.items():
            turns = max(1, min(workers * size // total, -(-size // _LEAST_TURN_BYTES), _MOST_TURNS))
            tasks += [Task(part, turn, turns, size) for turn in range(turns)]
        return tasks

    def pieces(
        self, part: int, on_progress: OnProgress, on_bad: Callable[[BadRecord], None] = lambda bad: None
    ) -> Iterator[Piece]:
        options = reading(self.options, self.given, self.applies_chat_template)
        options = replace(options, on_bad=on_bad) if self.skip_bad else options
        for file in self.parts[part]:
            yield from read_pieces(file, options, on_progress)

    @cached_property
    def stored_tokenizer(self) -> bytes:
        return self.folder.store.read(TOKENIZER)

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        """That of the folder, which an earlier try may have left."""
        given, stored = self.given, self.stored_tokenizer
        if given and not (self.segmenter or self.keeps_special) and stored == given.description.encode():
            return given.for_text
        tokenizer = parse_tokenizer(stored, str(self.folder.location))
        return TextTokenizer(tokenizer, self.segmenter, given.chat_template if given else None, self.keeps_special)
