"""A real Ray cluster on loopback whose nodes can be killed and frozen, and a job on it."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import tenacity

from durax.logging.json_lines import read_json_lines
from durax.parallel import ray_cluster
from tests.helpers import ROOT, start_durax

DEADLINE = 400


class Cluster:
    """A head that trains nothing, and nodes with names of their own."""

    def __init__(self, nodes):
        from ray import cluster_utils

        self._cluster = cluster_utils.Cluster()
        self._nodes, self._frozen, self._numbers = {}, {}, itertools.count(1)
        self._nodes["head"] = self._start(num_cpus=0)
        self.address = self._cluster.address
        for _ in range(nodes):
            self.add()

    @property
    def names(self):
        """A node that wakes after Ray has declared it dead ends itself."""
        running = [name for name, node in self._nodes.items() if node.remaining_processes_alive()]
        return [name for name in running if name != "head" and name not in self._frozen]

    def add(self, variables=(), **options):
        name = f"node-{next(self._numbers)}"
        with mock.patch.dict(os.environ, variables, NODE_NAME=name):
            self._nodes[name] = self._start(node_name=name, **options)
        return name

    # A raylet gives its helpers a fixed few seconds to start, which a busy machine may miss.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_message(match=".*timed out during startup"),
        stop=tenacity.stop_after_attempt(5),
    )
    def _start(self, **options):
        return self._cluster.add_node(**options)

    def processes(self, name):
        started = itertools.chain(*self._nodes[name].all_processes.values())
        return [each for info in started for each in family(info.process.pid)]

    def workers(self, name):
        """The one that trains, if there is one, and then the standby."""
        return workers_among(self.processes(name))

    def kill(self, name):
        """All of it at once, as when its power fails."""
        processes = self._frozen.pop(name, []) + self.processes(name)
        send(processes, signal.SIGSTOP)
        send(processes, signal.SIGKILL)
        self._nodes.pop(name).kill_all_processes(check_alive=False, wait=True)

    def freeze(self, name):
        self._frozen[name] = self.processes(name)
        send(self._frozen[name], signal.SIGSTOP)

    def thaw(self, name):
        send(self._frozen.pop(name), signal.SIGCONT)

    def close(self):
        for name in reversed(list(self._nodes)):
            self.kill(name)


@contextlib.contextmanager
def kept_home():
    """Whatever Durax's own precautions do, a head that finds this file asks no metadata host."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, since it holds sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        # Ray would let every other program on this machine go before its workers.
        with mock.patch.dict(os.environ, variables, RAY_worker_niceness="0", JAX_PLATFORMS="cpu"):
            yield


@contextlib.contextmanager
def running_cluster(nodes):
    with (
        kept_home(),
        ray_cluster.within_this_machine(),
        contextlib.closing(Cluster(nodes)) as cluster,
    ):
        yield cluster


class Launch:
    """`durax launch ray` as a process. Leaving the block kills it."""

    def __init__(self, run_dir, *arguments, cwd=ROOT, **options):
        self.run_dir, self.log = Path(run_dir), ""
        options["stderr"] = subprocess.STDOUT
        self.process = start_durax("launch", "ray", *arguments, cwd=cwd, **options)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    @property
    def teams(self):
        """Each attempt's nodes, by rank."""
        return [names.split(", ") for names in re.findall(r"training on .* nodes: (.*)", self.log)]

    def events(self, kind):
        events = read_json_lines(str(self.run_dir / "events.jsonl"))
        return [event for event in events if event["event_type"] == kind]

    def until(self, condition):
        deadline = time.monotonic() + DEADLINE
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)
        return result

    def recovery_after(self, fault):
        """Call `fault`, and wait for the event that follows."""
        earlier = len(self.events("recovery"))
        fault()
        return self.until(lambda: self.events("recovery")[earlier:])[0]

    def finish(self, code=0):
        self._reader.join(DEADLINE)
        assert not self._reader.is_alive() and self.process.wait() == code, self.log

    def _read(self):
        for line in self.process.stdout:
            self.log += line


def family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [parent := psutil.Process(pid), *parent.children(recursive=True)]
    return []


def workers_among(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "durax worker" in " ".join(process.cmdline()):
                found.append((process.create_time(), process.pid, process))
    return [process for *_, process in sorted(found)]


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
