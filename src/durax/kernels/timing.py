"""Times a kernel's forward and backward pass on what one device gets in the run."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from durax.config import Config
from durax.kernels.attention import attention
from durax.kernels.grouped_matmul import grouped_matmul
from durax.kernels.jobs import AttentionJob, ExpertsJob, Job

# No kernel's turn starts later, which leaves the last one room to end within two minutes.
SECONDS_TO_CHOOSE = 100
# A few batches, since a device may take one row, and one row's documents say little.
_BATCHES, _MOST_ROUNDS, _ENOUGH_SECONDS = 4, 10, 0.5


class Tuning(NamedTuple):
    rows: Callable[[int, int], Any]  # from a start and a count, a batch of the run's data
    deadline: float  # by time.monotonic


class Workload(NamedTuple):
    description: str  # coarse, since timings are cached by it
    function: Callable[..., jax.Array]  # of the kernel's name, a layout, and arrays
    layouts: list[np.ndarray]  # for each batch: its segment ids, or its groups' sizes
    shapes: list[tuple[int, ...]]  # of the arrays


def is_wanted(config: Config, mesh: Mesh) -> bool:
    """Not by default on a CPU, where tiles differ little and a quick start counts for more."""
    asked = config.execution.tune_kernels
    return mesh.devices.flat[0].platform != "cpu" if asked == "auto" else asked


def workload(job: Job, tuning: Tuning) -> Workload:
    return _of_attention(job, tuning) if isinstance(job, AttentionJob) else _of_experts(job)


def _of_attention(job: AttentionJob, tuning: Tuning) -> Workload:
    rows, _, length = job.size
    segment_ids = tuning.rows(0, _BATCHES * rows).segment_ids
    # The work follows the length of the document that the average token is in.
    lengths = np.concatenate([np.unique(row, return_counts=True)[1] for row in segment_ids])
    typical = 2 ** round(math.log2(np.average(lengths, weights=lengths)))

    def attend(kernel: str, segment_ids: jax.Array, *arrays: jax.Array) -> jax.Array:
        query, key, value = arrays
        options: Any = {"kernel": kernel, "soft_cap": job.soft_cap}
        windows = (job.window if has_window else 0 for has_window in job.has_window)
        outputs = [attention(query, key, value, segment_ids, window=w, **options) for w in windows]
        return functools.reduce(jax.lax.add, outputs)

    description = f"{rows} x {length} tokens in documents of about {min(typical, length)}"
    return Workload(description, attend, np.split(segment_ids, _BATCHES), job.shapes(*job.size))


def _of_experts(job: ExpertsJob) -> Workload:
    rows, groups = job.size
    sizes = np.random.default_rng(0).multinomial(rows, [1 / groups] * groups, _BATCHES)

    def multiply(kernel: str, sizes: jax.Array, rows: jax.Array, matrices: jax.Array) -> jax.Array:
        return grouped_matmul(rows, matrices, sizes, kernel, job.quantization)

    shapes: list[tuple[int, ...]] = [(rows, job.inputs), (groups, job.inputs, job.outputs)]
    return Workload(f"{rows} rows for {groups} experts", multiply, [*sizes.astype("i4")], shapes)


def measure(work: Workload, kernel: str, dtype: str, options: Mapping[str, Any]) -> float:
    """A batch's seconds in the fastest round, since other work on the machine only adds time."""

    def both_passes(layout: jax.Array, arrays: list[jax.Array]) -> Any:
        output, backward = jax.vjp(functools.partial(work.function, kernel, layout), *arrays)
        return backward(output)

    run = jax.jit(both_passes, compiler_options=dict(options))
    layouts = jax.device_put(work.layouts)
    arrays = [jax.random.normal(jax.random.key(0), shape, dtype) for shape in work.shapes]
    jax.block_until_ready(run(layouts[0], arrays))
    rounds: list[float] = []
    while len(rounds) < _MOST_ROUNDS and sum(rounds) < _ENOUGH_SECONDS:
        started = time.perf_counter()
        for layout in layouts:
            jax.block_until_ready(run(layout, arrays))
        rounds.append(time.perf_counter() - started)
    return min(rounds) / len(layouts)


def in_words(seconds: float) -> str:
    return f"{1000 * seconds:.2f} ms" if math.isfinite(seconds) else "failed"
