"""How training's state is kept: where the optimizer's is, 16-bit weights, and a moving average."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from durax.config import ExecutionConfig
from durax.model import Params
from durax.model.params import HashRng
from durax.parallel.sharding import split_further

_HOST = "pinned_host"


def sharded_over_data(template: Any, config: ExecutionConfig) -> Any:
    """With shard_optimizer_over_data, each copy of the model updates only a part of each array."""
    if not config.shard_optimizer_over_data:
        return template
    return jax.tree.map(lambda array: split_further(array, "data"), template)


def placed(template: Any, config: ExecutionConfig) -> Any:
    """Where the optimizer's state is between steps: perhaps split further, or on the host."""
    template = sharded_over_data(template, config)
    return jax.tree.map(_on_host, template) if config.optimizer_memory_host_offload else template


def _on_host(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if not array.ndim:
        return array
    sharding = array.sharding.with_memory_kind(_HOST)
    if sharding.memory_kind is None:
        # The absent GPUs of a plan list no memories, so JAX dropped the kind without a word.
        sharding = sharding.update(mesh=sharding.mesh.abstract_mesh, memory_kind=_HOST)
    return array.update(sharding=sharding)


def on_devices(state: Any, not_before: jax.Array | None = None) -> Any:
    """Inside a program: the state with its offloaded arrays on the devices."""

    def fetch(array: jax.Array) -> jax.Array:
        if jax.typeof(array).memory_space != jax.memory.Space.Host:
            return array
        # Unhindered, the compiler starts every copy at once, while the activations need the room.
        array, _ = jax.lax.optimization_barrier((array, not_before))
        return jax.device_put(array, jax.memory.Space.Device)

    return jax.tree.map(fetch, state)


class StochasticRounding:
    """Stores float32 results in bfloat16 without losing the small changes.

    bfloat16 has 8 bits of precision: rounded to the nearest, a norm's scale of 1 never takes a step
    below 0.002. Rounded up or down at random, in proportion to the distance, its mean is right.
    The noise follows from the seed and each number's place, so no state or mesh changes it.
    """

    def __init__(self, seed: jax.Array) -> None:
        self._rng = HashRng(seed)

    def __call__(self, exact: jax.Array, dtype: Any) -> jax.Array:
        if dtype != jnp.bfloat16:
            return exact.astype(dtype)
        # A sum of one draw for each axis is as uniform as a draw for each number, and cheaper.
        noise = self._rng.seeds(1)[0]
        for axis, size in enumerate(exact.shape):
            noise += jax.lax.broadcast_in_dim(self._rng.seeds(size), exact.shape, (axis,))
        # bfloat16 is the upper half of float32. The noise carries into it, or doesn't.
        bits = jax.lax.bitcast_convert_type(exact, jnp.uint32) + (noise & np.uint32(0xFFFF))
        return jax.lax.bitcast_convert_type(jnp.uint16(bits >> 16), jnp.bfloat16)


def averaged(average: Params, params: Params, decay: float, step: jax.Array) -> Params:
    """The moving average of the weights. After `step` 0 it is the first trained weights.

    Until it spans `1 / (1 - decay)` steps, it spans about the last tenth of the run: this is
    polynomial-decay averaging (Shamir and Zhang, 2013).
    """
    rounded, share = StochasticRounding(~step), jnp.maximum(1 - decay, 9 / (step + 9))

    def one(old: jax.Array, param: jax.Array) -> jax.Array:
        if not jnp.issubdtype(param.dtype, jnp.floating):
            return param
        return rounded(old + share * (jnp.float32(param) - old), old.dtype)

    return jax.tree.map(one, average, params)
