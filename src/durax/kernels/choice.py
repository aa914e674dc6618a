"""Picks the fastest kernel that can do a job here, and that proves right when it is tried.

No kernel can be tested on every card, driver and compiler. So a run first checks its own.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from durax import storage
from durax.config import Config
from durax.config.config import absolute
from durax.errors import DuraxError
from durax.kernels.attention import attention
from durax.kernels.jobs import AttentionJob, Job, KernelTrial, random_arrays
from durax.parallel import hosts
from durax.parallel.accelerators import memory_bytes

logger = logging.getLogger(__name__)

_VERDICT_VERSION = 1
# Of a device's memory. Some of cuDNN's repeatable backward passes need the square of the length.
_LARGEST_WORKSPACE_SHARE = 1 / 8
_RAISED, TOO_LARGE = "fails with", "of workspace at this size"
_verdicts: dict[str, str | None] = {}


def is_attached_accelerator(device: Any) -> bool:
    """Not a CPU, whose kernels the tests cover, and not a device that a plan only compiles for."""
    return device.platform != "cpu" and device.platform == jax.default_backend()


def from_each_process(mesh: Mesh, value: Any) -> list[Any]:
    return hosts.gather("kernel choice", value) if mesh.is_multi_process else [value]


@dataclasses.dataclass(frozen=True)
class Chooser:
    """On accelerators, every process of the mesh has to make the same calls in the same order."""

    config: Config
    mesh: Mesh
    compiler_options: Mapping[str, Any]

    @property
    def _device(self) -> Any:
        return self.mesh.devices.flat[0]

    def attention(self, job: AttentionJob, earlier: str | None = None) -> str:
        """The kernel that the config names, or else the fastest."""
        named = self.config.execution.attention
        if named == "autoselected":
            kernel = self.fastest(job, earlier)
        else:
            kernel = job.cudnn if named == "cudnn" else named
            fault = job.obstacle(kernel, self._device) or self._fault(job, kernel)
            # A large workspace is the user's to accept. A wrong result is not.
            if fault and TOO_LARGE not in fault:
                raise self.config.error(f"{named} {fault}. Use attention=autoselected", "attention")
            is_interpreted = self._device.platform == "cpu" and kernel in ("splash", "triton")
            _report(job, kernel, ["interpreted, which is slow"] if is_interpreted else [])
        if kernel.startswith("cudnn") and not is_attached_accelerator(self._device):
            logger.info("cuDNN compiles only on a GPU, so Triton's kernel stands in for it")
            return "triton"
        return kernel

    def fastest(self, job: Job, earlier: str | None = None) -> str:
        """The kernel that the run used `earlier` comes first, since another gives other bits."""
        candidates = job.candidates(self._device.platform)
        notes = []
        for kernel in sorted(candidates, key=lambda kernel: kernel != earlier):
            if obstacle := job.obstacle(kernel, self._device):
                notes.append(f"{kernel} {obstacle}")
            elif fault := self._fault(job, kernel):
                logger.warning("%s: passing over %s, which %s", job.title, kernel, fault)
                notes.append(f"{kernel} failed its check")
            else:
                if kernel == earlier != candidates[0]:
                    notes.append("as before the resume")
                elif earlier and kernel != earlier:
                    notes.append(f"it was {earlier}, so the last bits will differ")
                _report(job, kernel, notes)
                return kernel
        raise DuraxError(
            f"{job.title}: no kernel works here ({'; '.join(notes)}). Run durax doctor."
        )

    def _fault(self, job: Job, kernel: str) -> str | None:
        """A kernel that fails in any process is passed over in all."""
        if not is_attached_accelerator(self._device):
            return None
        cache = self.config.run.jax_cache_dir and absolute(self.config.run.jax_cache_dir)
        device, options = self.mesh.local_devices[0], self.compiler_options
        faults = from_each_process(
            self.mesh, _remembered_fault(job, kernel, device, options, cache)
        )
        for rank, fault in enumerate(faults):
            if fault:
                return f"{fault} (in process {rank})" if len(faults) > 1 else fault
        return None


def _report(job: Job, kernel: str, notes: list[str]) -> None:
    logger.info("%s: %s", job.title, f"{kernel} ({'; '.join(notes)})" if notes else kernel)


def _remembered_fault(
    job: Job, kernel: str, device: Any, options: Mapping[str, Any], cache_folder: str
) -> str | None:
    """As `find_fault`, but once for each job, kernel, kind of device and set of software."""
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    hardware = device.device_kind, device.client.platform_version, memory_bytes(device)
    situation = repr((job, kernel, hardware, sorted(options.items()), flags, _software()))
    name = hashlib.sha256(situation.encode()).hexdigest()[:32]
    file = os.path.join(cache_folder, "kernel_verdicts", f"{name}.json") if cache_folder else None
    if name not in _verdicts and file:
        # A cache that can't be read or written only costs the time of the check.
        with contextlib.suppress(DuraxError, OSError, ValueError, KeyError, TypeError):
            stored = json.loads(storage.read(file))
            if stored["version"] == _VERDICT_VERSION:
                _verdicts[name] = _with_its_place(stored["fault"], file)
    if name in _verdicts:
        return _verdicts[name]

    fault = find_fault(job, kernel, device, options)
    if fault and "RESOURCE_EXHAUSTED" in fault:  # another program may hold the memory today
        return fault
    _verdicts[name] = fault
    # An exception may be this machine's or this day's, so the next run tries again.
    if file and not (fault and fault.startswith(_RAISED)):
        verdict = {"version": _VERDICT_VERSION, "job": repr(job), "kernel": kernel, "fault": fault}
        with contextlib.suppress(DuraxError):
            storage.write_atomically(file, json.dumps(verdict).encode())
            _verdicts[name] = _with_its_place(fault, file)
    return _verdicts[name]


def _with_its_place(fault: str | None, file: str) -> str | None:
    return fault and f"{fault} (delete {os.path.dirname(file)} to check it again)"


def find_fault(job: Job, kernel: str, device: Any, options: Mapping[str, Any]) -> str | None:
    """What is wrong with this kernel here, if anything is. `options` are the compiler's."""
    with alone_on(device, job.precision):
        fault = fault_of(compare, job.trial(kernel), options)
        if not fault and kernel.startswith("cudnn"):
            return fault_of(_excess_workspace, job, kernel, device, options)
        return fault


