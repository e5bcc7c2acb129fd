"""A trainer's state as boxes of named tensors, going out and coming in."""

import torch
from torch import Tensor

from maskwork.checkpoint.format import Checkpoint, PrefixedReader, ShardedStateDict
from maskwork.checkpoint.init import PretrainedWeights, WordVectorWeights
from maskwork.checkpoint.weights import InitialWeights, Weights
from maskwork.model_parallel.param_spec import Box
from maskwork.training.optim.flat_partition import WEIGHTS
from maskwork.training.trainer import Trainer

_CURSORS = "lanes/cursors"


def _lane_state(trainer: Trainer) -> dict[tuple[str, Box], Tensor]:
    """It belongs to the rows of the global batch, whichever ranks hold them."""
    tensors = {_CURSORS: torch.from_numpy(trainer.cursors)} | {
        f"memory/{name}": memory.flatten(1) for name, memory in trainer.memory.tensors.items()
    }
    return {
        (name, Box(trainer.rows.start, len(tensor), 0, tensor.shape[1])): tensor for name, tensor in tensors.items()
    }


def own_pieces(trainer: Trainer) -> ShardedStateDict:
    """Views of what this rank, and no other, writes."""
    pieces = {
        (f"{kind}/{name}", box): values
        for flat in trainer.engine.flats
        for kind in (WEIGHTS, *flat.moments)
        for name, box, values in flat.pieces(kind, owned_only=True)
    }
    lanes = _lane_state(trainer) if trainer.mesh.tp_rank == 0 else {}
    return pieces | {key: values for key, values in lanes.items() if key[0] != _CURSORS or trainer.reports}


def _fill(trainer: Trainer, kind: str, source: Weights) -> None:
    for flat in trainer.engine.flats:
        for name, box, values in flat.pieces(kind):
            values.copy_(source.read(name, box))
            trainer.clock.beat()


def start_afresh(trainer: Trainer) -> None:
    job, specs, model = trainer.job, trainer.engine.whole.params.specs, trainer.config.model
    if job.start:
        _fill(trainer, WEIGHTS, PretrainedWeights(job.start, model, specs, job.config.seed))
    elif model.word_vectors and job.bundle:
        _fill(trainer, WEIGHTS, WordVectorWeights(model.word_vectors, job.bundle, specs, job.config.seed))
    else:
        _fill(trainer, WEIGHTS, InitialWeights(specs, job.config.seed))


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    for kind in (WEIGHTS, *trainer.engine.flats[0].moments):
        _fill(trainer, kind, PrefixedReader(checkpoint, kind))
    trainer.progress = progress = checkpoint.manifest.progress.model_copy()
    trainer.engine.restore_loss_scale(progress.loss_scale, progress.steps_at_scale)
    rows = checkpoint.manifest.config["batch"]["global_size"]
    if rows == trainer.config.batch.global_size:
        for (name, box), values in _lane_state(trainer).items():
            values.copy_(checkpoint.read(name, box))
    else:
        trainer.cursors[:] = trainer.job.loaders.train.recut(
            checkpoint.read(_CURSORS, Box(0, rows, 0, trainer.cursors.shape[1])).numpy()
        )
