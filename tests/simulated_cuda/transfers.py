"""Transfers between ranks, which really run behind the host: gloo carries them, on a thread for each channel."""

import _thread
import functools
import queue
import threading
from concurrent.futures import Future, wait

import torch.distributed as dist

from tests.simulated_cuda import report
from tests.simulated_cuda.streams import Clock, current, in_flight


class Channel:
    """Runs jobs strictly in turn, as a communicator of NCCL does."""

    def __init__(self):
        self._jobs = queue.SimpleQueue()
        # A bare thread, which the simulator does not observe and which does not keep the process alive.
        _thread.start_new_thread(self._serve, ())

    def submit(self, job):
        future = Future()
        self._jobs.put((job, future))
        return future

    def _serve(self):
        while True:
            self._serve_one(*self._jobs.get())

    @staticmethod
    def _serve_one(job, future):
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)


channel = functools.cache(lambda *key: Channel())


class Transfer(dist.Work):
    """A collective or a message, as the latest launch on `stream`."""

    patience = None
    dry = False

    def __init__(self, stream, channel, job, tensors):
        super().__init__()
        self.stream, self.tick, self.clock = stream, stream.clock[stream], Clock(stream.clock)
        self.tensors = tensors
        """torch keeps them from being freed until the transfer has been waited for."""
        self.is_stuck = any(other.is_stuck and self.clock.covers(other.stream, other.tick) for other in in_flight)
        # Behind a stuck transfer it never starts, so its peers get stuck in turn.
        self._outcome = Future() if self.is_stuck else channel.submit((lambda: None) if self.dry else job)
        in_flight.append(self)

    def wait(self, timeout=None):
        """Make the current stream wait. The host stays only because the ops that follow run at once."""
        current.stream.clock.catch_up(self.clock)
        if not self.is_stuck:
            self.is_stuck = not wait([self._outcome], self.patience).done
        if not self.is_stuck:
            self.finish()
        return True

    def is_over(self):
        return self._outcome.done() and not self.is_stuck

    is_completed = is_over

    def finish(self):
        """Block until it has ended. That is never if it was stuck, since later ops have run without its values."""
        if self.is_stuck:
            self._outcome.add_done_callback(_report_impatience)
            threading.Event().wait()
        self._outcome.result()
        self.tensors = None
        if self in in_flight:
            in_flight.remove(self)


def _report_impatience(outcome):
    if not outcome.exception():
        report.fault("a peer that counted as stuck was only slow; give the simulated GPU more patience")
