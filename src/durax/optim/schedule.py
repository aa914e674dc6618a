"""The learning rate, as a function of the step alone. The curves are MaxText's."""

import math

from durax.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, run_steps: int, finished: float) -> float:
    """The rate of the update that follows `finished` others, in a run of `run_steps`."""
    length = config.learning_rate_schedule_steps
    length = run_steps if length == -1 else length
    warmup = int(length * config.warmup_steps_fraction)
    if finished >= length:
        return 0.0
    if finished < warmup:
        return config.learning_rate * finished / warmup

    is_wsd = config.lr_schedule_type == "wsd"
    decay = int(length * config.wsd_decay_steps_fraction) if is_wsd else length - warmup
    # The last update takes the final rate exactly.
    progress = max(0, finished - (length - decay)) / max(1, decay - 1)
    is_linear = is_wsd and config.wsd_decay_style == "linear"
    height = 1 - progress if is_linear else (1 + math.cos(math.pi * progress)) / 2
    final = config.learning_rate_final_fraction
    return config.learning_rate * (final + (1 - final) * height)
