"""Results go to standard output; progress, logs and errors go to standard error."""

import json
import logging
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer

from maskwork.launcher.arguments import input_path

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset's name.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of dotted keys.")]
ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", parser=input_path, help="A run folder, an exported folder or a Hugging Face name."),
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
    print(_printable(json.dumps(finite, ensure_ascii=not unicode) if as_json else text))


def print_log(line: str) -> None:
    """Write a line to standard error. A full disk or a lost terminal costs the line, and never the work."""
    with suppress(OSError, ValueError):
        print(_printable(line), file=sys.stderr, flush=True)


def flush_log() -> None:
    """Give up the lines that cannot be written, for which Python would replace the exit status with 120."""
    try:
        sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _printable(text: str) -> str:
    """Text from a user's files may hold control codes, which a terminal would obey. They are spelled as in JSON."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda code: f"\\u{ord(code[0]):04x}", text)


class _Handler(logging.Handler):
    """Looks standard error up for each line, because a progress bar replaces it to stay below the log."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print_log(label + self.format(record))


def start_logging() -> None:
    logger = logging.getLogger("maskwork")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
