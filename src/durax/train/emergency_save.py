"""Saves a run whose own thread has hung, where the devices and the other processes still answer."""

import contextlib
import logging
import threading
import time

import jax

from durax.errors import DuraxError
from durax.parallel import hosts
from durax.train.divergence import Diverged
from durax.train.results import Results

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 10.0


def save_if_possible(results: Results) -> None:
    """For the moment before the process ends: the hung thread never gets the state back."""
    state, answered, is_possible = results.state, threading.Event(), threading.Event()

    def rescue() -> None:
        is_whole = state.lock.acquire(timeout=1) and bool(jax.block_until_ready(state.arrays))
        steps = hosts.gather("a last save", state.step if is_whole else None)
        if is_whole and len(set(steps)) == 1:
            is_possible.set()
        answered.set()
        if is_possible.is_set():
            with contextlib.suppress(Diverged, DuraxError):
                _save(results)

    # Any of it may hang as well.
    thread = threading.Thread(target=rescue, name="last save", daemon=True)
    thread.start()
    if answered.wait(_SECONDS_TO_ANSWER) and is_possible.is_set():
        thread.join(state.config.checkpoint.checkpoint_timeout_seconds)


def _save(results: Results) -> None:
    state, recorder, saver = results.state, results.recorder, results.saver
    measured = results.measured
    for dispatched in list(results.unread):
        measured, of_layers = recorder.read(dispatched)
        measured |= state.campaign.data_metrics(dispatched.step)
        # Written after the save, since the file may be what hangs.
        recorder.keep(dispatched.step, time.time(), measured | of_layers)
        state.record_step(dispatched.step, measured)
    if due := saver.due(lambda: (0, 0), measured, ending="error"):
        saver.save(due, measured, is_last=True)
    for info in saver.committed(wait=True):
        logger.info("saved step %d in %s", info.step, info.path)
    recorder.write_lines([])
