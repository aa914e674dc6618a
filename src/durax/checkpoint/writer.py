"""Makes one save at a time durable, in the background, and reports what became of it."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from durax.checkpoint.archive import Archive
from durax.checkpoint.background import Task
from durax.checkpoint.manifest import CheckpointInfo, Manifest
from durax.checkpoint.policy import BEST, PERMANENT, Save
from durax.checkpoint.retention import Retention
from durax.checkpoint.snapshot import describe
from durax.config import CheckpointConfig
from durax.errors import DuraxError
from durax.logging import EventLog

Timing = dict[str, float]
COPY = "checkpointer_blocking"
# A save is stuck when it has taken this long, and this many times as long as the quickest one.
STUCK_SECONDS, STUCK_FACTOR = 30.0, 3


@dataclasses.dataclass
class Order:
    """A save to be written."""

    manifest: Manifest
    snapshot: Any
    started: float
    timing: Timing
    before_write: Callable[[], None]
    before_commit: Callable[[], None]


class Writer:
    def __init__(
        self, config: CheckpointConfig, archive: Archive, retention: Retention, events: EventLog
    ) -> None:
        self.pending: tuple[Save, Task[CheckpointInfo]] | None = None
        self.unreported: list[CheckpointInfo] = []
        self._archive, self._retention, self._events = archive, retention, events
        self._timeout = config.checkpoint_timeout_seconds
        self._is_synchronous = not config.async_checkpointing
        self._quickest_seconds = math.inf

    def start(self, order: Order) -> None:
        """Call once the save before has been finished."""
        manifest, step = order.manifest, order.manifest.step
        if (saved := self._archive.newest) and saved.step == step:
            with self._reporting_failure(step):
                if describe(order.snapshot) == saved.arrays:
                    return self._amend(saved, manifest)
            # The step stays permanent, but its old scores are void.
            manifest.reasons.extend(sorted(PERMANENT & set(saved.reasons) - set(manifest.reasons)))
        self._retention.doubt_after(step - 1)
        if not self._is_synchronous:
            self._announce(order)
        spared = [info.step for info in self.unreported]
        task = Task(f"the save of step {step}", lambda: self._write(order, spared), self._timeout)
        self.pending = Save.of(manifest), task
        if self._is_synchronous:
            self.finish()

    def finish(self) -> None:
        """Wait for the save in progress. Raises its error."""
        if self.pending:
            save, task = self.pending
            with self._reporting_failure(save.step):
                self.unreported.append(task.result())
            self.pending = None

    def is_stuck(self) -> bool:
        """Wait for the save in progress, but only for as long as a healthy one might take."""
        usual = 0.0 if math.isinf(self._quickest_seconds) else self._quickest_seconds
        limit = max(STUCK_SECONDS, STUCK_FACTOR * usual)
        return self.pending is not None and not self.pending[1].ends_within(limit)

    def _write(self, order: Order, spared: list[int]) -> CheckpointInfo:
        step = order.manifest.step

        def before_commit() -> None:
            order.before_commit()
            self._retention.before_commit(step)

        order.before_write()
        described = dataclasses.replace(order.manifest, arrays=describe(order.snapshot))
        self._retention.wait()
        self._retention.holds.wait_for_release(step)  # an upload may be reading what this replaces
        info = self._archive.write(described, order.snapshot, before_commit)
        if self._is_synchronous:
            order.timing.update(timing(order.timing[f"{COPY}_start_time"], COPY))
            self._announce(order)
        seconds = time.time() - order.started
        self._quickest_seconds = min(seconds, self._quickest_seconds)
        self._events.emit("commit", step, bytes=info.bytes, seconds=seconds, path=info.path)
        self._retention.prune(spared)
        return info

    def _announce(self, order: Order) -> None:
        self._events.emit(
            "save",
            order.manifest.step,
            reasons=order.manifest.reasons,
            synchronous=self._is_synchronous,
            reached_preemption="preemption" in order.manifest.reasons,
            get_old_steps_duration_secs=0.0,  # old steps are deleted in the background
            **order.timing | timing(order.started, "checkpoint_manager_blocking"),
        )

    def _amend(self, saved: Manifest, manifest: Manifest) -> None:
        """The same arrays are not written twice, but new reasons, scores and progress are."""
        manifest = dataclasses.replace(
            manifest,
            reasons=list(dict.fromkeys(saved.reasons + manifest.reasons)),
            metrics=saved.metrics | manifest.metrics,
            time=saved.time,
            arrays=saved.arrays,
            files=saved.files,
        )
        self._retention.wait()
        name = f"the save of step {saved.step}"
        info = Task(name, lambda: self._archive.amend(manifest), self._timeout).result()
        if BEST in manifest.reasons and BEST not in saved.reasons:
            self.unreported = [*(old for old in self.unreported if old.step != info.step), info]

    @contextlib.contextmanager
    def _reporting_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except DuraxError as error:
            self.pending = None
            self._events.emit("save_failed", step, cause=str(error))
            raise


def timing(started: float, *names: str) -> Timing:
    """A span that ends now, under the names of Orbax's statistics."""
    span = {"start_time": started, "duration_secs": time.time() - started}
    return {f"{name}_{key}": value for name in names for key, value in span.items()}
