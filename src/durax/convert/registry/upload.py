"""Sends committed checkpoints to the model registry, on a thread of its own.

The registry is the only record of what was uploaded, so a restart neither repeats an upload nor
forgets one that the last attempt left unfinished.
"""

import atexit
import collections
import dataclasses
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from durax.callback import Callback, Status
from durax.checkpoint import CheckpointInfo
from durax.checkpoint.folder import CheckpointFolder
from durax.checkpoint.manifest import DamageError, Manifest
from durax.config import Config
from durax.convert.registry.interface import Registry
from durax.convert.registry.publisher import Publisher
from durax.logging.background import SECONDS_AFTER_SIGNAL
from durax.parallel import signals

if TYPE_CHECKING:
    from durax.train.trainer import Trainer

logger = logging.getLogger(__name__)

RETRY_PAUSES = (1.0, 4.0, 15.0)
# Retention spares this many waiting checkpoints. More would let a slow registry fill the disk.
MOST_HELD = 16


@dataclasses.dataclass
class _Waiting:
    checkpoint: CheckpointInfo
    release: Callable[[], None] | None = None


class Upload(Callback):
    _trainer: "Trainer"

    def __init__(self, config: Config, registry: Registry) -> None:
        self._config = config
        self._publisher = Publisher(registry, config)
        # Tells this run's scores from those of an earlier run of the same name.
        self._run_id = uuid.uuid4().hex
        self._waiting: collections.deque[_Waiting] = collections.deque()  # the first is under way
        self._changed = threading.Condition()
        self._patience = config.checkpoint.checkpoint_timeout_seconds
        self._started = self._gave_one_up = self._closing = self._closed = False

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id = state["run_id"]

    def on_fit_start(self, trainer: "Trainer", status: Status) -> None:
        if not self._started:
            self._trainer, self._started = trainer, True
            threading.Thread(target=self._work, name="durax: upload", daemon=True).start()
            atexit.register(self.close)
            self._add_those_on_disk()

    def on_checkpoint(self, trainer: "Trainer", status: Status) -> None:
        self.on_fit_start(trainer, status)
        if status.checkpoint:
            self._add(status.checkpoint)

    def on_fit_end(self, trainer: "Trainer", status: Status) -> None:
        if status.reason == "preempted":
            self._patience = SECONDS_AFTER_SIGNAL

    def close(self) -> None:
        if self._closing or not self._started:
            return
        self._closing = True
        atexit.unregister(self.close)
        try:
            if self._gave_one_up:
                self._gave_one_up = False
                self._add_those_on_disk()
            self._wait()
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()
                for waiting in self._waiting:
                    cause = "the run ended first. The same command takes it up again"
                    self._report_failure(waiting.checkpoint.step, cause, will_retry=False)

    def _wait(self) -> None:
        """For as long as the registry makes progress."""
        with self._changed:
            if self._waiting:
                logger.info("waiting for the upload to %s", self._config.model_registry.registry)
            while self._waiting and not self._gave_one_up and self._wait_for_the_first():
                pass

    def _wait_for_the_first(self) -> bool:
        first, started = self._waiting[0], time.monotonic()
        # A plain `wait` misses a notice that comes just as it times out.
        while not self._changed.wait_for(lambda: not self._is_under_way(first), 0.1):
            # A job of several processes still catches signals here, after its fit has ended.
            limit = SECONDS_AFTER_SIGNAL if signals.received() else self._patience
            if time.monotonic() - started > limit:
                return False
        return True

    def _is_under_way(self, waiting: _Waiting) -> bool:
        return bool(self._waiting) and self._waiting[0] is waiting

    def _add_those_on_disk(self) -> None:
        folder = CheckpointFolder(f"{self._config.run_dir}/checkpoints")
        saved = [
            manifest.info(folder.path(step))
            for step, manifest in folder.manifests().items()
            if isinstance(manifest, Manifest)
        ]
        for checkpoint in self._publisher.choose(saved):
            self._add(checkpoint)

    def _add(self, checkpoint: CheckpointInfo) -> None:
        with self._changed:
            is_new = all(waiting.checkpoint != checkpoint for waiting in self._waiting)
            if is_new and self._publisher.choose([checkpoint]):
                self._waiting.append(_Waiting(checkpoint))
                self._hold_the_next()
                self._changed.notify_all()

    def _hold_the_next(self) -> None:
        for waiting in itertools.islice(self._waiting, MOST_HELD):
            if not waiting.release:
                waiting.release = self._trainer.checkpointer.hold(waiting.checkpoint.step)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                first = self._waiting[0]
            is_settled = self._upload(first.checkpoint)
            with self._changed:
                self._gave_one_up |= not is_settled
                if release := self._waiting.popleft().release:
                    release()
                self._hold_the_next()
                self._changed.notify_all()

    def _upload(self, checkpoint: CheckpointInfo) -> bool:
        """False if the registry failed every time."""
        step = checkpoint.step
        for pause in (*RETRY_PAUSES, None):
            started = time.monotonic()
            try:
                published = self._publisher.publish(checkpoint.path, self._run_id)
            except DamageError as damage:
                cause = f"the checkpoint was deleted or damaged before its turn: {damage}"
                self._report_failure(step, cause, will_retry=False)
                return True
            except Exception as error:  # the registries' clients share no other base class
                self._report_failure(step, str(error) or repr(error), will_retry=pause is not None)
                if pause is None or self._closed:
                    break
                time.sleep(pause)
            else:
                if published:
                    seconds = time.monotonic() - started
                    self._trainer.events.emit(
                        "upload", step, seconds=seconds, **published._asdict()
                    )
                    tag = f" ({published.version_tag})" if published.version_tag else ""
                    logger.info("uploaded step %d as %s%s", step, published.address, tag)
                return True
        return False

    def _report_failure(self, step: int, cause: str, will_retry: bool) -> None:
        self._trainer.events.emit("upload_failed", step, cause=cause, will_retry=will_retry)
        outcome = "will be tried again" if will_retry else "is given up"
        logger.warning("the upload of step %d failed and %s: %s", step, outcome, cause)
