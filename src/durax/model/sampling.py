"""Continues a sequence of tokens, with a cache where the model has one."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from durax.config import Config, SamplingConfig
from durax.errors import DuraxError
from durax.model.decoder import Cache
from durax.model.model import Model
from durax.model.params import Params
from durax.model.user_model import AnyModel
from durax.parallel.sharding import shard_count

# Prompts are read, and caches sized, in pieces of this length, so few programs are ever compiled.
PIECE = 64


def sample(
    model: AnyModel,
    params: Params,
    prompt: Sequence[int],
    config: Config,
    vocab_size: int,
    reader: "Reader | None" = None,
    stop_ids: Collection[int] = (),
) -> Iterator[int]:
    """Up to max_new_tokens ids below `vocab_size`, or fewer if one of `stop_ids` comes up.

    Call it under `model.context()`. Several calls may share a `reader` that has room for each, and
    so compile once.
    """
    context = context_length(config)
    if len(prompt) > context:
        problem = f"the prompt has {len(prompt)} tokens, and the model's context {context}"
        raise config.error(f"{problem}. Shorten it, or raise the length", "max_target_length")
    total = len(prompt) + config.sampling.max_new_tokens
    reader = reader or new_reader(model, params, min(total, context))
    reader.restart()
    # Every process draws the same numbers from the same logits.
    random = np.random.default_rng(config.run.init_weights_seed)
    # A stop token may be listed only beside the vocabulary, with an id past its last.
    allowed = np.union1d(np.arange(vocab_size), np.array([*stop_ids], int))
    tokens, unread = list(prompt), list(prompt)
    while len(tokens) < total:
        if reader.length + len(unread) > context:
            # Past the positions that it was trained on, a model writes nonsense.
            reader.restart()
            unread = tokens[-max(context // 2, 1) :]
        chances = probabilities(reader.read(unread)[allowed], config.sampling)
        token = int(random.choice(allowed, p=chances))
        if token in stop_ids:
            return
        tokens.append(token)
        unread = [token]
        yield token


def context_length(config: Config) -> int:
    """The longest sequence that the model is known to handle."""
    model, rows = config.model, config.execution.max_target_length
    if model.trainable_position_size > 0:
        return model.trainable_position_size
    if model.max_position_embeddings and config.is_default("max_target_length"):
        return model.max_position_embeddings
    # Training on longer rows extends a published model's context.
    return max(model.max_position_embeddings or 0, rows)


def probabilities(logits: np.ndarray, options: SamplingConfig) -> np.ndarray:
    """Each token's chance after the temperature, then top_k, then top_p."""
    if not np.isfinite(logits).all():
        raise DuraxError(
            "the model's logits are not finite. If its weights are, try dtype=float32."
        )
    chances = np.zeros(len(logits))
    if options.temperature == 0:
        chances[logits.argmax()] = 1
        return chances
    likeliest = np.argsort(-logits, kind="stable")[: options.top_k or None]
    kept = np.exp((logits[likeliest].astype(np.float64) - logits.max()) / options.temperature)
    kept[np.cumsum(kept) - kept >= options.top_p * kept.sum()] = 0
    chances[likeliest] = kept / kept.sum()
    return chances


class CachedReader:
    """Reads one sequence, a few tokens at a time."""

    def __init__(self, model: Model, params: Params, capacity: int) -> None:
        self._model, self._params = model, params
        # A mesh that splits rows needs one for each shard, so the sequence is repeated.
        self._rows, self._capacity = shard_count("batch"), -(-capacity // PIECE) * PIECE
        everywhere = NamedSharding(model.mesh, PartitionSpec())
        self._extend = jax.jit(
            functools.partial(_extend, model), donate_argnums=1, out_shardings=(everywhere, None)
        )
        self.restart()

    def restart(self) -> None:
        self.length, self._cache = 0, self._model.init_cache(self._rows, self._capacity)

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits of the token that follows these."""
        while tokens:
            # No piece is padded: a recurrent state would take the padding in for good.
            width = PIECE if len(tokens) >= PIECE else 1
            piece, tokens = (
                np.tile(np.array(tokens[:width], np.int32), (self._rows, 1)),
                tokens[width:],
            )
            logits, self._cache = self._extend(self._params, self._cache, piece, self.length)
            self.length += width
        return np.asarray(logits)


def _extend(
    model: Model, params: Params, cache: Cache, tokens: jax.Array, start: jax.Array
) -> tuple[jax.Array, Any]:
    logits, longer = model.extend(params, cache, tokens, start)
    return logits[0, -1], longer


class WholeTextReader:
    """For a model without a cache: reads the whole text again for each token."""

    def __init__(self, model: AnyModel, params: Params, capacity: int) -> None:
        self.length, self._params = 0, params
        # The model is causal, so what lies after the text changes nothing in it.
        self._text = np.zeros(capacity, np.int32)
        self._logits_at = jax.jit(
            lambda params, rows, place: model.logits(params, rows)[0, place],
            out_shardings=NamedSharding(model.mesh, PartitionSpec()),
        )

    def restart(self) -> None:
        self.length = 0

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        self._text[self.length : self.length + len(tokens)] = tokens
        self.length += len(tokens)
        rows = np.tile(self._text, (shard_count("batch"), 1))
        return np.asarray(self._logits_at(self._params, rows, self.length - 1))


Reader = CachedReader | WholeTextReader


def new_reader(model: AnyModel, params: Params, capacity: int) -> Reader:
    if isinstance(model, Model) and jax.eval_shape(lambda: model.init_cache(1, 1)) is not None:
        return CachedReader(model, params, capacity)
    return WholeTextReader(model, params, capacity)
