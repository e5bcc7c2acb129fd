"""Counts, durations and paths as people write them. Settings and the arguments of commands are both read here.

Each function raises `ValueError` with a sentence for the user.
"""

import math
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat

from maskwork.config.urls import conceal, has_password, is_url
from maskwork.errors import BadValue

_NUMBER = r"(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?"
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNIT = rf"({_NUMBER}) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) ?"
# Slurm's forms: MM:SS, HH:MM:SS and D-HH:MM:SS.
_CLOCK = r"(?:(?:(\d+)-)?(\d+):)?(\d+):([0-5]\d(?:\.\d*)?)"
_STORES = ("s3", "gs", "gcs", "az", "abfs", "file")
_VARIABLE = r"\$\{?[A-Za-z_]\w*\}?"


def parse_count(text: str) -> int:
    """A whole number, written as 100000, 1e5, 100_000, 10k, 2M, 300B or 1.7T."""
    match = re.fullmatch(rf"([-+]?{_NUMBER})([kmbt]?)", text.strip().lower())
    number = Decimal(match[1]) * _MULTIPLES[match[2]] if match else None
    if number is None or number != number.to_integral_value():
        raise ValueError(f"{text!r:.80} is not a whole number. Write one such as 100000, 1e5 or 100k.")
    if (written := text.strip()).endswith("m"):
        raise ValueError(f"This is a count, not minutes. For millions, write {written[:-1]}M.")
    return int(number)


def parse_duration(text: str) -> float:
    """Seconds, written as 90, 90s, 30m, 1h30m, 2d, 04:00:00 or 1-12:00:00."""
    written = text.strip().lower()
    if re.fullmatch(rf"[-+]?{_NUMBER}", written):
        return float(written)
    if clock := re.fullmatch(_CLOCK, written):
        return sum(float(part or 0) * unit for part, unit in zip(clock.groups(), _SECONDS.values(), strict=True))
    if written and not re.sub(_WITH_UNIT, "", written):
        return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_WITH_UNIT, written))
    raise ValueError(f"{text!r:.80} is not a duration. Write seconds, or one such as 30m, 4h or 04:00:00.")


_DURATION = BeforeValidator(lambda value: parse_duration(value) if isinstance(value, str) else value)
Seconds = Annotated[NonNegativeFloat, _DURATION]
PositiveSeconds = Annotated[PositiveFloat, _DURATION]


def _steps_or_share(value: object) -> object:
    if isinstance(value, str) and (percent := re.fullmatch(rf"({_NUMBER}) ?%", value)):
        if (share := Decimal(percent[1]) / 100) >= 1:
            raise ValueError(f"A share of the run must be below 100%, not {value:.80}. Give a number of steps.")
        return float(share) or 0
    if isinstance(value, str):
        value = float(value) if re.fullmatch(_NUMBER, value) else parse_count(value)
    if not isinstance(value, int | float) or not 0 <= value < math.inf or (value > 1 and value % 1):
        raise ValueError(f"Give a whole number of steps, or a share of the run below 1, not {value!r:.80}.")
    return value if 0 < value < 1 else int(value)


def _not_one_point_zero(value: object) -> object:
    if isinstance(value, float | str) and re.fullmatch(r"1\.0*", str(value)):
        raise ValueError("1.0 could be one step or the whole run. Write 1, or the run's number of steps.")
    return value


StepsOrShare = Annotated[int | float, BeforeValidator(_steps_or_share)]
DecaySteps = Annotated[StepsOrShare, BeforeValidator(_not_one_point_zero)]
"""A decay may well take the whole run, which a warm-up never does."""


def expand_path(location: str | Path) -> str:
    """A path or URL as it enters: with `~` and `$NAME` replaced as a shell would, and without a URL's secrets.

    An empty one, as an unset variable gives, would stand for the working folder, or with a slash for the root.
    """
    if location == Path():
        raise BadValue('The path is empty, as Path("") and Path(".") both are. For the working folder, write ".".')
    path = str(location)
    if "://" not in path:
        if (first := re.match(rf"{_VARIABLE}(?=/|$)", path)) and not os.path.expandvars(first[0]).strip():
            raise BadValue(f"The path is empty, or begins at the root, because {first[0]} is empty.")
        path = os.path.expandvars(os.path.expanduser(path))  # noqa: PTH111
    if not re.sub(r"^\w+://", "", path).strip():
        raise BadValue('The path is empty. For the working folder, write ".".')
    return conceal(path.strip() if is_url(path.strip()) else path)


def local_path(location: str | Path) -> Path:
    """A file or folder that must be on this machine's file systems, such as one to write."""
    path = expand_path(location)
    # One slash is enough, because `Path` makes "s3:/bucket" of "s3://bucket".
    if url := re.match(r"([a-zA-Z][\w+.-]*):/", path):
        raise ValueError(f"This must be a local path, not a URL ({url[1]}://...).")
    if not Path(path).exists() and (unknown := re.search(rf"^~[\w.-]+(?=/)|{_VARIABLE}", path)):
        raise ValueError(f"{unknown[0]} in {path} is not defined here. Write the path out.")
    return Path(path)


def store_url(url: str) -> str:
    """The URL of a folder in a store that can be listed and written. Runs record it, so it may hold no secret."""
    scheme, _, path = url.partition("://")
    if "?" in url or has_password(url):
        raise ValueError("The URL of a store takes no password or query. Its client reads those from the environment.")
    if scheme.lower() not in _STORES or not path.strip("/") or (scheme.lower() == "file" and path[0] != "/"):
        raise ValueError(
            f"{url} is not a folder in an object store. Write a URL such as s3://bucket/run, gs://bucket/run, "
            "az://container/run or file:///mnt/disk/run."
        )
    if mark := re.search(rf"[*\[\]]|::|{_VARIABLE}", path):
        raise ValueError(f"{url} has '{mark[0]}' in it. Write the folder's name out.")
    return url.rstrip("/")


def folder_or_url(location: str | Path) -> Path | str:
    """A folder to write: a local path, or as a string the URL of one in a store."""
    return store_url(location) if isinstance(location, str) and re.search(r"://\S", location) else local_path(location)
