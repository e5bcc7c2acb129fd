"""Training the inserted tokens against a frozen reader."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.config import AttackConfig
from maskwork.inference.runner import Runner
from maskwork.tasks.adversarial.insertion import Insertion


class Perturber:
    """Optimizes a soft choice among each insertion's candidate tokens, and tests the hard choice now and then."""

    def __init__(self, reader: Runner, embeddings: Tensor, settings: AttackConfig) -> None:
        self.reader, self.embeddings, self.settings = reader, embeddings, settings

    def attack(self, insertions: Sequence[Insertion]) -> list[tuple[float, list[int]]]:
        """For each, the most harmful tokens that were tested, and the true answer's log-probability under them."""
        settings, device = self.settings, self.reader.device
        logits = [insertion.start.to(device, copy=True).requires_grad_() for insertion in insertions]
        optimizer = torch.optim.Adam(logits, settings.lr)
        best = [(math.inf, list[int]())] * len(insertions)
        active = list(range(len(insertions)))
        for step in range(settings.steps + 1):
            if step == settings.steps or (step and step % settings.check_every == 0):
                # Greedy sampling: each place takes its heaviest candidate.
                chosen = [insertions[row].candidates[logits[row].argmax(1)] for row in active]
                with torch.no_grad():
                    gold, _ = self._log_probabilities(
                        [insertions[row] for row in active], self.embeddings[torch.stack(chosen)]
                    )
                for row, log_prob, tokens in zip(active, gold.tolist(), chosen, strict=True):
                    best[row] = min(best[row], (log_prob, tokens.tolist()))
                active = [row for row in active if math.exp(best[row][0]) >= settings.enough]
            if step == settings.steps or not active:
                break
            optimizer.zero_grad()
            self.loss(
                [insertions[row] for row in active], torch.stack([logits[row] for row in active])
            ).sum().backward()
            optimizer.step()
        return best

    def loss(self, insertions: Sequence[Insertion], logits: Tensor) -> Tensor:
        """Promote the decoy, suppress the truth, and draw the insertion to or from its two anchors."""
        vectors = (
            logits.softmax(2) @ self.embeddings[torch.stack([insertion.candidates for insertion in insertions])].float()
        )
        gold, decoy = self._log_probabilities(insertions, vectors)
        similarity = F.cosine_similarity(
            vectors.sum(1, keepdim=True), torch.stack([insertion.anchors for insertion in insertions]), dim=2
        )
        pulls = torch.stack([insertion.pulls for insertion in insertions]).to(similarity.device)
        return -decoy + self.settings.context_weight * gold + (pulls * similarity).sum(1)

    def _log_probabilities(self, insertions: Sequence[Insertion], inserted: Tensor) -> tuple[Tensor, Tensor]:
        """Of the true span and of the decoy, from one pass of the backbone."""
        ctx = self.reader.context([insertion.example for insertion in insertions])
        model = self.reader.model
        vectors = self.embeddings[ctx.batch.inputs.ids]
        for row, insertion in enumerate(insertions):
            vectors[row, insertion.place : insertion.place + inserted.shape[1]] = inserted[row]
        states = model.backbone(replace(ctx, inputs_embeds=vectors))
        assert model.head
        spans = [ctx.batch.labels, torch.tensor([insertion.decoy for insertion in insertions], device=vectors.device)]
        gold, decoy = (-model.head.span_losses(states, ctx, span).sum(1) for span in spans)  # type: ignore[operator]
        return gold, decoy
