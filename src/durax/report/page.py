"""The page of one run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from rich.filesize import decimal

from durax.report import curves, layers, metrics, sources
from durax.report.attempts import Attempt, Checkpoint, Event, number
from durax.report.document import MOST_ROWS, Cell, badge, document, section, table
from durax.report.history import History
from durax.report.markup import NOTHING, count, duration, moment, quantity, setting, shorten, tag
from durax.report.metrics import EMPTY
from durax.report.timeline import timeline_figure
from durax.train.config_diff import EVALUATION_KEYS

_ACTIVITIES = {
    "training": ("Training", "steps that lasted"),
    "evaluating": ("Evaluating", "on held-out data"),
    "compiling": ("Compiling", "the training step"),
    "saving": ("Saving", "while training waited"),
    "restoring": ("Restoring", "reading and checking a checkpoint"),
    "starting": ("Starting", "opening the data, making new weights, and the exit"),
    "redone": ("Redone steps", "lost to a restart, a rewind or a rollback"),
    "stalled": ("Stalled", "without progress, until the next step or the exit"),
    "down": ("Down", "until the next attempt"),
}


def render(history: History) -> bytes:
    summary = history.summary()
    return document(
        history.name,
        _header(history),
        _headlines(history, summary),
        section("Curves", *curves.figures(history), sources.figure(history)),
        table("Phases", _phases(history)),
        section("Layers", *layers.figures(history)),
        section("Around the largest spike", *layers.spike_figures(history)),
        section("Where the time went", _time_figure(summary), timeline_figure(history)),
        table("Attempts", [_attempt(n, a) for n, a in enumerate(history.attempts, 1)][::-1]),
        table("Events", [_event(event) for event in history.notable_events][::-1]),
        _checkpoint_table(history.checkpoints),
    )


def _header(history: History) -> Element:
    attempts = history.attempts
    period = f"{moment(attempts[0].started)} to {moment(attempts[-1].ended)}" if attempts else ""
    return tag(
        "header",
        tag("div.title", tag("h1", shorten(history.name)), badge(history.state)),
        tag("p", tag("code", shorten(history.directory)), tag("span", period)),
    )


def _headlines(history: History, summary: Mapping[str, Any]) -> Element:
    def tile(name: str, value: str, remark: str) -> Element:
        return tag("div", tag("dt", name), tag("dd", value), tag("dd.remark", remark))

    def loss_tile(name: str, key: str, after: int = -1) -> Element | None:
        series = history.series.get(key, EMPTY)
        is_later = series.steps > after
        steps, _, values = series.where(is_later) if is_later.any() else series
        if not np.isfinite(values).any():
            return None
        best = np.argmin(np.where(np.isfinite(values), values, np.inf))
        latest = f"{values[-1]:.4g}" if np.isfinite(values[-1]) else "not finite"
        return tile(name, latest, f"best {values[best]:.4g} at {count(steps[best])}")

    # After a change of one of these keys, the evaluation loss measures something else.
    changes = history.standing_changes()
    remeasured = [change["step"] for change in changes if {*_changes(change)} & {*EVALUATION_KEYS}]
    speeds = history.series.get(metrics.THROUGHPUT, EMPTY).values
    speed = quantity(np.nanmedian(speeds), 3) if np.isfinite(speeds).any() else NOTHING
    goodput = NOTHING if summary["goodput"] is None else f"{summary['goodput']:.1%}"
    planned = f"of {count(history.total_steps)}; " if history.total_steps else ""
    return tag(
        "dl.tiles",
        tile("Step", count(history.step), f"{planned}{quantity(summary['tokens'], 3)} tokens"),
        loss_tile("Training loss", metrics.LOSS),
        loss_tile("Evaluation loss", metrics.EVAL_LOSS, max(remeasured, default=-1)),
        tile("Tokens a second", speed, "median, each device"),
        tile("Goodput", goodput, f"of {duration(summary['wall_seconds'])}"),
        tile(
            "Restarts", count(len(history.restarts())), f"{summary['redone_steps']:,} steps redone"
        ),
    )


def _time_figure(summary: Mapping[str, Any]) -> Element | None:
    if not (wall := summary["wall_seconds"]):
        return None
    bar, parts = tag("div.bar"), tag("div.parts")
    for activity, seconds in summary["seconds"].items():
        name, remark = _ACTIVITIES[activity]
        bar.append(tag(f"i.{activity}", style=f"flex:{1000 * seconds / wall:.2f}", title=name))
        amount = tag("b", duration(seconds), tag("small", f" {seconds / wall:.1%}"))
        parts.append(tag("div", tag(f"i.{activity}"), name, amount, title=remark))
    paused = summary["paused_seconds"]
    pause = f"Not counted: {duration(paused)} after attempts that ended as asked."
    return tag("figure.wide", bar, parts, tag("p.remark", pause) if paused >= 1 else None)


def _phases(history: History) -> list[dict[str, Cell]]:
    rows: list[dict[str, Cell]] = []
    ends = [*(phase.after_step for phase in history.phases[1:]), history.step]
    for phase, end in zip(history.phases, ends, strict=False):
        tokens, losses, scores = (
            series.values[(phase.after_step < series.steps) & (series.steps <= end)]
            for name in (metrics.TOKENS, metrics.LOSS, metrics.EVAL_LOSS)
            for series in [history.series.get(name, EMPTY)]
        )
        rows.append(
            {
                "Name": shorten(phase.name),
                "Steps": f"{count(phase.after_step)} to {count(end)}",
                "Tokens": quantity(np.nansum(tokens), 3),
                "Last training loss": quantity(losses[-1] if len(losses) else None),
                "Last evaluation loss": quantity(scores[-1] if len(scores) else None),
            }
        )
    return rows


def _attempt(position: int, attempt: Attempt) -> dict[str, Cell]:
    steps = f"{count(attempt.first_step)} to {count(attempt.last_step)}"
    return {
        "#": str(position),
        "Started": moment(attempt.started),
        "Lasted": duration(attempt.ended - attempt.started),
        "Steps": NOTHING if attempt.first_step is None else steps,
        "Redone": count(attempt.redone_steps or None),
        "Devices": count(attempt.devices),
        "Ending": tag("span", badge(attempt.reason), " ", shorten(attempt.error or "")),
    }


def _event(event: Event) -> dict[str, Cell]:
    return {
        "Time": moment(event["time"]),
        "Step": count(event["step"]),
        "Event": badge(event["event_type"]),
        "Detail": shorten("; ".join(_details(event))),
    }


def _details(event: Event) -> Iterator[str]:
    if "from_step" in event:
        yield f"back from step {count(event['from_step'])}"
    if isinstance(skip := event.get("skip"), list) and len(skip) == 2:
        yield f"skips the batches of steps {count(skip[0])} to {count(skip[1])}"
    if event["event_type"] == "stall":
        yield f"{duration(event.get('seconds'))} without progress"
    if event.get("waiting_for"):
        yield f"waiting for {event['waiting_for']}"
    for key, change in _changes(event).items():
        old, new = setting(change.get("old")), setting(change.get("new"))
        yield f"{key}: {old} \N{RIGHTWARDS ARROW} {new}"
    yield from [str(event[key]) for key in ("cause", "signal", "address") if event.get(key)][:1]


def _changes(event: Event) -> Mapping[str, Any]:
    return event.get("changes") or {}


def _checkpoint_table(saves: Sequence[Checkpoint]) -> Element | None:
    def row(save: Checkpoint) -> dict[str, Cell]:
        return {
            "Step": count(save.step),
            "Time": moment(save.time),
            "Size": decimal(int(size)) if (size := number(save.bytes)) >= 0 else NOTHING,
            "Training waited": duration(save.blocked_seconds),
            "Durable after": duration(save.seconds),
            "State": badge(save.state),
            "Saved for": shorten(", ".join(save.reasons)),
        }

    # The newest first, but old backups matter more than recent deletions.
    ordered = sorted(saves, key=lambda save: (save.state != "kept", -save.time))
    return table("Checkpoints", [row(save) for save in ordered[:MOST_ROWS]], len(saves))
