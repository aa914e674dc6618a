"""RUN/scores/: what `durax eval --all` has measured of a run's checkpoints.

Each evaluation is a file of its own, written whole, so any number of evaluators need no lock.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

from durax import storage
from durax.background import parallel_map
from durax.checkpoint.records import read_record, write_record
from durax.errors import DamageError
from durax.logging.json_lines import plain


@dataclasses.dataclass(frozen=True)
class Scores:
    """Of one checkpoint, on the held-out data or one task. These fields are a stored format."""

    step: int
    saved_at: float  # the checkpoint's time, which tells it from another save of that step
    scored_at: float
    digest: str  # of the data, and of the settings that aren't the checkpoint's own
    label: str  # those settings, for a reader
    # Whether the run then measured this in the same way. None if it had no such score to compare.
    is_as_in_training: bool | None
    metrics: dict[str, Any]


def scores_folder(run_dir: str) -> str:
    return f"{run_dir}/scores"


def write_scores(run_dir: str, scores: Sequence[Scores]) -> None:
    """All are of one checkpoint. Evaluators that measure the same write the same file."""
    identity = zlib.crc32(repr([(each.saved_at, each.digest) for each in scores]).encode())
    location = f"{scores_folder(run_dir)}/{scores[0].step}-{identity:08x}.json"
    write_record(location, scores=plain([vars(each) for each in scores]))


def read_scores(run_dir: str, step: int | None = None) -> list[Scores]:
    """Of every step, or of one. The latest to be measured come first."""

    def read(name: str) -> list[Scores]:
        with contextlib.suppress(DamageError):  # an evaluator measures these again
            record = read_record(f"{scores_folder(run_dir)}/{name}", "scores")
            return [Scores(**each) for each in record["scores"]] if record else []
        return []

    prefix = "" if step is None else f"{step}-"
    names = storage.names(scores_folder(run_dir))
    files = parallel_map(read, [n for n in names if n.startswith(prefix) and n.endswith(".json")])
    return sorted((each for file in files for each in file), key=lambda each: -each.scored_at)
