"""What the study runs: its sizes, and each model's recipe."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskwork.io.files import write_result

LENGTH, ROWS = 64, 32
"""Every step of every run has LENGTH x ROWS tokens, and every held-out loss is taken on rows of LENGTH."""


@dataclass(frozen=True)
class Sizes:
    """The defaults take about two hours on two cores."""

    seconds: float = 600
    """Of training on one core, for each model."""
    timed_steps: int = 100
    """The length of the trial run that finds how many steps fit in that time."""
    points: int = 12
    """On a curve of held-out loss."""
    books: int | None = None
    """The most to train on."""
    passages: int = 12
    """From each held-out book."""
    pairs: int = 100
    """From each file of BLiMP."""
    labelled: int = 6400
    tested: int | None = None
    epochs: int = 2
    rates: tuple[float, ...] = (1e-4, 3e-4, 1e-3, 3e-3)
    seeds: int = 3
    translation_steps: int = 6000
    translation_pairs: int = 2000


REHEARSAL = Sizes(
    seconds=2,
    timed_steps=10,
    points=2,
    books=1,
    passages=1,
    pairs=1,
    labelled=32,
    tested=32,
    epochs=1,
    rates=(1e-4, 1e-3),
    seeds=2,
    translation_steps=10,
    translation_pairs=8,
)


@dataclass(frozen=True)
class Study:
    data: Path
    folder: Path
    sizes: Sizes

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        """Each result is kept in a file, so that a stopped study goes on."""
        if not (file := self.folder / f"{name}.json").exists():
            write_result(file, json.dumps(compute()))
        return json.loads(file.read_text())


@dataclass(frozen=True)
class Recipe:
    title: str
    settings: tuple[str, ...]
    lengths: tuple[tuple[float, int], ...] = ((0, LENGTH),)
    """The length of the rows, from each share of the run on."""


# The inner sizes give all families about as many parameters.
SHAPE = ("model.layers=4", "model.width=128", "model.heads=4")
_BERT = ("model.family=bert", "model.ffn=512", f"model.positions={LENGTH}")
_MODERNBERT = ("model.family=modernbert", "model.ffn=344", "model.window=32", "objective.mask_rate=0.3")
_LLAMA = ("model.family=llama", "model.ffn=344")
_XLNET = ("model.family=xlnet", "model.ffn=448", "model.memory=0", "objective.num_predict=16")
_OURS = (
    *("model.dropout=0", "model.init_std=0.06", "optimizer.lr=2e-3", "optimizer.betas=[0.9,0.98]"),
    *("optimizer.warmup=0.03", "optimizer.schedule=wsd", "optimizer.decay=0.25"),
)
RECIPES = {
    "bert": Recipe(
        "BERT, short rows first", (*_BERT, *_OURS, "objective.mask_rate=0.3"), ((0, 16), (0.5, 32), (0.65, LENGTH))
    ),
    "xlnet": Recipe("XLNet", (*_XLNET, *_OURS)),
    "modernbert": Recipe("ModernBERT", (*_MODERNBERT, *_OURS)),
    "llama": Recipe("Llama, causal", (*_LLAMA, *_OURS)),
    "diffusion": Recipe("Llama, by diffusion", (*_LLAMA, *_OURS, "objective.name=masked_diffusion")),
}

PUBLISHED = "google/bert_uncased_L-2_H-128_A-2"
"""As wide as ours, but pretrained on billions of words. It shows what gain the fine-tuning here can find."""

# The Trainer's own defaults, but for a rate and a warm-up that suit training from scratch.
TRAINER_RATE, TRAINER_WARMUP = 1e-3, 0.05
_USUAL = (f"optimizer.lr={TRAINER_RATE}", f"optimizer.warmup={TRAINER_WARMUP}", "optimizer.schedule=linear")
_USUAL += ("optimizer.weight_decay=0",)
MASK_RATES = {"bert": 0.15, "modernbert": 0.3}
BASELINES = {
    "bert": Recipe("BERT", (*_BERT, *_USUAL, "model.dropout=0.1")),
    "modernbert": Recipe("ModernBERT", (*_MODERNBERT, *_USUAL, "model.dropout=0")),
}
"""The recipes that the Trainer runs, in our settings. We run them too, to tell speed from recipe."""
