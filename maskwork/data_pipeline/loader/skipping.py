"""How steps and batches are numbered when `train.skip_batches` passes over some."""

from collections.abc import Sequence


def batch_of(step: int, skip: Sequence[Sequence[int]]) -> int:
    """The batch that this step trains on. The ranges may overlap, and be in any order."""
    batch, passed = step, 0
    for first, last in sorted(map(tuple, skip)):
        if (first := max(first, passed + 1)) <= min(batch, last):
            batch, passed = batch + last - first + 1, last
    return batch
