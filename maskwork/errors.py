"""Mistakes that a user can mend, as opposed to faults of ours."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

USER_ERROR = 2
RUN_FAILED = 4


class RunFailed(Exception):
    """A run cannot go on, and a restart would not help. The command line exits 4."""


class UserError(Exception):
    """Bad input or settings. The message names the cause and the fix; the command line exits 2."""


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"Did you mean '{prefix}{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the '{module}' package. In the maskwork checkout, run: pip install '.[{extra}]'"
        ) from error


def import_users_code(path: str, kind: str) -> Any:
    """The objective or family that the user named as `module:name`. Never pass a name that was read from a run."""
    # `python -m maskwork` finds modules in the working folder, so `maskwork` does too.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module, _, name = path.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the {kind} {path}: {error}. Write it as package.module:name.") from error
    except SystemExit as error:
        raise UserError(f"Cannot import the {kind} {path}: its module calls sys.exit({error.code!r}).") from error
