"""Multi30k as pairs of an English sentence and its German translation, and sentence-transformers' training step."""

import gzip
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses

LENGTH = 128
"""No text of Multi30k is longer."""


def translations(folder: Path, part: str, out: Path) -> list[dict[str, str]]:
    """Those of a part, such as `train`. They are also written to `out`."""
    sides = (gzip.decompress((folder / f"{part}.{side}.gz").read_bytes()).decode().split("\n") for side in ("en", "de"))
    pairs = [{"query": english, "document": german} for english, german in zip(*sides, strict=True) if german.strip()]
    out.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


def our_run(model: str, pairs: Path, out: Path, rows: int) -> dict[str, Any]:
    """Without workers, so that the process's time includes making the rows."""
    source = {"path": str(pairs), "input": "query", "target": "document"}
    return {
        "model": {"init_from": model},
        "objective": {"name": "contrastive"},
        "data": {"train": [source], "seq_len": LENGTH, "workers": 0},
        "batch": {"global_size": rows},
        "train": {"valid_every": 0, "device": "cpu"},
        "monitoring": {"port": 0},
        "out": str(out),
    }


class Peer:
    """A bare loop with fused AdamW. Without `mini_batch`, its loss caches no gradients."""

    def __init__(self, model: str, pairs: list[dict[str, str]], rows: int, mini_batch: int | None = None) -> None:
        torch.manual_seed(0)
        self.model = SentenceTransformer(model, device="cpu").train()
        self.model.max_seq_length = LENGTH
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self._pairs, self._rows, self._random = pairs, rows, random.Random(0)
        self._loss = losses.MultipleNegativesRankingLoss(self.model)
        if mini_batch:
            self._loss = losses.CachedMultipleNegativesRankingLoss(self.model, mini_batch_size=mini_batch)

    def next_step(self) -> Callable[[], None]:
        """With its batch tokenised already, so that a caller times the step alone."""
        drawn = self._random.sample(self._pairs, self._rows)
        features = [self.model.preprocess([pair[side] for pair in drawn]) for side in ("query", "document")]

        def step() -> None:
            self._loss(features, None).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()

        return step
