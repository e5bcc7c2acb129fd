"""Writing one text from another: translation, summaries, paraphrase, answers, dialogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskwork.batch import Example, Integers
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.data_pipeline.readers import fields_of, read_lines, read_records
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
class TextPair:
    """A source, and the texts that may be written from it."""

    source: str
    targets: tuple[str, ...]
    """Training takes the first; scores take all."""

    def __repr__(self) -> str:
        """The spelling that the fingerprints of stored runs were made from."""
        return f"Pair(source={self.source!r}, targets={self.targets!r})"


class Seq2seqTask(Task[TextPair]):
    """Writing a target from a source: with a decoder, or as in UniLM by filling in masks in one row with both."""

    name = "seq2seq"
    seq_len = 256
    best_score = "rougeL"

    def read(self, files: Files) -> list[TextPair]:
        if files.targets:
            return self._line_aligned(files.path, files.targets)
        source, target, pairs = self.settings.input, self.settings.target, []
        for record in read_records(files.path, self.options, [*fields_of(source or ""), *_INPUTS, *_TARGETS]):
            if not source and record.first_of(("paragraphs", "qas")):
                questions = read_questions(files.path, self.options)
                return [
                    TextPair(
                        f"question: {q.text} context: {q.context}", tuple(answer.text for answer in q.answers) or ("",)
                    )
                    for q in questions
                ]
            source = source or find_field(record, _INPUTS, "input")
            target = target or find_field(record, _TARGETS, "target")
            targets = [record.text(target)] if "{" in target else record.texts(target)
            if not targets:
                raise record.bad(f"its '{target}' is an empty list.")
            pairs.append(TextPair(record.text(source), tuple(targets)))
        return pairs

    def _line_aligned(self, *paths: str) -> list[TextPair]:
        sources, targets = sides = [list(read_lines(path, self.settings.encoding)) for path in paths]
        shorter, longer = sorted(sides, key=len)
        if extra := [line for line in longer[len(shorter) :] if line.values.strip()]:
            raise extra[0].bad(
                f"it has no partner: {paths[0]} has {len(sources):,} lines, and {paths[1]} has {len(targets):,}."
            )
        return [
            TextPair(a.values, (b.values,))
            for a, b in zip(sources, targets, strict=False)
            if a.values.strip() or b.values.strip()
        ]

    def head(self, items: Sequence[TextPair]) -> dict[str, Any]:
        return {"head": "lm", "labels": ()}

    def examples(self, items: Sequence[TextPair]) -> tuple[int, MakeExample]:
        vocabulary = self.saved.bundle.vocabulary
        sources = [ids[: self._max_source_len] for ids in self._sources(items)]
        targets = [ids[: self.settings.max_target - 1] for ids in self._first_targets(items)]
        if self.config.model.traits.encoder_decoder:
            pad, eos = vocabulary.need("pad", "seq2seq"), vocabulary.need("eos", "seq2seq")

            def with_decoder(index: int, rng: np.random.Generator) -> Example:
                return encoder_decoder(np.append(sources[index], eos), np.append(targets[index], eos), pad)

            return len(items), with_decoder
        cls, sep = vocabulary.need("cls", "seq2seq"), vocabulary.need("sep", "seq2seq")
        masker = Masker(vocabulary)

        def with_masks(index: int, rng: np.random.Generator) -> Example:
            source, target = np.concatenate(([cls], sources[index], [sep])), np.append(targets[index], sep)
            count = max(1, round(self.settings.mask_rate * len(target)))
            masked = len(source) + np.sort(rng.permutation(len(target))[:count])
            return masker(source_then_target(np.concatenate((source, target)), len(source)), masked, rng)

        return len(items), with_masks

    def predict(self, predictor: Predictor, items: Sequence[TextPair]) -> list[str]:
        config, settings = self.config, self.settings
        generator = Generator(config.model, self.saved.bundle, settings.decoding, settings.rows, config.seed)
        prompts = [ids[: self._max_source_len] for ids in self._sources(items)]
        return [text.strip() for text in generator.generate(predictor, prompts)]

    def scores(self, items: Sequence[TextPair], predictions: Sequence[str]) -> dict[str, float]:
        return generation_scores([item.targets for item in items], predictions)

    def truncated(self, items: Sequence[TextPair]) -> int:
        sides = zip(self._sources(items), self._first_targets(items), strict=True)
        return sum(
            len(source) > self._max_source_len or len(target) >= self.settings.max_target for source, target in sides
        )

    def _sources(self, items: Sequence[TextPair]) -> list[Integers]:
        return self.encode([(self.settings.prefix or "") + item.source for item in items])

    def _first_targets(self, items: Sequence[TextPair]) -> list[Integers]:
        return self.encode([item.targets[0] for item in items])

    @property
    def _max_source_len(self) -> int:
        """A row also holds EOS; or, without a decoder, CLS, SEP and the target."""
        reserved = 1 if self.config.model.traits.encoder_decoder else 2 + self.settings.max_target
        if self.config.data.seq_len <= reserved:
            raise UserError(
                f"data.seq_len={self.config.data.seq_len} leaves no room for a source beside "
                f"task.max_target={self.settings.max_target}."
            )
        return self.config.data.seq_len - reserved
