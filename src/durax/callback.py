"""What a program sees of a run, and the hooks through which it sees it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

from durax.checkpoint import CheckpointInfo

Trainer: TypeAlias = Any  # a `durax.Trainer`, which imports this module


@dataclasses.dataclass(frozen=True)
class Status:
    """A snapshot of the run. It never changes, so any thread may keep and read it."""

    # ready, compiling, training or evaluating; after a fit: finished, paused, stopped or failed.
    state: str
    step: int
    total_steps: int
    epoch: float = 0.0
    # The latest value of every metric. Those of an evaluation stay until the next one.
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    seconds_left: float | None = None
    # The newest durable checkpoint; in `on_checkpoint`, the one that was just committed.
    checkpoint: CheckpointInfo | None = None
    # Why the fit ended, once it has.
    reason: str | None = None


class Callback:
    """Override any of the hooks. They run on every process, in the thread that called `fit`.

    The order is `on_fit_start`; then for each step `on_step_end`, `on_eval_end`, `on_epoch_end`
    and `on_checkpoint`, each where it applies; then `on_fit_end`, also after a failure.
    """

    # An ordinary callback's error is logged once. A critical one's saves the run and propagates.
    critical: bool = False

    def on_fit_start(self, trainer: Trainer, status: Status) -> None:
        """Before the first step of each `fit`, after any restore."""

    def on_step_end(self, trainer: Trainer, status: Status) -> None:
        """Once for each step, in order. The devices may already be one step further."""

    def on_eval_end(self, trainer: Trainer, status: Status) -> None:
        """After an evaluation, with its results in `status.metrics`."""

    def on_epoch_end(self, trainer: Trainer, status: Status) -> None:
        """After a step that completed a pass over the data."""

    def on_checkpoint(self, trainer: Trainer, status: Status) -> None:
        """When `status.checkpoint` has become durable, which may be some steps after its save."""

    def on_event(self, trainer: Trainer, event: Mapping[str, Any]) -> None:
        """A line of events.jsonl. Whichever thread emitted it, it comes before the next hook."""

    def on_fit_end(self, trainer: Trainer, status: Status) -> None:
        """After the last step and the last commit; `status.reason` says why."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints, in types that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, when the run resumes."""

    def close(self) -> None:
        """Release threads, sockets and files, when the trainer closes."""
