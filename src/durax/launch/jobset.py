"""Submitting a plain JobSet to GKE: one Job for each TPU slice, or one for all GPU nodes."""

import posixpath
import shlex
from typing import Any

from durax.config import Config
from durax.launch import gke
from durax.launch.checks import check_launch
from durax.launch.inputs import check_shared_storage
from durax.launch.job import (
    FINAL_EXIT_CODES,
    LOG_ENDING,
    WAIT_FOR_CHILD,
    Submission,
    flags,
    job_name,
    to_yaml,
    train_command,
)
from durax.launch.machines import Machine, TpuSlice
from durax.launch.modules import unpacking_commands

Manifest = dict[str, Any]

_JOB = "worker"
_CONTAINER = "durax"
_SECRET = "durax"
_COORDINATOR_PORT = 6002

# GKE mounts a bucket only in a pod that asks for the gcsfuse sidecar, which idles beside any other
# volume. Its default limits are too low for checkpoints, and 0 lifts them.
_GCSFUSE = {
    "gke-gcsfuse/volumes": "true",
    "gke-gcsfuse/cpu-limit": "0",
    "gke-gcsfuse/memory-limit": "0",
    "gke-gcsfuse/ephemeral-storage-limit": "0",
}

_SCRIPT = """\
{command} &
child=$!
# Only the first SIGTERM is passed on: a second would cut the save short.
trap 'trap "" TERM; kill -TERM "$child"' TERM
{wait_for_child}
{log_ending}
exit "$status"
"""

# A pod that matches no FailJob rule fails its Job by the backoff limit, which restarts the JobSet.
_POD_FAILURE_RULES = [
    # Whatever a process exits with while its node is taken away, the run itself was sound.
    {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {
        "action": "FailJob",
        "onExitCodes": {
            "containerName": _CONTAINER,
            "operator": "In",
            "values": list(FINAL_EXIT_CODES),
        },
    },
]
_JOB_FAILURE_RULES = [
    {"name": "failForGood", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}
]


def prepare(config: Config) -> Submission:
    check_shared_storage(config, gke.volume(config)[1])
    check_launch(config, required=["launch_image", "launch_accelerator"], unused=gke.UNUSED_KEYS)
    gke.warn_if_alerts_stay_here(f"the Secret `{_SECRET}`")
    machine, config = gke.find_machine(config), gke.waiting_for_capacity(config)
    name = job_name(config.run.run_name)
    manifest = _jobset(name, config, machine)
    kubectl = [
        "kubectl",
        *flags({"context": _context(config), "namespace": config.launch.launch_namespace}),
    ]
    pods = f"jobset.sigs.k8s.io/jobset-name={name},batch.kubernetes.io/job-completion-index=0"
    return Submission(
        # Unlike `apply`, this fails on a JobSet that exists, whether it runs or has ended.
        [*kubectl, "create", "-f", "-"],
        to_yaml(manifest),
        next_steps=f"Follow it with: {shlex.join(kubectl)} logs -f -l {pods}\n"
        f"Stop it with: {shlex.join(kubectl)} delete jobset {name} --cascade=foreground",
    )


def _context(config: Config) -> str:
    """The context that `gcloud container clusters get-credentials` makes, or one named outright."""
    launch = config.launch
    place = launch.launch_project, launch.launch_zone, launch.launch_cluster
    return "_".join(("gke", *place)) if all(place) else launch.launch_cluster


def _jobset(name: str, config: Config, machine: Machine) -> Manifest:
    launch = config.launch
    metadata: Manifest = {"name": name}
    if launch.launch_namespace:
        metadata["namespace"] = launch.launch_namespace
    if launch.launch_queue:
        metadata["labels"] = {"kueue.x-k8s.io/queue-name": launch.launch_queue}
    hosts = machine.hosts if isinstance(machine, TpuSlice) else launch.launch_num_nodes
    if isinstance(machine, TpuSlice) and hosts > 1:
        # A slice is a node pool, and all of a Job's pods must land on the same one.
        metadata["annotations"] = {
            "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
        }
    template: Manifest = {"spec": _pod(name, config, machine)}
    if launch.launch_volume_claim:
        template["metadata"] = {"annotations": _GCSFUSE}
    job = {
        "completionMode": "Indexed",
        "completions": hosts,
        "parallelism": hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": _POD_FAILURE_RULES},
        "template": template,
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            "failurePolicy": {
                "maxRestarts": launch.launch_max_restarts,
                # New pods wait for the old ones, which may still be saving.
                "restartStrategy": "BlockingRecreate",
                "rules": _JOB_FAILURE_RULES,
            },
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "replicatedJobs": [
                {"name": _JOB, "replicas": launch.launch_num_slices, "template": {"spec": job}}
            ],
        },
    }


