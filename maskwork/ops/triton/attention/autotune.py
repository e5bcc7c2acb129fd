"""Choosing attention's kernels by timing them on the user's GPU, at the start of a run.

Every rank times every candidate that passes the self-check. A candidate counts only if it passes on all ranks, and with
the time of its slowest, so all come to one choice. The times are cached, and the next start checks only the winner.
"""

import functools
import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import triton
from pydantic import PositiveFloat, TypeAdapter, ValidationError

from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.files import write_atomically
from maskwork.ops.cases import Cases
from maskwork.ops.selfcheck import OpShapes, find_problems
from maskwork.ops.triton.attention import trials
from maskwork.ops.triton.attention.candidates import CANDIDATES, DEFAULT, KINDS, offered
from maskwork.ops.triton.attention.timing import device_milliseconds

logger = logging.getLogger(__name__)

Times = dict[str, PositiveFloat]
"""Milliseconds, by candidate."""
_SLOWER_ON_HOPPER = ("triton_wide", "flash", "varlen")
"""They won no timing on an H100, where compiling and timing them only lengthens a first start."""
_TIMED_HEADS = 128
"""That is known for heads up to this size."""
_MARGIN = 0.03
"""A candidate must beat the default by this share. Less may be noise, and the choice is cached."""


@dataclass
class AttentionTuner:
    """Its two public methods give a candidate's name by kind of call. Every rank must call them."""

    device: torch.device
    dtype: torch.dtype
    shapes: OpShapes
    rows: int
    """Of a micro-batch."""
    collective: Collective
    _problems: dict[tuple[str, str], str | None] = field(default_factory=dict)

    def forced(self, name: str) -> dict[str, str]:
        """`name` for every kind of call that it computes, and the default for the others."""
        choice = {kind: name if name in self._offered(kind) else DEFAULT for kind in KINDS}
        kinds = [kind for kind in trials.kinds_in_training(self.shapes) if name in self._offered(kind)]
        if not kinds:
            raise UserError(f"train.attention={name} {self._needs(name)}. Change that, or set train.attention=auto.")
        for kind in kinds:
            if problem := self._problem_on_any_rank(kind, name):
                raise UserError(f"train.attention={name} fails its self-check: {problem}. Set train.attention=auto.")
            logger.info("Attention on %s: %s, as train.attention says.", KINDS[kind], name)
        return choice

    def fastest(self, gpu_name: str, timer: Callable[[Callable[[], None]], float] | None = None) -> dict[str, str]:
        """Kinds for which there is nothing to choose are left out."""
        choice = {}
        on_hopper = all(self.collective.gather(any(name in gpu_name for name in ("H100", "H200"))))
        for kind in trials.kinds_in_training(self.shapes):
            names = self._offered(kind)
            if on_hopper and self.shapes.head_size <= _TIMED_HEADS:
                names = [name for name in names if name not in _SLOWER_ON_HOPPER]
            if set(names) - {DEFAULT}:
                path = self._cache_file(kind, gpu_name)
                cached = _read(path)
                times = self._agreed_times(kind, names, cached, timer or device_milliseconds)
                if times != cached:
                    _write(path, times)
                if times:
                    choice[kind] = next(iter(times))
                    listed = ", ".join(f"{name} {time:.3g}" for name, time in times.items())
                    source = "from" if times == cached else "now in"
                    logger.info(
                        "Attention on %s: %s. Milliseconds a layer, %s %s: %s.",
                        KINDS[kind], choice[kind], source, path, listed,
                    )  # fmt: skip
        return choice

    def _offered(self, kind: str) -> list[str]:
        return offered(kind, self.dtype, self.shapes.head_size)

    def _needs(self, name: str) -> str:
        """Why a candidate is of no use to this model."""
        largest = CANDIDATES[name].largest_head
        if self.shapes.head_size > largest:
            return f"takes heads of at most {largest}, not {self.shapes.head_size}"
        if self.dtype.itemsize != 2:
            return "needs train.precision=bf16 or fp16"
        if None not in self.shapes.windows and "banded" not in CANDIDATES[name].kinds:
            return "takes no sliding window, and every layer of this model has one"
        return "needs model.dropout=0, and a family without relative positions"

    def _agreed_times(
        self, kind: str, names: list[str], cached: Times, timer: Callable[[Callable[[], None]], float]
    ) -> Times:
        """The winner comes first, and has passed the self-check on every rank in this start."""
        layer = functools.cache(lambda: trials.layer(kind, Cases(self.device, self.dtype), self.shapes, self.rows))

        def time_or_problem(name: str) -> float | str:
            try:
                attention = CANDIDATES[name].attention
                return self._problem(kind, name) or timer(trials.both_passes(attention, layer(), self.shapes))
            except Exception as error:  # A kernel that takes the small checks may refuse the real size.
                return f"{type(error).__name__}: {error}"

        by_rank = self.collective.gather({name: cached.get(name) or time_or_problem(name) for name in names})
        times = {}
        for name in names:
            outcomes = [outcome[name] for outcome in by_rank]
            if problem := _first_problem(outcomes):
                self._leave_out(kind, name, problem)
            else:
                times[name] = max(outcomes)
        ranking = sorted(times, key=lambda name: times[name] * (1 - _MARGIN * (name == DEFAULT)))
        while ranking and (problem := self._problem_on_any_rank(kind, ranking[0])):
            self._leave_out(kind, ranking.pop(0), problem)
        return {name: times[name] for name in ranking}

    def _problem(self, kind: str, name: str) -> str | None:
        """How a candidate fails the self-check on this rank."""
        if name != DEFAULT and (kind, name) not in self._problems:
            checks = trials.checks(kind, Cases(self.device, self.dtype), self.shapes)
            found = find_problems({"attention": CANDIDATES[name].attention}, checks)
            self._problems[kind, name] = found.get("attention")
        return self._problems.get((kind, name))

    def _problem_on_any_rank(self, kind: str, name: str) -> str | None:
        return _first_problem(self.collective.gather(self._problem(kind, name)))

    def _leave_out(self, kind: str, name: str, problem: str) -> None:
        if self.collective.rank == 0:
            logger.warning("Attention on %s cannot use %s: %s.", KINDS[kind], name, problem.rstrip("."))

    def _cache_file(self, kind: str, gpu_name: str) -> Path:
        """It lies beside Triton's compiled kernels, under a digest of all that a time depends on."""
        libraries = (torch.__version__, triton.__version__, torch.backends.cudnn.version())
        digest = hashlib.sha256(repr((kind, gpu_name, libraries, self.dtype, self.shapes, self.rows)).encode())
        for source in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(source.read_bytes())
        return Path(triton.knobs.cache.dir) / "maskwork" / f"attention-{digest.hexdigest()[:16]}.json"


def _first_problem(by_rank: list[object]) -> str | None:
    return next((f"on rank {rank}, {found}" for rank, found in enumerate(by_rank) if isinstance(found, str)), None)


def _read(path: Path) -> Times:
    try:
        return TypeAdapter(Times).validate_json(path.read_bytes())
    except FileNotFoundError:
        logger.info("Compiling and timing attention's kernels, for this model's first start on this GPU.")
    except (OSError, ValidationError):
        logger.warning("Cannot read %s, so attention's kernels are timed again.", path)
    return {}


def _write(path: Path, times: Times) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(times))
    except OSError as error:
        logger.warning("Cannot write %s: %s. The next start will time attention again.", path, error.strerror)
