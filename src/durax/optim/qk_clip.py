"""QK-clip (Kimi Team, 2025): after an update, scale down the heads whose scores were too large.

A head whose largest score was `s` has its scores multiplied by `threshold / s`, through its own
weights. What belongs to it alone takes the root of that on both sides. Where it shares the key with
other heads, or with the values, its query takes all of it.
"""

import jax
import jax.numpy as jnp
import numpy as np

from durax.config import ModelConfig
from durax.model import Params
from durax.model.layer_kinds import LayerKind, layers_by_path
from durax.model.params import by_name, merged, nested


def with_scores_clipped(
    config: ModelConfig,
    params: Params,  # those that are trained: a frozen matrix stays as it is
    scores: jax.Array,  # [layers that attend, heads]
    threshold: float,
) -> Params:
    attending = {
        path: own for path, own in layers_by_path(config).items() if not own[0].has_delta_net
    }
    rows = sorted(number for _, numbers in attending.values() for number in numbers)
    shrinking = threshold / jnp.maximum(scores, threshold)
    named, changes = by_name(params), {}
    for path, (kind, numbers) in attending.items():
        own = shrinking[np.searchsorted(rows, numbers)]
        is_latent = config.attention_type == "mla"
        factors = _latent_factors(config, own) if is_latent else _fused_factors(config, kind, own)
        for within, factor in factors.items():
            if (array := named.get(name := f"{path}/attention/{within}")) is not None:
                # A layer of multi-token prediction is not stacked, hence the reshape.
                changes[name] = (array * factor).reshape(array.shape).astype(array.dtype)
    return merged(params, nested(changes))


def _latent_factors(config: ModelConfig, shrinking: jax.Array) -> dict[str, jax.Array]:
    """For matrices `[layers, inputs, heads, width]`. All heads share the key's rotated part."""
    plain, by_head = config.qk_nope_head_dim, shrinking[:, None, :, None]
    query = by_head ** np.repeat([0.5, 1.0], [plain, config.qk_rope_head_dim])
    key_and_value = by_head ** np.repeat([0.5, 0.0], [plain, config.v_head_dim])
    return {"query/kernel": query, "query_up/kernel": query, "kv_up/kernel": key_and_value}


def _fused_factors(
    config: ModelConfig, kind: LayerKind, shrinking: jax.Array
) -> dict[str, jax.Array]:
    """For `[layers, kv_heads, fused, width]`, along whose third axis lie queries, key and value."""
    shape = config.attention_shape(is_local=kind.window > 0)
    queries = shrinking.reshape(len(shrinking), shape.kv_heads, -1)
    key = value = jnp.ones_like(queries[..., :1])
    if queries.shape[-1] == 1 and not shape.shares_kv:
        queries = key = jnp.sqrt(queries)
    if config.attention_output_gate:  # each query is followed by its gate
        queries = jax.lax.collapse(jnp.stack([queries, jnp.ones_like(queries)], -1), 2)
    fused = jnp.concatenate([queries, key] if shape.shares_kv else [queries, key, value], -1)
    return {"qkv/bias": fused[..., None], "qkv/kernel": fused[:, None, :, :, None]}
