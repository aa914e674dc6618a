"""Agreement between the processes of a job. In a lone process, all of it is trivial.

Exchanges go through JAX's coordination service and use no device, so any thread may make them.
Every process has to make the exchanges of one name in the same order.
"""

import collections
import contextlib
import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from operator import itemgetter
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from durax.errors import ConfigError, DuraxError, InputError, RetryableError
from durax.parallel import distributed
from durax.parallel.jax_internals import job_state

logger = logging.getLogger(__name__)
T = TypeVar("T")
Combine = Callable[[list[Any]], Any]  # makes one JSON value of every process's

FIRST_DEPARTURE = "durax/first_departure"
_SECONDS_BEFORE_NOTICE = 30.0
_SECONDS_BETWEEN_LOOKS = 1.0
_FOR_EVER_MILLISECONDS = 10**11
_ERRORS = {kind.__name__: kind for kind in (DuraxError, InputError, ConfigError, RetryableError)}
_rounds: collections.Counter[str] = collections.Counter()
_device_waits: dict[str, float] = {}  # when each began
_listeners: dict[str, threading.Thread] = {}


def index() -> int:
    """This process's rank. Unlike jax.process_index, it starts no backend, and 0 coordinates."""
    return job_state().process_id


def gather(name: str, value: Any) -> list[Any]:
    """Every process's JSON value, by rank. A long wait names the exchange: "waiting at NAME"."""
    return _exchange(name, value, list)


def barrier(name: str) -> None:
    gather(name, None)


def from_leader(name: str, value: T) -> T:
    """Process 0's JSON value."""
    return gather(name, value if index() == 0 else None)[0]


def together(name: str, work: Callable[[], T]) -> list[T]:
    """Gather what `work` returns. If it raises a DuraxError anywhere, all processes raise that."""
    return _work_and_combine(name, work, list)


def summed(name: str, work: Callable[[], list[int]]) -> list[int]:
    """Like `together`, but gives the lists' sum, whose size doesn't grow with the processes."""
    return _work_and_combine(name, work, lambda lists: [*map(sum, zip(*lists, strict=True))])


def on_leader(name: str, work: Callable[[], T]) -> T:
    """Do `work` in process 0 alone, and share its JSON result or its DuraxError."""
    return _work_and_combine(name, work if index() == 0 else lambda: None, itemgetter(0))


