"""A run's history as curves of some hundred points each, in memory that does not grow with the run's length."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from maskwork.monitoring.spikes import SpikeFinder
from maskwork.runs.history import last_lines, read_history

_EVEN_BINS = 400
_EARLY_SHARE = 25
"""A bin is also at most this part of the steps before it, so that a logarithmic axis shows the start in detail."""
_FIGURES = ("loss", "valid_loss", "grad_norm", "lr", "speed")
_BY_PART = ("scores", "valid_loss_by_set", "loss_terms", "objective_loss", "source_loss")
BY_LAYER = {
    "layer_grad_norm": "Gradient norm",
    "layer_weight_norm": "Weight norm",
    "layer_max_activation": "Largest activation",
    "expert_load_max": "Busiest expert's load",
    "expert_load_min": "Idlest expert's load",
    "experts_starved": "Share of starved experts",
}
"""The fields that have a value for each layer, with their titles."""

Key = tuple[str, str]
"""A field of metrics.jsonl, and which of its parts, such as ("source_loss", "news") or ("loss", "")."""


class Reading(NamedTuple):
    value: float
    step: int


@dataclass(slots=True)
class Bin:
    """The sums and extremes of a figure over neighbouring steps."""

    number: int
    lowest: Reading
    highest: Reading
    count: int = 0
    steps: int = 0
    tokens: int = 0
    values: float = 0


@dataclass
class Curve:
    bins: list[Bin] = field(default_factory=list)
    first: Reading = field(init=False)
    last: Reading = field(init=False)

    def add(self, bin_number: int, step: int, tokens: int, value: float) -> None:
        self.last = reading = Reading(value, step)
        if not self.bins:
            self.first = reading
        if not self.bins or self.bins[-1].number != bin_number:
            self.bins.append(Bin(bin_number, reading, reading))
        into = self.bins[-1]
        into.count += 1
        into.steps += step
        into.tokens += tokens
        into.values += value
        if value < into.lowest.value:
            into.lowest = reading
        elif value > into.highest.value:
            into.highest = reading

    @property
    def lowest(self) -> Reading:
        return min(each.lowest for each in self.bins)

    @property
    def highest(self) -> Reading:
        return max((each.highest for each in self.bins), key=lambda reading: reading.value)

    @property
    def median(self) -> float:
        """Each step counts with the mean of its bin."""
        below, half = 0, sum(each.count for each in self.bins) / 2
        for each in sorted(self.bins, key=lambda each: each.values / each.count):
            if (below := below + each.count) >= half:
                break
        return each.values / each.count


class History:
    """One pass over a metrics.jsonl."""

    def __init__(self, path: Path) -> None:
        curves, finder = defaultdict[Key, Curve](Curve), SpikeFinder()
        self.step = self.tokens = self.skipped = 0
        self.recent_losses = deque[float](maxlen=20)
        self.phase_starts: list[tuple[int, int]] = []
        """The step and the tokens after which each later phase has begun."""
        widest = max((line["step"] for line in last_lines(path, 1)), default=0) // _EVEN_BINS
        bin_number, bin_end, phase = 0, 0, None
        for line, _ in read_history(path):
            if phase is None:  # The first line also has the figures of step 0.
                for key, value in _figures(line, "first_"):
                    curves[key].add(0, 0, 0, value)
            elif line.get("phase", 1) != phase:
                self.phase_starts.append((self.step, self.tokens))
                bin_end = 0
            self.step, phase = line["step"], line.get("phase", 1)
            self.tokens = line.get("total_tokens", self.tokens + line["tokens"])
            if self.step >= bin_end:
                bin_number, bin_end = bin_number + 1, self.step + min(widest, self.step // _EARLY_SHARE)
            line["speed"] = line["tokens"] / line["step_seconds"] if line["step_seconds"] else None
            for key, value in _figures(line):
                curves[key].add(bin_number, self.step, self.tokens, value)
            finder.add(line, self.tokens)
            self.skipped += bool(line.get("skipped"))
            if line.get("loss") is not None:
                self.recent_losses.append(line["loss"])
        self.curves, self.spikes = dict(curves), finder.spikes


def _figures(line: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[Key, float]]:
    for name in _FIGURES:
        if (value := line.get(prefix + name)) is not None:
            yield (name, ""), value
    for name in (*_BY_PART, *BY_LAYER):
        for part, value in line.get(prefix + name, {}).items():
            if value is not None:
                yield (name, part), value
