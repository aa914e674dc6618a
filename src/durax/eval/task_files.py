"""Finds the files that `eval_tasks` names, and reads their items."""

import fnmatch
import glob
import json
import os
from collections.abc import Iterator
from typing import Any

from durax import storage
from durax.config import Config
from durax.config.config import absolute
from durax.config.monitoring import TASK_ENDING, task_name
from durax.errors import InputError
from durax.eval.task_layouts import BadItem, Item, to_item

Records = list[tuple[str, Any]]  # each with its place, such as "line 3"


def find_tasks(config: Config) -> dict[str, str]:
    """Each task's file, by the task's name."""
    found: dict[str, str] = {}
    for entry in config.evaluation.eval_tasks:
        local = os.path.join(config.data.dataset_path, os.path.expanduser(entry))
        pattern = absolute(entry if "://" in entry else local)
        with storage.retryable(f"list {pattern}"):
            locations = _matches(pattern)
        if not locations:
            raise config.error(f"no JSON Lines or Parquet file matches {pattern}", "eval_tasks")
        for location in locations:
            name = task_name(location)
            if found.setdefault(name, location) != location:
                problem = f"{found[name]} and {location} would both be `{name}`. Rename one"
                raise config.error(problem, "eval_tasks")
    return found


def _matches(pattern: str) -> list[str]:
    path = storage.path(pattern)
    if path.is_dir():
        paths = [str(child) for child in path.iterdir()]
    elif path.exists():
        paths = [pattern]
    elif storage.is_remote(pattern):
        siblings = path.parent.iterdir() if path.parent.is_dir() else ()
        paths = fnmatch.filter(map(str, siblings), pattern)
    else:
        paths = glob.glob(pattern, recursive=True)
    visible = (path for path in paths if not os.path.basename(path).startswith("."))
    return sorted(filter(TASK_ENDING.search, visible))


def read_items(location: str) -> list[Item]:
    with storage.retryable(f"read {location}"):
        try:
            content = storage.path(location).read_bytes()
        except PermissionError:
            raise InputError(f"{location} is not a file that this user can read.") from None
    is_parquet = location.lower().endswith((".parquet", ".pq"))
    records = list((_parquet if is_parquet else _json_lines)(location, content))
    if not records:
        raise InputError(f"{location} has no items.")
    _add_piqa_labels(location, records)
    items = []
    for place, record in records:
        try:
            items.append(to_item(record))
        except BadItem as error:
            raise InputError(f"{location}, {place}: {error}.") from None
    return items


def _json_lines(location: str, content: bytes) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                yield f"line {number}", json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = f"it should be one JSON object in UTF-8 ({error})"
            raise InputError(f"{location}, line {number}: {problem}.") from None


def _parquet(location: str, content: bytes) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{location} can't be read as Parquet: {error}") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _add_piqa_labels(location: str, records: Records) -> None:
    """PIQA's authors publish the answers to valid.jsonl beside it, in valid-labels.lst."""
    unlabelled = [r for _, r in records if isinstance(r, dict) and "goal" in r and "label" not in r]
    path = storage.path(TASK_ENDING.sub("-labels.lst", location))
    with storage.retryable(f"read {path}"):
        if not (unlabelled and path.exists()):
            return
        labels = path.read_bytes().decode("utf-8-sig", "replace").split()
    if len(labels) != len(unlabelled):
        raise InputError(f"{path} has {len(labels)} labels for {len(unlabelled)} items.")
    for record, label in zip(unlabelled, labels, strict=True):
        record["label"] = label
