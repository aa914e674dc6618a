"""What a launcher tells the processes that it starts after a fault.

DURAX_RECOVERY holds JSON: the `cause`, the `nodes` that train now, `since` when the job has stood
still (Unix seconds) and, if it may have shrunk, its `full_nodes`. Other fields go into the event.
A first start that is short of nodes has no cause, and no event.
"""

import json
import os
import time
from typing import Any

from durax.callback import Callback, Status

RECOVERY_VARIABLE = "DURAX_RECOVERY"


def announced_recovery() -> dict[str, Any]:
    return json.loads(os.environ.get(RECOVERY_VARIABLE) or "{}")


def devices_at_full_size(devices: int) -> int:
    """A job that shrinks before its first save still gets the batch that was asked for."""
    recovery = announced_recovery()
    if "full_nodes" not in recovery:
        return devices
    return devices * recovery["full_nodes"] // recovery["nodes"]


class RecoveryEvent(Callback):
    """Emits `recovery` once a step has finished, so that its `seconds` cover the whole halt."""

    def __init__(self, recovery: dict[str, Any]) -> None:
        self._recovery = recovery

    def on_step_end(self, trainer: Any, status: Status) -> None:
        if "cause" in self._recovery:
            fields, self._recovery = self._recovery, {}
            seconds = max(0.0, time.time() - fields.pop("since"))  # by two hosts' clocks
            trainer.events.emit("recovery", status.step, seconds=seconds, **fields)
