"""Several runs side by side: the settings that differ, and a ranking by `monitor_metric`."""

import collections
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from durax.errors import InputError
from durax.logging.json_lines import plain
from durax.report.history import History, NoRun, read_settings
from durax.report.series import EVAL_LOSS, EVAL_TARGETS, LOSS
from durax.train.config_diff import keys_that_void_scores

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# These say where a run is, which the page shows anyway.
_PLACE_KEYS = ("run_name", "base_output_directory", "config_version")
# Within a run, a digest tells whether the held-out data has changed. Between runs, these do.
_HELD_OUT_KEYS = ("eval_files", "hf_path", "hf_name", "hf_data_dir", "hf_eval_split")
# Between a trunk and its branches these always differ, and `started_from` and `steps` say how.
_COURSE_KEYS = """
    phases name tokens total_tokens tokens_per_parameter load_full_state_path load_parameters_path
    forecast eval_batch_size
""".split()
_TOKENIZER_KEYS = ("tokenizer_path", "add_bos", "add_eos")
_PER_TOKEN = ("loss", "perplexity")


@dataclasses.dataclass
class ComparedRun:
    label: str
    history: History
    last: float
    best: float
    # Runs are ranked together only if these are equal. Settings that all runs share are left out.
    scored_with: dict[str, Any]
    rank: int | None = None  # None without a score, or if the run has diverged
    trunk: "ComparedRun | None" = None  # the run that it branched from, if that is compared too

    @property
    def first_step(self) -> int:
        """The step that it began from."""
        steps = (attempt.first_step for attempt in self.history.attempts)
        return next((step for step in steps if step is not None), 0)


@dataclasses.dataclass(frozen=True)
class Comparison:
    runs: list[ComparedRun]  # in the order of the ranking
    metric: str
    mode: str

    def differences(self) -> dict[str, list[Any]]:
        """For each key that differs, every run's value; None for a run without a config."""
        settings = [run.history.settings for run in self.runs]
        if any(own.get("load_full_state_path") for own in settings):
            settings = [self._settings_among_branches(run) for run in self.runs]
        keys = dict.fromkeys(key for own in settings for key in own if key not in _PLACE_KEYS)
        return {key: [own.get(key) for own in settings] for key in _differing(keys, settings)}

    def _settings_among_branches(self, run: ComparedRun) -> dict[str, Any]:
        """Those of its latest phase, in place of a list of phases that repeats the trunk's."""
        if not (own := run.history.settings):
            return {}
        start = own["load_full_state_path"] or own["load_parameters_path"] or "scratch"
        if run.trunk:
            start = f"{run.trunk.label} at step {run.first_step:,}"
        latest = run.history.phase_settings()[-1] | {"steps": run.history.summary()["total_steps"]}
        shown = {"started_from": start} | {k: v for k, v in latest.items() if k not in _COURSE_KEYS}
        is_related = own["load_full_state_path"] or any(each.trunk is run for each in self.runs)
        return shown if is_related or not own["phases"] else shown | {"phases": own["phases"]}

    def summary(self) -> dict[str, Any]:
        own_fields = ("label", "rank", "scored_with", "last", "best")
        summary = {
            "format_version": FORMAT_VERSION,
            "monitor_metric": self.metric,
            "monitor_mode": self.mode,
            "runs": [
                {field: getattr(run, field) for field in own_fields} | run.history.summary()
                for run in self.runs
            ],
            "differences": self.differences(),
        }
        return plain(summary)


