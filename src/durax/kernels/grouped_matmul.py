"""Rows sorted into groups, each multiplied by its own matrix, at a cost that follows the rows."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from durax.kernels import platforms, tiles
from durax.kernels.matmul import TYPES, quantize, sum_type
from durax.kernels.rows import only_grouped

_OVER_EACH_GROUPS_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


class GroupedKernel(NamedTuple):
    product: Callable[..., jax.Array]  # (rows, matrices, sizes, dtype, transposed)
    matrix_gradients: Callable[..., jax.Array]  # (rows, d_out, sizes)


def grouped_matmul(
    rows: jax.Array,  # [rows, inputs], sorted by group
    matrices: jax.Array,  # [groups, inputs, outputs]
    group_sizes: jax.Array,  # [groups]; rows after the last group give zeros
    kernel: str,
    quantization: str = "",
) -> jax.Array:  # [rows, outputs], in the type of `rows`
    return _grouped(_load(kernel), quantization, rows, matrices.astype(rows.dtype), group_sizes)


@functools.cache
def _load(kernel: str) -> GroupedKernel:
    name, tile = tiles.split(kernel)
    product: Callable[..., jax.Array]
    gradients: Callable[..., jax.Array]
    if name == "ragged":
        product, gradients = _ragged_product, _ragged_gradients
    elif name == "tiled":
        product, gradients = _tiled_product, _tiled_gradients
    else:
        # Only now, because Pallas is slow to load.
        module = importlib.import_module(f"durax.kernels.{name}_grouped")
        product, gradients = module.product, module.matrix_gradients
    return GroupedKernel(functools.partial(product, tile), functools.partial(gradients, tile))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _grouped(
    kernel: GroupedKernel, quantization: str, rows: Any, matrices: Any, sizes: Any
) -> jax.Array:
    return _product(kernel, quantization, rows, matrices, sizes, transposed=False)


def _forward(kernel: GroupedKernel, quantization: str, *operands: jax.Array) -> Any:
    return _grouped(kernel, quantization, *operands), operands


def _backward(kernel: GroupedKernel, quantization: str, operands: Any, d_out: jax.Array) -> Any:
    rows, matrices, sizes = operands
    d_rows = _product(kernel, quantization, d_out, matrices, sizes, transposed=True)
    # The matrices' gradients aren't rounded: they sum over tokens, which differ too much.
    return d_rows, kernel.matrix_gradients(rows, d_out, sizes), None


_grouped.defvjp(_forward, _backward)


def _product(
    kernel: GroupedKernel, quantization: str, rows: Any, matrices: Any, sizes: Any, transposed: bool
) -> jax.Array:
    if not quantization:
        return kernel.product(rows, matrices, sizes, rows.dtype, transposed)
    # Each row has its own scale, and so has each column of each group's result.
    left = quantize(rows, TYPES[quantization], (1,))
    right = quantize(matrices, TYPES[quantization], (2 if transposed else 1,))
    dtype = sum_type(left.values, rows.dtype)
    unscaled = kernel.product(left.values, right.values, sizes, dtype, transposed)
    column_scales = jnp.repeat(right.scale, sizes, axis=0, total_repeat_length=len(rows))
    return (unscaled * (left.scale[:, None] * column_scales)).astype(rows.dtype)


def _ragged_product(
    tile: int, rows: jax.Array, matrices: jax.Array, sizes: jax.Array, dtype: Any, transposed: bool
) -> jax.Array:
    """XLA's own. Only a TPU has a kernel for it: others multiply by every matrix."""
    matrices = matrices.mT if transposed else matrices
    with _ragged_tiles(tile, len(rows), rows.shape[1], matrices.shape[2]):
        products = jax.lax.ragged_dot(rows, matrices, sizes, preferred_element_type=dtype)
    return only_grouped(products, sizes)


def _ragged_gradients(tile: int, rows: jax.Array, d_out: jax.Array, sizes: jax.Array) -> jax.Array:
    rows, d_out = only_grouped(rows, sizes), only_grouped(d_out, sizes)
    with _ragged_tiles(tile, len(rows), rows.shape[1], d_out.shape[1]):
        return jax.lax.ragged_dot_general(rows, d_out, sizes, _OVER_EACH_GROUPS_ROWS)


def _ragged_tiles(tile: int, rows: int, inputs: int, outputs: int) -> Any:
    """A context that tells a TPU's compiler the tiles. They have to divide the rows."""
    if not tile or rows % 128:
        return contextlib.nullcontext()
    sizes = math.gcd(rows, 512), min(inputs, tile), min(outputs, tile)
    return set_xla_metadata(ragged_dot_tiling=",".join(map(str, sizes)))


def _tiled_product(
    largest: int,
    rows: jax.Array,
    matrices: jax.Array,
    sizes: jax.Array,
    dtype: Any,
    transposed: bool,
) -> jax.Array:
    """For any device: a loop over groups, and over tiles of each group's rows."""
    tile = _tile(largest, rows, sizes)
    padded = _pad(rows, tile)

    def group(out: jax.Array, inputs: Any) -> tuple[jax.Array, None]:
        matrix, start, size = inputs

        def multiply(at: jax.Array, in_group: jax.Array, out: jax.Array) -> jax.Array:
            left, right = _take(padded, at, in_group), matrix.T if transposed else matrix
            products = jnp.dot(left, right, preferred_element_type=dtype)
            return jax.lax.dynamic_update_slice_in_dim(out, products, at, 0)

        return _each_tile(multiply, start, size, tile, out), None

    out = jnp.zeros((len(padded), matrices.shape[1 if transposed else 2]), dtype)
    return jax.lax.scan(group, out, (matrices, jnp.cumsum(sizes) - sizes, sizes))[0][: len(rows)]


def _tiled_gradients(largest: int, rows: Any, d_out: Any, sizes: jax.Array) -> jax.Array:
    tile = _tile(largest, rows, sizes)
    padded_rows, padded_d_out = _pad(rows, tile), _pad(d_out, tile)

    def add_tile(at: jax.Array, in_group: jax.Array, total: jax.Array) -> jax.Array:
        x, d_y = _take(padded_rows, at, in_group), _take(padded_d_out, at, in_group)
        return total + jnp.dot(x.T, d_y, preferred_element_type=jnp.float32)

    def group(span: tuple[jax.Array, jax.Array]) -> jax.Array:
        zeros = jnp.zeros((rows.shape[1], d_out.shape[1]))
        return _each_tile(add_tile, *span, tile, zeros).astype(rows.dtype)

    return jax.lax.map(group, (jnp.cumsum(sizes) - sizes, sizes))


def _tile(largest: int, rows: jax.Array, sizes: jax.Array) -> int:
    largest = largest or (128 if platforms.tunes_for_cpu() else 2048)
    return max(1, min(largest, len(rows) // len(sizes)))


def _each_tile(body: Any, start: jax.Array, size: jax.Array, tile: int, carry: Any) -> Any:
    def visit(index: jax.Array, carry: Any) -> Any:
        in_group = index * tile + jnp.arange(tile)[:, None] < size
        return body(start + index * tile, in_group, carry)

    return jax.lax.fori_loop(0, (size + tile - 1) // tile, visit, carry)


def _take(padded: jax.Array, start: jax.Array, in_group: jax.Array) -> jax.Array:
    return jnp.where(in_group, jax.lax.dynamic_slice_in_dim(padded, start, len(in_group)), 0)


def _pad(rows: jax.Array, tile: int) -> jax.Array:
    # A group's last tile runs over into the next group, which then overwrites it.
    return jnp.pad(rows, [(0, tile), (0, 0)])
