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
from maskwork.tasks.qa import QATask
from maskwork.tasks.squad import Answer, Question

_SENTENCE_END = re.compile(r"""[.!?]["'”’)\]]*(?=\s+[^\sa-z])|[。！？]""")


@dataclass(frozen=True)
class Insertion:
    question: Question
    character: int
    """Where in the passage it goes."""
    example: Example
    """The window with room made for it. The labels are the true answer's places."""
    place: int
    decoy: tuple[int, int]
    candidates: Tensor
    anchors: Tensor
    """The summed embeddings of the question and of the answer's sentence, [2, width]."""
    pulls: Tensor
    """The weight of the cosine to each: negative attracts, positive repels."""
    start: Tensor
    """The first logits over the candidates, [length, candidates]."""

    def attacked(self, words: list[str]) -> Question:
        context, at = self.question.context, self.character
        text = f" {' '.join(words)}" if at else f"{' '.join(words)} "
        answers = tuple(
            Answer(answer.text, answer.start + len(text) * (answer.start >= at)) for answer in self.question.answers
        )
        return replace(self.question, context=context[:at] + text + context[at:], answers=answers)


class Planner:
    def __init__(self, task: QATask, table: Tensor, settings: AttackConfig) -> None:
        self.task = task
        self.table = table.float()
        self.settings = settings
        tokenizer, vocabulary = task.saved.bundle.tokenizer, task.saved.bundle.vocabulary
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
        self.usable = torch.tensor(usable, device=table.device)
        self.directions = F.normalize(self.table[self.usable], dim=1)

    def plan(self, question: Question, rng: np.random.Generator) -> Insertion | None:
        """None if it has no answer that fits in a window."""
        size = self.settings.length
        window = next((window for window in self.task.windows(question, reserve=size) if window.answer), None)
        if window is None or window.answer is None:
            return None
        ids, offsets, gold = window.tokens.ids, window.offsets, question.answers[0]
        bounds = sorted(
            {0, *(match.end() for match in _SENTENCE_END.finditer(question.context)), len(question.context)}
        )
        edges = [0 if offsets[0, 0] <= 1 else int(offsets[0, 0]), int(offsets[-1, 1])]
        free = [
            at
            for at in sorted({*bounds, *edges})
            if not any(start < at < start + len(text) for text, start in question.answers)
        ]
        spots = [at for at in free if at in bounds and edges[0] <= at <= edges[1] + 1] or [
            at for at in free if at in edges
        ]
        if not spots:
            return None
        character = spots[rng.integers(len(spots))]
        place = window.first + int((offsets[:, 1] <= character).sum())
        opens, closes = next(pair for pair in pairwise(bounds) if pair[1] > gold.start)
        passage = ids[window.first : window.first + len(offsets)]
        asked = self.task.encode([question.text])[0]
        sentence = passage[(offsets[:, 1] > opens) & (offsets[:, 0] < closes)]
        span = int(rng.integers(1, max(2, min(5, size - 1))))
        decoy, made = place + (size - span) // 2, window.example()
        segment = np.broadcast_to(window.tokens.segment, len(ids))
        tokens = Tokens(
            np.insert(ids, place, [0] * size), segment=np.insert(segment, place, [segment[window.first]] * size)
        )
        return Insertion(
            question,
            character,
            Example(tokens, made.targets + size * (made.targets >= place), made.labels + size * (made.labels >= place)),
            place,
            (decoy, decoy + span - 1),
            self._candidates(asked, passage, ids[window.answer[0] : window.answer[1] + 1]),
            torch.stack([self._vectors(part).sum(0) for part in (asked, sentence)]),
            torch.from_numpy(np.where(rng.random(2) < self.settings.repel, 1, -1) * self.settings.similarity).float(),
            torch.from_numpy(rng.normal(0, 0.1, (size, self.settings.candidates))).float(),
        )

    def _vectors(self, ids: Integers) -> Tensor:
        return self.table[torch.from_numpy(ids.astype(np.int64)).to(self.table.device)]

    def _candidates(self, asked: Integers, passage: Integers, answer: Integers) -> Tensor:
        """The words nearest to any of the question's or the passage's, but none of the answer's."""
        nearness = [
            (self.directions @ F.normalize(self._vectors(np.unique(ids)), dim=1).T).amax(1)
            for ids in (np.append(asked, passage[:1]), passage)
        ]
        # A long passage alone could fill the list, and the question's words matter most.
        score = torch.maximum(nearness[0] + 1e-3, nearness[1])
        score[torch.isin(self.usable, torch.from_numpy(answer.astype(np.int64)).to(self.usable.device))] = -torch.inf
        return self.usable[score.topk(self.settings.candidates).indices].sort().values
