"""Reads each step's results as the devices finish it: metrics, status, hooks and evaluation."""

import dataclasses
import time
from collections import deque
from typing import Any

from durax.callback import Status
from durax.parallel.watchdog import Watchdog
from durax.train.examiner import Examiner
from durax.train.hooks import Hooks
from durax.train.recorder import Dispatched, Recorder
from durax.train.saver import Saver
from durax.train.state import RunState


@dataclasses.dataclass
class Results:
    state: RunState
    recorder: Recorder
    hooks: Hooks
    examiner: Examiner
    saver: Saver
    watchdog: Watchdog

    def __post_init__(self) -> None:
        self.unread: deque[Dispatched] = deque()
        self.measured: dict[str, float] = {}  # of the weights as they are, once that is read
        self.status = Status("ready", 0, 0)
        self.start_afresh()

    def start_afresh(self) -> None:
        """After a restore, what was measured or is still on the devices concerns other weights."""
        state = self.state
        self.unread.clear()
        self.measured = {}
        self.show(
            step=state.step,
            total_steps=state.campaign.total_steps,
            epoch=state.campaign.data_metrics(state.step).get("data/epochs", 0.0),
            metrics=dict(state.metrics),
            checkpoint=state.checkpoint,
        )

    def expect(self, dispatched: Dispatched) -> None:
        self.unread.append(dispatched)
        self.measured = {}

    def read(self, leave: int) -> None:
        """Report the steps in order as they finish, until only `leave` are under way."""
        while len(self.unread) > leave:
            self._read_step(self.unread[0])

    def _read_step(self, dispatched: Dispatched) -> None:
        state, hooks, step = self.state, self.hooks, dispatched.step
        self.watchdog.note("training", f"step {step} and its callbacks")
        line, of_layers = self.recorder.read(dispatched)
        line |= state.campaign.data_metrics(step)
        finished, epochs_before = time.time(), int(self.status.epoch)
        seconds_left = (state.campaign.total_steps - step) * self.recorder.seconds_per_step
        self.show(step=step, epoch=line.get("data/epochs", 0.0), seconds_left=seconds_left)
        hooks.call("on_step_end", self._publish(line))
        if not self.examiner.is_on:
            hooks.check_monitored(state.config, line)
        try:
            state.record_step(step, line)
            self.saver.note_step(step, line)
            scores = self._evaluate(line) if self.examiner.is_due(step) else {}
            line |= scores
            self.measured = line if step == state.step else {}
        finally:
            self.unread.popleft()
            with hooks.failing_after_a_save():
                self.recorder.write(step, finished, line | of_layers)
        if scores:
            hooks.call("on_eval_end", self._publish(scores))
        if int(self.status.epoch) > epochs_before:
            hooks.call("on_epoch_end", self.status)

    def make_up_for_evaluation(self) -> None:
        """Evaluate now if a signal or a fault cut this step's evaluation short."""
        state, started = self.state, time.time()
        if state.evaluated_step >= state.step or not self.examiner.is_due(state.step):
            return
        line = {k: v for k, v in state.metrics.items() if not k.startswith("eval/")}
        if scores := self._evaluate(line):
            self.measured = line | scores
            self.recorder.write(state.step, started, self.measured)
            self.hooks.call("on_eval_end", self._publish(scores))

    def _evaluate(self, line: dict[str, float]) -> dict[str, float]:
        before = self.status.state
        self.show(state="evaluating")
        scores = self.examiner.run(line)
        self.show(state=before)
        return scores

    def show(self, **changes: Any) -> Status:
        self.status = dataclasses.replace(self.status, **changes)
        return self.status

    def _publish(self, metrics: dict[str, float]) -> Status:
        self.state.record_metrics(metrics)
        return self.show(metrics=dict(self.state.metrics))
