"""Reads a run folder, and works out what lasted and where the time went."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from durax import storage
from durax.errors import InputError
from durax.logging import iterate_json_lines, read_events
from durax.logging.events import EVENTS_FILE
from durax.logging.json_lines import plain
from durax.report import metrics, wall_time
from durax.report.account import account, find_starts
from durax.report.attempts import (
    GOING_BACK,
    INTERRUPTIONS,
    UNFINISHED,
    Attempt,
    Checkpoint,
    Event,
    find_attempts,
    find_checkpoints,
)
from durax.report.metrics import EMPTY, Series

FORMAT_VERSION = 1
REWOUND = "rewound"
_NOTABLE = (
    "preemption", "corrupt", "save_failed", "local_failed", "upload", "upload_failed",
    "config_change", "rewind", "rollback", "stall", "replay_mismatch",
)  # fmt: skip


class NoRun(InputError):
    """The folder or file is there, and holds no run."""


class Phase(NamedTuple):
    name: str
    after_step: int


@dataclasses.dataclass
class History:
    name: str
    directory: str
    total_steps: int | None
    attempts: list[Attempt]
    checkpoints: list[Checkpoint]
    notable_events: list[Event]
    series: dict[str, Series]  # without what was undone; one value a step, in order
    steps_taken: Series  # the loss of every step that any attempt took
    spans: list[wall_time.Span]
    step: int
    phases: list[Phase]

    @property
    def state(self) -> str:
        if not self.attempts:
            return UNFINISHED
        is_rewound = any(e["time"] > self.attempts[-1].started for e in self.events("rewind"))
        return REWOUND if is_rewound else self.attempts[-1].reason

    def events(self, *kinds: str) -> list[Event]:
        return [event for event in self.notable_events if event["event_type"] in kinds]

    def standing_changes(self) -> list[Event]:
        """The changes of settings, each at the step from which it holds after any going back."""
        changes: list[Event] = []
        for event in self.events("config_change", *GOING_BACK):
            changes = [{**old, "step": min(old["step"], event["step"])} for old in changes]
            if event["event_type"] == "config_change":
                changes.append(event)
        return changes

    def restarts(self) -> list[Attempt]:
        pairs = itertools.pairwise(self.attempts)
        return [after for before, after in pairs if before.reason in INTERRUPTIONS]

    def summary(self) -> dict[str, Any]:
        seconds = wall_time.total_seconds(self.spans)
        paused = seconds.pop(wall_time.PAUSED)
        wall = sum(seconds.values())
        latest = {
            name: series.values[-1]
            for name, series in self.series.items()
            if len(series.values) and not metrics.LAYER_METRIC.fullmatch(name)
        }
        summary = {
            "format_version": FORMAT_VERSION,
            "run_name": self.name,
            "directory": self.directory,
            "state": self.state,
            "step": self.step,
            "total_steps": self.total_steps,
            "tokens": int(np.nansum(self.series.get(metrics.TOKENS, EMPTY).values)),
            "metrics": latest,
            "wall_seconds": wall,
            "goodput": seconds["training"] / wall if wall else None,
            "seconds": seconds,
            "paused_seconds": paused,
            "redone_steps": sum(attempt.redone_steps for attempt in self.attempts),
            "phases": [phase._asdict() for phase in self.phases],
            "attempts": [vars(attempt) for attempt in self.attempts],
            "checkpoints": [vars(checkpoint) for checkpoint in self.checkpoints],
            "events": self.notable_events,
        }
        return plain(summary)


def read_history(run_dir: str, also: str = "") -> History:
    """`also` names a metric to read besides those that the page draws."""
    events = read_events(run_dir)
    series = metrics.collect_series(iterate_json_lines(f"{run_dir}/metrics.jsonl"), also)
    if not events and not series:
        raise _why_no_run(run_dir)
    attempts = find_attempts(events)
    lasting, spans = account(attempts, events, series)
    began_at = [start.step for start in find_starts(attempts, events) if start.step is not None]
    step = int(max([0, *began_at[-1:], *lasting.get(metrics.LOSS, EMPTY).steps[-1:]]))
    starts = [event for event in events if event["event_type"] == "run_start"]
    return History(
        name=str(events[-1].get("job_name", "") if events else "") or os.path.basename(run_dir),
        directory=run_dir,
        total_steps=starts[-1].get("total_steps") if starts else None,
        attempts=attempts,
        checkpoints=find_checkpoints(events),
        notable_events=[event for event in events if event["event_type"] in _NOTABLE],
        series=lasting,
        steps_taken=series.get(metrics.LOSS, EMPTY),
        spans=spans,
        step=step,
        phases=_phases(events, step),
    )


def _phases(events: Sequence[Event], reached: int) -> list[Phase]:
    """A phase that the run went back from begins again, perhaps as another."""
    phases: list[Phase] = []
    for event in events:
        if event["event_type"] == "phase":
            phases = [phase for phase in phases if phase.after_step < event["step"]]
            phases.append(Phase(str(event.get("name")), event["step"]))
    return [phase for phase in phases if phase.after_step <= reached]


def _why_no_run(run_dir: str) -> InputError:
    folder = storage.path(run_dir)
    with storage.retryable(f"read {run_dir}"):
        if not folder.is_dir():
            kind = NoRun if folder.exists() else InputError
            return kind(f"{run_dir} is not a folder. Give {{base_output_directory}}/{{run_name}}.")
        inside = sorted(str(child) for child in folder.iterdir() if (child / EVENTS_FILE).exists())
    hint = f" Did you mean {' or '.join(inside[:5])}?" if inside else ""
    return NoRun(f"{run_dir} holds no run: it has no events and no metrics.{hint}")
