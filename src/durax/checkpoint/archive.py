"""The checkpoints of a running job: loads them, commits new ones, deletes old ones.

Every process makes the same calls. Each writes and reads its own shards; process 0 does the rest,
and shares the outcome, so that all of them fail for the same stated cause.
"""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from durax import storage
from durax.checkpoint import store
from durax.checkpoint.files import retrying
from durax.checkpoint.folder import CheckpointFolder
from durax.checkpoint.integrity import check_files, take_inventory, write_manifest
from durax.checkpoint.loading import load_arrays, parts_in
from durax.checkpoint.lock import RunLock
from durax.checkpoint.manifest import CheckpointInfo, DamageError, Manifest
from durax.checkpoint.policy import Save
from durax.checkpoint.reading import none_left
from durax.checkpoint.rewinds import Rewind, Rewinds
from durax.errors import DuraxError
from durax.logging import EventLog, iterate_json_lines
from durax.logging.events import EVENTS_FILE
from durax.parallel import hosts

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Archive:
    def __init__(self, run_dir: str, events: EventLog, lock: RunLock | None) -> None:
        self.folder = CheckpointFolder(f"{run_dir}/checkpoints")
        self.saves: dict[int, Save] = {}  # the durable ones
        self.newest: Manifest | None = None
        self.rewinds: list[Rewind] = []
        self._run_dir, self._events, self._lock = run_dir, events, lock

    def open(self) -> None:
        """Clear what a killed job left, and learn which checkpoints there are."""
        saves, self.rewinds = self._on_leader(f"open {self.folder.location}", self._scan)
        self.saves, self.newest = {save[0]: Save(*save) for save in saves}, None

    def manifest(self, step: int) -> Manifest:
        action = f"read {self.folder.path(step)}"
        return Manifest(**self._on_leader(action, lambda: vars(self.folder.manifest(step))))

    def load(
        self, step: int, template: Any, check: Callable[[Manifest], None]
    ) -> tuple[Manifest, Any] | None:
        """The state, after `check` passed its manifest. None if it was damaged, and set aside."""
        try:
            manifest = self._checked_manifest(step)
            check(manifest)
            state = load_arrays(self.folder.path(step), manifest, parts_in(manifest, template))
        except DamageError as damage:
            self._set_aside(step, str(damage))
            return None
        self.newest = manifest
        return manifest, state

    def check_that_none_was_lost(self) -> None:
        """For a run without a checkpoint: refuse to start it again if it ought to have one."""
        self._on_leader(f"read {self._run_dir}", self._check_that_none_was_lost)

    def record_rewind(self, to_step: int, skip: Sequence[int] | None, cause: str) -> None:
        """The next `open` carries it out."""
        action = f"rewind {self._run_dir}"
        self._on_leader(action, lambda: Rewinds(self._run_dir).add(to_step, skip, cause))

    def write(
        self, manifest: Manifest, snapshot: Any, before_commit: Callable[[], None]
    ) -> CheckpointInfo:
        """Make a checkpoint durable. After a failure, the checkpoints are as they were before."""
        step = manifest.step
        action = f"save {self.folder.path(step)}"

        def begin() -> tuple[str, str]:
            draft = self.folder.begin(step)
            # On gs:// a draft has the final name, so the shares' names keep out a stale job's.
            return draft, f".{uuid.uuid4().hex[:8]}" if storage.is_remote(draft) else ""

        def write_share() -> None:
            with storage.retryable(action):
                store.write_share(draft, snapshot, tag)

        def commit() -> dict[str, Any]:
            store.merge_shares(draft, tag)
            files = take_inventory(draft)
            before_commit()
            self.confirm_lock()
            write_manifest(draft, dataclasses.replace(manifest, files=files))
            self.confirm_lock()
            self.folder.commit(step, draft)
            return files

        with self._tidying_afterwards():
            draft, tag = self._on_leader(action, begin)
            hosts.together("checkpoint write", write_share)
            files = self._on_leader(action, commit)
        return self._record(dataclasses.replace(manifest, files=files))

    def amend(self, manifest: Manifest) -> CheckpointInfo:
        """Replace the manifest of a checkpoint whose arrays stay."""
        path = self.folder.path(manifest.step)
        self._on_leader(f"save {path}", lambda: write_manifest(path, manifest))
        return self._record(manifest)

    def delete(self, step: int) -> None:
        """Call in process 0 alone. A failure costs only space, so the run goes on."""
        try:
            with storage.retryable(f"delete {self.folder.path(step)}"):
                self.confirm_lock()
                self.folder.delete(step)
        except DuraxError as error:
            logger.warning("%s", error)
        else:
            self.saves = {other: save for other, save in self.saves.items() if other != step}
            self._events.emit("delete", step, cause="no retention rule keeps it")

    def check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def confirm_lock(self) -> None:
        if self._lock:
            self._lock.confirm()

    def _record(self, manifest: Manifest) -> CheckpointInfo:
        # A new dict, since the training thread may be reading the old one.
        save = Save.of(manifest)
        self.saves, self.newest = self.saves | {save.step: save}, manifest
        return manifest.info(self.folder.path(manifest.step))

    def _scan(self) -> tuple[list[Save], list[Rewind]]:
        retrying(f"tidy {self.folder.location}", self.folder.tidy)
        rewinds = Rewinds(self._run_dir)
        rewinds.settle(self.folder)
        saves = []
        for step, manifest in self.folder.manifests().items():
            if isinstance(manifest, DamageError):
                self._report_damage(step, str(manifest), self.folder.set_aside(step))
            else:
                saves.append(Save.of(manifest))
        return saves, rewinds.all()

    def _check_that_none_was_lost(self) -> None:
        rewinds = Rewinds(self._run_dir)
        steps = [
            event.get("step")
            for event in iterate_json_lines(f"{self._run_dir}/{EVENTS_FILE}")
            if event.get("event_type") == "commit"
            and not rewinds.has_undone(event.get("step", 0), event.get("time", 0))
        ]
        is_rewound_to_its_start = rewinds.all() and not steps
        if (set_aside := self.folder.set_aside_names()) and not is_rewound_to_its_start:
            raise none_left(self.folder.location, set_aside)
        # A bucket's lifecycle rule, a scratch purge or a missing mount leaves nothing to set aside.
        if steps:
            raise DuraxError(
                f"no checkpoint is left in {self.folder.location}, although this run saved step "
                f"{steps[-1]}. Put a good copy there. To start again, remove {self._run_dir} or "
                "choose another run_name."
            )

    def _checked_manifest(self, step: int) -> Manifest:
        def read() -> dict[str, Any] | str:
            try:
                manifest = self.folder.manifest(step)
                check_files(self.folder.path(step), manifest)
            except DamageError as damage:
                return str(damage)
            return vars(manifest)

        found = self._on_leader(f"read {self.folder.path(step)}", read)
        if isinstance(found, str):
            raise DamageError(found)
        return Manifest(**found)

    def _set_aside(self, step: int, cause: str) -> None:
        action = f"set {self.folder.path(step)} aside"
        self._report_damage(
            step, cause, self._on_leader(action, lambda: self.folder.set_aside(step))
        )
        del self.saves[step]

    def _report_damage(self, step: int, cause: str, path: str) -> None:
        self._events.emit("corrupt", step, cause=cause, path=path)
        if hosts.index() == 0:
            logger.warning("checkpoint %d is damaged: %s. It is set aside as %s", step, cause, path)

    @contextlib.contextmanager
    def _tidying_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            if hosts.index() == 0:  # whatever this leaves, the next start clears
                with contextlib.suppress(DuraxError), storage.retryable("tidy"):
                    self.confirm_lock()
                    self.folder.tidy()

    def _on_leader(self, action: str, work: Callable[[], T]) -> T:
        def guarded() -> T:
            with storage.retryable(action):
                self.confirm_lock()
                return work()

        return hosts.on_leader("checkpoint folder", guarded)
