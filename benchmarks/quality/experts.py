"""A model with experts beside its dense twin, at equal FLOPs a token: held-out loss, CPU time and loads."""

import argparse
import resource
import tempfile
from pathlib import Path

from benchmarks.common import history, maskwork, print_table
from maskwork.config import read_settings
from maskwork.models import build_model
from maskwork.planning.layout import workload
from tests.recipes import config_of


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(name: str, run: Path, settings: list[str]) -> dict[str, object]:
    started = cpu_seconds()
    maskwork("train", "moe-tiny", f"out={run}", *settings)
    seconds, lines, config = cpu_seconds() - started, history(run), config_of(read_settings(run / "config.yaml"))
    model, work = build_model(config.model), workload(config)
    row: dict[str, object] = {
        "Model": name,
        "Seed": config.seed,
        "Parameters": f"{sum(spec.size for spec in model.params.specs.values()):,}",
        "Forward FLOPs a token": f"{sum(layer.cost(work).flops for layer in model.layers) / work.length:,.0f}",
        "Tokens": f"{lines[-1]['total_tokens']:,}",
        "Held-out loss": f"{lines[-1]['valid_loss']:.3f}",
        "CPU seconds": f"{seconds:.0f}",
    }
    if config.model.expert_count:  # The extremes over layers and steps, in units of an even share.
        for title, part in (("Load, any step", lines), ("Load, second half", lines[len(lines) // 2 :])):
            least = min(min(line["expert_load_min"].values()) for line in part)
            row[title] = f"{least:.2f} to {max(max(line['expert_load_max'].values()) for line in part):.2f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="files to train on")
    parser.add_argument("settings", nargs="*", help="KEY=VALUE, for another size than moe-tiny's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        settings = [f"data.train={folder / 'corpus'}", "batch.global_size=32", "train.steps=1000", "monitoring.port=0"]
        settings += ["train.valid_every=1000000", "train.valid_batches=48", *options.settings]
        given = read_settings("moe-tiny", [*settings, "out=unused"])
        if not (folder / "corpus").exists():
            size = given["data"]["vocab_size"]
            maskwork("data", "prepare", options.text, "--out", folder / "corpus", "--vocab-size", size)
        model = config_of(given).model
        # A gated network has three products for each inner channel, and the router one for each expert.
        ffn = round(model.experts_per_token * model.expert_inner + model.experts / 3)
        for seed in options.seeds:
            for name, own in (("experts", []), ("dense", ["model.experts=0", f"model.ffn={ffn}"])):
                rows.append(measure(name, folder / f"{name}-{seed}", [*settings, *own, f"seed={seed}"]))
    print_table(rows)


if __name__ == "__main__":
    main()
