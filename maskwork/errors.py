"""Mistakes that a user can fix, as opposed to faults of ours."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType

USER_ERROR = 2
RUN_FAILED = 4
UNAVAILABLE = 5


class RunFailed(Exception):
    """A run cannot continue, and a restart would not help. The command line exits 4."""


class UserError(Exception):
    """Bad input or settings. The message names the cause and the fix; the command line exits 2."""


class BadValue(UserError, ValueError):
    """A value that cannot be used. Whoever knows its key or its option adds that to the message."""


class AnotherRun(UserError):
    """`out` holds a run that the command does not continue. The message tells the user to choose another `out`."""


class Unavailable(UserError):
    """A store or the hub has failed in a way that may pass. The command line exits 5, which is restarted.

    It is a `UserError` so that the ranks end as cleanly as after a mistake: together, saved, and without a traceback.
    """


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, the one that it was raised from, and so on."""
    while error:
        yield error
        error = error.__cause__


def may_pass(error: BaseException) -> bool:
    """Whether the same command may succeed later. A message that wraps another must be raised `from` it."""
    return any(isinstance(cause, Unavailable) for cause in causes(error))


def exit_status(error: UserError | RunFailed) -> int:
    return RUN_FAILED if isinstance(error, RunFailed) else UNAVAILABLE if may_pass(error) else USER_ERROR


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
