"""Grouped-query attention, and multi-head latent attention."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from durax.config import ModelConfig
from durax.kernels.attention import attention, largest_scores
from durax.kernels.xla_attention import HIDDEN, dot_product_attention
from durax.model.blocks import Linear, Norm, new_norm, normalized, vector
from durax.model.execution import MAX_SCORE, LayerCache, LayerContext, MixerOutput, Statistics
from durax.model.layer_kinds import LayerKind
from durax.model.params import HashRng
from durax.model.rope import rotate, yarn_gain
from durax.parallel.sharding import constrain

# Published models use this for the latents, whatever their other norms use.
_LATENT_EPSILON = 1e-6


class GroupedQueryAttention(nnx.Module):
    def __init__(self, config: ModelConfig, kind: LayerKind, rng: HashRng) -> None:
        shape = config.attention_shape(is_local=kind.window > 0)
        self.config, self.shape = config, shape
        embed, head = {"embed": config.emb_dim}, {"head_dim": shape.key_dim}
        # Each key-value head sits beside its queries, so tensor parallelism splits them together.
        # With an output gate, each query is followed by its gate.
        queries = config.num_query_heads // shape.kv_heads
        parts = {"query": queries * (2 if config.attention_output_gate else 1), "key": 1}
        if not shape.shares_kv:
            parts["value"] = 1
        fused = {"heads": shape.kv_heads, "fused": sum(parts.values()), **head}
        self.qkv = Linear(config, embed, fused, rng, config.attention_bias, parts)
        self.query_norm = _head_norm(config, config.num_query_heads, shape.key_dim)
        self.key_norm = _head_norm(config, shape.kv_heads, shape.key_dim)
        self.sinks = _new_sinks(config)
        heads = {"heads": config.num_query_heads, **head}
        self.out = Linear(config, heads, embed, rng, config.attention_output_bias, is_output=True)

    def __call__(
        self, x: jax.Array, context: LayerContext, kind: LayerKind, cache: LayerCache | None
    ) -> MixerOutput:
        config, execution = self.config, context.execution
        qkv = constrain(self.qkv(x, execution), "batch", "length", "heads")
        qkv = checkpoint_name(qkv, "qkv_proj")
        parts = jnp.split(qkv, np.cumsum(self.qkv.kernel.role.parts[:-1]), axis=3)
        query, key, *values = (jax.lax.collapse(part, 2, 4).swapaxes(1, 2) for part in parts)
        value = key if self.shape.shares_kv else values[0]
        if config.use_v_norm:
            value = normalized(value, config.normalization_layer_epsilon).astype(value.dtype)
        gate = None
        if config.attention_output_gate:
            query, gate = query[:, ::2], query[:, 1::2]
        if self.query_norm and self.key_norm:
            query = self._normalized(query, self.query_norm)
            key = self._normalized(key, self.key_norm)
        query *= (config.query_pre_attn_scalar or self.shape.key_dim) ** -0.5
        query, key = (rotate(part, context.rotation(kind)) for part in (query, key))

        if cache is not None:
            key, value = cache = (
                _appended(cache[0], key, context),
                _appended(cache[1], value, context),
            )
        y, statistics = _attend(query, key, value, self.sinks, config, context, kind)
        if gate is not None:
            y *= jax.nn.sigmoid(gate)
        return self.out(y.swapaxes(1, 2), execution), statistics, cache

    def _normalized(self, x: jax.Array, norm: Norm) -> jax.Array:
        if not self.config.qk_norm_across_heads:
            return norm(x)
        by_token = x.swapaxes(1, 2)
        return norm(jax.lax.collapse(by_token, 2)).reshape(by_token.shape).swapaxes(1, 2)

    def empty_cache(self, rows: int, length: int, dtype: Any) -> LayerCache:
        shape = rows, self.shape.kv_heads, length, self.shape.key_dim
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)

    def mixing_products(self, length: int, kind: LayerKind) -> float:
        return attention_products(self.config, length, kind)


def _head_norm(config: ModelConfig, heads: int, width: int) -> Norm | None:
    if not config.use_qk_norm:
        return None
    # Undivided scores would start far too sharp, so the two norms begin with the usual divisor.
    start = width**-0.25 if config.query_pre_attn_scalar == 1 else 1.0
    return new_norm(config, width * (heads if config.qk_norm_across_heads else 1), start)


def _new_sinks(config: ModelConfig) -> nnx.Param | None:
    return vector({"heads": config.num_query_heads}) if config.attention_sink else None


def _appended(cached: jax.Array, new: jax.Array, context: LayerContext) -> jax.Array:
    """`[batch, heads, capacity, width]` with the new tokens after those that it holds."""
    assert context.cache_start is not None
    return jax.lax.dynamic_update_slice_in_dim(cached, new, context.cache_start, 2)


def _attend(
    query: jax.Array,  # [batch, heads, length, qk_head_dim], already scaled
    key: jax.Array,  # [batch, kv_heads, length, qk_head_dim]; while sampling, the whole cache
    value: jax.Array,
    sinks: nnx.Param | None,
    config: ModelConfig,
    context: LayerContext,
    kind: LayerKind,
) -> tuple[jax.Array, Statistics]:  # [batch, heads, length, value_dim]
    options: dict[str, Any] = {
        "window": kind.window,
        "soft_cap": config.attn_logits_soft_cap,
        "sinks": None if sinks is None else jnp.float32(sinks[...]),
    }
    if context.cache_start is not None:
        one_document = jnp.ones((len(key), key.shape[2]), jnp.int32)
        y = dot_product_attention(query, key, value, one_document, context.cache_start, **options)
        return y, {}
    kernel = context.execution.attention_kernel(kind)
    y = attention(query, key, value, context.segment_ids, kernel=kernel, **options)
    if not context.measures_scores:
        return y, {}
    scores = largest_scores(query, key, context.segment_ids, kind.window)
    return y, {MAX_SCORE: jnp.where(context.is_token[:, None], scores, HIDDEN).max((0, 2))}


def attention_products(config: ModelConfig, length: int, kind: LayerKind) -> float:
    """A token's multiplications by keys and values, on average over a causal row."""
    span = min(kind.window or length, length)
    keys_seen = span - span**2 / (2 * length)
    shape = config.attention_shape(is_local=kind.window > 0)
    return config.num_query_heads * (shape.key_dim + shape.value_dim) * keys_seen


