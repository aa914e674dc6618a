"""Several runs side by side: the settings that differ, and a ranking by `monitor_metric`."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import yaml

from durax import storage
from durax.config import stored
from durax.errors import InputError
from durax.logging.json_lines import plain
from durax.report import metrics
from durax.report.history import History, NoRun, read_history
from durax.report.metrics import EMPTY

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# These say where a run is, which the page shows anyway.
_PLACE_KEYS = ("run_name", "base_output_directory", "config_version")


@dataclasses.dataclass(frozen=True)
class Run:
    label: str
    history: History
    settings: dict[str, Any]  # empty if the folder has no config.yml


@dataclasses.dataclass(frozen=True)
class Comparison:
    runs: list[Run]  # the best first
    metric: str
    mode: str

    def differences(self) -> dict[str, list[Any]]:
        """For each key that differs, every run's value; None for a run without a config."""
        known = [run.settings for run in self.runs if run.settings]
        keys = dict.fromkeys(key for settings in known for key in settings)
        return {
            key: [run.settings.get(key) for run in self.runs]
            for key in keys
            if key not in _PLACE_KEYS and any(s.get(key) != known[0].get(key) for s in known)
        }

    def last(self, run: Run) -> float:
        values = run.history.series.get(self.metric, EMPTY).values
        return float(values[-1]) if len(values) else math.nan

    def best(self, run: Run) -> float:
        values = run.history.series.get(self.metric, EMPTY).values
        choose = min if self.mode == "min" else max
        return choose(values[np.isfinite(values)].tolist(), default=math.nan)

    def summary(self) -> dict[str, Any]:
        runs = [
            {"label": run.label, "last": self.last(run), "best": self.best(run)}
            | run.history.summary()
            for run in self.runs
        ]
        summary = {
            "format_version": FORMAT_VERSION,
            "monitor_metric": self.metric,
            "monitor_mode": self.mode,
            "runs": runs,
            "differences": self.differences(),
        }
        return plain(summary)


def compare(run_dirs: Sequence[str]) -> Comparison:
    settings = {run_dir: read_settings(run_dir) for run_dir in run_dirs}
    monitors = [(s["monitor_metric"], s["monitor_mode"]) for s in settings.values() if s]
    metric, mode = monitors[0] if monitors else (metrics.EVAL_LOSS, "min")
    if len(set(monitors)) > 1:
        logger.warning("the runs monitor different metrics. Ranking by the first's, %s", metric)
    histories = []
    for run_dir in settings:
        try:
            histories.append(read_history(run_dir, also=metric))
        except NoRun:  # `runs/*` also matches the token cache, and this very page
            logger.warning("left out %s, which holds no run", run_dir)
    if not histories:
        raise InputError(f"none of these holds a run: {', '.join(run_dirs)}")
    if not any(metric in history.series for history in histories):
        logger.warning("no run has measured %s. Ranking by %s", metric, metrics.LOSS)
        metric, mode = metrics.LOSS, "min"

    runs = [
        Run(label, history, settings[history.directory])
        for label, history in zip(_labels(histories), histories, strict=True)
    ]
    unranked, sign = Comparison(runs, metric, mode), 1 if mode == "min" else -1

    def rank(run: Run) -> tuple[bool, float]:
        # A score from before the run diverged says nothing of its last weights.
        value = unranked.last(run)
        return has_diverged(run.history), sign * value if math.isfinite(value) else math.inf

    return Comparison(sorted(runs, key=rank), metric, mode)


def read_settings(run_dir: str) -> dict[str, Any]:
    """What the run's config.yml holds, with defaults for keys that are newer than the run."""
    file = storage.path(f"{run_dir}/config.yml")
    with storage.retryable(f"read {file}"):
        if not file.exists():
            return {}
        content = file.read_bytes()
    try:
        values = yaml.safe_load(content)
    except yaml.YAMLError:
        values = None
    if not isinstance(values, dict):
        raise InputError(f"{file} is not the YAML file of settings that the run wrote.")
    return plain(stored(values))


def has_diverged(history: History) -> bool:
    """Whether it failed on a step whose loss or gradient was not finite."""
    lasts = [
        history.series.get(name, EMPTY).values[-1:] for name in (metrics.LOSS, metrics.GRAD_NORM)
    ]
    return history.state == "error" and not np.isfinite(np.concatenate(lasts)).all()


def _labels(histories: Sequence[History]) -> list[str]:
    """The runs' names, or if some are equal, their folders from where those part."""
    names, folders = [h.name for h in histories], [h.directory for h in histories]
    if len(set(names)) == len(names):
        return names
    parts = [folder.split("/") for folder in folders]
    shared = next(n for n, own in enumerate(itertools.zip_longest(*parts)) if len(set(own)) > 1)
    return ["/".join(own[shared:]) or own[-1] for own in parts]
