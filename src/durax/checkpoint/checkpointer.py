"""What the training loop calls to save and to resume. Every process makes the same calls."""

import contextlib
import dataclasses
import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from durax import storage
from durax.checkpoint.architecture import check_architecture, check_arrays_fit
from durax.checkpoint.archive import Archive
from durax.checkpoint.background import Task
from durax.checkpoint.local import LocalTier
from durax.checkpoint.lock import RunLock
from durax.checkpoint.manifest import CheckpointInfo, Manifest
from durax.checkpoint.policy import (
    BACKUP,
    LOCAL,
    NONFINITE,
    PERIOD,
    PERMANENT,
    PHASE,
    PREEMPTION,
    TIMER,
    Policy,
    Timers,
    is_rolling,
)
from durax.checkpoint.retention import Retention
from durax.checkpoint.rewinds import Rewind
from durax.checkpoint.snapshot import take_snapshot
from durax.checkpoint.writer import COPY, Order, Writer, timing
from durax.config import Config, storable
from durax.errors import DuraxError
from durax.logging import EventLog
from durax.parallel import hosts

logger = logging.getLogger(__name__)


class Restored(NamedTuple):
    step: int
    state: Any
    progress: dict[str, Any]
    info: CheckpointInfo
    missing: tuple[str, ...] = ()  # the template's parts that the checkpoint, and `state`, lack
    is_local: bool = False  # then the step is not durable yet


