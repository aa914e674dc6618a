"""Notices when a run has become slower, and stays so."""

import collections
import logging
import statistics
from collections.abc import Mapping
from typing import Any

from durax.callback import Callback, Status, Trainer

logger = logging.getLogger(__name__)

SLOWER, LASTING_SECONDS = 1.25, 60.0
# A step that the host reads late looks slow, and the next one instant. So blocks are compared.
_STEPS_A_BLOCK, _FEWEST_BLOCKS, _BLOCKS_KEPT = 10, 3, 30


class Slowdown(Callback):
    """The steps' times leave out evaluations and the blocking part of saves."""

    def __init__(self) -> None:
        self._tokens_a_step, self._usual = 0, 0.0
        self._block: list[float] = []
        # The mean seconds of blocks: the recent healthy ones, and the slow ones since.
        self._healthy: collections.deque[float] = collections.deque(maxlen=_BLOCKS_KEPT)
        self._slow: list[float] = []

    def on_event(self, trainer: Trainer, event: Mapping[str, Any]) -> None:
        if event["event_type"] == "phase":
            self._start_afresh()

    def on_step_end(self, trainer: Trainer, status: Status) -> None:
        seconds = status.metrics["perf/step_time_seconds"]
        tokens = round(seconds * status.metrics["perf/per_device_tokens_per_sec"])
        if tokens != self._tokens_a_step:  # as in a batch ramp
            self._tokens_a_step = tokens
            self._start_afresh()
        self._block.append(seconds)
        if len(self._block) < _STEPS_A_BLOCK:
            return
        mean, self._block = statistics.fmean(self._block), []
        if len(self._healthy) < _FEWEST_BLOCKS or mean < SLOWER * self._usual:
            self._add_healthy(mean)
            return
        self._slow.append(mean)
        if len(self._slow) >= _FEWEST_BLOCKS and _STEPS_A_BLOCK * sum(self._slow) > LASTING_SECONDS:
            now, usual = statistics.median(self._slow), self._usual
            trainer.events.emit("slowdown", status.step, seconds=now, usual_seconds=usual)
            logger.warning("a step now takes %.3g s, up from %.3g s", now, usual)
            self._start_afresh()

    def _add_healthy(self, mean: float) -> None:
        is_settled = len(self._healthy) == _BLOCKS_KEPT
        self._healthy.append(mean)
        recent = statistics.median(self._healthy)
        # Once settled, it only falls, so that a slow drift shows too.
        self._usual, self._slow = min(recent, self._usual) if is_settled else recent, []

    def _start_afresh(self) -> None:
        self._block, self._slow = [], []
        self._healthy.clear()
