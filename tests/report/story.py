"""Writes the files of a made-up run, and keeps its own account of the time to check against."""

import collections
import contextlib
import io
import json
import math
from pathlib import Path

import yaml

from durax.cli.main import run_command


class Story:
    def __init__(self, folder, name="demo", total_steps=100, settings=None):
        self.settings = settings
        self.folder, self.name, self.total_steps = Path(folder), name, total_steps
        self.now, self.step, self.saved = 1_800_000_000.0, 0, [0]
        self.events, self.lines = [], []
        self._seconds = collections.Counter()
        self._lasting = {}  # each step's seconds, until a restart undoes it
        self.tokens_a_step = 10

    @property
    def seconds(self):
        return +(self._seconds + collections.Counter(training=sum(self._lasting.values())))

    def spend(self, activity, seconds):
        self.now += seconds
        self._seconds[activity] += seconds
        return self

    def emit(self, event_type, step=None, **fields):
        step = self.step if step is None else step
        common = {"event_type": event_type, "step": step, "job_name": self.name, "time": self.now}
        self.events.append(common | fields)
        return self

    def start(self, start_up=4, restore=2, compile=8, corrupt=""):
        started = self.now
        self.spend("starting", start_up)
        if corrupt:
            self.emit("corrupt", self.saved.pop(), cause=corrupt)
        self._go_back(self.saved[-1])
        if self.step:
            self.spend("restoring", restore)
            self.emit("restore", checkpoint_manager_duration_secs=restore)
        self.emit("run_start", started=started, total_steps=self.total_steps, devices=8)
        return self.spend("compiling", compile).emit("compile", seconds=compile)

    def _go_back(self, target):
        self.step, self.saved = target, [step for step in self.saved if step <= target]
        for step in [step for step in self._lasting if step > target]:
            self._seconds["redone"] += self._lasting.pop(step)

    def rollback(self, target, restore=2):
        reached = self.step
        self.emit("divergence", cause="a spike", first_step=reached)
        self._go_back(target)
        self.spend("redone", 1).spend("restoring", restore)
        self.emit("restore", checkpoint_manager_duration_secs=restore)
        return self.emit("rollback", from_step=reached, skip=[target + 1, reached], cause="a spike")

    def give_up(self):
        self.emit("divergence", cause="a spike", first_step=self.step)
        return self.end("error", error="no rollback helped", diverged=True)

    def rewind(self, target):
        self._go_back(target)
        return self.emit("rewind", skip=None)

    def stall(self, seconds):
        self.spend("stalled", 30).emit("stall", seconds=30, waiting_for="the data")
        return self.spend("stalled", seconds - 30)

    def train(self, steps, seconds=1, metrics=lambda step: {}):
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            self.now += seconds
            self._lasting[self.step] = seconds
            usual = {
                "learning/loss": 2 + 3 / math.sqrt(self.step),
                "learning/current_learning_rate": 3e-4,
                "learning/total_weights": self.tokens_a_step,
                "data/tokens": self.step * self.tokens_a_step,
                "perf/per_device_tokens_per_sec": 10 / seconds,
            }
            self.lines.append({"step": self.step, "time": self.now} | usual | metrics(self.step))
        return self

    def evaluate(self, loss, seconds=3):
        self.lines[-1] |= {"eval/avg_loss": loss, "perf/eval_time_seconds": seconds}
        return self.spend("evaluating", seconds)

    def save(self, blocked=0.5, commit=True):
        self.spend("saving", blocked)
        self.emit("save", reasons=["period"], checkpoint_manager_blocking_duration_secs=blocked)
        return self.commit() if commit else self

    def commit(self):
        self.saved.append(self.step)
        return self.emit("commit", bytes=1_500_000_000, seconds=12.5)

    def end(self, reason="completed", **fields):
        return self.emit("run_end", reason=reason, **fields)

    def write(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.settings is not None:
            (self.folder / "config.yml").write_text(yaml.safe_dump(self.settings))
        for name, records in (("events", self.events), ("metrics", self.lines)):
            text = "".join(json.dumps(record) + "\n" for record in records)
            (self.folder / f"{name}.jsonl").write_text(text)
        return str(self.folder)


def report(*runs):
    """What `durax report --json` prints for these stories or folders. The page is in `report`."""
    folders = [run.write() if isinstance(run, Story) else str(run) for run in runs]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert run_command(["report", *folders, "--json"]) == 0
    return json.loads(printed.getvalue())