def compare(run_dirs: Sequence[str]) -> Comparison:
    """By the first run's `monitor_metric`, or by the training loss if no run has measured that."""
    first = next(filter(None, map(read_settings, run_dirs)), {})
    metric, mode = first.get("monitor_metric", EVAL_LOSS), first.get("monitor_mode", "min")
    histories = []
    for run_dir in dict.fromkeys(run_dirs):
        try:
            histories.append(History(run_dir, also=metric))
        except NoRun:  # `runs/*` also matches the token cache, and this very page
            logger.info("left out %s, which holds no run", run_dir)
    if not histories:
        raise InputError(f"none of these holds a run: {', '.join(run_dirs)}")
    if not any(metric in history.series for history in histories):
        metric, mode = LOSS, "min"

    settings = [history.phase_settings()[-1] for history in histories]
    keys = _differing(_keys_that_define(metric), settings)
    choose_best = min if mode == "min" else max
    runs = []
    for label, history, own in zip(_labels(histories), histories, settings, strict=True):
        scores = history.comparable_scores(metric)
        best = choose_best(scores.finite().values, default=math.nan)
        scored_with = {key: own.get(key) for key in keys}
        runs.append(ComparedRun(label, history, scores.last(), best, scored_with))
    if metric.startswith("eval/") and metric.endswith(_PER_TOKEN):
        _tell_samples_apart(runs)
    for run in runs:
        run.trunk = next((other for other in runs if _is_trunk(other.history, run.history)), None)
    return Comparison(_ranked(runs, mode), metric, mode)


def _tell_samples_apart(runs: Sequence[ComparedRun]) -> None:
    """`eval_steps` counts batches, so runs with different batches may have scored other rows."""
    samples = {
        (repr(run.scored_with), repr(run.history.metric(EVAL_TARGETS).last()))
        for run in runs
        if math.isfinite(run.last) and run.history.settings.get("eval_steps", -1) != -1
    }
    if len(samples) > len({settings for settings, _ in samples}):
        for run in runs:
            targets = run.history.metric(EVAL_TARGETS).last()
            run.scored_with[EVAL_TARGETS] = int(targets) if math.isfinite(targets) else None


def _is_trunk(trunk: History, branch: History) -> bool:
    """Their folder may have moved since, and a later run may have taken the trunk's name."""
    folder_then = "/".join(
        str(trunk.settings.get(k)) for k in ("base_output_directory", "run_name")
    )
    start = f"{branch.settings.get('load_full_state_path')}/"
    if not (start.startswith((f"{trunk.directory}/", f"{folder_then}/")) and trunk.attempts):
        return False
    return any(trunk.attempts[0].started < first.started for first in branch.attempts[:1])


def _ranked(runs: Sequence[ComparedRun], mode: str) -> list[ComparedRun]:
    """Group by group, the best first. Then the runs without a score, and last the diverged."""
    groups: dict[str, list[ComparedRun]] = collections.defaultdict(list)
    for run in runs:
        # A score from before a run diverged says nothing of its last weights.
        if math.isfinite(run.last) and not run.history.has_diverged:
            groups[repr(run.scored_with)].append(run)
    ranked = []
    for group in groups.values():
        group.sort(key=lambda run: run.last, reverse=mode == "max")
        for rank, run in enumerate(group, 1):
            run.rank = rank
        ranked += group
    unranked = [run for run in runs if run.rank is None]
    return ranked + sorted(unranked, key=lambda run: run.history.has_diverged)


def _keys_that_define(metric: str) -> list[str]:
    keys = [*keys_that_void_scores(metric), *_HELD_OUT_KEYS]
    if metric.endswith(_PER_TOKEN):
        return [key for key in keys if key != "eval_fewshot"]
    # Bits per byte and accuracies are not per token, and exist to compare tokenizers by.
    return [key for key in keys if key not in _TOKENIZER_KEYS]


def _differing(keys: Iterable[str], settings: Sequence[Mapping[str, Any]]) -> list[str]:
    known = [own for own in settings if own]
    return [key for key in keys if any(own.get(key) != known[0].get(key) for own in known)]


def _labels(histories: Sequence[History]) -> list[str]:
    """The runs' names, or if some are equal, their folders from where those part."""
    names = [history.name for history in histories]
    if len(set(names)) == len(names):
        return names
    parts = [history.directory.split("/") for history in histories]
    shared = next(n for n, own in enumerate(itertools.zip_longest(*parts)) if len(set(own)) > 1)
    return ["/".join(own[shared:]) or own[-1] for own in parts]
