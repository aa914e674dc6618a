"""Shows any machine that a run's process is alive, whatever it is doing. This loads no JAX.

The lock can't: a bucket's is written only once, and a file's time doesn't survive a copy.
"""

import contextlib
import math
import time

from durax import storage
from durax.checkpoint.records import read_record, write_record
from durax.errors import RetryableError

SECONDS_BETWEEN_BEATS = 20.0
_FILE = ".heartbeat"


class Heartbeat:
    def __init__(self, run_dir: str) -> None:
        self._location, self._started, self._last = f"{run_dir}/{_FILE}", time.time(), -math.inf

    def beat_if_due(self) -> None:
        if time.monotonic() - self._last >= SECONDS_BETWEEN_BEATS:
            with contextlib.suppress(RetryableError), storage.retry_limit(0):
                write_record(self._location, started=self._started, time=time.time())
                self._last = time.monotonic()

    def erase(self) -> None:
        storage.remove(self._location)


def read_heartbeat(run_dir: str) -> dict[str, float] | None:
    """When the process `started`, and its last beat's `time`. A killed one leaves it behind."""
    return read_record(f"{run_dir}/{_FILE}", "started", "time")
