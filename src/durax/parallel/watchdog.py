"""Notices when a run makes no progress. It warns; under the command, it also ends the process."""

import contextlib
import functools
import logging
import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal

from durax.config import Config
from durax.errors import RetryableError
from durax.parallel import distributed, hosts

logger = logging.getLogger(__name__)

Work = Literal["training", "evaluating", "saving", "compiling", "loading", "unbounded"]
_SLOW: tuple[Work, ...] = "compiling", "loading", "unbounded"

SECONDS_BEFORE_WARNING = 30.0
SECONDS_OF_SLOW_WORK = 600.0
_TICK = 0.25
_SECONDS_TO_WRITE = 2.0
_SECONDS_TO_LEAVE = 20.0
_HAS_HUNG = "durax/has_hung"


class Watchdog:
    def __init__(
        self,
        config: Config,
        on_stall: Callable[[float, str], None] = lambda seconds, awaited: None,
        last_words: Callable[[RetryableError], None] = lambda error: None,
    ) -> None:
        """`last_words` runs before the exit, for about `checkpoint_timeout_seconds` at most."""
        self._on_stall, self._last_words = on_stall, last_words
        self._timeout = timeout = config.faults.step_timeout_seconds or float("inf")
        self._for_storage = for_storage = config.checkpoint.checkpoint_timeout_seconds
        for_compiling = max(10 * timeout, SECONDS_OF_SLOW_WORK)
        self._limits: dict[Work, float] = {
            "training": timeout,
            "evaluating": 10 * timeout,
            "saving": timeout + for_storage,
            "compiling": for_compiling,
            "loading": for_compiling + for_storage,
            "unbounded": float("inf"),  # tokenizing a corpus or uploading a model may take days
        }
        self._now: tuple[Work, str]
        # Never reset, so that work which always takes long is soon left in peace.
        self._warnings: Counter[Work] = Counter()

    def note(self, work: Work, awaited: str) -> None:
        """The run has made progress, and now waits for this."""
        self._now = work, awaited

    @contextlib.contextmanager
    def watching(self, work: Work, awaited: str) -> Iterator[None]:
        ended = threading.Event()
        self.note(work, awaited)
        thread = threading.Thread(target=self._watch, args=(ended,), name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, ended: threading.Event) -> None:
        watched, seconds, last_tick = self._now, 0.0, time.monotonic()
        while not ended.wait(_TICK):
            # A process that was suspended, or a laptop that slept, has not hung.
            passed, last_tick = min(time.monotonic() - last_tick, 8 * _TICK), time.monotonic()
            seconds = seconds + passed if self._now is watched else 0.0
            work, awaited = watched = self._now
            # A last save needs every process, whatever limit each has for its own work.
            is_over = distributed.owns_process() and (
                seconds > self._limits[work] or _a_peer_hung().is_set()
            )
            if is_over or seconds > self._patience(work):
                self._warnings[work] += 1
                _within(_SECONDS_TO_WRITE, self._warn, seconds, awaited)
            if is_over:
                self._end_process(seconds, awaited)

    def _patience(self, work: Work) -> float:
        first = SECONDS_OF_SLOW_WORK if work in _SLOW else SECONDS_BEFORE_WARNING
        return min(first, self._limits[work]) * 2 ** self._warnings[work]

    def _warn(self, seconds: float, awaited: str) -> None:
        logger.warning("no progress for %.0f s, waiting for %s.\n%s", seconds, awaited, _stacks())
        self._on_stall(seconds, awaited)

    def _end_process(self, seconds: float, awaited: str) -> None:
        error = RetryableError(
            f"no progress for {seconds:.0f} s while waiting for {awaited}, with "
            f"step_timeout_seconds={self._timeout:g}. The same command resumes the run."
        )
        _within(_SECONDS_TO_WRITE, hosts.announce, _HAS_HUNG)
        _within(self._for_storage + _SECONDS_TO_LEAVE, self._last_words, error)
        threading.Timer(_SECONDS_TO_LEAVE, os._exit, [error.exit_code]).start()
        print(f"durax: {error}", file=sys.stderr, flush=True)
        distributed.exit_process(error.exit_code)


@functools.cache
def _a_peer_hung() -> threading.Event:
    heard = threading.Event()
    hosts.listen(_HAS_HUNG, lambda _: heard.set())
    return heard


def _within(seconds: float, work: Callable[..., None], *arguments: object) -> None:
    """What holds the run up, such as a dead mount, may hold up any write as well."""
    thread = threading.Thread(target=work, args=arguments, name="watchdog", daemon=True)
    thread.start()
    thread.join(seconds)


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if names.get(ident) != "watchdog"
    )
