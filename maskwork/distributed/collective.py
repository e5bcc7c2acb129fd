"""Collectives of Python objects on the host, by which the ranks also fail as one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from maskwork.errors import AnotherRun, Unavailable, UserError, may_pass

Result = TypeVar("Result")


class ReportedElsewhere(UserError):
    """A mistake that rank 0 raises too, and reports for all."""


class _UnavailableElsewhere(ReportedElsewhere, Unavailable):
    """The same for a failure that may pass."""


class _AnotherRunElsewhere(ReportedElsewhere, AnotherRun):
    """The same for a command that is not its folder's run."""


_ELSEWHERE = {UserError: ReportedElsewhere, Unavailable: _UnavailableElsewhere, AnotherRun: _AnotherRunElsewhere}


class _Problem(NamedTuple):
    """A `UserError` on its way to the other processes."""

    message: str
    kind: type[UserError]
    """One of those that callers tell apart."""


@dataclass(frozen=True)
class Collective:
    """A group of processes; by default just this one. A `UserError` in any one's work is raised on all of them.

    `gather` alone defines a group. The groups of gloo and MPI override the next three methods, so that a process pays
    for one value and not for everybody's.
    """

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Gives every process the values of all, in order. Each is padded to the largest, so keep them small or alike."""

    def broadcast(self, value: Result | None) -> Result:
        """Give all the first process's value."""
        first: Result = self.gather(value if self.rank == 0 else None)[0]
        return first

    def reduce(self, value: Result | None, combine: Callable[[Result, Result], Result]) -> Result | None:
        """On the first process, the values that are not None, combined in order. `combine` must be associative."""
        values: list[Result | None] = self.gather(value)
        return functools.reduce(skipping_none(combine), values) if self.rank == 0 else None

    def any(self, flag: bool) -> bool:
        """Whether any process sets the flag. None returns before all have called it."""
        return any(self.gather(flag))

    def all_reduce(self, value: Result, combine: Callable[[Any, Any], Any]) -> Result:
        """As `reduce`, for all processes."""
        return self.broadcast(self.reduce(value, combine))

    def first_given(self, value: Result | None) -> Result | None:
        """Give all the value of the first process that has one."""
        return self.all_reduce(value, lambda first, _: first)

    def all_gather_result(self, work: Callable[[], Result]) -> list[Result]:
        """Run `work` on every process, and give each the results of all."""
        if self.size == 1:
            return [work()]
        outcomes = self.gather(_outcome(work))
        for _, problem in outcomes:
            if problem is not None:
                raise self._error(problem)
        return [result for result, _ in outcomes]

    def run_on_all(self, work: Callable[[], Result]) -> Result:
        """Run `work` on every process, and give each its own result."""
        if self.size == 1:
            return work()
        result, problem = _outcome(work)
        if self.any(problem is not None):
            first = self.first_given(problem)
            assert first
            raise self._error(first)
        return result  # type: ignore[return-value]

    def run_on_rank0(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first process, and give all its result."""
        return self.broadcast(self.run_on_all(lambda: work() if self.rank == 0 else None))

    def raise_on_all(self, error: UserError | None) -> None:
        """If any process gives an error, raise the first such on all."""

        def work() -> None:
            if error:
                raise error

        self.run_on_all(work)

    def _error(self, problem: _Problem) -> UserError:
        return (_ELSEWHERE[problem.kind] if self.rank else problem.kind)(problem.message)


def skipping_none(combine: Callable[[Result, Result], Result]) -> Callable[[Any, Any], Any]:
    return lambda first, second: second if first is None else first if second is None else combine(first, second)


def _outcome(work: Callable[[], Result]) -> tuple[Result | None, _Problem | None]:
    """Its result, or its `UserError`."""
    try:
        return work(), None
    except UserError as error:
        kind = Unavailable if may_pass(error) else AnotherRun if isinstance(error, AnotherRun) else UserError
        return None, _Problem(str(error), kind)
