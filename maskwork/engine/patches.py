"""Every patch of DeepSpeed, and every use of its private names. They are why its version is pinned exactly.

A patch is a last resort. Each gives its reason, raises if its target has gone, and is undone at the end of the run.
"""

import importlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from maskwork.distributed.patches import patched
from maskwork.optim.flat_partition import Cuts
from maskwork.optim.norms import condensed
from maskwork.optim.segments import VECTOR

_ZERO3 = "_DeepSpeedZeroOptimizer_Stage3__"
"""How Python spells the names that are private to that class."""


@contextmanager
def no_compiled_ops() -> Iterator[None]:
    """Tell DeepSpeed that none of its compiled ops can be built. We use none.

    It would run compilers and probe every GPU. Then its shared-memory op takes a minute to build, leaves files in
    /dev/shm, and hangs on the lock of a killed build.
    """
    ops = importlib.import_module("deepspeed.ops")
    with patched(ops, "_probe_compatible_ops", dict):
        try:
            yield
        finally:
            vars(ops).pop("__compatible_ops__", None)


def no_early_compiler() -> AbstractContextManager[None]:
    """Let DeepSpeed's own Muon, which we never call, compile when it is called and not when it is imported.

    DeepSpeed imports it to ask whether our optimizer is one. That would import torch's compiler, which takes seconds.
    """

    def when_called(function: Any) -> Any:
        compiled = cache(partial(torch.compile, function))
        return wraps(function)(lambda *arguments, **options: compiled()(*arguments, **options))

    return patched(importlib.import_module("deepspeed.runtime.compiler"), "compile", lambda: when_called)


@contextmanager
def our_local_rank() -> Iterator[None]:
    """Hide Open MPI's local rank. DeepSpeed would fail an assertion if it differs from ours, which is the GPU's number.

    They differ where mpirun starts supervisors, or shows each process only its own GPU.
    """
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() & {"OMPI_COMM_WORLD_LOCAL_RANK"}}
    try:
        yield
    finally:
        os.environ.update(hidden)


