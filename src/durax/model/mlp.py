"""The plain or gated MLP."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from durax.config import ModelConfig
from durax.model.context import Context, Statistics
from durax.model.draws import HashRng
from durax.model.layers import Linear, activate, mlp_parts
from durax.parallel.sharding import constrain


class Mlp(nnx.Module):
    def __init__(self, config: ModelConfig, width: int, draws: HashRng) -> None:
        self.activations, self.limit = config.mlp_activations, config.mlp_activations_limit
        embed, mlp, count = {"embed": config.emb_dim}, {"mlp": width}, len(self.activations)
        fused = {"fused": count, **mlp}
        self.up = Linear(config, embed, fused, draws, config.mlp_bias, mlp_parts(config))
        self.down = Linear(config, mlp, embed, draws, config.mlp_bias, is_output=True)

    def __call__(
        self, x: jax.Array, context: Context, layer: jax.Array
    ) -> tuple[jax.Array, Statistics]:
        execution = context.execution
        fused = constrain(self.up(x, execution), "batch", "length", None, "mlp")
        hidden = activate(checkpoint_name(fused, "mlpwi"), self.activations, self.limit)
        return self.down(hidden, execution), {}
