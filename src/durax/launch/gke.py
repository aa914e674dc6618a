"""What XPK and a plain JobSet share: GKE's machines, a pod's storage, and the wait for nodes."""

import logging
import os
import re

from durax.config import Config, default_values
from durax.launch.checks import FOLDER, SLURM_KEYS
from durax.launch.machines import GpuNode, Machine, machine_named

logger = logging.getLogger(__name__)

UNUSED_KEYS = (*SLURM_KEYS, "launch_spot")
_JOIN_TIMEOUT = "jax_distributed_initialization_timeout"
_WEEK_SECONDS = 7 * 24 * 3600


def find_machine(config: Config) -> Machine:
    machine = machine_named(config, "launch_accelerator")
    if isinstance(machine, GpuNode):
        if machine.chips not in machine.family.gke_counts:
            raise config.error("GKE has no such node. See docs/launch.md", "launch_accelerator")
    elif config.launch.launch_num_slices > 1 and machine.hosts == 1:
        problem = "GKE joins only slices of several hosts. Take a larger slice"
        raise config.error(problem, "launch_num_slices", "launch_accelerator")
    return machine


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


def waiting_for_capacity(config: Config) -> Config:
    """The first pods wait for the rest to get nodes. Timing out would use up the restarts."""
    # A run's config.yml spells the default out, so only another value is a choice.
    if getattr(config, _JOIN_TIMEOUT) != default_values()[_JOIN_TIMEOUT]:
        return config
    return config.updated({_JOIN_TIMEOUT: _WEEK_SECONDS}, "the launch")


def warn_if_alerts_stay_here(place: str) -> None:
    if os.environ.get("DURAX_ALERTS"):
        logger.warning("DURAX_ALERTS is a secret and isn't sent. The job reads it from %s", place)
