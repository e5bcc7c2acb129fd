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
    window: int = 32
    """Of the Trainer's encoder."""
    length: int = 64
    rows: int = 32
    steps: int = 2000
    device: str = "cpu"

    def now(self) -> float:
        """Seconds. On a CPU those of this process, which other load does not lengthen; on a GPU, of the clock."""
        if self.device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()
