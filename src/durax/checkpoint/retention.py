"""Deletes the checkpoints that no rule keeps, and remembers which ones training has gone on from.

Every process makes the same calls, and process 0 alone touches the storage.
"""

import contextlib
import logging
from collections.abc import Iterable, Sequence

from durax.checkpoint.archive import Archive
from durax.checkpoint.background import Holds, Task
from durax.checkpoint.manifest import DamageError
from durax.checkpoint.policy import Policy, Save, known_good
from durax.checkpoint.records import read_record, write_record
from durax.errors import DuraxError
from durax.parallel import hosts

logger = logging.getLogger(__name__)

SOUND_FILE = "sound.json"


class Retention:
    def __init__(self, run_dir: str, archive: Archive, policy: Policy, timeout: float) -> None:
        self.policy, self.holds = policy, Holds()
        self._location, self._archive, self._timeout = f"{run_dir}/{SOUND_FILE}", archive, timeout
        self._vouched: int | None = None  # training has gone on from every save up to this step
        self._recorded = -1  # the step in the file
        self._pruned_for = -1  # the newest vouched save when old checkpoints were last deleted
        self._pruning: Task[None] | None = None

    def open(self) -> None:
        if hosts.index() == 0 and self._vouched is None:
            with contextlib.suppress(DamageError):  # training on vouches for them again
                if record := read_record(self._location, "step"):
                    self._recorded = record["step"]
                    self._vouched = min(self._recorded, max(self._archive.saves, default=-1))

    def mark_good(self, step: int) -> None:
        self._vouched = step if self._vouched is None else max(step, self._vouched)

    def doubt_after(self, step: int) -> None:
        """Later steps are going to be saved anew, so what was said of the old ones is void."""
        if self._vouched is not None:
            self._vouched = min(step, self._vouched)
        self._pruned_for = min(step, self._pruned_for)

    def sound(self, saves: Iterable[Save]) -> list[int]:
        return known_good(saves, self._vouched)

    def before_commit(self, step: int) -> None:
        if hosts.index() == 0 and self._recorded >= step:
            self._record(step - 1)

    def prune(self, spared: Sequence[int]) -> None:
        # `newest` is known to be good. Without one, what looks expired may be all that can be read.
        if hosts.index() > 0 or not self._archive.newest:
            return
        saves, vouched = list(self._archive.saves.values()), self._vouched
        self._pruned_for = self._newest_up_to(vouched)
        try:
            if self._pruned_for > self._recorded:
                self._record(self._pruned_for)
        except DuraxError as error:
            logger.warning("%s", error)
        for step in self.policy.expired(saves, vouched):
            if step not in spared and step not in self.holds:
                self._archive.delete(step)

    def prune_if_newly_sound(self, spared: Sequence[int]) -> None:
        """In the background: a save that has proved sound frees the one that was kept for it."""
        is_busy = self._pruning is not None and not self._pruning.done()
        if hosts.index() > 0 or is_busy or not self._archive.newest:
            return
        if self._newest_up_to(self._vouched) > self._pruned_for:
            self.start_pruning(spared)

    def start_pruning(self, spared: Sequence[int]) -> None:
        name = "the deletion of old checkpoints"
        self._pruning = Task(name, lambda: self.prune(spared), self._timeout)

    def wait(self) -> None:
        pruning, self._pruning = self._pruning, None
        try:
            if pruning:
                pruning.result()
        except DuraxError as error:  # this costs only space
            logger.warning("%s", error)

    def _newest_up_to(self, last: int | None) -> int:
        steps = self._archive.saves
        return -1 if last is None else max((step for step in steps if step <= last), default=-1)

    def _record(self, step: int) -> None:
        self._archive.confirm_lock()
        write_record(self._location, step=step)
        self._recorded = step
