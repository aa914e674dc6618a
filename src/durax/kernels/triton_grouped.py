"""The grouped product for GPUs: one launch, in which each program owns a tile of the result.

No tile holds rows of two groups, and each has one writer, so a rerun gives the same bits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from durax.parallel.sharding import on_cpu

# Three stages of these fit the 99 KiB of shared memory that the smaller GPUs have.
_TILE, _STEP_BYTES = 128, 128
_LAUNCH = triton.CompilerParams(num_warps=8, num_stages=3)
# Widths are padded to a multiple of this, since Triton's tiles are powers of two.
_NARROWEST = 32


def product(
    tile_width: int, rows: Array, matrices: Array, sizes: Array, dtype: Any, transposed: bool
) -> Array:
    if rows.dtype.itemsize == 1 and not transposed:
        # Tensor cores read 8-bit operands only along the axis that they sum over.
        return product(tile_width, rows, matrices.mT, sizes, dtype, transposed=True)
    output_axis = 1 if transposed else 2
    outputs = matrices.shape[output_axis]
    rows, matrices = _widened(rows), _widened(matrices)
    count, inputs = rows.shape
    width = matrices.shape[output_axis]
    columns = math.gcd(width, tile_width or _TILE)
    step = math.gcd(inputs, _STEP_BYTES // rows.dtype.itemsize)
    sum_type = jnp.int32 if rows.dtype == jnp.int8 else jnp.float32

    def grouped_product(tiles_ref: Any, rows_ref: Any, matrices_ref: Any, out_ref: Any) -> None:
        # Programs that run together share their rows, and find them in the cache.
        tile, column = (f(pl.program_id(0), width // columns) for f in (lax.div, lax.rem))
        group, start, end = (tiles_ref[field, tile] for field in range(3))
        ours, across = pl.ds(start, _TILE), pl.ds(column * columns, columns)
        in_group = (start + jnp.arange(_TILE) < end)[:, None]

        def add_step(index: Array, total: Array) -> Array:
            along = pl.ds(index * step, step)
            left = triton.load(rows_ref.at[ours, along], mask=in_group, other=0.0)
            if transposed:
                right = matrices_ref[group, across, along].T
            else:
                right = matrices_ref[group, along, across]
            return total + jnp.dot(left, right, preferred_element_type=sum_type)

        steps = (group < len(sizes)).astype(jnp.int32) * (inputs // step)
        total = lax.fori_loop(0, steps, add_step, jnp.zeros((_TILE, columns), sum_type))
        triton.store(out_ref.at[ours, across], total.astype(dtype), mask=in_group)

    tiles = _tiles(sizes, count)
    out = pl.pallas_call(
        grouped_product,
        out_shape=jax.ShapeDtypeStruct((count, width), dtype),
        grid=(tiles.shape[1] * (width // columns),),
        compiler_params=_LAUNCH,
        interpret=on_cpu(),
    )(tiles, rows, matrices)
    return out[:, :outputs]


def matrix_gradients(tile_width: int, rows: Array, d_out: Array, sizes: Array) -> Array:
    inputs, outputs = rows.shape[1], d_out.shape[1]
    rows, d_out = _widened(rows), _widened(d_out)
    shape = len(sizes), rows.shape[1], d_out.shape[1]
    height, width = math.gcd(shape[1], _TILE), math.gcd(shape[2], tile_width or _TILE)
    step = _STEP_BYTES // rows.dtype.itemsize

    def grouped_gradient(bounds_ref: Any, rows_ref: Any, d_out_ref: Any, out_ref: Any) -> None:
        across = pl.ds(pl.program_id(0) * width, width)
        down, group = pl.ds(pl.program_id(1) * height, height), pl.program_id(2)
        start, end = bounds_ref[group], bounds_ref[group + 1]

        def add_step(index: Array, total: Array) -> Array:
            first = start + index * step
            along, in_group = pl.ds(first, step), (first + jnp.arange(step) < end)[:, None]
            left = triton.load(rows_ref.at[along, down], mask=in_group, other=0.0)
            right = triton.load(d_out_ref.at[along, across], mask=in_group, other=0.0)
            return total + jnp.dot(left.T, right, preferred_element_type=jnp.float32)

        steps = lax.div(end - start + step - 1, step)
        total = lax.fori_loop(0, steps, add_step, jnp.zeros((height, width), jnp.float32))
        out_ref[group, down, across] = total.astype(out_ref.dtype)

    out = pl.pallas_call(
        grouped_gradient,
        out_shape=jax.ShapeDtypeStruct(shape, rows.dtype),
        grid=(shape[2] // width, shape[1] // height, len(sizes)),
        compiler_params=_LAUNCH,
        interpret=on_cpu(),
    )(jnp.cumulative_sum(sizes, include_initial=True), rows, d_out)
    return out[:, :inputs, :outputs]


def _widened(x: Array) -> Array:
    return jnp.pad(x, [(0, 0), *((0, -size % _NARROWEST) for size in x.shape[1:])])


def _tiles(sizes: Array, rows: int) -> Array:
    """`[3, tiles]`: each tile's group, its first row, and the row at which its group ends.

    The rows after the last group form one more, whose tiles sum nothing and so write zeros.
    """
    sizes = jnp.append(sizes, rows - sizes.sum())
    ends, counts = jnp.cumsum(sizes), -(-sizes // _TILE)
    tile = jnp.arange(rows // _TILE + len(sizes))
    group = jnp.minimum((tile[:, None] >= jnp.cumsum(counts)).sum(1), len(sizes) - 1)
    tiles_before = (jnp.cumsum(counts) - counts)[group]
    start = (ends - sizes)[group] + (tile - tiles_before) * _TILE
    return jnp.stack([group, jnp.minimum(start, rows), ends[group]])
