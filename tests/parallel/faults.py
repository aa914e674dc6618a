"""Callbacks that disturb a real process at a known step, for `callbacks=[...]`."""

import ctypes
import os
import resource
import signal
import time

import durax
from durax.parallel import hosts, watchdog


class Disturbs(durax.Callback):
    """FAULT="RANK STEP WHAT": a signal's name, `full` (writes fail), `raise` or `hang`."""

    critical = True

    def on_step_end(self, trainer, status):
        rank, step, what = os.environ["FAULT"].split()
        if (trainer.process_index, status.step) != (int(rank), int(step)):
            return
        print(what, flush=True)
        if what == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        elif what == "raise":
            raise ZeroDivisionError("a bug in one process")
        elif what == "hang":
            mutex = ctypes.create_string_buffer(64)  # a wait in C, which no signal interrupts
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        else:
            signal.raise_signal(signal.Signals[what])


class ComesLate(durax.Callback):
    def on_fit_start(self, trainer, status):
        watchdog.SECONDS_BEFORE_WARNING = 0.5
        time.sleep(3 * trainer.process_index)
        hosts.barrier("the meeting")

    def on_step_end(self, trainer, status):
        if (trainer.process_index, status.step) == (1, 5):
            time.sleep(2)
