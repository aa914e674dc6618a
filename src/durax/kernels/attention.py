"""Runs an attention kernel on each device's rows and heads."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from durax.kernels import tiles
from durax.kernels.xla_attention import largest_score_of_each_query
from durax.parallel.sharding import mesh_axes, on_each_shard, spec

# A kernel is the function `NAME_attention` in the module `NAME_attention`, apart from these.
_MODULES = {
    "dot_product": "xla",
    "blockwise": "xla",
    "cudnn_packed": "cudnn",
    "splash_fused": "splash",
}


def attention(
    query: jax.Array,  # [batch, heads, length, head_dim], already scaled
    key: jax.Array,  # [batch, kv_heads, length, head_dim]
    value: jax.Array,  # [batch, kv_heads, length, value_dim]
    segment_ids: jax.Array,  # [batch, length]
    *,
    kernel: str,
    window: int,
    soft_cap: float,
    sinks: jax.Array | None = None,  # [heads], the score of one more key, whose value is zero
) -> jax.Array:  # [batch, heads, length, value_dim]
    name, tile = tiles.split(kernel)
    # Only the chosen kernel is imported, because Pallas is slow to load.
    module = importlib.import_module(f"durax.kernels.{_MODULES.get(name, name)}_attention")
    chosen = getattr(module, f"{name}_attention")
    chosen = functools.partial(chosen, block=tile) if tile else chosen

    def attend(query: Any, key: Any, value: Any, segment_ids: Any, sinks: Any) -> jax.Array:
        return chosen(query, key, value, segment_ids, window=window, soft_cap=soft_cap, sinks=sinks)

    return _on_each_device(attend)(query, key, value, segment_ids, sinks)


def largest_scores(
    query: jax.Array, key: jax.Array, segment_ids: jax.Array, window: int
) -> jax.Array:  # [batch, heads, length]
    """Each query's largest score among the keys that it sees, before any soft cap.

    Fused kernels don't give it, so this computes the scores once more. It has no gradient.
    """

    def measure(query: Any, key: Any, value: Any, segment_ids: Any, sinks: Any) -> jax.Array:
        return largest_score_of_each_query(query, key, segment_ids, window)

    query, key = jax.lax.stop_gradient((query, key))
    return _on_each_device(measure)(query, key, key, segment_ids, None)[..., 0]


def _on_each_device(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    context_axes = mesh_axes("length")
    shard = functools.partial(_on_whole_rows, attend, context_axes) if context_axes else attend
    piece = spec("batch", "heads", "length", None)
    in_specs = (piece, piece, piece, spec("batch", None), spec("heads"))
    return on_each_shard(shard, in_specs, piece)


def _on_whole_rows(
    attend: Callable[..., jax.Array],
    axes: tuple[str, ...],
    query: jax.Array,  # [batch, heads, length / devices, head_dim]
    key: jax.Array,  # [batch, kv_heads, length / devices, head_dim]
    value: jax.Array,
    segment_ids: jax.Array,  # [batch, length]
    sinks: jax.Array | None,  # [heads]
) -> jax.Array:
    """Context parallelism, inside a `shard_map` whose `axes` split the length.

    The devices trade their piece of every head for the whole length of a few heads, attend, and
    trade back. Each then has the same causal triangle to compute, so the work is balanced wherever
    documents begin, and every kernel works unchanged.
    """
    heads, kv_heads, devices = query.shape[1], key.shape[1], jax.lax.axis_size(axes)
    copies = key_copies(heads, kv_heads, devices)
    key, value = (jnp.repeat(x, copies, axis=1) for x in (key, value))
    groups = kv_heads * copies

    def to_whole_rows(x: jax.Array) -> jax.Array:
        # Heads of zeros fill up what still doesn't divide.
        missing = -groups % devices * (x.shape[1] // groups)
        x = jnp.pad(x, [(0, 0), (0, missing), (0, 0), (0, 0)])
        return jax.lax.all_to_all(x, axes, split_axis=1, concat_axis=2, tiled=True)

    query, key, value = map(to_whole_rows, (query, key, value))
    if sinks is not None:
        by_device = jnp.pad(sinks, (0, query.shape[1] * devices - heads)).reshape(devices, -1)
        sinks = by_device[jax.lax.axis_index(axes)]
    output = attend(query, key, value, segment_ids, sinks)
    return jax.lax.all_to_all(output, axes, split_axis=2, concat_axis=1, tiled=True)[:, :heads]


def key_copies(heads: int, kv_heads: int, devices: int) -> int:
    """The fewest copies of each key-value head that leave a device the fewest query heads."""
    group = heads // kv_heads
    choices = (copies for copies in range(1, group + 1) if group % copies == 0)
    return min(choices, key=lambda copies: -(-kv_heads * copies // devices) * (group // copies))
