"""Tells the owner of a job that has used its restarts. Job scripts run this, for want of a driver:

python -m durax.launch.restarts RUN_DIR MAX_RESTARTS [JOB]

With JOB it first counts a start, and exits with 0 if that one is within the limit.
"""

import contextlib
import json
import os
import sys

from durax import storage
from durax.config.files import default_config
from durax.errors import DuraxError
from durax.logging import EventLog, read_events


def count_start(run_dir: str, job: str) -> int:
    """For a scheduler that counts none, on machines that keep nothing. A new job begins at 1."""
    record, starts = f"{run_dir}/starts.json", 1
    with contextlib.suppress(DuraxError):  # the run meets the same fault, and names it
        earlier = json.loads(storage.read_or_none(record) or "{}")
        starts += earlier["starts"] if earlier.get("job") == job else 0
        fields = {"format_version": 1, "job": job, "starts": starts}
        storage.write_atomically(record, json.dumps(fields).encode())
    return starts


def give_up(run_dir: str, reason: str) -> None:
    """The run's own last word was that it would restart, or it had no time for one."""
    step = 0
    with contextlib.suppress(DuraxError, IndexError):
        step = read_events(run_dir)[-1]["step"]
    events = EventLog(run_dir, os.path.basename(run_dir), default_config().logging, 0)
    events.emit_end(step, "error", DuraxError(reason))
    events.close()


def main(run_dir: str, max_restarts: str, job: str = "") -> None:
    if not job or count_start(run_dir, job) > int(max_restarts) + 1:
        reason = f"the job has used launch_max_restarts={max_restarts}"
        print(f"durax: {reason}", file=sys.stderr)
        give_up(run_dir, reason)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
