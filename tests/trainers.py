"""A tiny Trainer, and callbacks that watch or disturb it."""

import json
import logging
from pathlib import Path

import jax
import numpy as np

import durax
from durax.logging import read_events
from tests.helpers import tiny_config


def tiny_trainer(folder, *attached, evaluators=None, **settings):
    return durax.Trainer(tiny_config(folder, **settings), attached, evaluators, jax.devices()[:1])


def saved_steps(run_dir):
    return sorted(int(path.name) for path in Path(run_dir, "checkpoints").iterdir())


def events(run_dir, kind):
    return [event for event in read_events(str(run_dir)) if event["event_type"] == kind]


def assert_same(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def scripted(*scores, interval=1):
    """An evaluator whose n-th evaluation gives the n-th score, also after a restart."""
    return {"script": lambda trainer: {"score": scores[trainer.step // interval - 1]}}


class Watcher(durax.Callback):
    def __init__(self):
        self.calls = []

    def statuses(self, hook):
        return [status for name, status in self.calls if name == hook]

    def series(self, metric):
        return [status.metrics[metric] for status in self.statuses("step_end")]


for _hook in ("fit_start", "step_end", "eval_end", "epoch_end", "checkpoint", "fit_end"):
    setattr(Watcher, f"on_{_hook}", lambda self, _, status, h=_hook: self.calls.append((h, status)))


class AtStep(durax.Callback):
    def __init__(self, step, action, critical=False):
        self.step, self.action, self.critical = step, action, critical

    def on_step_end(self, trainer, status):
        if status.step == self.step:
            self.action(trainer)


class StopsInProcessOne(durax.Callback):
    """For `callbacks=[...]`. Each process prints how its fit ended."""

    def on_step_end(self, trainer, status):
        if trainer.process_index == 1 and status.step == 5:
            trainer.request_stop()

    def on_fit_end(self, trainer, status):
        print(json.dumps({"step": status.step, "reason": status.reason}), flush=True)


class FailsInProcessOne(durax.Callback):
    def on_step_end(self, trainer, status):
        if trainer.process_index == 1:
            raise RuntimeError("out of ink")


def warnings_in(caplog):
    return [
        r for r in caplog.records if r.name.startswith("durax") and r.levelno >= logging.WARNING
    ]
