"""Decides when the run's state is saved, and tells the checkpointer which saves proved sound."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from durax.checkpoint import CheckpointInfo
from durax.checkpoint.checkpointer import Checkpointer
from durax.checkpoint.policy import BEST, LOCAL, NONFINITE, PHASE
from durax.train.description import keep_settings
from durax.train.recorder import Recorder
from durax.train.state import RunState

# How a fit may end, and the reason that its last checkpoint carries. Any other is a "stop".
_LAST_SAVE = {"completed": "completion", "steps": "completion", "preempted": "preemption"}


class Saver:
    def __init__(
        self,
        state: RunState,
        checkpointer: Checkpointer,
        recorder: Recorder,
        callback_states: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._state, self._checkpointer, self._recorder = state, checkpointer, recorder
        self._callback_states, self._settings = callback_states, state.config.checkpoint
        self._postponed: list[str] = []
        # A run's config.yml says how its checkpoints were made, so it changes with the next one.
        self._has_kept_settings = state.checkpoint is None
        self._has_saved = state.checkpoint is not None
        self._weight_norms = math.nan, math.nan  # after the last two steps

    def due(
        self,
        take_timers: Callable[[], Sequence[int]],
        measured: Mapping[str, float],
        ending: str | None = None,
    ) -> list[str]:
        """Why the state should be saved now. `measured` holds the metrics of this very step."""
        state = self._state
        if not self._settings.enable_checkpointing:
            return []
        # Weights from a program replace this step's checkpoint only if no step follows them.
        if state.is_saved or (state.has_untried_weights and not ending):
            return [] if ending else self._due_before_training()
        scores = measured if state.evaluated_step == state.step else None
        due = self._postponed + self._checkpointer.reasons(state.step, take_timers(), scores)
        if state.campaign.ends_a_phase(state.step):
            due.append(PHASE)
        last = ending and _LAST_SAVE.get(ending, "stop")
        if last and (last != "completion" or self._settings.save_checkpoint_on_completion):
            due.append(last)
        return list(dict.fromkeys(due or ([] if ending else self._due_before_training())))

    def _due_before_training(self) -> list[str]:
        state = self._state
        if state.config.faults.rollback_on_divergence and not self._has_saved:
            return ["start"]  # so that there is always a checkpoint to go back to
        # A plain run, or a phase that was shortened, turns out to end a phase at its checkpoint.
        saved = state.checkpoint
        if saved and saved.step == state.step and state.campaign.ends_a_phase(state.step):
            return [] if PHASE in saved.reasons else [PHASE]
        return []

    def save(self, due: list[str], measured: Mapping[str, float], is_last: bool = False) -> None:
        """Call it once every step has been read."""
        state = self._state
        # Weights that are in trouble must not push good checkpoints out.
        if state.loss_watch.trouble_since and not (is_last or PHASE in due):
            self._postponed = [reason for reason in due if reason != BEST]
            return
        reasons = [*due, NONFINITE] if state.loss_watch.trouble_since else due
        kept = ("learning/loss", state.config.evaluation.monitor_metric)
        metrics = {k: v for k, v in measured.items() if k in kept or k.startswith("eval/")}
        with state.lock:
            progress = state.progress(self._callback_states(), self._recorder.not_yet_stored())
            arguments = state.step, state.arrays, progress, reasons, metrics, state.config
            self._checkpointer.save(*arguments, before_commit=self._recorder.hurry())
            if due != [LOCAL]:
                state.record_save()
        if "start" in due:
            self._checkpointer.mark_good(state.step)
        self._postponed, self._has_saved = [], True
        if not self._has_kept_settings:
            keep_settings(state.config, state.recipes)
            self._has_kept_settings = True

    def note_rollback(self) -> None:
        self._postponed = []

    def note_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """A step that went well shows that the weights before it were sound."""
        self._weight_norms = self._weight_norms[1], metrics["learning/param_norm"]
        if self._settings.enable_checkpointing and self._went_well(metrics):
            self._checkpointer.mark_good(step - 1)

    def note_completion(self, metrics: Mapping[str, float]) -> None:
        """No step follows a fit's last, so its own measurements have to vouch for it."""
        if not (self._settings.enable_checkpointing and metrics and self._went_well(metrics)):
            return
        before, after = self._weight_norms
        if after < 2 * before and math.isfinite(metrics.get("eval/avg_loss", 0.0)):
            self._checkpointer.mark_good(self._state.step)

    def _went_well(self, metrics: Mapping[str, float]) -> bool:
        return not (self._state.loss_watch.trouble_since or metrics.get("learning/skipped"))

    def committed(self, wait: bool) -> list[CheckpointInfo]:
        """The checkpoints that became durable since the last call. Raises a failed save's error."""
        infos = self._checkpointer.wait() if wait else self._checkpointer.poll()
        for info in infos:
            self._state.record_commit(info)
        return infos
