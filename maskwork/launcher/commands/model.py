"""Commands on a saved model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from maskwork.launcher.console import JsonOption, ModelArgument, print_result


def export(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    as_json: JsonOption = False,
) -> None:
    """Write a folder that stock transformers opens; for ELMo, options.json and weights.hdf5."""
    from maskwork.checkpoint.exporting import export_model
    from maskwork.checkpoint.saved_model import open_model

    export_model(open_model(model), out)
    print_result({"out": str(out)}, f"Exported {model} to {out}.", as_json)


def align(
    model: ModelArgument,
    steps: Annotated[int, typer.Option(min=1, help="Training steps to compare.")] = 100,
    as_json: JsonOption = False,
) -> None:
    """Compare a model with transformers, from its names to its training. Exits 1 if they differ."""
    from maskwork.alignment import checks
    from maskwork.checkpoint.saved_model import open_model

    results = []
    for check in checks.align(open_model(model), steps):
        results.append(asdict(check) | {"difference": min(check.difference, 1e300), "passed": check.passed})
        if not as_json:
            verdict = "ok" if check.passed else "FAILED"
            print(
                f"{check.name:<22}{check.difference:<10.2g}limit {check.tolerance:<8g}{verdict:<8}{check.where}".rstrip(),
                flush=True,
            )
    passed = all(result["passed"] for result in results)
    print_result(
        {"passed": passed, "checks": results},
        f"{model} {'is' if passed else 'is NOT'} aligned with transformers.",
        as_json,
    )
    raise typer.Exit(0 if passed else 1)
