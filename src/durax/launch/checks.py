"""Refuses a job that would wait in the queue, only to stop at its first line."""

import contextlib
import logging
import os
import re
from collections.abc import Sequence

from durax.config import Config
from durax.config.division import mesh_shape, microbatches, network_sizes
from durax.config.phases import read_phases
from durax.config.schema import MESH_AXES
from durax.errors import InputError
from durax.launch.inputs import check_inputs
from durax.launch.machines import is_tpu_name, machines_to_launch
from durax.logging import alerts

logger = logging.getLogger(__name__)

GKE_KEYS = (
    "launch_project",
    "launch_zone",
    "launch_namespace",
    "launch_service_account",
    "launch_volume_claim",
)
SLURM_KEYS = ("launch_partition", "launch_time_limit", "launch_min_nodes", "launch_spare_nodes")

_NAME = r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", "lower-case letters, digits and `-`"
FOLDER = r"(/[\w-][\w.-]*)+/?"
# XPK pastes these into YAML and shell commands unquoted, and Slurm reads them from comments.
_FORMS = {
    "launch_cluster": (r"\w[\w./-]*", "letters, digits, `_`, `.`, `/` and `-`"),
    "launch_project": (r"[a-z0-9][-a-z0-9.:]*", "a project ID, such as my-project"),
    "launch_zone": (r"[a-z][-a-z0-9]*", "a zone, such as us-east5-b"),
    "launch_image": (r"[\w./][\w.:/@#+-]*", "an image name, such as registry/path/durax:tag"),
    "launch_namespace": _NAME,
    "launch_service_account": _NAME,
    "launch_queue": _NAME,
    "launch_volume_claim": (f"{_NAME[0]}:{FOLDER}", "the form claim:/mount/path"),
    "launch_local_path": (FOLDER, "a plain absolute path"),
    "launch_partition": (r"\w[\w.,-]*", "letters, digits, `_`, `.` and `-`"),
    "launch_time_limit": (r"(\d+-)?\d+(:\d+){0,2}", "minutes, or [days-]hours:minutes:seconds"),
}


def check_launch(
    config: Config, *, required: Sequence[str], unused: Sequence[str], shares_disks: bool = False
) -> Config:
    """Returns the config that the job will train with, as far as this machine can tell.

    `unused` are keys that address another scheduler, so that one config can serve several.
    With `shares_disks`, a local path means the same to the job as it does here.
    """
    if missing := [key for key in required if not getattr(config, key)]:
        raise InputError(f"this launch needs {', '.join(missing)}; base.yml explains each key")
    for key, (pattern, form) in _FORMS.items():
        if getattr(config, key) and not re.fullmatch(pattern, getattr(config, key), re.ASCII):
            raise config.error(f"use {form}", key)
    accelerator = config.launch.launch_accelerator
    if accelerator and config.run.hardware == ("gpu" if is_tpu_name(accelerator) else "tpu"):
        problem = "the job would stop at once on these machines. Use hardware=auto"
        raise config.error(problem, "hardware", "launch_accelerator")
    alerts.check_addresses()
    resolved = check_inputs(config, shares_disks)
    check_division(resolved)
    _check_attention(resolved)
    if ignored := [key for key in unused if getattr(config, key)]:
        logger.warning("These keys have no effect with this launcher: %s", ", ".join(ignored))
    return resolved


def check_division(config: Config) -> None:
    """Whether the mesh and each phase's batch divide among the machines to launch."""
    _mesh_on(config, machines_to_launch(config)[0])


def trainable_sizes(config: Config, fewest: int) -> list[int]:
    """The numbers of nodes or slices, largest first, that keep the batch and DiLoCo's replicas."""
    most = machines_to_launch(config)[0]
    replicas, sizes = _mesh_on(config, most)["diloco"], []
    if config.execution.batch_devices is None:
        config = config.replace(batch_devices=most * _devices_of_a_machine(config))
    for nodes in range(most, fewest - 1, -1):
        with contextlib.suppress(InputError):
            if _mesh_on(config, nodes)["diloco"] == replicas:
                sizes.append(nodes)
    return sizes


def _check_attention(config: Config) -> None:
    accelerator, kernel = config.launch.launch_accelerator, config.execution.attention
    is_used = accelerator and config.run.hardware != "cpu" and not config.plugins.model_factory
    if is_used and kernel in (("cudnn", "triton") if is_tpu_name(accelerator) else ("splash",)):
        problem = "these machines can't run this kernel. Use attention=autoselected"
        raise config.error(problem, "attention", "launch_accelerator")


def _mesh_on(config: Config, machines: int) -> dict[str, int]:
    """Where only the job can tell how many slices its devices make, any number that works does."""
    devices, accelerator = machines * _devices_of_a_machine(config), config.launch_accelerator
    choices = [machines]
    if not accelerator:  # CPUs divide as the dcn keys say
        choices = [count for count in range(1, devices + 1) if devices % count == 0]
    elif accelerator.lower().startswith("gb"):  # Grace Blackwell nodes share NVLink
        choices = [count for count in range(1, machines + 1) if machines % count == 0]
    for slices in choices[1:]:
        with contextlib.suppress(InputError):
            return _checked_mesh(config, slices, devices // slices)
    return _checked_mesh(config, choices[0], devices // choices[0])


def _devices_of_a_machine(config: Config) -> int:
    return machines_to_launch(config)[1] or int(os.environ.get("JAX_NUM_CPU_DEVICES") or 1)


def _checked_mesh(config: Config, slices: int, per_slice: int) -> dict[str, int]:
    across, within = network_sizes(config, slices, per_slice)
    shape = {axis: a * b for axis, a, b in zip(MESH_AXES, across, within, strict=True)}
    has_weights = config.load_parameters_path or config.load_full_state_path
    knows_the_model = config.is_resolved or not has_weights
    for phase in read_phases(config):
        with phase.blamed():
            if knows_the_model:
                mesh_shape(phase.config, slices, per_slice)
            microbatches(phase.config, shape)
    return shape
