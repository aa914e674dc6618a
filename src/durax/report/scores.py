"""The scores that `durax eval --all` has stored, as series beside those that training logged."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from durax.checkpoint.folder import CheckpointFolder
from durax.checkpoint.manifest import Manifest
from durax.eval.stored_scores import Scores, read_scores
from durax.report.goodput import Restarts
from durax.report.series import Series, number


def with_stored_scores(
    run_dir: str, logged: Mapping[str, Series], restarts: Restarts
) -> dict[str, Series]:
    """A curve takes only what was measured in one way. Other ways get a label in their name."""
    by_digest = collections.defaultdict[str, list[Scores]](list)  # the latest way first
    for scores in _of_weights_that_lasted(run_dir, restarts):
        by_digest[scores.digest].append(scores)
    series = dict(logged)
    for alike in by_digest.values():
        is_as_logged = {scores.is_as_in_training for scores in alike} - {None} == {True}
        for name in alike[0].metrics:
            stored = _series(alike, name)
            if is_as_logged and name in logged:
                series[name] = Series(*np.hstack([stored, series[name]])).last_of_each_step()
                continue
            if name in series:
                name = name.replace("eval/", f"eval/[{alike[0].label}]/", 1)
            series.setdefault(name, stored.last_of_each_step())
    return series


def _of_weights_that_lasted(run_dir: str, restarts: Restarts) -> list[Scores]:
    """Without those that a rewind or a rollback undid, or that other weights have replaced."""
    if not (found := read_scores(run_dir)):
        return []
    saved_at = {each.step: each.saved_at for each in sorted(found, key=lambda s: s.saved_at)}
    manifests = CheckpointFolder(f"{run_dir}/checkpoints").manifests().values()
    saved_at |= {each.step: each.time for each in manifests if isinstance(each, Manifest)}
    pairs = zip(found, restarts.lasted(_series(found, "")), strict=True)
    return [each for each, lasted in pairs if lasted and each.saved_at == saved_at[each.step]]


def _series(found: Sequence[Scores], name: str) -> Series:
    rows = [(each.step, each.saved_at, number(each.metrics.get(name))) for each in found]
    return Series(*np.array(rows).T)
