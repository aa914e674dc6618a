"""The loss as E + A / parameters^alpha + B / tokens^beta (Hoffmann et al., 2022), fitted to runs.

All runs are fitted at once, since a parabola through each budget's runs gives biased exponents.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, stats

CONFIDENCE = 0.95
FEWEST_POINTS = 6  # one more than the law has numbers
# A run that is further than this share from the law counts less: it may have had a spike.
_USUAL_ERROR = 0.02
_LEAST_EXPONENT, _MOST_EXPONENT = 0.05, 2.0


class Point(NamedTuple):
    budget: float  # FLOPs
    parameters: float
    tokens: float
    loss: float

    @property
    def tokens_per_parameter(self) -> float:
        return self.tokens / self.parameters


@dataclasses.dataclass(frozen=True)
class ScalingLaw:
    e: float
    a: float
    alpha: float
    b: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.e + self.a / parameters**self.alpha + self.b / tokens**self.beta

    def slopes(self, parameters: Any, tokens: Any) -> np.ndarray:
        """Of the log of the loss, by E, log A, alpha, log B and beta."""
        of_size, of_data = self.a / parameters**self.alpha, self.b / tokens**self.beta
        by_exponent = -of_size * np.log(parameters), -of_data * np.log(tokens)
        slopes = np.ones_like(of_size), of_size, by_exponent[0], of_data, by_exponent[1]
        return np.transpose(np.array(slopes) / self.loss(parameters, tokens))


class LossForecast(NamedTuple):
    law: ScalingLaw
    points: Sequence[Point]  # the runs that it was fitted to
    target: Point
    low: float
    high: float
    other_sizes: Sequence[Point]  # at the target's budget


def fit(points: Sequence[Point]) -> ScalingLaw:
    _, parameters, tokens, losses = np.transpose(points)
    middle_size, middle_data = stats.gmean([parameters, tokens], axis=1).tolist()

    def law(numbers: np.ndarray) -> ScalingLaw:
        # The optimizer moves each term's value in the middle of the runs, which they pin down best.
        e, of_size, alpha, of_data, beta = numbers.tolist()
        return ScalingLaw(e, of_size * middle_size**alpha, alpha, of_data * middle_data**beta, beta)

    def errors(numbers: np.ndarray) -> np.ndarray:
        return np.log(law(numbers).loss(parameters, tokens) / losses)

    least, most = losses.min(), losses.max()
    bounds = (
        [0, 0, _LEAST_EXPONENT, 0, _LEAST_EXPONENT],
        [least, most, _MOST_EXPONENT, most, _MOST_EXPONENT],
    )
    starts = [
        [least * (1 - 2 * share), least * share, power, least * share, power]
        for share, power in itertools.product((0.1, 0.4), (0.2, 0.7))
    ]
    results = (
        optimize.least_squares(errors, start, bounds=bounds, loss="huber", f_scale=_USUAL_ERROR)
        for start in starts
    )
    return law(min(results, key=lambda result: result.cost).x)


def interval(law: ScalingLaw, points: Sequence[Point], target: Point) -> tuple[float, float]:
    """Where a run's loss will lie, if `target` is the law's forecast for it.

    It allows for the runs' scatter, for what that leaves open about the law, and for the law
    being only nearly true.
    """
    _, parameters, tokens, losses = np.transpose(points)
    errors = np.log(law.loss(parameters, tokens) / losses)
    freedom = len(points) - len(dataclasses.fields(law))
    scatter = math.sqrt(np.square(errors).sum() / freedom)
    # How far each run's error moves the forecast.
    weights = law.slopes(target.parameters, target.tokens) @ np.linalg.pinv(
        law.slopes(parameters, tokens)
    )
    by_chance = stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * scatter * math.hypot(1, *weights)
    width = min(math.hypot(by_chance, _extrapolation_error(points, target.budget)), 1)
    return target.loss * math.exp(-width), target.loss * math.exp(width)


def _extrapolation_error(points: Sequence[Point], budget: float) -> float:
    """How far the smaller budgets' law misses the best runs of the largest, carried to `budget`."""
    budgets = sorted({point.budget for point in points})
    smallest, second, largest = budgets[0], budgets[-2], budgets[-1]
    law = fit([point for point in points if point.budget < largest])
    best = sorted((point for point in points if point.budget == largest), key=lambda p: p.loss)[:3]
    error = np.mean([math.log(law.loss(p.parameters, p.tokens) / p.loss) for p in best])

    def departure(last: float, ahead: float) -> float:
        """A curve leaves its chord by the product of the distances from the chord's ends."""
        return math.log(ahead / last) * math.log(ahead / smallest)

    # A step that is too short to show a departure shows only noise, which mustn't be magnified.
    tried = departure(second, max(largest, 2 * second))
    return float(abs(error) * departure(largest, max(budget, largest)) / tried)
