"""TensorBoard's event files."""

import io
import socket
import time
from contextlib import suppress
from pathlib import Path

from maskwork.io.files import Appender
from maskwork.monitoring.record import StepRecord
from maskwork.runs.layout import RunFiles


class TensorBoardSink:
    """Writes events from the loop's own thread. The library's writer blocks for good once it meets a full disk."""

    def __init__(self, run: Path, step: int) -> None:
        from tensorboard.compat.proto import event_pb2

        (folder := RunFiles(run).tensorboard).mkdir(exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self.event = event_pb2.Event
        self.file = Appender(path)
        self._write(self.event(file_version="brain.Event:2"))
        # Tells TensorBoard to forget the steps that will be done again.
        self._write(self.event(step=step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START)))

    def record(self, record: StepRecord) -> None:
        event = self.event(wall_time=time.time(), step=record.step)
        for name, value in vars(record).items():
            tagged = {f"{name}/{part}": x for part, x in value.items()} if isinstance(value, dict) else {name: value}
            for tag, number in tagged.items():
                if number is not None and tag not in ("step", "time"):
                    event.summary.value.add(tag=tag, simple_value=number)
        self._write(event)

    def close(self) -> None:
        self.file.close()

    def _write(self, event: object) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(framed := io.BytesIO()).write(event.SerializeToString())  # type: ignore[attr-defined]
        self.file.unwritten += framed.getvalue()
        with suppress(OSError):  # metrics.jsonl is the record, and reports a full disk.
            self.file.write()
