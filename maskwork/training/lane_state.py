"""Where a run stands in its data: each lane's cursors and memory, and each source's data position."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskwork.checkpoint.format import Checkpoint, PositionRecord
from maskwork.config import Config
from maskwork.data_pipeline.loader.appended import position_of
from maskwork.data_pipeline.loader.mixture import Mixture, source_cursors, starting_cursors
from maskwork.data_pipeline.loader.positions import DataPosition
from maskwork.distributed.context import DistContext
from maskwork.engine.engine import Engine
from maskwork.model_parallel.param_spec import Box
from maskwork.models.memory import RecurrentMemory
from maskwork.objectives.estimates import expected_choices

logger = logging.getLogger(__name__)

_CURSORS = "lanes/cursors"


@dataclass(frozen=True)
class LaneCut:
    """All that gives the lanes' cursors their meaning. A phase that changes any of it needs new lanes."""

    rows: int
    fingerprints: tuple[str, ...]
    objectives: tuple[tuple[str, ...], ...]
    """By source, their names."""
    backward: tuple[tuple[bool, ...], ...]
    """By source, whether each row reads its lane backwards."""
    origins: tuple[str, ...] = field(compare=False)

    @classmethod
    def of(cls, config: Config, fingerprints: Sequence[str]) -> "LaneCut":
        """From a phase's settings, so that the sources of one that has ended need not be opened."""
        rows, sources = config.batch.global_size, config.data.train
        known: dict[str, tuple[tuple[str, ...], tuple[bool, ...]]] = {"supervised": ((), (False,) * rows)}
        kinds = ["supervised" if config.task or source.input else repr(source.objective) for source in sources]
        for kind, source in zip(kinds, sources, strict=True):
            if kind not in known:
                choices = expected_choices(config.changed(data={"train": (source,)}))
                directions = tuple(map(choices[0].objective.reads_backward, range(rows)))
                known[kind] = tuple(choice.name for choice in choices), directions
        objectives, backward = zip(*(known[kind] for kind in kinds), strict=True)
        return cls(rows, tuple(fingerprints), objectives, backward, tuple(source.origin for source in sources))

    @property
    def keys(self) -> list[str]:
        """What each source is known by in every phase: its content, and a count in case it is listed twice."""
        seen = Counter[str]()
        keys = []
        for fingerprint in self.fingerprints:
            keys.append(f"{fingerprint}-{seen[fingerprint]}")
            seen[fingerprint] += 1
        return keys


@dataclass
class LaneState:
    """One rank's part of it. Cursors and memory belong to rows of the global batch, whichever rank holds them."""

    cut: LaneCut
    rows: range
    cursors: NDArray[np.int64]
    memory: RecurrentMemory | None
    positions: Mapping[str, DataPosition]
    """By key, every source that the run has begun. One that has left the mixture keeps its position for its return."""

    @classmethod
    def at_start(cls, config: Config, fingerprints: Sequence[str], engine: Engine | None) -> "LaneState":
        """Lanes that have read nothing. A phase that has ended may have a batch that the replicas share unevenly.

        Without an engine, as for a preview, they are those of all rows, and have no memory.
        """
        cut = LaneCut.of(config, fingerprints)
        rows = engine.mesh.rows.share(cut.rows) if engine else range(cut.rows)
        memory = engine.model.empty_memory(rows, engine.device, engine.dtype, engine.cp) if engine else None
        positions = {key: DataPosition(origin) for key, origin in zip(cut.keys, cut.origins, strict=True)}
        return cls(cut, rows, starting_cursors(len(rows), len(fingerprints)), memory, positions)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, config: Config, engine: Engine | None) -> "LaneState":
        """`config` is of the phase that the checkpoint's step belongs to."""
        state = cls.at_start(config, checkpoint.manifest.fingerprints, engine)
        for (name, box), values in state._by_row().items():
            values.copy_(checkpoint.read(name, box))
        is_earlier = checkpoint.manifest.positions_in_blocks
        positions = {key: replace(position, in_blocks=is_earlier) for key, position in state.positions.items()}
        for key, record in checkpoint.manifest.places.items():
            stored = checkpoint.read(f"places/{key}", Box(0, 1, 0, record.size))[0].numpy()
            positions[key] = DataPosition.from_stored(record.origin, stored, is_earlier or record.in_blocks)
        return replace(state, positions=positions)

    def state_dict(self, engine: Engine, world: DistContext) -> dict[tuple[str, Box], Tensor]:
        """The tensors that this rank saves. A replica's ranks have the same cursors, but each its own memory."""
        mesh = engine.mesh
        tensors = {
            (name, box): values.contiguous()
            for (name, box), values in self._by_row().items()
            if (mesh.replica if name == _CURSORS else mesh.tensor).index == 0
        }
        for key, position in self.positions.items() if world.rank == 0 else ():
            values = torch.from_numpy(position.stored())[None]
            tensors[f"places/{key}", Box(0, 1, 0, values.shape[1])] = values
        return tensors

    def place_records(self) -> dict[str, PositionRecord]:
        return {
            key: PositionRecord(origin=position.origin, size=len(position.stored()), in_blocks=position.in_blocks)
            for key, position in self.positions.items()
        }

    def for_phase(
        self, config: Config, mixture: Mixture, engine: Engine | None, world: DistContext | None
    ) -> "LaneState":
        """The state with which a phase begins, to which its mixture is set. This one stays as it is.

        The same lanes continue if they can. Otherwise new ones are cut from all that is unread, without memory.
        """
        fresh = LaneState.at_start(config, [source.fingerprint for source in mixture.sources], engine)
        if in_blocks := any(self.positions[key].in_blocks for key in self.cut.keys):
            logger.info(
                "An earlier release saved this run. It keeps its held-out text, and reads only what it has not read. "
                "From here on it reads documents whole, and marks their ends, so its losses may shift a little."
            )
        continues = fresh.cut == self.cut and not in_blocks
        state, positions = (self, dict(self.positions)) if continues else (fresh, self._ended(engine, world))
        for key, origin, source in zip(fresh.cut.keys, fresh.cut.origins, mixture.sources, strict=True):
            positions[key] = DataPosition(origin, source.resume_from(position_of(source, key, origin, positions)))
        return replace(state, positions=positions)

    def _ended(self, engine: Engine | None, world: DistContext | None) -> dict[str, DataPosition]:
        """The positions, with the last cursors of every replica's lanes."""
        rows = self.cursors
        if engine and world:
            speaks = engine.mesh.replica.index == 0  # The ranks that speak are in the order of their rows.
            rows = world.collective.all_reduce(rows if speaks else rows[:0], lambda *both: np.vstack(both))
        by_source = source_cursors(rows.tolist())
        positions = dict(self.positions)
        for key, cursors, backward in zip(self.cut.keys, by_source, self.cut.backward, strict=True):
            positions[key] = replace(positions[key], cursors=cursors, backward=backward)
        return positions

    def _by_row(self) -> dict[tuple[str, Box], Tensor]:
        tensors = {_CURSORS: (0, torch.from_numpy(self.cursors))}
        if self.memory:
            tensors |= {f"memory/{name}": self.memory.stored(name) for name in self.memory.tensors}
        return {
            (name, Box(self.rows.start, len(x), column, x.shape[1])): x
            for name, (column, x) in tensors.items()
            if x.numel()
        }
