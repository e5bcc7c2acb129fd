"""What the device counts, in all and by section, and the faults that it finds."""

import functools
import re
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

_WRAPPERS = re.compile(
    r"-packages/(torch/|triton/runtime/|typing_extensions|deepspeed/(comm/|accelerator/|utils/nvtx))"
    r"|/simulated_cuda/(?!checks/)|/contextlib\.py"
)


class DeviceError(RuntimeError):
    """A fault for which CUDA or NCCL would raise an error too, or hang."""


class Counts:
    def __init__(self):
        self.launches = Counter()
        """By op, or by Triton kernel. Copies count; views, bare allocations and collectives do not."""
        self.replayed = Counter()
        """The kernels of CUDA graphs, named likewise. Among the launches, each replay is one "graph"."""
        self.host_waits = Counter()
        """By line of code."""
        self.collectives = Counter()
        """Calls, by kind and type, such as "all_reduce bfloat16"."""
        self.collective_bytes = Counter()
        """The size of each call's larger side, under the same keys."""
        self.unbatched_messages = Counter()
        """Sends and receives for which NCCL makes another communicator, by line of code."""
        self.products = Counter()
        """Matrix products, by the bytes (16 at most) to which all their matrices and rows are aligned."""
        self.misaligned = Counter()
        """Products that are aligned to fewer than 16 bytes, by line of code."""
        self.large_misaligned = Counter()
        """Those of them that have a matrix of 65,536 elements or more."""


total = Counts()
sections = defaultdict(list)
faults = Counter()
_counting = [total]


def count(what, key, amount=1):
    for counts in _counting:
        getattr(counts, what)[key] += amount


@contextmanager
def section(name):
    """Count a block, or each call of a decorated function, apart. It also counts in the sections around it."""
    counts = Counts()
    sections[name].append(counts)
    _counting.append(counts)
    try:
        yield counts
    finally:
        _counting.remove(counts)


def fault(description):
    """Note a fault, so that it fails the run even if the error that this returns is raised and caught."""
    if description not in faults:
        print(f"Simulated GPU: {description}", file=sys.stderr, flush=True)
    faults[description] += 1
    return DeviceError(description)


def summary():
    """`total` has the fields of `Counts`; `sections` has a list of the same for each name, one for each call."""
    by_section = {name: [vars(counts) for counts in calls] for name, calls in sections.items()}
    return {"faults": faults, "total": vars(total), "sections": by_section}


def call_site():
    """The innermost line that does more than pass a call on to the device."""
    frame = sys._getframe(1)
    while frame:
        if name := _short_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown place"


@functools.cache
def _short_name(file):
    path = Path(file)
    return None if _WRAPPERS.search(file) else f"{path.parent.name}/{path.name}"
