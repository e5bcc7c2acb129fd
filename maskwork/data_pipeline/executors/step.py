"""A stage of a preparation as a step of datatrove's pipelines."""

from collections.abc import Callable, Sequence
from typing import Any

from datatrove.pipeline.base import PipelineStep

from maskwork.data_pipeline.prepare.stages import Stage, Task


class TaskFailed(SystemExit):
    """Carries a task's error past datatrove, which would log it with the values of variables, and so with secrets."""

    def __init__(self, error: Exception) -> None:
        super().__init__(1)
        self.error = error


class StageStep(PipelineStep):  # type: ignore[misc]
    """For each of datatrove's ranks, runs one task: our readers, and the scanner or the shard writer behind them."""

    type = "maskwork"

    def __init__(self, title: str, load: Callable[[], tuple[Stage, Sequence[Task]]]) -> None:
        self.name, self.load = title, load
        super().__init__()

    def run(self, data: Any = None, rank: int = 0, world_size: int = 1) -> None:
        try:
            stage, tasks = self.load()
            with self.track_time("task"):
                stage.run(tasks[rank])
        except Exception as error:
            raise TaskFailed(error) from None
