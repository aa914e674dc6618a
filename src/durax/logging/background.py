"""A bounded queue with a worker thread, so that an observer can't slow or stop the run."""

import atexit
import collections
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

FLUSH_SECONDS = 5.0
# For all queues together. A Spot pod has about 15 s after its signal, most of them for the save.
SECONDS_AFTER_SIGNAL = 3.0
SHORTEST_BACKOFF_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 30.0

_queues: "weakref.WeakSet[BackgroundQueue[Any]]" = weakref.WeakSet()


def hurry_to_exit() -> None:
    """After a signal: every queue sends what it has, and none is waited for beyond one deadline."""
    deadline = time.monotonic() + SECONDS_AFTER_SIGNAL
    for queue in list(_queues):
        queue.exit_deadline = deadline
        queue.hurry()


def stay() -> None:
    """Undo `hurry_to_exit`, in a process that trains on after all."""
    for queue in list(_queues):
        queue.exit_deadline = None


class BackgroundQueue(Generic[Item]):
    """Hands items to `deliver` in order and in batches, on its own thread.

    A batch that fails is tried again unchanged while `should_retry(error)`, and otherwise dropped.
    Whatever goes wrong, the user gets one warning. Deliveries are `interval` seconds apart, unless
    a backlog or a flush is waiting.
    """

    def __init__(
        self,
        name: str,
        deliver: Callable[[list[Item]], None],
        *,
        capacity: int = 10_000,
        batch_size: int = 100,
        interval: float = 0.0,
        should_retry: Callable[[Exception], bool] = lambda error: False,
    ) -> None:
        self.name, self.interval = name, interval
        self.error: Exception | None = None  # why the latest delivery failed
        self.exit_deadline: float | None = None
        self._deliver, self._should_retry = deliver, should_retry
        self._capacity, self._batch_size = capacity, batch_size
        self._items: collections.deque[Item] = collections.deque()  # also those on their way
        self._changed = threading.Condition()
        self._urgent = 0  # how many of them don't wait for the interval
        self._waiters = self._finished = 0
        self._closed = self._warned = self._stalled = False
        threading.Thread(target=self._work, name=f"durax: {name}", daemon=True).start()
        atexit.register(self.close)
        _queues.add(self)

    def put(self, item: Item) -> bool:
        """Never waits. Returns False, having dropped the item, when the queue is full or closed."""
        with self._changed:
            if accepted := not self._closed and len(self._items) < self._capacity:
                self._items.append(item)
                self._changed.notify_all()
        if not accepted and not self._closed:
            self._warn(f"is {self._capacity:,} records behind, so new ones are dropped")
        return accepted

    def waiting(self) -> list[Item]:
        with self._changed:
            return list(self._items)

    def hurry(self) -> Callable[[float], None]:
        """Send what is here now, without waiting out the interval.

        Returns a function that waits for these items, for so many seconds at most.
        """
        with self._changed:
            self._urgent = len(self._items)
            goal = self._finished + self._urgent
            self._changed.notify_all()

        def wait(timeout: float) -> None:
            with self._changed:
                self._wait_for(lambda: self._finished >= goal or self._closed, timeout)

        return wait

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until the queue is empty, and say whether it is.

        Once a deadline has been missed, nobody waits again until the worker has moved on.
        """
        timeout = FLUSH_SECONDS if timeout is None else timeout
        if self.exit_deadline is not None:
            timeout = min(timeout, max(0.0, self.exit_deadline - time.monotonic()))
        with self._changed:
            self.hurry()
            if not (self._stalled or self._closed):
                self._stalled = not self._wait_for(lambda: not self._items, timeout)
            left = len(self._items)
        if left:
            self._warn(f"still had {left:,} records to send after {timeout:.2g} s")
        return not left

    def close(self, timeout: float | None = None) -> bool:
        """Flush, then give up on whatever is left."""
        atexit.unregister(self.close)
        flushed = self._closed or self.flush(timeout)
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        return flushed

    def _wait_for(self, condition: Callable[[], bool], timeout: float) -> bool:
        self._waiters += 1  # while anyone waits, the worker cuts its pauses short
        self._changed.notify_all()
        try:
            return self._changed.wait_for(condition, timeout)
        finally:
            self._waiters -= 1

    def _work(self) -> None:
        while batch := self._next_batch():
            if not self._send(batch):
                return
            with self._changed:
                for _ in batch:
                    self._items.popleft()
                self._finished += len(batch)
                self._urgent = max(0, self._urgent - len(batch))
                self._stalled = False
                self._changed.notify_all()
                if len(batch) < self._batch_size:
                    self._changed.wait_for(
                        lambda: self._urgent or self._is_awaited(), self.interval
                    )

    def _next_batch(self) -> list[Item]:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed)
            return list(itertools.islice(self._items, self._batch_size))

    def _send(self, batch: list[Item]) -> bool:
        """Whether the batch was dealt with before the queue closed."""
        backoff = SHORTEST_BACKOFF_SECONDS
        while not self._closed:
            try:
                self._deliver(batch)
                self.error = None
                return True
            except Exception as error:
                self.error = error
                retry = self._should_retry(error)
                outcome = "will be tried again" if retry else "loses records"
                self._warn(f"failed ({str(error) or repr(error)}) and {outcome}")
                if not retry:
                    return True
            time.sleep(SHORTEST_BACKOFF_SECONDS)
            with self._changed:
                self._changed.wait_for(self._is_awaited, backoff - SHORTEST_BACKOFF_SECONDS)
            backoff = min(2 * backoff, LONGEST_BACKOFF_SECONDS)
        return False

    def _is_awaited(self) -> bool:
        return self._closed or self._waiters > 0

    def _warn(self, problem: str) -> None:
        with self._changed:
            warned, self._warned = self._warned, True
        if not warned:
            logger.warning("%s %s. This warning is not repeated.", self.name, problem)
