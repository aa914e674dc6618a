"""Times two trainers at once, by giving each the whole machine for a tenth of a second in turn.

A shared machine's speed drifts from one second to the next. This way both meet the same drift.
Only pairs agree with runs made alone: beside two others, PyTorch's steps took a quarter longer.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

TURN_SECONDS = 0.1
WARM_UP_STEPS = 2
FEWEST_STEPS = 3

# Given an empty folder, a command that adds a line to its metrics.jsonl after each step, for ever.
Command = Callable[[Path], Sequence[Any]]


@dataclasses.dataclass
class Timed:
    seconds: list[float]  # of each step, without the other's turns
    metrics: list[dict[str, Any]]  # from the last step of the warm-up on
    peak_gb: float

    @property
    def step(self) -> float:
        return statistics.median(self.seconds)


class _Contestant:
    def __init__(self, command: Command, folder: Path) -> None:
        self._metrics, self._log = folder / "metrics.jsonl", folder / "log"
        self._metrics.touch()
        with self._log.open("w") as log:
            words = [str(word) for word in command(folder)]
            self.process = subprocess.Popen(words, stdout=log, stderr=log)
        self.clock = 0.0
        self.step_ends: dict[int, float] = {}

    def take_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        started = time.time()
        time.sleep(TURN_SECONDS)
        self.process.send_signal(signal.SIGSTOP)
        stopped = time.time()
        if self.process.poll() is not None:
            sys.exit(f"{self.process.args!r} ended:\n{self._log.read_text()[-3000:]}")
        steps = self._metrics.read_bytes().count(b"\n")
        if steps >= WARM_UP_STEPS:
            self.step_ends.setdefault(steps, self.clock + self._metrics.stat().st_mtime - started)
        self.clock += stopped - started

    def finish(self) -> Timed:
        os.kill(self.process.pid, signal.SIGKILL)
        _, _, usage = os.wait4(self.process.pid, 0)
        # Several short steps may end in one turn.
        pairs = itertools.pairwise(self.step_ends.items())
        seconds = [(end - start) / (last - first) for (first, start), (last, end) in pairs]
        lines = self._metrics.read_text().splitlines()[WARM_UP_STEPS - 1 : max(self.step_ends)]
        return Timed(seconds, [json.loads(line) for line in lines], usage.ru_maxrss * 1024 / 1e9)


@contextlib.contextmanager
def _warmed_up(command: Command) -> Iterator[_Contestant]:
    with tempfile.TemporaryDirectory() as folder:
        contestant = _Contestant(command, Path(folder))
        try:
            while not contestant.step_ends:
                contestant.take_turn()
            yield contestant
        finally:
            contestant.process.kill()


def take_turns(first: Command, second: Command, seconds: float = 15) -> list[Timed]:
    """Warm each up alone. Then each gets at least `seconds`, and the slower a few steps."""
    with contextlib.ExitStack() as stack:
        contestants = [stack.enter_context(_warmed_up(command)) for command in (first, second)]
        until = contestants[0].clock + seconds
        while contestants[0].clock < until or any(
            len(contestant.step_ends) <= FEWEST_STEPS for contestant in contestants
        ):
            for contestant in contestants:
                contestant.take_turn()
        return [contestant.finish() for contestant in contestants]
