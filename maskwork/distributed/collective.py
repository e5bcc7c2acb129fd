"""Processes that work on one job, and fail as one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from maskwork.errors import UserError

Result = TypeVar("Result")


class ReportedElsewhere(UserError):
    """The same mistake that the team's first process reports."""


@dataclass(frozen=True)
class Collective:
    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Gives every process the values of all, in order."""

    def all_gather_result(self, work: Callable[[], Result]) -> list[Result]:
        """Everyone works and gets all results. A user's mistake that any one meets is raised on all."""
        try:
            outcome: tuple[Result | None, str | None] = (work(), None)
        except UserError as error:
            if self.size == 1:
                raise
            outcome = (None, str(error))
        outcomes = self.gather(outcome)
        for _, problem in outcomes:
            if problem is not None:
                raise (ReportedElsewhere if self.rank else UserError)(problem)
        return [result for result, _ in outcomes]

    def run_on_all(self, work: Callable[[], Result]) -> Result:
        """The same, but each keeps its result to itself."""
        kept: list[Result] = []
        self.all_gather_result(lambda: kept.append(work()))
        return kept[0]

    def run_on_rank0(self, work: Callable[[], Result]) -> Result:
        """The first process works while the others wait for its result."""
        result: Result = self.all_gather_result(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[assignment]
        return result
