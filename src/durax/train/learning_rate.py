"""The learning rate over a stretch of a run, which may begin where another stretch ended."""

import dataclasses

from durax.config import OptimizerConfig
from durax.optim.schedule import learning_rate


@dataclasses.dataclass(frozen=True)
class Schedule:
    config: OptimizerConfig
    start: int  # the steps before it
    steps: int
    first_rate: float = 0.0

    def rate(self, step: int) -> float:
        """The rate of this step. Steps count from 1."""
        # Phases that were lengthened under way stay at the final rate.
        finished = min(step - 1 - self.start, self.steps - 1)
        if self.config.learning_rate_schedule_steps != -1:
            finished = step - 1 - self.start
        warmup = max(1, int(self.steps * self.config.warmup_steps_fraction))
        if self.start and finished < warmup:
            climb = self.config.learning_rate - self.first_rate
            return self.first_rate + climb * finished / warmup
        return learning_rate(self.config, self.steps, finished)

    @property
    def end(self) -> int:
        asked = self.config.learning_rate_schedule_steps
        return self.start + (self.steps if asked == -1 else asked)

    def to_json(self) -> dict[str, float]:
        return {"start": self.start, "steps": self.steps, "first_rate": self.first_rate}
