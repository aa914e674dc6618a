"""Runs an attention kernel on each device's rows and heads."""

import functools
import importlib
from typing import Any

import jax

from durax.kernels.context_parallel import on_whole_rows
from durax.parallel.sharding import mesh_axes, on_each_shard, spec

# A kernel is the function `NAME_attention`, in the module of that name or in one of these.
_MODULES = {"dot_product": "masking", "cudnn_packed": "cudnn_attention"}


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
    # Only the chosen kernel is imported, because Pallas is slow to load.
    module = _MODULES.get(kernel, f"{kernel}_attention")
    chosen = getattr(importlib.import_module(f"durax.kernels.{module}"), f"{kernel}_attention")

    def attend(query: Any, key: Any, value: Any, segment_ids: Any, sinks: Any) -> jax.Array:
        return chosen(query, key, value, segment_ids, window=window, soft_cap=soft_cap, sinks=sinks)

    context_axes = mesh_axes("length")
    shard = functools.partial(on_whole_rows, attend, context_axes) if context_axes else attend
    piece = spec("batch", "heads", "length", None)
    in_specs = (piece, piece, piece, spec("batch", None), spec("heads"))
    return on_each_shard(shard, in_specs, piece)(query, key, value, segment_ids, sinks)
