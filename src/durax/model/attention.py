"""Grouped-query attention."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from durax.config import ModelConfig
from durax.kernels.attention import attention
from durax.kernels.masking import dot_product_attention
from durax.model.context import Context, LayerCache
from durax.model.draws import HashRng
from durax.model.layer_kinds import LayerKind
from durax.model.layers import Linear, Norm, new_norm, vector
from durax.model.rope import rotate
from durax.parallel.sharding import constrain


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, draws: HashRng) -> None:
        self.config = config
        embed, head = {"embed": config.emb_dim}, {"head_dim": config.head_dim}
        # Each key-value head sits beside its queries, so tensor parallelism splits them together.
        # With an output gate, each query is followed by its gate.
        queries = config.num_query_heads // config.num_kv_heads
        parts = {
            "query": queries * (2 if config.attention_output_gate else 1),
            "key": 1,
            "value": 1,
        }
        fused = {"heads": config.num_kv_heads, "fused": sum(parts.values()), **head}
        self.qkv = Linear(config, embed, fused, draws, config.attention_bias, parts)
        self.query_norm = _head_norm(config, config.num_query_heads)
        self.key_norm = _head_norm(config, config.num_kv_heads)
        self.sinks = new_sinks(config)
        heads = {"heads": config.num_query_heads, **head}
        self.out = Linear(config, heads, embed, draws, config.attention_output_bias, is_output=True)

    def __call__(
        self, x: jax.Array, context: Context, kind: LayerKind, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        config, execution = self.config, context.execution
        qkv = constrain(self.qkv(x, execution), "batch", "length", "heads")
        qkv = checkpoint_name(qkv, "qkv_proj")
        parts = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
        query, key, value = (jax.lax.collapse(part, 2, 4).swapaxes(1, 2) for part in parts)
        gate = None
        if config.attention_output_gate:
            query, gate = query[:, ::2], query[:, 1::2]
        if self.query_norm and self.key_norm:
            query = self._normalized(query, self.query_norm)
            key = self._normalized(key, self.key_norm)
        query *= (config.query_pre_attn_scalar or config.head_dim) ** -0.5
        query, key = (rotate(part, context.rotation(kind)) for part in (query, key))

        if cache is not None:
            key, value = cache = (
                appended(cache[0], key, context),
                appended(cache[1], value, context),
            )
        y = attend(query, key, value, self.sinks, config, context, kind)
        if gate is not None:
            y *= jax.nn.sigmoid(gate)
        return self.out(y.swapaxes(1, 2), execution), cache

    def _normalized(self, x: jax.Array, norm: Norm) -> jax.Array:
        if not self.config.qk_norm_across_heads:
            return norm(x)
        by_token = x.swapaxes(1, 2)
        return norm(jax.lax.collapse(by_token, 2)).reshape(by_token.shape).swapaxes(1, 2)

    def empty_cache(self, rows: int, length: int, dtype: Any) -> LayerCache:
        shape = rows, self.config.num_kv_heads, length, self.config.head_dim
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)

    def mixing_products(self, length: int, kind: LayerKind) -> float:
        return attention_products(self.config, length, kind)


def _head_norm(config: ModelConfig, heads: int) -> Norm | None:
    if not config.use_qk_norm:
        return None
    return new_norm(config, config.head_dim * (heads if config.qk_norm_across_heads else 1))


def new_sinks(config: ModelConfig) -> nnx.Param | None:
    return vector({"heads": config.num_query_heads}) if config.attention_sink else None


def appended(cached: jax.Array, new: jax.Array, context: Context) -> jax.Array:
    """`[batch, heads, capacity, width]` with the new tokens after those that it holds."""
    assert context.cache_start is not None
    return jax.lax.dynamic_update_slice_in_dim(cached, new, context.cache_start, 2)


def attend(
    query: jax.Array,  # [batch, heads, length, qk_head_dim], already scaled
    key: jax.Array,  # [batch, kv_heads, length, qk_head_dim]; while sampling, the whole cache
    value: jax.Array,
    sinks: nnx.Param | None,
    config: ModelConfig,
    context: Context,
    kind: LayerKind,
) -> jax.Array:  # [batch, heads, length, value_head_dim]
    options: dict[str, Any] = {
        "window": kind.window,
        "soft_cap": config.attn_logits_soft_cap,
        "sinks": None if sinks is None else jnp.float32(sinks[...]),
    }
    if context.cache_start is None:
        kernel = context.execution.attention
        return attention(query, key, value, context.segment_ids, kernel=kernel, **options)
    one_document = jnp.ones((len(key), key.shape[2]), jnp.int32)
    return dot_product_attention(query, key, value, one_document, context.cache_start, **options)


def attention_products(config: ModelConfig, length: int, kind: LayerKind) -> float:
    """A token's multiplications by keys and values, on average over a causal row."""
    span = min(kind.window or length, length)
    keys_seen = span - span**2 / (2 * length)
    return config.num_query_heads * (config.qk_head_dim + config.value_head_dim) * keys_seen
