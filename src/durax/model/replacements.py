"""The user's own Flax NNX modules, in the place of the decoder's attention or MLP."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from durax import plugins
from durax.config import Config
from durax.model import user_layouts
from durax.model.attention import attention_products
from durax.model.context import Context, Statistics
from durax.model.draws import HashRng
from durax.model.flax_layers import sum_gradients_in_float32
from durax.model.layer import Replacements
from durax.model.layer_kinds import LayerKind


class UserAttention(nnx.Module):
    def __init__(self, config: Config, factory: Callable[..., Any], draws: HashRng) -> None:
        self.config, self.module = config.model, _build(config, factory, draws)

    def __call__(
        self, x: jax.Array, context: Context, kind: LayerKind, cache: None
    ) -> tuple[jax.Array, None]:
        return self.module(x, context.positions, context.segment_ids).astype(x.dtype), None

    def empty_cache(self, rows: int, length: int, dtype: Any) -> None:
        return None

    def mixing_products(self, length: int, kind: LayerKind) -> float:
        """A guess: as many as ours."""
        return attention_products(self.config, length, kind)


class UserMlp(nnx.Module):
    def __init__(self, config: Config, factory: Callable[..., Any], draws: HashRng) -> None:
        self.module = _build(config, factory, draws)

    def __call__(
        self, x: jax.Array, context: Context, layer: jax.Array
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


def _build(config: Config, factory: Callable[..., Any], draws: HashRng) -> Any:
    with user_layouts.building():
        module = factory(config, nnx.Rngs(jax.random.key(draws.seeds())))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"it gave a {type(module).__name__}, not a flax.nnx.Module")
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable | jax.Array | np.ndarray) and not isinstance(
            node, nnx.Param
        ):
            raise TypeError(
                f"{'.'.join(map(str, path))} is no nnx.Param, and a layer can hold nothing else. "
                "Compute constants in __call__, and for dropout use dropout_rate"
            )
    user_layouts.assign_layouts(module)
    sum_gradients_in_float32(module, config.execution)
    return module
