"""An XPlane trace of a few steps, where TensorBoard and XProf look for it."""

import logging
import tempfile

import jax

from durax import storage
from durax.callback import Callback, Status, Trainer
from durax.config import Config
from durax.logging.trackers import tensorboard_folder

logger = logging.getLogger(__name__)


class Profiler(Callback):
    def __init__(self, config: Config) -> None:
        self._folder = tensorboard_folder(config)
        self._first = config.run.skip_first_n_steps_for_profiler
        self._last = self._first + config.run.profiler_steps
        self._steps_seen = 0
        self._has_started = False
        # JAX writes traces to a disk only, and the run's folder may be in a bucket.
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def on_fit_start(self, trainer: Trainer, status: Status) -> None:
        self._start_when_due(status)

    def on_step_end(self, trainer: Trainer, status: Status) -> None:
        self._steps_seen += 1
        if self._steps_seen == self._last:
            self.close()
        self._start_when_due(status)

    def on_fit_end(self, trainer: Trainer, status: Status) -> None:
        if status.reason != "steps":
            self.close()

    def close(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch:
            with scratch as folder:
                jax.profiler.stop_trace()
                storage.copy(folder, self._folder, "plugins/profile/*")
            logger.info("profile written to %s/plugins/profile", self._folder)

    def _start_when_due(self, status: Status) -> None:
        is_due = self._steps_seen == self._first and status.step < status.total_steps
        if is_due and not self._has_started:
            self._has_started = True
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it slows the very steps that are being measured
            scratch = tempfile.TemporaryDirectory(prefix="durax-profile-")
            jax.profiler.start_trace(scratch.name, profiler_options=options)
            self._scratch = scratch
