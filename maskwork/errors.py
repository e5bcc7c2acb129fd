"""Mistakes that a user can mend, as opposed to faults of ours."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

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
