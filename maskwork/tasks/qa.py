"""Extractive question answering, with windows that slide over long passages."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import Example, Integers, Tokens
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.errors import UserError
from maskwork.inference.runner import Runner
from maskwork.models import get_model_spec
from maskwork.tasks.base import Cut, Files, Task, cut_by
from maskwork.tasks.scores import answer_scores, is_chinese
from maskwork.tasks.squad import Question, read_questions

logger = logging.getLogger(__name__)

_WINDOW, _ANSWER = 384, 30
"""The tokens of a row and of an answer in BERT's recipe for SQuAD."""


@dataclass(frozen=True)
class PassageWindow:
    """A row with a question and a segment of its passage."""

    tokens: Tokens
    summary: int
    """The place of CLS, which stands for "no answer here"."""
    first: int
    """The place of the segment's first token."""
    offsets: Integers
    """Where each token of the segment lies in the passage, [tokens, 2]."""
    answer: tuple[int, int] | None
    """The places of the first answer's first and last token, if the segment holds it."""

    def example(self) -> Example:
        labels = np.array(self.answer or (self.summary, self.summary))
        return Example(self.tokens, np.full(2, self.summary), labels, hidden=False)


class _Span(NamedTuple):
    """The best answer in one window, as characters of the passage."""

    score: float
    start: int
    end: int
    no_answer_score: float
    probability: float
    """That of its start times that of its end, within the window."""


