"""A loss in place of the plain cross-entropy: the user's own, a teacher's, or a mix of the two."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from durax import plugins
from durax.config import Config
from durax.data.batch import Batch, has_loss
from durax.kernels.token_loss import Logits, Terms, chunked_loss
from durax.model import Params
from durax.model.execution import Execution
from durax.model.model import LogitsLoss, Sums
from durax.model.user_model import refusing
from durax.train.config_diff import Changes
from durax.train.teacher import Teacher, is_same_teacher

# From logits `[..., vocab]` and targets `[...]`, each token's loss.
UserLoss = Callable[[jax.Array, jax.Array], jax.Array]

_PROBE_TOKENS = 7


class Objective:
    def __init__(self, config: Config, loss: UserLoss | None, teacher: Teacher | None) -> None:
        self._config, self._loss, self.teacher = config, _load_loss(config, loss), teacher
        self._alpha = config.distillation.distill_alpha if teacher else 0.0

    def teacher_flops_per_token(self, length: int) -> float:
        """The teacher has no backward pass, which is two thirds of a model's training."""
        return self.teacher.model.flops_per_token(length) / 3 if self.teacher and self._alpha else 0

    def for_rows(
        self, rows: Batch, teacher_params: Params | None, execution: Execution
    ) -> tuple[Batch, LogitsLoss | None]:
        """The rows, and the loss of their logits. None stands for the model's own."""
        teacher = None
        if self.teacher and teacher_params and self._alpha:
            teacher = self.teacher.model.factored_logits(teacher_params, rows)
            # The teacher is done, and its activations are gone, before the student's pile up.
            rows, teacher = jax.lax.optimization_barrier((rows, teacher))
        elif self._loss is None:
            return rows, None
        # A chunk has about four times the arrays of the plain cross-entropy's.
        return rows, functools.partial(self._sums, rows, teacher, execution.loss_chunk_tokens // 4)

    def _sums(
        self, rows: Batch, teacher: Logits | None, chunk: int, logits: Logits, token_weight: Any
    ) -> tuple[jax.Array, Sums]:
        weights = jnp.where(has_loss(rows), jnp.float32(token_weight), 0)
        targets = jnp.maximum(rows.targets, 0)  # NO_LOSS is no row of the head
        objective, terms = chunked_loss(self._terms, chunk, logits, teacher, targets, weights)
        sums = {name: term.sum() for name, term in terms.items()}
        return objective, sums | {"row_losses": terms["lm_loss"].sum(-1)}

    def _terms(
        self, logits: jax.Array, teacher_logits: jax.Array | None, targets: jax.Array
    ) -> tuple[jax.Array, Terms]:
        log_total = jax.nn.logsumexp(logits, -1)
        terms = {
            "lm_loss": log_total - jnp.take_along_axis(logits, targets[:, None], -1)[:, 0],
            "z_loss": self._config.optimizer.z_loss_multiplier * jnp.square(log_total),
        }
        loss = terms["lm_loss"] if self._loss is None else jnp.float32(self._loss(logits, targets))
        if teacher_logits is not None:
            temperature = self._config.distillation.distill_temperature
            divergence = _divergence(teacher_logits / temperature, logits / temperature)
            terms["distill_loss"] = temperature**2 * divergence
            loss = (1 - self._alpha) * loss + self._alpha * terms["distill_loss"]
        return loss + terms["z_loss"], terms | {"mixed_loss": loss}

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """For a checkpoint, beside the teacher's."""
        mix = self._config.distillation.model_dump(exclude={"teacher_path"})
        return {"loss": self._loss_record(), **mix}

    def _loss_record(self) -> dict[str, Any] | None:
        """The user's loss by its name and by its value on fixed logits, which shows an edit."""
        if self._loss is None:
            return None
        vocab = self._config.model.vocab_size
        logits = 3 * np.sin(np.arange(_PROBE_TOKENS * vocab)).reshape(-1, vocab)
        targets = np.linspace(0, vocab - 1, _PROBE_TOKENS, dtype=np.int32)
        value = np.nan_to_num(np.float32(jax.jit(self._loss)(np.float32(logits), targets)).mean())
        name = getattr(self._loss, "__name__", type(self._loss).__name__)
        return {"name": self._config.plugins.loss_factory or name, "value": float(value)}


def total_loss(terms: Terms) -> jax.Array:
    """The sum of a step's terms. Where it has a mixed loss, that stands for two of the others."""
    within = ("lm_loss", "distill_loss") if "mixed_loss" in terms else ()
    return jnp.asarray(sum(term for name, term in terms.items() if name not in within))


def _divergence(teacher: jax.Array, student: jax.Array) -> jax.Array:
    """KL(teacher || student), from logits. An id that only one of them has pads its table."""
    shared = min(teacher.shape[-1], student.shape[-1])
    # The student's padding stays in its softmax, so it learns to give those ids nothing.
    log_p, log_q = jax.nn.log_softmax(teacher[:, :shared]), jax.nn.log_softmax(student)[:, :shared]
    p = jnp.exp(log_p)
    return jnp.where(p == 0, 0, p * (log_p - log_q)).sum(-1)


def _load_loss(config: Config, loss: UserLoss | None) -> UserLoss | None:
    """The given one, or else loss_factory's, after a trial on shapes."""
    if loss is None and config.plugins.loss_factory:
        loss = plugins.load(config, "loss_factory", config.plugins.loss_factory)
    if loss is None:
        return None
    logits = jax.ShapeDtypeStruct((_PROBE_TOKENS, config.model.vocab_size), jnp.float32)
    targets = jax.ShapeDtypeStruct((_PROBE_TOKENS,), jnp.int32)
    problem = "it should take logits [..., vocab] and targets [...], and give each token's loss"
    with refusing(config, "loss", loss, problem):
        losses = jax.eval_shape(lambda *arrays: loss(*arrays), logits, targets)
        if (found := getattr(losses, "shape", type(losses).__name__)) != targets.shape:
            raise ValueError(f"for targets of shape {targets.shape}, it gave {found}")
        if not jnp.issubdtype(losses.dtype, jnp.floating):
            raise ValueError(f"it gave {losses.dtype}")
    return loss


def check_loss_is_given(config: Config, before: Mapping[str, Any], now: Objective) -> None:
    """`before` is a stored record. A run's config.yml has every key, so it doesn't count."""
    is_turned_off = config.is_chosen("loss_factory") and not config.origins["loss_factory"].file
    if not now.record["loss"] and before.get("loss") and not is_turned_off:
        problem = (
            f"the run was trained with a loss of its own, {before['loss']['name']}. Name it here "
            'or give it to the Trainer. To go on with the cross-entropy, pass loss_factory=""'
        )
        raise config.error(problem, "loss_factory")


def with_changes_of_objective(
    changes: Changes, config: Config, before: Mapping[str, Any], now: Mapping[str, Any]
) -> Changes:
    """Adds what differs between a checkpoint's record and today's. Another teacher is refused."""
    changes = dict(changes)
    old, new = before.get("loss"), now["loss"]
    if (old or new) and not (old and new and np.isclose(old["value"], new["value"], rtol=1e-3)):
        changes["loss"] = {"old": old, "new": new}
    old, new = before.get("teacher"), now["teacher"]
    if not (old and new):
        return changes
    if is_same_teacher(old, new):
        changes.pop("teacher_path", None)  # it may have moved
    elif config.data.allow_data_change:
        changes["teacher"] = {"old": old["digest"], "new": new["digest"]}
    else:
        problem = (
            f"the teacher has changed since the run learned from {old['source']}. "
            "Name the same weights, or go on with these by allow_data_change=true"
        )
        raise config.error(problem, "teacher_path")
    # A phase may have set these.
    keys = [key for key in ("distill_alpha", "distill_temperature") if before[key] != now[key]]
    return changes | {key: {"old": before[key], "new": now[key]} for key in keys}
