"""Streams, events and the host, as vector clocks.

Each launch is a numbered tick of its stream. A clock says, for every stream, up to which tick work is known to come
first. Nothing else is assumed about time: the device may lag behind the host by any amount.
"""

import threading
import time
from contextlib import contextmanager

from tests.simulated_cuda import report


class Clock(dict):
    def catch_up(self, other):
        for stream, tick in list(other.items()):
            if tick > self.get(stream, 0):
                self[stream] = tick

    def covers(self, stream, tick):
        return self.get(stream, 0) >= tick


host_clock = Clock()
"""The work that the host has seen finish."""
in_flight = []
"""The transfers between ranks that nothing has waited for yet. They are all that really runs behind the host."""
_streams = []


class Stream:
    capture = None
    """The graph into which its work goes, in place of running."""

    def __init__(self, device=None, priority=0):
        self.clock = Clock({self: 0})
        _streams.append(self)

    def tick(self):
        self.clock[self] += 1

    def follows(self, stream, tick):
        """Whether work that is launched here now starts after that tick has finished."""
        return self.clock.covers(stream, tick) or host_clock.covers(stream, tick)

    def wait_stream(self, other):
        if self.capture is not other.capture:
            raise report.fault(f"a stream waits for another across a capture's border, at {report.call_site()}")
        self.clock.catch_up(other.clock)

    def wait_event(self, event):
        self.clock.catch_up(event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        host_wait(self.clock)

    def query(self):
        """Whether the stream would be idle by now: only a transfer that a peer has not joined takes long."""
        return all(transfer.is_over() for transfer in _transfers_before(self.clock))


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.enable_timing = enable_timing
        self.clock, self.recorded_at, self.polled = Clock(), None, False

    def record(self, stream=None):
        if self.enable_timing and (stream or current.stream).capture:
            raise report.fault(f"an event is timed during a capture, at {report.call_site()}")
        self.clock = Clock((stream or current.stream).clock)
        self.recorded_at, self.polled = time.perf_counter(), False

    def wait(self, stream=None):
        (stream or current.stream).wait_event(self)

    def synchronize(self):
        host_wait(self.clock)

    def query(self):
        """The device is slow, but a polling loop ends: the first answer is no, unless the host has waited."""
        if self.polled and all(transfer.is_over() for transfer in _transfers_before(self.clock)):
            _see_finish(self.clock)
        self.polled = True
        return self._is_known_to_be_over()

    def elapsed_time(self, end):
        """Milliseconds on the host's clock."""
        for event in (self, end):
            if not (event.enable_timing and event.recorded_at and event._is_known_to_be_over()):
                raise report.fault(f"the time of an event that is untimed or unfinished, at {report.call_site()}")
        return 1000 * (end.recorded_at - self.recorded_at)

    def _is_known_to_be_over(self):
        return all(host_clock.covers(stream, tick) for stream, tick in self.clock.items())


default_stream = Stream()


class _Current(threading.local):
    """As in CUDA, each thread starts on the first GPU and the default stream."""

    stream = default_stream
    gpu = 0


current = _Current()


@contextmanager
def use_stream(stream):
    outer = current.stream
    current.stream = stream or outer
    try:
        yield
    finally:
        current.stream = outer


def host_wait(clock=None):
    """Block the host until the work up to `clock` has finished; by default, all of the current stream's."""
    if current.stream.capture:
        raise report.fault(f"the host waits for the device during a capture, at {report.call_site()}")
    report.count("host_waits", report.call_site())
    _see_finish(current.stream.clock if clock is None else clock)


def synchronize(device=None):
    host_wait(Clock({stream: stream.clock[stream] for stream in _streams}))


def _transfers_before(clock):
    return [transfer for transfer in in_flight if clock.covers(transfer.stream, transfer.tick)]


def _see_finish(clock):
    for transfer in _transfers_before(clock):
        transfer.finish()
    host_clock.catch_up(clock)
