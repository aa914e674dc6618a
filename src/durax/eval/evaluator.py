"""An evaluation: the loss on held-out rows, overall and by domain, and downstream tasks."""

import functools
import logging
import math
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from durax.config import Config
from durax.config.division import rows_per_step
from durax.data.held_out import HeldOut, load_evaluation_data
from durax.errors import InputError
from durax.eval.scoring import GaveUp, Scorer
from durax.eval.task import Task
from durax.eval.task_files import find_tasks, read_items
from durax.model import Params
from durax.model.user_model import AnyModel
from durax.parallel import hosts

logger = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, scorer: Scorer, held_out: HeldOut | None, tasks: Sequence[Task]) -> None:
        self.scorer, self._held_out, self._tasks = scorer, held_out, tasks
        # The tasks share rows, so that only the last batch of all has padding.
        self._requests = scorer.pack([request for task in tasks for request in task.requests])

    @property
    def compilation(self) -> Future[jax.stages.Compiled]:
        return self.scorer.compilation

    @property
    def is_a_sample(self) -> bool:
        held_out = self._held_out
        return bool(held_out and held_out.total_rows < sum(d.rows for d in held_out.domains))

    @functools.cached_property
    def digest(self) -> str:
        """Of what is scored. Scores under two digests can't be compared."""
        held_out = self._held_out
        rows = held_out and [[domain.digest for domain in held_out.domains], held_out.rows_read]
        return f"{zlib.crc32(repr([rows, _digest_of(self._tasks)]).encode()):08x}"

    @property
    def metric_names(self) -> list[str]:
        """What `run` will give, known before anything is compiled."""
        ones = np.ones(len(self._held_out.domains) if self._held_out else 0)
        names = list(_loss_metrics(self._held_out, ones, ones)) if self._held_out else []
        count = self._requests.count
        return [*names, *self._task_metrics(np.zeros(count), np.zeros(count, bool))]

    def run(self, params: Params, give_up: Callable[[], bool] = lambda: False) -> dict[str, float]:
        """The `eval/...` metrics, or none if `give_up`, which is asked once a batch, says so."""
        metrics: dict[str, float] = {}
        try:
            if self._held_out:
                metrics |= self._losses(self._held_out, params, give_up)
            if self._tasks:
                metrics |= self._task_metrics(*self.scorer.answer(params, self._requests, give_up))
        except GaveUp:
            return {}
        return metrics

    def _losses(
        self, held_out: HeldOut, params: Params, give_up: Callable[[], bool]
    ) -> dict[str, float]:
        # The last place is for the padding rows of the last batch.
        losses, targets = np.zeros((2, len(held_out.domains) + 1))
        for numbers, scores in self.scorer.score_rows(params, held_out, give_up):
            domains = held_out.domain_of(numbers)
            np.add.at(losses, domains, -scores.log_probability.sum(axis=1, dtype=float))
            np.add.at(targets, domains, scores.counts.sum(axis=1))
        return _loss_metrics(held_out, losses[:-1], targets[:-1])

    def _task_metrics(self, totals: np.ndarray, is_greedy: np.ndarray) -> dict[str, float]:
        metrics: dict[str, float] = {}
        start = 0
        for task in self._tasks:
            own = slice(start, start + len(task.requests))
            metrics |= task.metrics(totals[own], is_greedy[own])
            start = own.stop
        return metrics


def _loss_metrics(held_out: HeldOut, losses: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """From each domain's summed loss and its number of targets."""
    domains = held_out.domains
    # Where entries share files, a domain without a name holds each file once.
    whole = [n for n, domain in enumerate(domains) if not domain.name] or [*range(len(domains))]
    # In a sample, a row stands for the rows of its domain that were left out.
    stands_for = np.array([domain.rows for domain in domains]) / held_out.rows_read
    bytes_per_target = np.array([domain.bytes_per_target for domain in domains])

    def averages(prefix: str, own: list[int]) -> dict[str, float]:
        loss, count = (stands_for * losses)[own].sum(), (stands_for * targets)[own]
        # Rows of nothing but prompts have no loss to average.
        loss, count = (loss, count) if count.any() else (math.nan, count + 1)
        metrics = {f"{prefix}/avg_loss": float(loss / count.sum())}
        if bytes_per_target[own].all():
            text_bytes = (count * bytes_per_target[own]).sum()
            metrics[f"{prefix}/bits_per_byte"] = float(loss / math.log(2) / text_bytes)
        return metrics

    metrics = averages("eval", whole)
    loss = metrics["eval/avg_loss"]
    metrics["eval/avg_perplexity"] = math.inf if loss > 700 else math.exp(loss)
    metrics["eval/total_weights"] = int(targets[whole].sum())
    for index, domain in enumerate(domains):
        if domain.name:
            metrics |= averages(f"eval/{domain.name}", [index])
    return metrics


def load_evaluator(config: Config, model: AnyModel, documents: Any = None) -> Evaluator | None:
    """Reads and checks all there is to evaluate; None if that is nothing. Every host calls it.

    `documents` are those that the run trains on, if a program has handed them over.
    """
    scorer, steps = Scorer(config, model), config.evaluation.eval_steps
    tasks = _load_tasks(config, scorer)
    most_rows = None if steps == -1 else steps * rows_per_step(config, model.mesh.size)
    held_out = load_evaluation_data(config, most_rows, documents)
    names = [domain.name for domain in held_out.domains] if held_out else []
    names += [task.name for task in tasks]
    for name in names:
        if names.count(name) > 1 or (name == "ema" and config.ema_decay):
            problem = f"two sets of metrics would be named eval/{name}. Rename a file"
            raise config.error(problem, "eval_files", "eval_tasks")
    return Evaluator(scorer, held_out, tasks) if names else None


def _digest_of(tasks: Sequence[Task]) -> int:
    return zlib.crc32(repr([(task.name, task.items) for task in tasks]).encode())


def _load_tasks(config: Config, scorer: Scorer) -> list[Task]:
    tasks: list[Task] = []

    def read() -> int:
        for name, location in find_tasks(config).items():
            items, length = read_items(location), scorer.shape.length
            try:
                tasks.append(Task(name, items, scorer.tokenizer, config.data.add_bos, length))
            except InputError as error:
                raise InputError(f"{location}: {error}") from None
        return _digest_of(tasks)

    if config.evaluation.eval_tasks and len(set(hosts.together("eval_tasks", read))) > 1:
        raise config.error("the files are not the same on every host", "eval_tasks")
    for task in tasks:
        if task.truncated and hosts.index() == 0:
            logger.warning(
                "%s: %d of %d items are longer than max_target_length, and lose their start",
                task.name,
                task.truncated,
                len(task.items),
            )
    return tasks
