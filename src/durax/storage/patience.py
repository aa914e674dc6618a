"""How long a request to gs:// is tried again. Work that has a deadline may use most of its time."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from durax.storage.retries import retry_limit

Item = TypeVar("Item")
T = TypeVar("T")

SECONDS_OF_SILENCE = 10  # after which a request counts as stalled, and is made again
SECONDS_WITHOUT_DEADLINE = 30.0
# The rest is left so that the failure arrives with its cause, and not as a bare timeout.
SHARE_OF_TIME_LEFT = 0.8
REQUESTS_AT_ONCE = 32

_deadline: contextvars.ContextVar[float | None] = contextvars.ContextVar("deadline", default=None)


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    """Give this thread's requests a deadline, on the clock of `time.monotonic`."""
    token = _deadline.set(deadline)
    try:
        with retry_limit(deadline=time.monotonic() + seconds()):
            yield
    finally:
        _deadline.reset(token)


def seconds() -> float:
    """For how long a request that begins now may be tried."""
    deadline = _deadline.get()
    if deadline is None:
        return SECONDS_WITHOUT_DEADLINE
    return max(0.01, SHARE_OF_TIME_LEFT * (deadline - time.monotonic()))


def in_parallel(work: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Map requests over threads that share the caller's deadline. An error drops those to come."""
    context = contextvars.copy_context()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(lambda item: context.copy().run(work, item), items))
