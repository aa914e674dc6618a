"""The run against the clock: its step, its checkpoints and restarts, and what it was doing."""

import itertools
from typing import Any

import numpy as np

from durax.report.formatting import count, moment
from durax.report.goodput import ACTIVITIES, PAUSED, Interval
from durax.report.history import History
from durax.report.plot import MOST_POINTS, Plot, linear_axis, time_axis

# By the kind of dot: its label, and the states of the checkpoints that get it.
_CHECKPOINT_DOTS = {
    "gone": ("checkpoint, since deleted or set aside", ("deleted", "replaced", "set_aside")),
    "kept": ("checkpoint", ("kept",)),
    "bad": ("corrupt or failed", ("corrupt", "failed")),
}


class RunClock:
    """Seconds into the run, with its pauses cut out."""

    def __init__(self, intervals: list[Interval]) -> None:
        self._edges = np.array([intervals[0].start, *(interval.end for interval in intervals)])
        self._activities = np.array([interval.activity for interval in intervals])
        self._elapsed = self._running_total(self._activities != PAUSED)
        self.total = float(self._elapsed[-1])

    def elapsed(self, times: Any) -> Any:
        return np.interp(times, self._edges, self._elapsed)

    def thin(self, times: Any, parts: int) -> np.ndarray:
        """The index of one of these times in each of so many equal parts of the run."""
        return np.unique(np.floor(parts * self.elapsed(times) / self.total), return_index=True)[1]

    def main_activities(self, parts: int) -> list[str]:
        """What took most of each of so many equal parts of the run."""
        borders = np.linspace(0, self.total, parts + 1)
        totals = [self._running_total(self._activities == name) for name in ACTIVITIES]
        shares = [np.diff(np.interp(borders, self._elapsed, total)) for total in totals]
        return [ACTIVITIES[index] for index in np.argmax(shares, axis=0)]

    def _running_total(self, counted: np.ndarray) -> np.ndarray:
        return np.append(0, np.cumsum(np.diff(self._edges) * counted))


def timeline(history: History) -> Plot:
    """For a run that has spent some time."""
    clock = RunClock(history.intervals)
    times, steps = _steps_of_attempts(history, clock)
    known = steps[~np.isnan(steps)].tolist() or [0]
    margin = 0.05 * max(max(known) - min(known), 1)
    y = linear_axis(min(known) - margin, max(known) + margin, smallest=1)
    plot = Plot("Step against wall time", time_axis(clock.total, 7), y, "wide timeline")

    restarts = [attempt.started for attempt in history.restarted_attempts()]
    plot.rules("restart", clock.elapsed(restarts), "restart")
    for kind in ("rewind", "rollback", "stall"):
        plot.rules(kind, clock.elapsed([event["time"] for event in history.events(kind)]), kind)
    plot.line("train", clock.elapsed(times), steps)
    for index in clock.thin(times, MOST_POINTS // 2):
        time, step = times[index], steps[index]
        if not np.isnan(step):
            plot.note(clock.elapsed(time), step, f"{moment(time)}: step {count(step)}")
    for kind, (label, states) in _CHECKPOINT_DOTS.items():
        saves = [save for save in reversed(history.checkpoints) if save.state in states]
        saves = [saves[i] for i in clock.thin([save.time for save in saves], MOST_POINTS // 4)]
        places = clock.elapsed([save.time for save in saves])
        plot.dots(kind, places, [save.step for save in saves])
        for place, save in zip(places, saves, strict=True):
            plot.legend[kind] = label
            plot.note(place, save.step, f"checkpoint {count(save.step)}: {save.state}")
    for activity, parts in itertools.groupby(clock.main_activities(2 * MOST_POINTS)):
        plot.strip.append((activity, len(list(parts))))
    return plot


def devices(history: History) -> Plot | None:
    """The devices at work, for a run that has recovered or changed its size."""
    attempts = [attempt for attempt in history.attempts if attempt.devices]
    if not attempts or (len({a.devices for a in attempts}) == 1 and not history.recoveries()):
        return None
    clock = RunClock(history.intervals)
    y = linear_axis(0, 1.1 * max(attempt.devices or 0 for attempt in attempts), smallest=1)
    plot = Plot("Devices against wall time", time_axis(clock.total, 7), y, "wide")
    recovered = [event["time"] for event in history.recoveries()]
    plot.rules("restart", clock.elapsed(recovered), "recovery")
    corners: list[tuple[float, float | None]] = []
    for index in clock.thin([attempt.ended for attempt in attempts], MOST_POINTS):
        attempt = attempts[index]
        start, end = clock.elapsed([attempt.started, attempt.ended])
        corners += [(start, 0), (start, attempt.devices), (end, attempt.devices), (end, 0)]
        note = f"from {moment(attempt.started)}: {count(attempt.devices)} device(s)"
        plot.note((start + end) / 2, attempt.devices or 0, note)
    plot.line("train", *np.array(corners, float).T)
    return plot


def _steps_of_attempts(history: History, clock: RunClock) -> tuple[np.ndarray, np.ndarray]:
    """Times and steps: a line for each attempt, with a NaN step between them."""
    taken = history.all_losses.in_time_order()
    is_shown = np.isin(np.arange(len(taken.times)), clock.thin(taken.times, MOST_POINTS))
    attempts = [attempt for attempt in history.attempts if attempt.first_step is not None]
    points: list[tuple[float, float | None]] = []
    for index in clock.thin([attempt.ended for attempt in attempts], MOST_POINTS):
        attempt = attempts[index]
        low, high = np.searchsorted(taken.times, [attempt.ready, attempt.ended], side="right")
        shown = low + np.flatnonzero(is_shown[low:high])
        own = taken.where(np.r_[low, shown, high - 1] if low < high else shown)
        points.append((attempt.started, attempt.first_step))
        points += zip(own.times, own.steps, strict=True)
        points += [(attempt.ended, attempt.last_step), (attempt.ended, None)]
    times, steps = np.array(points, float).reshape(-1, 2).T
    return times, steps
