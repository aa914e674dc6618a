"""Axes and marks. Lines are a stretched SVG and labels are HTML, so a plot fits any width."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from durax.report.formatting import duration, quantity

# A plot has this many points at most, so that the page's size doesn't grow with the run.
MOST_POINTS = 400
# The style sheet's classes that tell runs or sources apart.
COLOURS = tuple(f"c{number}" for number in range(8))
_TIME_SPACINGS = [
    *(0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12)),
    *(86400 * days for days in (1, 2, 5, 10, 20, 50, 100, 1000, 10_000)),
]


def colour(place: int) -> str:
    return COLOURS[place] if place < len(COLOURS) else "rest"


@dataclasses.dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    label: Callable[[float], str] = quantity
    is_logarithmic: bool = False

    def percent(self, values: Any) -> Any:
        scale = np.log if self.is_logarithmic else np.asarray
        low, high = scale(self.low), scale(self.high)
        return np.clip(100 * (scale(values) - low) / (high - low), -100, 200).round(2)


def linear_axis(low: float, high: float, ticks: int = 6, smallest: float = 0.0) -> Axis:
    """About `ticks` round numbers at most, which are at least `smallest` apart."""
    if high - low <= 1e-7 * abs(high):
        high = low + (abs(low) / 10 or 1)
    rough = max((high - low) / ticks, smallest)
    unit = 10.0 ** math.floor(math.log10(rough))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    return Axis(low, high, _multiples(spacing, low, high), lambda value: quantity(value, 10))


def range_axis(low: float, high: float) -> Axis:
    """With a margin around the values, and logarithmic if they lie far apart."""
    if not (low > 0 and high > 20 * low):
        margin = 0.06 * ((high - low) or abs(high) or 1)
        return linear_axis(low - margin, high + margin)
    return log_axis(low, high)


def log_axis(low: float, high: float) -> Axis:
    low, high = low / 1.2, high * 1.2
    decades = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    factors = (1, 3) if len(decades) <= 3 else (1,)
    ticks = [f * 10.0**d for d in decades[:: math.ceil(len(decades) / 6)] for f in factors]
    return Axis(low, high, [tick for tick in ticks if low <= tick <= high], is_logarithmic=True)


def time_axis(seconds: float, ticks: int) -> Axis:
    seconds = seconds or 1
    spacing = next((spacing for spacing in _TIME_SPACINGS if seconds / spacing <= ticks), seconds)
    return Axis(0, seconds, _multiples(spacing, 0, seconds), duration)


def _multiples(spacing: float, low: float, high: float) -> list[float]:
    first, last = math.ceil(low / spacing - 1e-9), math.floor(high / spacing + 1e-9)
    return [index * spacing for index in range(first, last + 1)]


class Plot:
    """What the `figure` macro in templates/macros.html draws. Places are in percent.

    A `kind` is a class in the style sheet, which gives a mark its colour.
    """

    def __init__(self, title: str, x: Axis, y: Axis, css_class: str = "") -> None:
        self.title, self.x, self.y, self.css_class = title, x, y, css_class
        self.legend: dict[str, str] = {}  # by kind
        self.paths: list[tuple[str, str]] = []  # classes and SVG outline
        self.headings: list[tuple[str, float, float]] = []  # text, left and width
        self.notes: dict[float, list[Any]] = {}  # for pointer.js: left, bottom and lines of text
        self.strip: list[tuple[str, int]] = []  # a bar below the plot: kinds and widths
        self._path("grid", (f"M0 {100 - y.percent(tick):g}H100" for tick in y.ticks))

    def line(self, kind: str, xs: np.ndarray, ys: np.ndarray) -> None:
        """NaN leaves a gap."""
        pieces = np.split(np.arange(len(xs)), np.flatnonzero(np.isnan(ys)))
        points = [self._points(xs[piece], ys[piece]) for piece in pieces]
        self._path(f"line {kind}", ("M" + " ".join(piece) + "h0" for piece in points if piece))

    def band(self, kind: str, xs: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
        if outline := self._points(xs, highs) + self._points(xs, lows)[::-1]:
            self._path(f"band {kind}", ["M", " ".join(outline), "Z"])

    def dots(self, kind: str, xs: Any, ys: Any) -> None:
        # A round cap on a line of no length is a circle, however the SVG is stretched.
        points = dict.fromkeys(self._points(np.asarray(xs), np.asarray(ys), digits=1))
        self._path(f"dots {kind}", (f"M{point}h0" for point in points))

    def rules(self, kind: str, xs: Any, label: str = "") -> None:
        """Vertical lines. If there are any, `label` goes into the legend."""
        places = {round(2 * place): place for place in self.x.percent(xs).tolist()}.values()
        self._path(f"rule {kind}", (f"M{place:g} 0V100" for place in places))
        if places and label:
            self.legend[kind] = label

    def head(self, xs: Sequence[float], texts: Sequence[str]) -> None:
        """Above the plot, each text over the stretch from its x to the next."""
        edges = np.clip([*self.x.percent(xs), 100], 0, 100)
        self.headings += zip(texts, edges[:-1], np.diff(edges).round(2), strict=True)

    def note(self, x: float, y: float, text: str) -> None:
        """What the pointer shows near x. Notes for one place share a box."""
        left = float(self.x.percent(x))
        bottom = 100 if math.isnan(y) else float(np.clip(self.y.percent(y), 0, 100))
        self.notes.setdefault(left, [left, bottom]).append(text)

    def _points(self, xs: np.ndarray, ys: np.ndarray, digits: int = 2) -> list[str]:
        known = ~np.isnan(ys)
        lefts, tops = self.x.percent(xs[known]), 100 - self.y.percent(ys[known])
        return [f"{x:g} {y:g}" for x, y in np.stack([lefts, tops], 1).round(digits).tolist()]

    def _path(self, classes: str, commands: Iterable[str]) -> None:
        if outline := "".join(commands):
            self.paths.append((classes, outline))
