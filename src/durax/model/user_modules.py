"""A user's Flax NNX modules: how they are built, and how they replace our attention or MLP."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from durax import plugins
from durax.config import Config, ExecutionConfig
from durax.config.schema import MESH_AXES
from durax.kernels.matmul import add_bias, matmul
from durax.model.attention import attention_products
from durax.model.decoder import Replacements
from durax.model.execution import LayerContext, MixerOutput, Statistics
from durax.model.layer_kinds import LayerKind
from durax.model.params import HashRng, ParamLayout
from durax.parallel.sharding import ANY, RULES

# Flax's guides call the tensor axis `model`.
_SYNONYMS = {"model": "tensor"}


class UserAttention(nnx.Module):
    def __init__(self, config: Config, factory: Callable[..., Any], rng: HashRng) -> None:
        self.config, self.module = config.model, _build(config, factory, rng)

    def __call__(
        self, x: jax.Array, context: LayerContext, kind: LayerKind, cache: None
    ) -> MixerOutput:
        return self.module(x, context.positions, context.segment_ids).astype(x.dtype), {}, None

    def empty_cache(self, rows: int, length: int, dtype: Any) -> None:
        return None

    def mixing_products(self, length: int, kind: LayerKind) -> float:
        """A guess: as many as ours."""
        return attention_products(self.config, length, kind)


class UserMlp(nnx.Module):
    def __init__(self, config: Config, factory: Callable[..., Any], rng: HashRng) -> None:
        self.module = _build(config, factory, rng)

    def __call__(
        self, x: jax.Array, context: LayerContext, layer: jax.Array
    ) -> tuple[jax.Array, Statistics]:
        return self.module(x).astype(x.dtype), {}


def load_replacements(config: Config, dtype: Any) -> Replacements:
    """Import what the config names, and try each on shapes alone."""
    shape = 2, config.execution.max_target_length
    x = jax.ShapeDtypeStruct((*shape, config.model.emb_dim), dtype)
    ids = jax.ShapeDtypeStruct(shape, jnp.int32)
    attention = _load(config, "attention_factory", {"x": x, "positions": ids, "segment_ids": ids})
    mlp = _load(config, "mlp_factory", {"x": x})
    return Replacements(
        attention=functools.partial(UserAttention, config, attention) if attention else None,
        mlp=functools.partial(UserMlp, config, mlp) if mlp else None,
    )


def _load(config: Config, key: str, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    if not getattr(config, key):
        return None
    factory: Callable[..., Any] = plugins.load(config, key, getattr(config, key))
    usage = f"It is called with (config, rngs), and its module with ({', '.join(arguments)})"
    try:
        output = jax.eval_shape(
            lambda seed, *arrays: _build(config, factory, HashRng(seed))(*arrays),
            0,
            *arguments.values(),
        )
    except Exception as error:  # the user's code may raise anything
        raise config.error(f"{type(error).__name__}: {error}. {usage}", key) from error
    found, expected = getattr(output, "shape", None), arguments["x"].shape
    if found != expected:
        gives = f"a {type(output).__name__}" if found is None else f"the shape {list(found)}"
        raise config.error(f"it gives {gives} for an x of {list(expected)}. Keep x's shape", key)
    return factory


def _build(config: Config, factory: Callable[..., Any], rng: HashRng) -> Any:
    module = build_module(config, factory, rng.seeds(), vocab_size=0)
    for path, node in nnx.iter_graph(module):
        is_array = isinstance(node, nnx.Variable | jax.Array | np.ndarray)
        if is_array and not isinstance(node, nnx.Param):
            raise TypeError(
                f"{'.'.join(map(str, path))} is no nnx.Param, and a layer can hold nothing else. "
                "Compute constants in __call__, and for dropout use dropout_rate"
            )
    return module


def build_module(config: Config, factory: Callable[..., Any], seed: Any, vocab_size: int) -> Any:
    """The user's module, with a layout for each variable. A matrix of `vocab_size` is a head."""
    # Flax would apply its sharding annotations at once, to no mesh.
    with nnx.use_eager_sharding(False):
        module = factory(config, nnx.Rngs(jax.random.key(seed)))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"it gave a {type(module).__name__}, not a flax.nnx.Module")
    nodes = dict(nnx.iter_graph(module))
    for path, node in nodes.items():
        if isinstance(node, nnx.Variable) and not node.has_metadata("role"):
            node.set_metadata(role=_layout_of(nodes.get(path[:-1]), path[-1], node, vocab_size))
        elif type(node) in _MIXED and _would_sum_in_16_bits(node, config.execution):
            object.__setattr__(node, "__class__", _MIXED[type(node)])
    return module


