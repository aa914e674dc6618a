"""What failures cost a run, and how often it had best save. Arithmetic, on assumed rates.

Chips fail independently and at random. Each failure costs a restart, and the work since the last
durable save. The best period is Young and Daly's.
"""

import dataclasses
import math

from durax.checkpoint.policy import AUTOSAVE_SECONDS
from durax.config import Config

OTHER_SIZES = (1024, 4096, 16384)
# Training waits while a save is copied to the hosts, and goes on while it is written.
_SECONDS_TO_BEGIN_A_SAVE, _COPIED_A_SECOND = 1.0, 2e9  # bytes, for each chip
_WRITTEN_A_SECOND, _MOST_WRITTEN_A_SECOND = 1e8, 5e10  # for each chip, and for all


@dataclasses.dataclass(frozen=True)
class GoodputEstimate:
    chips: int
    seconds_between_failures: float
    blocking_seconds: float  # of a save
    writing_seconds: float  # after that, until it is durable
    period_seconds: float  # between the saves of this config
    goodput: float
    best_period_seconds: float
    best_goodput: float


def estimate_goodput(
    config: Config, chips: int, checkpoint_bytes: int, chip_hours: float, steps: int
) -> GoodputEstimate:
    """`chip_hours` and `steps` are those that are left."""
    between_failures = 3600 * config.launch.plan_chip_mtbf_hours / chips
    blocking = _SECONDS_TO_BEGIN_A_SAVE + checkpoint_bytes / (chips * _COPIED_A_SECOND)
    writing = checkpoint_bytes / min(chips * _WRITTEN_A_SECOND, _MOST_WRITTEN_A_SECOND)
    seconds = 3600 * chip_hours / chips
    if not config.checkpoint.async_checkpointing:
        blocking, writing = blocking + writing, 0.0

    def goodput(period: float) -> float:
        # A save waits for the one before. A run that is over by then never waits for one.
        cycle = max(period, writing) + blocking if period < seconds else period
        setback = config.launch.plan_restart_seconds + writing
        share_kept = math.exp(-(cycle + setback) / between_failures)
        return period * share_kept / (between_failures * -math.expm1(-cycle / between_failures))

    period = _save_period(config, steps, seconds)
    ideal = max(math.sqrt(2 * blocking * between_failures) - blocking, writing, blocking)
    best = max(ideal, period, key=goodput)
    return GoodputEstimate(
        chips, between_failures, blocking, writing, period, goodput(period), best, goodput(best)
    )


def _save_period(config: Config, steps: int, seconds: float) -> float:
    """A run that saves nothing on its way has its whole length at stake."""
    settings, step_seconds = config.checkpoint, seconds / steps
    timer = settings.checkpoint_period_seconds
    periods = [AUTOSAVE_SECONDS if timer == "auto" else timer]
    periods.append(settings.checkpoint_backup_period_seconds)
    for period in settings.checkpoint_period, settings.checkpoint_backup_period:
        periods.append(period * step_seconds if period < steps else 0)
    if not (settings.enable_checkpointing and any(periods)):
        return seconds
    return max(step_seconds, min(filter(None, periods)))
