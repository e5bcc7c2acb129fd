"""This rank's share of a step's networks: their forward and backward passes, the update, and their state."""

from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from itertools import accumulate, chain
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskwork.config.training import Recompute
from maskwork.distributed.collective import Collective
from maskwork.distributed.context import DistContext
from maskwork.distributed.cuda_graphs import Capturer
from maskwork.distributed.patches import host_as_current_device
from maskwork.distributed.precision import DTYPES
from maskwork.distributed.section_clock import SectionClock
from maskwork.engine.config import deepspeed_config
from maskwork.engine.copies import compare_copies
from maskwork.engine.frozen import frozen_weights, resting_state
from maskwork.engine.grad_buffer import BufferSync
from maskwork.engine.gradient_sync import GradientSync, UpdateResult, ZeroSync
from maskwork.engine.graph import GraphedPasses
from maskwork.engine.layer_meter import LayerMeter
from maskwork.engine.parameters import StageParameters, depths
from maskwork.engine.pipeline import Pipeline
from maskwork.engine.process_groups import ProcessGroups
from maskwork.engine.zero import Zero, quietly
from maskwork.model_parallel.context_parallel import ContextParallel
from maskwork.model_parallel.expert_parallel import spread_experts
from maskwork.model_parallel.param_spec import Box
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models import ForwardContext, Model
from maskwork.models.forward_context import MAIN
from maskwork.models.model import Network, Output
from maskwork.optim.flat_partition import WEIGHTS, FlatPartition
from maskwork.optim.optimizer import Optimizer
from maskwork.optim.update_rule import Setup
from maskwork.planning.freezing import tensor_kinds
from maskwork.planning.gradient_path import GradientPath
from maskwork.planning.layout import held_stages, joined
from maskwork.planning.run_plan import PhasePlan, RunPlan

_SYNCS: dict[GradientPath, type[GradientSync]] = {"buffer": BufferSync, "zero": ZeroSync}


class BoxReader(Protocol):
    """Stored tensors, such as a checkpoint's, or a model's first weights."""

    def read(self, name: str, box: Box) -> Tensor: ...


