"""What any one process may learn, and all have to act on at the same step."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from durax.parallel import hosts


class Flags(NamedTuple):
    signal: int = 0
    stop_requested: int = 0
    failed: int = 0  # the exit code of a fault outside the weights, after which the run saves
    # A process sends each of the rest once, and it stays set until it is taken.
    timed_save: int = 0
    timed_backup: int = 0
    save_requested: int = 0
    evaluation_requested: int = 0
    compare_hosts: int = 0


class Requests:
    """What a program has asked of this process's trainer, from any thread."""

    def __init__(self) -> None:
        self.stop, self.save = threading.Event(), threading.Event()
        self.evaluation = threading.Event()

    def take_save_and_evaluation(self) -> tuple[bool, bool]:
        return _take(self.save), _take(self.evaluation)


def _take(request: threading.Event) -> bool:
    if is_set := request.is_set():
        request.clear()
    return is_set


class StopFlags:
    """Every process makes the same calls, and then holds the same `agreed` flags."""

    def __init__(self, mesh: Mesh, own_flags: Callable[[], Flags]) -> None:
        self.agreed = Flags()
        self._ballot, self._own_flags = hosts.Ballot(mesh), own_flags
        self._in_flight: Callable[[], list[int]] | None = None

    def reset(self) -> None:
        """Forget why the last fit ended. A save or an evaluation that fell due stays due."""
        self.agreed = self.agreed._replace(signal=0, stop_requested=0, failed=0)
        self._in_flight = None
        self.exchange_now()

    def exchange(self) -> Flags:
        """Send our flags and take in those of the exchange before, so that nothing waits."""
        if jax.process_count() == 1:
            return self.exchange_now()
        earlier, self._in_flight = self._in_flight, self._ballot.cast(self._own_flags())
        return self._add(earlier()) if earlier else self.agreed

    def exchange_now(self) -> Flags:
        if self._in_flight:
            self._add(self._in_flight())
            self._in_flight = None
        return self._add(self._ballot.cast(self._own_flags())())

    def wait_for(self, work: futures.Future[Any]) -> bool:
        """Whether every process's `work` ended before any had a signal. Uses no device."""
        while True:
            futures.wait([work], timeout=0.2)
            answers = hosts.gather("compilation", [work.done(), self._own_flags()])
            for _, flags in answers:
                self._add(flags)
            if self.agreed.signal or all(is_done for is_done, _ in answers):
                return not self.agreed.signal

    def take(self, name: str) -> bool:
        """Whether this flag was set. It no longer is."""
        is_set = bool(getattr(self.agreed, name))
        self.agreed = self.agreed._replace(**{name: 0})
        return is_set

    def _add(self, flags: Sequence[int]) -> Flags:
        self.agreed = Flags(*map(max, self.agreed, flags))
        return self.agreed