@contextlib.contextmanager
def alone_on(device: Any, precision: str) -> Iterator[None]:
    mesh = Mesh(np.array([device]), ("device",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh), jax.default_matmul_precision(precision):
        yield


def fault_of(check: Callable[..., str | None], *arguments: Any) -> str | None:
    try:
        return check(*arguments)
    except Exception as error:  # tracing, Pallas, XLA and the driver each raise their own kinds
        first_line = str(error).strip().partition("\n")[0][:200]
        return f"{_RAISED} {type(error).__name__}: {first_line}"


def compare(trial: KernelTrial, options: Mapping[str, Any]) -> str | None:
    """How the kernel's values or gradients differ from the reference's, if they do."""
    exact = [np.float32(x) for x in trial.arrays]
    with jax.default_matmul_precision("highest"):
        (d_output,) = random_arrays([jax.eval_shape(trial.reference, *exact).shape])
        expected = jax.jit(functools.partial(_with_gradients, trial.reference))(d_output, *exact)
    run = jax.jit(functools.partial(_with_gradients, trial.kernel), compiler_options=dict(options))
    found, again = (jax.device_get(run(d_output, *trial.arrays)) for _ in range(2))

    for index, (ours, theirs) in enumerate(zip(found, jax.device_get(expected), strict=True)):
        error = np.abs(np.float32(ours) - theirs).max() / np.abs(theirs).max()
        if not error <= trial.tolerance:  # also for NaN
            what = "gradients differ" if index else "values differ"
            return f"is wrong: its {what} from the reference's by {error:.0%} of the largest"
    is_repeatable = all(map(np.array_equal, found, again))
    if options.get("xla_gpu_deterministic_ops") and not is_repeatable:
        return "gives other bits when it runs again"
    return None


def _with_gradients(function: Callable[..., jax.Array], d_output: Any, *arrays: Any) -> Any:
    output, backward = jax.vjp(function, *arrays)
    return output, *backward(d_output.astype(output.dtype))


def _excess_workspace(
    job: AttentionJob, kernel: str, device: Any, options: Mapping[str, Any]
) -> str | None:
    """Compiles the kernel at the run's own size, which a small case says nothing about."""

    def total(arrays: Any, segment_ids: jax.Array) -> jax.Array:
        query, key, value = arrays
        output = attention(query, key, value, segment_ids, kernel=kernel, window=0, soft_cap=0)
        return output.sum(dtype=jnp.float32)

    rows, _, length = job.size
    arrays = [jax.ShapeDtypeStruct(shape, job.dtype) for shape in job.shapes(*job.size)]
    program = jax.jit(jax.grad(total), compiler_options=dict(options))
    lowered = program.lower(arrays, jax.ShapeDtypeStruct((rows, length), jnp.int32))
    sizes: Any = lowered.compile().memory_analysis()
    memory = memory_bytes(device)
    if memory and sizes.temp_size_in_bytes > _LARGEST_WORKSPACE_SHARE * memory:
        return f"needs {sizes.temp_size_in_bytes / 1e9:.1f} GB {TOO_LARGE}"
    return None


def installed_versions(prefixes: tuple[str, ...]) -> list[str]:
    packages = ((each.name or "", each.version) for each in importlib.metadata.distributions())
    return sorted({f"{name} {version}" for name, version in packages if name.startswith(prefixes)})


@functools.cache
def _software() -> tuple[list[str], str]:
    """The versions of JAX and of the accelerators' libraries, and a digest of the kernels."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return installed_versions(("jax", "nvidia", "libtpu")), hashlib.sha256(sources).hexdigest()