class Engine:
    """This rank's pipeline stages of each network, with ZeRO over its replicas.

    The weights start as zeros. Load them, then call `copy_master_to_model` on all ranks. `close` undoes the patches.
    """

    def __init__(self, networks: Mapping[str, Network], plan: RunPlan, world: DistContext, clock: SectionClock) -> None:
        """The networks are whole, share one `ParamStore`, and have no memory yet. All ranks call this together."""
        self.config, self.micro_size = plan.phases[0].config, plan.phases[0].micro_size
        self.device, self.dtype, self.clock = world.device, DTYPES[self.config.train.precision], clock
        self.mesh = mesh = plan.mesh.at(world.rank)
        self.whole_model: Model = networks[MAIN].model
        """The main network. Only the parameters of this rank's own layers have memory."""
        _freeze_untrained(networks)
        by_rank = list(map(_HeldStages, held_stages(networks, self.config, plan.stages)))
        self._held = held = by_rank[mesh.pipeline.index]
        self.model = joined(held.stages[MAIN])
        """This rank's layers of the main network. If stages are interleaved, they do not follow one another."""

        self._groups = groups = ProcessGroups(world, mesh)
        self.tp, peers = self._tensor_parallel(), mesh.context
        self.cp = ContextParallel(peers.index, peers.size, groups[peers] if peers.size > 1 else None)
        self.replica_peers = groups.on_host(mesh.replica)
        """For the thread that makes batches alone."""
        self._replicas = groups[mesh.rows]
        self._pipeline = Pipeline(mesh, groups, self.config.parallel.interleave, self._empty_input)

        if mesh.experts.size > 1:
            self.whole_model.params.share_out_experts(mesh)
            spread_experts(held, groups[mesh.experts])
        parameters = StageParameters(self.whole_model.params, [each.layers for each in by_rank], mesh)
        largest_layer = max(sum(map(Tensor.numel, layer.parameters())) for layer in held.layers)
        settings = deepspeed_config(self.config, self.micro_size, mesh, self.device.type, largest_layer)
        sync = _SYNCS[plan.gradient_path]
        capturer = Capturer(self.device) if any(phase.graphs for phase in plan.phases) else None
        with ExitStack() as undo, quietly(), capturer.on_stream() if capturer else nullcontext():
            self._zero = Zero(self.config, parameters, groups, self.device, undo)
            self._zero.initialize(held, held.layers, settings, sync.parameter_groups)
            self.optimizer = Optimizer(self._zero.partitions, self._setup(networks, parameters))
            self.sync = sync(self._zero, self.optimizer, self.tp)
            if mesh.tensor.size > 1 and self.device.type == "cpu":
                undo.enter_context(host_as_current_device())
            self._undo = undo.pop_all()
        self.partitions = [*self._zero.partitions, *frozen_weights(parameters)]
        """This rank's share of every parameter."""
        self.layer_meter = LayerMeter(self.whole_model, self.partitions, self.device)
        self.sync.on_gradients = self.layer_meter.see_gradients
        self.frozen = {name: spec for name, spec in parameters.store.specs.items() if not spec.trainable}
        """Of all stages. To freeze other parameters, a run saves, and resumes with another engine."""
        self._resting: list[FlatPartition] = []
        self._graphs: GraphedPasses | None = None
        if capturer:
            assert isinstance(self.sync, BufferSync)
            self._graphs = GraphedPasses(capturer, self._run_stage, self.sync, clock)

    @property
    def fallbacks(self) -> dict[str, str]:
        """The fast paths that this rank has given up, each with the reason."""
        graphs = {"graphs": self._graphs.problem} if self._graphs and self._graphs.problem else {}
        return graphs | self.optimizer.fallbacks

    def close(self) -> None:
        if self._graphs:  # They and the engine hold each other, so their memory would wait for the garbage collector.
            self._graphs.begin_phase(enabled=False)
        self._undo.close()

    def begin_phase(self, phase: PhasePlan) -> None:
        """Continue with the settings of another phase. DeepSpeed is told where each step ends, and not its size."""
        self.config, self.micro_size = phase.config, phase.micro_size
        self.optimizer.settings = phase.config.optimizer
        self.model.reconfigure(phase.config.model)
        if self._graphs:
            self._graphs.begin_phase(phase.graphs)

    def forward_backward(self, micro_batches: Sequence[ForwardContext]) -> list[Output]:
        """Gradient accumulation over all of a step's micro-batches, and the sums of the gradients over ranks."""
        self._set_training(True)
        micro_batches = self.layer_meter.probed(micro_batches)
        if self._graphs:
            outputs = self._graphs.run(micro_batches, learn=True)
        else:
            outputs = self._pipeline.run(micro_batches, self._forward, self._backward)
        self.sync.finish()
        return outputs

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[ForwardContext]) -> list[Output]:
        self._set_training(False)
        if self._graphs and all(ctx.training for ctx in micro_batches):  # Only those have fixed shapes.
            return self._graphs.run(micro_batches, learn=False)
        return self._pipeline.run(micro_batches, self._forward, backward=None)

    def gather_rows(self, tensor: Tensor) -> Tensor:
        """Every replica's tensor of this shape, joined in the order of their rows."""
        if self.mesh.rows.size == 1:
            return tensor
        joined = tensor.new_empty(self.mesh.rows.size * len(tensor), *tensor.shape[1:])
        dist.all_gather_into_tensor(joined, tensor.contiguous(), group=self._replicas)
        return joined

    def sum_over_replicas(self, tensor: Tensor) -> Tensor:
        if self.mesh.rows.size > 1:
            dist.all_reduce(tensor, group=self._replicas)
        return tensor

    def from_last_stage(self, tensor: Tensor) -> Tensor:
        if (pipeline := self.mesh.pipeline).size > 1:
            dist.broadcast(tensor, pipeline.member(pipeline.size - 1).rank, group=self._groups[pipeline])
        return tensor

    def optimizer_step(self, lr: float, update: int, skip_above: float) -> UpdateResult:
        """Clip the gradients and apply update number `update`, unless their norm is not finite or over `skip_above`."""
        return self.sync.update(lr, update, skip_above)

    def compare_copies(self, ranks: Collective) -> None:
        """Fail on all ranks if some that should hold equal weights do not."""
        compare_copies(self._zero.parameters, self._zero.partitions, ranks)

    def state_dict(self) -> dict[tuple[str, Box], Tensor]:
        """Views of the boxes that this rank, and no other, saves, by KIND/NAME: weights and the optimizer's state."""
        return {
            (f"{kind}/{name}", box): values
            for partition, kind in self._state()
            for name, box, values in partition.pieces(kind, owned_only=True)
        }

    def shards(self) -> dict[str, Box]:
        """For the tensors of `state_dict`, this rank's shard of the whole, from which ZeRO has cut the boxes."""
        return {
            f"{kind}/{fragment.spec.name}": fragment.spec.shard(self.mesh)
            for partition, kind in self._state()
            for fragment in partition.fragments
        }

    def load_state_dict(self, source: BoxReader, updates: int, missed: Mapping[str, int]) -> None:
        """Resume from what any layout has saved: each rank reads the boxes that it now holds.

        The run has made so many `updates`, of which some tensors have `missed` a number while they were frozen. One
        that has missed them all has no state yet.
        """
        self.optimizer.missed = missed
        unsaved = {name for name, spec in self.frozen.items() if not spec.saved}
        untrained = {name for name, count in missed.items() if count == updates}
        if updates and (resting := {name: spec for name, spec in self.frozen.items() if name not in untrained}):
            self._resting = [resting_state(self._zero.parameters, resting, self.optimizer.setup)]
        for partition, kind in self._state():
            if kind == WEIGHTS or updates:
                self._load(partition, kind, source, f"{kind}/", but=unsaved if kind == WEIGHTS else untrained)

    def load_weights(self, source: BoxReader, only_unsaved: bool = False) -> None:
        """Take the weights alone, by the parameters' names: all, or those that checkpoints leave out."""
        left_out = {name for name, spec in self.whole_model.params.specs.items() if only_unsaved and spec.saved}
        for partition in self.partitions:
            self._load(partition, WEIGHTS, source, but=left_out)

    def copy_master_to_model(self) -> None:
        self._zero.copy_master_to_model()

    def loss_scale(self) -> tuple[float | None, int]:
        """fp16's loss scale, and the steps since it last fell."""
        if self.dtype != torch.float16:
            return None, 0
        scaler = self._zero.optimizer.loss_scaler
        return float(scaler.cur_scale), scaler.cur_iter - scaler.last_overflow_iter - 1

    def set_loss_scale(self, scale: float | None, steps: int) -> None:
        if scale and self.dtype == torch.float16:
            scaler = self._zero.optimizer.loss_scaler
            scaler.cur_scale, scaler.cur_iter = scale, steps

    def _forward(self, ctx: ForwardContext, incoming: dict[str, Tensor] | None, stage: int) -> Output:
        self.clock.beat()
        with self.clock.timed_on_device():
            return self._run_stage(ctx, incoming, stage)

    def _run_stage(self, ctx: ForwardContext, incoming: dict[str, Tensor] | None = None, stage: int = 0) -> Output:
        output: Output = self.sync.forward(ctx, incoming, stage, self.config.parallel.recompute)
        return output

    def _backward(self, loss: Tensor, stages_to_come: int) -> None:
        self.clock.beat()
        if (placeholder := self._zero.parameters.placeholder) is not None:
            loss = loss + 0 * placeholder.sum()
        if loss.requires_grad:  # The first stage may be frozen.
            self.sync.backward(loss, last=not stages_to_come)
        if 0 < stages_to_come < self.config.parallel.interleave:
            self.sync.complete(self._held.only_from[stages_to_come])

    def _empty_input(self, ctx: ForwardContext, stage: int) -> dict[str, Tensor]:
        return self._held.stages[ctx.network][stage].empty_incoming(ctx, self.dtype)

    def _set_training(self, training: bool) -> None:
        if self._zero.engine.training != training:  # Setting it visits every module.
            self._zero.engine.train(training)

    def _tensor_parallel(self) -> TensorParallel:
        peers, parallel = self.mesh.tensor, self.config.parallel
        group = self._groups[peers] if peers.size > 1 else None
        # ZeRO-2 and 3 hand each micro-batch's gradients on at once, so no sum can wait for the end of the step.
        summed_later: dict[int, Tensor] | None = {} if parallel.zero == 1 else None
        return TensorParallel(peers.index, peers.size, group, parallel.sequence, summed_later)

    def _setup(self, networks: Mapping[str, Network], parameters: StageParameters) -> Setup:
        store, models = parameters.store, [network.model for network in networks.values()]
        return Setup(
            self.config.optimizer,
            {name: spec for name, spec in store.specs.items() if spec.trainable},
            depths(store, (model.layers for model in models)),
            self.device,
            stage_group=lambda: self._groups[self.mesh.stage],
            tied=parameters.tied,
            dtype=self.dtype,
            kinds=dict(ChainMap(*map(tensor_kinds, models))),
        )

    def _state(self) -> Iterator[tuple[FlatPartition, str]]:
        """Each partition with each kind of tensor that it has. A kind at a time, as a checkpoint's files list them."""
        yield from ((partition, WEIGHTS) for partition in self.partitions)
        for kind in self.optimizer.rule.state:
            yield from ((each, kind) for each in (*self.partitions, *self._resting) if kind in each.state)

    def _load(
        self, partition: FlatPartition, kind: str, source: BoxReader, prefix: str = "", but: Container[str] = ()
    ) -> None:
        for name, box, values in partition.pieces(kind):
            if name not in but:
                values.copy_(source.read(prefix + name, box))
                self.clock.beat()


