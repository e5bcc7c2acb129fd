"""This rank's share of the model, under DeepSpeed's engine."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.config import Config
from maskwork.distributed.context import DistContext
from maskwork.distributed.phase_clock import PhaseClock
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models import ForwardContext, Model, build_model
from maskwork.models.layers.heads import Loss
from maskwork.training.deepspeed import patches
from maskwork.training.deepspeed.config import deepspeed_settings, needs_buckets
from maskwork.training.deepspeed.p2p import P2P
from maskwork.training.deepspeed.stage import Stage
from maskwork.training.layout import micro_size, stage_spans
from maskwork.training.optim.flat_partition import FlatPartition, ParamFragment
from maskwork.training.optim.optimizer import Optimizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Engine:
    """Its weights are zero until they are written to `flats` and published."""

    def __init__(self, config: Config, world: DistContext, clock: PhaseClock) -> None:
        self.config, self.device, self.clock = config, world.device, clock
        self.dtype = DTYPES[config.train.precision]
        self.mesh = Mesh.of(world.rank, world.size, config.parallel.tensor, config.parallel.pipeline)
        self.micro_size = micro_size(config, self.mesh.dp_size)
        self.whole = build_model(config.model, config.parallel.tensor)
        stages = [self.whole.stage(span) for span in stage_spans(self.whole, config)]
        self.model, store = stages[self.mesh.pp_rank], self.whole.params
        self._holders: dict[str, list[int]] = {}
        for index, stage in enumerate(stages):
            for name in store.used_by(stage):
                self._holders.setdefault(name, []).append(index)
        self._parameters = {name: store.by_name[name] for name in store.used_by(self.model)}
        self._stage = Stage(self.model, self.mesh.pp_rank == 0, config.parallel.recompute)
        with patches.quietly():
            self._start(patches.load_deepspeed())
        self.flats = self._find_flats()
        self.optimizer.adopt(self.flats)

    def train(
        self, passes: Sequence[ForwardContext], rate: float, update: int, largest_norm: float
    ) -> tuple[list[Loss], float]:
        """One step. Returns the last stage's losses and the gradient norm; above `largest_norm`, nothing changes."""
        zero = self._engine.optimizer
        with self.clock.phase("optimizer"):
            self.optimizer.prepare(rate, update, self.device)
        self.optimizer.accepts = lambda: patches.gradient_norm(zero) <= largest_norm
        with self.clock.phase("compute"):
            losses = self._run(passes, learn=True)
            norm = patches.gradient_norm(zero)
        if self.device.type == "cuda":
            self.clock.device_seconds = (self.clock.device_seconds or 0) + self._stage.take_device_seconds()
        return losses, norm

    @torch.no_grad()
    def evaluate(self, passes: Sequence[ForwardContext]) -> list[Loss]:
        return self._run(passes, learn=False)

    def publish(self) -> None:
        patches.publish_masters(self._engine.optimizer, self.config.parallel.zero)

    @property
    def loss_scale(self) -> tuple[float | None, int]:
        """fp16's factor, and the steps since it last fell."""
        if self.dtype != torch.float16:
            return None, 0
        scaler = self._engine.optimizer.loss_scaler
        return float(scaler.cur_scale), scaler.cur_iter - scaler.last_overflow_iter - 1

    def restore_loss_scale(self, scale: float | None, steps: int) -> None:
        if scale and self.dtype == torch.float16:
            scaler = self._engine.optimizer.loss_scaler
            scaler.cur_scale, scaler.cur_iter = scale, steps

    def _run(self, passes: Sequence[ForwardContext], learn: bool) -> list[Loss]:
        engine, stage = self._engine, self._stage
        nothing = torch.zeros(1, device=self.device)
        stage.waiting.extend(passes)
        # DeepSpeed averages over micro-batches and over ranks; our losses are parts of one sum.
        stage.losses = []
        stage.scale = len(passes) * self.mesh.dp_size
        if self.mesh.pp_size > 1:
            self._relay.expect([] if stage.first else [self.model.incoming_shape(ctx) for ctx in passes])
            (engine.train_batch if learn else engine.eval_batch)(itertools.repeat((nothing, nothing)))
            return stage.losses
        if engine.training != learn:
            engine.train(learn)
        for _ in passes:
            loss = engine(nothing)
            if learn:
                engine.backward(loss)
                engine.step()
        return stage.losses

    def _start(self, deepspeed: Any) -> None:
        mesh, topologies = self.mesh, deepspeed.runtime.pipe.topology
        if self.dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("This device has no fp16. Set train.precision to bf16 or fp32.")
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        settings = deepspeed_settings(self.config, self.micro_size, mesh.dp_size, self.device.type)
        topology = topologies.PipeModelDataParallelTopology(mesh.pp_size, mesh.tp_size, mesh.dp_size)
        if mesh.pp_size > 1:
            self.whole.params.allocate(self.model, self.device, self.dtype)
            layers = [self._stage if index == mesh.pp_rank else torch.nn.Identity() for index in range(mesh.pp_size)]
            module = deepspeed.PipelineModule(layers, topology=topology, partition_method="uniform")
            grid, placement = module.mpu(), {}
            self._tie(module, topology)
        else:
            module = self._stage
            grid = topologies.PipelineParallelGrid(topology)
            placement = {"mpu": grid}
            self._allocate(deepspeed, grid, settings)
        specs = self.whole.params.specs
        for name, parameter in self._parameters.items():
            patches.mark_copies(parameter, specs[name].tp_dim is not None, self._holders[name][0] != mesh.pp_rank)
        self.optimizer = Optimizer(
            self.config.optimizer,
            ((specs[name], p) for name, p in self._parameters.items()),
            specs,
            _depths(self.whole),
        )
        self._engine, *_ = deepspeed.initialize(
            model=module, optimizer=self.optimizer, config=settings, dist_init_required=False, **placement
        )
        if mesh.pp_size > 1:
            self._relay = P2P(deepspeed, self._engine, self.dtype)
        if self.config.parallel.zero == 2 and self.dtype == torch.float32 and not self.config.parallel.offload:
            patches.sum_gradients_in_one_buffer(self._engine.optimizer)
        if not needs_buckets(self.config, mesh.dp_size):
            patches.leave_gradients_in_place(self._engine.optimizer)
        patches.take_norms_by_rows(self._engine.optimizer)
        self._engine._take_model_step = self.clock.phase("optimizer")(self._engine._take_model_step)
        group = grid.get_slice_parallel_group() if mesh.tp_size > 1 else None
        self.tp = TensorParallel(mesh.tp_rank, mesh.tp_size, group, self.config.parallel.sequence)
        if group and self.device.type == "cpu":
            # megatron-core's gathers and scatters put their results on this device, GPU or not.
            torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment, return-value]

    def _allocate(self, deepspeed: Any, grid: Any, settings: dict[str, Any]) -> None:
        """Under ZeRO-3 each layer is shared out before the next one gets memory."""
        for layer in self.model.layers:
            self.whole.params.allocate(layer, self.device, self.dtype)
            if self.config.parallel.zero == 3:
                deepspeed.zero.Init(
                    module=layer,
                    data_parallel_group=grid.get_data_parallel_group(),
                    config_dict_or_path=settings,
                    dtype=self.dtype,
                    mpu=grid,
                )
                patches.gather_as_a_whole(deepspeed, layer)

    def _tie(self, module: Any, topology: Any) -> None:
        """Every rank makes every group, in one order.

        Stages average over data-parallel ranks in different orders, so with more than two a tied tensor's copies
        would drift apart. Its own sum then spans those ranks too, which leaves equal terms for the average.
        """
        mesh, groups = self.mesh, {}
        everyone = range(mesh.dp_size)
        spans = [list(everyone)] if mesh.dp_size > 2 else [[data] for data in everyone]
        for stages in sorted({tuple(holders) for holders in self._holders.values() if len(holders) > 1}):
            for span, tensor in itertools.product(spans, range(mesh.tp_size)):
                members = [topology.get_rank(pipe=stage, data=data, model=tensor) for stage in stages for data in span]
                group = dist.new_group(members)
                if mesh.dp_rank in span and tensor == mesh.tp_rank:
                    groups[stages] = group
        shared = (name for name in self._parameters if len(self._holders[name]) > 1)
        tied = [(self._parameters[name], groups[tuple(self._holders[name])]) for name in shared]
        patches.tie_across_stages(module, tied, len(spans[0]))

    def _find_flats(self) -> list[FlatPartition]:
        specs = {id(p): self.whole.params.specs[name] for name, p in self._parameters.items()}
        mesh = self.mesh

        def fragment(parameter: Tensor, start: int, span: slice) -> ParamFragment:
            spec = specs[id(parameter)]
            first = self._holders[spec.name][0] == mesh.pp_rank and (spec.tp_dim is not None or mesh.tp_rank == 0)
            return ParamFragment(spec, start, span, owned=first)

        slices = patches.slices_of(self._engine.optimizer, self.config.parallel.zero)
        return [FlatPartition(master, [fragment(*held) for held in parts], mesh) for master, parts in slices]


def _depths(model: Model) -> dict[str, int]:
    """A tied parameter belongs to the lowest layer that uses it."""
    return {name: depth for depth, layer in enumerate(reversed(model.layers)) for name in model.params.used_by(layer)}
