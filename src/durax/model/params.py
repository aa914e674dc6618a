"""Parameters: a nested dict of arrays, each with a name, a layout and random first values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

# Names are paths such as `layers/mlp/up/kernel`.
Params = dict[str, Any]


def by_name(tree: Params) -> dict[str, Any]:
    return traverse_util.flatten_dict(tree, sep="/")


def nested(named: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(named, sep="/")


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def subset(tree: Params, like: Params) -> Params:
    """The entries of `tree` that `like` also has."""
    named = by_name(tree)
    return nested({name: named[name] for name in by_name(like)})


def merged(tree: Params, changes: Params) -> Params:
    """`tree`, with the entries that `changes` has replaced."""
    named = by_name(changes)
    return jax.tree.map_with_path(lambda path, old: named.get(name_of(path), old), tree)


@dataclasses.dataclass(frozen=True)
class ParamLayout:
    """What sharding and the optimizers need to know about a parameter."""

    # The logical names of its last axes. Any axis before them stacks the layers.
    axes: tuple[str, ...]
    # embedding (the head too), matrix, vector (norms and biases), or buffer (no gradient moves it).
    kind: str
    # A matrix's last axes are its inputs, then its outputs.
    input_axes: int = 0
    output_axes: int = 0
    # Along the axis named `fused`, the sizes and the names of the matrices that share one product.
    parts: tuple[int, ...] = ()
    part_names: tuple[str, ...] = ()
    # Whether its inputs stay as many when the model is widened, whatever their names say.
    has_fixed_inputs: bool = False

    def names(self, ndim: int) -> tuple[str, ...]:
        return ("layers",) * (ndim - len(self.axes)) + self.axes

    def stack_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The sizes of the leading axes, which count layers and experts."""
        own_axes = self.input_axes + self.output_axes or len(self.axes)
        return tuple(shape[: len(shape) - own_axes])

    def split(self, array: jax.Array) -> list[jax.Array]:
        """Each fused part as `[*stack, inputs, outputs]`, or for a bias as `[*stack, outputs]`."""
        if not self.output_axes:
            return [array]
        parts = [array]
        if self.parts:
            parts = jnp.split(array, np.cumsum(self.parts[:-1], dtype=int), self._fused_axis)
        stack = self.stack_shape(array.shape)
        inputs = [math.prod(array.shape[len(stack) : -self.output_axes])] if self.input_axes else []
        return [part.reshape(*stack, *inputs, -1) for part in parts]

    def join(self, parts: Sequence[jax.Array], shape: Sequence[int]) -> jax.Array:
        """Undoes `split`."""
        if not self.parts:
            return parts[0].reshape(shape)
        part_shape = list(shape)
        part_shape[self._fused_axis] = -1
        return jnp.concatenate([part.reshape(part_shape) for part in parts], self._fused_axis)

    def part_axes(self, ndim: int) -> tuple[str, ...]:
        """The names of the axes that `split` gives. Joined axes are named after their first."""
        names = self.names(ndim)
        if not self.output_axes:
            return names
        stack = ndim - self.input_axes - self.output_axes
        outputs = next((name for name in names[-self.output_axes :] if name != "fused"), "fused")
        return *names[: stack + bool(self.input_axes)], outputs

    @property
    def _fused_axis(self) -> int:
        return self.axes.index("fused") - len(self.axes)


class HashRng:
    """Random numbers as a hash of the seed and each number's place. Each call gives new ones.

    They are the same on any mesh, and on a CPU they compile several times as fast as `jax.random`.
    """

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
