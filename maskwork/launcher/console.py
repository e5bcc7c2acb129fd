"""Results go to standard output; progress, logs and errors go to standard error."""

import json
import logging
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset's name.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of dotted keys.")]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, an exported folder or a Hugging Face name.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def _known_encoding(name: str | None) -> str | None:
    if name is not None:
        from maskwork.data_pipeline.readers import ReadOptions

        ReadOptions(encoding=name)  # It refuses an unknown name.
    return name


EncodingOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", callback=_known_encoding, help="The encoding of files that are not valid Unicode."),
]


def print_result(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    """JSON has no NaN or infinity, so such a number is printed as null."""
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda name: None)) if as_json else text)


class _Handler(logging.Handler):
    """Looks standard error up for each line, because a progress bar replaces it to stay below the log."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(label + self.format(record), file=sys.stderr, flush=True)


def start_logging() -> None:
    logger = logging.getLogger("maskwork")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
