"""What `durax launch ray` checks, and what it gives the workers."""

import contextlib
import os
import signal
import uuid
from typing import Any

from durax import extras, storage
from durax.config import Config
from durax.config.settings import DEFAULT
from durax.launch.checks import check_launch, trainable_sizes
from durax.launch.job import train_command
from durax.launch.machines import machines_to_launch
from durax.launch.modules import plugin_files
from durax.launch.ray.agent import Surroundings
from durax.parallel import ray_cluster, signals

_UNUSED_KEYS = """
    launch_cluster launch_project launch_zone launch_image launch_namespace launch_service_account
    launch_volume_claim launch_partition launch_time_limit launch_queue launch_spot
    launch_spare_nodes
""".split()
# Settings travel with the job. Credentials, and the choice of a platform, are each node's own.
_SENT_VARIABLES = ("DURAX_", "JAX_", "XLA_", "LIBTPU_", "NCCL_")


def describe(config: Config) -> str:
    """For a dry run, which needs no cluster."""
    _, sizes = _checked(config)
    is_local = ray_cluster.is_local(config.data.ray_address)
    cluster = "a new Ray cluster on this machine" if is_local else "the Ray cluster at ray_address"
    return (
        f"# On {cluster}, with as many of these machines as there are: "
        f"{' or '.join(map(str, sizes))}.\n# Each of their hosts runs:\n"
        f"{train_command('durax', config)}\n"
    )


def launch(config: Config) -> int:
    """Stays until the run ends, and returns its exit code."""
    # Or Ray would keep a broken connection to itself for a second or two, in hope of its cause.
    os.environ.setdefault("RAY_timeout_ms_task_wait_for_death_info", "0")
    extras.require("ray", "ray", "launch ray")
    with ray_cluster.joined(config.data.ray_address):
        from durax.launch.ray.driver import Driver
        from durax.launch.ray.nodes import Nodes, with_accelerator

        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's own handler would exit with 15
        resolved, sizes = _checked(with_accelerator(config))
        job: dict[str, Any] = {"config": _for_workers(config, resolved), "mark": None}
        if config.launch.launch_check_storage:
            job["mark"] = _mark_folder(resolved.run_dir)
        nodes = Nodes(resolved, _surroundings(config), job)
        with signals.caught(), contextlib.closing(nodes):
            return Driver(resolved, nodes, sizes).run()


def _checked(config: Config) -> tuple[Config, list[int]]:
    """The resolved config, and the numbers of machines that it can train on."""
    if config.launch.launch_min_nodes > machines_to_launch(config)[0]:
        problem = "the fewest machines to train on can't exceed the most"
        raise config.error(problem, "launch_min_nodes", "launch_num_nodes", "launch_num_slices")
    if config.run.skip_jax_distributed_system and machines_to_launch(config) != (1, 0):
        raise config.error("each worker would train alone", "skip_jax_distributed_system")
    resolved = check_launch(config, required=[], unused=_UNUSED_KEYS, shares_disks=True)
    return resolved, trainable_sizes(resolved, config.launch.launch_min_nodes or 1)


def _for_workers(config: Config, resolved: Config) -> Config:
    """Each attempt resolves the config again, from what the run has stored by then."""
    if config.is_default("jax_cache_dir") and not ray_cluster.is_local(config.data.ray_address):
        # A spare has compiled nothing, and only process 0 stores its programs.
        shared = os.path.join(os.path.dirname(resolved.run_dir), "jax_cache")
        config = config.updated({"jax_cache_dir": shared}, DEFAULT)
    return config.portable()


def _mark_folder(run_dir: str) -> tuple[str, bytes]:
    """A file that each node has to find. On a disk of its own, a spare would start at step 0."""
    storage.make_folder(run_dir)
    if not (mark := storage.read_or_none(location := f"{run_dir}/.shared")):
        storage.write_atomically(location, mark := uuid.uuid4().hex.encode())
    return location, mark


def _surroundings(config: Config) -> Surroundings:
    variables = {
        name: text for name, text in os.environ.items() if name.startswith(_SENT_VARIABLES)
    }
    variables.pop("JAX_PLATFORMS", None)
    files = plugin_files(config) if config.launch.launch_send_plugins else {}
    modules = [
        (str(path.absolute()).removesuffix(name), name, path.read_bytes())
        for name, path in files.items()
    ]
    return Surroundings(os.getcwd(), variables, modules)
