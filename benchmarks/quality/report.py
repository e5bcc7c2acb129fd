"""The study's tables and curves."""

import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.quality.downstream import STARTS
from benchmarks.quality.plan import BASELINES, PUBLISHED, RECIPES

TITLES = {name: recipe.title for name, recipe in RECIPES.items()}
TITLES |= {f"{family}-trainer": f"{recipe.title}, in the Trainer" for family, recipe in BASELINES.items()}
TITLES |= {f"{family}-same": f"{recipe.title}, the Trainer's recipe here" for family, recipe in BASELINES.items()}

Run = dict[str, Any]
Table = list[dict[str, str]]


def seconds_to(loss: float, run: Run) -> tuple[str, float] | None:
    """When a run's curve first reaches a loss, between its two nearest points. By its first point, that is a bound."""
    points = list(zip(run["seconds"], run["losses"], strict=True))
    if points[0][1] <= loss:
        return "at most ", points[0][0]
    for (start, above), (end, below) in pairwise(points):
        if below <= loss:
            return "", start + (end - start) * (above - loss) / (above - below)
    return None


def headline(runs: dict[str, Run]) -> Table:
    """The gain in time to the Trainer's last loss is the product of one from speed and one from the recipe."""
    rows = []
    for family, recipe in BASELINES.items():
        theirs, same = runs[f"{family}-trainer"], runs[f"{family}-same"]
        loss, seconds, same_seconds = theirs["losses"][-1], theirs["seconds"][-1], same["seconds"][-1]
        row = {
            "Model": recipe.title,
            "The Trainer": f"{loss:.3f} in {seconds:.0f} s",
            "Its recipe and steps here": f"{same['losses'][-1]:.3f} in {same_seconds:.0f} s",
            "Our recipe, to the Trainer's loss": "not reached",
            "From speed": f"{seconds / same_seconds:.1f}x",
        }
        if reached := seconds_to(loss, runs[family]):
            bound, ours = reached
            row["Our recipe, to the Trainer's loss"] = f"{bound}{ours:.0f} s"
            for title, slower in (("From the recipe", same_seconds), ("In all", seconds)):
                row[title] = f"{'at least ' * bool(bound)}{slower / ours:.1f}x"
        rows.append(row)
    return rows


def quality(runs: dict[str, Run]) -> Table:
    """Held-out losses compare only under one objective."""
    return [
        {
            "Model": title,
            "Parameters": f"{run['parameters'] / 1e6:.2f}M",
            "Seconds": f"{run['seconds'][-1]:.0f}",
            "Tokens": f"{run['tokens'][-1] / 1e6:.1f}M",
            "Held-out loss": f"{run['losses'][-1]:.3f} (`{run['objective']}`)",
            "Bits per byte": f"{run['bits_per_byte']:.3f}" if run["bits_per_byte"] else "",
            "BLiMP": f"{run['blimp']:.1f}",
        }
        for name, title in TITLES.items()
        for run in [runs[name]]
    ]


def fine_tuning(sentiment: dict[tuple[str, str], Run], translation: dict[str, list[float]]) -> Table:
    def spread(scores: list[float]) -> str:
        return f"{statistics.fmean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})"

    rows = []
    for name, title in (TITLES | {"published": f"`{PUBLISHED}`"}).items():
        if results := {start: sentiment[name, start] for start in STARTS if (name, start) in sentiment}:
            probe = results["pretrained"]["probe"]
            rows.append(
                {"Model": title, "Score": "SST-2 accuracy"}
                | {start.title(): f"{spread(each['scores'])} at {each['rate']:g}" for start, each in results.items()}
                | {"Frozen: random, pretrained": f"{probe['random']:.1f}, {probe['pretrained']:.1f}"}
                | {"Tokens alone": f"{probe['bag of tokens']:.1f}"}
            )
    return [*rows, {"Model": "T5", "Score": "Multi30k BLEU"} | {s.title(): spread(translation[s]) for s in STARTS}]


def domains(runs: dict[str, Run], reviews: float) -> Table:
    texts = {"Held-out novels": runs["llama"]["bits_per_byte"], "SST-2's reviews": reviews}
    return [{"Text": text, "The causal Llama's bits per byte": f"{bits:.2f}"} for text, bits in texts.items()]


def plot(runs: dict[str, Run], out: Path) -> None:
    """Against time, and against tokens, where only the recipe counts."""
    from matplotlib.figure import Figure

    groups = [[family, f"{family}-same", f"{family}-trainer"] for family in BASELINES]
    groups.append([name for name in RECIPES if name not in BASELINES])
    figure = Figure(figsize=(4 * len(groups), 6), layout="constrained")
    for (by_time, by_tokens), names in zip(figure.subplots(2, len(groups), sharey="col").T, groups, strict=True):
        for name in names:
            by_time.plot(runs[name]["seconds"], runs[name]["losses"], ".-", label=TITLES[name])
            by_tokens.plot([tokens / 1e6 for tokens in runs[name]["tokens"]], runs[name]["losses"], ".-")
        label = "held-out loss" if names[0] in BASELINES else "loss under its own objective"
        by_time.set(xlabel="seconds on one core", ylabel=label, xlim=(0, None))
        by_tokens.set(xlabel="millions of tokens", xlim=(0, None))
        by_time.legend(frameon=False, fontsize="small")
    figure.savefig(out, dpi=90)
