"""This process's share of the state, copied to host memory. Making it is all that a save blocks."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from durax import background
from durax.checkpoint.checksum import MODULUS, checksum
from durax.errors import DuraxError
from durax.parallel import hosts

Origin = tuple[int, ...]
THREADS = 8
_FINITE_BLOCK = 1 << 20


@dataclasses.dataclass
class HostArray:
    """The shards of an array that this process writes, by the index of their first element."""

    shape: tuple[int, ...]
    dtype: np.dtype
    shard_shape: tuple[int, ...]
    shards: dict[Origin, np.ndarray]
    replicas: dict[Origin, np.ndarray]  # shards that it holds too, and another process writes


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves under the names that Orbax gives them, such as params.head.kernel."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def origin_of(index: tuple[slice, ...] | None) -> Origin:
    return tuple(part.start or 0 for part in index or ())


def take_snapshot(state: Any, with_replicas: bool = False) -> Any:
    """A tree of HostArrays that stays as it is when the next step donates `state`."""
    arrays, structure = jax.tree.flatten(state)
    to_write = [_shards_to_write(array, turn) for turn, array in enumerate(arrays)]
    to_copy = [_all_shards(array) for array in arrays] if with_replicas else to_write
    for own in to_copy:
        for data in own.values():
            data.copy_to_host_async()
    with background.Pool("snapshot", THREADS) as pool:
        copies = [{at: pool.submit(_to_host, data) for at, data in own.items()} for own in to_copy]
    leaves = [
        HostArray(
            array.shape,
            array.dtype,
            array.sharding.shard_shape(array.shape),
            shards={at: copy.result() for at, copy in own.items() if at in written},
            replicas={at: copy.result() for at, copy in own.items() if at not in written},
        )
        for array, own, written in zip(arrays, copies, to_write, strict=True)
    ]
    return jax.tree.unflatten(structure, leaves)


def describe(snapshot: Any, exchange: str = "checkpoint checksums") -> dict[str, dict[str, Any]]:
    """Each whole array's shape, dtype and checksum. Refuses a state that isn't finite."""
    arrays: dict[str, HostArray] = named_leaves(snapshot)

    def own_shares() -> list[int]:
        return background.parallel_map(lambda name: _share(name, arrays[name]), arrays, THREADS)

    totals = hosts.summed(exchange, own_shares)
    return {
        name: {
            "shape": list(array.shape),
            "dtype": array.dtype.name,
            "checksum": f"{total % MODULUS:016x}",
        }
        for (name, array), total in zip(arrays.items(), totals, strict=True)
    }


def _all_shards(array: jax.Array) -> dict[Origin, jax.Array]:
    return {origin_of(shard.index): shard.data for shard in array.addressable_shards if array.size}


def _shards_to_write(array: jax.Array, turn: int) -> dict[Origin, jax.Array]:
    if not array.size:
        return {}
    # Replicas take turns, so that a data-parallel job doesn't write everything from one host.
    sharding = array.sharding
    replicas = sharding.num_devices * math.prod(sharding.shard_shape(array.shape)) // array.size
    return {
        origin_of(shard.index): shard.data
        for shard in array.addressable_shards
        if shard.replica_id == turn % replicas
    }


def _to_host(data: jax.Array) -> np.ndarray:
    # On a CPU, asarray is a view of the buffer that the next step overwrites.
    return np.array(data) if next(iter(data.devices())).platform == "cpu" else np.asarray(data)


def _share(name: str, array: HostArray) -> int:
    if jnp.issubdtype(array.dtype, jnp.floating) and not all(map(_finite, array.shards.values())):
        raise DuraxError(f"{name} holds NaN or infinity, so the state is not saved")
    return sum(checksum(shard, origin) for origin, shard in array.shards.items())


def _finite(shard: np.ndarray) -> bool:
    blocks = np.array_split(shard.reshape(-1), 1 + shard.size // _FINITE_BLOCK)
    return all(np.isfinite(block).all() for block in blocks)
