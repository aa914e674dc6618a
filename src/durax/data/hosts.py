"""The processes that prepare data together, described without JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Hosts(NamedTuple):
    """`together` is as in `parallel.hosts`: a DuraxError on one host is raised on all."""

    rank: int = 0
    size: int = 1
    together: Callable[[str, Callable[[], Any]], list[Any]] = lambda name, work: [work()]

    def each(self, name: str, work: Callable[[], T]) -> T:
        """Like `together`, but each host keeps its own result, which may be any object."""
        own: list[T] = []
        self.together(name, lambda: own.append(work()))
        return own[0]

    def leader_first(self, name: str, work: Callable[[], T]) -> T:
        """The others follow host 0, so that they find what it has saved."""
        first = self.each(f"{name} on host 0", lambda: [] if self.rank else [work()])
        return self.each(name, lambda: first[0] if first else work())


ALONE = Hosts()
