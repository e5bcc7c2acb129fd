"""The made-up ranks' parts of a checkpoint. They hold zeros, and are written only if a real rank opens them."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from benchmarks.ranks.peers import Peers
from maskwork.checkpoint.format import Checkpoint, Contents, RankFile, write_rank_file
from maskwork.checkpoint.index import index_of_file
from maskwork.data_pipeline.loader.mixture import starting_cursors
from maskwork.engine.engine import Engine
from maskwork.io.files import write_atomically
from maskwork.model_parallel.param_spec import Box
from maskwork.optim.flat_partition import WEIGHTS, Cuts
from maskwork.planning.layout import stage_spans

_CURSORS = "lanes/cursors"


class AbsentFiles:
    """For an optimizer that keeps a value of each kind for every weight."""

    def __init__(self, scratch: Path, peers: Peers) -> None:
        self.scratch, self.peers = scratch, peers
        self._held_in_stage = cache(self._cuts_of_stage)
        peers.contents_of, reading = self._contents, Checkpoint._reading

        @contextmanager
        def written_first(checkpoint: Checkpoint, file: str) -> Iterator[Path]:
            if file.startswith("rank-") and not (checkpoint.folder / file).exists():
                with peers.made_up():
                    self._write(int(Path(file).stem.removeprefix("rank-")), checkpoint.folder / file)
            with reading(checkpoint, file) as path:
                yield path

        Checkpoint._reading = written_first

    def learn_layout(self, engine: Engine) -> None:
        """And tell the other real ranks how ZeRO has cut this stage."""
        with self.peers.made_up():
            self.engine, self.kinds = engine, (WEIGHTS, *engine.optimizer.rule.state)
            cuts = {name: each for partition in engine.partitions for name, each in partition.cuts.items()}
            write_atomically(self.scratch / f"stage-{engine.mesh.pipeline.index}.json", json.dumps(cuts))

    def _cuts_of_stage(self, stage: int) -> dict[str, Cuts]:
        """Of the parameters that it saves. A stage without a real rank has them in the order of the model."""
        model, mesh = self.engine.whole_model, self.engine.mesh
        used = [model.params.used_by(model.stage(span)) for span in stage_spans(model, self.engine.config)]
        if (told := self.scratch / f"stage-{stage}.json").exists():
            cuts = {name: Cuts(*each) for name, each in json.loads(told.read_text()).items()}
        else:
            sizes = {name: math.prod(model.params.specs[name].local_shape(mesh)) for name in used[stage]}
            cuts, first = {}, 0
            for name, size in sizes.items():
                cuts[name] = Cuts(size, first, math.ceil(sum(sizes.values()) / mesh.gradients.size))
                first += size
        return {name: each for name, each in cuts.items() if not any(name in earlier for earlier in used[:stage])}

    def _boxes(self, rank: int) -> tuple[list[tuple[str, Box]], dict[str, Box], list[Box]]:
        """Those of its parameters, the shards that they are cut from, and that of its cursors if it saves them."""
        engine, boxes, shards = self.engine, [], {}
        mesh = engine.mesh.at(rank)
        for name, cuts in self._held_in_stage(mesh.pipeline.index).items():
            spec, held = engine.whole_model.params.specs[name], cuts.held_by(mesh.gradients.index)
            if held and spec.copies(mesh).index == 0:
                boxes += [(name, box) for _, box in spec.boxes(mesh, held.start, len(held))]
                shards[name] = spec.shard(mesh)
        rows = mesh.rows.share(engine.config.batch.global_size)
        cursors = Box(rows.start, len(rows), 0, starting_cursors(1, 1).size)
        return boxes, shards, [cursors] if mesh.replica.index == 0 else []

    def _contents(self, rank: int) -> Contents:
        boxes, shards, cursors = self._boxes(rank)
        index = {
            f"{kind}/{name}": list(stripes)
            for name, stripes in index_of_file(rank, boxes, shards).items()
            for kind in self.kinds
        }
        index |= index_of_file(rank, [(_CURSORS, box) for box in cursors], {})
        return Contents([RankFile(name=f"rank-{rank:05d}.safetensors", sha256=f"{rank:064x}")], index)

    def _write(self, rank: int, path: Path) -> None:
        boxes, _, cursors = self._boxes(rank)
        tensors = {
            (f"{kind}/{name}", box): torch.zeros(box.rows, box.columns) for name, box in boxes for kind in self.kinds
        }
        tensors |= {(_CURSORS, box): torch.zeros(box.rows, box.columns, dtype=torch.int64) for box in cursors}
        folder = self.scratch / f"written-by-{self.peers.world.rank}"
        write_rank_file(folder, rank, tensors, {})
        (folder / path.name).replace(path)
