"""A task is named after its file."""

import os
import re

TASK_ENDING = re.compile(r"\.(jsonl|ndjson|json|parquet|pq)$", re.IGNORECASE)


def task_name(location: str) -> str:
    return re.sub(r"[^\w-]+", "_", TASK_ENDING.sub("", os.path.basename(location)))
