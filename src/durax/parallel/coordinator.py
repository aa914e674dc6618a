"""The job's coordinator, which runs in process 0: a store of JSON values that any thread may use.

Importing this doesn't load JAX.
"""

import contextlib
import json
from collections.abc import Callable
from concurrent import futures
from typing import Any

from durax import background
from durax.errors import RetryableError
from durax.parallel.jax_internals import job_state

FIRST_DEPARTURE = "durax/first_departure"
_FOR_EVER_MILLISECONDS = 10**11
_SECONDS_FOR_LISTENERS_TO_END = 30.0
_listeners: dict[str, futures.Future[None]] = {}


def peek(key: str) -> Any:
    """The value under `key`; KeyError if there is none yet."""
    return _ask(lambda client: client.key_value_try_get(key))


def await_key(key: str) -> Any:
    """The value under `key`, however long it takes to arrive."""
    # The coordinator never forgets a request that has timed out, so each wait makes only one.
    return _ask(lambda client: client.blocking_key_value_get(key, _FOR_EVER_MILLISECONDS))


def announce(key: str, value: Any = True) -> None:
    """Tell every process that listens, whatever it is doing. The first announcement stands."""
    if client := job_state().client:
        with contextlib.suppress(RuntimeError):  # another was first, or process 0 is gone
            client.key_value_set(key, json.dumps(value))


def listen(key: str, on_value: Callable[[Any], None]) -> None:
    def wait() -> None:
        with contextlib.suppress(RetryableError):
            if (value := await_key(key)) is not None:
                on_value(value)

    if job_state().client:
        _listeners[key] = background.submit(f"listening for {key}", wait)


def stop_listening() -> None:
    """Once all are leaving. A thread that comes back from JAX while Python ends would crash it."""
    for key in _listeners:
        announce(key, None)
    futures.wait(_listeners.values(), _SECONDS_FOR_LISTENERS_TO_END)


def _ask(request: Callable[[Any], str]) -> Any:
    try:
        return json.loads(request(job_state().client))
    except RuntimeError as error:
        if "NOT_FOUND" in str(error):
            raise KeyError(str(error)) from None
        raise RetryableError(f"lost the connection to process 0: {error}") from error
