"""`--shard I/N`: one of N commands that know of each other only through the folder, as an indexed Job's pods do."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from maskwork.data_pipeline.prepare.job_folder import JobFolder
from maskwork.data_pipeline.prepare.stages import Executor, Stage
from maskwork.errors import UserError

_BEAT_SECONDS = 10.0
_SILENT_SECONDS = 45.0
_POLL_SECONDS = 0.25, 15.0
"""The first pause while another works, and the longest."""


@dataclass(frozen=True)
class Indexed(Executor):
    """Does every `count`-th task. Before a later stage it waits for those who are alive, and stands in for the others.

    So the commands may run together, in turn or in any order. A wrong guess of who is alive only costs time.
    """

    index: int = 0
    count: int = 1
    within: Executor = field(default_factory=Executor)
    """Runs this one's tasks."""

    @property
    def workers(self) -> int:
        """All must cut the work into the same tasks, whatever cores each has."""
        return self.count

    @property
    def shares_folder(self) -> bool:
        return True

    @contextmanager
    def taking_part(self, folder: JobFolder) -> Iterator[None]:
        name, over = folder.work(f"alive/{self.index}"), threading.Event()

        def beat() -> None:
            while not over.is_set():
                with suppress(UserError):
                    folder.store.put(name, str(time.time()).encode())
                over.wait(_BEAT_SECONDS)

        (thread := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()
            with suppress(UserError):
                folder.store.delete(name)

    def run(self, stage: Stage) -> bool:
        owners = {task: position % self.count for position, task in enumerate(stage.tasks)}
        owner, (pause, longest) = self.index, _POLL_SECONDS
        pending = stage.pending()
        while True:
            if tasks := [task for task in pending if owners[task] == owner]:
                self.within.execute(stage, tasks)
            if not (pending := stage.pending()) or stage.is_last:
                return not pending
            # Each looks to the next in the ring first, so that they stand in for different ones.
            awaited = sorted({owners[task] for task in pending}, key=lambda other: (other - self.index) % self.count)
            owner = next((other for other in awaited[:4] if not self._is_alive(stage.folder, other)), self.index)
            if owner == self.index:
                stage.folder.confirm()
                time.sleep(pause := min(longest, 1.2 * pause))
            pending = stage.pending()

    def _is_alive(self, folder: JobFolder, index: int) -> bool:
        beat = folder.store.get(folder.work(f"alive/{index}"))
        return bool(beat and abs(time.time() - float(beat)) < _SILENT_SECONDS)
