"""Starting this machine's ranks and restarting them, on torch's elastic agent.

Under another launcher, each process that it starts becomes a supervisor, and they act as one job.
"""

import logging
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousHandler, RendezvousParameters
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from maskwork.distributed import patches
from maskwork.distributed.launcher_env import free_port
from maskwork.distributed.rendezvous import (
    JOIN_TIMEOUT,
    LOOPBACK,
    Waiting,
    address_towards,
    is_listening,
    meeting_host,
    tcp_store,
)
from maskwork.distributed.stopping import SUPERVISED, StopRequests
from maskwork.errors import RUN_FAILED, UNAVAILABLE, USER_ERROR, RunFailed, UserError
from maskwork.io.log import print_log

logger = logging.getLogger(__name__)


class _Agent(LocalElasticAgent):
    """torch's elastic agent, which here passes on requests to stop and does not restart after a mistake."""

    def __init__(self, spec: WorkerSpec, stops: StopRequests, met: threading.Event) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull))
        self.stops, self.met = stops, met

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.met.set()
        # Ranks inherit the mask, so a stop that comes before their handlers is kept for them.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        try:
            started: dict[int, Any] = super()._start_workers(worker_group)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        self._forwarded = False
        # Our ranks take SIGTERM as a request to save, which they cannot once one of them is gone.
        patches.end_workers_with(self, signal.SIGKILL)
        return started

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if self.stops.reason and not self._forwarded:
            self._forwarded = True
            for worker in worker_group.workers:
                with suppress(ProcessLookupError):
                    os.kill(worker.id, signal.SIGUSR1)
        result: RunResult = super()._monitor_workers(worker_group)
        if result.state == WorkerState.FAILED:
            # Another try would meet the same mistake, or the same numbers.
            if self.stops.reason or _statuses(result) & {USER_ERROR, RUN_FAILED}:
                patches.forbid_restarts(self)
            if not _statuses(result) & {USER_ERROR, RUN_FAILED}:
                left = patches.restarts_left(self)
                endings = (f"Rank {rank} ended with {_ending(end.exitcode)}" for rank, end in result.failures.items())
                action = f"Restarting; {left - 1} more restarts are allowed." if left else "Giving up."
                logger.warning("%s. %s", "; ".join(endings), action)
        return result


def _statuses(result: RunResult) -> set[int]:
    return {failure.exitcode for failure in result.failures.values()}


def _ending(status: int) -> str:
    return signal.Signals(-status).name if status < 0 else f"status {status}"


def supervise(arguments: list[str], ranks: int, max_restarts: int, stops: StopRequests, stopped_status: int) -> int:
    """Run `maskwork ARGUMENTS` as each of this machine's ranks. Returns the exit status."""
    with tempfile.NamedTemporaryFile(prefix="maskwork-") as note:
        os.environ[SUPERVISED] = note.name
        result = _run_agent(arguments, ranks, max_restarts, stops)
        if result and not result.is_failed():
            return stopped_status if note.read() else 0
    ended = _statuses(result) if result else set()
    return next((status for status in (USER_ERROR, RUN_FAILED, UNAVAILABLE) if status in ended), 1)


def _run_agent(arguments: list[str], ranks: int, max_restarts: int, stops: StopRequests) -> RunResult | None:
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for name in logging.root.manager.loggerDict:
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    meeting, met = _meeting(stops), threading.Event()
    if meeting.max_nodes > 1:
        threading.Thread(target=_watch_meeting, args=(meeting, met, stops), name="meeting", daemon=True).start()
    os.environ.update(
        {
            "MASKWORK_FIRST_DEVICE": str(int(os.environ.get("LOCAL_RANK", 0)) * ranks),
            # A store that outlived a restart would hand out the addresses of dead ranks.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGQUIT",
        }
    )
    try:
        handler = _handler(meeting)
        spec = WorkerSpec(
            "rank",
            ranks,
            handler,
            entrypoint=sys.executable,
            args=(*_python_options(), "-m", "maskwork", *arguments),
            max_restarts=max_restarts,
            local_addr=meeting.local_addr,
        )
        with stops.interruptible(), patches.ports_from(free_port):
            result: RunResult | None = _Agent(spec, stops, met).run()
        with suppress(RendezvousError):
            handler.shutdown()
    except (RendezvousError, SignalException) as error:
        raise RunFailed(f"The supervisors lost each other: {error}") from error
    return result


def _python_options() -> list[str]:
    """-P keeps the working folder off a rank's path, unless that is where this very package lies."""
    return [] if Path(__file__).resolve().parents[2] == Path.cwd().resolve() else ["-P"]


def _handler(meeting: RendezvousParameters) -> RendezvousHandler:
    """torch's rendezvous, on a store of our choosing. A lone supervisor's is in memory, and opens no port."""
    host, _, port = meeting.endpoint.rpartition(":")
    store: dist.Store = dist.HashStore()
    try:
        if meeting.max_nodes > 1:
            store = tcp_store(host, int(port), meeting.get("is_host"), timedelta(minutes=1))
    except (OSError, dist.DistError) as error:
        raise RendezvousError(f"they cannot meet at {meeting.endpoint}: {str(error).splitlines()[0]}") from error
    return create_handler(store, C10dRendezvousBackend(store, meeting.run_id), meeting)


def _watch_meeting(meeting: RendezvousParameters, met: threading.Event, stops: StopRequests) -> None:
    """torch waits for the other supervisors in silence, and cannot be told to give up. No rank has started yet."""
    waiting = Waiting(stops)
    try:
        while not met.is_set():
            waiting.pause(f"all {meeting.max_nodes} processes of the job to come to {meeting.endpoint}")
    except UserError as error:
        if not met.is_set():
            print_log(f"error: {error}")
            os._exit(USER_ERROR)


def _meeting(stops: StopRequests) -> RendezvousParameters:
    """Where the supervisors of all nodes meet."""
    supervisors = int(os.environ.get("WORLD_SIZE", 1))
    first = int(os.environ.get("RANK", 0)) == 0
    if supervisors == 1:
        host, port = LOOPBACK[0], 0
    else:
        host, port = meeting_host(os.environ["MASTER_ADDR"]), int(os.environ["MASTER_PORT"])
        if "TORCHELASTIC_RUN_ID" in os.environ:
            port += 1  # torchrun's own store is on the port that it names.
        # Under Kubernetes, the first node may start much later, and has no name until then. torch would wait a minute.
        waiting = Waiting(stops)
        while not (_has_address(host) if first else is_listening(host, port)):
            waiting.pause(f"the first process of the job at {host}:{port}")
    address = address_towards(host)
    return RendezvousParameters(
        "c10d",
        f"{host}:{port}",
        "maskwork",
        supervisors,
        supervisors,
        local_addr=host if address.startswith("127.") else address,
        is_host=first,
        join_timeout=int(JOIN_TIMEOUT.total_seconds()),
    )


def _has_address(host: str) -> bool:
    with suppress(UserError):
        return bool(address_towards(host))
    return False
