"""Training runs, driven through the command line and read from their folders."""

import json
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks.common import made_up_text
from benchmarks.gpu_check.checks import CheckFailed
from benchmarks.gpu_check.child import HOST_ID
from benchmarks.gpu_check.history import History, read_history
from benchmarks.gpu_check.processes import Launcher, Process
from benchmarks.gpu_check.sizes import Sizes
from maskwork.config import Settings, dotted, load_config
from maskwork.distributed.launcher_env import free_port
from maskwork.runs.run import Run

Result = TypeVar("Result")

_MEDIAN_DOCUMENT = 2500
"""Characters. With a log-normal spread, documents are about as long as web pages."""


class Runs:
    """Starts runs on one shared corpus, and keeps the results that several checks need."""

    def __init__(
        self, launcher: Launcher, sizes: Sizes, gpus: int, jobs: int = 1, text: Path | None = None, has_fp8: bool = True
    ) -> None:
        """`jobs` processes may share a GPU. Without a `text`, the runs read made-up documents."""
        self.launcher, self.sizes, self.gpus, self.jobs, self.has_fp8 = launcher, sizes, gpus, jobs, has_fp8
        self._text = text
        self._shared: dict[str, Future] = {}
        self._lock = threading.Lock()

    def once(self, name: str, work: Callable[[], Result]) -> Result:
        """The result of `work`, or its error. The first check to ask does the work, and the others wait for it."""
        with self._lock:
            first = name not in self._shared
            future = self._shared.setdefault(name, Future())
        if first:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        return future.result()

    def folder(self, name: str) -> Path:
        return self.launcher.out / name

    def settings(self, preset: str) -> Settings:
        return load_config(preset, ["data.train=unused", "out=unused", *self.sizes.overrides])

    def overrides(self, preset: str) -> list[str]:
        """The corpus has the smallest vocabulary of all presets. Each model keeps its own size."""
        return [f"model.vocab_size={self.settings(preset).data.vocab_size}", *self.sizes.overrides]

    def command(self, name: str, preset: str, backend: str, *arguments: str) -> list[str]:
        """The arguments of `maskwork` that train in the folder of this name."""
        return [
            *("train", preset, f"data.train={self.once('corpus', self._prepare_corpus)}", f"out={self.folder(name)}"),
            *on_the_gpu(backend),
            *self.overrides(preset),
            *arguments,
        ]

    @contextmanager
    def start(self, name: str, preset: str, backend: str, *arguments: str, keep: bool = False) -> Iterator[Process]:
        """Start `maskwork train`. Unless `keep` is set, its checkpoints, which take gigabytes, are removed after."""
        command = self.command(name, preset, backend, *arguments)
        with self.judged(name, backend, keep), self.launcher.start(name, "maskwork", *command) as process:
            yield process

    def train(self, name: str, preset: str, backend: str, *arguments: str, keep: bool = False) -> History:
        with self.start(name, preset, backend, *arguments, keep=keep) as process:
            process.wait()
        return read_history(self.folder(name))

    def train_on_ranks(self, ranks: int, name: str, preset: str, backend: str, *arguments: str) -> History:
        """Over NCCL. If there are too few GPUs, all ranks share the first, which shows results and nothing of speed."""
        if ranks <= self.gpus:
            return self.train(name, preset, backend, *arguments, "--ranks", str(ranks))
        command = self.command(name, preset, backend, *arguments)
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        job |= {"LOCAL_RANK": "0", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with self.judged(name, backend), ExitStack() as running:
            processes = []
            for rank in range(ranks):
                log, place = f"{name}-{rank}" if rank else name, {"RANK": str(rank), HOST_ID: f"rank{rank}"}
                processes.append(
                    running.enter_context(self.launcher.start(log, "maskwork", *command, rank=job | place))
                )
            wait_for_all(processes)
        return read_history(self.folder(name))

    @contextmanager
    def judged(self, name: str, backend: str, keep: bool = False) -> Iterator[None]:
        """Around the run of this name: it must have taken every fast path, and its checkpoints go unless kept."""
        try:
            yield
        finally:
            if not keep:
                shutil.rmtree(self.folder(name) / "checkpoints", ignore_errors=True)
        self.require_fast_paths(name, backend)

    def require_fast_paths(self, name: str, backend: str) -> None:
        """A run that fell back to a plain path would look right."""
        run, log = Run(self.folder(name)), self.folder(f"{name}.log")
        require_backend(log, backend)
        forces_graphs = dotted(run.settings() or {}).get("train.graphs") == "on"
        if forces_graphs and "CUDA graphs agree" not in log.read_text(errors="replace"):
            raise CheckFailed(f"{log} does not say that any step ran as a CUDA graph.")
        status = run.status()
        if fallbacks := [f"{path}: {status.fallback_reasons.get(path, 'a slow op')}" for path in status.fallbacks]:
            raise CheckFailed("\n".join(["A fast path fell back.", *fallbacks]))

    def _prepare_corpus(self) -> Path:
        text, corpus = self._text or self.folder("text.jsonl"), self.folder("corpus")
        if not self._text:
            documents = made_up_documents(self.sizes.characters, _MEDIAN_DOCUMENT)
            text.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
        vocabulary = min(self.settings(preset).data.vocab_size for preset in self.sizes.presets)
        command = ("data", "prepare", text, "--out", corpus, "--vocab-size", vocabulary)
        with self.launcher.start("corpus", "maskwork", *command) as process:
            process.wait()
        return corpus


def on_the_gpu(backend: str) -> list[str]:
    return ["train.device=cuda", f"train.backend={backend}", "monitoring.port=0", "monitoring.tensorboard=false"]


def made_up_documents(characters: int, median: int, spread: float = 1.0) -> list[str]:
    """Made-up text, cut into documents of log-normal lengths."""
    text = made_up_text(characters)
    lengths = np.random.default_rng(0).lognormal(np.log(median), spread, 2 * len(text) // median)
    ends = [end for end in np.cumsum(lengths + 8).astype(int) if end < len(text)]
    return [text[start:end].strip() for start, end in pairwise([0, *ends])]


def wait_for_all(processes: list[Process]) -> None:
    """The other ranks of one that fails would wait for it, so the first failure ends the wait."""
    for process in processes:
        process.wait_until(lambda own=process: own.child.poll() == 0 or any(each.child.poll() for each in processes))
        for failed in (each for each in processes if each.child.poll()):
            failed.wait()


def require_backend(log: Path, backend: str) -> None:
    """A forced back end refuses to run an op on the reference, and this does not rely on it."""
    lines = log.read_text(errors="replace").splitlines()
    if fallbacks := [line for line in lines if "SELF-CHECK FAILED" in line]:
        raise CheckFailed("\n".join(fallbacks))
    if not any(f"Ops on {backend}" in line for line in lines):
        raise CheckFailed(f"{log} does not say that any op ran on the {backend} back end.")