def _work_and_combine(name: str, work: Callable[[], Any], combine: Combine) -> Any:
    def first_error_or_result(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
        for rank, outcome in enumerate(outcomes):
            if "kind" in outcome:
                return outcome | {"rank": rank}
        return {"result": combine([outcome["result"] for outcome in outcomes])}

    try:
        own = {"result": work()}
    except DuraxError as error:
        kind = next(kind.__name__ for kind in type(error).__mro__ if kind in _ERRORS.values())
        _exchange(name, {"kind": kind, "message": str(error)}, first_error_or_result)
        raise
    outcome = _exchange(name, own, first_error_or_result)
    if "kind" in outcome:
        raise _ERRORS[outcome["kind"]](f"{outcome['message']} (in process {outcome['rank']})")
    return outcome["result"]


def _exchange(name: str, value: Any, combine: Combine) -> Any:
    """Process 0 collects, combines and publishes, so the requests grow linearly with the job."""
    client = job_state().client
    if client is None:
        return combine([value])
    _rounds[name] += 1
    folder = f"durax/{name}/{_rounds[name]}"
    if index() > 0:
        client.key_value_set(f"{folder}/{index()}", json.dumps(value))
        return _wait_for(f"{folder}/all", f"process 0 and the others at `{name}`")
    others = range(1, job_state().num_processes)
    values = [value, *(_wait_for(f"{folder}/{r}", f"process {r} at `{name}`") for r in others)]
    combined = combine(values)
    client.key_value_set(f"{folder}/all", json.dumps(combined))
    client.key_value_delete(f"durax/{name}/{_rounds[name] - 1}")  # all have read it by now
    return combined


def await_key(key: str) -> Any:
    """The JSON value under `key`, however long it takes to arrive."""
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
        _listeners[key] = threading.Thread(target=wait, name=f"listening: {key}", daemon=True)
        _listeners[key].start()


def stop_listening() -> None:
    """Once all are leaving. A thread that comes back from JAX while Python ends would crash it."""
    for key, thread in _listeners.items():
        announce(key, None)
        thread.join(_SECONDS_BEFORE_NOTICE)


def _peek(key: str) -> Any:
    """The JSON value under `key`; KeyError if there is none yet."""
    return _ask(lambda client: client.key_value_try_get(key))


def _ask(request: Callable[[Any], str]) -> Any:
    try:
        return json.loads(request(job_state().client))
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" in str(error):
            raise KeyError(str(error)) from None
        raise RetryableError(f"lost the connection to process 0: {error}") from error


@contextlib.contextmanager
def on_devices(awaited: str) -> Iterator[None]:
    """Name a wait for the job's devices. One stuck process holds it up, and JAX says nothing."""
    if distributed.in_job():
        _watch_device_waits()
    _device_waits[awaited] = time.monotonic()
    try:
        yield
    finally:
        _device_waits.pop(awaited, None)


@functools.cache
def _watch_device_waits() -> None:
    def watch() -> None:
        notices = 1  # never reset, so that a job whose steps are that long hears it only once
        while True:
            time.sleep(1)
            for awaited, started in _device_waits.copy().items():
                if (waited := time.monotonic() - started) > notices * _SECONDS_BEFORE_NOTICE:
                    message = "process %d has waited %.0f s for %s, which needs every process"
                    logger.warning(message, index(), waited, awaited)
                    notices *= 2

    threading.Thread(target=watch, name="durax: waits", daemon=True).start()


def _wait_for(key: str, awaited: str) -> Any:
    with contextlib.suppress(KeyError):
        return _peek(key)
    value: futures.Future[Any] = futures.Future()

    def fetch() -> None:
        try:
            value.set_result(await_key(key))
        except Exception as error:
            value.set_exception(error)

    # Another thread waits, so that this one can run signal handlers and notice a departure.
    # JAX's heartbeat ends the wait for a dead process.
    threading.Thread(target=fetch, name=f"durax: waiting for {awaited}", daemon=True).start()
    started, notices, departed = time.monotonic(), 1, None
    while True:
        with contextlib.suppress(TimeoutError):
            return value.result(_SECONDS_BETWEEN_LOOKS)
        if departed:  # known since before that wait, so the value was not just on its way
            raise RetryableError(f"{departed}, while this one waited for {awaited}")
        departed = _first_departure()
        if (waited := time.monotonic() - started) > notices * _SECONDS_BEFORE_NOTICE:
            logger.warning("process %d has waited %.0f s for %s", index(), waited, awaited)
            notices *= 2


def _first_departure() -> str | None:
    if distributed.has_lost_a_peer:  # a failed collective tells sooner than the heartbeat
        return "a process was lost"
    try:
        return "process {rank} left with exit code {code}".format(**_peek(FIRST_DEPARTURE))
    except KeyError:
        return None


class Ballot:
    """The largest value of each flag over all processes, without making the loop wait."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._count = jax.jit(_largest, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def cast(self, flags: Sequence[int]) -> Callable[[], list[int]]:
        """Dispatch the vote. The returned function waits for its result."""
        own = [int(flag) for flag in flags]
        if self._by_device.is_fully_addressable:
            return lambda: own
        row = np.array([own], np.int32)
        shape = (self._mesh.size, len(own))
        voting = on_devices("the vote on whether to go on")
        count = voting(self._count)  # a CPU may run it as it is dispatched
        result = count(jax.make_array_from_callback(shape, self._by_device, lambda _: row))
        return voting(lambda: np.asarray(result).tolist())


def _largest(votes: jax.Array) -> jax.Array:
    return votes.max(axis=0)
