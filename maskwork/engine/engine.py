"""This rank's share of the model under DeepSpeed: forward and backward passes, and the update."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.config import Config
from maskwork.distributed.context import DistContext
from maskwork.distributed.patches import host_as_current_device
from maskwork.distributed.phase_clock import PhaseClock
from maskwork.distributed.precision import DTYPES
from maskwork.engine import patches
from maskwork.engine.config import deepspeed_config, needs_buckets, uses_grad_buffer
from maskwork.engine.grad_buffer import GradBuffer
from maskwork.engine.library import load_deepspeed, quietly
from maskwork.engine.pipeline import PipelineStage
from maskwork.engine.process_groups import ProcessGroups
from maskwork.engine.tied_weights import TiedWeights
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models import ForwardContext, Model, build_model
from maskwork.models.layers.heads import Loss
from maskwork.optim.flat_partition import FlatPartition, ParamFragment
from maskwork.optim.optimizer import Optimizer
from maskwork.planning.layout import stage_spans


class UpdateResult(NamedTuple):
    grad_norm: float
    """Before clipping."""
    applied: bool


class Engine:
    """This rank's pipeline stage, with ZeRO over its replicas.

    Gradients reach the optimizer by one of two paths, which `uses_grad_buffer` chooses for the whole run:

    - **Ours,** under bf16 with ZeRO-1 and no offload, as in the published presets. `_grad_buffer` sums the gradients
      over micro-batches and replicas, and our optimizer takes their norm and clips them. DeepSpeed only holds,
      partitions and gathers the weights.
    - **DeepSpeed's,** everywhere else. `_grad_buffer` is None. ZeRO averages the gradients, undoes fp16's loss scale,
      clips, and calls our optimizer.

    The weights start as zeros: write to `partitions`, then call `copy_master_to_model`. `close` undoes the patches.
    """

    def __init__(self, config: Config, world: DistContext, clock: PhaseClock, micro_size: int) -> None:
        self.config, self.device, self.clock = config, world.device, clock
        self.dtype = DTYPES[config.train.precision]
        self.mesh = mesh = Mesh.of(config.parallel, world.size, world.rank)
        self.micro_size = micro_size
        self.whole_model = build_model(config.model, mesh.tp_size, padded=True)
        """All stages. Only the parameters of this rank's own stage have memory."""
        stages = [self.whole_model.stage(span) for span in stage_spans(self.whole_model, config)]
        self.model = stages[mesh.pp_rank]
        self._groups = ProcessGroups(world, mesh)
        tp_group = self._groups[mesh.tensor] if mesh.tp_size > 1 else None
        # ZeRO-2 and 3 hand each micro-batch's gradients on at once, so no sum can wait for the end of the step.
        summed_later: dict[int, Tensor] | None = {} if config.parallel.zero == 1 else None
        self.tp = TensorParallel(mesh.tp_rank, mesh.tp_size, tp_group, config.parallel.sequence, summed_later)
        self.replica_peers = self._groups.on_host(mesh.replica)
        self._tied = TiedWeights(stages, mesh, self._groups, before_zero=not uses_grad_buffer(config))
        self._grad_buffer: GradBuffer | None = None
        self._pipeline = PipelineStage(mesh, self._groups, self._empty_input)
        with ExitStack() as self._patches, quietly():
            self._initialize_deepspeed()
            self._patches = self._patches.pop_all()
        self.partitions = self._find_partitions()
        self.optimizer.init_state(self.partitions, lambda: self._groups[mesh.stage], self._tied.names)

    def close(self) -> None:
        self._patches.close()

    def begin_phase(self, config: Config, micro_size: int) -> None:
        """Go on with the settings of another phase of the run. DeepSpeed is told where each step ends, not its size."""
        self.config, self.micro_size = config, micro_size
        self.optimizer.settings = config.optimizer
        self._engine.optimizer.clip_grad = config.optimizer.clip
        self.model.reconfigure(config.model)

    def forward_backward(self, micro_batches: Sequence[ForwardContext]) -> list[Loss]:
        """Leave the whole step's gradients with ZeRO. Returns the losses, which only the last stage has."""
        self._set_training(True)
        losses = self._pipeline.run(micro_batches, self._forward, self._backward)
        # The sums that the backward passes have left. First the end of ours over replicas, whose buckets are under way.
        if self._grad_buffer:
            self._grad_buffer.finish()
        # Then those within a replica: tied weights over their stages, and under sequence parallelism the norms and
        # biases over the tensor group, each rank of which has seen only its share of the tokens.
        self._tied.all_reduce_gradients()
        if self.tp.sequence_parallel_params:
            self.tp.sum_in_place(list(map(patches.local_gradient, self.tp.sequence_parallel_params.values())))
        # ZeRO's own sum over replicas comes last, as it leaves each rank only the gradients of its partition.
        if not self._grad_buffer and self.config.parallel.reduces_after_backward:
            self._engine.set_gradient_accumulation_boundary(True)
            self._engine.allreduce_gradients()
        return losses

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[ForwardContext]) -> list[Loss]:
        self._set_training(False)
        return self._pipeline.run(micro_batches, self._forward, backward=None)

    def optimizer_step(self, lr: float, update: int, skip_above: float) -> UpdateResult:
        """Clip the gradients and apply update number `update`, unless their norm is not finite or over `skip_above`."""
        step = self._step_with_our_clip if self._grad_buffer else self._step_with_deepspeeds_clip
        return step(lr, update, skip_above)

    def copy_master_to_model(self) -> None:
        patches.copy_master_to_model(self._engine.optimizer, self.config.parallel.zero)

    def loss_scale(self) -> tuple[float | None, int]:
        """fp16's loss scale, and the steps since it last fell."""
        if self.dtype != torch.float16:
            return None, 0
        scaler = self._engine.optimizer.loss_scaler
        return float(scaler.cur_scale), scaler.cur_iter - scaler.last_overflow_iter - 1

    def set_loss_scale(self, scale: float | None, steps: int) -> None:
        if scale and self.dtype == torch.float16:
            scaler = self._engine.optimizer.loss_scaler
            scaler.cur_scale, scaler.cur_iter = scale, steps

    def _forward(self, ctx: ForwardContext, activation: Tensor | None) -> Loss | Tensor:
        self.clock.beat()
        with self.clock.timed_on_device():
            output: Loss | Tensor = self._engine(ctx, activation, self.config.parallel.recompute)
        return output

    def _backward(self, loss: Tensor, last: bool) -> None:
        """One micro-batch's backward pass. When its gradients are summed over replicas depends on the layout:

        - with our `GradBuffer`, during the step's last pass;
        - under DeepSpeed's ZeRO-1, then too; but after it with a pipeline or sequence parallelism;
        - under ZeRO-2 and 3, during every pass.
        """
        # At an "accumulation boundary", DeepSpeed ends the step's sums.
        if self._grad_buffer:
            self._engine.set_gradient_accumulation_boundary(False)
            if last:
                self._grad_buffer.begin_last_backward()
        else:
            self._engine.set_gradient_accumulation_boundary(last and not self.config.parallel.reduces_after_backward)
        # Our losses are parts of one sum, but ZeRO's own reduction averages over replicas.
        undo_average = 1 if self._grad_buffer else self.mesh.dp_size
        # Even a product with 1 is needed: given the model's very output, DeepSpeed divides by the micro-batches.
        self._engine.backward(loss * undo_average, scale_wrt_gas=False)

    def _step_with_our_clip(self, lr: float, update: int, skip_above: float) -> UpdateResult:
        """DeepSpeed's own step would take the norm and clip with a launch for each tensor."""
        gradients = patches.flat_gradients(self._engine.optimizer)
        result = UpdateResult(*self.optimizer.clip_and_step(gradients.own, lr, update, skip_above))
        if result.applied:
            self.copy_master_to_model()
        gradients.whole.zero_()
        return result

    def _step_with_deepspeeds_clip(self, lr: float, update: int, skip_above: float) -> UpdateResult:
        zero = self._engine.optimizer

        def applies() -> bool:
            norm = patches.gradient_norm(zero)
            return math.isfinite(norm) and norm <= skip_above

        with self.optimizer.stepping(lr, update, applies):
            self._engine.step()
        return UpdateResult(patches.gradient_norm(zero), applies())

    def _empty_input(self, ctx: ForwardContext) -> Tensor:
        return torch.empty(self.model.incoming_shape(ctx), dtype=self.dtype, device=self.device)

    def _set_training(self, training: bool) -> None:
        if self._engine.training != training:  # Setting it visits every module.
            self._engine.train(training)

    def _initialize_deepspeed(self) -> None:
        parallel, params, patch = self.config.parallel, self.model.params, self._patches.enter_context
        deepspeed = load_deepspeed(self.device.type)
        if self.dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("This device has no fp16. Set train.precision to bf16 or fp32.")
        patch(patches.no_compiled_ops())
        patch(patches.our_local_rank())
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        settings = deepspeed_config(self.config, self.micro_size, self.mesh.dp_size, self.device.type)
        if parallel.zero == 3:
            patch(patches.reduce_leaves_by_parameter())
            patch(patches.scatter_by_views())
            # ZeRO-3 starts with barriers. In a group that has had no tensor yet, NCCL guesses their GPU from the rank.
            dist.all_reduce(torch.zeros(1, device=self.device))
        self._allocate(deepspeed, settings)

        names = {id(parameter): name for name, parameter in params.by_name.items()}
        own = {names[id(parameter)]: parameter for parameter in self.model.parameters()}
        for name, parameter in own.items():
            # By these two marks, DeepSpeed's gradient norm counts each element once.
            sharded = params.specs[name].tp_dim is not None
            vars(parameter).update(tensor_model_parallel=sharded, ds_pipe_replicated=self._tied.is_copy(name))
        self.optimizer = Optimizer(self.config.optimizer, own, params.specs, _depths(self.whole_model), self.device)
        self._engine, zero, *_ = deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=settings, mpu=self._groups, dist_init_required=False
        )

        if uses_grad_buffer(self.config):
            whole, parameters, _ = patches.flat_gradients(zero)
            bucket_size = settings["zero_optimization"]["reduce_bucket_size"]
            wire_dtype = DTYPES[settings["communication_data_type"]]
            self._grad_buffer = GradBuffer(
                whole, parameters, self.model, self._groups[self.mesh.gradients], bucket_size, wire_dtype
            )
            self._patches.callback(self._grad_buffer.close)
            patch(patches.no_accumulation(zero))
        if parallel.zero == 2 and self.dtype == torch.float32 and not parallel.offload:
            patch(patches.one_gradient_buffer(zero))
        if isinstance(zero, deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer):
            patch(patches.norms_by_rows(zero))
            if not needs_buckets(self.config, self.mesh.dp_size):
                patch(patches.no_reduction(zero))
        if self.mesh.tp_size > 1 and self.device.type == "cpu":
            patch(host_as_current_device())

    def _allocate(self, deepspeed: Any, settings: dict[str, Any]) -> None:
        """Give this stage's parameters memory. ZeRO-3 shards each layer before the next one gets any."""
        for layer in self.model.layers:
            self.model.params.allocate(layer, self.device, self.dtype)
            if self.config.parallel.zero == 3:
                deepspeed.zero.Init(
                    module=layer,
                    data_parallel_group=self._groups[self.mesh.gradients],
                    config_dict_or_path=settings,
                    dtype=self.dtype,
                    mpu=self._groups,
                )
                # A layer hands its children's parameters to fused ops, so it is gathered as a whole.
                deepspeed.utils.set_z3_leaf_module(layer, True)

    def _find_partitions(self) -> list[FlatPartition]:
        params = self.model.params
        specs = {id(parameter): params.specs[name] for name, parameter in params.by_name.items()}

        def fragment(held: patches.HeldRange) -> ParamFragment:
            spec = specs[id(held.parameter)]
            is_copy = self._tied.is_copy(spec.name) or (spec.tp_dim is None and self.mesh.tp_rank > 0)
            return ParamFragment(spec, held.start, held.span, owned=not is_copy)

        masters = patches.master_partitions(self._engine.optimizer, self.config.parallel.zero)
        return [
            FlatPartition(master, list(map(fragment, ranges)), self.mesh, {specs[id(p)].name: at for p, at in cuts})
            for master, ranges, cuts in masters
        ]


def _depths(model: Model) -> dict[str, int]:
    """For each parameter, how many layers lie above the lowest one that uses it."""
    return {name: depth for depth, layer in enumerate(reversed(model.layers)) for name in model.params.used_by(layer)}
