"""The real trainer as rank 0 of 8, whose peers are torch's fake process group."""

import json
import pydoc_data.topics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from maskwork.config import read_settings
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import find_inputs
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.training.run import pretrain
from maskwork.training.trainer import Trainer

RANKS = 8
_COPIES = 20
"""Of Python's reference, to fill a batch of ModernBERT's 4,608 rows."""


class _Enough(Exception):
    pass


def prepare_corpus(folder: Path) -> Path:
    texts = sorted(set(pydoc_data.topics.topics.values())) * _COPIES
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    Preparation(find_inputs([folder / "text.jsonl"]), folder / "corpus", vocab_size=512).run()
    return folder / "corpus"


@contextmanager
def first_of_eight(device: torch.device) -> Iterator[DistContext]:
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed calls collectives by their old names.
    # The fake group writes nothing, so an object's length would be whatever lay in memory. Peers now send None.
    with mock.patch.dict("os.environ", LOCAL_RANK="0"), mock.patch.object(dist, "recv_object_list"):
        dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
        yield DistContext(0, RANKS, 0, device, dist.new_group(backend="fake"))
        dist.destroy_process_group()


def train(
    preset: str, settings: Sequence[str], world: DistContext, steps: int, before_step: Callable[[Trainer], None]
) -> None:
    """Take that many whole turns of the loop. `before_step` is called before each step, and after the last turn."""
    train_step = Trainer.train_step

    def watched_step(trainer: Trainer, *arguments: object) -> object:
        before_step(trainer)
        if trainer.state.step == steps:
            raise _Enough
        return train_step(trainer, *arguments)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Trainer, "train_step", watched_step):
        values = read_settings(preset, [*settings, f"out={out}/run", "monitoring.port=0"])
        with suppress(_Enough):
            pretrain(values, world, StopRequests())
