"""What Durax knows about each accelerator: its peak speed, its memory and its compiler flags."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from durax.config import Config

# Gradients cross slices while the backward pass goes on.
_OVERLAP_DATA_PARALLEL = (
    "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "--xla_tpu_data_parallel_opt_different_sized_ops=true",
)
# Parameters arrive while earlier products run.
_OVERLAP_GATHERS = (
    "--xla_enable_async_all_gather=true",
    "--xla_tpu_overlap_compute_collective_tc=true",
)
# A chip with one core has to interleave a gather with the products, as one fusion.
_FUSE_GATHERS = (
    "--xla_tpu_enable_async_collective_fusion=true",
    "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "--xla_tpu_enable_async_collective_fusion_multiple_steps=true",
)
_V5P_OVERLAP = (
    "--xla_tpu_enable_ag_backward_pipelining=true",
    "--xla_tpu_megacore_fusion_allow_ags=false",
    "--xla_enable_async_collective_permute=true",
)
# Larger tiles for v6e's 256-wide matrix unit.
_V6E_TILES = ("--xla_tpu_scoped_vmem_limit_kib=98304",)
_EVERY_TPU = _OVERLAP_DATA_PARALLEL + _OVERLAP_GATHERS

GPU_FLAGS = (
    "--xla_gpu_enable_latency_hiding_scheduler=true",
    # The next layer's parameters arrive while this one runs.
    "--xla_gpu_enable_pipelined_all_gather=true",
    # Combined into one, a layer's gradients could leave only after its last product.
    "--xla_gpu_reduce_scatter_combine_threshold_bytes=1048576",
    "--xla_gpu_enable_triton_gemm=false",  # cuBLAS has the faster large products
)
# JAX would take three quarters. The last tenth stays free for NCCL and cuBLAS.
_GPU_MEMORY_FRACTION = 0.9
_GPU_MEMORY_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclasses.dataclass(frozen=True)
class Tpu:
    device_kinds: tuple[str, ...]  # as JAX names it
    pci_id: str
    tflops: float  # a chip, in bfloat16
    memory_gib: float  # a chip, less what the runtime keeps
    flags: tuple[str, ...]


TPUS = {
    "v4": Tpu(("TPU v4",), "0x005e", 275, 30.75, _EVERY_TPU),
    "v5e": Tpu(("TPU v5 lite", "TPU v5e"), "0x0063", 197, 15.75, _EVERY_TPU + _FUSE_GATHERS),
    "v5p": Tpu(("TPU v5", "TPU v5p"), "0x0062", 459, 95, _EVERY_TPU + _V5P_OVERLAP),
    "v6e": Tpu(
        ("TPU v6 lite", "TPU v6e"), "0x006f", 918, 31.24, _EVERY_TPU + _FUSE_GATHERS + _V6E_TILES
    ),
}

# Dense 16-bit TFLOP/s. The first name found in a device's kind counts.
_GPU_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "GH200": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
}

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_PCI_VENDOR = "0x1ae0"
_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def peak_tflops(device: Any, dtype: Any) -> float | None:
    """The device's published peak for products in this type, or None where it isn't known."""
    import numpy as np

    for tpu in TPUS.values():
        if device.device_kind in tpu.device_kinds:
            # At the default precision, a TPU multiplies float32 as bfloat16.
            return tpu.tflops
    for name, tflops in _GPU_TFLOPS.items():
        if re.search(rf"\b{name}\b", device.device_kind):
            # A GPU multiplies float32 as TF32, at half the rate.
            return tflops * 2 / np.dtype(dtype).itemsize
    return None


def apply_compiler_flags(config: Config) -> None:
    """Add the flags for this machine's accelerator. They count only before JAX's backend starts."""
    hardware = config.run.hardware
    if hardware in ("auto", "tpu") and (tpu := _attached_tpu()):
        add_flags("LIBTPU_INIT_ARGS", tpu.flags)
    if hardware in ("auto", "gpu") and _NVIDIA_DRIVER.exists():
        add_flags("XLA_FLAGS", GPU_FLAGS)
        if not any(os.environ.get(variable) for variable in _GPU_MEMORY_VARIABLES):
            os.environ[_GPU_MEMORY_VARIABLES[0]] = str(_GPU_MEMORY_FRACTION)


def gpu_memory_fraction() -> float:
    """The share of a GPU's memory that a run may use."""
    asked = (os.environ.get(variable) for variable in _GPU_MEMORY_VARIABLES)
    return float(next(filter(None, asked), _GPU_MEMORY_FRACTION))


def flag_names(variable: str) -> set[str]:
    """The flags that an environment variable sets."""
    return set(re.findall(r"--?(?:no)?(\w+)", os.environ.get(variable, "")))


def add_flags(variable: str, flags: Iterable[str]) -> None:
    """Append to an environment variable the flags that it doesn't already set."""
    present = os.environ.get(variable, "")
    # XLA reads a value that doesn't start with a flag as the name of a file of flags.
    if variable == "XLA_FLAGS" and present.strip() and not present.lstrip().startswith("--"):
        return
    names = flag_names(variable)
    missing = [flag for flag in flags if flag[2:].partition("=")[0] not in names]
    os.environ[variable] = " ".join([present, *missing]).strip()


def _attached_tpu() -> Tpu | None:
    # JAX could tell only by starting its backend, which is too late for flags.
    by_pci_id = {tpu.pci_id: tpu for tpu in TPUS.values()}
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError, KeyError):
            if (device / "vendor").read_text().strip() == _GOOGLE_PCI_VENDOR:
                return by_pci_id[(device / "device").read_text().strip()]
    return None
