"""Logical axis names, and the mesh axes that split each. A name without a rule stays whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from durax.config.division import BATCH_AXES

RULES: dict[str, tuple[str, ...]] = {
    "batch": BATCH_AXES,
    "length": ("context",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("expert",),
    # Parameters only: a matrix rests in pieces along its width, and is gathered when it is used.
    "embed": ("fsdp", "context", "expert"),
    "expert_embed": ("fsdp", "context"),
}


def mesh_axes(*names: str | None) -> tuple[str, ...]:
    """The mesh axes that split these names here: an enclosing `shard_map` has taken its own."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = (axis for name in names for axis in RULES.get(name or "", ()))
    return tuple(axis for axis in axes if axis in mesh.auto_axes and mesh.shape[axis] > 1)


def on_cpu() -> bool:
    """Whether the program being traced is for CPUs. It may be for devices that aren't here."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.platform if device else jax.default_backend()) == "cpu"


def on_lone_cpu() -> bool:
    return on_cpu() and jax.sharding.get_abstract_mesh().size <= 1


def computed_once(tree: Any) -> Any:
    """On a CPU, keep XLA from computing these arrays again in each of their uses."""
    return jax.lax.optimization_barrier(tree) if on_cpu() else tree


def shard_count(*names: str) -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in mesh_axes(*names))


def spec(*names: str | None) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes(name) or None for name in names))


def constrain(x: jax.Array, *names: str | None) -> jax.Array:
    """Split the array as its axes' names say, and keep it whole along the others."""
    is_alone = jax.sharding.get_abstract_mesh().size <= 1
    return x if is_alone else jax.lax.with_sharding_constraint(x, spec(*names))


def on_each_shard(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    """Run a kernel on each device's own piece, where it names its collectives itself."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return function
    return jax.shard_map(
        function,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=frozenset(mesh.auto_axes),
        # Pallas kernels don't say along which axes their results vary.
        check_vma=False,
    )


def stored_sharding(mesh: Mesh, names: Sequence[str | None], shape: Sequence[int]) -> NamedSharding:
    """Where an array rests between steps. An axis splits only as far as its size divides."""
    dimensions = []
    for name, size in zip(names, shape, strict=True):
        axes = []
        for axis in RULES.get(name or "", ()):
            if mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0:
                axes.append(axis)
                size //= mesh.shape[axis]
        dimensions.append(tuple(axes) or None)
    return NamedSharding(mesh, PartitionSpec(*dimensions))


def stored_array(
    mesh: Mesh, names: Sequence[str | None], shape: Sequence[int], dtype: Any
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=stored_sharding(mesh, names, shape))


def shardings_of(template: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, template)


def filled(template: Any, values: Any) -> Any:
    """Copies of host values in the template's shapes, types and shardings. Nothing compiles."""

    def place(leaf: jax.ShapeDtypeStruct, value: Any) -> jax.Array:
        whole = np.broadcast_to(value, leaf.shape)
        # A copy, since a CPU device would adopt the caller's memory and then update it in place.
        return jax.make_array_from_callback(
            leaf.shape, leaf.sharding, lambda index: np.array(whole[index], leaf.dtype)
        )

    return jax.tree.map(place, template, values)
