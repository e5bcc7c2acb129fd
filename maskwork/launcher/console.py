"""Results go to standard output; progress, logs and errors go to standard error."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from typing import Annotated, Any, TextIO

import typer

from maskwork.io.log import StderrHandler, printable
from maskwork.launcher.arguments import input_path

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, a preset's name, or the first KEY=VALUE.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of dotted keys.")]
ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", parser=input_path, help="A run or an export, as a folder or URL; or a hub name."),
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
    finite = json.loads(json.dumps(result), parse_constant=lambda name: None)
    unicode = str(sys.stdout.encoding).lower().startswith("utf")
    print(printable(json.dumps(finite, ensure_ascii=not unicode) if as_json else text))


def counted(number: int, noun: str) -> str:
    """Such as "1 shard" or "2,048 shards"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def flush_log() -> None:
    """Give up the lines that cannot be written, for which Python would replace the exit status with 120."""
    try:
        sys.stderr.flush()
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Send what a broken stream holds, and all that follows, to nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def start_logging() -> None:
    logger = logging.getLogger("maskwork")
    logger.handlers = [StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