class Checkpointer:
    def __init__(
        self,
        config: Config,
        events: EventLog,
        clock: Callable[[], float] = time.time,
        lock: RunLock | None = None,
    ) -> None:
        settings, run_dir = config.checkpoint, config.run_dir
        self._config, self._events, self._clock = config, events, clock
        self._timeout = settings.checkpoint_timeout_seconds
        self._timers = Timers(clock(), clock())
        self._archive = archive = Archive(run_dir, events, lock)
        policy = Policy(settings, config.evaluation)
        self._retention = Retention(run_dir, archive, policy, self._timeout)
        self._writer = Writer(settings, archive, self._retention, events)
        has_local = settings.local_checkpoint_directory and settings.enable_checkpointing
        self._local = LocalTier(settings, run_dir, archive, events) if has_local else None
        self._is_open = self._has_saved = self._has_put_a_save_off = False
        self._owed: dict[int, list[str]] = {}  # a durable save that only the local tier finished

    def saved_config(self) -> dict[str, Any] | None:
        """The settings of the newest checkpoint whose manifest is whole. Loads no arrays."""

        def read() -> dict[str, Any] | None:
            self._open()
            return next((tier.manifest(step).config for step, tier in self._newest_first()), None)

        return Task("the restore", read, self._timeout).result()

    def restore_latest(self, template: Any, config: Config | None = None) -> Restored | None:
        """The newest good checkpoint of either tier. None only for a run that has had none."""
        self._finish_all()
        started = time.time()
        if config:  # it is resolved by now, with the run's own rules for what to save and keep
            self._retention.policy = Policy(config.checkpoint, config.evaluation)

        def check(manifest: Manifest) -> None:
            source = f"checkpoint {manifest.step}"
            check_architecture(config or self._config, manifest.config, source)
            check_arrays_fit(config or self._config, manifest, template, source)

        def restore() -> tuple[Manifest, Any, Archive | LocalTier] | None:
            self._open(again=self._has_saved)  # only process 0 knows what it has deleted
            for step, tier in self._newest_first():
                if loaded := tier.load(step, template, check):
                    return *loaded, tier
            self._archive.check_that_none_was_lost()
            return None

        found = Task("the restore", restore, self._timeout).result()
        self._retention.doubt_after(found[0].step if found else -1)
        if not found:
            return None
        manifest, state, tier = found
        step, is_local = manifest.step, tier is self._local
        self._timers = Timers(self._clock(), manifest.backup_timer_start)
        self._owed = {step: _durable(manifest.reasons)} if is_local else {}
        spans = timing(started, "checkpointer", "checkpoint_manager")
        self._events.emit("restore", step, **spans, **{"local": True} if is_local else {})
        info, missing = manifest.info(tier.folder.path(step)), tuple(sorted({*template} - {*state}))
        return Restored(step, state, _copy(manifest.progress), info, missing, is_local)

    def timers(self) -> tuple[bool, bool]:
        """Whether a timed save and a timed backup fell due. Only process 0 says so, and once."""
        if hosts.index() > 0 or self._writer.pending:  # behind a slow save, it would only block
            return False, False
        rolling, backup = self._retention.policy.timers_due(self._timers, now := self._clock())
        rolling, self._has_put_a_save_off = rolling or self._has_put_a_save_off, False
        self._timers = self._timers.restarted(now, rolling, backup)
        return rolling, backup

    def reasons(
        self, step: int, timers: Sequence[int], metrics: Mapping[str, float] | None
    ) -> list[str]:
        """Why this step should be saved. `metrics` are those measured at this very step."""
        saves = self._archive.saves
        if metrics and (pending := self._writer.pending):
            saves = saves | {pending[0].step: pending[0]}
        reasons = self._retention.policy.reasons(step, timers, metrics, saves.values())
        reasons += [reason for reason in self._owed.get(step, ()) if reason not in reasons]
        # Only process 0 knows which of the ranked steps it has deleted.
        return hosts.from_leader("ranking", reasons) if metrics else reasons

    def rank_after(self, step: int) -> None:
        """Scores up to this step were measured under other settings, so they no longer rank."""
        self._retention.policy = dataclasses.replace(self._retention.policy, ranked_after=step)

    def save(
        self,
        step: int,
        state: Any,
        progress: dict[str, Any],
        reasons: Sequence[str],
        metrics: Mapping[str, float] | None,
        config: Config,
        before_commit: Callable[[], None] | None = None,
    ) -> None:
        """Copy `state`, which may then be donated, and write it in the background.

        `before_commit` is called there, in process 0, before the checkpoint begins to count.
        """
        started = time.time()
        self._open()
        local = self._local if {LOCAL, PREEMPTION} & {*reasons} else None
        durable = [] if self._put_off(step, _durable(reasons)) else _durable(reasons)
        if not (local or durable):
            return
        self._timers = self._timers.restarted(self._clock(), is_rolling(durable), BACKUP in durable)
        self._owed = {}
        finite = {k: float(v) for k, v in (metrics or {}).items() if math.isfinite(v)}
        manifest = Manifest(
            step, list(reasons), finite, self._clock(), self._timers.backup,
            storable(config), _copy(progress), arrays={}, files={},
        )  # fmt: skip
        if not local or self._must_precede_local(reasons):
            self._writer.finish()
        if local:
            local.finish()
        copy_started = time.time()
        snapshot = take_snapshot(state, with_replicas=local is not None)
        copied = timing(copy_started, COPY)
        before_commit, wait_for_local = before_commit or _do_nothing, _do_nothing
        if local:
            unless_urgent = _do_nothing if PREEMPTION in reasons else before_commit
            wait_for_local = local.start(manifest, snapshot, started, unless_urgent)
        if durable:
            with self._local_save_first():
                self._writer.finish()
            waited = timing(started + copied[f"{COPY}_duration_secs"], "wait_for_prev")
            spans = waited | {"wait_for_prev_start_time": started} | copied
            manifest, self._has_saved = dataclasses.replace(manifest, reasons=durable), True
            self._writer.start(
                Order(manifest, snapshot, started, spans, wait_for_local, before_commit)
            )

    def poll(self) -> list[CheckpointInfo]:
        """The durable checkpoints committed since the last call. Raises a failed save's error."""
        if self._writer.pending and self._writer.pending[1].done():
            with self._local_save_first():
                self._writer.finish()
        committed, self._writer.unreported = self._writer.unreported, []
        return committed

    def wait(self) -> list[CheckpointInfo]:
        """Like `poll`, after the saves in progress have ended."""
        self._finish_all()
        return self.poll()

    def mark_good(self, step: int) -> None:
        """Training has gone on soundly from every save up to `step`. Cheap enough for each step."""
        self._retention.mark_good(step)
        if self._has_saved and not self._writer.pending:
            self._retention.prune_if_newly_sound([info.step for info in self._writer.unreported])

    def known_good(self, before: int) -> list[int]:
        """The vouched steps below `before` that either tier holds, oldest first."""
        self._finish_all()
        self._open()
        saves = (self._local.saves if self._local else {}) | self._archive.saves
        steps = [step for step in self._retention.sound(saves.values()) if step < before]
        return hosts.from_leader("sound checkpoints", steps)

    def rewind(self, to_step: int, skip: Sequence[int] | None, cause: str) -> None:
        """Record a rewind and set later checkpoints aside. `restore_latest` then gives the step."""
        self._finish_all()

        def rewind() -> None:
            self._open()
            self._archive.record_rewind(to_step, skip, cause)
            self._open(again=True)

        Task(f"the rewind to step {to_step}", rewind, self._timeout).result()
        self._retention.doubt_after(to_step)
        self._writer.unreported = [i for i in self._writer.unreported if i.step <= to_step]

    def rewinds(self) -> list[Rewind]:
        """Every rewind and rollback so far, oldest first."""
        self._open()
        return list(self._archive.rewinds)

    def hold(self, step: int) -> Callable[[], None]:
        """Keep this step until the returned function is called, from any thread."""
        return self._retention.holds.add(step)

    def prune(self) -> None:
        """Delete what only a hold, or a caller who had yet to hear of it, kept so far."""
        self.wait()
        self._retention.start_pruning([])
        self._retention.wait()

    def close(self) -> None:
        """A process that has saved nothing leaves the run as it was."""
        self.wait()
        if self._has_saved:
            self.prune()

    def _open(self, again: bool = False) -> None:
        if again or not self._is_open:
            self._archive.open()
            self._retention.open()
            if self._local:
                self._local.open()
            self._is_open = True

    def _newest_first(self) -> list[tuple[int, Archive | LocalTier]]:
        """Of one step in both tiers the durable comes first, as only that one is ever amended."""
        tiers: list[Archive | LocalTier] = [self._archive, *([self._local] if self._local else [])]
        return sorted(((s, tier) for tier in tiers for s in tier.saves), key=lambda pair: -pair[0])

    def _put_off(self, step: int, reasons: Sequence[str]) -> bool:
        """In an outage of gs://, training goes on, and `timers` makes up for a routine save."""
        is_routine = bool(reasons) and {*reasons} <= {PERIOD, TIMER}
        if not (is_routine and storage.is_remote(self._config.run_dir)):
            return False
        if not hosts.on_leader("the save before", self._writer.is_stuck):
            return False
        if hosts.index() == 0 and not self._has_put_a_save_off:
            logger.warning("a save is stuck, so those from step %d on wait until it ends", step)
        self._has_put_a_save_off = True
        return True

    def _must_precede_local(self, reasons: Sequence[str]) -> bool:
        """A restart from a later local step would never make up for the save that is under way."""
        kept_for_good = {PHASE} if PREEMPTION in reasons else PERMANENT
        pending = self._writer.pending
        return pending is not None and not kept_for_good.isdisjoint(pending[0].reasons)

    @contextlib.contextmanager
    def _local_save_first(self) -> Iterator[None]:
        """A failed durable save ends the process, which must not cut a local one off."""
        try:
            yield
        except DuraxError:
            if self._local:
                self._local.finish()
            raise

    def _finish_all(self) -> None:
        if self._local:
            self._local.finish()
        self._writer.finish()
        self._retention.wait()


def _durable(reasons: Sequence[str]) -> list[str]:
    """The reasons for a durable save; none if the step is only for the local tier."""
    durable = [reason for reason in reasons if reason != LOCAL]
    return [] if LOCAL in reasons and durable == [NONFINITE] else durable


def _do_nothing() -> None:
    pass


def _copy(progress: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(progress))