class LatentAttention(nnx.Module):
    """DeepSeek-V2's attention, in which all keys and values come from one narrow latent.

    Training expands the latent into heads for the fused kernels. Sampling caches the latent alone.
    """

    def __init__(self, config: ModelConfig, rng: HashRng) -> None:
        self.config = config
        embed, bias = {"embed": config.emb_dim}, config.attention_bias
        query_rank, rank = config.q_lora_rank, config.kv_lora_rank

        def heads(width: int) -> dict[str, int]:
            return {"heads": config.num_query_heads, "head_dim": width}

        def from_latent(width: int, outputs: dict[str, int]) -> Linear:
            # As a matrix's input a latent is named `embed`, so that FSDP splits the matrix there.
            return Linear(config, {"embed": width}, outputs, rng, has_fixed_inputs=True)

        queries = heads(config.qk_head_dim)
        if query_rank:
            self.query_down = Linear(config, embed, {"latent": query_rank}, rng, bias)
            self.query_norm = Norm(query_rank, _LATENT_EPSILON)
            self.query_up = from_latent(query_rank, queries)
        else:
            self.query = Linear(config, embed, queries, rng)
        # Beside the latent, this gives the rotated part of the key, which all heads share.
        self.kv_down = Linear(config, embed, {"latent": rank + config.qk_rope_head_dim}, rng, bias)
        self.kv_norm = Norm(rank, _LATENT_EPSILON)
        key_and_value = heads(config.qk_nope_head_dim + config.v_head_dim)
        self.kv_up = from_latent(rank, key_and_value)
        self.sinks = _new_sinks(config)
        values = heads(config.v_head_dim)
        self.gate = Linear(config, embed, values, rng) if config.attention_output_gate else None
        self.out = Linear(config, values, embed, rng, config.attention_output_bias, is_output=True)

    def __call__(
        self, x: jax.Array, context: LayerContext, kind: LayerKind, cache: LayerCache | None
    ) -> MixerOutput:
        config, execution = self.config, context.execution
        plain_width, rank = config.qk_nope_head_dim, config.kv_lora_rank

        def to_latent(matrix: Linear) -> jax.Array:
            return checkpoint_name(constrain(matrix(x, execution), "batch", "length"), "qkv_proj")

        def to_heads(matrix: Linear, source: jax.Array) -> jax.Array:
            heads = constrain(matrix(source, execution), "batch", "length", "heads")
            return checkpoint_name(heads, "qkv_proj").swapaxes(1, 2)

        def rotated(part: jax.Array) -> jax.Array:
            return rotate(part, context.rotation(kind), config.rope_interleave)

        if config.q_lora_rank:
            query = to_heads(self.query_up, self.query_norm(to_latent(self.query_down)))
        else:
            query = to_heads(self.query, x)
        query *= self._score_scale(kind)
        plain_query, rotary_query = jnp.split(query, [plain_width], axis=-1)
        latent, rotary_key = jnp.split(to_latent(self.kv_down), [rank], axis=-1)
        latent = self.kv_norm(latent)
        rotary_query, rotary_key = rotated(rotary_query), rotated(rotary_key[:, None])

        if cache is None:
            plain_key, value = jnp.split(to_heads(self.kv_up, latent), [plain_width], axis=-1)
            query = _joined(plain_query, rotary_query)
            key = _joined(plain_key, jnp.broadcast_to(rotary_key, rotary_query.shape))
            y, statistics = _attend(query, key, value, self.sinks, config, context, kind)
        else:
            # The latent serves as one key-value head: its expansions move to the query and output.
            to_key, to_value = jnp.split(self.kv_up.kernel[...].astype(x.dtype), [plain_width], -1)
            query = _joined(jnp.einsum("bhld,rhd->bhlr", plain_query, to_key), rotary_query)
            key = _appended(cache[0], _joined(latent[:, None], rotary_key), context)
            y, statistics = _attend(query, key, key[..., :rank], self.sinks, config, context, kind)
            y, cache = jnp.einsum("bhlr,rhd->bhld", y, to_value), (key,)
        if self.gate:
            y *= jax.nn.sigmoid(to_heads(self.gate, x))
        return self.out(y.swapaxes(1, 2), execution), statistics, cache

    def _score_scale(self, kind: LayerKind) -> float:
        config = self.config
        scale = float((config.query_pre_attn_scalar or config.qk_head_dim) ** -0.5)
        if config.rope_type == "yarn" and kind.rotates:
            scale *= yarn_gain(config.rope_factor, config.mscale) ** 2
        return scale

    def empty_cache(self, rows: int, length: int, dtype: Any) -> LayerCache:
        width = self.config.kv_lora_rank + self.config.qk_rope_head_dim
        return (jnp.zeros((rows, 1, length, width), dtype),)

    def mixing_products(self, length: int, kind: LayerKind) -> float:
        return attention_products(self.config, length, kind)


def _joined(plain: jax.Array, rotary: jax.Array) -> jax.Array:
    return jnp.concatenate([plain, rotary], axis=-1)
