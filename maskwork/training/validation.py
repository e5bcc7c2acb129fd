"""The held-out loss. It keeps the first phase's rows, length and objective, so that its curve means one thing."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from maskwork.config import Config
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.distributed.context import DistContext
from maskwork.monitoring.record import HeldOutLoss
from maskwork.training.batch_runner import BatchRunner
from maskwork.training.deepspeed.engine import Engine
from maskwork.training.kernel_choice import KernelChoice
from maskwork.training.losses import LossAccumulator
from maskwork.training.phase_plan import fitted


class Validator:
    """Scores the same batches of each set every time. All ranks call it together."""

    def __init__(
        self, config: Config, sets: Sequence[Mixture], engine: Engine, world: DistContext, kernels: KernelChoice
    ) -> None:
        self.sets, self.engine, self.world = sets, engine, world
        # The layout may no longer divide the first phase's batch. The rows that are added for it carry no loss.
        replicas = engine.mesh.dp_size
        padded = config.changed(phases=(), batch={"global_size": -(-config.batch.global_size // replicas) * replicas})
        self.config = fitted(padded, config, world.size)
        self.micro_size = kernels.micro_size(self.config) if sets else 0

    def __call__(self) -> HeldOutLoss | None:
        """None if there is nothing to score."""
        scored = [(mixture, losses) for mixture in self.sets if (losses := self._score(mixture))]
        if not scored:
            return None
        by_set: dict[str, float] = {}
        for mixture, losses in scored:
            by_set |= losses.loss_by("source") if len(mixture.sources) > 1 else {mixture.sources[0].name: losses.loss}
        text_losses = [losses.mean("hidden") for _, losses in scored if losses.count("hidden")]
        return HeldOutLoss(fmean(each.loss for _, each in scored), fmean(text_losses) if text_losses else None, by_set)

    def _score(self, mixture: Mixture) -> LossAccumulator | None:
        config, engine = self.config, self.engine
        rows = engine.mesh.rows(config.batch.global_size)
        runner = BatchRunner(
            config, self.world, engine.model, engine.dtype, engine.tp, rows, self.micro_size, mixture.components
        )
        batches = self.world.collective.run_on_all(
            lambda: list(islice(mixture.batches(rows), config.train.valid_batches))
        )
        mixture.release()
        return runner.validate(batches, engine.forward)
