"""Where a run stands. Nothing else changes its weights, its step or its progress."""

import dataclasses
import logging
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from durax.checkpoint import CheckpointInfo
from durax.checkpoint.checkpointer import Checkpointer
from durax.config import Config
from durax.data.batch import Batch
from durax.data.order.timeline import skips_of
from durax.model import Params
from durax.parallel import hosts
from durax.train.config_diff import Changes, changed_settings, voids_losses, voids_scores
from durax.train.divergence import LossWatch
from durax.train.phase_setup import PhaseSetup
from durax.train.replay import compute_twice
from durax.train.resume import Past
from durax.train.schedule import RunSchedule
from durax.train.starting_point import Start
from durax.train.stopping import Scores

logger = logging.getLogger(__name__)


class RunState:
    """Randomness, the rate and the rows all follow from the step and the campaign."""

    def __init__(
        self,
        config: Config,
        recipes: Sequence[PhaseSetup],
        checkpointer: Checkpointer,
        start: Start,
    ) -> None:
        self.config, self.recipes = config, recipes
        self._checkpointer, self._start = checkpointer, start
        # Held while the arrays and the step don't belong together.
        self.lock = threading.RLock()
        self.restore()

    def restore(self) -> None:
        """Take up the newest good checkpoint, or else the run's start. After a rewind to any
        step, that step is the newest."""
        train_step, config = self.recipes[0].train_step, self.config
        with self.lock:
            self.arrays: dict[str, Any] = {}  # two states may not fit
            self.checkpoint: CheckpointInfo | None = None  # the newest that is committed
            self.has_untried_weights = False
            self.changes: Changes = {}  # of the settings, since that checkpoint
            template = train_step.state_template
            if config.enable_checkpointing and (
                found := self._checkpointer.restore_latest(template, config)
            ):
                self.arrays, self.step, self.checkpoint = found.state, found.step, found.info
                self.is_saved = not found.is_local
                self._resume(found.progress, self._checkpointer.saved_config() or {})
            else:
                self.arrays, self.step, progress = self._start.load(train_step)
                self.is_saved = not self.step
                self._plan(progress, saved_config=None)
                # Another run's patience and its callbacks' states stay with that run.
                self._take_up({"evaluated_step": self.step})
            if "ema" not in self.arrays:
                self.arrays = train_step.with_new_average(self.arrays)

    def _resume(self, progress: Mapping[str, Any], saved_config: Mapping[str, Any]) -> None:
        self._plan(progress, saved_config)
        self._take_up(progress)
        segments = self.campaign.past.timeline.segments
        rows_before = segments[-1].rows_per_step if segments else None
        rows_now = self.recipe.span.rows_per_step
        self.changes = changed_settings(saved_config, self.config, rows_before, rows_now)
        before, now = (
            data.get("tokenizer", {}) for data in (progress["data"], self.recipe.data.fingerprint)
        )
        if before.get("digest") == now.get("digest"):  # it has moved, or the run's copy stands in
            self.changes.pop("tokenizer_path", None)
        if evaluator := self.recipe.evaluator:
            # The first format has no digest, and its samples were other rows than today's.
            is_other = evaluator.is_a_sample or "eval_files" in self.changes
            scored = progress.get("evaluated_data", "unknown" if is_other else None)
            if scored not in (None, evaluator.digest):
                self.changes["evaluated_data"] = {"old": scored, "new": evaluator.digest}
        if voids_scores(self.changes, self.config):
            self._forget_scores()
        if voids_losses(self.changes):
            self.loss_watch = LossWatch()

    def _plan(self, progress: Mapping[str, Any], saved_config: Mapping[str, Any] | None) -> None:
        spans = [recipe.span for recipe in self.recipes]
        past = Past.read(self.step, progress, saved_config, spans)
        self.campaign = RunSchedule.plan(spans, past, skips_of(self._checkpointer.rewinds()))
        if self.step and progress.get("data"):
            self.recipe.data.check_resume(progress["data"])

    def _take_up(self, progress: Mapping[str, Any]) -> None:
        self.evaluated_step: int = progress["evaluated_step"]
        self.metrics: dict[str, float] = progress.get("metrics", {})
        self._recorded_step = self.step
        self.unwritten_lines: list[dict[str, Any]] = progress.get("unwritten_lines", [])
        self.callback_states: dict[str, Any] = progress.get("callbacks", {})
        self.scores = Scores(**progress.get("scores", {}))
        self.loss_watch = LossWatch(**progress.get("loss_watch", {}))
        self._scores_void_until: int = progress.get("scores_void_until", -1)
        self._checkpointer.rank_after(self._scores_void_until)

    @property
    def recipe(self) -> PhaseSetup:
        """That of the step that made these weights."""
        return self.recipes[self.campaign.number_of(self.step)]

    @property
    def next_recipe(self) -> PhaseSetup:
        return self.recipes[self.campaign.number_of(self.step + 1)]

    def advance(self, batch: Batch) -> dict[str, Any]:
        """Start the next step. Its metrics are still on the devices."""
        recipe, step = self.next_recipe, self.step + 1
        if recipe is not self.recipe:
            self._enter(recipe)
        programs, rate = recipe.programs, np.float32(self.campaign.rate(step))
        health_period = self.config.evaluation.record_internal_nn_metrics
        replay_period = self.config.faults.replay_check_period
        with self.lock, hosts.on_devices(f"step {step}"):
            health = {}
            if health_period and step % health_period == 0:
                health = programs.health.result()(self.arrays, batch, rate)
            update = programs.step.result()
            if replay_period and step % replay_period == 0:
                self.arrays, metrics = compute_twice(update, self.arrays, batch, rate)
            else:
                self.arrays, metrics = update(self.arrays, batch, rate)
            self.step, self.is_saved, self.has_untried_weights = step, False, False
        return metrics | health

    def _enter(self, recipe: PhaseSetup) -> None:
        before = self.recipe
        is_other_task = (recipe.data.spec, recipe.config.model) != (
            before.data.spec,
            before.config.model,
        )
        if is_other_task and not self.loss_watch.trouble_since:
            self.loss_watch = LossWatch()  # it may rightly have another loss
        if recipe.evaluator is not before.evaluator:
            self._forget_scores()

    def record_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Take note of a finished step, once. Raises `Diverged` if that is what it shows."""
        if step <= self._recorded_step:
            return
        self._recorded_step = step
        self.record_metrics(metrics)
        self.loss_watch = self.loss_watch.after(self.config, step, metrics)
        self.loss_watch.check(self.config, step, metrics)
        if metrics["learning/nonfinite_streak"] == 1 and hosts.index() == 0:
            logger.warning("step %d has a non-finite loss or gradient, so it was skipped", step)

    def take_changes(self) -> Changes:
        """The settings that differ from the checkpoint's, once."""
        changes, self.changes = self.changes, {}
        return changes

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        self.metrics = self.metrics | dict(metrics)

    def record_evaluation(self, metrics: Mapping[str, float], counts_for_stopping: bool) -> None:
        if counts_for_stopping:
            self.scores = self.scores.after(self.config.evaluation, metrics)
        self.evaluated_step, self.is_saved = self.step, False

    def record_save(self) -> None:
        self.is_saved = True

    def record_commit(self, checkpoint: CheckpointInfo) -> None:
        self.checkpoint = checkpoint

    def replace_weights(self, params: Params, reset_optimizer: bool) -> None:
        self.arrays = self.recipe.train_step.with_params(self.arrays, params, reset_optimizer)
        # What was measured at this step, or is still to be, concerned other weights.
        self.evaluated_step, self.is_saved, self.has_untried_weights = self.step, False, True
        self.loss_watch = dataclasses.replace(self.loss_watch, trouble_since=0)

    def _forget_scores(self) -> None:
        self.scores, self._scores_void_until = Scores(), self.step
        self.metrics = {k: v for k, v in self.metrics.items() if not k.startswith("eval/")}
        self._checkpointer.rank_after(self.step)

    def progress(
        self, callback_states: Mapping[str, Any], unwritten_lines: Sequence[Any]
    ) -> dict[str, Any]:
        """What a checkpoint holds besides arrays."""
        segments = self.campaign.timeline.until(self.step).segments
        own, shared = self.recipe.config.values(), self.config.values()
        return {
            "rows": segments[-1].row_after(self.step) if segments else 0,
            "data": self.recipe.data.fingerprint,
            "course": self.campaign.to_json(self.step),
            "phase_settings": {key: value for key, value in own.items() if value != shared[key]},
            "evaluated_step": self.evaluated_step,
            "evaluated_data": self.recipe.evaluator.digest if self.recipe.evaluator else None,
            "scores": vars(self.scores),
            "scores_void_until": self._scores_void_until,
            "loss_watch": vars(self.loss_watch),
            "metrics": {
                name: value for name, value in self.metrics.items() if math.isfinite(value)
            },
            "unwritten_lines": unwritten_lines,
            "callbacks": callback_states,
        }
