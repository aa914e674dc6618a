"""Multi-token prediction (DeepSeek-V3): extra layers that each look one token further ahead.

At each place, the layer of depth k joins the state of the layer before it with the token k places
ahead, and predicts that token's target. It shares the decoder's embedding and head.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from durax.config import ModelConfig
from durax.data.batch import NO_LOSS, Batch
from durax.model.context import Context, Statistics
from durax.model.draws import HashRng
from durax.model.layer import Layer, Replacements
from durax.model.layer_kinds import LayerKind
from durax.model.layers import Linear, new_norm


def depth_names(config: ModelConfig) -> list[str]:
    return [f"depth_{depth}" for depth in range(1, config.mtp_num_layers + 1)]


def looking_ahead(batch: Batch, depth: int) -> Batch:
    """The batch as it is `depth` places on. Where that is past a document's end, it is padding."""
    ahead = Batch(*(jnp.pad(array[:, depth:], [(0, 0), (0, depth)]) for array in batch))
    is_same_document = ahead.segment_ids == batch.segment_ids
    blank = Batch(inputs=0, targets=NO_LOSS, segment_ids=0, positions=0)
    return jax.tree.map(lambda array, fill: jnp.where(is_same_document, array, fill), ahead, blank)


class Predictor(nnx.Module):
    def __init__(self, config: ModelConfig, replacements: Replacements, draws: HashRng) -> None:
        width, rotates = config.emb_dim, config.rope_type != "none"
        self.kind = LayerKind("mtp", False, config.num_experts > 1, window=0, rotates=rotates)
        self.embedding_norm, self.state_norm = new_norm(config, width), new_norm(config, width)
        self.join = Linear(config, {"joined": 2 * width}, {"embed": width}, draws)
        self.layer = Layer(config, self.kind, replacements, draws)
        self.final_norm = new_norm(config, width)

    def __call__(
        self, state: jax.Array, embedded: jax.Array, context: Context, number: jax.Array
    ) -> tuple[jax.Array, Statistics]:
        joined = jnp.concatenate([self.embedding_norm(embedded), self.state_norm(state)], axis=-1)
        x = self.join(joined, context.execution)
        x, (statistics, _) = self.layer(x, context, self.kind, number, None)
        return self.final_norm(x), statistics
