"""What process 0 does for a checkpoint of a large job, simulated on one machine.

    python benchmarks/checkpoint_pod.py [--hosts 1024] [--arrays 40] [--milliseconds 10]

The code, TensorStore and JAX's coordination service are real. The other hosts are played in turn
by this process, and the bucket is a disk that renames no folders and waits before each change.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
import psutil

from durax import background, storage
from durax.checkpoint import store
from durax.checkpoint.folder import REWOUND, CheckpointFolder
from durax.checkpoint.manifest import take_inventory
from durax.checkpoint.snapshot import HostArray
from durax.parallel import hosts
from durax.parallel.jax_internals import job_state
from durax.storage import disk

POLLS = 2000


def seconds_for(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def write_shares(folder: str, host_count: int, array_count: int) -> None:
    shard = np.ones((1, 512), np.float32)  # just too large to be stored inside the index
    for rank in range(host_count):
        array = HostArray((host_count, 512), shard.dtype, shard.shape, {(rank, 0): shard}, {})
        with mock.patch.object(hosts, "index", return_value=rank):
            store.write_share(folder, {f"w{number}": array for number in range(array_count)})


def commit(folder: str, host_count: int) -> None:
    with mock.patch.object(jax, "process_count", return_value=host_count):
        store.merge_shares(folder)
    take_inventory(folder)


def move_and_delete(folder: str, latency: float, requests_at_once: int) -> tuple[float, float]:
    """Seconds to set a checkpoint aside, and to delete it, where each change takes `latency`."""

    def slowed(change: Callable[..., None]) -> Callable[..., None]:
        def wait_and_change(*arguments: object) -> None:
            time.sleep(latency)
            change(*arguments)

        return wait_and_change

    checkpoints = CheckpointFolder(f"{folder}-{requests_at_once}")
    shutil.copytree(folder, checkpoints.path(1))
    changes = {name: slowed(getattr(disk.Disk, name)) for name in ("remove", "move_file")}
    with (
        mock.patch.multiple(disk.Disk, **changes),
        mock.patch.object(disk, "rename_folder", return_value=False),
        mock.patch.object(background, "REQUESTS_AT_ONCE", requests_at_once),
    ):
        moving = seconds_for(lambda: checkpoints.set_aside(1, REWOUND))
        return moving, seconds_for(lambda: checkpoints.delete(f"1{REWOUND}"))


def start_coordinator() -> None:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    jax.distributed.initialize(
        address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def exchange_checksums(host_count: int, array_count: int) -> tuple[float, int, int]:
    """Process 0's seconds; and the bytes that each host then reads, summed and as gathered."""
    client, shares = job_state().client, [2**63] * array_count
    for rank in range(1, host_count):
        client.key_value_set(f"durax/sums/1/{rank}", json.dumps({"result": shares}))
    with mock.patch.object(job_state(), "num_processes", host_count):
        seconds = seconds_for(lambda: hosts.summed("sums", lambda: shares))
    published = client.key_value_try_get("durax/sums/1/all")
    return seconds, len(published), len(json.dumps([shares] * host_count))


def bytes_kept_for_each_poll(poll: Callable[[], None]) -> float:
    poll()  # the first round also starts threads and fills pools
    before = psutil.Process().memory_info().rss
    poll()
    return (psutil.Process().memory_info().rss - before) / POLLS


def poll_with_timeouts() -> None:
    for _ in range(POLLS):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            job_state().client.blocking_key_value_get("never set", 1)


def poll_as_durax_does() -> None:
    key = uuid.uuid4().hex
    look, looks = hosts._first_departure, itertools.count(1)

    def look_and_arrive_at_last() -> str | None:
        if next(looks) == POLLS:
            job_state().client.key_value_set(key, "0")
        return look()

    with mock.patch.multiple(
        hosts, _SECONDS_BETWEEN_LOOKS=0.001, _first_departure=look_and_arrive_at_last
    ):
        hosts._wait_for(key, "a slow host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1024)
    parser.add_argument("--arrays", type=int, default=40)
    parser.add_argument("--milliseconds", type=float, default=10, help="for each change")
    options = parser.parse_args()
    start_coordinator()
    rows = {}

    ours, plain = map(bytes_kept_for_each_poll, (poll_as_durax_does, poll_with_timeouts))
    rows["Coordinator's memory, each poll"] = f"{ours:,.0f} B", f"{plain:,.0f} B with timeouts"
    seconds, summed, gathered = exchange_checksums(options.hosts, options.arrays)
    rows["Checksums that each host reads"] = f"{summed:,} B", f"{gathered:,} B if gathered"
    rows["Collecting them"] = f"{seconds:.2f} s", ""

    with tempfile.TemporaryDirectory() as scratch:
        os.mkdir(folder := f"{scratch}/1")
        write_shares(folder, options.hosts, options.arrays)
        seconds = seconds_for(lambda: commit(folder, options.hosts))
        count = len(storage.sizes(folder))
        rows[f"Merging and listing {count:,} files"] = f"{seconds:.2f} s", ""
        parallel, serial = (
            move_and_delete(folder, options.milliseconds / 1000, at_once)
            for at_once in (background.REQUESTS_AT_ONCE, 1)
        )
    for name, ours, plain in zip(("Setting aside", "Deleting"), parallel, serial, strict=True):
        rows[name] = f"{ours:.2f} s", f"{plain / ours:.1f} times as long one by one"

    print(f"| {options.hosts:,} hosts | Durax | Compared with |\n|---|---|---|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
