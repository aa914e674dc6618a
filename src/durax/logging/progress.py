"""A readable line now and then, and a progress bar where stderr is a terminal."""

import collections
import datetime
import logging
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from durax.callback import Callback, Status, Trainer

if TYPE_CHECKING:
    import rich.progress

logger = logging.getLogger(__name__)

_SECONDS = "perf/step_time_seconds"
_RATES = ("perf/per_device_tokens_per_sec", "perf/per_device_tflops_per_sec", "perf/mfu")
# A step that the host reads late looks slow, and the next one instant. Only their sum is true, so
# a line's speed is that of the last `log_period` steps, within these bounds.
_FEWEST_TIMED_STEPS, _MOST_TIMED_STEPS = 20, 1000
_STEP_FIELDS = {
    "learning/loss": "loss {:.4f}",
    "learning/current_learning_rate": "lr {:.2e}",
    "learning/raw_grad_norm": "grad norm {:.3f}",
    "perf/step_time_seconds": "{:.3f} s/step",
    "perf/per_device_tokens_per_sec": "{:,.0f} tokens/s/device",
    "perf/per_device_tflops_per_sec": "{:.3g} TFLOP/s/device",
    "perf/mfu": "MFU {:.1%}",
}
# The line of an evaluation stays short. metrics.jsonl has these too.
_LEFT_OUT = re.compile(r"eval/(.*total_weights|.+/(bits_per_byte|avg_perplexity))")
# A fit of a given number of steps has no entry: it is one of many, and its caller goes on.
_ENDINGS = {
    "completed": "Finished at step {}.",
    "early_stopping": "Stopped early at step {}: the monitored metric no longer improved.",
    "target_eval_loss": "Reached target_eval_loss at step {}.",
    "stop_requested": "Stopped on request at step {}.",
    "preempted": "Interrupted at step {}.",
    "error": "Failed at step {}.",
}


class Progress(Callback):
    def __init__(self, log_period: int) -> None:
        self._log_period = log_period
        self._logged_step = 0
        window = min(max(log_period, _FEWEST_TIMED_STEPS), _MOST_TIMED_STEPS)
        self._timed: collections.deque[Mapping[str, float]] = collections.deque(maxlen=window)
        self._bar: rich.progress.Progress | None = None

    def on_fit_start(self, trainer: Trainer, status: Status) -> None:
        self._logged_step = status.step
        if sys.stderr.isatty() and status.step < status.total_steps:
            self._bar = _start_bar(status)

    def on_step_end(self, trainer: Trainer, status: Status) -> None:
        self._logged_step = min(self._logged_step, status.step - 1)  # a rollback goes back
        if _SECONDS in status.metrics:
            self._timed.append(status.metrics)
        if self._bar:
            loss = f"loss {status.metrics['learning/loss']:.4f}"
            self._bar.update(
                self._bar.task_ids[0],
                completed=status.step,
                description="training",
                note="  ".join([loss, *_time_left(status)]),
            )
        if status.step % self._log_period == 0 or status.step == status.total_steps:
            self._log_step(status)

    def on_eval_end(self, trainer: Trainer, status: Status) -> None:
        scores = [
            f"{name.removeprefix('eval/')} {value:.4f}"
            for name, value in status.metrics.items()
            if name.startswith("eval/") and not _LEFT_OUT.fullmatch(name)
        ]
        logger.info("evaluation at step %d  %s", status.step, "  ".join(scores))

    def on_checkpoint(self, trainer: Trainer, status: Status) -> None:
        if saved := status.checkpoint:
            reasons = ", ".join(saved.reasons)
            logger.info("checkpoint at step %d (%s)  %s", saved.step, reasons, saved.path)

    def on_fit_end(self, trainer: Trainer, status: Status) -> None:
        self.close()
        if status.step > self._logged_step:
            self._log_step(status)
        if ending := _ENDINGS.get(status.reason or ""):
            logger.info("%s The run is in %s", ending.format(status.step), trainer.run_dir)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _log_step(self, status: Status) -> None:
        self._logged_step = status.step
        shown = {**status.metrics, **self._mean_speed()}
        fields = [form.format(shown[name]) for name, form in _STEP_FIELDS.items() if name in shown]
        line = "  ".join([*fields, *_time_left(status)])
        logger.info("step %d/%d  %s", status.step, status.total_steps, line)

    def _mean_speed(self) -> dict[str, float]:
        """The recent steps' work over their time."""
        if not (seconds := sum(step[_SECONDS] for step in self._timed)):
            return {}
        speed = {_SECONDS: seconds / len(self._timed)}
        for name in self._timed[-1].keys() & _RATES:
            speed[name] = sum(step.get(name, 0) * step[_SECONDS] for step in self._timed) / seconds
        return speed


def _time_left(status: Status) -> list[str]:
    if not status.seconds_left or status.reason:
        return []
    return [f"{datetime.timedelta(seconds=round(status.seconds_left))} left"]


def _start_bar(status: Status) -> "rich.progress.Progress":
    from rich import console, progress

    bar = progress.Progress(
        progress.SpinnerColumn(),
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.fields[note]}",
        # Soft wrapping leaves long lines to the terminal, so that a path can be copied whole.
        console=console.Console(stderr=True, soft_wrap=True),
        refresh_per_second=4,
        transient=True,
        # rich would otherwise move a piped stdout's results to stderr.
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task("compiling", total=status.total_steps, completed=status.step, note="")
    bar.start()
    return bar
