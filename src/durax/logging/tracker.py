"""What TensorBoard and Weights & Biases share: which metrics go out, and on whose thread."""

import abc
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from durax.callback import Callback, Status
from durax.logging.background import BackgroundQueue

if TYPE_CHECKING:
    from durax.train.trainer import Trainer


class Record(NamedTuple):
    step: int
    time: float
    metrics: Mapping[str, float]
    of_evaluation: bool


class Tracker(Callback, abc.ABC):
    """The hooks only queue records, so a tracker that fails or hangs costs the run nothing."""

    def __init__(self, name: str, interval: float = 0.0) -> None:
        self._queue: BackgroundQueue[Record] = BackgroundQueue(
            name, self.write, batch_size=1000, interval=interval, should_retry=self.should_retry
        )

    @abc.abstractmethod
    def write(self, records: list[Record]) -> None:
        """Runs on the tracker's own thread. After an error it gets the same records again."""

    def should_retry(self, error: Exception) -> bool:
        return True

    def on_step_end(self, trainer: "Trainer", status: Status) -> None:
        self._put(status, of_evaluation=False)

    def on_eval_end(self, trainer: "Trainer", status: Status) -> None:
        self._put(status, of_evaluation=True)

    def close(self) -> None:
        self._queue.close()

    def _put(self, status: Status, of_evaluation: bool) -> None:
        # A status repeats the last evaluation's results, which belong to that step alone.
        metrics = {
            name: value
            for name, value in status.metrics.items()
            if name.startswith(("eval/", "perf/eval_")) == of_evaluation
        }
        self._queue.put(Record(status.step, time.time(), metrics, of_evaluation))
