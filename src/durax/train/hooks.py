"""Calls the user's code, so that its errors cannot lose the run."""

import contextlib
import inspect
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from durax import plugins
from durax.callback import Callback, Status
from durax.config import Config

logger = logging.getLogger(__name__)

EvaluatorFunction = Callable[[Any], Mapping[str, float]]


def callbacks_from_config(config: Config) -> list[Callback]:
    callbacks = []
    for name in config.run.callbacks:
        kind = plugins.load(config, "callbacks", name)
        try:
            callback = kind()
        except Exception as error:
            problem = f"could not make `{name}` ({type(error).__name__}: {error})"
            hint = "Name a class that needs no arguments"
            raise config.error(f"{problem}. {hint}", "callbacks") from error
        if not isinstance(callback, Callback):
            raise config.error(f"`{name}` should be a subclass of durax.Callback", "callbacks")
        callbacks.append(callback)
    return callbacks


def evaluators_from_config(config: Config) -> dict[str, EvaluatorFunction]:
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


class Hooks:
    def __init__(
        self,
        trainer: Any,
        callbacks: Sequence[Callback],
        evaluators: Mapping[str, EvaluatorFunction],
    ) -> None:
        self.evaluators = dict(evaluators)
        # The error that ends the fit, once the run is saved.
        self.failure: Exception | None = None
        self._trainer, self._reported = trainer, set[str]()
        # Saved states go by class name, so that adding another callback doesn't shift them.
        self._callbacks: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            # Only process 0 has ours, so a user's class of the same name must not count them.
            prefix = "durax." * type(callback).__module__.startswith("durax.")
            seen[name := prefix + type(callback).__name__] += 1
            self._callbacks[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self._states: dict[str, Any] = {}

    def fail(self, error: Exception) -> None:
        """End the fit with this error, once the run is saved. The first one counts."""
        self.failure = self.failure or error

    @contextlib.contextmanager
    def failing_after_a_save(self) -> Iterator[None]:
        """For work whose failure leaves the weights sound."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def call(self, hook: str, status: Status) -> None:
        for name, callback in self._callbacks.items():
            try:
                getattr(callback, hook)(self._trainer, status)
            except Exception as error:
                self._note(error, f"{name}.{hook}", callback.critical)

    def evaluate(self) -> dict[str, float]:
        results: dict[str, float] = {}
        for name, evaluator in self.evaluators.items():
            try:
                scores = evaluator(self._trainer)
                results |= {f"eval/{name}/{key}": float(value) for key, value in scores.items()}
            except Exception as error:
                self._note(error, f"the evaluator `{name}`", critical=False)
        return results

    def check_monitored(self, config: Config, measured: Mapping[str, float]) -> None:
        """End the fit if `monitor_metric` matters and names nothing, unless an evaluator failed."""
        name = config.evaluation.monitor_metric
        matters = config.early_stopping_patience or config.checkpoint_keep_best
        has_failed = any(
            name.startswith(f"eval/{own}/") and f"the evaluator `{own}`" in self._reported
            for own in self.evaluators
        )
        if matters and name not in measured and not has_failed:
            scores = ", ".join([key for key in measured if key.startswith("eval/")] or measured)
            error = config.error(f"there is no such metric. Choose from {scores}", "monitor_metric")
            self.fail(error)

    def state_dict(self) -> dict[str, Any]:
        """Each callback's state. One that fails, or is absent today, keeps what it last gave."""
        for name, callback in self._callbacks.items():
            try:
                state = callback.state_dict()
                if state or name in self._states:
                    self._states[name] = json.loads(json.dumps(state, default=_as_list))
            except Exception as error:
                self._note(error, f"{name}.state_dict", callback.critical)
        return self._states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        self._states = json.loads(json.dumps(states))
        for name, callback in self._callbacks.items():
            try:
                if name in states:
                    callback.load_state_dict(states[name])
            except Exception as error:
                if callback.critical:
                    raise
                self._note(error, f"{name}.load_state_dict", critical=False)

    def close(self) -> None:
        for name, callback in self._callbacks.items():
            try:
                callback.close()
            except Exception as error:
                self._note(error, f"{name}.close", critical=False)

    def _note(self, error: Exception, source: str, critical: bool) -> None:
        if critical:
            self.fail(error)
        elif source not in self._reported:
            self._reported.add(source)
            logger.warning("%s raised, and the run goes on:", source, exc_info=error)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON can't hold a {type(value).__name__}")
    return value.tolist()
