"""What Durax knows about each accelerator: its peak speed, its memory and its compiler flags."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # `durax train` reads this file before its restart, when nothing slow may load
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
# A layout in which a sum that is then sliced becomes one reduce-scatter.
_REDUCE_SCATTER_LAYOUT = (
    "--xla_tpu_use_minor_sharding_for_major_trivial_input=true",
    "--xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1",
    "--xla_tpu_assign_all_reduce_scatter_layout=true",
)
# Copies to and from the host's memory go on behind the products.
_OVERLAP_OFFLOADING = (
    "--xla_tpu_enable_all_experimental_scheduler_features=true",
    "--xla_tpu_enable_scheduler_memory_pressure_tracking=true",
    "--xla_tpu_scheduler_percent_shared_memory_limit=100",
    "--xla_tpu_host_transfer_overlap_limit=24",
    "--xla_max_concurrent_host_send_recv=100",
    "--xla_tpu_aggressive_opt_barrier_removal=ENABLED",
    "--xla_lhs_prioritize_async_depth_over_stall=ENABLED",
    "--xla_latency_hiding_scheduler_rerun=2",
    "--xla_tpu_enable_ag_backward_pipelining=true",
    "--xla_should_allow_loop_variant_parameter_in_chain=ENABLED",
    "--xla_should_add_loop_invariant_op_in_chain=ENABLED",
)
# TPU7x gives collectives to its SparseCores, which leaves the matrix units to the products.
_TPU7X = (
    "--xla_tpu_scoped_vmem_limit_kib=65536",
    "--xla_tpu_enable_sparse_core_collective_offload_all_gather=true",
    "--xla_tpu_enable_sparse_core_collective_offload_2d_all_gather=true",
    "--xla_tpu_enable_sparse_core_collective_offload_all_reduce=true",
    "--xla_tpu_enable_sparse_core_collective_offload_reduce_scatter=true",
)
_EVERY_TPU = _OVERLAP_DATA_PARALLEL + _OVERLAP_GATHERS
_V6E = _EVERY_TPU + _FUSE_GATHERS + _V6E_TILES + _REDUCE_SCATTER_LAYOUT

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
    tflops: float  # a device, in bfloat16
    memory_gib: float  # a device, less what the runtime keeps
    flags: tuple[str, ...]
    devices_per_chip: int = 1
    has_large_tiles: bool = False  # its flags give a kernel 64 MiB of vector memory or more
    offloading_flags: tuple[str, ...] = ()

    def flags_for(self, config: "Config") -> tuple[str, ...]:
        asked = config.execution
        policies = [asked.remat_policy, *(each.get("remat_policy", "") for each in config.phases)]
        offloads = asked.optimizer_memory_host_offload or asked.activations("offload")
        if offloads or any(policy.endswith("_offloaded") for policy in policies):
            return self.flags + self.offloading_flags
        return self.flags


TPUS = {
    "v4": Tpu(("TPU v4",), "0x005e", 275, 30.75, _EVERY_TPU),
    "v5e": Tpu(("TPU v5 lite", "TPU v5e"), "0x0063", 197, 15.75, _EVERY_TPU + _FUSE_GATHERS),
    "v5p": Tpu(("TPU v5", "TPU v5p"), "0x0062", 459, 95, _EVERY_TPU + _V5P_OVERLAP),
    "v6e": Tpu(
        ("TPU v6 lite", "TPU v6e"),
        "0x006f",
        918,
        31.24,
        _V6E,
        has_large_tiles=True,
        offloading_flags=_OVERLAP_OFFLOADING,
    ),
    "tpu7x": Tpu(
        ("TPU7x",), "0x0076", 2307 / 2, 94.75, _TPU7X, devices_per_chip=2, has_large_tiles=True
    ),
}


class Gpu(NamedTuple):
    tflops: float  # dense, in 16 bits
    memory_gib: float  # what the driver offers


# The first name found in a device's kind counts.
GPUS = {
    "GB300": Gpu(2500, 276),
    "B300": Gpu(2250, 267),
    "GB200": Gpu(2500, 184),
    "B200": Gpu(2250, 178),
    "H100 PCIe": Gpu(756, 79),
    "H100 NVL": Gpu(835, 93),
    "H200 NVL": Gpu(835, 139),
    "H100": Gpu(989, 79),
    "GH200": Gpu(989, 94),
    "H200": Gpu(989, 139),
    "A100.*80GB": Gpu(312, 79),
    "A100": Gpu(312, 39),
    "L40S": Gpu(362, 44),
    "L4": Gpu(121, 22),
}

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_PCI_VENDOR = "0x1ae0"
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_AMD_DRIVER = Path("/dev/kfd")


def peak_tflops(device: Any, dtype: Any) -> float | None:
    """The device's published peak for products in this type, or None where it isn't known."""
    import numpy as np

    known = _look_up(device)
    if isinstance(known, Gpu):
        # A GPU multiplies float32 as TF32, at half the rate.
        return known.tflops * 2 / np.dtype(dtype).itemsize
    # At the default precision, a TPU multiplies float32 as bfloat16.
    return known.tflops if known else None


def memory_bytes(device: Any) -> int | None:
    """What a run may use of an accelerator, here or absent; None where that isn't known."""
    # An absent device has no allocator to ask.
    with contextlib.suppress(RuntimeError, AttributeError):
        if limit := (device.memory_stats() or {}).get("bytes_limit"):
            return limit
    known = _look_up(device)
    share = gpu_memory_fraction() if isinstance(known, Gpu) else 1
    return int(known.memory_gib * 2**30 * share) if known else None


def gpu_generation(device: Any) -> tuple[int, ...]:
    """An NVIDIA GPU's compute capability, and (0, 0) for any other device."""
    # AMD's GPUs give a name here, such as gfx942.
    version = re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return tuple(map(int, version.groups())) if version else (0, 0)


def has_products_in(quantization: str, device: Any) -> bool:
    """Whether the device multiplies fp8 or int8 itself."""
    if device.platform == "tpu":
        return (quantization == "fp8") == (device.device_kind in TPUS["tpu7x"].device_kinds)
    return gpu_generation(device) >= {"fp8": (8, 9), "int8": (7, 5)}[quantization]


def is_accelerator_attached() -> bool:
    return _NVIDIA_DRIVER.exists() or _AMD_DRIVER.exists() or _attached_tpu() is not None


def tpu_of(device: Any) -> Tpu | None:
    return next((tpu for tpu in TPUS.values() if device.device_kind in tpu.device_kinds), None)


def _look_up(device: Any) -> Tpu | Gpu | None:
    named = (gpu for name, gpu in GPUS.items() if re.search(rf"\b{name}\b", device.device_kind))
    return tpu_of(device) or next(named, None)


def apply_compiler_flags(config: "Config") -> None:
    """Add the flags for this machine's accelerator. They count only before JAX's backend starts."""
    hardware = config.run.hardware
    if hardware in ("auto", "tpu") and (tpu := _attached_tpu()):
        add_flags("LIBTPU_INIT_ARGS", tpu.flags_for(config))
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


def as_options(flags: str) -> dict[str, Any]:
    """`--name=value ...` as the options of one compilation, which have types."""

    def typed(value: str) -> Any:
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
        return value

    pairs = (flag.removeprefix("--").split("=", 1) for flag in flags.split())
    return {name: typed(value) for name, value in pairs}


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
