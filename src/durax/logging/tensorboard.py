"""TensorBoard's event files, in a local run folder or on gs://."""

import io
import os
import time
from typing import TYPE_CHECKING

from durax import storage
from durax.callback import Status
from durax.config import Config
from durax.logging.tracker import Record, Tracker

if TYPE_CHECKING:
    from durax.train.trainer import Trainer

# A gs:// object can only be replaced whole, so it is written seldom and kept small.
REMOTE_INTERVAL_SECONDS = 5.0
REMOTE_FILE_BYTES = 1 << 20


def tensorboard_folder(config: Config) -> str:
    return os.path.join(config.run_dir, "tensorboard")


class TensorBoard(Tracker):
    def __init__(self, config: Config) -> None:
        self._folder = tensorboard_folder(config)
        self._is_remote = storage.is_remote(self._folder)
        self._file = ""
        self._remote_content = b""
        self._is_first_write = True
        super().__init__("TensorBoard", REMOTE_INTERVAL_SECONDS if self._is_remote else 1.0)

    def on_fit_end(self, trainer: "Trainer", status: Status) -> None:
        self._queue.flush()

    def write(self, records: list[Record]) -> None:
        content = _encode(records, with_header=not self._file, with_start=self._is_first_write)
        if not self._file:
            # TensorBoard reads a folder's files in the order of their names.
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            self._file = f"{self._folder}/events.out.tfevents.{seconds}.{nanoseconds:09}"
            self._remote_content = b""
        # After an error, which may leave half a record, the next attempt starts another file.
        file, self._file = self._file, ""
        if self._is_remote:
            self._remote_content += content
            storage.write_atomically(file, self._remote_content)
        else:
            os.makedirs(self._folder, exist_ok=True)
            with open(file, "ab") as events:
                events.write(content)
        self._is_first_write = False
        if len(self._remote_content) < REMOTE_FILE_BYTES:
            self._file = file


def _encode(records: list[Record], with_header: bool, with_start: bool) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = [Event(wall_time=time.time(), file_version="brain.Event:2")] if with_header else []
    if with_start:
        # Makes TensorBoard forget what an earlier attempt wrote about the steps still to come.
        first = records[0]
        step = first.step + 1 if first.of_evaluation and first.step else first.step
        start = SessionLog(status=SessionLog.START)
        events.append(Event(wall_time=first.time, step=step, session_log=start))
    for record in records:
        values = [{"tag": name, "simple_value": value} for name, value in record.metrics.items()]
        events.append(Event(wall_time=record.time, step=record.step, summary={"value": values}))
    content = io.BytesIO()
    writer = RecordWriter(content)
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()
