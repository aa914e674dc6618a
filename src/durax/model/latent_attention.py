"""Multi-head latent attention (DeepSeek-V2): all keys and values come from one narrow latent.

Training expands the latent into heads for the fused kernels. Sampling caches the latent alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from durax.config import ModelConfig
from durax.model.attention import appended, attend, attention_products, new_sinks
from durax.model.context import Context, LayerCache
from durax.model.draws import HashRng
from durax.model.layer_kinds import LayerKind
from durax.model.layers import Linear, Norm
from durax.model.rope import rotate, yarn_gain
from durax.parallel.sharding import constrain

# Published models use this for the latents, whatever their other norms use.
_LATENT_EPSILON = 1e-6


class LatentAttention(nnx.Module):
    def __init__(self, config: ModelConfig, draws: HashRng) -> None:
        self.config = config
        embed, bias = {"embed": config.emb_dim}, config.attention_bias
        query_rank, rank = config.q_lora_rank, config.kv_lora_rank

        def heads(width: int) -> dict[str, int]:
            return {"heads": config.num_query_heads, "head_dim": width}

        def from_latent(width: int, outputs: dict[str, int]) -> Linear:
            # As a matrix's input a latent is named `embed`, so that FSDP splits the matrix there.
            return Linear(config, {"embed": width}, outputs, draws, has_fixed_inputs=True)

        queries = heads(config.qk_head_dim)
        if query_rank:
            self.query_down = Linear(config, embed, {"latent": query_rank}, draws, bias)
            self.query_norm = Norm(query_rank, _LATENT_EPSILON)
            self.query_up = from_latent(query_rank, queries)
        else:
            self.query = Linear(config, embed, queries, draws)
        # Beside the latent, this gives the rotated part of the key, which all heads share.
        self.kv_down = Linear(
            config, embed, {"latent": rank + config.qk_rope_head_dim}, draws, bias
        )
        self.kv_norm = Norm(rank, _LATENT_EPSILON)
        key_and_value = heads(config.qk_nope_head_dim + config.v_head_dim)
        self.kv_up = from_latent(rank, key_and_value)
        self.sinks = new_sinks(config)
        values = heads(config.v_head_dim)
        self.gate = Linear(config, embed, values, draws) if config.attention_output_gate else None
        self.out = Linear(
            config, values, embed, draws, config.attention_output_bias, is_output=True
        )

    def __call__(
        self, x: jax.Array, context: Context, kind: LayerKind, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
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
            y = attend(query, key, value, self.sinks, config, context, kind)
        else:
            # The latent serves as one key-value head: its expansions move to the query and output.
            to_key, to_value = jnp.split(self.kv_up.kernel[...].astype(x.dtype), [plain_width], -1)
            query = _joined(jnp.einsum("bhld,rhd->bhlr", plain_query, to_key), rotary_query)
            key = appended(cache[0], _joined(latent[:, None], rotary_key), context)
            y = attend(query, key, key[..., :rank], self.sinks, config, context, kind)
            y, cache = jnp.einsum("bhlr,rhd->bhld", y, to_value), (key,)
        if self.gate:
            y *= jax.nn.sigmoid(to_heads(self.gate, x))
        return self.out(y.swapaxes(1, 2), execution), cache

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
