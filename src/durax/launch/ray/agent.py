"""The actor on each node. It runs `durax worker` processes, and passes on all that they say."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent import futures
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from durax import background

News = tuple[int, dict[str, Any]]  # a worker's number, and what has become known of it
_SECONDS_BETWEEN_REPORTS = 1.0


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What the workers take over from the driver's process."""

    folder: str
    variables: dict[str, str]
    modules: list[tuple[str, str, bytes]]  # each one's folder, its path in there, and its source


class Agent:
    def __init__(self) -> None:
        self._news: queue.Queue[News] = queue.Queue()
        self._workers: dict[int, tuple[subprocess.Popen[str], Connection]] = {}

    def start(self, number: int, surroundings: Surroundings) -> None:
        variables = os.environ | surroundings.variables
        variables.pop("OMP_NUM_THREADS", None)  # Ray's limit for an actor; a worker has the node
        path = [*self._module_folders(surroundings), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        channel, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                # With -P, an older module in the working folder can't hide one that was sent.
                [sys.executable, "-P", "-u", "-m", "durax", "worker", str(theirs.fileno())],
                cwd=surroundings.folder if os.path.isdir(surroundings.folder) else None,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that what it starts can be ended with it
            )
        self._workers[number] = process, channel
        background.submit("worker", self._follow, number, process, channel)

    def send(self, number: int, message: Any) -> None:
        with contextlib.suppress(KeyError, OSError):  # it has ended, which the news will tell
            self._workers[number][1].send(message)

    def signal(self, number: int, signal_number: int) -> None:
        with contextlib.suppress(KeyError):
            process, _ = self._workers[number]
            if signal_number == signal.SIGKILL and process.poll() is None:
                self._news.put((number, {"was_killed": True}))
            process.send_signal(signal_number)

    def news(self) -> tuple[list[News], bool]:
        """What has happened, or nothing after a moment; and whether the oldest worker is frozen."""
        import psutil

        news, is_frozen = [], False
        with contextlib.suppress(queue.Empty):
            news.append(self._news.get(timeout=_SECONDS_BETWEEN_REPORTS))
            while True:
                news.append(self._news.get_nowait())
        for process, _ in list(self._workers.values())[:1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                is_frozen = psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
        return news, is_frozen

    @functools.cached_property
    def _copies(self) -> "tempfile.TemporaryDirectory[str]":
        """Made only when needed, since Ray ends an actor without its clean-up."""
        return tempfile.TemporaryDirectory(prefix="durax-")

    def _module_folders(self, surroundings: Surroundings) -> list[str]:
        """The originals where this node has them, since they may read the files beside them."""
        modules = surroundings.modules
        with contextlib.suppress(OSError):
            if all(Path(folder, name).read_bytes() == text for folder, name, text in modules):
                return list(dict.fromkeys(folder for folder, _, _ in modules))
        for _, name, text in modules:
            if not (copy := Path(self._copies.name, name)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(text)
        return [self._copies.name]

    def _follow(self, number: int, process: "subprocess.Popen[str]", channel: Connection) -> None:
        def pass_on(items: Iterable[Any], as_news: Callable[[Any], dict[str, Any]]) -> None:
            with contextlib.suppress(EOFError, OSError):
                for item in items:
                    self._news.put((number, as_news(item)))

        readers = [
            background.submit("reports", pass_on, iter(channel.recv, None), dict),
            background.submit("stdout", pass_on, process.stdout, lambda line: {"stdout": line}),
            background.submit("stderr", pass_on, process.stderr, lambda line: {"stderr": line}),
        ]
        code = process.wait()
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        futures.wait(readers, _SECONDS_BETWEEN_REPORTS)
        del self._workers[number]
        self._news.put((number, {"exit_code": 128 - code if code < 0 else code}))
