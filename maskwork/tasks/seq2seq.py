"""Writing one text from another: translation, summaries, paraphrase, answers, dialogue."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from maskwork.batch import Example, Integers
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import Record, fields_of, read_records
from maskwork.data_pipeline.readers.record import is_null
from maskwork.errors import UserError
from maskwork.inference.generation import Generator, warn_of_unused_options
from maskwork.inference.runner import Runner
from maskwork.objectives.cloze import Masker
from maskwork.tasks.base import Cut, Files, Task, cut_by, find_field, leave_out
from maskwork.tasks.scores import generation_scores
from maskwork.tasks.squad import read_questions

logger = logging.getLogger(__name__)

_USUAL_TARGET = 64
"""The room that an output gets where no target asks for more."""
_INSTRUCTION = ("instruction", "input", "context")
"""In Alpaca's files and their like, these together are the source."""
_INPUTS = ("source", "input", "document", "article", "src", "dialogue", "history", "prompt", "text")
_TARGETS = ("target", "summary", "output", "tgt", "highlights", "headline", "response", "completion", "title")


@dataclass(frozen=True)
class TextPair:
    """A source, and the texts that may be written from it."""

    source: str
    targets: tuple[str, ...]
    """Training takes the first; scores take all."""
    id: int
    """Its number in the file, counting those that are left out."""

    def __repr__(self) -> str:
        """The spelling that the fingerprints of stored runs were made from."""
        return f"Pair(source={self.source!r}, targets={self.targets!r})"


def _targets(record: Record, field: str) -> tuple[str, ...]:
    """A record's references, without those that are empty or missing."""
    if "{" in field:
        texts = [record.text(field)]
    else:
        texts = [record.as_text(value, field) for value in record.items(field) if not is_null(value)]
    return tuple(text for text in texts if text.strip())