def _pod(name: str, config: Config, machine: Machine) -> Manifest:
    launch = config.launch
    if isinstance(machine, TpuSlice):
        resource, chips = "google.com/tpu", machine.chips // machine.hosts
        selector = {
            "cloud.google.com/gke-tpu-accelerator": machine.family.gke_label,
            "cloud.google.com/gke-tpu-topology": machine.layout,
        }
    else:
        resource, chips = "nvidia.com/gpu", machine.chips
        selector = {"cloud.google.com/gke-accelerator": machine.family.gke_label}
    # The default /dev/shm of 64 MB is too small for NCCL.
    volumes: list[Manifest] = [{"name": "memory", "emptyDir": {"medium": "Memory"}}]
    mounts = [{"name": "memory", "mountPath": "/dev/shm"}]
    claim, mount_path = gke.volume(config)
    if claim:
        volumes.append({"name": "shared", "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": "shared", "mountPath": mount_path})
    if local_folder := gke.local_folder(config):
        # Unlike an emptyDir, the node's own folder outlives the pod.
        on_node = {"path": posixpath.join(launch.launch_local_path, name)}
        volumes.append({"name": "local", "hostPath": on_node | {"type": "DirectoryOrCreate"}})
        mounts.append({"name": "local", "mountPath": local_folder})
    command = "\n".join([*unpacking_commands(config), train_command("durax", config)])
    script = _SCRIPT.format(command=command, wait_for_child=WAIT_FOR_CHILD, log_ending=LOG_ENDING)
    container = {
        "name": _CONTAINER,
        "image": launch.launch_image,
        "imagePullPolicy": "Always",  # or a node would run the build that it first saw of this tag
        "command": ["bash", "-c", script],
        # Tokens stay out of the manifest: the keys of this Secret, if it exists, become variables.
        "envFrom": [{"secretRef": {"name": _SECRET, "optional": True}}],
        "resources": {"limits": {resource: chips}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }
    if isinstance(machine, TpuSlice):
        # GKE itself tells TPU hosts about each other. These are the ports of libtpu.
        container["ports"] = [{"containerPort": 8471}, {"containerPort": 8080}]
    else:
        container["env"] = _rendezvous(name, launch.launch_num_nodes)
    pod: Manifest = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": launch.launch_grace_seconds,
        "nodeSelector": selector,
        "tolerations": [{"key": resource, "operator": "Exists"}],
        "containers": [container],
        "volumes": volumes,
    }
    if machine.name.startswith("gb"):  # GKE keeps pods off Arm nodes unless they ask
        pod["tolerations"].append({"key": "kubernetes.io/arch", "operator": "Exists"})
    if launch.launch_service_account:
        pod["serviceAccountName"] = launch.launch_service_account
    elif launch.launch_num_slices > 1:
        # Faster between slices, but such a pod has its node's identity, not a service account's.
        pod |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    return pod


def _rendezvous(name: str, nodes: int) -> list[Manifest]:
    rank = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    return [
        {"name": "JAX_COORDINATOR_ADDRESS", "value": f"{name}-{_JOB}-0-0.{name}"},
        {"name": "JAX_COORDINATOR_PORT", "value": str(_COORDINATOR_PORT)},
        {"name": "NNODES", "value": str(nodes)},
        {"name": "NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": rank}}},
    ]
