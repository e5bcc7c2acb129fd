"""The folder that a preparation writes, on a disk or in an object store, with the job's intermediate files."""

import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from maskwork.data_pipeline.caches import FETCHES_AT_ONCE
from maskwork.data_pipeline.shard_format import UNFINISHED
from maskwork.errors import UserError
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import is_url

Item = TypeVar("Item")
Result = TypeVar("Result")

WORK = ".work"


@functools.lru_cache(8)
def _store(location: str, process: int) -> ObjectStore:
    """One for each process: a fork has none of the threads that a client needs."""
    return ObjectStore(location)


@dataclass(frozen=True)
class JobFolder:
    """Every file appears whole, and has the same bytes whoever writes it. So a task may safely be done twice."""

    location: Path | str
    plan: str
    """All that decides the job's result. It is stored as `UNFINISHED` while the job lasts."""

    @property
    def store(self) -> ObjectStore:
        location = str(self.location)
        return _store(location if is_url(location) else str(Path(location).absolute()), os.getpid())

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.plan.encode()).hexdigest()[:16]

    def work(self, name: str) -> str:
        """The name of an intermediate file."""
        return f"{WORK}/{self.digest}/{name}"

    def read(self, name: str) -> bytes:
        """An intermediate file."""
        return self.store.read(self.work(name))

    def write(self, name: str, content: bytes) -> None:
        self.store.put(self.work(name), content)

    def each(self, request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """The result for each item. A store is asked for several at once."""
        if not self.store.remote:
            return list(map(request, items))
        with ThreadPoolExecutor(FETCHES_AT_ONCE) as pool:
            return list(pool.map(request, items))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty local folder, from which files are moved in."""
        within = None if self.store.remote else Path(self.store.path_of(self.work("scratch")))
        if within:
            within.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="maskwork-", dir=within, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def move_in(self, file: Path, name: str) -> None:
        if self.store.remote:
            self.store.upload(file, name)
        else:
            (path := Path(self.store.path_of(name))).parent.mkdir(parents=True, exist_ok=True)
            file.replace(path)

    def confirm(self) -> None:
        """Refuse to go on unless the folder is still this job's. A store has no locks."""
        if self.store.get(UNFINISHED) != self.plan.encode():
            raise UserError(
                f"{self.location} does not hold this job. Another has taken the folder, or this machine does not see "
                "it. All machines must share that folder."
            )

    def has_results(self) -> bool:
        """Whether any shard or task has been finished."""
        return any(self.store.entries(self.work(name)) for name in ("shards", "done"))

    def remove_work(self, spare_own: bool = False) -> None:
        """Remove the intermediate files of all jobs."""
        others = (f"{WORK}/{name}" for name in self.store.entries(WORK) if name != self.digest)
        for name in others if spare_own else [WORK]:
            if self.store.remote:
                self.store.delete_folder(name)
            else:
                shutil.rmtree(self.store.path_of(name), ignore_errors=True)
