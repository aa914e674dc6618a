"""The batches of some steps, held two steps ahead of the devices.

Processes hear each other's flags a step late. So one that can't read a batch has to know that two
steps early, for all of them to stop before that step, and save.
"""

from collections import deque
from collections.abc import Callable
from typing import Self

from durax.data.batch import Batch
from durax.data.loader import DeviceBatches
from durax.train.phase_setup import PhaseSetup
from durax.train.schedule import RunSchedule

_STEPS_AHEAD = 2


class Prefetcher:
    """Gives the batches of the steps after `after`, up to `until`, all of one phase."""

    def __init__(self, setup: PhaseSetup, schedule: RunSchedule, after: int, until: int) -> None:
        self._setup, self._schedule = setup, schedule
        self._stretches = deque(schedule.timeline.stretches(after, until))
        self._batches: DeviceBatches | None = None
        self._left_in_stretch = 0
        self._fetched: deque[Batch] = deque()

    def fetch(self, give_up: Callable[[], bool]) -> None:
        """Have the next two batches ready. `give_up` is asked while storage keeps one waiting."""
        while len(self._fetched) < _STEPS_AHEAD and (self._left_in_stretch or self._stretches):
            if not self._left_in_stretch:
                self._start_stretch()
            assert self._batches
            while not self._batches.wait(seconds=0.2):
                if give_up():
                    return
            self._fetched.append(next(self._batches))
            self._left_in_stretch -= 1

    def take(self) -> Batch:
        return self._fetched.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._batches:
            self._batches.close()

    def _start_stretch(self) -> None:
        if self._batches:
            self._batches.close()
        segment, after, until = self._stretches.popleft()
        step = self._setup.train_step
        self._batches = DeviceBatches(
            self._schedule.data_of(after + 1),
            segment.row_after(after),
            step.shape,
            step.batch_template.inputs.sharding,
            self._setup.config.data.reuse_example_batch,
            segment.rows_per_step,
        )
        self._left_in_stretch = until - after
