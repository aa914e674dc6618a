"""The local tier: frequent saves on each host's own disk, which a restart takes if they are newest.

Each process stores all that its devices hold, so it restores without the others' disks. The tier
is only a shortcut: whatever goes wrong here is a warning, and the durable checkpoints remain.
Every process makes the same calls.
"""

import dataclasses
import hashlib
import logging
import os
import time
import uuid
from collections.abc import Callable
from typing import Any

import jax

from durax import storage
from durax.checkpoint import store
from durax.checkpoint.archive import Archive
from durax.checkpoint.background import Task
from durax.checkpoint.folder import CheckpointFolder
from durax.checkpoint.integrity import check_files, take_inventory, write_manifest
from durax.checkpoint.loading import load_arrays, parts_in
from durax.checkpoint.manifest import DamageError, Manifest
from durax.checkpoint.policy import Save
from durax.checkpoint.records import read_record, write_record
from durax.checkpoint.snapshot import describe
from durax.config import CheckpointConfig
from durax.config.config import absolute
from durax.errors import DuraxError, RetryableError
from durax.logging import EventLog
from durax.parallel import hosts

logger = logging.getLogger(__name__)

RUN_ID_FILE = "run_id.json"  # in the run's folder: tells it from an earlier run that was there
LINEAGE_FILE = "lineage.json"  # in a local checkpoint: that id, and the run's rewinds till then
_SECONDS_BEFORE_COMMIT = 3.0  # no longer, since this tier matters most in an outage of gs://
_SAVE, _RESTORE = "local checkpoint save", "local checkpoint restore"


