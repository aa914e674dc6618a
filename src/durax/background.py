"""Work beside the training thread."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def submit(name: str, work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Start `work` on a daemon thread. An executor's would keep a hung process from ending."""
    future: Future[T] = Future()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            future.set_result(context.run(work, *arguments))
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name=f"durax: {name}", daemon=True).start()
    return future
