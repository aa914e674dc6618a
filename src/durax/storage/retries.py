"""The one policy for trying again: which errors are faults of the storage, and how long to wait."""

import contextlib
import contextvars
import errno
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import tenacity

from durax.errors import DuraxError, RetryableError

logger = logging.getLogger(__name__)
T = TypeVar("T")

DEFAULT_SECONDS = 30.0
LONGEST_PAUSE_SECONDS = 5.0
SECONDS_OF_SILENCE = 10  # after which a request counts as stalled, and is made again

# What a network file system or a mounted bucket answers in an outage.
_TRANSIENT_ERRNOS = "EIO ESTALE EAGAIN EBUSY ENOTCONN ENETDOWN ENETUNREACH EHOSTUNREACH".split()
# TensorStore raises every error as a ValueError that begins with a status.
_TRANSIENT_STATUS = re.compile("(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|UNKNOWN|INTERNAL): ")
_LASTING_STATUS = re.compile(
    "(NOT_FOUND|ALREADY_EXISTS|PERMISSION_DENIED|UNAUTHENTICATED|FAILED_PRECONDITION|DATA_LOSS): "
    "|OUT_OF_RANGE: |.*os_error_code"  # not RESOURCE_EXHAUSTED as such, which JAX says of memory
)
# Its spec, the server's address and the whole reply, which may repeat a session token.
_TENSORSTORE_DETAILS = re.compile(
    r" \[tensorstore_spec=.*|https?://[^/\s]+/|: Failed to connect to [^[]*"
    r"| \[http_response_body='(\\.|[^'\\])*'\]",
    re.DOTALL,
)


class _Limit(NamedTuple):
    seconds: float
    deadline: float
    give_up: threading.Event


_limit: contextvars.ContextVar[_Limit | None] = contextvars.ContextVar("retry limit", default=None)


@contextlib.contextmanager
def retry_limit(
    seconds: float = math.inf, deadline: float = math.inf, give_up: threading.Event | None = None
) -> Iterator[None]:
    """In here, a request is tried for `seconds` from its first failure, in place of the default.

    Trying also ends at `deadline`, on the clock of `time.monotonic`, or once `give_up` is set.
    A limit inside another can only shorten it. Work started through `durax.background` inherits it.
    """
    outer = _limit.get() or _Limit(math.inf, math.inf, threading.Event())
    inner = _Limit(
        min(seconds, outer.seconds), min(deadline, outer.deadline), give_up or outer.give_up
    )
    token = _limit.set(inner)
    try:
        yield
    finally:
        _limit.reset(token)


def seconds_to_retry() -> float:
    """For how long a request that fails now may be tried."""
    limit = _limit.get()
    if limit is None:
        return DEFAULT_SECONDS
    return max(0.0, min(limit.seconds, limit.deadline - time.monotonic()))


def has_given_up() -> bool:
    limit = _limit.get()
    return limit is not None and limit.give_up.is_set()


def is_fault(error: BaseException) -> bool:
    """Whether the storage failed. Any other error is the program's or the user's."""
    return isinstance(error, OSError) or is_transient(error) or _has(_LASTING_STATUS, error)


def is_transient(error: BaseException) -> bool:
    """Whether the fault may pass by itself. A full disk or a missing permission won't."""
    if isinstance(error, OSError):
        is_network_fault = isinstance(error, ConnectionError | TimeoutError)
        return is_network_fault or errno.errorcode.get(error.errno or 0) in _TRANSIENT_ERRNOS
    return _has(_TRANSIENT_STATUS, error)


@contextlib.contextmanager
def retryable(action: str, also: Callable[[Exception], bool] = lambda _: False) -> Iterator[None]:
    """Turn a storage fault into a RetryableError: "could not ACTION: the cause".

    `also` picks out the faults of another service. All other errors pass through unchanged.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, DuraxError) or not (is_fault(error) or also(error)):
            raise
        raise RetryableError(f"could not {action}: {_cause(error)}") from error


def retry(
    action: str, work: Callable[[], T], also: Callable[[Exception], bool] = lambda _: False
) -> T:
    """Do `work`, and again after a transient fault or an error that `also` picks out.

    When the `retry_limit` is reached, or a fault is lasting, it raises as `retryable` does.
    """
    give_up = limit.give_up if (limit := _limit.get()) else threading.Event()
    end = math.inf

    def is_worth_another_try(error: BaseException) -> bool:
        nonlocal end
        end = min(end, time.monotonic() + seconds_to_retry())
        may_pass = isinstance(error, Exception) and (is_transient(error) or also(error))
        return may_pass and time.monotonic() < end and not give_up.is_set()

    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 2 and state.outcome:  # a single failure is routine
            cause = _cause(state.outcome.exception())
            logger.warning("could not %s: %s. Trying again.", action, cause)

    def pause(seconds: float) -> None:
        give_up.wait(min(seconds, end - time.monotonic()))

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_worth_another_try),
        # Random, so that a job's hosts don't all come back at the same moment.
        wait=tenacity.wait_random_exponential(0.1, LONGEST_PAUSE_SECONDS, min=0.05),
        before_sleep=warn_once,
        sleep=pause,
    )
    with retryable(action, also):
        return attempts(work)


def _has(status: re.Pattern[str], error: BaseException) -> bool:
    return type(error) is ValueError and status.match(str(error)) is not None


def _cause(error: BaseException | None) -> str:
    return _TENSORSTORE_DETAILS.sub("", str(error)) or repr(error)
