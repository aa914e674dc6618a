"""When the weights are evaluated during a fit, and by what: held-out data, tasks, user's code."""

import time
from collections.abc import Callable, Mapping

from durax.errors import DuraxError
from durax.parallel import hosts
from durax.parallel.watchdog import Watchdog
from durax.train.hooks import Hooks
from durax.train.state import RunState
from durax.train.stop_flags import Agreement


def score_weights(
    state: RunState, hooks: Hooks, give_up: Callable[[], bool] = lambda: False
) -> dict[str, float] | None:
    """Every `eval/...` metric; None if `give_up`, which is asked once a batch, says so."""
    scores: dict[str, float] = {}
    if evaluator := state.recipe.evaluator:
        for part, prefix in ("params", "eval/"), ("ema", "eval/ema/"):
            if part in state.arrays:
                if not (own := evaluator.run(state.arrays[part], give_up)):
                    return None
                scores |= {name.replace("eval/", prefix, 1): value for name, value in own.items()}
    return scores | hooks.evaluate()


class Examiner:
    def __init__(
        self, state: RunState, hooks: Hooks, agreement: Agreement, watchdog: Watchdog
    ) -> None:
        self._state, self._hooks = state, hooks
        self._agreement, self._watchdog = agreement, watchdog
        self.end_of_fit = state.step
        self._interval = state.config.evaluation.eval_interval
        self.is_on = bool(state.recipe.evaluator or hooks.evaluators) and self._interval > 0

    def is_due(self, step: int) -> bool:
        return self.is_on and (self._is_scheduled(step) or step == self.end_of_fit)

    def _is_scheduled(self, step: int) -> bool:
        campaign = self._state.campaign
        is_an_end = step == campaign.total_steps or campaign.ends_a_phase(step)
        return is_an_end or step % self._interval == 0

    def run(self, measured: Mapping[str, float]) -> dict[str, float]:
        """Score the weights as they are. A signal cuts this short, and then there are no scores."""
        state, evaluator, started = self._state, self._state.recipe.evaluator, time.perf_counter()
        awaited = f"the evaluation of step {state.step}"

        def give_up() -> bool:
            self._watchdog.note("evaluating", awaited)
            return self._agreement.exchange().signal > 0

        self._watchdog.note("compiling", "the compiler")
        if evaluator and not self._agreement.wait_for(evaluator.compilation):
            return {}
        self._watchdog.note("evaluating", awaited)
        try:
            scores = score_weights(state, self._hooks, give_up)
        except DuraxError as error:  # a read has failed, and every process has heard
            if not self._agreement.exchange_now().signal:
                self._hooks.fail(error)
                self._agreement.exchange_now()  # to save this step, whose scores a restart makes up
            return {}
        if scores is None:
            return {}
        scores["perf/eval_time_seconds"] = time.perf_counter() - started
        # A user's evaluator may give each process another score, and all have to decide alike.
        agreed = hosts.from_leader("evaluation", {**measured, **scores})
        self._hooks.check_monitored(state.config, agreed)
        # The end of a round is scored too, but must not change when the run stops.
        state.record_evaluation(agreed, counts_for_stopping=self._is_scheduled(state.step))
        return {name: agreed[name] for name in scores}
