"""What a step says about the model's condition: in all, and layer by layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from durax.data.batch import Batch
from durax.model import Model, Params
from durax.model.execution import MAX_SCORE
from durax.model.params import by_name
from durax.model.user_model import AnyModel

Metrics = dict[str, jax.Array]


def global_norm(tree: Any) -> jax.Array:
    return jnp.sqrt(sum(jnp.square(jnp.float32(leaf)).sum() for leaf in jax.tree.leaves(tree)))


def weight_norm(model: AnyModel, params: Params) -> jax.Array:
    layouts = by_name(model.layouts)
    return global_norm({n: x for n, x in by_name(params).items() if layouts[n].kind != "buffer"})


def expert_metrics(sums: dict[str, Any]) -> Metrics:
    """The busiest and the idlest expert of any layer."""
    if "expert_load" not in sums:
        return {}
    load = _relative(sums["expert_load"])
    return {"expert_load_max": load.max(), "expert_load_min": load.min()}


def layer_metrics(
    model: AnyModel, old: Params, new: Params, gradients: Params, sums: dict[str, Any], batch: Batch
) -> Metrics:
    """An array for each metric, with an entry for each layer."""
    layouts = by_name(model.layouts)
    layers = {
        name: np.array(indices)
        for name, layout in layouts.items()
        if layout.kind != "buffer" and (indices := model.layer_indices(name)) is not None
    }
    if not layers:
        return {}

    def norms(tree: Params) -> jax.Array:
        squares = jnp.zeros(1 + max(indices.max() for indices in layers.values()))
        for name, array in by_name(tree).items():
            if name in layers:
                axes = range(1 if len(layers[name]) > 1 else 0, array.ndim)
                squares = squares.at[layers[name]].add(jnp.square(jnp.float32(array)).sum(axes))
        return jnp.sqrt(squares)

    metrics = {
        "layers/grad_norm": norms(gradients),
        "layers/param_norm": norms(new),
        "layers/update_norm": norms(jax.tree.map(lambda a, b: jnp.float32(a) - b, new, old)),
    }
    if "residual_square" in sums:
        tokens = jnp.maximum((batch.segment_ids != 0).sum(), 1)
        metrics["layers/residual_rms"] = jnp.sqrt(sums["residual_square"] / tokens)
    if "expert_load" in sums:
        metrics["layers/expert_load"] = _relative(sums["expert_load"])
    if MAX_SCORE in sums and isinstance(model, Model):
        # By name, since a DeltaNet layer has none.
        for layer, heads in zip(model.attention_layers, sums[MAX_SCORE], strict=True):
            metrics[f"layers/{MAX_SCORE}/{layer}"] = heads.max()
    return metrics


def _relative(load: jax.Array) -> jax.Array:
    """`[layers, experts]` token counts, scaled so that an even load is 1."""
    return load / jnp.maximum(load.mean(-1, keepdims=True), 1e-9)
