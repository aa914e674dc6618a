"""Picks the fastest kernel that can do a job here, and that proves right when it is tried."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from durax.config import Config
from durax.config.config import absolute
from durax.errors import DuraxError
from durax.kernels import self_check
from durax.kernels.jobs import AttentionJob, Job
from durax.parallel import hosts

logger = logging.getLogger(__name__)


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
            if fault and self_check.TOO_LARGE not in fault:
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
            self.mesh, self_check.remembered_fault(job, kernel, device, options, cache)
        )
        for rank, fault in enumerate(faults):
            if fault:
                return f"{fault} (in process {rank})" if len(faults) > 1 else fault
        return None


def _report(job: Job, kernel: str, notes: list[str]) -> None:
    logger.info("%s: %s", job.title, f"{kernel} ({'; '.join(notes)})" if notes else kernel)
