"""Commands on a saved model."""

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
