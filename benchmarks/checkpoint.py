"""How long a save blocks the loop, beside one plain copy of the state and beside Orbax's own save.

    python benchmarks/checkpoint.py [--gigabytes 1.2] [--rounds 5] [--folder DIR]

The three take turns in one process. A save could hide its copy in the next update, which donates
the state, so that update's delay is shown too. Exits 1 if a save blocks for more than 1.5 copies.
"""

import argparse
import collections
import contextlib
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

import durax
from durax.checkpoint.checkpointer import Checkpointer
from durax.cli.huge_pages import restart_with_huge_pages
from durax.logging import EventLog

ALLOWED_COPIES = 1.5
WIDTH, ARRAYS = 1024, 12


def make_state(gigabytes: float) -> dict[str, Any]:
    """Random float32 matrices, stacked by layer as a model's are."""
    layers = max(1, round(gigabytes * 1e9 / (4 * ARRAYS * WIDTH * WIDTH)))
    random = np.random.default_rng(0)
    shape = layers, WIDTH, WIDTH
    return {f"w{n}": jax.numpy.array(random.random(shape, np.float32)) for n in range(ARRAYS)}


def measure(state: Any, folder: str, rounds: int) -> dict[str, float]:
    """Median seconds. The first round warms everything up, and doesn't count."""
    config = durax.load_config(base_output_directory=folder, max_num_checkpoints_to_keep=1)
    ours = Checkpointer(config, EventLog(config.run_dir, config.run_name, config.logging, 0).emit)
    theirs = ocp.StandardCheckpointer()
    update = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    template = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    times: dict[str, list[float]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        times[name].append(time.perf_counter() - started)

    for step in range(1, rounds + 2):
        with timed("update"):
            state = jax.block_until_ready(update(state))
        with timed("copy"):
            copy = jax.tree.map(np.array, state)
        del copy
        with timed("Durax durable"):
            with timed("Durax update"):
                with timed("Durax blocks"):
                    ours.save(step, state, {}, ["period"], None, config)
                state = jax.block_until_ready(update(state))
            ours.wait()
        with timed("Durax restores"):
            jax.block_until_ready(ours.restore_latest(template))
        with timed("Orbax durable"):
            with timed("Orbax update"):
                with timed("Orbax blocks"):
                    theirs.save(f"{folder}/orbax", state)
                state = jax.block_until_ready(update(state))
            theirs.wait_until_finished()
        with timed("Orbax restores"):
            jax.block_until_ready(theirs.restore(f"{folder}/orbax", template))
        shutil.rmtree(f"{folder}/orbax")
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.2, help="the size of the state")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="a folder on the disk to measure")
    options = parser.parse_args()
    restart_with_huge_pages()  # as `durax train` does
    state = make_state(options.gigabytes)
    size = sum(array.nbytes for array in state.values())
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        seconds = measure(state, folder, options.rounds)

    copy = seconds["copy"]
    print(f"{size / 1e9:.2f} GB on {jax.default_backend()}; one plain copy takes {copy:.3f} s\n")
    print("| | `save` blocks | Next update is later by | Durable after | Restore |")
    print("|---|---|---|---|---|")
    for name in ("Durax", "Orbax"):
        blocks, delay = seconds[f"{name} blocks"], seconds[f"{name} update"] - seconds["update"]
        cells = [f"{value:.3f} s ({value / copy:.2f} copies)" for value in (blocks, delay)]
        cells += [f"{seconds[f'{name} {what}']:.2f} s" for what in ("durable", "restores")]
        print(f"| {name} | {' | '.join(cells)} |")
    return int(seconds["Durax blocks"] > ALLOWED_COPIES * copy)


if __name__ == "__main__":
    sys.exit(main())
