"""The batches of some steps, held two steps ahead of the devices.

A vote is counted a step after it is cast. So a process that can't read a batch has to know that two
steps early, for all processes to stop before that step, and save.
"""

from collections import deque
from collections.abc import Callable

from durax.data.batch import Batch
from durax.data.loader import DeviceBatches
from durax.train.phase_setup import PhaseSetup
from durax.train.schedule import RunSchedule

_STEPS_AHEAD = 2


class Feed:
    def __init__(self, recipe: PhaseSetup, campaign: RunSchedule, after: int, until: int) -> None:
        self._recipe, self._campaign = recipe, campaign
        self._stretches = deque(campaign.timeline.stretches(after, until))
        self._batches: DeviceBatches | None = None
        self._left_in_stretch = 0
        self._in_hand: deque[Batch] = deque()

    def look_ahead(self, give_up: Callable[[], bool]) -> None:
        """Fetch the next two batches. `give_up` is asked while storage keeps one waiting."""
        while len(self._in_hand) < _STEPS_AHEAD and (self._left_in_stretch or self._stretches):
            if not self._left_in_stretch:
                self._start_stretch()
            assert self._batches
            while not self._batches.wait(seconds=0.2):
                if give_up():
                    return
            self._in_hand.append(next(self._batches))
            self._left_in_stretch -= 1

    def take(self) -> Batch:
        return self._in_hand.popleft()

    def close(self) -> None:
        if self._batches:
            self._batches.close()

    def _start_stretch(self) -> None:
        self.close()
        segment, after, until = self._stretches.popleft()
        step, reuse = self._recipe.train_step, self._recipe.config.data.reuse_example_batch
        data, sharding = self._campaign.data_of(after + 1), step.batch_template.inputs.sharding
        self._batches = DeviceBatches(
            data, segment.row_after(after), step.shape, sharding, reuse, segment.rows_per_step
        )
        self._left_in_stretch = until - after
