"""Submitting through XPK, which writes the JobSet itself."""

import shlex

from durax.config import Config
from durax.launch import gke
from durax.launch.checks import check_launch
from durax.launch.inputs import check_shared_storage
from durax.launch.job import Submission, flags, job_name, quote, train_arguments
from durax.launch.machines import GpuNode, Machine
from durax.launch.modules import unpacking_commands

UNKNOWN_TO_XPK = ("v5litepod-1", "v5litepod-4", "gb300-4")
_QUEUE = "multislice-queue"
_SECRETS_FILE = "durax.env"

# Google's values for A3 High machines. The bindings keep each network card near its CPUs.
_TCPX = {
    "NCCL_SOCKET_IFNAME": "eth0",
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_CROSS_NIC": "0",
    "NCCL_NET_GDR_LEVEL": "PIX",
    "NCCL_P2P_PXN_LEVEL": "0",
    "NCCL_NSOCKS_PERTHREAD": "4",
    "NCCL_SOCKET_NTHREADS": "1",
    "NCCL_BUFFSIZE": "4194304",
    "NCCL_DYNAMIC_CHUNK_SIZE": "524288",
    "NCCL_P2P_NET_CHUNKSIZE": "524288",
    "NCCL_P2P_PCI_CHUNKSIZE": "524288",
    "NCCL_P2P_NVL_CHUNKSIZE": "1048576",
    "NCCL_GPUDIRECTTCPX_CTRL_DEV": "eth0",
    "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME": "eth1,eth2,eth3,eth4",
    "NCCL_GPUDIRECTTCPX_UNIX_CLIENT_PREFIX": "/tmp",  # where XPK mounts the daemon's sockets
    "NCCL_GPUDIRECTTCPX_FORCE_ACK": "0",
    "NCCL_GPUDIRECTTCPX_PROGRAM_FLOW_STEERING_WAIT_MICROS": "1000000",
    "NCCL_GPUDIRECTTCPX_TX_BINDINGS": (
        "eth1:8-21,112-125;eth2:8-21,112-125;eth3:60-73,164-177;eth4:60-73,164-177"
    ),
    "NCCL_GPUDIRECTTCPX_RX_BINDINGS": (
        "eth1:22-35,126-139;eth2:22-35,126-139;eth3:74-87,178-191;eth4:74-87,178-191"
    ),
}

# XPK attaches a fast network to GPU nodes, but doesn't set NCCL up for it. The later two kinds
# come with a script on each node, which has the values for the version installed there.
_GPUDIRECT_SET_UP = {
    "tcpx": [f"export {' '.join(f'{name}={quote(value)}' for name, value in _TCPX.items())}"],
    "tcpxo": [
        "export NCCL_LIB_DIR=/usr/local/nvidia/lib64",
        "source /usr/local/nvidia/lib64/nccl-env-profile.sh",
    ],
    "rdma": [
        "export LD_LIBRARY_PATH=/usr/local/gib/lib64:$LD_LIBRARY_PATH",
        "source /usr/local/gib/scripts/set_nccl_env.sh",
    ],
}


def prepare(config: Config) -> Submission:
    check_shared_storage(config, gke.volume(config)[1])
    check_launch(
        config,
        required=["launch_cluster", "launch_image", "launch_accelerator"],
        unused=["launch_service_account", *gke.UNUSED_KEYS],
    )
    machine = gke.find_machine(config)
    if machine.name in UNKNOWN_TO_XPK:
        problem = "XPK doesn't offer these machines. Use `durax launch jobset`"
        raise config.error(problem, "launch_accelerator")
    if config.launch.launch_queue not in ("", _QUEUE):
        problem = f"XPK has one queue in a namespace, {_QUEUE}. Use `durax launch jobset`"
        raise config.error(problem, "launch_queue")
    gke.warn_if_alerts_stay_here(f"{_SECRETS_FILE} in launch_volume_claim")
    config = gke.waiting_for_capacity(config)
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
        {"device-type": machine.name, "num-nodes": launch.launch_num_nodes}
        if isinstance(machine, GpuNode)
        else {"tpu-type": machine.name, "num-slices": launch.launch_num_slices}
    )
    workload = flags(
        {
            "workload": name,
            **size,
            "docker-image": launch.launch_image,
            "storage": gke.volume(config)[0],
            "max-restarts": launch.launch_max_restarts,
            "termination-grace-period-seconds": launch.launch_grace_seconds,
            "ramdisk-directory": _ramdisk(config, machine),
            "command": _command(config, machine),
        }
    )
    return Submission(
        ["xpk", "workload", "create", *cluster, *workload],
        next_steps=f"Follow it with: xpk workload list {shlex.join(cluster)}\n"
        f"Stop it with: xpk workload delete {shlex.join(cluster)} --workload={name}",
    )


def _command(config: Config, machine: Machine) -> str:
    network = []
    if isinstance(machine, GpuNode) and config.launch.launch_num_nodes > 1:
        network = _GPUDIRECT_SET_UP.get(machine.family.gpudirect, [])
    secrets = []
    if mount := gke.volume(config)[1]:  # XPK can't refer to a Secret
        file = f"{mount}/{_SECRETS_FILE}"
        secrets = [f"if [ -f {file} ]; then set -a; . {file}; set +a; fi"]
    # XPK signals only the subshell that it starts, so Durax has to take that one's place.
    train = " ".join(["exec durax train", *train_arguments(config)])
    return "; ".join([*network, *secrets, *unpacking_commands(config), train])


def _ramdisk(config: Config, machine: Machine) -> str:
    folder = gke.local_folder(config)
    if folder and isinstance(machine, GpuNode):
        problem = (
            "XPK mounts no folder of a GPU node, so a restart would find no checkpoint there. "
            "Remove the setting, or use `durax launch jobset`"
        )
        raise config.error(problem, "local_checkpoint_directory")
    return folder.removeprefix("/")  # XPK puts the slash back
