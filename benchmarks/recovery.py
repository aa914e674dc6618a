"""Times a job of two nodes from a kill to its next finished step: on Ray, and after a restart.

python benchmarks/recovery.py [--rounds 5] [key=value ...]

On Ray, the first node is killed and a spare takes its place. In a restart, the first process of
`durax train` is killed, and both start again as soon as the other has exited, with no queue. A cold
restart has an empty compile cache, as a new node has. The three take turns, on loopback.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the tests have the cluster

from durax.logging.json_lines import read_json_lines
from tests.helpers import start_job
from tests.launch.ray_nodes import Launch, running_cluster

SETTINGS = (
    "dataset_type=synthetic steps=1000000 eval_interval=-1 checkpoint_period=5 "
    "max_num_checkpoints_to_keep=2"
).split()
SECONDS_FOR_STANDBYS = 15  # to import JAX, which they do long before a real fault
DEADLINE = 900


def next_step(run_dir: Path, after: float, steps: int = 1) -> float:
    """When the first attempt that began after that moment had finished so many steps."""
    while time.time() < after + DEADLINE:
        events = read_json_lines(str(run_dir / "events.jsonl"))
        starts = [e["time"] for e in events if e["event_type"] == "run_start" and e["time"] > after]
        lines = read_json_lines(str(run_dir / "metrics.jsonl"))
        ends = [line["time"] for line in lines if starts and line["time"] > starts[0]]
        if len(ends) >= steps:
            return ends[steps - 1]
        time.sleep(0.5)  # the times come from the logs, so this need not take a core
    raise TimeoutError(f"{run_dir} makes no step")


def recover_on_ray(run_dir: Path, settings: list[str]) -> float:
    with running_cluster(nodes=3) as cluster:
        on_ray = f"ray_address={cluster.address}", "launch_num_nodes=2"
        with Launch(run_dir, *settings, *on_ray) as job:
            next_step(run_dir, time.time(), steps=10)
            time.sleep(SECONDS_FOR_STANDBYS)
            killed_at = time.time()
            cluster.kill(job.teams[-1][0])
            return next_step(run_dir, killed_at) - killed_at


@contextlib.contextmanager
def training(settings: list[str]) -> Iterator[list[subprocess.Popen[str]]]:
    job = start_job("train", *settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield job
    finally:
        for process in job:
            process.kill()
            process.wait()


def restart(run_dir: Path, settings: list[str], cache: Path) -> float:
    with training(settings) as (first, second):
        next_step(run_dir, time.time(), steps=10)
        killed_at = time.time()
        first.kill()
        second.wait()
    with training([*settings, f"jax_cache_dir={cache}"]):
        return next_step(run_dir, killed_at) - killed_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        run_dir, cache, empty = (Path(folder, name) for name in ("default", "cache", "empty"))
        settings = [*SETTINGS, *options.settings]
        settings += [f"base_output_directory={folder}", f"jax_cache_dir={cache}"]
        ways = {
            "recovery on Ray": lambda: recover_on_ray(run_dir, settings),
            "restart with the compile cache": lambda: restart(run_dir, settings, cache),
            "cold restart": lambda: restart(run_dir, settings, empty),
        }
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(options.rounds):
            for name, measure in ways.items():
                seconds[name].append(measure())
                print(f"{name}: {seconds[name][-1]:.1f} s", flush=True)
            shutil.rmtree(empty)
    _, load, _ = os.getloadavg()
    print(f"\nMedians of {options.rounds}, on {os.cpu_count()} cores at a load of {load:.1f}:")
    recovery = statistics.median(seconds["recovery on Ray"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:<31} {median:5.1f} s; the recovery takes {recovery / median:.2f} of that")


if __name__ == "__main__":
    main()
