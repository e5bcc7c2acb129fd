"""How large the study is."""

import time
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Scale:
    """A model's shape, and the run that the Trainer gives it."""

    layers: int = 4
    width: int = 128
    heads: int = 4
    ffn: int = 344
    vocabulary: int = 4096
    window: int = 32
    """Of the Trainer's encoder."""
    length: int = 64
    rows: int = 32
    steps: int = 2000
    rate: float = 0.004
    """Where the search for the Trainer's rate starts."""
    device: str = "cpu"

    def now(self) -> float:
        """Seconds. On a CPU those of this process, which other load does not lengthen; on a GPU, of the clock."""
        if self.device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


@dataclass(frozen=True)
class Sizes:
    scale: Scale = Scale()
    points: int = 8
    """On a curve of held-out loss."""
    books: int | None = None
    """The most to train on."""
    passages: int = 24
    """From each held-out book."""
    pairs: int = 100
    """From each file of BLiMP."""
    labelled: int = 6400
    tested: int | None = None
    epochs: int = 2
    rates: tuple[float, ...] = (3e-4, 1e-3, 3e-3)
    seeds: int = 3
    translation_steps: int = 6000
    translation_pairs: int = 2000


SIZES = {
    "cpu": Sizes(),
    "gpu": Sizes(
        Scale(8, 512, 8, 1376, vocabulary=8192, window=128, length=256, rows=64, steps=3000, rate=0.001, device="cuda"),
        passages=96,
    ),
    "rehearsal": Sizes(
        Scale(2, 64, 2, 64, vocabulary=512, length=32, rows=4, steps=40),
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
    ),
}