def experts_apart(
    stacks: Sequence[Tensor], peers: dist.ProcessGroup, replicas: dist.ProcessGroup
) -> AbstractContextManager[None]:
    """ZeRO-1: share the groups of these parameters out over `replicas`, the ranks that hold the same experts.

    Its optimizer takes such a group as an argument, but its engine passes one only for DeepSpeed's own MoE layer.
    """
    zero = importlib.import_module("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer
    initialize, name, ids = zero.__init__, "experts", set(map(id, stacks))

    def with_experts(self: Any, optimizer: torch.optim.Optimizer, *arguments: Any, **options: Any) -> None:
        for stack in stacks:
            vars(stack).update(allreduce=False, group_name=name)
        for group in optimizer.param_groups:
            group.update(moe=id(group["params"][0]) in ids, name=name)
        options |= {"expert_parallel_group": {name: peers}, "expert_data_parallel_group": {name: replicas}}
        initialize(self, optimizer, *arguments, **options | {"has_moe_layers": True})

    return patched(zero, "__init__", with_experts)


def reduce_leaves_by_parameter() -> AbstractContextManager[None]:
    """ZeRO-3: reduce a leaf module's gradients as any others, each when it is ready.

    It would reduce them all from a hook on the module, which fires too early for inputs in a tuple.
    """
    return patched(importlib.import_module("deepspeed.runtime.zero.stage3"), "z3_leaf_parameter", lambda _: False)


@contextmanager
def gather_at_once(module: nn.Module, group: dist.ProcessGroup, device: torch.device) -> Iterator[None]:
    """ZeRO-3: fetch any number of parameters with one all-gather and two copies.

    It would launch an all-gather for each; or one for all, which it takes apart with a slice for each parameter and
    replica, in Python.
    """
    with ExitStack() as undo:
        for parameter in module.parameters():
            undo.enter_context(patched(parameter, "all_gather_coalesced", partial(_Gather, group, device)))
        yield


class _Gather:
    """Parameters on their way from all replicas. DeepSpeed starts it, and waits for it, on its stream for gathers."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, parameters: Iterable[Any], **_: Any) -> None:
        # A layer's matrices will lie side by side, as under ZeRO-1, so that it can multiply by several at once.
        self._layers: dict[nn.Module, list[Any]] = defaultdict(list)
        for parameter in sorted(parameters, key=lambda each: (len(each.ds_shape), each.ds_id)):
            parameter.ds_status = type(parameter.ds_status).INFLIGHT
            self._layers[parameter.ds_z3_leaf_module].append(parameter)
        shares = [parameter.ds_tensor.data for layer in self._layers.values() for parameter in layer]
        self._by_replica = shares[0].new_empty(dist.get_world_size(group), sum(map(len, shares)), device=device)
        own = self._by_replica[dist.get_rank(group)]
        if shares[0].device == own.device:
            torch.cat(shares, out=own)
        else:  # The weights are offloaded.
            own.copy_(torch.cat(shares))
        self._transfer = dist.all_gather_into_tensor(self._by_replica.view(-1), own, group=group, async_op=True)

    def wait(self, **_: Any) -> None:
        """It is called for each of the parameters."""
        if not self._layers:
            return
        self._transfer.wait()
        replicas, places = len(self._by_replica), []
        for layer in self._layers.values():
            sizes = [replicas * parameter.partition_numel() for parameter in layer]
            aligned = [size + -size % VECTOR for size in sizes]
            rooms = self._by_replica.new_empty(sum(aligned)).split(aligned)
            for parameter, size, room in zip(layer, sizes, rooms, strict=True):
                places.append(room[:size].view(replicas, -1))
                parameter.data = room[: parameter.ds_numel].view(parameter.ds_shape)
                parameter.ds_status = type(parameter.ds_status).AVAILABLE
        torch.split_with_sizes_copy(self._by_replica, [place.shape[1] for place in places], 1, out=places)
        _used_on_this_stream([self._by_replica])
        self._layers.clear()
        del self._by_replica, self._transfer


def scatter_at_once(zero: Any) -> AbstractContextManager[None]:
    """ZeRO-3: lay a bucket out for its reduce-scatter in one copy, and convert it in another.

    It would convert each gradient apart, and slice it for each replica, which takes seconds a pass on 1,024 of them.
    """
    group = zero.dp_process_group
    replica, replicas = dist.get_rank(group), dist.get_world_size(group)

    def scatter(parameters: list[Any], wire_dtype: torch.dtype) -> Sequence[Tensor]:
        flat = [parameter.grad.view(-1) for parameter in parameters]
        _used_on_this_stream(flat)
        shares = [(pad(x, (0, -len(x) % replicas)) if len(x) % replicas else x).view(replicas, -1) for x in flat]
        by_replica = (torch.cat(shares, 1) if len(shares) > 1 else shares[0]).to(wire_dtype)
        if replicas > 1:
            dist.reduce_scatter_tensor(by_replica[replica], by_replica.div_(replicas).view(-1), group=group)
        own = by_replica[replica].to(zero.gradient_accumulation_dtype)
        return own.split_with_sizes([share.shape[1] for share in shares])

    return patched(zero, f"{_ZERO3}avg_scatter_grads", scatter)


@contextmanager
def accumulate_at_once(zero: Any) -> Iterator[None]:
    """ZeRO-3 without offload: add a bucket's shares to the step's sums in one launch, and not in one for each."""
    totals, step = getattr(zero, f"{_ZERO3}param_id_to_grad_partition"), zero.step

    def accumulate(parameters: list[Any], shares: Sequence[Tensor]) -> None:
        torch._foreach_add_([totals[parameter.ds_id] for parameter in parameters], list(shares))
        for parameter in parameters:
            parameter.grad = None

    def step_and_clear() -> None:
        step()
        zero.grad_partitions_flat_buffer.zero_()

    with patched(zero, "partition_grads", accumulate), patched(zero, "step", step_and_clear):
        yield


def _used_on_this_stream(tensors: list[Tensor]) -> None:
    """Keep the memory of tensors that another stream has made from being used again before this one has read them."""
    if tensors[0].is_cuda:
        stream = torch.cuda.current_stream()
        for tensor in tensors:
            tensor.record_stream(stream)


def one_gradient_buffer(zero: Any) -> AbstractContextManager[None]:
    """ZeRO-2 in fp32: sum gradients in one buffer, as it does in bf16, and not beside each micro-batch's share."""
    return patched(zero, "_use_compact_grad_partition_buffer", lambda group: True)


def no_reduction(zero: Any) -> AbstractContextManager[None]:
    """ZeRO-1 with one replica: leave gradients where they are. It would copy them to a bucket and back."""
    return patched(zero, "reduce_ready_partitions_and_remove_grads", lambda parameter, group: None)


def norms_at_once(zero: Any) -> AbstractContextManager[None]:
    """Take the norm of all gradients that count alike in one launch. It would copy each to fp64, and take its norm."""
    norm_of = zero.get_grad_norm_direct

    def at_once(gradients: list[Tensor], parameters: list[Any], **options: Any) -> Any:
        alike, examples = defaultdict(list), {}
        unpadded = (gradient for gradient in gradients if not hasattr(gradient, "_zero_padding"))
        for gradient, parameter in zip(unpadded, parameters, strict=False):
            counts_as = parameter.tensor_model_parallel, parameter.ds_pipe_replicated
            alike[counts_as].append(gradient)
            examples[counts_as] = parameter
        return norm_of(list(map(condensed, alike.values())), list(examples.values()), **options)

    return patched(zero, "get_grad_norm_direct", at_once)


def one_gradient_norm(zero: Any, device: torch.device) -> AbstractContextManager[None]:
    """ZeRO-1: all ranks clip by the first one's norm.

    It sums the norm in a group for each replica, and NCCL may round each in another order. Stages leave an element of
    a tied tensor to different replicas, so its copies would drift apart.
    """
    norm_of = zero.scaled_global_norm

    def agreed() -> Tensor:
        own: Tensor = norm_of()
        dist.broadcast(first := own.to(device), 0)
        return first.to(own.device)

    return patched(zero, "scaled_global_norm", agreed)


# What follows changes nothing in DeepSpeed. It reaches state for which there is no public call.


def gradient_norm(zero: Any) -> float:
    """The norm that the current step has computed. After an overflow, ZeRO-3 still holds the step's before."""
    return float("inf") if zero.overflow else float(zero._global_grad_norm)


def local_gradient(parameter: Tensor) -> Tensor:
    """ZeRO-1: this rank's gradient, summed over micro-batches."""
    for name in ("grad_accum", "grad"):
        if (gradient := getattr(parameter, name, None)) is not None:
            found: Tensor = gradient
            return found
    raise RuntimeError("A parameter has no gradient.")


def local_weights(parameter: Any, replica: int) -> tuple[Tensor, int]:
    """The elements of a parameter that this replica holds, and the place of the first. Only ZeRO-3 shares them out."""
    if not hasattr(parameter, "ds_tensor"):
        return parameter.data.view(-1), 0
    start = replica * parameter.partition_numel()
    return parameter.ds_tensor.data[: max(0, parameter.ds_numel - start)], start


def flat_groups(zero: Any) -> list[tuple[int, list[Tensor]]]:
    return list(zip(map(len, zero.bit16_groups_flat), zero.bit16_groups, strict=True))


class HeldRange(NamedTuple):
    """The elements of a parameter from `start` on, which lie at `span` in a flat partition."""

    parameter: Tensor
    start: int
    span: slice


class MasterPartition(NamedTuple):
    """One of this rank's flat partitions of the fp32 master weights."""

    master: Tensor
    ranges: list[HeldRange]
    cuts: list[tuple[Tensor, Cuts]]
    """For each parameter that the replicas' partitions hold between them."""


def master_partitions(zero: Any, zero_stage: int) -> Iterator[MasterPartition]:
    if zero_stage == 3:
        for master, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            ranges = [_zero3_range(zero, parameter) for parameter in parameters]
            yield MasterPartition(master, ranges, [(p, Cuts(p.ds_numel, 0, p.partition_numel())) for p in parameters])
        return
    # A group's parameters are views of one flat buffer, which is cut into equal shares. This rank's shares of all
    # groups are moved into one tensor, which the optimizer updates in as few launches as a single group.
    shares, replicas = zero.single_partition_of_fp32_groups, map(dist.get_rank, zero.real_dp_process_group)
    master = shares[0] if len(shares) == 1 else torch.cat(shares).detach()
    ranges, all_cuts, offset = [], [], 0
    for share, parameters, replica in zip(shares, zero.bit16_groups, replicas, strict=True):
        if share is not master:
            share.data = master[offset : offset + len(share)]
        for parameter in parameters:
            cuts = Cuts(parameter.numel(), parameter.storage_offset(), len(share))
            all_cuts.append((parameter, cuts))
            if held := cuts.held_by(replica):
                start = offset + cuts.first + held.start - replica * cuts.share
                ranges.append(HeldRange(parameter, held.start, slice(start, start + len(held))))
        offset += len(share)
    if len(shares) > 1:
        zero._link_all_hp_params()  # Its views of the old shares would keep their memory.
    yield MasterPartition(master, ranges, all_cuts)


def _zero3_range(zero: Any, parameter: Any) -> HeldRange:
    """Each rank holds an equal share of every parameter, and the last shares end in padding."""
    _, offset, share = zero.grad_position[zero.get_param_id(parameter)]
    start = dist.get_rank(zero.dp_process_group) * share
    length = max(0, min(share, parameter.ds_numel - start))
    return HeldRange(parameter, start, slice(offset, offset + length))


def copy_master_to_model(zero: Any, zero_stage: int) -> None:
    """Bring the weights that the model computes with up to date with the master weights."""
    if zero_stage < 3 and zero.cpu_offload:
        zero.update_lp_params()
        return
    if zero_stage < 3:
        # Its `update_lp_params`, with one launch for the copies of all groups.
        shares, groups = zero.parallel_partitioned_bit16_groups, zero.real_dp_process_group
        masters = [master.data for master in zero.single_partition_of_fp32_groups]
        own = [by_replica[dist.get_rank(group)].data for by_replica, group in zip(shares, groups, strict=True)]
        torch._foreach_copy_(own, masters)
        gather = importlib.import_module("deepspeed.runtime.utils").all_gather_into_tensor_dp_groups
        with torch.no_grad():
            gather(zero.bit16_groups_flat, shares, groups)
        return
    zero._partition_all_parameters()
    for index in range(len(zero.fp16_groups)):
        zero._reassign_or_swap_out_partitioned_parameters(index)
    if zero.persistent_parameters:
        zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
