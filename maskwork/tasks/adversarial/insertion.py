"""Where an attack on one question goes, and what it may be made of."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.batch import Example, Integers, Tokens
from maskwork.config import AttackConfig
from maskwork.errors import UserError
from maskwork.tasks.qa import PassageWindow, QATask
from maskwork.tasks.squad import Answer, Question

_SENTENCE_END = re.compile(r"""[.!?]["'”’)\]]*(?=\s+[^\sa-z])|[。！？]""")


@dataclass(frozen=True)
class Insertion:
    """The attack on one question, all but its tokens."""

    question: Question
    character: int
    """Where in the passage it goes."""
    example: Example
    """The window with room made for it. The labels are the true answer's places."""
    place: int
    """Where in the row it goes."""
    decoy: tuple[int, int]
    """The span within it that the reader is to mistake for the answer."""
    candidates: Tensor
    """The tokens that it is chosen from."""
    anchors: Tensor
    """The summed embeddings of the question and of the answer's sentence, [2, width]."""
    pulls: Tensor
    """The weight of the cosine to each: negative attracts, positive repels."""
    start: Tensor
    """The first logits over the candidates, [length, candidates]."""

    def attacked(self, words: list[str]) -> Question:
        """The question with these words in its passage, and its answers moved to match."""
        context, at = self.question.context, self.character
        text = f" {' '.join(words)}" if at else f"{' '.join(words)} "
        answers = tuple(
            Answer(answer, start + len(text) if start >= at else start) for answer, start in self.question.answers
        )
        return replace(self.question, context=context[:at] + text + context[at:], answers=answers)


class InsertionPlanner:
    """Chooses where each question's insertion goes, and the words that it may be made of."""

    def __init__(self, task: QATask, embeddings: Tensor, settings: AttackConfig) -> None:
        self.task = task
        self.embeddings = embeddings.float()
        self.settings = settings
        tokenizer, vocabulary = task.saved.tokenizer.backend, task.saved.tokenizer.vocabulary
        self.words = [spelling.decode(errors="replace").strip() for spelling in vocabulary.spellings]
        # Only whole words, or the written passage would be tokenised differently from the one attacked.
        again = tokenizer.encode_batch_fast([f" {word}" for word in self.words], add_special_tokens=False)
        usable = [
            token
            for token, encoding in enumerate(again)
            if encoding.ids == [token] and token not in vocabulary.special and self.words[token]
        ]
        if len(usable) < 2 * settings.candidates:
            raise UserError(
                f"The tokenizer has only {len(usable)} whole words. Set attack.candidates to half that, or less."
            )
        self.usable = torch.tensor(usable, device=embeddings.device)
        self.directions = F.normalize(self.embeddings[self.usable], dim=1)

    def plan(self, question: Question, rng: np.random.Generator) -> Insertion | None:
        """The insertion for a question, or None if it has no answer that fits in a window."""
        size = self.settings.length
        window = next((window for window in self.task.windows(question, reserve=size) if window.answer), None)
        if window is None or window.answer is None:
            return None
        ids, offsets, context = window.tokens.ids, window.offsets, question.context
        sentence_bounds = sorted({0, *(match.end() for match in _SENTENCE_END.finditer(context)), len(context)})
        spots = _free_spots(question, sentence_bounds, offsets)
        if not spots:
            return None
        character = spots[rng.integers(len(spots))]
        place = window.first + int((offsets[:, 1] <= character).sum())
        opens, closes = next((a, b) for a, b in pairwise(sentence_bounds) if b > question.answers[0].start)
        passage = ids[window.first : window.first + len(offsets)]
        (asked,) = self.task.rows.encode([question.text])
        answer_sentence = passage[(offsets[:, 1] > opens) & (offsets[:, 0] < closes)]
        decoy_length = int(rng.integers(1, max(2, min(5, size - 1))))
        decoy_start = place + (size - decoy_length) // 2
        signs = np.where(rng.random(2) < self.settings.repel, 1, -1)
        return Insertion(
            question=question,
            character=character,
            example=_with_gap(window, place, size),
            place=place,
            decoy=(decoy_start, decoy_start + decoy_length - 1),
            candidates=self._candidates(asked, passage, ids[window.answer[0] : window.answer[1] + 1]),
            anchors=torch.stack([self._vectors(asked).sum(0), self._vectors(answer_sentence).sum(0)]),
            pulls=torch.from_numpy(signs * self.settings.similarity).float(),
            start=torch.from_numpy(rng.normal(0, 0.1, (size, self.settings.candidates))).float(),
        )

    def _vectors(self, ids: Integers) -> Tensor:
        return self.embeddings[torch.from_numpy(ids.astype(np.int64)).to(self.embeddings.device)]

    def _candidates(self, asked: Integers, passage: Integers, answer: Integers) -> Tensor:
        """The words nearest to any of the question's or the passage's, but none of the answer's."""

        def nearness(ids: Integers) -> Tensor:
            return (self.directions @ F.normalize(self._vectors(np.unique(ids)), dim=1).T).amax(1)

        # A long passage alone could fill the list, and the question's words matter most. It may have none.
        score = torch.maximum(nearness(np.append(asked, passage[:1])) + 1e-3, nearness(passage))
        score[torch.isin(self.usable, torch.from_numpy(answer.astype(np.int64)).to(self.usable.device))] = -torch.inf
        return self.usable[score.topk(self.settings.candidates).indices].sort().values


def _free_spots(question: Question, sentence_bounds: list[int], offsets: Integers) -> list[int]:
    """The characters of a window at which text can go: between sentences, or else at its edges; never in an answer."""
    first, last = int(offsets[0, 0]), int(offsets[-1, 1])
    if first <= 1:
        first = 0

    def outside_answers(spots: list[int]) -> list[int]:
        return [at for at in spots if not any(start < at < start + len(text) for text, start in question.answers)]

    between = [at for at in sentence_bounds if first <= at <= last + 1]
    return outside_answers(between) or outside_answers(sorted({first, last}))


def _with_gap(window: PassageWindow, place: int, size: int) -> Example:
    """The window's example with `size` placeholder tokens at `place`."""

    def shifted(places: Integers) -> Integers:
        return np.where(places >= place, places + size, places)

    ids, example = window.tokens.ids, window.example()
    segment = np.broadcast_to(window.tokens.segment, len(ids))
    tokens = Tokens(
        np.insert(ids, place, [0] * size), segment=np.insert(segment, place, [segment[window.first]] * size)
    )
    return Example(tokens, shifted(example.targets), shifted(example.labels))
