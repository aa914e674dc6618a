"""Weights & Biases. A resumed run goes on in the same W&B run."""

import math
import tempfile
import uuid
from typing import TYPE_CHECKING, Any

from durax import extras, storage
from durax.callback import Status
from durax.config import Config
from durax.logging.tracker import Record, Tracker

if TYPE_CHECKING:
    from durax.train.trainer import Trainer

START_SECONDS = 30.0
FINISH_SECONDS = 60.0
_LAST = Record(-1, math.inf, {}, of_evaluation=False)


class WeightsAndBiases(Tracker):
    def __init__(self, config: Config) -> None:
        extras.require("wandb", "wandb", "enable_wandb")
        self._config = config
        self._run_id = uuid.uuid4().hex[:16]
        self._run: Any = None
        self._reason: str | None = None
        self._is_closing = False
        super().__init__("Weights & Biases")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id = state["run_id"]

    def on_fit_end(self, trainer: "Trainer", status: Status) -> None:
        self._reason = status.reason

    def close(self) -> None:
        self._is_closing = True
        self._queue.put(_LAST)
        self._queue.close(None if self._reason == "preempted" else FINISH_SECONDS)

    def should_retry(self, error: Exception) -> bool:
        return not self._is_closing

    def write(self, records: list[Record]) -> None:
        for record in records:
            if record is not _LAST:
                self._log(record)
            elif self._run:
                if self._reason == "preempted":
                    self._run.mark_preempting()
                self._run.finish(exit_code=int(self._reason in ("error", "preempted")))

    def _log(self, record: Record) -> None:
        self._run = self._run or self._start()
        # W&B keeps the first values of a step, and would warn at each one that a resume repeats.
        if record.step >= self._run.step:
            self._run.log(dict(record.metrics), step=record.step)

    def _start(self) -> Any:
        import wandb

        run_dir = self._config.run_dir
        return wandb.init(
            project=self._config.run.wandb_project_name,
            name=self._config.run.wandb_run_name or self._config.run.run_name,
            id=self._run_id,
            resume="allow",
            reinit="create_new",  # the program may have a W&B run of its own
            dir=tempfile.mkdtemp(prefix="durax-wandb-") if storage.is_remote(run_dir) else run_dir,
            config=self._config.values(),
            # Without limits, W&B keeps the process from exiting until its server is back.
            settings=wandb.Settings(
                console="off", quiet=True, init_timeout=START_SECONDS, finish_timeout=FINISH_SECONDS
            ),
        )
