"""A preparation's work as stages of tasks, and the executor that runs them in this process or under MPI."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from maskwork.data_pipeline.prepare.job_folder import JobFolder
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError

OnProgress = Callable[[int], None]


class Task(NamedTuple):
    """A share of a stage: of the part or bucket `number`, every `turns`-th piece of work, from `turn` on."""

    number: int = 0
    turn: int = 0
    turns: int = 1
    size: int = 1
    """In the units of its progress."""

    @property
    def name(self) -> str:
        return f"{self.number:05d}-{self.turn}of{self.turns}"


@dataclass(frozen=True)
class Stage:
    """Tasks that may run in any order, anywhere. Each leaves its result in the folder, which marks it as done."""

    title: str
    folder: JobFolder
    tasks: Sequence[Task]
    work: Callable[[Task, OnProgress], bytes]
    """It must pickle, to reach a Slurm job."""
    is_last: bool = False

    @property
    def name(self) -> str:
        return self.title.lower().replace(" ", "-")

    def run(self, task: Task, on_progress: OnProgress = lambda size: None) -> None:
        self.folder.confirm()
        try:
            result = self.work(task, on_progress)
        except OSError as error:
            raise UserError(
                f"Preparing {self.folder.location} failed: {error}. Finished shards are kept for the next try."
            ) from error
        self.folder.write(f"done/{self.name}/{task.name}", result)

    def pending(self) -> list[Task]:
        done = self.folder.store.entries(self.folder.work(f"done/{self.name}"))
        return [task for task in self.tasks if task.name not in done]

    def results(self) -> dict[int, bytes]:
        """By each number, that of its first turn."""
        firsts = [task for task in self.tasks if not task.turn]
        results = self.folder.each(self.folder.read, (f"done/{self.name}/{task.name}" for task in firsts))
        return {task.number: result for task, result in zip(firsts, results, strict=True)}


@contextmanager
def _no_display(title: str, total: int) -> Iterator[OnProgress]:
    yield lambda size: None


@dataclass(frozen=True)
class Executor:
    """Runs a stage's tasks one after another, shared out among the collective's processes."""

    collective: Collective = field(default_factory=Collective)
    display: Callable[[str, int], AbstractContextManager[OnProgress]] = _no_display
    """Shows the progress of the work with this title and size."""

    @property
    def workers(self) -> int:
        """How many tasks run at once."""
        return self.collective.size

    @property
    def shares_folder(self) -> bool:
        """Whether other commands work on the same job, and may finish it."""
        return False

    def taking_part(self, folder: JobFolder) -> AbstractContextManager[object]:
        """The context in which all stages are run."""
        return nullcontext()

    def run(self, stage: Stage) -> bool:
        """Do what is not done yet. Returns whether the stage is then finished, as any but the last must be."""
        if pending := self.collective.run_on_rank0(stage.pending):
            self.collective.run_on_all(
                lambda: self.execute(stage, pending[self.collective.rank :: self.collective.size])
            )
        return True

    def execute(self, stage: Stage, tasks: Sequence[Task]) -> None:
        with self.display(stage.title, sum(task.size for task in tasks)) as on_progress:
            for task in tasks:
                stage.run(task, on_progress)
