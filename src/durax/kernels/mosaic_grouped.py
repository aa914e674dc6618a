"""JAX's grouped products for Hopper's tensor cores, in 16 bits.

Each tile of a result has one writer, so a rerun gives the same bits.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

from durax.kernels.rows import only_grouped

# Four stages of these, and the result, fit Hopper's 227 KiB of shared memory.
_TILE, _STEP, _STAGES = 128, 64, 4


def product(
    tile_width: int, rows: Array, matrices: Array, sizes: Array, dtype: Any, transposed: bool
) -> Array:
    tiling = _tiling(_TILE, math.gcd(matrices.shape[1 if transposed else 2], tile_width or _TILE))
    out = ragged_dot(_padded(rows), matrices, group_sizes=sizes, transpose_rhs=transposed, **tiling)
    return only_grouped(out[: len(rows)], sizes).astype(dtype)  # the other rows are never written


def matrix_gradients(tile_width: int, rows: Array, d_out: Array, sizes: Array) -> Array:
    tiling = _tiling(math.gcd(rows.shape[1], _TILE), math.gcd(d_out.shape[1], tile_width or _TILE))
    # It multiplies the rows beyond a group by zero, which wouldn't remove a NaN.
    rows, d_out = (_padded(only_grouped(x, sizes)) for x in (rows, d_out))
    return transposed_ragged_dot(rows, d_out, group_sizes=sizes, **tiling)


def _padded(rows: Array) -> Array:
    return jnp.pad(rows, [(0, -len(rows) % _TILE), (0, 0)])


def _tiling(height: int, width: int) -> dict[str, Any]:
    blocks = {"block_m": height, "block_n": width, "block_k": _STEP}
    return blocks | {"max_concurrent_steps": _STAGES, "grid_block_n": 4}
