"""Checksums of the weights that ranks hold copies of, compared before a save, so that no corrupted state is kept.

The weights that the model computes with are compared among all ranks that hold them: replicas, context peers, tensor
peers if the tensor is not shared out, and the stages that tie it. Tensor peers compare their master weights too. And
each rank compares its own slice of the weights with its master weights. Under ZeRO-3 that is all there is to
compare without tensor peers, and in fp32 the two are one tensor.
"""

import socket
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from maskwork.distributed.collective import Collective
from maskwork.engine import patches
from maskwork.engine.parameters import StageParameters
from maskwork.errors import RunFailed
from maskwork.model_parallel.mesh import Axis
from maskwork.model_parallel.param_spec import Box
from maskwork.optim.flat_partition import FlatPartition

Name = TypeVar("Name")

_CHUNK = 1 << 22
"""Elements that are widened to 64 bits at once."""
_MOST_EXAMINED = 32
_MOST_NAMED = 8


class _Key(NamedTuple):
    """Some values of a tensor. All ranks that have the key should have the same ones."""

    kind: str
    name: str
    shard: Box
    start: int


_Checksums = dict[_Key, int]


class _Evidence(NamedTuple):
    """One rank's checksums."""

    held: _Checksums
    of_master: _Checksums
    """For the keys of weights: of this rank's part of their master weights, rounded as the weights are."""
    stale: list[str]
    """The tensors of which that part is not what the rank computes with."""
    host: str


class _Finding(NamedTuple):
    suspects: list[int]
    problem: str


def checksum(values: Tensor) -> Tensor:
    """The sum of a vector's bit patterns as integers. It is exact, so any one bit changes it, and its parts' add up."""
    bits = values.view(torch.int32 if values.itemsize == 4 else torch.int16)
    return reduce(torch.add, (chunk.sum(dtype=torch.int64) for chunk in torch.split(bits, _CHUNK)))


@torch.no_grad()
def compare_copies(stage: StageParameters, masters: Sequence[FlatPartition], ranks: Collective) -> None:
    """Raise `RunFailed` on all ranks if copies differ. They all call it together, between two steps."""
    own, holders = _evidence(stage, masters)
    totals = Counter[Hashable]()
    for key, value in own.held.items():
        totals[holders[key]] += value
    # One total for each set of holders keeps the usual case small. Only a fault is followed tensor by tensor.
    if not ranks.any(bool(_differing(totals, ranks) or own.stale)):
        return
    differing = ranks.broadcast(_differing(own.held, ranks)[:_MOST_EXAMINED])
    held, of_master = ({key: sums[key] for key in differing if key in sums} for sums in (own.held, own.of_master))
    everyone: list[_Evidence] = ranks.gather(_Evidence(held, of_master, own.stale[:1], own.host))
    suspects, problem = min(_findings(stage, differing, everyone), key=lambda finding: len(finding.suspects))
    named = ", ".join(f"rank {rank} on {everyone[rank].host}" for rank in suspects[:_MOST_NAMED])
    more = f" and {len(suspects) - _MOST_NAMED} more" * (len(suspects) > _MOST_NAMED)
    raise RunFailed(
        f"The weights are corrupted, and this step is not saved. {problem}: {named}{more}. "
        "A device or its memory may be faulty: resume without it."
    )


def _differing(checksums: Mapping[Name, int], ranks: Collective) -> list[Name]:
    """On the first rank, the keys for which ranks have different checksums."""
    seen = ranks.reduce({key: {value} for key, value in checksums.items()}, _joined) or {}
    return [key for key, values in seen.items() if len(values) > 1]


