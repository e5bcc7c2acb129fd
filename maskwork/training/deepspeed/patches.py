"""The ways round DeepSpeed's habits. Each touches a private name, which is why its version is pinned."""

import contextlib
import functools
import importlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """It prints to standard output, which is for results."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@functools.cache
def load_deepspeed() -> Any:
    # Its own detection logs a warning on a machine without a GPU.
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
    with quietly():
        import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # We use none of its compiled ops. Left unset, this runs compilers and probes every GPU; and then its
    # shared-memory op takes a minute to build, leaves files in /dev/shm, and hangs on the lock of a killed build.
    vars(deepspeed.ops)["__compatible_ops__"] = {}
    return deepspeed


def sum_gradients_in_one_buffer(zero: Any) -> None:
    """ZeRO-2 does so only for a sum of a wider type. In fp32 it would hold each micro-batch's share beside the sum."""
    zero._use_compact_grad_partition_buffer = lambda group: True


def leave_gradients_in_place(zero: Any) -> None:
    """It would copy them to a bucket and back, for a sum over one rank."""
    zero.reduce_ready_partitions_and_remove_grads = lambda parameter, group: None


def tie_across_stages(module: Any, tied: Sequence[tuple[Tensor, "dist.ProcessGroup"]], replicas: int) -> None:
    """It can tie only whole layers, and our layers share single tensors. Each group spans `replicas` pipelines."""

    def about_to_be_summed() -> Sequence[tuple[Tensor, "dist.ProcessGroup"]]:
        for weight, _ in tied if replicas > 1 else ():
            gradient = getattr(weight, "_hp_grad", None)
            (weight.grad if gradient is None else gradient).div_(replicas)  # type: ignore[union-attr]
        return tied

    module.get_tied_weights_and_groups = about_to_be_summed


def mark_copies(parameter: Tensor, sharded: bool, tied_copy: bool) -> None:
    """The gradient norm must count each element once. Building a pipeline resets the second mark."""
    vars(parameter).update(tensor_model_parallel=sharded, ds_pipe_replicated=tied_copy)


def gather_as_a_whole(deepspeed: Any, layer: torch.nn.Module) -> None:
    """For ZeRO-3: a layer hands its children's parameters to fused ops, so it must be a leaf.

    A leaf's gradients would be reduced by a module hook, which fires too early for inputs in a tuple.
    """
    deepspeed.utils.set_z3_leaf_module(layer, True)
    vars(importlib.import_module("deepspeed.runtime.zero.stage3"))["z3_leaf_parameter"] = lambda parameter: False


def take_norms_by_rows(zero: Any) -> None:
    """It copies each gradient to fp64 for its norm. The norms of short rows take no such memory."""
    if norm_of := getattr(zero, "get_grad_norm_direct", None):
        zero.get_grad_norm_direct = lambda gradients, *rest, **options: norm_of(
            [_with_the_same_norm(gradient) for gradient in gradients], *rest, **options
        )


def _with_the_same_norm(gradient: Tensor, row: int = 256) -> Tensor:
    if gradient.numel() < 16 * row or hasattr(gradient, "_zero_padding"):
        return gradient
    flat, whole = gradient.reshape(-1), gradient.numel() // row * row
    norms = torch.linalg.vector_norm(flat[:whole].view(-1, row), dim=1, dtype=torch.float32)
    return norms if whole == len(flat) else torch.cat((norms, flat[whole:].float()))


def gradient_norm(zero: Any) -> float:
    """After an overflow, ZeRO-3 still shows the norm of the step before."""
    return float("inf") if zero.overflow else float(zero._global_grad_norm)


def slices_of(zero: Any, stage: int) -> Iterator[tuple[Tensor, list[tuple[Tensor, int, slice]]]]:
    """Each flat fp32 slice, with (parameter, its first element there, the place). Only private names tell."""
    if stage == 3:
        rank = dist.get_rank(zero.dp_process_group)
        for master, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            places = [(parameter, *zero.grad_position[zero.get_param_id(parameter)][1:]) for parameter in parameters]
            yield (
                master,
                [
                    (p, rank * size, slice(at, at + max(0, min(size, p.ds_numel - rank * size))))
                    for p, at, size in places
                ],
            )
        return
    bf16 = hasattr(zero, "bf16_groups")
    masters = zero.fp32_groups_flat_partition if bf16 else zero.single_partition_of_fp32_groups
    for master, parameters in zip(masters, zero.bf16_groups if bf16 else zero.bit16_groups, strict=True):
        held = [
            (p, p._hp_mapping.lp_fragment_address, p._hp_mapping.hp_fragment_address)
            for p in parameters
            if p._hp_mapping
        ]
        yield master, [(p, own.start, slice(flat.start, flat.start + flat.numel)) for p, own, flat in held]


def publish_masters(zero: Any, stage: int) -> None:
    """Writing to the fp32 slices does not reach the weights that the model computes with."""
    if stage < 3:
        zero.update_lp_params()
        return
    zero._partition_all_parameters()
    for index in range(len(zero.fp16_groups)):
        zero._reassign_or_swap_out_partitioned_parameters(index)
    if zero.persistent_parameters:
        zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
