"""A forked process that works for its parent, and never outlives it.

A fork starts in milliseconds, and has all that the parent has: a task's examples, or an objective from a notebook. It
also has what it must not touch: CUDA's and MPI's state, sockets, locks, and the remains of threads. `_detach` deals
with those.
"""

import ctypes
import faulthandler
import fcntl
import gc
import logging
import os
import pickle
import signal
import stat
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import psutil

from maskwork.errors import Unavailable, UserError, may_pass

_SIGNALS_OF_THE_RANK = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
"""A terminal or a scheduler sends these to all of a job's processes. The rank saves first, and needs its rows."""
_END = signal.SIGRTMIN
"""Asks a worker to end its own workers, and then itself."""
_SECONDS_TO_END = 2
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class WorkerDied(Unavailable):
    """A worker has ended without a word."""


class _Retry:
    """A request to a store has failed, and is made again."""


class _Failure(NamedTuple):
    error: BaseException


class Parent:
    """A worker's link to the process that it works for. Any thread may send."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def receive(self) -> Any:
        return self._connection.recv()

    def send(self, message: object) -> None:
        with self._lock:
            self._connection.send(message)

    def note_retry(self) -> None:
        self.send(_Retry())


class Worker:
    """Runs `work` in a new process, which ends when the thread that made it does.

    Its log records, its retries and its error arrive in `receive`, among its messages.
    """

    def __init__(
        self, work: Callable[[Parent], None], on_retry: Callable[[], None] = lambda: None, has_workers: bool = False
    ) -> None:
        self._on_retry, self._has_workers, self._lock = on_retry, has_workers, threading.Lock()
        self._connection, theirs = Pipe()
        with theirs:
            self._process = psutil.Process(_fork(work, theirs))

    def send(self, message: object) -> None:
        with self._lock, suppress(OSError):  # If the worker has ended, `receive` says why.
            self._connection.send(message)

    def receive(self) -> Any:
        while True:
            try:
                with self._lock:
                    message = self._connection.recv()
            except (EOFError, OSError):
                raise WorkerDied(self._cause_of_death()) from None
            if isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            elif isinstance(message, _Retry):
                self._on_retry()
            elif isinstance(message, _Failure):
                raise message.error
            else:
                return message

    def has_sent(self) -> bool:
        return self._connection.poll()

    def close(self) -> None:
        """End it, whatever it is doing. Another thread may be waiting in `receive`."""
        for number in (_END, signal.SIGKILL) if self._has_workers else (signal.SIGKILL,):
            with suppress(psutil.NoSuchProcess):
                self._process.send_signal(number)
            with suppress(psutil.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END)
                with self._lock:
                    self._connection.close()
                return

    def _cause_of_death(self) -> str:
        status = None
        with suppress(psutil.TimeoutExpired):
            status = self._process.wait(_SECONDS_TO_END)
        name = f"A data worker (process {self._process.pid})"
        if status == -signal.SIGKILL:
            return f"{name} was killed by SIGKILL. If memory ran out, lower data.workers."
        how = f"was killed by signal {-status}" if status and status < 0 else f"ended with status {status}"
        return f"{name} {how}. To make the rows in the rank's own process, set data.workers=0."


def _fork(work: Callable[[Parent], None], connection: Connection) -> int:
    """The new process's id. Until it has detached, it takes no signal and collects no garbage."""
    parent, collects = os.getpid(), gc.isenabled()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*_SIGNALS_OF_THE_RANK, _END))
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
            pid = os.fork()
        if pid == 0:
            _run(work, connection, parent)
        return pid
    except OSError as error:
        raise Unavailable(f"Cannot start a data worker: {error.strerror}. data.workers=0 needs none.") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if collects:
            gc.enable()


def _run(work: Callable[[Parent], None], connection: Connection, parent_id: int) -> NoReturn:
    """All of a worker's life. It never returns into its parent's code, nor runs its handlers for exit."""
    parent, status = Parent(connection), 1
    try:
        _detach(parent, parent_id, connection.fileno())
        work(parent)
        status = 0
    except BaseException as error:
        parent.send(_Failure(_portable(error)))
    finally:
        os._exit(status)


def _detach(parent: Parent, parent_id: int, own_socket: int) -> None:
    """Let go of all that belongs to the parent."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_id:  # It has died before that call.
        os._exit(1)

    # Collecting the parent's garbage would free tensors through a CUDA that is unusable here, and copy every page.
    gc.freeze()
    gc.enable()

    signal.set_wakeup_fd(-1)
    for number in _SIGNALS_OF_THE_RANK:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(_END, lambda *_: sys.exit())
    faulthandler.register(signal.SIGURG, file=2)  # The watchdog asks for stacks in this way.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        if int(name) > 2 and int(name) != own_socket:
            with suppress(OSError):
                _make_private(int(name))

    # Another thread may have held a stream's lock. The old streams stay alive, or they would flush the parent's text.
    _inherited_streams.extend((sys.stdout, sys.stderr))
    with suppress(OSError):
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, errors="backslashreplace", closefd=False) for fd in (1, 2))
    log = logging.getLogger("maskwork")
    queue: Any = SimpleNamespace(put_nowait=parent.send)
    log.handlers, log.propagate = [QueueHandler(queue)], False

    # The pools of threads that these libraries had are gone, and work that is given to one would wait for ever.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


_inherited_streams: list[object] = []


def _make_private(descriptor: int) -> None:
    """Close a socket, so that it ends when the parent closes it. Open a file anew, without its lock or a shared offset.

    The number stays taken, because some object still holds it. Writers that do not append need their shared offset.
    """
    mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if stat.S_ISSOCK(mode):
        private = os.open(os.devnull, os.O_RDWR)
    elif stat.S_ISREG(mode) and (flags & os.O_APPEND or flags & os.O_ACCMODE == os.O_RDONLY):
        private = os.open(Path("/proc/self/fd", str(descriptor)), flags & (os.O_ACCMODE | os.O_APPEND))
        os.lseek(private, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    else:
        return
    os.dup2(private, descriptor, inheritable=False)
    os.close(private)


def _portable(error: BaseException) -> BaseException:
    """The error as another process can raise it. Pickling keeps neither its cause nor its traceback."""
    if isinstance(error, UserError):
        return (Unavailable if may_pass(error) else UserError)(str(error))
    stack = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In a data worker:\n{stack}")
    return copy
