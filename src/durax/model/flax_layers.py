"""Flax's own layers, made to sum their weights' gradients in float32 when they compute in 16 bits.

Flax rounds a weight and then multiplies, so the devices would add up its gradient in 16 bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from durax.config import ExecutionConfig
from durax.kernels.matmul import add_bias, matmul


class MixedLinear(nnx.Linear):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _project(self, inputs, (-1,))


class MixedLinearGeneral(nnx.LinearGeneral):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _project(self, inputs, self.axis)


class MixedEmbed(nnx.Embed):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return jnp.take(jnp.float32(self.embedding[...]), inputs, axis=0).astype(self.dtype)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        query, _ = self.promote_dtype((query, self.embedding[...]), dtype=self.dtype)
        return matmul(query, self.embedding[...].T, 1)


_MIXED = {nnx.Linear: MixedLinear, nnx.LinearGeneral: MixedLinearGeneral, nnx.Embed: MixedEmbed}
# A layer that sets one of these has asked for arithmetic of its own.
_OPTIONS = "precision", "preferred_element_type", "dot_general_cls", "batch_axis"


def sum_gradients_in_float32(module: nnx.Module, config: ExecutionConfig) -> None:
    if config.grad_dtype != "float32":
        return
    for _, layer in nnx.iter_graph(module):
        if type(layer) not in _MIXED or jnp.dtype(layer.dtype or config.weight_dtype).itemsize > 2:
            continue
        has_own_product = getattr(layer, "dot_general", None) not in (None, jax.lax.dot_general)
        if not has_own_product and not any(getattr(layer, name, None) for name in _OPTIONS):
            object.__setattr__(layer, "__class__", _MIXED[type(layer)])


def _project(layer: Any, inputs: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    kernel = layer.kernel[...]
    x, _ = layer.promote_dtype((inputs, kernel), dtype=layer.dtype)
    x = jnp.moveaxis(x, sorted(axis % x.ndim for axis in axes), range(-len(axes), 0))
    y = matmul(x, kernel, len(axes))
    return y if layer.bias is None else add_bias(y, layer.bias[...])
