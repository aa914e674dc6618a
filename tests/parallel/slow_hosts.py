"""Makes process 1 of a real job slow in one way after another, for `callbacks=[...]`."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import durax
from durax import storage
from durax.data.datasets import SyntheticData
from durax.parallel import stragglers

_PATIENCE_SECONDS = 200


class PlantsFaults(durax.Callback):
    """After HEALTHY_SECONDS, each of the FAULTS lasts until a straggler is named."""

    def on_fit_start(self, trainer, status):
        self.faults, self.fault, self.until = os.environ["FAULTS"].split(), "none", None
        self.is_victim, self.rival, self.healthy_seconds = trainer.process_index == 1, None, []
        SyntheticData.take = self.slowed(SyntheticData.take, "data", lambda: self.steps(64))
        storage.tensorstore_spec = self.slowed(
            storage.tensorstore_spec, "storage", lambda: 2.5 + self.steps(10)
        )
        stragglers._PROBE_SHARE = 1  # at every comparison, not every few minutes

    def steps(self, count):
        """The seconds of so many healthy steps, so that a busy machine can't hide the fault."""
        return count * max(0.02, statistics.median(self.healthy_seconds))

    def slowed(self, function, fault, seconds):
        def slow(*arguments):
            if self.is_victim and self.fault == fault:
                time.sleep(seconds())
            return function(*arguments)

        return slow

    def on_step_end(self, trainer, status):
        if self.fault == "none":
            self.healthy_seconds.append(status.metrics["perf/step_time_seconds"])
        if self.until is None:
            self.until = time.monotonic() + float(os.environ["HEALTHY_SECONDS"])
            self.on_checkpoint(trainer, status)
        if time.monotonic() > self.until:
            self.plant_next(trainer)
        if self.is_victim and self.fault == "callback":
            time.sleep(self.steps(4))

    def on_checkpoint(self, trainer, status):
        if self.is_victim and self.fault in ("none", "storage"):
            trainer.request_save()

    def on_event(self, trainer, event):
        if event["event_type"] == "straggler":
            self.plant_next(trainer)

    def plant_next(self, trainer):
        self.fault = self.faults.pop(0) if self.faults else "over"
        self.until, stragglers.WINDOW_SECONDS = time.monotonic() + _PATIENCE_SECONDS, 0.5
        if not self.is_victim:
            return
        print(self.fault, time.time(), flush=True)
        if self.fault == "storage":
            trainer.request_save()
        elif self.fault == "device":
            self.throttle()
        elif self.fault == "over":
            trainer.request_evaluation()
            trainer.request_stop()

    def throttle(self):
        """Leave this process a small share of one core."""
        core, niceness = {min(os.sched_getaffinity(0))}, os.nice(0) + 10
        spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
        self.rival = subprocess.Popen([sys.executable, "-c", spin])
        os.sched_setaffinity(self.rival.pid, core)
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), core)
                os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)

    def on_fit_end(self, trainer, status):
        if self.rival:
            self.rival.kill()


def step(trainer):
    """An evaluator."""
    return {"of_weights": trainer.step}
