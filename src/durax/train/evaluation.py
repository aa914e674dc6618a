"""Scores the weights during a run: by held-out data, by tasks, and by the user's evaluators."""

import inspect
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from durax import plugins
from durax.config import Config
from durax.errors import ConfigError
from durax.parallel import hosts
from durax.train.state import RunState

logger = logging.getLogger(__name__)

EvaluatorFunction = Callable[[Any], Mapping[str, float]]


class _EndedElsewhere(Exception):
    """An evaluator wants the devices, but in another process it has returned or failed."""

    def __init__(self, outcomes: list[Any]) -> None:
        self.outcomes = outcomes


class UserEvaluators:
    """The functions that the config names and the program gives. Each process runs them all."""

    def __init__(
        self, trainer: Any, config: Config, given: Mapping[str, EvaluatorFunction]
    ) -> None:
        self._trainer, self._functions = trainer, _from_config(config) | dict(given)
        self._failed: set[str] = set()
        self._is_running = False

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def run(self, names: Iterable[str]) -> dict[str, float]:
        """The same scores in every process: for each evaluator, those of the first that has any."""
        scores: dict[str, float] = {}
        for name in names:
            found = [each for each in self._outcomes(name) if isinstance(each, dict)]
            if not found:
                self._failed.add(name)
                continue
            scores |= {f"eval/{name}/{key}": value for key, value in found[0].items()}
        return scores

    def before_using_devices(self) -> None:
        """The devices need every process, so one whose evaluator has failed would hang the rest."""
        if self._is_running:
            outcomes = hosts.gather("an evaluator", "running")
            if any(outcome != "running" for outcome in outcomes):
                raise _EndedElsewhere(outcomes)

    def has_failed(self, metric: str) -> bool:
        return any(metric.startswith(f"eval/{name}/") for name in self._failed)

    def _outcomes(self, name: str) -> list[Any]:
        """For each process, its scores, or else a word for what became of the evaluator."""
        outcome: Any = "failed"
        self._is_running = True
        try:
            scores = self._functions[name](self._trainer)
            outcome = {key: float(value) for key, value in scores.items()}
        except _EndedElsewhere as ended:
            return ended.outcomes
        except Exception as error:
            if name not in self._failed:
                message = "the evaluator `%s` raised, and the run goes on:"
                logger.warning(message, name, exc_info=error)
            self._failed.add(name)
        finally:
            self._is_running = False
        return hosts.gather("an evaluator", outcome)


def _from_config(config: Config) -> dict[str, EvaluatorFunction]:
    """Each goes by its function's name."""
    evaluators = {}
    for name in config.plugins.evaluators:
        function, short_name = plugins.load(config, "evaluators", name), re.split("[:.]", name)[-1]
        try:
            inspect.signature(function).bind("trainer")
        except (TypeError, ValueError) as error:
            problem = f"`{name}` should take one argument, the trainer ({error})"
            raise config.error(problem, "evaluators") from None
        if short_name in evaluators:
            raise config.error(f"two are named `{short_name}`. Rename one", "evaluators")
        evaluators[short_name] = function
    return evaluators


def score_weights(
    state: RunState,
    evaluators: UserEvaluators,
    give_up: Callable[[], bool] = lambda: False,
    is_wanted: Callable[[str], bool] = lambda name: True,
) -> dict[str, float]:
    """The `eval/...` metrics. Raises GaveUp if `give_up`, which is asked once a batch, says so."""
    scores: dict[str, float] = {}
    if evaluator := state.setup.evaluator:
        parts = list(filter(is_wanted, evaluator.parts))
        for tree, prefix in ("params", "eval/"), ("ema", "eval/ema/"):
            if tree in state.arrays:
                for own in evaluator.score(state.arrays[tree], parts, give_up).values():
                    scores |= {name.replace("eval/", prefix, 1): own[name] for name in own}
    # Hosts may add up in another order, and all have to decide alike.
    scores = hosts.from_leader("evaluation", scores)
    return scores | evaluators.run(filter(is_wanted, evaluators.names))


def score_what_is_due(
    state: RunState, evaluators: UserEvaluators, give_up: Callable[[], bool]
) -> dict[str, float]:
    """By each one's interval. If those scores end the run, its last weights get the rest too."""
    scores = score_weights(state, evaluators, give_up, state.is_due)
    if state.early_stopping_after(scores).reason_to_stop(state.config.evaluation):
        scores |= score_weights(state, evaluators, give_up, lambda name: not state.is_due(name))
    return scores


def check_intervals(config: Config, scored: Sequence[str]) -> None:
    is_given = config.is_chosen("eval_intervals") and config.evaluation.eval_interval > 0
    if is_given and config.evaluation.own_intervals.keys() - scored:
        problem = f"name a task or an evaluator, of [{', '.join(filter(None, scored))}]"
        raise config.error(problem, "eval_intervals")


def missing_monitored_metric(
    config: Config, measured: Mapping[str, float], evaluators: UserEvaluators
) -> ConfigError | None:
    """The error to end the fit with, if `monitor_metric` matters and names nothing."""
    name = config.evaluation.monitor_metric
    matters = config.evaluation.early_stopping_patience or config.checkpoint.checkpoint_keep_best
    if not matters or name in measured or evaluators.has_failed(name):
        return None
    scores = ", ".join([key for key in measured if key.startswith("eval/")] or measured)
    return config.error(f"there is no such metric. Choose from {scores}", "monitor_metric")
