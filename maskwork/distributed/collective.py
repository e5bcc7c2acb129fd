"""Collectives of Python objects on the host, by which the ranks also fail as one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from maskwork.errors import UserError

Result = TypeVar("Result")


class ReportedElsewhere(UserError):
    """A mistake that rank 0 raises too, and reports for all."""


@dataclass(frozen=True)
class Collective:
    """A group of processes; by default just this one. A `UserError` in any one's work is raised on all of them."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Gives every process the values of all, in order."""

    def all_gather_result(self, work: Callable[[], Result]) -> list[Result]:
        """Run `work` on every process, and give each the results of all."""
        if self.size == 1:
            return [work()]
        try:
            outcome: tuple[Result | None, str | None] = (work(), None)
        except UserError as error:
            outcome = (None, str(error))
        outcomes = self.gather(outcome)
        for _, problem in outcomes:
            if problem is not None:
                raise ReportedElsewhere(problem) if self.rank else UserError(problem)
        return [result for result, _ in outcomes]

    def run_on_all(self, work: Callable[[], Result]) -> Result:
        """Run `work` on every process, and give each its own result."""
        kept: list[Result] = []
        self.all_gather_result(lambda: kept.append(work()))
        return kept[0]

    def run_on_rank0(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first process, and give all its result."""
        result: Result = self.all_gather_result(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[assignment]
        return result

    def raise_on_all(self, error: UserError | None) -> None:
        """If any process gives an error, raise the first such on all."""

        def work() -> None:
            if error:
                raise error

        self.run_on_all(work)
