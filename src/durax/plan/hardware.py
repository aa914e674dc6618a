"""Devices that can be compiled for, though they aren't here."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from durax.config import Config
from durax.errors import InputError
from durax.extras import require
from durax.launch.gpus import GPUS, Gpu, parse_node
from durax.launch.topology import Family, Topology, is_tpu_name, parse_topology
from durax.parallel import accelerators

GIB = 2**30
# The rates are an H100's. They only steer the order of the work.
_GPU_DESCRIPTION = """
platform_name: "CUDA" device_description_str: "{kind}"
runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {capability[0]} minor: {capability[1]} }}
  device_memory_size: {memory}
  shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared}
  shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800
}}
"""
_MOST_CHIPS = 2**16


@dataclasses.dataclass(frozen=True)
class Hardware:
    devices: list[Any]
    slices: int
    capacity_bytes: int  # of one device
    # What one device can send in a second, on "ici" within its slice and on "dcn" beyond it.
    link_rates: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def slices_of(self, devices: Iterable[Any]) -> list[int]:
        """Which slice each is in. Absent GPUs can't tell, but come node by node."""
        ordered = sorted(self.devices, key=lambda device: getattr(device, "slice_index", 0))
        per_slice = len(ordered) // self.slices
        slice_by_id = {device.id: place // per_slice for place, device in enumerate(ordered)}
        return [slice_by_id[device.id] for device in devices]


class Chips(NamedTuple):
    devices: int  # as JAX counts them
    device_kind: str


def expected_chips(config: Config) -> Chips:
    """Those that a launch of this config asks for, or else this machine's."""
    launch = config.launch
    if node := parse_node(launch.launch_accelerator):
        return Chips(node[1] * launch.launch_num_nodes, node[0].device_kind)
    if is_tpu_name(launch.launch_accelerator):
        topology = _tpu_slice(config, "launch_accelerator")
        kind = accelerators.TPUS[topology.generation].device_kinds[0]
        return Chips(topology.devices * launch.launch_num_slices, kind)
    import jax

    return Chips(jax.device_count() * launch.launch_num_nodes, jax.devices()[0].device_kind)


def absent_hardware(config: Config) -> Hardware:
    """What `compile_topology` names. It sets this process up to compile, and never to run."""
    slices = config.launch.compile_topology_num_slices
    if node := parse_node(config.launch.compile_topology):
        gpu, count = node
        _check_size(config, count * slices)
        return _gpus(gpu, count, slices, _link_rates(config, gpu))
    topology = _tpu_slice(config, "compile_topology")
    _check_size(config, topology.chips * slices)
    return _tpus(topology, slices, _link_rates(config, topology.family))


def _check_size(config: Config, chips: int) -> None:
    if chips > _MOST_CHIPS:
        problem = f"that is {chips:,} chips, and a plan takes {_MOST_CHIPS:,} at most"
        raise config.error(problem, "compile_topology", "compile_topology_num_slices")


def _link_rates(config: Config, machine: Gpu | Family) -> dict[str, float]:
    network = config.launch.plan_network_gbps * 1e9 / 8 or machine.network_bytes_per_second
    return {"ici": machine.link_bytes_per_second, "dcn": network}


def _tpu_slice(config: Config, key: str) -> Topology:
    name = getattr(config, key)
    try:
        return parse_topology(name)
    except InputError as error:
        nodes = ", ".join(f"{kind}-{max(gpu.gke_counts or [8])}" for kind, gpu in GPUS.items())
        alternative = "" if is_tpu_name(name) else f", or a GPU node: {nodes}"
        raise config.error(f"{error}{alternative}", key) from None


def _tpus(topology: Topology, slices: int, link_rates: Mapping[str, float]) -> Hardware:
    generation, tpu = topology.generation, accelerators.TPUS[topology.generation]
    os.environ.update(
        # Otherwise libtpu asks the cloud's metadata host for these.
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE=f"{topology.family.prefix}-{topology.size}",
        # It uses no chip, so it needn't wait for another process that has loaded libtpu.
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    accelerators.add_flags("LIBTPU_INIT_ARGS", tpu.flags)
    require("libtpu", "tpu", "Planning for a TPU")
    devices = _describe(
        platform="tpu",
        topology_name=f"{generation.removesuffix('p')}:{topology.layout}",
        # With megacore, a chip's two cores are one device.
        chip_config_name="megacore" if topology.size > topology.devices else "default",
        chips_per_host_bounds=(2, 2, 1) if topology.chips > 1 else (1, 1, 1),
        wrap=topology.wraps,
        num_slices=slices,
    )
    return Hardware(devices, slices, int(tpu.memory_gib * GIB), link_rates)


def _gpus(gpu: Gpu, count: int, nodes: int, link_rates: Mapping[str, float]) -> Hardware:
    accelerators.add_flags("XLA_FLAGS", accelerators.GPU_FLAGS)
    # XLA's warnings here are about the absent GPU, or give an early estimate of memory that
    # counts twice an array that is updated in place.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    require("jax_cuda13_plugin", "gpu", "Planning for a GPU")
    memory = gpu.memory_gib * GIB
    description = _GPU_DESCRIPTION.format(
        kind=gpu.device_kind,
        capability=gpu.capability,
        shared=gpu.shared_memory_kib * 1024,
        memory=memory,
    )
    devices = _describe(platform="cuda", target_config=description, topology=f"{nodes}x1x{count}")
    return Hardware(devices, nodes, int(memory * accelerators.gpu_memory_fraction()), link_rates)


def _describe(**description: Any) -> list[Any]:
    import jax
    from jax.experimental import topologies

    jax.config.update("jax_platforms", "cpu")
    return topologies.get_topology_desc(**description).devices
