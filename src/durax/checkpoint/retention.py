"""Deletes the checkpoints that no rule keeps, and remembers which ones are known to be good.

Every process makes the same calls, and process 0 alone touches the storage.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

from durax import storage
from durax.checkpoint.folder import SUPERSEDED
from durax.checkpoint.policy import Policy
from durax.checkpoint.records import read_record, write_record
from durax.checkpoint.tier import Emit, StorageTask, Tier
from durax.errors import DamageError, DuraxError
from durax.parallel import hosts

logger = logging.getLogger(__name__)

GOOD_STEP_FILE = "sound.json"


class Retention:
    def __init__(self, run_dir: str, tier: Tier, policy: Policy, emit: Emit) -> None:
        self.policy = policy
        self._location, self._tier, self._emit = f"{run_dir}/{GOOD_STEP_FILE}", tier, emit
        self.good_step: int | None = None  # every save up to it is known to be good
        self._recorded = -1  # the step in the file
        self._pruned_for = -1  # the newest good save when old checkpoints were last deleted
        self._pruning: StorageTask[None] | None = None
        self._held: dict[object, int] = {}  # the steps that other threads are reading
        self._released = threading.Condition()

    def open(self) -> None:
        if hosts.index() == 0 and self.good_step is None:
            with contextlib.suppress(DamageError):  # training on proves them again
                if record := read_record(self._location, "step"):
                    self._recorded = record["step"]
                    self.good_step = min(self._recorded, max(self._tier.saves, default=-1))

    def mark_good(self, step: int) -> None:
        self.good_step = step if self.good_step is None else max(step, self.good_step)

    def doubt_after(self, step: int) -> None:
        """Later steps are going to be saved anew, so what was said of the old ones is void."""
        if self.good_step is not None:
            self.good_step = min(step, self.good_step)
        self._pruned_for = min(step, self._pruned_for)

    def before_commit(self, step: int) -> None:
        if self._recorded >= step:
            self._record(step - 1)

    def hold(self, step: int) -> Callable[[], None]:
        def release() -> None:
            with self._released:
                self._held.pop(release, None)
                self._released.notify_all()

        with self._released:
            self._held[release] = step
        return release

    def wait_for_release(self, step: int) -> None:
        with self._released:
            self._released.wait_for(lambda: not self._is_held(step))

    def prune(self, spared: Sequence[int]) -> None:
        # Without a verified checkpoint, one that looks expired may be all that can be read.
        if hosts.index() > 0 or not self._tier.verified:
            return
        good_step, self._pruned_for = self.good_step, self._newest_good_save()
        with _only_warning():
            if self._pruned_for > self._recorded:
                self._record(self._pruned_for)
        with _only_warning():
            for step in self._tier.folder.steps(SUPERSEDED):
                if good_step is not None and good_step > step:
                    self._delete(f"{step}{SUPERSEDED}")
            # A superseded checkpoint would come back in place of its step.
            spared = [*spared, *self._tier.folder.steps(SUPERSEDED)]
            for step in self.policy.expired(self._tier.saves.values(), good_step):
                if step not in spared and not self._is_held(step):
                    with _only_warning():
                        self._delete(step)
                        self._tier.forget(step)
                        self._emit("delete", step, cause="no retention rule keeps it")

    def prune_if_newly_good(self, spared: Sequence[int]) -> None:
        """A save that has proved good frees the one that was kept in its place."""
        is_busy = self._pruning is not None and not self._pruning.done()
        if hosts.index() > 0 or is_busy or not self._tier.verified:
            return
        if self._newest_good_save() > self._pruned_for:
            self.start_pruning(spared)

    def start_pruning(self, spared: Sequence[int]) -> None:
        self.wait()
        name = "the deletion of old checkpoints"
        self._pruning = self._tier.start(name, lambda: self.prune(spared))

    def wait(self) -> None:
        pruning, self._pruning = self._pruning, None
        if pruning:
            with _only_warning():
                pruning.result()

    def _is_held(self, step: int) -> bool:
        with self._released:
            return step in self._held.values()

    def _newest_good_save(self) -> int:
        last = -1 if self.good_step is None else self.good_step
        return max((step for step in self._tier.saves if step <= last), default=-1)

    def _delete(self, name: int | str) -> None:
        with storage.retryable(f"delete {self._tier.folder.path(name)}"):
            self._tier.confirm_lock()
            self._tier.folder.delete(name)

    def _record(self, step: int) -> None:
        self._tier.confirm_lock()
        write_record(self._location, step=step)
        self._recorded = step


@contextlib.contextmanager
def _only_warning() -> Iterator[None]:
    """A failure here costs only space, so the run goes on."""
    try:
        yield
    except DuraxError as error:
        logger.warning("%s", error)
