"""Every patch of DeepSpeed, and every use of its private names. They are why its version is pinned exactly.

A patch is a last resort. Each gives its reason, raises if its target has gone, and is undone at the end of the run.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from maskwork.distributed.patches import patched
from maskwork.optim.flat_partition import Cuts
from maskwork.optim.norms import with_the_same_norm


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


def reduce_leaves_by_parameter() -> AbstractContextManager[None]:
    """ZeRO-3: reduce a leaf module's gradients as any others, each when it is ready.

    It would reduce them all from a hook on the module, which fires too early for inputs in a tuple.
    """
    return patched(importlib.import_module("deepspeed.runtime.zero.stage3"), "z3_leaf_parameter", lambda _: False)


def scatter_by_views() -> AbstractContextManager[None]:
    """ZeRO-3: lay a bucket out for its reduce-scatter in one copy.

    It would slice every gradient once for each replica, in Python, which takes seconds a pass on 1,024 of them.
    """

    def reduce_scatter(gradients: list[Tensor], group: "dist.ProcessGroup") -> list[Tensor]:
        replica, replicas = dist.get_rank(group), dist.get_world_size(group)
        flat = [gradient.view(-1) for gradient in gradients]
        shares = [(pad(x, (0, -len(x) % replicas)) if len(x) % replicas else x).view(replicas, -1) for x in flat]
        by_replica = (torch.cat(shares, 1) if len(shares) > 1 else shares[0]).div_(replicas)
        dist.reduce_scatter_tensor(by_replica[replica], by_replica.view(-1), group=group)
        own = by_replica[replica].split([share.shape[1] for share in shares])
        return [part[: max(0, len(x) - replica * len(part))] for x, part in zip(flat, own, strict=True)]

    return patched(importlib.import_module("deepspeed.runtime.zero.stage3"), "reduce_scatter_coalesced", reduce_scatter)


def one_gradient_buffer(zero: Any) -> AbstractContextManager[None]:
    """ZeRO-2 in fp32: sum gradients in one buffer, as it does in bf16, and not beside each micro-batch's share."""
    return patched(zero, "_use_compact_grad_partition_buffer", lambda group: True)


def no_reduction(zero: Any) -> AbstractContextManager[None]:
    """ZeRO-1 with one replica: leave gradients where they are. It would copy them to a bucket and back."""
    return patched(zero, "reduce_ready_partitions_and_remove_grads", lambda parameter, group: None)


def no_accumulation(zero: Any) -> AbstractContextManager[None]:
    """ZeRO-1 in bf16: `GradBuffer` has added the gradients up. It would visit every parameter after each pass."""
    return patched(zero, "update_hp_grads", lambda clear_lp_grads: None)


def norms_by_rows(zero: Any) -> AbstractContextManager[None]:
    """ZeRO-1 and 2: take the gradient norm from the norms of short rows. It would copy each gradient to fp64."""
    norm_of = zero.get_grad_norm_direct

    def by_rows(gradients: list[Tensor], *arguments: Any, **options: Any) -> Any:
        shortened = [x if hasattr(x, "_zero_padding") else with_the_same_norm(x) for x in gradients]
        return norm_of(shortened, *arguments, **options)

    return patched(zero, "get_grad_norm_direct", by_rows)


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


class FlatGradients(NamedTuple):
    """The fp32 gradients of a bf16 model under ZeRO-1."""

    whole: Tensor
    parameters: list[Tensor]
    """In the order in which they lie there."""
    own: Tensor
    """The slice that goes with this rank's master weights."""


def flat_gradients(zero: Any) -> FlatGradients:
    (whole,), (parameters,) = zero.fp32_groups_gradients_flat, zero.bf16_groups
    return FlatGradients(whole, parameters, zero.fp32_groups_gradient_flat_partition[0])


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
    """For each parameter of the group."""


def master_partitions(zero: Any, zero_stage: int) -> Iterator[MasterPartition]:
    if zero_stage == 3:
        for master, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            ranges = [_zero3_range(zero, parameter) for parameter in parameters]
            yield MasterPartition(master, ranges, [(p, Cuts(p.ds_numel, 0, p.partition_numel())) for p in parameters])
        return
    if hasattr(zero, "bf16_groups"):
        (master,), (parameters,) = zero.fp32_groups_flat_partition, zero.bf16_groups
    else:
        (master,), (parameters,) = zero.single_partition_of_fp32_groups, zero.bit16_groups
    # The parameters are views of one flat buffer, which is cut into equal partitions.
    all_cuts = [(p, Cuts(p.numel(), p.storage_offset(), len(master))) for p in parameters]
    yield MasterPartition(master, _mapped_ranges(parameters), all_cuts)


def _zero3_range(zero: Any, parameter: Any) -> HeldRange:
    """Each rank holds an equal share of every parameter, and the last shares end in padding."""
    _, offset, share = zero.grad_position[zero.get_param_id(parameter)]
    start = dist.get_rank(zero.dp_process_group) * share
    length = max(0, min(share, parameter.ds_numel - start))
    return HeldRange(parameter, start, slice(offset, offset + length))


def _mapped_ranges(parameters: list[Any]) -> list[HeldRange]:
    ranges = []
    for parameter in parameters:
        if mapping := parameter._hp_mapping:
            place = mapping.hp_fragment_address
            span = slice(place.start, place.start + place.numel)
            ranges.append(HeldRange(parameter, mapping.lp_fragment_address.start, span))
    return ranges


def copy_master_to_model(zero: Any, zero_stage: int) -> None:
    """Bring the weights that the model computes with up to date with the master weights."""
    if zero_stage < 3:
        zero.update_lp_params()
        return
    zero._partition_all_parameters()
    for index in range(len(zero.fp16_groups)):
        zero._reassign_or_swap_out_partitioned_parameters(index)
    if zero.persistent_parameters:
        zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
