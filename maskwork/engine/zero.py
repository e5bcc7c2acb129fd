"""DeepSpeed's ZeRO on this rank's stage: it holds the weights, partitions their fp32 master copy, and gathers them."""

import contextlib
import io
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskwork.config import Config
from maskwork.distributed.precision import DTYPES
from maskwork.engine import patches
from maskwork.engine.parameters import StageParameters
from maskwork.engine.process_groups import ProcessGroups
from maskwork.errors import UserError
from maskwork.io.imports import without_trackers
from maskwork.models.layers.base import Layer
from maskwork.optim.flat_partition import FlatPartition, ParamFragment
from maskwork.optim.optimizer import UPDATE_RULES
from maskwork.optim.segments import VECTOR

Grouping = Callable[[list[Tensor], StageParameters, int], list[list[Tensor]]]
"""`GradientSync.parameter_groups`."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide what DeepSpeed prints to standard output, which is for results."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def load_deepspeed(device_type: str) -> Any:
    """The `deepspeed` module, set up for "cpu" or "cuda". Importing it takes seconds, so only a run does."""
    os.environ["DS_ACCELERATOR"] = device_type  # Left to itself, it takes a GPU wherever there is one.
    with quietly(), without_trackers():
        import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    if (loaded := deepspeed.get_accelerator().device_name()) != device_type:
        raise UserError(f"This process has set DeepSpeed up for {loaded}. Train on {device_type} in a new process.")
    return deepspeed


class Zero:
    """Gives the stage's parameters memory, as zeros, and hands those that are trained to DeepSpeed."""

    def __init__(
        self,
        config: Config,
        parameters: StageParameters,
        groups: ProcessGroups,
        device: torch.device,
        undo: contextlib.ExitStack,
    ) -> None:
        """`undo` takes the patches of DeepSpeed, which must last for as long as it is used."""
        self.config, self.parameters, self.groups, self.device = config, parameters, groups, device
        self.dtype, self.stage, self.patch = DTYPES[config.train.precision], config.parallel.zero, undo.enter_context
        self._deepspeed = load_deepspeed(device.type)
        if self.dtype == torch.float16 and not self._deepspeed.get_accelerator().is_fp16_supported():
            raise UserError("This device has no fp16. Set train.precision to bf16 or fp32.")

    def initialize(self, module: nn.Module, layers: Iterable[Layer], settings: dict[str, Any], group: Grouping) -> None:
        """`settings` are DeepSpeed's. `layers` are the parts of `module` that ZeRO-3 gathers one at a time."""
        self.patch(patches.no_compiled_ops())
        self.patch(patches.no_early_compiler())
        self.patch(patches.our_local_rank())
        self._deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        if self.stage == 3:
            self.patch(patches.reduce_leaves_by_parameter())
            # ZeRO-3 starts with barriers. In a group that has had no tensor yet, NCCL guesses their GPU from the rank.
            dist.all_reduce(torch.zeros(1, device=self.device))
        for layer in layers:
            self._allocate(layer, settings)
        if (placeholder := self.parameters.placeholder) is not None:
            placeholder.data = placeholder.data.to(self.device, self.dtype)
            module.register_parameter("placeholder", placeholder)
        for parameter in self.parameters.trainable:
            # By these two marks, DeepSpeed's gradient norm counts each element once.
            spec = self.parameters.spec(parameter)
            copy = self.parameters.held_earlier(spec)
            vars(parameter).update(tensor_model_parallel="tensor" in spec.sharding, ds_pipe_replicated=copy)
        ordered = sorted(self.parameters.trainable, key=self._place_in_buffer)
        self._callback = _Callback(group(ordered, self.parameters, settings["zero_optimization"]["reduce_bucket_size"]))
        mesh = self.parameters.mesh
        if mesh.experts.size > 1:  # A stage without experts must still help to make the groups.
            groups = self.groups[mesh.experts], self.groups[mesh.expert_gradients]
            if spread := list(filter(self.parameters.is_spread, ordered)):
                self.patch(patches.experts_apart(spread, *groups))
        self.engine, self.optimizer, *_ = self._deepspeed.initialize(
            model=module, optimizer=self._callback, config=settings, mpu=self.groups, dist_init_required=False
        )
        if self.stage == 3 and mesh.gradients.size > 1:
            self.patch(patches.gather_at_once(module, self.groups[mesh.gradients], self.device))
        self.partitions = [self._partition(each) for each in patches.master_partitions(self.optimizer, self.stage)]
        """The master weights of the parameters that are trained."""

    def flat_groups(self) -> list[tuple[int, list[Tensor]]]:
        """ZeRO-1 and 2: for each group of parameters, its length with the padding at its end, and its members."""
        return patches.flat_groups(self.optimizer)

    def step(self, update: Callable[[FlatPartition], None]) -> None:
        """DeepSpeed's own step. Unless the gradients overflow, it clips them and calls `update` for each partition."""
        by_master = {id(partition.master): partition for partition in self.partitions}
        self._callback.on_step = lambda master: update(by_master[id(master)])
        self.engine.step()

    def copy_master_to_model(self) -> None:
        patches.copy_master_to_model(self.optimizer, self.stage)

    def _allocate(self, layer: Layer, settings: dict[str, Any]) -> None:
        """ZeRO-3 shards each layer before the next one gets any memory."""
        self.parameters.store.allocate(layer, self.device, self.dtype)
        if self.stage == 3:
            self._deepspeed.zero.Init(
                module=layer,
                data_parallel_group=self.groups.get_data_parallel_group(),
                config_dict_or_path=settings,
                dtype=self.dtype,
                mpu=self.groups,
            )
            # A layer hands its children's parameters to fused ops, so it is gathered as a whole.
            self._deepspeed.utils.set_z3_leaf_module(layer, True)
            layer.self_contained = True

    def _place_in_buffer(self, parameter: Tensor) -> tuple[int, bool, bool, bool]:
        """Parameters that are updated alike lie side by side, so that one launch serves them all.

        ZeRO packs them without padding, so one of an odd size would misalign all that follow it: those go last.
        """
        spec, rule = self.parameters.spec(parameter), UPDATE_RULES[self.config.optimizer.name]
        alignment = math.gcd(parameter.numel(), VECTOR)
        return -alignment, spec.decays, rule.keeps_apart(spec), self.parameters.is_spread(parameter)

    def _partition(self, held: patches.MasterPartition) -> FlatPartition:
        spec, owns = self.parameters.spec, self.parameters.owns
        if self.parameters.placeholder is not None:
            return FlatPartition(held.master, [], self.parameters.mesh)
        fragments = [ParamFragment(spec(p), start, span, owns(spec(p))) for p, start, span in held.ranges]
        return FlatPartition(held.master, fragments, self.parameters.mesh, {spec(p).name: at for p, at in held.cuts})


class _Callback(torch.optim.Optimizer):
    """What DeepSpeed takes for the optimizer. It swaps the parameters for its flat master weights, and calls `step`."""

    on_step: Callable[[Tensor], None]

    def __init__(self, groups: Iterable[list[Tensor]]) -> None:
        super().__init__([{"params": group} for group in groups], {"lr": 0.0})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's own imports its compiler, which takes every rank seconds and which a run has no use for."""
        self.param_groups.append(self.defaults | param_group)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for master in self.param_groups[0]["params"]:
            self.on_step(master)
