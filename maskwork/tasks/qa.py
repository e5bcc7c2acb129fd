"""Extractive question answering, with windows that slide over long passages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwork.batch import Example, Integers, Tokens
from maskwork.data_pipeline.loader.sources import MakeExample
from maskwork.errors import UserError
from maskwork.inference.predictor import Predictor
from maskwork.tasks import rows
from maskwork.tasks.base import Files, Task, in_batches
from maskwork.tasks.scores import answer_scores, is_chinese
from maskwork.tasks.squad import Question, read_questions


@dataclass(frozen=True)
class Window:
    """A row with a question and a stretch of its passage."""

    tokens: Tokens
    summary: int
    """The place of CLS, which stands for "no answer here"."""
    first: int
    """The place of the stretch's first token."""
    offsets: Integers
    """Where each token of the stretch lies in the passage, [tokens, 2]."""
    answer: tuple[int, int] | None
    """The places of the first answer's first and last token, if the stretch holds it."""

    def example(self) -> Example:
        labels = np.array(self.answer or (self.summary, self.summary))
        return Example(self.tokens, np.full(2, self.summary), labels, False)


class QATask(Task[Question]):
    name, families, length = "qa", ("xlnet", "bert", "unilm"), 384
    may_abstain = False
    """Whether "no answer" is an answer. It is once a file has an unanswerable question."""

    def read(self, files: Files) -> list[Question]:
        questions = read_questions(files.path, self.options)
        self.may_abstain |= not all(question.answers for question in questions)
        return questions

    def head(self, items: Sequence[Question]) -> dict[str, Any]:
        conditional = "qa_conditional" in (self.config.model.head, self.saved.config.head)
        if conditional and self.config.model.family != "xlnet":
            raise UserError("model.head=qa_conditional is XLNet's own.")
        return {"head": "qa_conditional" if conditional else "qa", "labels": ()}

    def examples(self, items: Sequence[Question]) -> tuple[int, MakeExample]:
        windows = [window for question in items for window in self.windows(question)]

        def example(index: int, rng: np.random.Generator) -> Example:
            made = windows[index].example()
            return (
                replace(made, pair_label=int(not windows[index].answer))
                if self.config.model.head == "qa_conditional"
                else made
            )

        return len(windows), example

    def windows(self, question: Question, reserve: int = 0) -> list[Window]:
        model, bundle = self.config.model, self.saved.bundle
        asked = self._asked(question)[: self._question_room()]
        passage = bundle.tokenizer.encode(question.context, add_special_tokens=False)
        ids = np.array(passage.ids, np.int32)
        offsets = np.array(passage.offsets, np.int32).reshape(-1, 2)
        room = self.config.data.seq_len - rows.marks(model, True) - len(asked) - reserve
        if room < 1:
            raise UserError(f"data.seq_len={self.config.data.seq_len} leaves no room for a passage.")
        step = room - min(self.settings.overlap, room // 2)
        inside = _answer_tokens(question, offsets)
        windows = []
        for start in range(0, max(1, len(ids) - room + step), step):
            stretch = ids[start : start + room]
            leads = model.family == "xlnet"
            tokens, summary = rows.lay_out(model, bundle.vocabulary, *((stretch, asked) if leads else (asked, stretch)))
            first = 0 if leads else len(asked) + 2
            held = inside and start <= inside[0] and inside[1] < start + room
            answer = (inside[0] - start + first, inside[1] - start + first) if inside and held else None
            windows.append(Window(tokens, summary, first, offsets[start : start + room], answer))
        return windows

    def predict(self, predictor: Predictor, items: Sequence[Question]) -> list[str]:
        windows = [(index, window) for index, question in enumerate(items) for window in self.windows(question)]

        def read(batch: list[tuple[int, Window]]) -> list[tuple[float, tuple[int, int], float]]:
            logits = predictor([window.example() for _, window in batch]).cpu()
            return [self._best_span(row, window) for row, (_, window) in zip(logits, batch, strict=True)]

        found: list[list[tuple[float, tuple[int, int], float]]] = [[] for _ in items]
        for (index, _), span in zip(
            windows, in_batches(windows, self.settings.rows, lambda pair: len(pair[1].tokens.ids), read), strict=True
        ):
            found[index].append(span)
        return [self._answer(question, spans) for question, spans in zip(items, found, strict=True)]

    def scores(self, items: Sequence[Question], predictions: Sequence[str]) -> dict[str, float]:
        each = [
            answer_scores(text, [answer.text for answer in item.answers], is_chinese(item.text))
            for item, text in zip(items, predictions, strict=True)
        ]
        return {"exact_match": fmean(exact for exact, _ in each), "f1": fmean(f1 for _, f1 in each)}

    def truncated(self, items: Sequence[Question]) -> int:
        return sum(len(self._asked(question)) > self._question_room() for question in items)

    def _asked(self, question: Question) -> Integers:
        return self.encode([question.text.strip()])[0]

    def _question_room(self) -> int:
        return min(self.settings.max_question, self.config.data.seq_len // 2)

    def _answer(self, question: Question, spans: list[tuple[float, tuple[int, int], float]]) -> str:
        score, (start, end), _ = max(spans)
        # Only one window need hold the answer, so the one least sure of having none decides.
        doubt = min(no_answer for _, _, no_answer in spans)
        abstains = doubt > (0 if self.config.model.head == "qa_conditional" else score)
        return "" if self.may_abstain and abstains else question.context[start:end].strip()

    def _best_span(self, logits: Tensor, window: Window) -> tuple[float, tuple[int, int], float]:
        """Its score, its characters, and the score of no answer."""
        size, length = len(window.offsets), logits.shape[1]
        if self.config.model.head == "qa_conditional":
            table = torch.full((length, length), -torch.inf)
            no_answer = logits[1, 0]
            table[logits[0].topk(len(logits) - 2).indices] = logits[2:].log_softmax(1)
            table += logits[0].log_softmax(0)[:, None]
        else:
            table = logits[0, :, None] + logits[1]
            no_answer = logits[:, window.summary].sum()
        if not size:
            return -np.inf, (0, 0), float(no_answer)
        allowed = torch.ones(size, size, dtype=torch.bool).triu().tril(self.settings.max_answer - 1)
        stretch = slice(window.first, window.first + size)
        table = table[stretch, stretch].masked_fill(~allowed, -torch.inf)
        start, end = divmod(int(table.argmax()), size)
        return (
            float(table[start, end]),
            (int(window.offsets[start, 0]), int(window.offsets[end, 1])),
            float(no_answer),
        )


def _answer_tokens(question: Question, offsets: Integers) -> tuple[int, int] | None:
    for text, start in question.answers[:1]:
        first, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
        (inside,) = ((offsets[:, 1] > first) & (offsets[:, 0] < end)).nonzero()
        return (int(inside[0]), int(inside[-1])) if len(inside) else None
    return None
