"""Writing one text from another: translation, summaries, paraphrase, answers, dialogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskwork.batch import Example, Integers
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import BadRecord, fields_of, fill, read_lines, read_records
from maskwork.errors import UserError
from maskwork.inference.generation import Generator
from maskwork.inference.predictor import Predictor
from maskwork.objectives.cloze import Masker
from maskwork.objectives.text_to_text import encoder_decoder, source_then_target
from maskwork.tasks.base import Files, Task, find_field
from maskwork.tasks.scores import generation_scores
from maskwork.tasks.squad import read_questions

_INPUTS = ("source", "input", "document", "article", "src", "dialogue", "history", "prompt", "text")
_TARGETS = ("target", "summary", "output", "tgt", "highlights", "headline", "response", "completion", "title")


@dataclass(frozen=True)
class Pair:
    source: str
    targets: tuple[str, ...]
    """Training takes the first; scores take all."""


class Seq2seq(Task[Pair]):
    name, families, length = "seq2seq", ("t5", "unilm"), 256

    def read(self, files: Files) -> list[Pair]:
        if files.targets:
            return self._line_aligned(files.path, files.targets)
        source, target, pairs = self.settings.input, self.settings.target, []
        for record in read_records(files.path, self.options, [*fields_of(source or ""), *_INPUTS, *_TARGETS]):
            if not source and record.first_of(("paragraphs", "qas")):
                questions = read_questions(files.path, self.options)
                return [
                    Pair(
                        f"question: {q.text} context: {q.context}", tuple(answer.text for answer in q.answers) or ("",)
                    )
                    for q in questions
                ]
            source = source or find_field(record, _INPUTS, "input")
            target = target or find_field(record, _TARGETS, "target")
            targets = [fill(target, record)] if "{" in target else record.texts(target)
            if not targets:
                raise record.bad(f"its '{target}' is an empty list.")
            pairs.append(Pair(fill(source, record), tuple(targets)))
        return pairs

    def _line_aligned(self, *paths: str) -> list[Pair]:
        sources, targets = sides = [list(read_lines(path, self.settings.encoding)) for path in paths]
        shorter, longer = sorted(sides, key=len)
        if extra := [line for line in longer[len(shorter) :] if line.values.strip()]:
            raise BadRecord(
                extra[0].file,
                extra[0].line,
                f"it has no partner: {paths[0]} has {len(sources):,} lines, and {paths[1]} has {len(targets):,}.",
            )
        return [
            Pair(a.values, (b.values,))
            for a, b in zip(sources, targets, strict=False)
            if a.values.strip() or b.values.strip()
        ]

    def head(self, items: Sequence[Pair]) -> dict[str, Any]:
        return {"head": "lm", "labels": ()}

    def examples(self, items: Sequence[Pair]) -> tuple[int, MakeExample]:
        vocabulary = self.saved.bundle.vocabulary
        is_t5 = self.config.model.family == "t5"
        sources = self._sources(items)
        targets = self.encode([item.targets[0] for item in items])
        opening, closing = (vocabulary.need(name, "seq2seq") for name in (("pad", "eos") if is_t5 else ("cls", "sep")))
        masker = None if is_t5 else Masker(vocabulary)

        def example(index: int, rng: np.random.Generator) -> Example:
            source = np.append(sources[index][: self._room], closing)
            target = np.append(targets[index][: self.settings.max_target - 1], closing)
            if masker is None:
                return encoder_decoder(source, target, opening)
            picked = np.sort(rng.permutation(len(target))[: max(1, round(self.settings.mask_rate * len(target)))])
            return masker(
                source_then_target(np.concatenate(([opening], source, target)), len(source) + 1),
                picked + len(source) + 1,
                rng,
            )

        return len(items), example

    def predict(self, predictor: Predictor, items: Sequence[Pair]) -> list[str]:
        writer = Generator(
            self.config.model, self.saved.bundle, self.settings.decoding, self.settings.rows, self.config.seed
        )
        return [text.strip() for text in writer.write(predictor, [ids[: self._room] for ids in self._sources(items)])]

    def scores(self, items: Sequence[Pair], predictions: Sequence[str]) -> dict[str, float]:
        return generation_scores([item.targets for item in items], predictions)

    def truncated(self, items: Sequence[Pair]) -> int:
        sides = zip(self._sources(items), self.encode([item.targets[0] for item in items]), strict=True)
        return sum(len(source) > self._room or len(target) >= self.settings.max_target for source, target in sides)

    def _sources(self, items: Sequence[Pair]) -> list[Integers]:
        return self.encode([(self.settings.prefix or "") + item.source for item in items])

    @property
    def _room(self) -> int:
        """For a source. UniLM's row holds the target too."""
        room = self.config.data.seq_len - (1 if self.config.model.family == "t5" else 2 + self.settings.max_target)
        if room < 1:
            raise UserError(
                f"data.seq_len={self.config.data.seq_len} leaves no room for a source beside "
                f"task.max_target={self.settings.max_target}."
            )
        return room
