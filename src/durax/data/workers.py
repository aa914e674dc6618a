"""Runs `prepare_shard` over many shards: on this machine's cores, or on Ray."""

import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, as_completed
from typing import Any

from durax import background, extras, storage
from durax.data.formats.streams import Advance
from durax.data.shards import Shard, prepare_shard
from durax.data.tokenizer import Tokenizer
from durax.errors import InputError, RetryableError
from durax.parallel import ray_cluster

logger = logging.getLogger(__name__)
Engine = Callable[[Sequence[Shard], Tokenizer], None]

_MOST_SHARDS_AT_ONCE = 16
_TASKS_IN_FLIGHT = 10_000


def run_locally(shards: Sequence[Shard], tokenizer: Tokenizer) -> None:
    # Threads, since tokenizers use every core outside the GIL. Processes would have to fork under
    # JAX's threads, or import the user's script again.
    cores, stopping = os.cpu_count() or 1, threading.Event()
    at_once = min(max(cores // 2, 1), _MOST_SHARDS_AT_ONCE, len(shards))

    def prepare(shard: Shard) -> None:
        left = shard.size

        def advance(size: int) -> None:
            nonlocal left
            if stopping.is_set():
                raise CancelledError
            show(min(size, left))
            left -= min(size, left)

        _prepare(shard, tokenizer, advance, cores // at_once)
        show(left)

    threads = background.Pool("prepare", at_once)
    with _progress(shards) as show:
        try:
            for done in as_completed([threads.submit(prepare, shard) for shard in shards]):
                done.result()
        finally:
            stopping.set()
            threads.shutdown(cancel_futures=True)


@dataclasses.dataclass(frozen=True)
class Limited:
    """Prepares on this machine, but refuses to begin on sources of more than `most_bytes`."""

    most_bytes: int

    def __call__(self, shards: Sequence[Shard], tokenizer: Tokenizer) -> None:
        run_locally(shards, tokenizer)


class NotPreparedError(InputError):
    """The store lacks a source that was too large to prepare now."""


@contextlib.contextmanager
def ray_engine(address: str) -> Iterator[Engine]:
    """Joins the cluster, or starts one here, once there is work for it."""
    extras.require("ray", "ray", "prepare_engine=ray")
    membership, has_joined = contextlib.ExitStack(), False

    def run(shards: Sequence[Shard], tokenizer: Tokenizer) -> None:
        nonlocal has_joined
        if not has_joined:
            membership.enter_context(ray_cluster.joined(address))
            has_joined = True
        import ray

        action = f"prepare on Ray at {address or 'this machine'}"
        with storage.retryable(action, lambda error: isinstance(error, ray.exceptions.RayError)):
            task, shared = ray.remote(_prepare_on_worker), ray.put(tokenizer)
            waiting = list(reversed(shards))
            running: list[Any] = []
            with _progress(shards) as show:
                while waiting or running:
                    while waiting and len(running) < _TASKS_IN_FLIGHT:
                        running.append(task.remote(waiting.pop(), shared))
                    done, running = ray.wait(running)
                    try:
                        show(ray.get(done[0]))
                    except ray.exceptions.RayTaskError as error:
                        raise error.cause from None  # without the worker's traceback in its text

    with membership:
        yield run


def _prepare(shard: Shard, tokenizer: Tokenizer, advance: Advance, cores: int) -> None:
    try:
        prepare_shard(shard, tokenizer, advance, cores)
    except RetryableError:
        # Another writer may have been first, and cleared the drafts of this one.
        if not shard.prepared(tokenizer):
            raise
    if prepared := shard.prepared(tokenizer):
        storage.remove_drafts(prepared.folder.location)


def _prepare_on_worker(shard: Shard, tokenizer: Tokenizer) -> int:
    os.environ.setdefault("RAYON_NUM_THREADS", "1")  # Ray runs a task for each core
    _prepare(shard, tokenizer, lambda size: None, cores=1)
    return shard.size


@contextlib.contextmanager
def _progress(shards: Sequence[Shard]) -> Iterator[Advance]:
    """A bar on a terminal, and elsewhere a line for each tenth of a long job."""
    from rich import console, progress

    total = sum(shard.size for shard in shards)
    logger.info("Tokenizing %.1f MB", total / 1e6)
    terminal = console.Console(stderr=True)
    bar = progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.TransferSpeedColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=False,
        disable=not terminal.is_terminal,
    )
    task, tenths = bar.add_task("Tokenizing", total=total), 0

    def show(size: int) -> None:
        nonlocal tenths
        bar.advance(task, size)
        state = bar.tasks[0]
        if bar.disable and state.percentage // 10 > tenths and (state.elapsed or 0) > 5:
            tenths = int(state.percentage // 10)
            logger.info("Tokenized %d%%", state.percentage)

    with contextlib.nullcontext() if bar.disable else bar:
        yield show
