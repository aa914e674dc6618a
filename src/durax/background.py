"""Work beside the training thread.

Every thread is a daemon, so that hung work never keeps the process from ending. Work sees the
context variables of whoever submitted it, such as the limit on retries.
"""

import collections
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

Item = TypeVar("Item")
T = TypeVar("T")

REQUESTS_AT_ONCE = 32


def submit(name: str, work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Start `work` on a thread of its own."""
    return Pool(name).submit(work, *arguments)


def parallel_map(work: Callable[[Item], T], items: Iterable[Item], threads: int = 0) -> list[T]:
    """The results in order. An error cancels what has not begun. The default suits requests."""
    with Pool("parallel map", threads or REQUESTS_AT_ONCE) as pool:
        return list(pool.map(work, items))


class Pool(Executor):
    """Starts work in the order of submission. With one thread, it is a serial worker.

    Threads end when there is nothing to do, so a pool needs no shutdown.
    """

    def __init__(self, name: str, threads: int = 1) -> None:
        self._name, self._most_threads, self._threads = name, threads, 0
        self._waiting: collections.deque[tuple[Future[Any], Callable[[], Any]]]
        self._waiting = collections.deque()
        self._changed = threading.Condition()

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        call = functools.partial(contextvars.copy_context().run, work, *arguments, **options)
        with self._changed:
            self._waiting.append((future, call))
            if self._threads < self._most_threads:
                threading.Thread(target=self._run, name=f"durax: {self._name}", daemon=True).start()
                self._threads += 1
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            if cancel_futures:
                for future, _ in list(self._waiting):
                    future.cancel()
            if wait:
                self._changed.wait_for(lambda: self._threads == 0)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._threads -= 1
                    self._changed.notify_all()
                    return
                future, call = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
