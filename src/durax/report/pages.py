"""Fills the templates. A page is one HTML file that loads nothing."""

import base64
import hashlib
import importlib.resources
import math
from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np

from durax.report import curves, formatting, layers, plot
from durax.report.comparison import Comparison
from durax.report.formatting import count, duration, setting
from durax.report.goodput import Event
from durax.report.history import History
from durax.report.series import EVAL_LOSS, LOSS, THROUGHPUT
from durax.report.timeline import devices, timeline

_FILTERS = "count duration flops measurement moment quantity setting shorten".split()
_STEPS_A_SPEED = 20  # one step's speed is wrong if the host read it, or the one before, late


def run_page(history: History) -> bytes:
    summary, spike = history.summary(), layers.find_spike(history)
    return render(
        "run.html",
        history=history,
        summary=summary,
        losses=list(_losses(history)),
        speed=_usual_speed(history),
        curves=curves.run_curves(history),
        phases=list(_phases(history)),
        heat_maps=layers.heat_maps(history),
        spike=spike,
        spike_maps=layers.heat_maps_around(spike, history) if spike else [],
        timeline=timeline(history) if summary["wall_seconds"] else None,
        devices=devices(history) if summary["wall_seconds"] else None,
        details=_details,
        # The newest first, but old backups matter more than recent deletions.
        saves=sorted(history.checkpoints, key=lambda save: (save.state != "kept", -save.time)),
    )


def comparison_page(comparison: Comparison) -> bytes:
    coloured = comparison.runs[: len(plot.COLOURS)]
    grids = {run.label: layers.read_grid(run.history, layers.GRADIENTS) for run in coloured}
    return render(
        "comparison.html",
        comparison=comparison,
        coloured=coloured,
        colour=plot.colour,
        overlays=curves.overlays,
        heat_maps=[layers.HeatMap(label, grid) for label, grid in grids.items() if grid],
    )


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("durax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {name: getattr(formatting, name) for name in _FILTERS}
    environment.globals |= {"SHADES": layers.SHADES, "NOT_FINITE": layers.NOT_FINITE_COLOUR}
    script = (importlib.resources.files(__package__) / "templates/pointer.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template).render(script=script, script_digest=digest, **values)
    return page.encode(errors="replace")


def _losses(history: History) -> Iterator[tuple[str, float, float, float]]:
    """Each loss's title and last value, and its best value with the step of that."""
    for title, name in ("Training loss", LOSS), ("Evaluation loss", EVAL_LOSS):
        series = history.comparable_scores(name)
        steps, _, values = series.finite()
        if len(steps):
            yield title, series.last(), values.min(), steps[values.argmin()]


def _usual_speed(history: History) -> float:
    speeds = history.metric(THROUGHPUT).finite()
    if not len(speeds.steps):
        return math.nan
    bins = speeds.binned(math.ceil(len(speeds.steps) / _STEPS_A_SPEED), is_speed=True)
    return float(np.median(bins.means))


def _phases(history: History) -> Iterator[dict[str, Any]]:
    ends = [*(phase.after_step for phase in history.phases[1:]), history.step]
    for (name, start), end in zip(history.phases, ends, strict=False):
        row = {"name": name, "start": start, "end": end}
        row["tokens"] = history.tokens_at(end) - history.tokens_at(start)
        for key, series in ("loss", history.metric(LOSS)), ("score", history.metric(EVAL_LOSS)):
            row[key] = series.where((start < series.steps) & (series.steps <= end)).last()
        yield row


def _details(event: Event) -> Iterator[str]:
    if "from_step" in event:
        yield f"back from step {count(event['from_step'])}"
    if "first_step" in event:
        yield f"since step {count(event['first_step'])}"
    if isinstance(skip := event.get("skip"), list) and len(skip) == 2:
        yield f"skips the batches of steps {count(skip[0])} to {count(skip[1])}"
    if event["event_type"] == "stall":
        yield f"{duration(event.get('seconds'))} without progress"
    if event["event_type"] == "recovery":
        yield f"on {count(event.get('nodes'))} node(s) after {duration(event.get('seconds'))}"
    if event["event_type"] == "straggler":
        yield f"process {event.get('process')} on {event.get('host')}"
    if "usual_seconds" in event:
        yield f"{duration(event.get('seconds'))} in place of {duration(event['usual_seconds'])}"
    if event.get("waiting_for"):
        yield f"waiting for {event['waiting_for']}"
    for key, change in (event.get("changes") or {}).items():
        old, new = setting(change.get("old")), setting(change.get("new"))
        yield f"{key}: {old} \N{RIGHTWARDS ARROW} {new}"
    if text := event.get("cause") or event.get("signal") or event.get("address"):
        yield str(text)
