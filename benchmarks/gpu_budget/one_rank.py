"""The real trainer as rank 0, whose peers are torch's fake process group."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.common import corpus_of
from maskwork.config import read_settings
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.training.run import pretrain
from maskwork.training.trainer import Trainer

RANKS = 8
_WORDS = "the of and to in that was he it his is with as for had on".split()
"""Each becomes one token."""


class _Enough(Exception):
    pass


def prepare_corpus(folder: Path) -> Path:
    """Enough to fill ModernBERT's 4,608 rows.

    Documents of about 1,300 tokens give attention as much work as web pages do, and nearly the same in every batch.
    """
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(_WORDS, length)) for length in rng.integers(1200, 1400, 4000)]
    return corpus_of(texts, folder, vocab_size=512)


@contextmanager
def first_of(ranks: int, device: torch.device) -> Iterator[DistContext]:
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed calls collectives by their old names.
    # The fake group writes nothing, so an object's length would be whatever lay in memory. Peers now send None.
    with mock.patch.dict("os.environ", LOCAL_RANK="0"), mock.patch.object(dist, "recv_object_list"):
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        yield DistContext(0, ranks, 0, device, dist.new_group(backend="fake"))
        dist.destroy_process_group()


def train(preset: str, settings: Sequence[str], world: DistContext, has_enough: Callable[[Trainer], bool]) -> None:
    """Take whole turns of the loop until `has_enough`, which is asked before each step."""
    train_step = Trainer.train_step

    def watched_step(trainer: Trainer, *arguments: object) -> object:
        if has_enough(trainer):
            raise _Enough
        return train_step(trainer, *arguments)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Trainer, "train_step", watched_step):
        values = read_settings(preset, [*settings, f"out={out}/run", "monitoring.port=0"])
        with suppress(_Enough):
            pretrain(values, world, StopRequests())
