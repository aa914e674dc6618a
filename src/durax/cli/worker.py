"""A process of `durax launch ray`. It stands by with JAX imported, and then trains one attempt."""

import argparse
import contextlib
import gc
import json
import os
import queue
import signal
import socket
import time
from multiprocessing.connection import Connection
from typing import Any

from durax import background, storage
from durax.config import Config
from durax.logging import alerts
from durax.parallel import jax_internals, signals

_SECONDS_FOR_THE_COORDINATOR = 10.0


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("channel", type=int, help="the file descriptor that leads to its agent")
    channel = Connection(parser.parse_args(arguments).channel)
    os.set_inheritable(channel.fileno(), False)
    signals.exit_unless_caught()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)  # Ray blocks SIGINT
    orders: queue.Queue[Any] = queue.Queue()
    background.submit("orders", _take_orders, channel, orders)

    job = orders.get()
    if job["mark"]:
        _check_folder(job["config"], *job["mark"])

    from durax.train.attempt import train_attempt

    alerts.check_addresses()  # which imports Apprise now, instead of after a fault
    jax_internals.bind_cpu_collectives(job["address"])
    gc.freeze()  # or the collector would go through all those modules while the step is traced
    # Held until now, so that the port is still free however long this process stands by.
    with socket.socket(socket.AF_INET6 if ":" in job["address"] else socket.AF_INET) as reserved:
        reserved.bind((job["address"], 0))
        channel.send({"port": reserved.getsockname()[1]})
        assignment = orders.get()
    _prepare_to_join(assignment)
    train_attempt(job["config"], assignment["seconds_between_faults"], orders.get, channel.send)
    return 0


def _take_orders(channel: Connection, orders: "queue.Queue[Any]") -> None:
    """The channel closes when the agent dies, as it does with the driver, its node or the head."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            orders.put(channel.recv())
    os.killpg(os.getpid(), signal.SIGKILL)


def _check_folder(config: Config, location: str, mark: bytes) -> None:
    if storage.read_or_none(location) != mark:
        problem = "this node doesn't see the launch's folder. Use a bucket or a shared file system"
        raise config.error(problem, "base_output_directory")


def _prepare_to_join(assignment: dict[str, Any]) -> None:
    """Set the variables that any launcher would."""
    (host, port), recovery = assignment["coordinator"], assignment["recovery"]
    if "seconds" in recovery:
        recovery["since"] = time.time() - recovery.pop("seconds")  # by this host's clock
    for name in "MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID":
        os.environ.pop(name, None)  # they describe the cluster as it was made
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    os.environ.update(
        {name: str(value) for name, value in assignment["variables"].items()},
        JAX_COORDINATOR_ADDRESS=address,
        JAX_COORDINATOR_BIND_ADDRESS=address,
        DURAX_RECOVERY=json.dumps(recovery),
    )
    # A process that came before the coordinator would wait a second for its next try.
    deadline = time.monotonic() + _SECONDS_FOR_THE_COORDINATOR
    while assignment["variables"]["NODE_RANK"] > 0 and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
            return
        time.sleep(0.02)
