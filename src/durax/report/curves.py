"""Metrics as curves: one run's against the step, and several runs' over one another."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from durax.report.comparison import ComparedRun, Comparison
from durax.report.formatting import count, measurement, quantity, shorten, step_range
from durax.report.history import History
from durax.report.plot import (
    COLOURS,
    MOST_POINTS,
    Axis,
    Plot,
    colour,
    linear_axis,
    range_axis,
    time_axis,
)
from durax.report.series import (
    DISTILL_LOSS,
    EVAL_LOSS,
    GRAD_NORM,
    LM_LOSS,
    LOSS,
    MFU,
    RATE,
    SOURCE_TOKENS,
    THROUGHPUT,
    Bins,
    Series,
)
from durax.report.timeline import RunClock

_TITLES = {
    EVAL_LOSS: "Evaluation loss",
    LOSS: "Training loss",
    RATE: "Learning rate",
    THROUGHPUT: "Throughput, tokens/s/device",
    GRAD_NORM: "Raw gradient norm",
    MFU: "Model FLOPs utilization",
}
_SPEEDS = (THROUGHPUT, MFU)
_NO_CURVE = ("/avg_perplexity", "/total_weights", "/truncated_items")
_MOST_OTHER_SCORES = 12
_MOST_OVERLAY_NOTES = 40
# With few rows a step, narrower bins would show how the rows were dealt, and not the mixture.
_FEWEST_STEPS_A_SHARE = 5


def run_curves(history: History) -> list[Plot]:
    plots = [_curve(history, "Loss", train=LOSS, eval=EVAL_LOSS)]
    if DISTILL_LOSS in history.series:  # the training loss is a mix of these two
        plots.append(_curve(history, "Cross-entropy", train=LM_LOSS, eval=EVAL_LOSS))
        plots.append(_curve(history, "Divergence from the teacher", train=DISTILL_LOSS))
    plots += [_curve(history, _TITLES[n], train=n) for n in (RATE, THROUGHPUT, GRAD_NORM, MFU)]
    plots += [_curve(history, name, eval=name) for name in _other_scores(history.series)]
    return [plot for plot in (*plots, _source_losses(history), _source_shares(history)) if plot]


def _other_scores(names: Iterable[str]) -> list[str]:
    """The evaluation metrics that get a curve of their own, the most telling kinds first."""
    scores = [name for name in names if name.startswith("eval/") and not name.endswith(_NO_CURVE)]
    scores = [name for name in scores if name != EVAL_LOSS]
    domains = [n for n in scores if n.endswith("/avg_loss") and n != "eval/ema/avg_loss"]
    if len(domains) == 1:  # a lone domain is the whole set again
        scores = [n for n in scores if not n.startswith(domains[0].removesuffix("avg_loss"))]
    scores.sort(key=lambda name: name.count("/") > 1 and name.endswith("/bits_per_byte"))
    return scores[:_MOST_OTHER_SCORES]


def _curve(history: History, title: str, **names: str) -> Plot | None:
    """`names` are the metrics to draw, by the kind of line."""
    found = {kind: history.metric(name) for kind, name in names.items()}
    if not (lines := {kind: series for kind, series in found.items() if len(series.steps)}):
        return None
    metric, everything = names.get("train"), Series(*np.concatenate([*lines.values()], axis=1))
    is_wide = metric == LOSS
    x = _step_axis(history, everything.steps, is_wide)
    plot = Plot(title, x, _value_axis(metric, everything.finite(), x), "wide" if is_wide else "")
    labels = {"train": "training", "eval": "evaluation"} if len(lines) > 1 else {}
    plot.legend |= labels

    restarts = [a.first_step for a in history.restarted_attempts() if a.first_step is not None]
    plot.rules("restart", restarts, "restart" if is_wide else "")
    _mark_phases(plot, history, with_names=is_wide)
    for kind, label, events in (
        ("rewind", "rewind", history.events("rewind")),
        ("rollback", "rollback", history.events("rollback")),
        ("config_change", "settings changed", history.config_changes()),
    ):
        steps = [event["step"] for event in events if event["step"] <= x.high]
        plot.rules(kind, steps, label if is_wide else "")
    for kind, series in lines.items():
        bins = series.binned(MOST_POINTS if is_wide else MOST_POINTS // 3, metric in _SPEEDS)
        _draw_bins(plot, kind, bins, labels.get(kind, ""))
        plot.rules("bad", series.steps[~np.isfinite(series.values)], "not finite")
    return plot


def _step_axis(history: History, steps: np.ndarray, is_wide: bool) -> Axis:
    starts = [a.first_step for a in history.attempts if a.first_step is not None]
    first, last = min([steps.min(), *starts]), max(steps.max(), history.step)
    return linear_axis(first, last, 10 if is_wide else 5, smallest=1)


def _value_axis(metric: str | None, series: Series, x: Axis) -> Axis:
    steps, _, values = series
    if not len(values):
        return linear_axis(0, 1)
    if metric == RATE:
        return linear_axis(0, values.max() * 1.08, 5)
    if metric in _SPEEDS:  # a step that the host reads late makes the next one look instant
        return linear_axis(0, np.quantile(values, 0.95) * 1.2, 5)
    # The plunge of the first 2% may leave the plot, or it would flatten all the rest.
    settled = values[steps >= x.low + 0.02 * (x.high - x.low)]
    shown = settled if len(values) > 100 and len(settled) else values
    return range_axis(values.min(), shown.max())


def _mark_phases(plot: Plot, history: History, with_names: bool) -> None:
    steps = [phase.after_step for phase in history.phases]
    plot.rules("phase", steps)
    if with_names:
        plot.head(steps, [phase.name for phase in history.phases])


def _draw_bins(plot: Plot, kind: str, bins: Bins, label: str) -> None:
    middles = (bins.first_steps + bins.last_steps) / 2
    if (bins.lows < bins.highs).any():
        plot.band(kind, middles, bins.lows, bins.highs)
    plot.line(kind, middles, bins.means)
    if len(middles) <= (60 if kind == "eval" else 1):
        plot.dots(kind, middles, bins.means)
    for middle, first, last, mean, low, high in zip(middles, *bins, strict=True):
        value = f"{label} {measurement(mean)}".strip()
        spread = f" ({quantity(low)} to {quantity(high)})" if low < high else ""
        plot.note(middle, mean, f"{step_range(first, last)}: {value}{spread}")


def _tokens_by_source(history: History) -> dict[str, Series]:
    """The largest first. A source has the colour of its place here in every plot."""
    sources = {
        match[1]: series.finite()
        for name, series in history.series.items()
        if (match := SOURCE_TOKENS.fullmatch(name)) and len(series.finite().steps)
    }
    return dict(sorted(sources.items(), key=lambda source: -source[1].last()))


def _source_losses(history: History) -> Plot | None:
    lines = []
    for place, name in enumerate(list(_tokens_by_source(history))[: len(COLOURS)]):
        if len((series := history.metric(f"learning/{name}/loss")).steps):
            bins = series.binned(MOST_POINTS // 4)
            steps = (bins.first_steps + bins.last_steps) / 2
            lines.append(_OverlaidLine(colour(place), shorten(name), steps, steps, bins.means))
    if not lines:
        return None
    shown = Series(*np.concatenate([(line.xs, line.xs, line.values) for line in lines], axis=1))
    x = _step_axis(history, shown.steps, is_wide=True)
    plot = Plot("Training loss by source", x, _value_axis(LOSS, shown.finite(), x), "wide")
    plot.legend |= {line.kind: line.label for line in lines}
    _mark_phases(plot, history, with_names=True)
    _draw_lines(plot, lines)
    return plot


def _source_shares(history: History) -> Plot | None:
    sources = _tokens_by_source(history)
    steps = np.unique(np.concatenate([[], *(series.steps for series in sources.values())]))
    if len(sources) < 2 or len(steps) < 2:
        return None
    width = max(math.ceil(len(steps) / (MOST_POINTS // 4)), _FEWEST_STEPS_A_SHARE)
    # A phase begins a bin, so that the change of mixture is drawn where it was.
    phases = [phase.after_step for phase in history.phases if steps[0] < phase.after_step]
    edges = np.unique([*steps[::width], *phases, steps[-1]])
    tokens = np.maximum(np.diff([series.total_at(edges) for series in sources.values()]), 0)
    shares = tokens / np.maximum(tokens.sum(axis=0), 1)
    bands = list(zip(map(shorten, sources), shares, strict=True))
    if rest := bands[len(COLOURS) :]:
        bands[len(COLOURS) :] = [(f"{len(rest)} more", sum(share for _, share in rest))]

    y = Axis(0, 1, [0, 0.25, 0.5, 0.75, 1], "{:.0%}".format)
    plot = Plot("Share of the tokens", _step_axis(history, edges, is_wide=True), y, "wide sources")
    corners, floor = edges.repeat(2)[1:-1], np.zeros(len(edges) - 1)
    for place, (name, share) in enumerate(bands):
        plot.band(colour(place), corners, floor.repeat(2), (floor + share).repeat(2))
        plot.legend[colour(place)] = name
        floor = floor + share
    for index, (before, last) in enumerate(itertools.pairwise(edges)):
        lines = [f"{name} {share[index]:.1%}" for name, share in bands if share[index]]
        plot.note((before + last) / 2, 1, "\n".join([step_range(before + 1, last), *lines]))
    _mark_phases(plot, history, with_names=True)
    return plot


class _OverlaidLine(NamedTuple):
    kind: str
    label: str
    xs: np.ndarray
    steps: np.ndarray
    values: np.ndarray
    is_dense: bool = False  # its points lie too close together for dots, however few they are


def overlays(comparison: Comparison, measure: str) -> list[Plot]:
    """A plot for each metric, against "steps", "tokens" or "time"."""
    measured = dict.fromkeys(name for run in comparison.runs for name in run.history.series)
    names = [comparison.metric, EVAL_LOSS, LOSS, RATE, GRAD_NORM, *_other_scores(measured)]
    plots = [_overlay(comparison, name, measure) for name in dict.fromkeys(names)]
    return [plot for plot in plots if plot]


def _overlay(comparison: Comparison, name: str, measure: str) -> Plot | None:
    is_wide, by_run = name == comparison.metric, {}
    for place, run in enumerate(comparison.runs):
        series = run.history.metric(name)
        xs = _progress(run, series, measure)
        if (known := np.isfinite(xs)).any():
            most = MOST_POINTS // (2 if is_wide else 4)
            if is_dense := bool(run.first_step and not name.startswith("eval/")):
                # A branch has only its part of the axis, and should be as smooth as its trunk.
                most = math.ceil(most * len(series.steps) / series.steps[-1])
            bins = series.where(known).binned(most)
            steps = (bins.first_steps + bins.last_steps) / 2
            xs = np.interp(steps, series.steps[known], xs[known])
            line = _OverlaidLine(colour(place), shorten(run.label), xs, steps, bins.means, is_dense)
            by_run[run.label] = line
    if not (lines := list(by_run.values())):
        return None
    end, ticks = max(line.xs[-1] for line in lines), 10 if is_wide else 5
    x = time_axis(end, ticks - 2) if measure == "time" else linear_axis(0, end, ticks, smallest=1)
    paths = _paths_from_the_start(comparison, by_run)
    y = _shared_axis(name, [values for _, _, values in paths.values()])
    plot = Plot(_TITLES.get(name, name), x, y, "wide" if is_wide else "")
    for label, line in by_run.items():
        if first := paths[label].shape[1] - len(line.xs):  # a branch, whose fork comes before that
            plot.line(line.kind, *paths[label][1:, first - 1 : first + 1])
    _draw_lines(plot, lines)
    return plot


def _paths_from_the_start(
    comparison: Comparison, lines: dict[str, _OverlaidLine]
) -> dict[str, np.ndarray]:
    """Each line's steps, xs and values. A branch's come after its trunk's, up to their fork."""
    paths = {label: np.array([line.steps, line.xs, line.values]) for label, line in lines.items()}
    for run in sorted(comparison.runs, key=lambda run: run.first_step):
        trunk = paths.get(run.trunk.label) if run.trunk else None
        if trunk is not None and run.label in paths and trunk[0, 0] <= run.first_step:
            fork = [np.interp(run.first_step, trunk[0], row) for row in trunk]
            before = trunk[:, trunk[0] < run.first_step]
            paths[run.label] = np.column_stack([before, fork, paths[run.label]])
    return paths


