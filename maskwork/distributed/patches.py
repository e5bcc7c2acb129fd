"""Every patch of torch, and every use of its private names. Each gives its reason, and is undone at the end."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from maskwork.distributed.section_clock import SectionClock


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute for a while. If a new version of the library has dropped it, this raises."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def timed_waits(clock: SectionClock) -> Iterator[None]:
    """Count the host's waits for other ranks and for its device as the section `waiting`.

    Most of them happen inside DeepSpeed and megatron-core, which offer no hook around them.
    """
    waits = (
        (dist.Work, "wait"),
        (torch.cuda, "synchronize"),
        (torch.cuda.Stream, "synchronize"),
        (torch.cuda.Event, "synchronize"),
    )
    with ExitStack() as patches:
        for owner, name in waits:
            patches.enter_context(patched(owner, name, clock.section("waiting")(getattr(owner, name))))
        yield


@contextmanager
def host_as_current_device() -> Iterator[None]:
    """For CPU ranks: megatron-core's gathers and scatters put their results on `torch.cuda.current_device()`."""
    with patched(torch.cuda, "current_device", lambda: "cpu"):
        yield


def dump_flight_recorder(path: Path) -> None:
    """Write NCCL's record of this rank's latest collectives, in the form that `torchfrtrace` reads."""
    path.write_bytes(vars(torch._C._distributed_c10d)["_dump_nccl_trace"](includeStackTraces=False))


def end_workers_with(agent: Any, signal_number: int) -> None:
    """Make torch's elastic agent end the workers that it has just started with this signal, not with SIGTERM."""
    close = agent._pcontext.close
    agent._pcontext.close = lambda death_sig=None, timeout=30: close(signal_number, timeout)


def ports_from(choose: Callable[[], int]) -> AbstractContextManager[None]:
    """Choose the port at which an elastic agent's workers meet.

    torch takes one from the kernel and gives it back, so any connection may have it by the time that they start.
    """
    from torch.distributed.elastic.rendezvous import api

    return patched(api, "get_free_port", choose)


def restarts_left(agent: Any) -> int:
    return int(agent._remaining_restarts)


def forbid_restarts(agent: Any) -> None:
    """The elastic agent restarts after any failure, and has no setting to tell one kind from another."""
    agent._remaining_restarts -= restarts_left(agent)
