"""What XPK and a plain JobSet share: GKE's machines, and the storage that a pod can reach."""

import dataclasses
import logging
import os
import posixpath
import re

from durax.config import Config
from durax.config.checks import mesh_conflicts
from durax.config.division import axis_sizes, microbatches
from durax.config.phases import read_phases
from durax.config.schema import MESH_AXES
from durax.data.sources import hub_dataset
from durax.errors import ConfigError, InputError
from durax.launch.gpus import GPUS
from durax.launch.submission import FOLDER
from durax.launch.topology import is_tpu_name, parse_topology

logger = logging.getLogger(__name__)

UNUSED_KEYS = ("launch_partition", "launch_time_limit")


@dataclasses.dataclass(frozen=True)
class Machines:
    xpk_name: str
    is_tpu: bool
    node_selector: dict[str, str]
    chips_per_host: int
    hosts: int  # in each slice
    slices: int = 1
    devices_per_chip: int = 1
    gpudirect: str = ""


def find_machines(config: Config) -> Machines:
    is_tpu = is_tpu_name(config.launch.launch_accelerator)
    machines = _tpu_slices(config) if is_tpu else _gpu_nodes(config)
    if config.run.hardware == ("gpu" if is_tpu else "tpu"):
        problem = "the job would stop at once on these machines. Use hardware=auto"
        raise config.error(problem, "hardware", "launch_accelerator")
    return machines


def _gpu_nodes(config: Config) -> Machines:
    launch = config.launch
    name = launch.launch_accelerator.lower()
    nodes = {f"{kind}-{n}": (gpu, n) for kind, gpu in GPUS.items() for n in gpu.gke_counts}
    if name not in nodes:
        problem = f"give a TPU slice such as v5e-256, or a GPU node of GKE: {', '.join(nodes)}"
        raise config.error(problem, "launch_accelerator")
    if launch.launch_num_slices != 1:
        problem = "only TPUs come in slices. Count GPU machines with launch_num_nodes"
        raise config.error(problem, "launch_num_slices", "launch_accelerator")
    gpu, count = nodes[name]
    selector = {"cloud.google.com/gke-accelerator": gpu.gke_label}
    return Machines(name, False, selector, count, launch.launch_num_nodes, gpudirect=gpu.gpudirect)


def _tpu_slices(config: Config) -> Machines:
    launch = config.launch
    try:
        topology = parse_topology(launch.launch_accelerator)
    except InputError as error:
        raise config.error(str(error), "launch_accelerator") from None
    if launch.launch_num_nodes != 1:
        problem = "a TPU slice's name fixes its hosts. Count slices with launch_num_slices"
        raise config.error(problem, "launch_num_nodes", "launch_accelerator")
    if launch.launch_num_slices > 1 and topology.hosts == 1:
        problem = "GKE joins only slices of several hosts. Take a larger slice"
        raise config.error(problem, "launch_num_slices", "launch_accelerator")
    selector = {
        "cloud.google.com/gke-tpu-accelerator": topology.family.gke_label,
        "cloud.google.com/gke-tpu-topology": topology.layout,
    }
    return Machines(
        xpk_name=topology.name,
        is_tpu=True,
        node_selector=selector,
        chips_per_host=topology.chips // topology.hosts,
        hosts=topology.hosts,
        slices=launch.launch_num_slices,
        devices_per_chip=topology.family.devices_per_chip,
    )


def warn_if_indivisible(config: Config, machines: Machines) -> None:
    """The job would otherwise wait in the queue, only to stop at its first line."""
    # Each GPU node is a slice of its own.
    slices, hosts = (machines.slices, machines.hosts) if machines.is_tpu else (machines.hosts, 1)
    devices = hosts * machines.chips_per_host * machines.devices_per_chip
    try:
        across = axis_sizes(config, "dcn", slices, "slice")
        within = axis_sizes(config, "ici", devices, "device")
        shape = {axis: a * b for axis, a, b in zip(MESH_AXES, across, within, strict=True)}
        # Earlier weights bring sizes of their own, which aren't known here.
        has_weights = config.load_parameters_path or config.load_full_state_path
        for phase in read_phases(config):
            with phase.blamed():
                for conflict in () if has_weights else mesh_conflicts(phase.config, shape):
                    raise phase.config.error(*conflict)
                microbatches(phase.config, shape)
    except ConfigError as error:
        logger.warning("On %s the job will stop at once: %s", machines.xpk_name, error)


def volume(config: Config) -> tuple[str, str]:
    """The shared volume's claim and mount path; both are empty without one."""
    claim, _, mount = config.launch.launch_volume_claim.partition(":")
    return claim, mount.rstrip("/")


def local_folder(config: Config) -> str:
    """Where a pod needs a folder of its node, for local checkpoints. Empty if it needs none."""
    folder = config.checkpoint.local_checkpoint_directory
    if folder and not re.fullmatch(FOLDER, folder, re.ASCII):
        problem = "the job mounts this folder, so give a plain absolute path, such as /local"
        raise config.error(problem, "local_checkpoint_directory")
    return folder.rstrip("/")


def check_storage(config: Config) -> None:
    """Refuse to keep the run on a pod's own disk, and point out inputs that a pod may not see."""
    _, mount = volume(config)

    def is_shared(path: str) -> bool:
        is_address = re.match(r"\w+://[^/]", path)
        return bool(
            is_address or (mount and f"{posixpath.normpath(path)}/".startswith(mount + "/"))
        )

    for key in ("base_output_directory", "data_cache_dir"):
        if getattr(config, key) and not is_shared(getattr(config, key)):
            raise config.error(
                "this folder is on a pod's own disk, which other pods can't read and a restart "
                "wipes. Use gs://bucket/path, or a folder in the volume of "
                "launch_volume_claim=claim:/mount/path",
                key,
            )
    inputs = {
        key: [
            os.path.join(config.data.dataset_path, part) if "://" not in part else part
            for phase in read_phases(config)
            for part in filter(None, getattr(phase.config, key).split(";"))
        ]
        for key in (() if hub_dataset.is_named(config.data) else ("train_files", "eval_files"))
    }
    inputs["eval_tasks"] = list(config.evaluation.eval_tasks)
    for key in ("tokenizer_path", "load_parameters_path", "load_full_state_path"):
        # These may also be names, such as org/model.
        if os.path.exists(getattr(config, key)):
            inputs[key] = [getattr(config, key)]
    for key, paths in inputs.items():
        if not all(map(is_shared, paths)):
            logger.warning(
                "%s names local files; the job finds them only if the image has them", key
            )