class LocalTier:
    def __init__(
        self, config: CheckpointConfig, run_dir: str, archive: Archive, events: EventLog
    ) -> None:
        self.saves: dict[int, Save] = {}  # those that every process has
        # Runs of one name may differ in base_output_directory, and share this disk.
        name = f"{os.path.basename(run_dir)}-{hashlib.sha256(run_dir.encode()).hexdigest()[:8]}"
        root = absolute(config.local_checkpoint_directory)
        self.folder = CheckpointFolder(f"{root}/{name}/process_{jax.process_index()}")
        self._id_location, self._archive, self._events = f"{run_dir}/{RUN_ID_FILE}", archive, events
        self._timeout = config.checkpoint_timeout_seconds
        self._run_id: str | None = None
        self._pending: Task[None] | None = None
        self._is_hung = False

    def open(self) -> None:
        """Learn which steps every process has. Call after the archive is open."""
        self._run_id = hosts.on_leader(_RESTORE, self._read_run_id)
        try:
            own = self._current_saves()
        except DuraxError as error:
            logger.warning("the local checkpoints are not used: %s", error)
            own = []
        everyones = [[Save(*save) for save in saves] for saves in hosts.gather(_RESTORE, own)]
        shared = set.intersection(*({save.step for save in saves} for saves in everyones))
        self.saves = {save.step: save for save in everyones[0] if save.step in shared}

    def manifest(self, step: int) -> Manifest:
        """Process 0's, whose checksums show whether the others' data belongs with it."""
        return Manifest(**hosts.on_leader(_RESTORE, lambda: vars(self.folder.manifest(step))))

    def load(
        self, step: int, template: Any, check: Callable[[Manifest], None]
    ) -> tuple[Manifest, Any] | None:
        """None if any process can't read its part, as after damage or on another mesh."""
        path = self.folder.path(step)

        def check_own_files() -> None:
            try:
                check_files(path, self.folder.manifest(step))
            except DamageError as damage:
                raise RetryableError(str(damage)) from None  # reaches the others as the same kind

        try:
            hosts.together(_RESTORE, check_own_files)
            check(manifest := self.manifest(step))
            return manifest, load_arrays(path, manifest, parts_in(manifest, template))
        except (DamageError, RetryableError) as error:
            self._report_failure(step, f"it can't be restored: {error}")
            del self.saves[step]
            return None

    def start(
        self, manifest: Manifest, snapshot: Any, started: float, before_commit: Callable[[], None]
    ) -> Callable[[], None]:
        """Write in the background, once the save before is finished. Returns a wait for it."""
        if self._is_hung:
            return lambda: None
        blocked = time.time() - started

        def write() -> None:
            try:
                self._write(manifest, snapshot, before_commit)
            except DuraxError as error:
                self._report_failure(manifest.step, str(error))
            else:
                spans = {"seconds": time.time() - started, "blocking_seconds": blocked}
                path = self.folder.path(manifest.step)
                self._events.emit("local_commit", manifest.step, path=path, **spans)

        task = self._pending = Task(f"the local save of step {manifest.step}", write, self._timeout)

        def wait() -> None:
            task.ends_within(self._timeout / 2)  # a hung disk leaves the durable save its time

        return wait

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        try:
            if pending:
                pending.result()
        except RetryableError as error:
            self._is_hung = True  # its thread may still make exchanges, which would mix with ours
            logger.warning("%s, so no more local checkpoints are saved", error)

    def _write(self, manifest: Manifest, snapshot: Any, before_commit: Callable[[], None]) -> None:
        step = manifest.step
        self._run_id, saved_at = hosts.on_leader(_SAVE, lambda: (self._claim(), manifest.time))
        manifest = dataclasses.replace(manifest, time=saved_at, arrays=describe(snapshot, _SAVE))
        # One older step stays. The rest go first, since a RAM disk has little room.
        kept = max((other for other in self.saves if other < step), default=None)
        self.saves = {other: save for other, save in self.saves.items() if other == kept}

        def write_own() -> None:
            with storage.retryable(f"save {self.folder.path(step)}"):
                self.folder.tidy()
                for other in set(self.folder.steps()) - {kept, step}:
                    self.folder.delete(other)
                draft = self.folder.begin(step)
                try:
                    store.write_whole(draft, snapshot)
                    rewinds = len(self._archive.rewinds)
                    write_record(f"{draft}/{LINEAGE_FILE}", run_id=self._run_id, rewinds=rewinds)
                    files = take_inventory(draft)
                    write_manifest(draft, dataclasses.replace(manifest, files=files))
                    if hosts.index() == 0:
                        waiting = Task("the wait before a commit", before_commit, self._timeout)
                        waiting.ends_within(_SECONDS_BEFORE_COMMIT)
                    self.folder.commit(step, draft)
                finally:
                    self.folder.tidy()

        hosts.together(_SAVE, write_own)
        self.saves = self.saves | {step: Save.of(manifest)}

    def _claim(self) -> str:
        """The run's id, which the first local save makes."""
        self._archive.check_lock()
        if self._run_id:
            return self._run_id
        write_record(self._id_location, run_id=(run_id := uuid.uuid4().hex))
        return run_id

    def _read_run_id(self) -> str | None:
        try:
            return (read_record(self._id_location, "run_id") or {}).get("run_id")
        except DamageError:
            return None

    def _current_saves(self) -> list[Save]:
        manifests = self.folder.manifests().values()
        return [Save.of(m) for m in manifests if isinstance(m, Manifest) and self._is_current(m)]

    def _is_current(self, manifest: Manifest) -> bool:
        """False if the run was removed, rewound or taken elsewhere since this was saved."""
        location = f"{self.folder.path(manifest.step)}/{LINEAGE_FILE}"
        try:
            lineage = read_record(location, "run_id", "rewinds")
        except DamageError:
            return False
        if not lineage or lineage["run_id"] != self._run_id:
            return False
        later_rewinds = self._archive.rewinds[lineage["rewinds"] :]
        is_rewound = any(rewind["to"] < manifest.step for rewind in later_rewinds)
        # A job on other hosts has trained from an earlier step, perhaps with other settings.
        is_abandoned = any(
            save.step <= manifest.step and save.time > manifest.time
            for save in self._archive.saves.values()
        )
        return not (is_rewound or is_abandoned)

    def _report_failure(self, step: int, cause: str) -> None:
        self._events.emit("local_failed", step, cause=cause)
        if hosts.index() == 0:
            logger.warning("going on without the local checkpoint of step %d: %s", step, cause)
