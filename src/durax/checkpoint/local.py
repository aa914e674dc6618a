"""The local tier: frequent saves on each host's own disk, which a restart takes if they are newest.

It is only a shortcut: whatever goes wrong here is a warning, and the durable checkpoints remain.
"""

import dataclasses
import hashlib
import logging
import os
import stat
import time
import uuid
from typing import Any

import jax

from durax import storage
from durax.checkpoint.durable import DurableTier
from durax.checkpoint.manifest import Manifest
from durax.checkpoint.policy import PREEMPTION, Save
from durax.checkpoint.records import read_record, write_record
from durax.checkpoint.snapshot import describe
from durax.checkpoint.tier import SECONDS_TO_RETRY_A_DISK, Check, Emit, SaveRequest, Task, Tier
from durax.config.config import absolute
from durax.errors import DamageError, DuraxError, InputError, RetryableError
from durax.parallel import hosts

logger = logging.getLogger(__name__)

RUN_ID_FILE = "run_id.json"  # in the run's folder: tells it from an earlier run that was there
LINEAGE_FILE = "lineage.json"  # in a local checkpoint: that id, and the run's rewinds till then
_SECONDS_BEFORE_COMMIT = 3.0  # no longer, since this tier matters most when the other is out
_EXCHANGE = "local checkpoints"


class LocalTier(Tier):
    def __init__(self, directory: str, run_dir: str, durable: DurableTier, emit: Emit) -> None:
        # Runs of one name may differ in base_output_directory, and share this disk.
        name = f"{os.path.basename(run_dir)}-{hashlib.sha256(run_dir.encode()).hexdigest()[:8]}"
        self._root = f"{absolute(directory)}/{name}"
        location = f"{self._root}/process_{jax.process_index()}"
        super().__init__(location, is_shared=False, timeout=durable.timeout, emit=emit)
        self._id_location, self._durable = f"{run_dir}/{RUN_ID_FILE}", durable
        self._run_id: str | None = None
        self._saving: Task[None] | None = None
        self._is_hung = False

    def open(self) -> None:
        """Learn which steps every process has. Call it once the durable tier is open."""
        self._run_id = hosts.on_leader(_EXCHANGE, self._read_run_id)
        with storage.retry_limit(SECONDS_TO_RETRY_A_DISK):
            everyones = hosts.together(_EXCHANGE, self._own_saves)
        shared = set.intersection(*({save[0] for save in saves} for saves in everyones))
        self.saves = {save[0]: Save(*save) for save in everyones[0] if save[0] in shared}

    def restore(self, step: int, template: Any, check: Check) -> tuple[Manifest, Any] | None:
        """None if any process can't read its part, as after damage or on another mesh."""
        try:
            with storage.retry_limit(SECONDS_TO_RETRY_A_DISK):
                return self.load(step, template, check)
        except (DamageError, RetryableError) as error:
            self._report_failure(step, f"it can't be restored: {error}")
            self.forget(step)
            return None

    def save(self, request: SaveRequest) -> Task[None] | None:
        """Call it once the save before is finished."""
        step, blocked = request.manifest.step, time.time() - request.started

        def write() -> None:
            try:
                self._write(request)
            except DuraxError as error:
                self._report_failure(step, str(error))
            else:
                spans = {"seconds": time.time() - request.started, "blocking_seconds": blocked}
                self._emit("local_commit", step, path=self.folder.path(step), **spans)

        if not self._is_hung:
            self._saving = self.start(f"the local save of step {step}", write)
        return self._saving

    def finish(self) -> None:
        saving, self._saving = self._saving, None
        try:
            if saving:
                saving.result()
        except RetryableError as error:
            self._is_hung = True  # its thread may still make exchanges, which would mix with ours
            logger.warning("%s, so no more local checkpoints are saved", error)

    def _write(self, request: SaveRequest) -> None:
        manifest, step = request.manifest, request.manifest.step
        self._run_id, saved_at = hosts.on_leader(_EXCHANGE, lambda: (self._id(), manifest.time))
        arrays = describe(request.snapshot, _EXCHANGE)
        # One older step stays. The rest go first, since a RAM disk has little room.
        kept = max((other for other in self.saves if other < step), default=None)
        self.saves = {other: save for other, save in self.saves.items() if other == kept}

        def make_room() -> None:
            os.makedirs(self._root, mode=0o700, exist_ok=True)
            self._keep_private()
            self.folder.tidy()
            for other in set(self.folder.steps()) - {kept, step}:
                self.folder.delete(other)

        def before_commit(draft: str) -> None:
            rewinds = len(self._durable.rewinds)
            write_record(f"{draft}/{LINEAGE_FILE}", run_id=self._run_id, rewinds=rewinds)
            if hosts.index() == 0 and PREEMPTION not in manifest.reasons:
                waiting = self.start("the wait before a commit", request.before_commit)
                waiting.ends_within(_SECONDS_BEFORE_COMMIT)

        self.on_owners(f"save {self.folder.path(step)}", make_room)
        manifest = dataclasses.replace(manifest, time=saved_at, arrays=arrays)
        self.write(manifest, request.snapshot, before_commit)

    def _keep_private(self) -> None:
        """A folder such as /dev/shm is open to every user, who could also have made this one."""
        status = os.lstat(self._root)
        if status.st_uid != os.geteuid():
            raise InputError(
                f"{self._root} belongs to another user. Remove it, or choose another "
                "local_checkpoint_directory."
            )
        if stat.S_IMODE(status.st_mode) != 0o700:
            os.chmod(self._root, 0o700)

    def _id(self) -> str:
        """The run's id, which the first local save makes."""
        self._durable.check_lock()
        if self._run_id:
            return self._run_id
        write_record(self._id_location, run_id=(run_id := uuid.uuid4().hex))
        return run_id

    def _read_run_id(self) -> str | None:
        try:
            return (read_record(self._id_location, "run_id") or {}).get("run_id")
        except DamageError:
            return None

    def _own_saves(self) -> list[Save]:
        try:
            with storage.retryable(f"open {self._root}"):
                if os.path.lexists(self._root):
                    self._keep_private()
            whole = [m for m in self.folder.manifests().values() if isinstance(m, Manifest)]
            return [Save.of(manifest) for manifest in whole if self._is_current(manifest)]
        except RetryableError as error:
            logger.warning("the local checkpoints are not used: %s", error)
            return []

    def _is_current(self, manifest: Manifest) -> bool:
        """False if the run was removed, rewound or taken elsewhere since this was saved."""
        location = f"{self.folder.path(manifest.step)}/{LINEAGE_FILE}"
        try:
            lineage = read_record(location, "run_id", "rewinds")
        except DamageError:
            return False
        if not lineage or lineage["run_id"] != self._run_id:
            return False
        later_rewinds = self._durable.rewinds[lineage["rewinds"] :]
        is_rewound = any(rewind["to"] < manifest.step for rewind in later_rewinds)
        # A job on other hosts has trained from an earlier step, perhaps with other settings.
        is_abandoned = any(
            save.step <= manifest.step and save.time > manifest.time
            for save in self._durable.saves.values()
        )
        return not (is_rewound or is_abandoned)

    def _report_failure(self, step: int, cause: str) -> None:
        self._emit("local_failed", step, cause=cause)
        if hosts.index() == 0:
            logger.warning("going on without the local checkpoint of step %d: %s", step, cause)