def _evidence(stage: StageParameters, masters: Sequence[FlatPartition]) -> tuple[_Evidence, dict[_Key, Hashable]]:
    """Also, for each key that is `held`, a name for the ranks that have it."""
    mesh, own_stage, holders = stage.mesh, (stage.mesh.pipeline.index,), dict[_Key, Hashable]()

    def name_of(stages: tuple[int, ...], *axes: Axis) -> Hashable:
        group = mesh.along("pipeline", *axes)
        return stages, group.axes, group.member(0).rank

    fragments = {each.spec.name: (each, part.master[each.span]) for part in masters for each in part.fragments}
    held, of_master, of_slice = dict[_Key, Tensor](), dict[_Key, Tensor](), dict[_Key, Tensor]()
    for parameter in (*stage.trainable, *stage.frozen):
        if parameter is stage.placeholder:
            continue
        spec, (values, start) = stage.spec(parameter), patches.local_weights(parameter, mesh.gradients.index)
        key, has_peers = _Key("weights", spec.name, spec.shard(mesh), start), spec.copies(mesh).size > 1
        is_whole = len(values) == key.shard.size
        if has_peers or stage.is_tied(parameter) or (is_whole and stage.replicas(parameter).size > 1):
            axes = (*spec.copies(mesh).axes, *(stage.replicas(parameter).axes if is_whole else ()))
            held[key], holders[key] = checksum(values), name_of(stage.tied.get(spec.name, own_stage), *axes)
        if spec.name in fragments:
            fragment, master = fragments[spec.name]
            of_master[key] = checksum(master.to(values.dtype))
            of_slice[key] = checksum(values[fragment.start - start :][: fragment.length])
            if has_peers:  # Stages cut a tied tensor at different places, so each has a kind of its own.
                key = key._replace(kind=f"master weights of stage {mesh.pipeline.index}", start=fragment.start)
                held[key], holders[key] = checksum(master), name_of(own_stage, *spec.copies(mesh).axes)
    rounded, sliced = _on_host(of_master), _on_host(of_slice)
    stale = [key.name for key in rounded if rounded[key] != sliced[key]]
    return _Evidence(_on_host(held), rounded, stale, socket.gethostname()), holders


def _on_host(sums: Mapping[_Key, Tensor]) -> _Checksums:
    """With one wait for the device. Under offload, some are on the host already."""
    found: _Checksums = {}
    for device in {each.device for each in sums.values()}:
        there = {key: each for key, each in sums.items() if each.device == device}
        found |= zip(there, torch.stack(list(there.values())).tolist(), strict=True)
    return found


def _joined(first: dict[Name, set[int]], second: dict[Name, set[int]]) -> dict[Name, set[int]]:
    return first | {key: values | first.get(key, set()) for key, values in second.items()}


def _findings(stage: StageParameters, differing: Sequence[_Key], everyone: Sequence[_Evidence]) -> Iterator[_Finding]:
    """One fault may show in several, of which some name more ranks than others."""
    for key in differing:
        holders = defaultdict(list)
        for rank, evidence in enumerate(everyone):
            if key in evidence.held:
                holders[evidence.held[key]].append(rank)
        most, *others = sorted(holders.values(), key=len, reverse=True)
        everybody = sorted(chain(most, *others))
        if len(most) > len(others[0]):
            yield _Finding(sorted(chain(*others)), f"Most copies of {key.name} agree, but not that of")
        elif 0 < len(wrong := _unlike_master(stage, key, everybody, everyone)) < len(everybody):
            yield _Finding(wrong, f"A copy of {key.name} differs from the master weights, that of")
        else:
            yield _Finding(everybody, f"The copies of {key.name} differ, and nothing shows which is right. They are on")
    for rank, evidence in enumerate(everyone):
        for name in evidence.stale:
            yield _Finding([rank], f"A copy of {name} differs from the master weights, that of")


def _unlike_master(stage: StageParameters, key: _Key, holders: list[int], everyone: Sequence[_Evidence]) -> list[int]:
    """The holders whose checksum is not the sum of those of the master weights, which their replicas share out."""
    spec = stage.store.specs[key.name]
    if not any(key in evidence.of_master for evidence in everyone):  # A frozen tensor has none.
        return []
    expected: dict[int, int] = {}
    for ranks in spec.gradient_group(stage.mesh).everywhere():
        expected |= dict.fromkeys(ranks, sum(everyone[rank].of_master.get(key, 0) for rank in ranks))
    return [rank for rank in holders if everyone[rank].held[key] != expected[rank]]
