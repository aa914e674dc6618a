"""Each kernel that could serve this model here, against a plain reference."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from durax.config import Config
from durax.doctor.check import Check, agreed
from durax.kernels import self_check
from durax.kernels.jobs import (
    EIGHT_BIT_TOLERANCE,
    AttentionJob,
    ExpertsJob,
    Job,
    Trial,
    random_arrays,
)
from durax.kernels.loss import LossOptions, cross_entropy
from durax.kernels.matmul import matmul
from durax.kernels.rows import take_rows
from durax.model.execution import arithmetic_type, compiler_options

_AGREES = "values and gradients match the reference"


def against_references(config: Config, mesh: Mesh) -> Iterator[Check]:
    device, options = mesh.local_devices[0], compiler_options(mesh)
    dtype, asked = arithmetic_type(config, mesh), config.execution
    attention = AttentionJob.of(config, mesh.shape, dtype)
    kernels: list[tuple[Job, str]] = [
        (attention, kernel) for kernel in attention.candidates(device.platform)
    ]
    if asked.attention in ("splash", "triton") and (attention, asked.attention) not in kernels:
        kernels.append((attention, asked.attention))
    if config.model.num_experts > 1:
        experts = ExpertsJob.of(config, dtype)
        kernels += [(experts, kernel) for kernel in experts.candidates(device.platform)]

    for job, kernel in kernels:
        name = f"kernel: {job.title.lower()}, {kernel}"
        if obstacle := job.obstacle(kernel, mesh.devices.flat[0]):
            yield Check(name, True, f"not for this run: it {obstacle}")
            continue
        fault = self_check.find_fault(job, kernel, device, options)
        if fault and fault.endswith(self_check.TOO_LARGE):  # the machine is sound
            yield agreed(name, None, f"not for this run: it {fault}")
        else:
            yield agreed(name, fault, _AGREES)

    trials = {"embedding and loss": _loss_trial(dtype)}
    if asked.quantization:
        trials[f"{asked.quantization} product"] = _product_trial(dtype, asked.quantization)
    for name, trial in trials.items():
        with self_check.alone_on(device, asked.matmul_precision):
            fault = self_check.fault_of(self_check.compare, trial, options)
        yield agreed(f"kernel: {name}", fault, _AGREES)


def _loss_trial(dtype: np.dtype) -> Trial:
    """A model of nothing but a table, which is both its embedding and its head."""
    rows, length, vocab, width = 2, 128, 384, 64
    inputs, targets = np.random.default_rng(0).integers(vocab, size=(2, rows, length))
    weights = np.ones((rows, length), np.float32)

    def fused(table: jax.Array) -> jax.Array:
        hidden, options = take_rows(table, jnp.asarray(inputs)), LossOptions(chunk_tokens=128)
        return cross_entropy(hidden, table, jnp.asarray(targets), jnp.asarray(weights), options)[0]

    def plain(table: jax.Array) -> jax.Array:
        log_probabilities = jax.nn.log_softmax(table[inputs] @ table.T)
        return -(jax.nn.one_hot(targets, vocab) * log_probabilities).sum()

    (table,) = random_arrays([(vocab, width)])
    return Trial(fused, plain, ((table / 4).astype(dtype),))


def _product_trial(dtype: np.dtype, quantization: str) -> Trial:
    arrays = tuple(x.astype(dtype) for x in random_arrays([(256, 128), (128, 384)]))
    return Trial(
        lambda x, w: matmul(x, w, 1, quantization), jnp.matmul, arrays, EIGHT_BIT_TOLERANCE
    )
