"""The training loss of each source. The step gives each row's, and the host knows its source."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from durax.train.schedule import RunSchedule


def source_losses(schedule: RunSchedule, step: int, results: Mapping[str, Any]) -> dict[str, float]:
    """The mean cross-entropy of each source that has targets in this step, if the run has several.

    `results` are the step's, in host memory.
    """
    if not schedule.has_several_sources:
        return {}
    segment = schedule.timeline.segment_of(step)
    # A phase with one source has no results by row. Its batch counts as one row.
    targets = np.ravel(results.get("rows/targets", results["total_weights"]))
    losses = np.ravel(results.get("rows/losses", results["lm_loss"] * targets))
    is_reused = schedule.span_of(step).phase.config.data.reuse_example_batch
    rows = (0 if is_reused else segment.row_after(step - 1)) + np.arange(len(targets))
    return {
        f"learning/{name}/loss": float(losses[places].sum(dtype=np.float64) / count)
        for name, places in segment.mixture.places_by_source(rows).items()
        if (count := targets[places].sum())
    }
