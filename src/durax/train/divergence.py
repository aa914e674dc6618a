"""Tells from the losses when training has gone wrong, and which steps had a part in it."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from durax.config import Config

_WINDOW, _FEWEST_LOSSES = 32, 8
# A jump is this many usual changes between two steps, and at least this share of the loss.
_USUAL_CHANGES, _SHARE_OF_LOSS = 8, 0.1
_STEPS_OF_A_LASTING_JUMP = 10


class Diverged(Exception):
    def __init__(self, cause: str, first_step: int, step: int) -> None:
        super().__init__(cause)
        self.first_step, self.step = first_step, step


@dataclasses.dataclass(frozen=True)
class LossWatch:
    """It is saved, so that a resumed run comes to the same verdicts."""

    calm_losses: Sequence[float] = ()
    trouble_since: int = 0  # the first of the latest steps that went wrong; 0 while all is well

    def after(self, config: Config, step: int, metrics: Mapping[str, float]) -> "LossWatch":
        loss = metrics["learning/loss"]
        if metrics["learning/nonfinite_streak"] or loss > self._highest_calm_loss():
            return LossWatch(self.calm_losses, self.trouble_since or step)
        # Only a run that can roll back looks for jumps.
        watches = config.faults.rollback_on_divergence and math.isfinite(loss)
        return LossWatch([*self.calm_losses, loss][-_WINDOW:] if watches else ())

    def check(self, config: Config, step: int, metrics: Mapping[str, float]) -> None:
        streak, since = metrics["learning/nonfinite_streak"], self.trouble_since
        if streak >= config.optimizer.max_nonfinite_steps:
            cause = f"at step {step}, {streak} updates in a row had a non-finite loss or gradient"
            raise Diverged(cause, min(since, step - int(streak) + 1), step)
        if since and not streak and step - since + 1 >= _STEPS_OF_A_LASTING_JUMP:
            usual = statistics.median(self.calm_losses)
            cause = f"the loss jumped from about {usual:.4g} at step {since}, and stayed high"
            raise Diverged(cause, since, step)

    def _highest_calm_loss(self) -> float:
        if len(self.calm_losses) < _FEWEST_LOSSES:
            return math.inf
        usual = statistics.median(self.calm_losses)
        change = statistics.median(abs(b - a) for a, b in itertools.pairwise(self.calm_losses))
        return usual + max(_USUAL_CHANGES * change, _SHARE_OF_LOSS * usual)
