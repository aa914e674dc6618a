"""The tables at both ends of the decoder: from ids to vectors, and back to logits."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from durax.config import ModelConfig
from durax.kernels.rows import take_rows
from durax.model.blocks import random_normal
from durax.model.execution import Execution
from durax.model.params import HashRng, ParamLayout
from durax.parallel.sharding import (
    constrain,
    dividing_axes,
    mesh_axes,
    on_each_shard,
    shard_count,
    spec,
)


def _base_width(config: ModelConfig) -> int:
    """Under muP the tables start, and are scaled, as those of the base width would be."""
    return config.mup_base_emb_dim or config.emb_dim


def embedding_factor(config: ModelConfig) -> float:
    return math.sqrt(_base_width(config)) if config.scale_embeddings else 1.0


def logit_divisor(config: ModelConfig) -> float:
    divisor = config.emb_dim / _base_width(config)
    if config.logits_via_embedding and config.normalize_embedding_logits:
        divisor *= math.sqrt(_base_width(config))
    return divisor


class Embedding(nnx.Module):
    def __init__(self, config: ModelConfig, rng: HashRng) -> None:
        self.factor = embedding_factor(config)
        # A table that is also an unscaled head has to start small, or the first logits are huge.
        is_raw_head = config.logits_via_embedding and not config.normalize_embedding_logits
        deviation = _base_width(config) ** -0.5 if is_raw_head or config.scale_embeddings else 1.0
        self.tokens = _table(config, "vocab", config.vocab_size, deviation, rng)
        rows = config.trainable_position_size
        self.positions = _table(config, "positions", rows, deviation, rng) if rows > 0 else None

    def __call__(self, tokens: jax.Array, positions: jax.Array, execution: Execution) -> jax.Array:
        table = self.tokens[...]
        rows_name = "vocab" if _splits_evenly(table) else None
        x = _look_up(table, rows_name, tokens, execution) * self.factor
        if self.positions is not None:
            x += _look_up(self.positions[...], None, positions, execution)
        return constrain(x.astype(execution.dtype), "batch", "length")


class Head(nnx.Module):
    def __init__(self, config: ModelConfig, rng: HashRng) -> None:
        self.kernel = _table(config, "vocab", config.vocab_size, _base_width(config) ** -0.5, rng)


def for_the_loss(hidden: jax.Array, head: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The hidden states and the head, laid out as the loss takes them."""
    is_even = _splits_evenly(head)
    if shard_count("embed") > 1:
        # Backward, this reduces the head's gradient to its shards before the layers start.
        # Otherwise every device may hold all of it, in float32, until they have finished.
        hidden, head = jax.lax.optimization_barrier((hidden, head))
        head = constrain(head, "vocab" if is_even else None, "embed")
    # The loss pads an uneven head, which the compiler can do only while it is whole.
    return hidden, head if is_even else constrain(head)


def _table(config: ModelConfig, name: str, rows: int, deviation: float, rng: HashRng) -> nnx.Param:
    axes = {name: rows, "embed": config.emb_dim}
    return random_normal(rng, axes, deviation, ParamLayout(tuple(axes), "embedding"))


def _splits_evenly(table: jax.Array) -> bool:
    return len(table) % shard_count("vocab") == 0


def _look_up(
    table: jax.Array, rows_name: str | None, ids: jax.Array, execution: Execution
) -> jax.Array:
    """`table[ids]`, split by hand: on mixed meshes XLA replicates it, or aborts on its gradient."""
    axes, width_axes = mesh_axes(rows_name), dividing_axes("embed", table.shape[1])
    # Devices add up a gradient in the type of its argument.
    sum_type = jnp.float32 if execution.grad_dtype == jnp.float32 else execution.dtype
    table = table.astype(sum_type) if mesh_axes("batch", "length", "vocab") else table

    def take(piece: jax.Array, ids: jax.Array) -> jax.Array:
        if width_axes:
            piece = _whole_width(piece, execution.dtype, width_axes)
        piece = jnp.float32(piece)  # a frequent token's gradient is a long sum
        if not axes:
            return take_rows(piece, ids)
        return jax.lax.psum(take_rows(piece, ids - jax.lax.axis_index(axes) * len(piece)), axes)

    # Sampling brings lengths that don't divide.
    sizes = zip(("batch", "length"), ids.shape, strict=True)
    split = spec(*(None if size % shard_count(name) else name for name, size in sizes))
    pieces = PartitionSpec(axes or None, width_axes or None)
    return on_each_shard(take, (pieces, split), split)(table, ids)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _whole_width(piece: jax.Array, dtype: Any, axes: tuple[str, ...]) -> jax.Array:
    """Travels in `dtype`. Left to the compiler, every device would get the whole gradient."""
    return jax.lax.all_gather(piece.astype(dtype), axes, axis=1, tiled=True).astype(piece.dtype)


def _scatter_sum(dtype: Any, axes: tuple[str, ...], saved: None, gradient: jax.Array) -> Any:
    return (jax.lax.psum_scatter(gradient, axes, scatter_dimension=1, tiled=True),)


_whole_width.defvjp(lambda *arguments: (_whole_width(*arguments), None), _scatter_sum)
