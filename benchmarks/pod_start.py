"""Simulates a restart on a store of pod scale, and counts what one host's start costs.

python benchmarks/pod_start.py [--shards 1000000] [--files 30000]

The corpus is sparse files. Its catalog is written by the real code from made-up shard records, and
only the shards that a start looks at exist. The start itself runs unchanged, in a new process.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from durax.config import Config, load_config
from durax.config.phases import read_phases
from durax.data import preparation, shards
from durax.data.packing import StoredLayout
from durax.data.phases import prepare_phases
from durax.data.rows import Rows
from durax.data.store import document_index
from durax.data.store.folder import Part, ShardFolder
from durax.data.tokenizer import load_tokenizer

LENGTH = 8192
# What 64 MiB of web text gives, so that a million shards hold 15 trillion tokens.
PART = Part("<u4", 15_000_000, 14_980_000, 20_000, 257, file_starts=[[0, 0]])
UNPACKED_ROWS = 20_500


def config_of(folder: str, packing: bool) -> Config:
    return load_config(
        train_files=f"{folder}/corpus",
        data_cache_dir=f"{folder}/store",
        max_target_length=LENGTH,
        packing=packing,
    )


def rows_of(config: Config) -> Rows:
    [[rows]] = prepare_phases(read_phases(config), "train", load_tokenizer(config.data))
    return rows


def sparse(path: str, size: int) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.truncate(size)


def simulate(folder: str, shard_count: int, file_count: int) -> None:
    for number in range(file_count):
        own = len(range(number, shard_count, file_count))
        sparse(f"{folder}/corpus/{number // 1000}/{number}.jsonl", own * shards.SHARD_BYTES)

    def identified(file: Any, cache_dir: str) -> Any:
        return dataclasses.replace(file, digest=file.location)

    config = config_of(folder, packing=False)
    with (
        mock.patch.object(preparation, "with_digest", identified),
        mock.patch.object(preparation, "parallel_map", lambda work, items: [*map(work, items)]),
        mock.patch.object(ShardFolder, "finished", lambda self: [PART]),
        mock.patch.object(StoredLayout, "count_blocks", lambda self, shard: UNPACKED_ROWS),
    ):
        corpus = rows_of(config).corpus
    for end in 0, shard_count - 1:
        shard = corpus.place(end).folder
        sparse(shard.tokens(0), 4 * PART.tokens)
        sparse(shard.index(0), document_index.size(PART.pairs))
        shard.commit([dataclasses.replace(PART, has_checksums=False)])


def start(folder: str, packing: bool) -> None:
    opened = []
    sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
    rows = rows_of(config_of(folder, packing))
    status = Path("/proc/self/status").read_text()
    measured = {
        "tokens": rows.corpus.total("pairs"),
        "files opened": sum(path.startswith(folder) for path in opened),
        "CPU seconds": round(time.process_time(), 2),
        "peak MB": int(status.partition("VmHWM:")[2].split()[0]) // 1024,
    }
    print(json.dumps(measured))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=1_000_000)
    parser.add_argument("--files", type=int, default=30_000, help="that the shards are cut from")
    parser.add_argument("--start", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start:
        return start(options.start[0], options.start[1] == "true")
    for shard_count in 100, options.shards:
        file_count = max(options.files * shard_count // options.shards, 1)
        with tempfile.TemporaryDirectory() as folder:
            simulate(folder, shard_count, file_count)
            for packing in "true", "false":
                print(
                    f"{shard_count:,} shards of {file_count:,} files, packing={packing}: ", end=""
                )
                sys.stdout.flush()
                subprocess.run([sys.executable, __file__, "--start", folder, packing], check=True)


if __name__ == "__main__":
    main()