def _layout_of(owner: Any, name: Any, variable: Any, vocab_size: int) -> ParamLayout:
    """For the attribute `name` of the layer `owner`."""
    shape: tuple[int, ...] = getattr(variable, "shape", ())
    axes = _annotated_axes(variable, len(shape)) or (ANY,) * len(shape)
    if not isinstance(variable, nnx.Param):
        return ParamLayout(axes, "buffer")
    if len(shape) < 2 or name in ("bias", "scale"):
        return ParamLayout(axes, "vector")
    if isinstance(owner, nnx.Embed) or shape[-1] == vocab_size:
        return ParamLayout(axes, "embedding")
    if isinstance(owner, nnx.LinearGeneral):
        return ParamLayout(axes, "matrix", len(owner.in_features), len(owner.out_features))
    if isinstance(owner, nnx.Conv):
        return ParamLayout(axes, "matrix", len(owner.kernel_size) + 1, 1)
    return ParamLayout(axes, "matrix", 1, 1)


def _annotated_axes(variable: Any, ndim: int) -> tuple[str, ...] | None:
    """What `nnx.with_partitioning` or `out_sharding` asked for, as `stored_sharding` reads it."""
    if not isinstance(variable, nnx.Variable) or not variable.get_metadata("out_sharding", None):
        return None
    asked = nnx.get_partition_spec(variable).get_value()
    if len(asked) > ndim:
        raise ValueError(f"the sharding {tuple(asked)} has more axes than its array's {ndim}")
    axes = []
    for entry in asked:
        names = [_SYNONYMS.get(n, n) for n in ([entry] if isinstance(entry, str) else entry or [])]
        for unknown in [name for name in names if name not in (*MESH_AXES, *RULES)]:
            known = ", ".join(dict.fromkeys([*MESH_AXES, *_SYNONYMS, *RULES]))
            raise ValueError(f"a sharding names the axis `{unknown}`. The axes are {known}")
        axes.append("+".join(names))
    return (*axes, *[""] * (ndim - len(axes)))


class MixedLinear(nnx.Linear):
    """Flax rounds a weight and then multiplies, so devices would add up its gradient in 16 bits.

    This class and the next two compute what Flax's do, with our product's float32 sums.
    """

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


_MIXED: dict[Any, Any] = {
    nnx.Linear: MixedLinear,
    nnx.LinearGeneral: MixedLinearGeneral,
    nnx.Embed: MixedEmbed,
}


def _would_sum_in_16_bits(layer: Any, config: ExecutionConfig) -> bool:
    """Against grad_dtype, and not because the user chose the layer's arithmetic."""
    is_narrow = jnp.dtype(layer.dtype or config.weight_dtype).itemsize == 2
    has_own_product = getattr(layer, "dot_general", None) not in (None, jax.lax.dot_general)
    options = "precision", "preferred_element_type", "dot_general_cls", "batch_axis"
    is_stock = not has_own_product and not any(getattr(layer, name, None) for name in options)
    return config.grad_dtype == "float32" and is_narrow and is_stock


def _project(layer: Any, inputs: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    kernel = layer.kernel[...]
    x, _ = layer.promote_dtype((inputs, kernel), dtype=layer.dtype)
    x = jnp.moveaxis(x, sorted(axis % x.ndim for axis in axes), range(-len(axes), 0))
    y = matmul(x, kernel, len(axes))
    return y if layer.bias is None else add_bias(y, layer.bias[...])
