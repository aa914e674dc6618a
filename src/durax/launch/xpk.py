"""Submitting through XPK, which writes the JobSet itself."""

import shlex

from durax.config import Config
from durax.launch import gke
from durax.launch.command import train_arguments
from durax.launch.submission import Submission, check_settings, flags, job_name


def prepare(config: Config) -> Submission:
    check_settings(
        config,
        required=["launch_cluster", "launch_image", "launch_accelerator"],
        unused=["launch_service_account", *gke.UNUSED_KEYS],
    )
    machines = gke.find_machines(config)
    gke.check_storage(config)
    gke.warn_if_indivisible(config, machines)
    launch = config.launch
    name = job_name(config.run.run_name)
    cluster = flags(
        {
            "cluster": launch.launch_cluster,
            "project": launch.launch_project,
            "zone": launch.launch_zone,
            "namespace": launch.launch_namespace,
        }
    )
    size = (
        {"tpu-type": machines.xpk_name, "num-slices": machines.slices}
        if machines.is_tpu
        else {"device-type": machines.xpk_name, "num-nodes": machines.hosts}
    )
    workload = flags(
        {
            "workload": name,
            **size,
            "docker-image": launch.launch_image,
            "storage": gke.volume(config)[0],
            "max-restarts": launch.launch_max_restarts,
            "termination-grace-period-seconds": launch.launch_grace_seconds,
            # XPK signals only the subshell that it starts, so Durax has to take that one's place.
            "command": " ".join(["exec durax train", *train_arguments(config)]),
        }
    )
    return Submission(
        ["xpk", "workload", "create", *cluster, *workload],
        next_steps=f"Follow it with: xpk workload list {shlex.join(cluster)}\n"
        f"Stop it with: xpk workload delete {shlex.join(cluster)} --workload={name}",
    )
