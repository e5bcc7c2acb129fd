"""Counts and paths on the command line. They are read as the same values are in settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from maskwork.tasks.commands.jobs import result_path


def count_option(*names: str, least: int | None = 1, most: int | None = None, **details: Any) -> Any:
    """A `typer.Option` for a whole number, which may be written as 1e5 or 10k."""

    def count(text: str | int) -> int:
        from maskwork.config.values import parse_count

        with _as_bad_parameter():
            number = parse_count(str(text))
        if least is not None and number < least:
            raise typer.BadParameter(f"It must be at least {least}, not {text}.")
        if most is not None and number > most:
            raise typer.BadParameter(f"It must be at most {most:,}, not {text}.")
        return number

    return typer.Option(*names, parser=count, metavar="N", **details)


def input_path(text: str) -> str:
    """The parser of a path, URL or name to read. A shell leaves the `~` of `--data=~/file` alone."""
    from maskwork.config.values import expand_path

    with _as_bad_parameter():
        return expand_path(text)


def local_path(text: str) -> Path:
    """The parser of a path that cannot be a URL."""
    from maskwork.config import values

    with _as_bad_parameter():
        return values.local_path(text)


def folder_or_url(text: str) -> Path | str:
    """The parser of a folder to write, which may be in an object store."""
    from maskwork.config import values

    with _as_bad_parameter():
        return values.folder_or_url(text)


def result_file(text: str) -> Path:
    """The parser of a file that a command writes or replaces."""
    with _as_bad_parameter():
        return result_path(text)


@contextmanager
def _as_bad_parameter() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