class _HeldStages(nn.Module):
    """A rank's pipeline stages of every network, as the one module that DeepSpeed takes."""

    def __init__(self, stages: dict[str, list[Model]]) -> None:
        super().__init__()
        self.stages, self.registered = stages, nn.ModuleList(chain.from_iterable(stages.values()))
        self.layers = list(dict.fromkeys(layer for each in stages.values() for stage in each for layer in stage.layers))

    @cached_property
    def only_from(self) -> list[frozenset[int]]:
        """For each stage, the ids of the parameters that no stage before it uses."""
        used = (nn.ModuleList(alike).parameters() for alike in zip(*self.stages.values(), strict=True))
        everything = frozenset(id(parameter) for layer in self.layers for parameter in layer.parameters())
        return list(accumulate(used, lambda left, gone: left.difference(map(id, gone)), initial=everything))

    def forward(
        self, ctx: ForwardContext, incoming: dict[str, Tensor] | None, stage: int, recompute: Recompute
    ) -> Output:
        output: Output = self.stages[ctx.network][stage](ctx, incoming, recompute)
        return output


def _freeze_untrained(networks: Mapping[str, Network]) -> None:
    """A parameter that a frozen network shares with a trained one is trained."""
    store = networks[MAIN].model.params
    trained = {name for model, is_trained in networks.values() if is_trained for name in store.used_by(model)}
    store.freeze([name for name in store.specs if name not in trained])
