"""The building blocks of a layer. Each parameter carries its logical axes."""

import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from durax.config import ModelConfig
from durax.kernels.matmul import add_bias, matmul
from durax.model.execution import Execution, LayerContext, Statistics
from durax.model.params import HashRng, ParamLayout
from durax.parallel.sharding import constrain

Axes = Mapping[str, int]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": lambda x: jax.nn.gelu(x, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
    "linear": lambda x: x,
    "linear_plus_one": lambda x: x + 1,
}


def vector(axes: Axes, value: ArrayLike = 0.0) -> nnx.Param:
    return nnx.Param(jnp.full(tuple(axes.values()), value), role=ParamLayout(tuple(axes), "vector"))


def random_normal(rng: HashRng, axes: Axes, deviation: float, layout: ParamLayout) -> nnx.Param:
    return nnx.Param(deviation * rng.normal(*axes.values()), role=layout)


class Linear(nnx.Module):
    """Contracts the last axes of its argument. `copies` adds leading axes, for experts."""

    def __init__(
        self,
        config: ModelConfig,
        inputs: Axes,
        outputs: Axes,
        rng: HashRng,
        bias: bool = False,
        parts: Axes | None = None,  # the matrices along the axis `fused`
        copies: Axes | None = None,
        is_output: bool = False,  # whether it is the last matrix before the residual sum
        has_fixed_inputs: bool = False,
    ) -> None:
        copies, parts = copies or {}, parts or {}
        axes = {**copies, **inputs, **outputs}
        deviation = math.sqrt(config.dense_init_scale / math.prod(inputs.values()))
        if is_output and config.zero_init_output_projections:
            deviation = 0.0
        fused = tuple(parts.values()), tuple(parts)
        layout = ParamLayout(
            tuple(axes), "matrix", len(inputs), len(outputs), *fused, has_fixed_inputs
        )
        bias_layout = ParamLayout((*copies, *outputs), "vector", 0, len(outputs), *fused)
        zeros = jnp.zeros((*copies.values(), *outputs.values()))
        self.input_axes = len(inputs)
        self.kernel = random_normal(rng, axes, deviation, layout)
        self.bias = nnx.Param(zeros, role=bias_layout) if bias else None

    def __call__(self, x: jax.Array, execution: Execution, quantize: bool = True) -> jax.Array:
        quantization = execution.quantization if quantize else ""
        y = matmul(x, self.kernel[...], self.input_axes, quantization, execution.grad_dtype)
        return y if self.bias is None else add_bias(y, self.bias[...])


class Norm(nnx.Module):
    """RMSNorm, or LayerNorm if `centred`, over the last axis and in float32."""

    def __init__(
        self,
        width: int,
        epsilon: float,
        unit_offset: bool = False,
        centred: bool = False,
        start: float = 1.0,  # the first scale
    ) -> None:
        self.epsilon, self.offset = epsilon, float(unit_offset)
        self.scale = vector({"norm": width}, start - self.offset)
        self.bias = vector({"norm": width}) if centred else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y = normalized(y, self.epsilon)
        y *= self.scale[...].astype(jnp.float32) + self.offset
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def normalized(x: jax.Array, epsilon: float) -> jax.Array:
    """In float32, with a root mean square of 1 along the last axis."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def new_norm(config: ModelConfig, width: int, start: float = 1.0) -> Norm:
    """The kind of norm that the config asks for."""
    centred = config.normalization_type == "layernorm"
    epsilon, unit_offset = config.normalization_layer_epsilon, config.normalization_unit_offset
    return Norm(width, epsilon, unit_offset, centred, start)


def through(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


def mlp_parts(config: ModelConfig) -> Axes:
    return {"gate": 1, "up": 1} if len(config.mlp_activations) == 2 else {}


# Cheap to compute again, and its intermediate arrays are the largest in a layer.
@functools.partial(jax.checkpoint, static_argnums=(1, 2))
def activate(fused: jax.Array, activations: tuple[str, ...], limit: float) -> jax.Array:
    """`[..., len(activations), mlp]` to `[..., mlp]`: the product of the activated parts."""
    gate, *others = jnp.unstack(fused, axis=-2)
    if limit > 0:
        gate, others = jnp.minimum(gate, limit), [jnp.clip(x, -limit, limit) for x in others]
    parts = zip(activations, (gate, *others), strict=True)
    first, *factors = (ACTIVATIONS[name](part) for name, part in parts)
    return math.prod(factors, start=first)


def dropout(
    x: jax.Array, rate: float, row_keys: jax.Array | None, salt: jax.Array | int
) -> jax.Array:
    """Each row has a key of its own, so neither the mesh nor accumulation changes its mask."""
    if row_keys is None or not rate:
        return x
    keep = jax.vmap(
        lambda key: jax.random.bernoulli(jax.random.fold_in(key, salt), 1 - rate, x.shape[1:])
    )
    return jnp.where(keep(row_keys), x / (1 - rate), 0)


class Mlp(nnx.Module):
    """Plain, or gated."""

    def __init__(self, config: ModelConfig, width: int, rng: HashRng) -> None:
        self.activations, self.limit = config.mlp_activations, config.mlp_activations_limit
        embed, mlp, count = {"embed": config.emb_dim}, {"mlp": width}, len(self.activations)
        fused = {"fused": count, **mlp}
        self.up = Linear(config, embed, fused, rng, config.mlp_bias, mlp_parts(config))
        self.down = Linear(config, mlp, embed, rng, config.mlp_bias, is_output=True)

    def __call__(
        self, x: jax.Array, context: LayerContext, layer: jax.Array
    ) -> tuple[jax.Array, Statistics]:
        execution = context.execution
        fused = constrain(self.up(x, execution), "batch", "length", None, "mlp")
        hidden = activate(checkpoint_name(fused, "mlpwi"), self.activations, self.limit)
        return self.down(hidden, execution), {}