class QATask(Task[Question]):
    """Finding the span of a passage that answers a question."""

    name = listed_as = "qa"
    best_score = "f1"

    @classmethod
    def default_length(cls, saved: SavedModel) -> int:
        """A longer passage takes more windows, and loses nothing."""
        return min(_WINDOW, super().default_length(saved))

    def read(self, files: Files) -> list[Question]:
        return read_questions(files.path, self.options)

    def read_inputs(self, path: str) -> list[Question]:
        return read_questions(path, self.options, with_answers=False)

    def for_training(self, items: Sequence[Question], held_out: Sequence[Question] = ()) -> Self:
        return self._abstaining(items, any(not question.answers for question in (*items, *held_out)))

    def for_predicting(self, items: Sequence[Question]) -> Self:
        trained = self.saved.training.task
        return self._abstaining(items, bool(trained and trained.no_answer))

    def sized_for(self, items: Sequence[Question]) -> Self:
        return self.with_settings(max_answer=self.settings.max_answer or max(_ANSWER, *map(self._answer_len, items)))

    def _abstaining(self, items: Sequence[Question], by_default: bool) -> Self:
        """The choice goes into the settings, from where `predict` takes that of a fine-tuned run."""
        given = self.settings.no_answer
        return super().for_training(items).with_settings(no_answer=by_default if given is None else given)

    def head(self, items: Sequence[Question]) -> dict[str, Any]:
        head = "qa_conditional" if "qa_conditional" in (self.config.model.head, self.saved.config.head) else "qa"
        if head not in get_model_spec(self.config.model.family).qa_heads:
            raise UserError(f"The family {self.config.model.family} has no head {head}, which is XLNet's own.")
        return {"head": head, "labels": ()}

    def examples(self, items: Sequence[Question]) -> tuple[int, MakeExample]:
        # An answer that is not in the passage gives no span to learn, and is not "no answer" either.
        usable = [question for question in items if not question.answers or question.answers[0].start >= 0]
        if left_out := len(items) - len(usable):
            logger.warning("Not training on %d questions, none of whose answers is in its passage.", left_out)
        by_question = list(map(self.windows, usable))
        windows = list(chain.from_iterable(by_question))
        pairs = zip(usable, by_question, strict=True)
        if split := sum(bool(asked.answers) and not any(window.answer for window in own) for asked, own in pairs):
            logger.warning(
                f"The answers to {split:,} questions lie whole in no window, and are not learned. "
                f"Raise task.overlap={self.settings.overlap} and data.seq_len={self.config.data.seq_len}."
            )

        def example(index: int, rng: np.random.Generator) -> Example:
            window = windows[index]
            if self._conditional:
                return replace(window.example(), pair_label=0 if window.answer else 1)
            return window.example()

        return len(windows), example

    def windows(self, question: Question, reserve: int = 0) -> list[PassageWindow]:
        """Overlapping rows that cover the passage, each leaving `reserve` tokens free."""
        asked = self._question_ids(question)[: self._max_question_len()]
        passage = self.saved.tokenizer.backend.encode(question.context, add_special_tokens=False)
        ids = np.array(passage.ids, np.int32)
        offsets = np.array(passage.offsets, np.int32).reshape(-1, 2)
        size = self.config.data.seq_len - self.rows.special_tokens(2) - len(asked) - reserve
        if size < 1:
            raise UserError(f"data.seq_len={self.config.data.seq_len} leaves no room for a passage.")
        overlap = min(self.settings.overlap, size // 2)
        gold = _answer_tokens(question, offsets)
        windows = []
        for start in range(0, max(1, len(ids) - overlap), size - overlap):
            segment = slice(start, start + size)
            (tokens, summary, _), first = self.rows.to_answer(asked, ids[segment])
            answer = None
            if gold and start <= gold[0] and gold[1] < segment.stop:
                answer = (first + gold[0] - start, first + gold[1] - start)
            windows.append(PassageWindow(tokens, summary, first, offsets[segment], answer))
        return windows

    def answers(self, runner: Runner, items: Sequence[Question]) -> list[dict[str, Any]]:
        by_question = [self.windows(question) for question in items]
        windows = list(chain.from_iterable(by_question))
        examples = [window.example() for window in windows]
        spans = iter(runner.predictions(examples, lambda number, logits: self._best_span(logits, windows[number])))
        return [
            self._answer(question, [next(spans) for _ in own]) for question, own in zip(items, by_question, strict=True)
        ]

    def scores(self, items: Sequence[Question], predictions: Sequence[str]) -> dict[str, float]:
        each = [
            answer_scores(text, [answer.text for answer in item.answers], is_chinese(item.text))
            for item, text in zip(items, predictions, strict=True)
        ]
        return {"exact_match": fmean(exact for exact, _ in each), "f1": fmean(f1 for _, f1 in each)}

    def texts_of(self, item: Question) -> tuple[str, ...]:
        return item.text, item.context

    def cuts(self, items: Sequence[Question]) -> list[list[Cut]]:
        """A question may lose its end, and an answer may be longer than any that can be predicted."""
        asked, answered, cuts = self._max_question_len(), self._max_answer_len, []
        for question in items:
            excess = len(self._question_ids(question)) - asked
            if asked == self.settings.max_question:
                of_question = cut_by("task.max_question", asked, excess)
            else:  # Half of the row is the question's.
                of_question = cut_by("data.seq_len", self.config.data.seq_len, excess, per_token=2)
            cuts.append(of_question + cut_by("task.max_answer", answered, self._answer_len(question) - answered))
        return cuts

    def _answer_len(self, question: Question) -> int:
        """Within its passage, an answer follows a space."""
        text = question.answers[0].text.strip() if question.answers else ""
        return max(map(len, self.rows.encode([text, f" {text}"]))) if text else 0

    @property
    def _max_answer_len(self) -> int:
        return self.settings.max_answer or _ANSWER

    def _question_ids(self, question: Question) -> Integers:
        return self.rows.encode([question.text.strip()])[0]

    def _max_question_len(self) -> int:
        half = self.config.data.seq_len // 2
        return min(self.settings.max_question or half, half)

    @property
    def _conditional(self) -> bool:
        return self.config.model.head == "qa_conditional"

    def _answer(self, question: Question, spans: list[_Span]) -> dict[str, Any]:
        best = max(spans)
        # Only one window need hold the answer, so the one least sure of having none decides.
        no_answer_score = min(span.no_answer_score for span in spans)
        threshold = 0 if self._conditional else best.score
        if self.settings.no_answer and no_answer_score > threshold:
            return {"prediction": "", "answer_start": None, "probability": None}
        text = question.context[best.start : best.end]
        start = best.end - len(text.lstrip())
        return {"prediction": text.strip(), "answer_start": start, "probability": best.probability}

    def _best_span(self, logits: Tensor, window: PassageWindow) -> _Span:
        """`logits` has a row for starts and one for ends.

        The conditional head has the starts, a row that begins with "no answer", and the ends for each top start.
        """
        size, length = len(window.offsets), logits.shape[1]
        starts = logits[0]
        if self._conditional:
            no_answer, ends_by_start = logits[1, 0], logits[2:]
            scores = torch.full((length, length), -torch.inf)
            scores[starts.topk(min(length, len(ends_by_start))).indices] = ends_by_start[:length].log_softmax(1)
            scores += starts.log_softmax(0)[:, None]
            log_total = 0.0
        else:
            scores = starts[:, None] + logits[1]
            no_answer = scores[window.summary, window.summary]
            log_total = float(logits.logsumexp(1).sum())
        if not size:
            return _Span(-np.inf, 0, 0, float(no_answer), 0.0)
        allowed = torch.ones(size, size, dtype=torch.bool).triu().tril(self._max_answer_len - 1)
        segment = slice(window.first, window.first + size)
        scores = scores[segment, segment].masked_fill(~allowed, -torch.inf)
        first, last = divmod(int(scores.argmax()), size)
        start, end = window.offsets[first, 0], window.offsets[last, 1]
        score = float(scores[first, last])
        return _Span(score, int(start), int(end), float(no_answer), math.exp(score - log_total))


def _answer_tokens(question: Question, offsets: Integers) -> tuple[int, int] | None:
    """The first and the last of the passage's tokens that overlap the question's first answer."""
    if not question.answers or question.answers[0].start < 0:
        return None
    text, start = question.answers[0]
    first, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    (inside,) = ((offsets[:, 1] > first) & (offsets[:, 0] < end)).nonzero()
    return (int(inside[0]), int(inside[-1])) if len(inside) else None
