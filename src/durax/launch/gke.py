"""What XPK and a plain JobSet share: GKE's machines, and the storage that a pod can reach."""

import dataclasses
import logging
import os
import posixpath
import re

from durax.config import Config
from durax.config.checks import mesh_conflicts
from durax.config.division import axis_sizes, microbatch_rows
from durax.config.schema import MESH_AXES
from durax.errors import ConfigError, InputError
from durax.launch.topology import parse_topology

logger = logging.getLogger(__name__)

UNUSED_KEYS = ("launch_partition", "launch_time_limit")

_TPU_LABELS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}
# XPK's name for a node, and GKE's label for its GPUs.
_GPU_LABELS = {
    **{f"l4-{count}": "nvidia-l4" for count in (1, 2, 4, 8)},
    **{f"a100-40gb-{count}": "nvidia-tesla-a100" for count in (1, 2, 4, 8)},
    "h100-80gb-8": "nvidia-h100-80gb",
    "h100-mega-80gb-8": "nvidia-h100-mega-80gb",
    "h200-141gb-8": "nvidia-h200-141gb",
    "b200-8": "nvidia-b200",
}


@dataclasses.dataclass(frozen=True)
class Machines:
    xpk_name: str
    is_tpu: bool
    node_selector: dict[str, str]
    chips_per_host: int
    hosts: int  # in each slice
    slices: int = 1


def find_machines(config: Config) -> Machines:
    launch = config.launch
    name = launch.launch_accelerator.lower()
    if config.run.hardware == ("tpu" if name in _GPU_LABELS else "gpu"):
        problem = "the job would stop at once on these machines. Use hardware=auto"
        raise config.error(problem, "hardware", "launch_accelerator")
    if name in _GPU_LABELS:
        if launch.launch_num_slices != 1:
            problem = "only TPUs come in slices. Count GPU machines with launch_num_nodes"
            raise config.error(problem, "launch_num_slices", "launch_accelerator")
        selector = {"cloud.google.com/gke-accelerator": _GPU_LABELS[name]}
        return Machines(name, False, selector, int(name.split("-")[-1]), launch.launch_num_nodes)
    try:
        topology = parse_topology(name)
    except InputError as error:
        gpus = "" if name.startswith("v") else f", or a GPU node: {', '.join(_GPU_LABELS)}"
        raise config.error(f"{error}{gpus}", "launch_accelerator") from None
    if launch.launch_num_nodes != 1:
        problem = "a TPU slice's name fixes its hosts. Count slices with launch_num_slices"
        raise config.error(problem, "launch_num_nodes", "launch_accelerator")
    if launch.launch_num_slices > 1 and topology.hosts == 1:
        problem = "GKE joins only slices of several hosts. Take a larger slice"
        raise config.error(problem, "launch_num_slices", "launch_accelerator")
    selector = {
        "cloud.google.com/gke-tpu-accelerator": _TPU_LABELS[topology.generation],
        "cloud.google.com/gke-tpu-topology": "x".join(map(str, topology.shape)),
    }
    return Machines(
        xpk_name=name.replace("v5e", "v5litepod"),
        is_tpu=True,
        node_selector=selector,
        chips_per_host=topology.chips // topology.hosts,
        hosts=topology.hosts,
        slices=launch.launch_num_slices,
    )


def warn_if_indivisible(config: Config, machines: Machines) -> None:
    """The job would otherwise wait in the queue, only to stop at its first line."""
    # Each GPU node is a slice of its own.
    slices, hosts = (machines.slices, machines.hosts) if machines.is_tpu else (machines.hosts, 1)
    try:
        across = axis_sizes(config, "dcn", slices, "slice")
        within = axis_sizes(config, "ici", hosts * machines.chips_per_host, "device")
        shape = {axis: a * b for axis, a, b in zip(MESH_AXES, across, within, strict=True)}
        # Earlier weights bring sizes of their own, which aren't known here.
        has_weights = config.load_parameters_path or config.load_full_state_path
        for conflict in () if has_weights else mesh_conflicts(config, shape):
            raise config.error(*conflict)
        microbatch_rows(config, shape)
    except ConfigError as error:
        logger.warning("On %s the job will stop at once: %s", machines.xpk_name, error)


def volume(config: Config) -> tuple[str, str]:
    """The shared volume's claim and mount path; both are empty without one."""
    claim, _, mount = config.launch.launch_volume_claim.partition(":")
    return claim, mount.rstrip("/")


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
        key: [os.path.join(config.data.dataset_path, part) for part in patterns.split(";")]
        for key in ("train_files", "eval_files")
        if (patterns := getattr(config, key))
    }
    for key in ("tokenizer_path", "load_parameters_path", "load_full_state_path"):
        # These may also be names, such as org/model.
        if os.path.exists(getattr(config, key)):
            inputs[key] = [getattr(config, key)]
    for key, paths in inputs.items():
        if not all(map(is_shared, paths)):
            logger.warning(
                "%s names local files; the job finds them only if the image has them", key
            )
