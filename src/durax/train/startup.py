"""Opens a run: its folder, its recipes, and its state, resumed or new."""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from durax import storage
from durax.checkpoint.checkpointer import Checkpointer
from durax.checkpoint.folder import CheckpointFolder
from durax.checkpoint.lock import RunLock
from durax.config import Config
from durax.convert.export import warn_if_not_exportable
from durax.logging import EventLog
from durax.parallel import hosts
from durax.parallel.watchdog import Watchdog
from durax.train import description
from durax.train.phase_setup import PhaseSetup, Plugins, set_up_phases
from durax.train.recorder import Recorder
from durax.train.starting_point import find_start
from durax.train.state import RunState

logger = logging.getLogger(__name__)


class OpenRun(NamedTuple):
    lock: RunLock
    events: EventLog
    checkpointer: Checkpointer
    recorder: Recorder
    state: RunState


def open_run(
    config: Config,
    devices: Sequence[Any] | None,
    plugins: Plugins,
    has_evaluators: bool,
    resources: contextlib.ExitStack,
) -> OpenRun:
    """Every process calls it. `resources` closes what it opens, also if opening fails."""
    started, config = time.time(), _clear_of_a_saved_run(config)
    lock = RunLock(config.run_dir)
    lock.acquire()
    resources.callback(lock.release)
    events = EventLog(config.run_dir, config.run.run_name, config.logging, hosts.index())
    resources.callback(events.close)
    checkpointer = Checkpointer(config, events, lock=lock)
    resources.callback(checkpointer.close)

    def record_failure(error: Exception) -> None:
        events.emit("run_end", 0, reason="error", error=str(error), started=started)
        events.flush()

    def record_stall(seconds: float, awaited: str) -> None:
        events.emit("stall", 0, seconds=seconds, waiting_for=awaited)

    watchdog = Watchdog(config, record_stall, record_failure)
    try:
        with watchdog.watching("loading", "the run's starting point"):
            state = _open_state(config, devices, plugins, has_evaluators, checkpointer, watchdog)
    except Exception as error:
        record_failure(error)
        raise
    recorder = Recorder(state.config)
    resources.callback(recorder.close)
    recorder.write_lines(state.unwritten_lines)
    return OpenRun(lock, events, checkpointer, recorder, state)


def _open_state(
    config: Config,
    devices: Sequence[Any] | None,
    plugins: Plugins,
    has_evaluators: bool,
    checkpointer: Checkpointer,
    watchdog: Watchdog,
) -> RunState:
    saved = checkpointer.saved_config() if config.enable_checkpointing else None
    start = find_start(config, saved)
    hosts.on_leader("metrics file", lambda: _check_metrics_file(config))
    kernels = description.earlier_kernels(config.run_dir) if saved else None
    config, recipes = set_up_phases(start.config, devices, plugins, kernels, watchdog.note)
    _check_that_scores_exist(config, recipes[0], has_evaluators)
    # The compiler works while the state loads, if it is plain which step will be needed.
    is_finished = storage.path(f"{config.run_dir}/checkpoints/{config.run.steps}").exists()
    if not saved or (len(recipes) == 1 and not is_finished):
        recipes[0].programs.needed()
    watchdog.note("loading", "the weights")
    state = RunState(config, recipes, checkpointer, start)
    if not state.checkpoint:
        description.keep_settings(config, recipes)
    if hosts.index() == 0:
        description.introduce(state)
        warn_if_not_exportable(config, has_own_model=plugins.model is not None)
    return state


def _clear_of_a_saved_run(config: Config) -> Config:
    """A run without checkpoints starts at step 0, so it must not write into one that has some."""
    if config.enable_checkpointing:
        return config
    storage.make_folder(config.run_dir)
    if not hosts.on_leader("run folder", CheckpointFolder(f"{config.run_dir}/checkpoints").steps):
        return config
    moved = config.updated({"run_name": f"{config.run_name}-unsaved"}, "enable_checkpointing=false")
    logger.warning("%s holds a saved run, so this one goes to %s", config.run_dir, moved.run_dir)
    return moved


def _check_metrics_file(config: Config) -> None:
    file = config.run.metrics_file
    if file and not storage.is_remote(file):
        storage.make_folder(folder := os.path.dirname(file))
        if os.path.isdir(file) or not os.access(file if os.path.exists(file) else folder, os.W_OK):
            raise config.error("name a file that can be written", "metrics_file")


def _check_that_scores_exist(config: Config, recipe: PhaseSetup, has_evaluators: bool) -> None:
    names = recipe.evaluator.metric_names if recipe.evaluator else []
    needy = [] if "eval/avg_loss" in names else ["target_eval_loss"]
    if not (names or has_evaluators):
        needy.append("early_stopping_patience")
        needy += ["checkpoint_keep_best"] * config.monitor_metric.startswith("eval/")
    for key in needy:
        if getattr(config, key):
            raise config.error("this needs held-out data. Set eval_files", key, "eval_files")
