"""What any one process may learn, and all have to act on at the same step."""

from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from durax.parallel import hosts


class Votes(NamedTuple):
    signal: int = 0
    stop_requested: int = 0
    failed: int = 0  # the exit code of a fault outside the weights, after which the run saves
    timed_save: int = 0
    timed_backup: int = 0


class Agreement:
    """Every process makes the same calls, and then holds the same `votes`."""

    def __init__(self, mesh: Mesh, own_votes: Callable[[], Votes]) -> None:
        self.votes = Votes()
        self._ballot, self._own_votes = hosts.Ballot(mesh), own_votes
        self._uncounted: Callable[[], list[int]] | None = None

    def start_afresh(self) -> None:
        """Forget why the last fit ended. A timer that fell due stays due."""
        self.votes = self.votes._replace(signal=0, stop_requested=0, failed=0)
        self._uncounted = None
        self.exchange_now()

    def exchange(self) -> Votes:
        """Vote, and count the vote before this one, so that nothing waits for the devices."""
        if jax.process_count() == 1:
            return self.exchange_now()
        earlier, self._uncounted = self._uncounted, self._ballot.cast(self._own_votes())
        return self._add(earlier()) if earlier else self.votes

    def exchange_now(self) -> Votes:
        if self._uncounted:
            self._add(self._uncounted())
            self._uncounted = None
        return self._add(self._ballot.cast(self._own_votes())())

    def wait_for(self, work: futures.Future[Any]) -> bool:
        """Whether every process's `work` ended before any had a signal. Uses no device."""
        while True:
            futures.wait([work], timeout=0.2)
            answers = hosts.gather("compilation", [work.done(), self._own_votes()])
            for _, votes in answers:
                self._add(votes)
            if self.votes.signal or all(is_done for is_done, _ in answers):
                return not self.votes.signal

    def take_timers(self) -> tuple[int, int]:
        timers = self.votes.timed_save, self.votes.timed_backup
        self.votes = self.votes._replace(timed_save=0, timed_backup=0)
        return timers

    def _add(self, votes: Any) -> Votes:
        self.votes = Votes(*map(max, self.votes, votes))
        return self.votes
