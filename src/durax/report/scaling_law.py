"""The loss as E + (A / parameters^alpha + B / tokens^beta)^gamma, fitted to runs.

With gamma = 1 it is the law of Hoffmann et al. (2022). A smaller gamma (Busbridge et al., 2025)
lets a large model gain more from data than a small one, which real runs do.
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
FEWEST_POINTS = 7  # one more than the law has numbers
# A run that is further than this share from the law counts less: it may have had a spike.
_USUAL_ERROR = 0.02
_LOG_TERMS, _EXPONENTS, _GAMMAS = (-30, 30), (0.05, 2), (0.2, 2)  # the least and the most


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
    gamma: float = 1.0

    def loss(self, parameters: Any, tokens: Any) -> Any:
        both = self.a / parameters**self.alpha + self.b / tokens**self.beta
        return self.e + both**self.gamma

    def slopes(self, parameters: Any, tokens: Any) -> np.ndarray:
        """Of the log of the loss, by E, log A, alpha, log B, beta and gamma."""
        of_size, of_data = self.a / parameters**self.alpha, self.b / tokens**self.beta
        both = of_size + of_data
        inner = of_size, -of_size * np.log(parameters), of_data, -of_data * np.log(tokens)
        outer = self.gamma * both ** (self.gamma - 1)
        by_gamma = both**self.gamma * np.log(both)
        slopes = np.ones_like(both), *(outer * each for each in inner), by_gamma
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
    # In units of the middle run, where the runs pin each term down best.
    middle_size, middle_data = stats.gmean([parameters, tokens], axis=1).tolist()
    relative = parameters / middle_size, tokens / middle_data

    def law(numbers: np.ndarray) -> ScalingLaw:
        e, log_a, alpha, log_b, beta, gamma = numbers.tolist()
        return ScalingLaw(e, math.exp(log_a), alpha, math.exp(log_b), beta, gamma)

    def from_start(share: float, power: float) -> Any:
        least, term = losses.min(), math.log(losses.min() * share)
        return optimize.least_squares(
            lambda numbers: np.log(law(numbers).loss(*relative) / losses),
            [least * (1 - 2 * share), term, power, term, power, 1],
            jac=lambda numbers: law(numbers).slopes(*relative),
            bounds=np.transpose([(0, least), *[_LOG_TERMS, _EXPONENTS] * 2, _GAMMAS]),
            loss="cauchy",
            f_scale=_USUAL_ERROR,
        )

    results = itertools.starmap(from_start, [(0.1, 0.7), (0.4, 0.2)])
    best = law(min(results, key=lambda result: result.cost).x)
    a, b = best.a * middle_size**best.alpha, best.b * middle_data**best.beta
    return dataclasses.replace(best, a=a, b=b)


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
