"""Stores float32 results in bfloat16 without losing the small changes.

bfloat16 has 8 bits of precision: rounded to the nearest, a norm's scale of 1 never takes a step
below 0.002. Rounded up or down at random, in proportion to the distance, its mean is right.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from durax.model.draws import HashRng


class Rounding:
    """The noise follows from the seed and each number's place, so no state or mesh changes it."""

    def __init__(self, seed: jax.Array) -> None:
        self._draws = HashRng(seed)

    def __call__(self, exact: jax.Array, dtype: Any) -> jax.Array:
        if dtype != jnp.bfloat16:
            return exact.astype(dtype)
        # A sum of one draw for each axis is as uniform as a draw for each number, and cheaper.
        noise = self._draws.seeds(1)[0]
        for axis, size in enumerate(exact.shape):
            noise += jax.lax.broadcast_in_dim(self._draws.seeds(size), exact.shape, (axis,))
        # bfloat16 is the upper half of float32. The noise carries into it, or doesn't.
        bits = jax.lax.bitcast_convert_type(exact, jnp.uint32) + (noise & np.uint32(0xFFFF))
        return jax.lax.bitcast_convert_type(jnp.uint16(bits >> 16), jnp.bfloat16)
