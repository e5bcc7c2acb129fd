"""The study's tables and curves."""

import statistics
from itertools import pairwise
from pathlib import Path

from benchmarks.quality.downstream import STARTS
from benchmarks.quality.jobs import Race, Uses, mean_of
from benchmarks.quality.pretraining import Run
from benchmarks.quality.recipes import OTHERS, PUBLISHED, SPEEDRUNS

TITLES = {kind: f"`{preset}`" for kind, preset in SPEEDRUNS.items()}
TITLES |= {f"{kind}-trainer": f"The Trainer's {kind}" for kind in SPEEDRUNS} | OTHERS | {"published": f"`{PUBLISHED}`"}

Table = list[dict[str, str]]


def seconds_to(loss: float, run: Run) -> float | None:
    """When a run's curve first reaches a loss, between its two nearest points; or at its first point, if by then."""
    points: list[tuple[float, float]] = list(zip(run["seconds"], run["losses"], strict=True))
    if points[0][1] <= loss:
        return points[0][0]
    for (start, above), (end, below) in pairwise(points):
        if below <= loss:
            return start + (end - start) * (above - loss) / (above - below)
    return None


def headline(races: dict[str, Race]) -> Table:
    """The gain in time to the Trainer's last loss is the product of one from speed and one from the recipe."""
    rows = []
    for kind, race in races.items():
        theirs, ours = _trainer(race), mean_of(race.speedruns)
        seconds, same_seconds = theirs["seconds"][-1], race.same["seconds"][-1]
        row = {
            "Model": kind,
            "The Trainer": f"{_ending(theirs)} ({_last_losses(race.trainer)})",
            "Its recipe here": _ending(race.same),
            "The speedrun": f"{_ending(ours)} ({_last_losses(race.speedruns)})",
            "To the Trainer's loss": "not reached",
            "From speed": f"{seconds / same_seconds:.2f}x",
        }
        if reached := seconds_to(theirs["losses"][-1], ours):
            row["To the Trainer's loss"] = f"{reached:.1f} s"
            row |= {"From the recipe": f"{same_seconds / reached:.2f}x", "In all": f"{seconds / reached:.2f}x"}
        rows.append(row)
    return rows


def rates(races: dict[str, Race]) -> Table:
    return [
        {"The Trainer's rate": kind} | {f"{rate:g}": f"{loss:.3f}" for rate, loss in race.search.items()}
        for kind, race in races.items()
    ]


def changes(races: dict[str, Race]) -> Table:
    """What undoing each choice adds to the mean loss of the speedrun's seeds, and to their time."""
    rows: dict[str, dict[str, str]] = {}
    for kind, race in races.items():
        ours = mean_of(race.speedruns)
        for title, run in race.changes.items():
            loss, time = run["losses"][-1] - ours["losses"][-1], run["seconds"][-1] / ours["seconds"][-1] - 1
            rows.setdefault(title, {"Undone": title})[kind] = f"{loss:+.3f} ({time:+.0%})"
    return list(rows.values())


def uses(results: Uses) -> Table:
    def spread(scores: list[float]) -> str:
        return f"{statistics.fmean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})"

    rows = {name: {"Model": title} for name, title in TITLES.items()}
    for name, scores in results.zero_shot.items():
        text = scores["text"]
        rows[name] |= {"Own loss": f"{text['loss']:.3f} (`{text['objective']}`)", "BLiMP": f"{scores['blimp']:.1f}"}
    for (name, start), each in results.sentiment.items():
        rows[name][f"SST-2, {start}"] = f"{spread(each['scores'])} at {each['rate']:g}"
        if probe := each.get("probe"):
            rows[name]["Frozen: random, pretrained"] = f"{probe['random']:.1f}, {probe['pretrained']:.1f}"
            rows[name]["Tokens alone"] = f"{probe['bag of tokens']:.1f}"
    return [*rows.values(), {"Model": "T5"} | {f"BLEU, {s}": spread(results.translation[s]) for s in STARTS}]


def plot(races: dict[str, Race], out: Path) -> None:
    """Against time, and against tokens, where only the recipe counts."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    columns = figure.subplots(2, len(races), sharey="col").T
    for (by_time, by_tokens), (kind, race) in zip(columns, races.items(), strict=True):
        theirs, ours = _trainer(race), mean_of(race.speedruns)
        for label, run in {"the speedrun": ours, "the Trainer's recipe here": race.same, "the Trainer": theirs}.items():
            by_time.plot(run["seconds"], run["losses"], ".-", label=label)
            by_tokens.plot([tokens / 1e6 for tokens in run["tokens"]], run["losses"], ".-")
        for axes in (by_time, by_tokens):
            axes.axhline(theirs["losses"][-1], color="grey", linestyle=":")
        limits = (min(ours["losses"][-1], theirs["losses"][-1]) - 0.1, theirs["losses"][0] + 0.1)
        by_time.set(title=kind, xlabel="seconds", ylabel="held-out loss", xlim=(0, None), ylim=limits)
        by_tokens.set(xlabel="millions of tokens", ylabel="held-out loss", xlim=(0, None))
        by_time.legend(frameon=False, fontsize="small")
    figure.savefig(out, dpi=90)


def _trainer(race: Race) -> Run:
    """The mean loss of its seeds, and the time of the one that ran beside ours."""
    return mean_of(race.trainer) | {"seconds": race.trainer[-1]["seconds"]}


def _ending(run: Run) -> str:
    return f"{run['losses'][-1]:.3f} in {run['seconds'][-1]:.0f} s"


def _last_losses(runs: list[Run]) -> str:
    return ", ".join(f"{run['losses'][-1]:.3f}" for run in runs)
