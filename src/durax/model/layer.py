"""One layer: a mixer, which moves information between tokens, and then an MLP."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from durax.config import ModelConfig
from durax.model.attention import Attention
from durax.model.context import Context, LayerCache, Statistics
from durax.model.delta_net import DeltaNet
from durax.model.draws import HashRng
from durax.model.experts import Experts
from durax.model.latent_attention import LatentAttention
from durax.model.layer_kinds import LayerKind
from durax.model.layers import Norm, dropout, new_norm
from durax.model.mlp import Mlp
from durax.parallel.sharding import constrain


class Replacements(NamedTuple):
    """What makes the user's own modules, where they stand in for ours."""

    attention: Callable[[HashRng], nnx.Module] | None = None
    mlp: Callable[[HashRng], nnx.Module] | None = None


class Layer(nnx.Module):
    def __init__(
        self, config: ModelConfig, kind: LayerKind, replacements: Replacements, draws: HashRng
    ) -> None:
        def norm_if(is_wanted: bool) -> Norm | None:
            return new_norm(config, config.emb_dim) if is_wanted else None

        self.dropout_rate = config.dropout_rate
        self.attention_norm = norm_if(config.use_pre_norm)
        self.attention = _new_mixer(config, kind, replacements, draws)
        self.post_attention_norm = norm_if(config.use_post_attn_norm)
        self.mlp_norm = norm_if(config.use_pre_norm)
        self.mlp = _new_mlp(config, kind, replacements, draws)
        self.post_mlp_norm = norm_if(config.use_post_ffw_norm)

    def __call__(
        self,
        x: jax.Array,  # [batch, length, embed]
        context: Context,
        kind: LayerKind,
        number: jax.Array,
        cache: LayerCache | None,
    ) -> tuple[jax.Array, tuple[Statistics, LayerCache | None]]:
        def branch(y: jax.Array, name: str, norm: Norm | None, salt: jax.Array) -> jax.Array:
            y = _through(norm, checkpoint_name(constrain(y, "batch", "length"), name))
            return dropout(y, self.dropout_rate, context.dropout_keys, salt)

        x = constrain(x, "batch", "length")
        y, cache = self.attention(_through(self.attention_norm, x), context, kind, cache)
        x += branch(y, "out_proj", self.post_attention_norm, 2 * number + 1)
        y, statistics = self.mlp(_through(self.mlp_norm, x), context, number)
        x += branch(y, "mlpwo", self.post_mlp_norm, 2 * number + 2)

        # The compiler drops this from programs that don't ask for it.
        mean_square = jnp.square(jnp.float32(jax.lax.stop_gradient(x))).mean(-1)
        residual_square = jnp.where(context.is_token, mean_square, 0).sum()
        return x, (statistics | {"residual_square": residual_square}, cache)


def _through(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


def _new_mixer(
    config: ModelConfig, kind: LayerKind, replacements: Replacements, draws: HashRng
) -> Any:
    """Each kind also has `empty_cache` for sampling, and `mixing_products` for counting FLOPs."""
    if kind.has_delta_net:
        return DeltaNet(config, draws)
    if replacements.attention:
        return replacements.attention(draws)
    if config.attention_type == "mla":
        return LatentAttention(config, draws)
    return Attention(config, draws)


def _new_mlp(
    config: ModelConfig, kind: LayerKind, replacements: Replacements, draws: HashRng
) -> Any:
    if kind.has_experts:
        return Experts(config, draws)
    if replacements.mlp:
        return replacements.mlp(draws)
    return Mlp(config, config.dense_mlp_dim, draws)
