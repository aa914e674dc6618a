"""Random first weights, as a hash of the seed and each number's place.

They are the same on any mesh, and on a CPU they compile several times as fast as `jax.random`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np


class HashRng:
    """Each call gives new numbers."""

    def __init__(self, seed: jax.Array) -> None:
        self._seed, self._calls = _scramble(jnp.uint32(seed)), 0

    def seeds(self, *shape: int) -> jax.Array:
        """Distinct uint32 numbers."""
        self._calls += 1
        places = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return _scramble(_scramble(places) + _scramble(self._seed + np.uint32(self._calls)))

    def normal(self, *shape: int) -> jax.Array:
        # Two counters, since a large array has more places than 32 bits can number.
        bits = _scramble(self.seeds(*shape[:-1], 1) ^ self.seeds(shape[-1]))
        between_minus_one_and_one = (jnp.float32(bits >> 9) + 0.5) / 2**22 - 1
        return math.sqrt(2) * jax.lax.erf_inv(between_minus_one_and_one)


def hashed(*numbers: jax.Array) -> jax.Array:
    """Random-looking uint32 numbers that depend on these integer arrays, broadcast together."""
    state = jnp.uint32(1)
    for number in numbers:
        state = _scramble(state + jnp.uint32(number))
    return state


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's last step: one to one, and each bit in flips half of the bits out."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
