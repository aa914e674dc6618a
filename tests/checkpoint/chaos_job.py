"""One attempt of the chaos test: the real command's processes, and what they print."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

import durax
from durax import storage
from tests.helpers import start_job

SECONDS_WITHOUT_AN_EVENT = 600


def require(holds: object, problem: str) -> None:
    if not holds:
        print(problem, file=sys.stderr, flush=True)
        sys.exit(1)


class HangsWhenTold(durax.Callback):
    def on_step_end(self, trainer: "durax.Trainer", status: "durax.Status") -> None:
        if os.path.exists(
            order := f"{trainer.config.local_checkpoint_directory}.hang-{os.getpid()}"
        ):
            os.unlink(order)
            threading.Event().wait()


class DiesOnceCopied(durax.Callback):
    """Process 0 is killed after the step DIES_AFTER_STEP, once a local save has been copied."""

    def on_step_end(self, trainer: "durax.Trainer", status: "durax.Status") -> None:
        if (trainer.process_index, str(status.step)) == (0, os.environ.get("DIES_AFTER_STEP")):
            while "local_copy" not in Path(trainer.run_dir, "events.jsonl").read_text():
                time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGKILL)


class Job:
    def __init__(self, arguments: list[str], processes: int, run_dir: str, local: Path) -> None:
        self.processes = start_job("train", *arguments, processes=processes)
        self._run_dir, self._local = run_dir, local
        self._events, self._news = storage.stat(f"{run_dir}/events.jsonl"), time.time()
        self._lines: list[str] = []
        self._readers = [
            threading.Thread(target=self._read, args=(process.stderr,), daemon=True)
            for process in self.processes
        ]
        for reader in self._readers:
            reader.start()

    @property
    def log(self) -> str:
        return "".join(self._lines)

    def runs_until(self, condition: Callable[[], bool]) -> bool:
        """Wait for the condition. False if a process exits first."""
        while not condition():
            if any(process.poll() is not None for process in self.processes):
                return False
            self._pause()
        return True

    def hang(self, rank: int) -> None:
        Path(f"{self._local}.hang-{self.processes[rank].pid}").touch()

    def require_exit(self, expected: list[set[int]]) -> list[int]:
        while any(reader.is_alive() for reader in self._readers):
            self._pause()
        codes = [process.wait() for process in self.processes]
        problem = f"{self.log}\n{self._run_dir} exited with {codes}, not {expected}"
        require(all(map(set.__contains__, expected, codes)), problem)
        return codes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self.processes:
            process.kill()

    def _pause(self) -> None:
        time.sleep(0.02 if storage.local_path(self._run_dir) else 0.2)
        if (events := storage.stat(f"{self._run_dir}/events.jsonl")) != self._events:
            self._events, self._news = events, time.time()
        if time.time() - self._news > SECONDS_WITHOUT_AN_EVENT:
            require(False, f"{self.log}\n{self._run_dir} hangs")

    def _read(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._lines.append(line)
