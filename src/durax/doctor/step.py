"""The config's own train step, from random weights on random tokens."""

import math
import resource
import statistics
import sys
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from durax.config.phases import Phase
from durax.data.datasets import SyntheticData
from durax.data.loader import DeviceBatches
from durax.doctor.check import Check, agreed
from durax.errors import DuraxError, InputError
from durax.parallel import accelerators, hosts
from durax.train.phase_setup import Programs, programs_of
from durax.train.step import TrainStep

_WARM_UP_STEPS, _TIMED_STEPS = 2, 5


def real_steps(phases: Sequence[Phase], mesh: Mesh) -> Iterator[Check]:
    """One check for each different program, named after the first phase that runs it."""
    try:
        programs = programs_of(phases, mesh)
    except InputError:
        raise
    except DuraxError as error:  # no kernel works
        yield Check("step", False, str(error))
        return
    for index, (phase, own) in enumerate(zip(phases, programs, strict=True)):
        if own not in programs[:index]:
            yield _check(f"step: {phase.name}" if phase.name else "step", own)


def _check(name: str, programs: Programs) -> Check:
    fault, seconds = None, math.nan
    try:
        seconds, loss = _run(programs)
        fault = None if math.isfinite(loss) else f"the loss is {loss}"
    except jax.errors.JaxRuntimeError as error:
        fault = str(error).partition("\n")[0][:300]
        fault += "; durax plan says what to change" if "RESOURCE_EXHAUSTED" in fault else ""
    if not (outcome := agreed(name, fault, "")).ok:
        return outcome

    step = programs.train_step
    measured = hosts.gather("doctor", (seconds, _peak_bytes(step.mesh)))
    seconds, peak_bytes = np.max(measured, axis=0)
    detail = f"{_speed(step, seconds)}, peak memory {peak_bytes / 1e9:.2f} GB"
    return outcome._replace(detail=f"{detail}; {step.model.execution}")


def _run(programs: Programs) -> tuple[float, float]:
    """A step's seconds, and the last loss."""
    step = programs.train_step
    # Real text would have to be tokenized into a store, which would stay behind.
    data = SyntheticData(step.config, training=True)
    batches = DeviceBatches(data, 0, step.shape, step.batch_template.inputs.sharding, reuse=True)
    batch = next(batches)
    batches.close()
    with step.model.context():
        params = step.model.init(step.config.run.init_weights_seed)
    state, update, seconds = step.initial_state(params), programs.step.result(), []
    for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
        started = time.perf_counter()
        with hosts.on_devices("a step"):
            # A rate of 0 takes the same time, and a run's own begins near it.
            state, metrics = jax.block_until_ready(update(state, batch, np.float32(0)))
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[_WARM_UP_STEPS:]), float(metrics["loss"])


def _speed(step: TrainStep, seconds: float) -> str:
    rate = step.shape.capacity * step.shape.length / seconds
    tflops = rate * step.model.flops_per_token(step.shape.length) / step.mesh.size / 1e12
    known_peak = accelerators.peak_tflops(step.mesh.devices.flat[0], step.model.execution.dtype)
    peak = step.config.run.peak_tflops_per_device or known_peak
    share = f"MFU {tflops / peak:.1%}" if peak else "MFU needs peak_tflops_per_device"
    return f"{seconds:.3g} s, {rate:,.0f} tokens a second, {tflops:.3g} TFLOP/s a device ({share})"


def _peak_bytes(mesh: Mesh) -> int:
    """Of this process's fullest accelerator so far, or else of the process."""
    stats = (device.memory_stats() or {} for device in mesh.local_devices)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resident *= 1 if sys.platform == "darwin" else 1024
    return max(each.get("peak_bytes_in_use", 0) for each in stats) or resident