def _draw_lines(plot: Plot, lines: Sequence[_OverlaidLine]) -> None:
    for line in reversed(lines):  # the best ends up on top
        plot.line(line.kind, line.xs, line.values)
        if len(line.xs) <= (1 if line.is_dense else 20):
            plot.dots(line.kind, line.xs, line.values)

    noted = [line for line in lines if line.kind != "rest"] or lines[:1]
    places = np.unique(np.concatenate([line.xs for line in noted]))
    for at in places[:: -math.ceil(len(places) / _MOST_OVERLAY_NOTES)]:
        for line in noted:
            if line.xs[0] <= at <= line.xs[-1]:
                nearest = np.abs(line.xs - at).argmin()
                value, step = line.values[nearest], count(line.steps[nearest])
                plot.note(at, value, f"{line.label}: {measurement(value)} at step {step}")


def _progress(run: ComparedRun, series: Series, measure: str) -> np.ndarray:
    """How far the run had come at each of the series' steps. A branch counts on from its trunk."""
    history, before = run.history, 0.0
    if measure == "steps":
        return series.steps
    if measure == "tokens":
        return history.tokens_at(series.steps)
    if run.trunk and len((losses := run.trunk.history.metric(LOSS)).steps):
        before = np.interp(run.first_step, losses.steps, _progress(run.trunk, losses, measure))
    if history.intervals:
        return before + RunClock(history.intervals).elapsed(series.times)
    return series.times - np.fmin.reduce(history.all_losses.times, initial=np.inf)


def _shared_axis(name: str, lines: Sequence[np.ndarray]) -> Axis:
    """Neither the first steps' plunge nor a run that blew up may flatten the other curves."""
    finite = [values[np.isfinite(values)] for values in lines]
    if not (finite := [values for values in finite if len(values)]):
        return linear_axis(0, 1)
    low, high = min(map(np.min, finite)), max(map(np.max, finite))
    if name == RATE:
        return linear_axis(0, 1.08 * high, 5)
    if name.endswith(("loss", "grad_norm", "bits_per_byte")):
        highs = sorted(values[len(values) // 20 :].max() for values in finite)
        usual = highs[(len(highs) - 1) // 2]
        high = max(each for each in highs if each <= usual + max(usual - low, abs(usual) / 2))
    return range_axis(low, high)
