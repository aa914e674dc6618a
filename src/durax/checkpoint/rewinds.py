"""rewinds.json: each time that a run went back to a checkpoint, and the batches it passed over.

The record is written first, and the later checkpoints are set aside after it. It stays `pending`
until a job has opened the run and seen that they are, so a rewind can be cut off at any point.
"""

import time
from collections.abc import Sequence
from typing import Any, TypedDict

from durax.checkpoint.folder import REWOUND, SUPERSEDED, CheckpointFolder
from durax.checkpoint.records import read_record, write_record

REWINDS_FILE = "rewinds.json"


class Rewind(TypedDict):
    to: int
    skip: list[int] | None  # the first and the last step whose batches are passed over
    cause: str  # "rewind" or "rollback"


def read_rewinds(run_dir: str) -> list[Rewind]:
    """Oldest first. This takes no lock."""
    return Rewinds(run_dir).all()


class Rewinds:
    """Only the process that holds the run's lock changes them."""

    def __init__(self, run_dir: str) -> None:
        self._location = f"{run_dir}/{REWINDS_FILE}"
        record = read_record(self._location, "rewinds", "pending") or {}
        self._entries: list[dict[str, Any]] = record.get("rewinds", [])
        self._is_pending: bool = record.get("pending", False)

    def all(self) -> list[Rewind]:
        return [Rewind(to=e["to"], skip=e["skip"], cause=e["cause"]) for e in self._entries]

    def add(self, to: int, skip: Sequence[int] | None, cause: str) -> bool:
        """False if this only repeats a rewind that no job has acted on yet."""
        rewind = Rewind(to=to, skip=list(skip) if skip else None, cause=cause)
        if self._is_pending and self._entries[-1]["to"] == to:
            if self.all()[-1] == rewind:
                return False
            self._entries.pop()  # the user has corrected it
        self._entries.append({**rewind, "time": time.time()})
        self._write(pending=True)
        return True

    def carry_out(self, folder: CheckpointFolder) -> list[str]:
        """Set aside what the pending rewind undoes, if there is one. Returns the new paths."""
        if not self._is_pending:
            return []
        to, superseded = self._entries[-1]["to"], folder.steps(SUPERSEDED)
        # The superseded ones go first, since each would come back in place of its step.
        names = [f"{step}{SUPERSEDED}" for step in superseded if step > to]
        names += [str(step) for step in reversed(folder.steps()) if step > to]
        if to in superseded and self._entries[-1]["cause"] == "rewind":
            names.append(str(to))  # a rollback keeps the weights that were set
        paths = [folder.set_aside(name, REWOUND) for name in names]
        folder.tidy()
        return paths

    def settle(self, folder: CheckpointFolder) -> None:
        """Call before anything is saved, since that may be a later step again."""
        if self._is_pending:
            self.carry_out(folder)
            self._write(pending=False)

    def has_undone(self, step: int, saved_at: float) -> bool:
        return any(e["to"] < step and saved_at <= e["time"] for e in self._entries)

    def _write(self, pending: bool) -> None:
        write_record(self._location, rewinds=self._entries, pending=pending)
        self._is_pending = pending
