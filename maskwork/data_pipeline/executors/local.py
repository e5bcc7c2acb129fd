"""`--executor local`: a process for each core of this machine."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass

from datatrove.executor.local import LocalPipelineExecutor

from maskwork.data_pipeline.executors.step import StageStep, TaskFailed
from maskwork.data_pipeline.loader.workers.process import Parent, Worker, WorkerDied
from maskwork.data_pipeline.prepare.stages import Executor, Stage, Task
from maskwork.errors import Unavailable


@dataclass(frozen=True)
class Local(Executor):
    processes: int = 1

    @property
    def workers(self) -> int:
        return self.processes

    def execute(self, stage: Stage, tasks: Sequence[Task]) -> None:
        step, size = StageStep(stage.title, lambda: (stage, tasks)), sum(task.size for task in tasks)
        with tempfile.TemporaryDirectory(prefix="maskwork-") as logs, self.display(stage.title, size) as on_progress:
            executor = _InWorkers([step], len(tasks), min(self.processes, len(tasks)), logs)
            executor.run(lambda rank: on_progress(tasks[rank].size))


class _InWorkers(LocalPipelineExecutor):  # type: ignore[misc]
    """With our processes in place of its pool, which waits for ever for a killed worker, and outlives a killed job."""

    def run(self, on_done: Callable[[int], None] = lambda rank: None) -> None:
        ranks = iter(range(self.tasks))

        def feed(worker: Worker) -> None:
            for rank in ranks:
                worker.send(rank)
                try:
                    worker.receive()
                except WorkerDied:
                    raise Unavailable(
                        "A worker has died. If memory ran out, lower --workers. Run the same command again to resume."
                    ) from None
                on_done(rank)

        with ThreadPoolExecutor(self.workers) as pool, ExitStack() as alive:
            workers = [alive.enter_context(closing(Worker(self._serve))) for _ in range(self.workers)]
            for fed in as_completed([pool.submit(feed, worker) for worker in workers]):
                fed.result()

    def _serve(self, parent: Parent) -> None:
        while True:
            try:
                self._run_for_rank(parent.receive(), local_rank=1)  # That of 0 would print datatrove's log.
                parent.send(None)
            except TaskFailed as failed:
                raise failed.error from failed.error.__cause__  # The cause tells whether it may pass.