class Seq2seqTask(Task[TextPair]):
    """Writing a target from a source: with a decoder, or in one row with both.

    There a causal model goes on from the source and a line break, and UniLM fills in masks.
    """

    name = listed_as = "seq2seq"
    best_score = "rougeL"
    reads_aligned_files = True

    def read(self, files: Files) -> list[TextPair]:
        pairs = self._line_aligned(files.path, files.targets) if files.targets else self._from_records(files.path)
        logger.info("%s: %d examples.", files.path, len(pairs))
        return pairs

    def read_inputs(self, path: str) -> list[TextPair]:
        lines = self.plain_lines(path, [*fields_of(self.settings.input), *_INPUTS, *_INSTRUCTION])
        if lines is None:
            return self._from_records(path, with_targets=False)
        return [TextPair(line.values, (), number) for number, line in enumerate(lines, start=1)]

    def _from_records(self, path: str, with_targets: bool = True) -> list[TextPair]:
        settings, pairs, fields = self.settings, list[TextPair](), list[str]()
        expected = [*fields_of(settings.input, settings.target), *_INPUTS, *_TARGETS]
        for number, record in enumerate(read_records(path, self.options, expected), start=1):
            if not fields and not settings.input and record.first_of(("paragraphs", "qas")):
                return self._from_questions(path, with_targets)
            if not fields:
                inputs = self._input_fields(record)
                target = (settings.target or find_field(record, _TARGETS, "target")) if with_targets else None
                fields = [*inputs, *filter(None, [target])]
                what = "the input and the target are" if target else "the input is"
                logger.info("%s: %s in %s.", path, what, record.describe(fields))
            is_instruction = not settings.input and inputs[0] == "instruction"
            source = record.paragraphs(_INSTRUCTION) if is_instruction else record.text(inputs[0])
            pairs.append(TextPair(source, _targets(record, target) if target else (), number))
        if not with_targets:
            return pairs
        pairs = leave_out(pairs, lambda pair: not pair.source.strip(), path, "input")
        return leave_out(pairs, lambda pair: not pair.targets, path, "target")

    def _input_fields(self, record: Record) -> list[str]:
        if not self.settings.input and record.first_of(["instruction"]):
            return [name for name in _INSTRUCTION if record.first_of([name])]
        return [self.settings.input or find_field(record, _INPUTS, "input")]

    def _from_questions(self, path: str, with_answers: bool) -> list[TextPair]:
        return [
            TextPair(f"question: {q.text} context: {q.context}", tuple(answer.text for answer in q.answers) or ("",), n)
            for n, q in enumerate(read_questions(path, self.options, with_answers), start=1)
        ]

    def _line_aligned(self, *paths: str) -> list[TextPair]:
        lines = self.aligned_lines(*paths)
        return [TextPair(source, (target,), number) for number, (source, target) in enumerate(lines, start=1)]

    def head(self, items: Sequence[TextPair]) -> dict[str, Any]:
        if not self.rows.writes:
            raise UserError(
                f"{self.saved.name} was trained to see both ways, so it cannot write from left to right. "
                "Train it further under objective.name=causal_lm first."
            )
        return {"head": "lm", "labels": ()}

    def for_training(self, items: Sequence[TextPair], held_out: Sequence[TextPair] = ()) -> Self:
        """Targets get the room that they need, and outputs as much as targets."""
        task = super().for_training(items)
        most, decoding = self.settings.max_target or self._room_for_targets([*items, *held_out]), self.settings.decoding
        if "max_new_tokens" not in decoding.model_fields_set:
            decoding = decoding.changed(max_new_tokens=most)
        return task.with_settings(max_target=most, decoding=decoding)

    def _room_for_targets(self, items: Sequence[TextPair]) -> int:
        """Where sources and targets do not fit in one row together, either side is sure of half of it."""
        needed = 1 + max(map(len, self._first_targets(items))) if items[0].targets else _USUAL_TARGET
        wanted = max(needed, _USUAL_TARGET)
        if self.rows.has_decoder:
            return min(wanted, max(self.config.data.seq_len, self.default_length(self.saved)))
        room = self.config.data.seq_len - self.rows.special_tokens(1)
        return max(1, min(wanted, max(room - max(map(len, self._sources(items))), min(needed, room // 2))))

    def longest_row(self, items: Sequence[TextPair]) -> int:
        return max(1, *map(len, self._sources(items))) + self.config.data.seq_len - self._max_source_len

    def check(self, items: Sequence[TextPair]) -> None:
        warn_of_unused_options(self.settings.decoding)

    def examples(self, items: Sequence[TextPair]) -> tuple[int, MakeExample]:
        rows, sources = self.rows, self._cut_sources(items)
        targets = [ids[: self._max_target - 1] for ids in self._first_targets(items)]
        masker = Masker(rows.vocabulary) if rows.learns_to_write_by_masks else None
        rows.to_write(sources[0], targets[0])  # A special token that is missing is refused before the run starts.

        def example(index: int, rng: np.random.Generator) -> Example:
            row = rows.to_write(sources[index], targets[index])
            if not masker:
                return row
            count = max(1, round(self.settings.mask_rate * len(row.targets)))
            return masker(row.inputs, row.targets[np.sort(rng.permutation(len(row.targets))[:count])], rng)

        return len(items), example

    def answers(self, runner: Runner, items: Sequence[TextPair]) -> list[dict[str, Any]]:
        config, tokenizer = self.config, self.saved.tokenizer
        stops = (tokenizer.vocabulary.need("eos", "seq2seq"), *tokenizer.stop_ids)
        generator = Generator(config.model, tokenizer, self.settings.decoding, config.seed, stops=stops)
        outputs = generator.outputs(runner, self._cut_sources(items))
        answers = [{"prediction": text.strip()} | ({} if ended else {"unfinished": True}) for text, ended in outputs]
        if unfinished := sum("unfinished" in answer for answer in answers):
            logger.warning(
                f"{unfinished:,} of {len(answers):,} outputs had not ended when they were cut off by "
                f"task.decoding.max_new_tokens={self.settings.decoding.max_new_tokens}."
            )
        return answers

    def scores(self, items: Sequence[TextPair], predictions: Sequence[str]) -> dict[str, float]:
        return generation_scores([item.targets for item in items], predictions)

    def texts_of(self, item: TextPair) -> tuple[str, ...]:
        return (item.source,)

    def cuts(self, items: Sequence[TextPair]) -> list[list[Cut]]:
        return [
            cut_by("data.seq_len", self.config.data.seq_len, len(source) - self._max_source_len)
            + cut_by("task.max_target", self._max_target, len(target) + 1 - self._max_target)
            for source, target in zip(self._sources(items), self._first_targets(items), strict=True)
        ]

    def _sources(self, items: Sequence[TextPair]) -> list[Integers]:
        end = "\n" if self.rows.continues_prompt else ""
        return self.rows.encode([(self.settings.prefix or "") + item.source + end for item in items])

    def _cut_sources(self, items: Sequence[TextPair]) -> list[Integers]:
        most, sources = self._max_source_len, self._sources(items)
        if self.rows.continues_prompt:  # The line break stays.
            return [np.append(self.rows.truncate([ids[:-1]], most - 1)[0], ids[-1:]) for ids in sources]
        return [self.rows.truncate([ids], most)[0] for ids in sources]

    def _first_targets(self, items: Sequence[TextPair]) -> list[Integers]:
        return self.rows.encode([item.targets[0] if item.targets else "" for item in items])

    @property
    def _max_target(self) -> int:
        return self.settings.max_target or _USUAL_TARGET

    @property
    def _max_source_len(self) -> int:
        """A row also holds the template's special tokens and, without a decoder, the target."""
        reserved = self.rows.special_tokens(1) + (0 if self.rows.has_decoder else self._max_target)
        if self.config.data.seq_len <= reserved:
            raise UserError(
                f"data.seq_len={self.config.data.seq_len} leaves no room for a source beside "
                f"task.max_target={self._max_target}."
            )
        return self.config.data.seq_len - reserved
