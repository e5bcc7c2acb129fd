"""Finding a run's spikes in one pass over its history.

A figure spikes when it rises above its level much further than it usually does. The level is the median of the last
few steps, so a trend is no spike, and the usual rise is measured on the run itself, so a noisy run has a higher bar.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

_LEVEL_STEPS, _NOISE_STEPS, _FEWEST_STEPS = 11, 100, 20
_DEVIATIONS = 5.5 * 1.4826
"""The bar in median absolute deviations, 1.4826 of which make a standard deviation."""
_TAIL = 2.4
"""Noise may have a long tail, so a spike is also this many times the third highest of the recent rises."""
_LEAST_RISE = {"loss": math.log(1.015), "grad_norm": math.log(3), "row": math.log(1.1)}
_FLOOR = {"loss": 1.0, "grad_norm": 1e-12, "row": 1.0}
"""Added before the logarithm. A loss near zero that doubles has not spiked."""
_CONTINUING = 0.5
"""The share of that rise by which a spike goes on, or by which a source confirms it."""
_GAP = 3
"""Spikes that are no further apart are one."""
LONGEST = 100
"""After so many steps, a figure that has not come back has a new level."""


class Peak(NamedTuple):
    """A figure's highest value in a spike, which is infinite if it was not finite."""

    value: float
    usual: float | None
    step: int
    tokens: int


@dataclass
class Spike:
    """Steps `first` to `last`."""

    first: int
    last: int
    peaks: dict[str, Peak] = field(default_factory=dict)
    """For each of "loss" and "grad_norm" that has spiked."""
    skipped: list[tuple[int, int]] = field(default_factory=list)
    """The step and the tokens of each update in it that was not applied."""

    @property
    def height(self) -> float:
        """For ranking: the most that a figure rose, in units of the least that counts."""
        rises = (
            math.log(peak.value / peak.usual) / _LEAST_RISE[name] if peak.usual else math.inf
            for name, peak in self.peaks.items()
        )
        return max(rises, default=0)


class _Baseline:
    """The recent ordinary values of one figure, as logarithms."""

    def __init__(self, name: str) -> None:
        self._least, self._floor = _LEAST_RISE[name], _FLOOR[name]
        self._values, self._rises = deque[float](maxlen=_LEVEL_STEPS), deque[float](maxlen=_NOISE_STEPS)

    @property
    def usual(self) -> float | None:
        return math.exp(median(self._values)) - self._floor if self._values else None

    def is_exceeded(self, value: float, share: float) -> bool:
        """Whether this has risen by such a share of what makes a spike."""
        _, rise = self._measured(value)
        return value == math.inf or (rise > share * self._least and rise > share * self._bar())

    def add(self, value: float) -> None:
        logarithm, rise = self._measured(value)
        self._values.append(logarithm)
        self._rises.append(rise)

    def _measured(self, value: float) -> tuple[float, float]:
        logarithm = math.log(max(0, value) + self._floor)
        return logarithm, logarithm - median(self._values or [logarithm])

    def _bar(self) -> float:
        if len(self._rises) < _FEWEST_STEPS:
            return math.inf
        rises = sorted(self._rises)
        middle = median(rises)
        return max(_DEVIATIONS * median(abs(rise - middle) for rise in rises), _TAIL * rises[-3])


class HardRows(NamedTuple):
    """Neighbouring steps that each had a row with a far higher loss than a step's highest usually is."""

    first: int
    last: int
    loss: float
    usual: float


def hard_rows(highest: Iterable[tuple[int, float, bool]]) -> Iterator[HardRows]:
    """From each step's number, its highest loss of a row, and whether a job or a phase begins with it.

    One bad document fills one row, which seldom moves a large batch's mean. But sound text has such rows too.
    """
    baseline, found = _Baseline("row"), None
    for step, loss, begins in highest:
        if begins or (found and step - found.first >= LONGEST):
            baseline = _Baseline("row")
        if found and (step > found.last + 1 or not baseline.usual):
            yield found
            found = None
        if (usual := baseline.usual) and baseline.is_exceeded(loss, _CONTINUING if found else 1):
            found = (
                found._replace(last=step, loss=max(loss, found.loss)) if found else HardRows(step, step, loss, usual)
            )
        else:
            baseline.add(loss)
    if found:
        yield found


class SpikeFinder:
    """Takes each line of metrics.jsonl in turn. No phase is compared with the one before."""

    def __init__(self) -> None:
        self.spikes: list[Spike] = []
        self._phase: int | None = None
        self._open: Spike | None = None
        """The latest, while it may go on."""
        self._begin_again()

    def add(self, line: Mapping[str, Any], tokens: int) -> None:
        step, phase = line["step"], line.get("phase", 1)
        if phase != self._phase or (self._open and step - self._open.first >= LONGEST):
            self._phase = phase
            self._begin_again()
        if self._open and step - self._open.last > _GAP:
            self._open = None
        # fp16 finds its loss scale by overflowing now and then.
        overflowed = line.get("skipped") and line.get("loss_scale") and line.get("grad_norm") is None
        peaks = self._peaks(line, ("loss",) if overflowed else ("loss", "grad_norm"), tokens)
        if not (peaks or (line.get("skipped") and not overflowed)):
            return
        if not (spike := self._open):
            self.spikes.append(spike := Spike(step, step))
        self._open, spike.last = spike, step
        spike.peaks |= {name: peak for name, peak in peaks.items() if peak.value > spike.peaks.get(name, (0,))[0]}
        spike.skipped += [(step, tokens)] if line.get("skipped") else []

    def _begin_again(self) -> None:
        self._open = None
        self._baselines: dict[tuple[str, ...], _Baseline] = {}
        self._parts = defaultdict[tuple[str, str], deque[float]](lambda: deque(maxlen=_NOISE_STEPS))
        """The recent losses of each source and objective."""

    def _peaks(self, line: Mapping[str, Any], names: Iterable[str], tokens: int) -> dict[str, Peak]:
        """Of those figures that spike at this step. The others join their baselines."""
        parts = {kind: line.get(kind, {}) for kind in ("source_loss", "objective_loss")}
        # A step that has only one source, or one objective, is compared with others that had only that one.
        alone = [next(iter(losses)) if len(losses) == 1 else "" for losses in parts.values()]
        share = _CONTINUING if self._open and line["step"] == self._open.last + 1 else 1
        peaks = {}
        for name in filter(line.__contains__, names):
            if (baseline := self._baselines.get(key := (name, *alone))) is None:
                baseline = self._baselines[key] = _Baseline(name)
            value = math.inf if line[name] is None else line[name]
            if baseline.is_exceeded(value, share) and not (name == "loss" and self._drew_hard_parts(value, parts)):
                peaks[name] = Peak(value, baseline.usual, line["step"], tokens)
            else:
                baseline.add(value)
        for kind, losses in parts.items() if "loss" not in peaks else ():
            for part, loss in losses.items():
                self._parts[kind, part].append(loss or 0)
        return peaks

    def _drew_hard_parts(self, loss: float, parts: Mapping[str, Mapping[str, float | None]]) -> bool:
        """Whether the step's loss is high only by its mix: each source, or each objective, had its usual one."""
        mixed = ((kind, losses) for kind, losses in parts.items() if len(losses) > 1 and loss < math.inf)
        return any(not any(self._has_risen(kind, *each) for each in losses.items()) for kind, losses in mixed)

    def _has_risen(self, kind: str, part: str, loss: float | None) -> bool:
        baseline = _Baseline("loss")
        for earlier in self._parts[kind, part]:
            baseline.add(earlier)
        return loss is None or baseline.is_exceeded(loss, _CONTINUING)
