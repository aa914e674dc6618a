"""The product of activations and a weight matrix, plain or in 8 bits.

The scales of 8-bit operands come from the operands themselves, so none is stored.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from durax.kernels import platforms
from durax.parallel.sharding import mesh_axes

# The axes that a product sums over, in its left and in its right operand.
Contraction = tuple[tuple[int, ...], tuple[int, ...]]


TYPES = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}
# Gradients that share one scale need range more than they need precision.
FP8_GRADIENT = jnp.float8_e5m2


class Quantized(NamedTuple):
    values: jax.Array
    scale: jax.Array  # float32, without the axes that share it


def matmul(
    x: jax.Array,
    kernel: jax.Array,
    input_axes: int,
    quantization: str = "",
    grad_dtype: Any = jnp.float32,
) -> jax.Array:
    """Contract the last axes of `x` with the first of `kernel`, giving the type of `x`."""
    # Devices that split the tokens add up the kernel's gradient in the type of the product that
    # gives it. A cast to float32 afterwards would come too late.
    sums_in_float32 = grad_dtype == jnp.float32 and mesh_axes("batch", "length")
    kernel = kernel.astype(jnp.float32 if sums_in_float32 else x.dtype)
    if quantization or kernel.dtype != x.dtype:
        return _mixed(x, kernel, input_axes, quantization, kernel.dtype)
    if not platforms.tunes_for_cpu() or jax.sharding.get_abstract_mesh().size > 1:
        return jnp.tensordot(x, kernel, input_axes)
    inputs = math.prod(kernel.shape[:input_axes])
    y = _on_lone_cpu(x.reshape(-1, inputs), kernel.reshape(inputs, -1))
    return y.reshape(*x.shape[:-input_axes], *kernel.shape[input_axes:])


def add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """The bias is broadcast before it is rounded, so that its gradient is a float32 sum."""
    return y + jnp.broadcast_to(jnp.float32(bias), y.shape).astype(y.dtype)


@jax.custom_vjp
def _on_lone_cpu(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _on_lone_cpu_backward(operands: tuple[jax.Array, jax.Array], d_y: jax.Array) -> Any:
    x, kernel = operands
    d_y = platforms.computed_once(d_y)
    # A CPU has to transpose the left operand in memory, so the smaller goes there.
    d_kernel = x.T @ d_y if x.size <= d_y.size else platforms.computed_once(d_y.T @ x).T
    return d_y @ kernel.T, d_kernel


_on_lone_cpu.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _on_lone_cpu_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _mixed(
    x: jax.Array, kernel: jax.Array, input_axes: int, quantization: str, kernel_type: Any
) -> jax.Array:
    """Multiplies in 8 bits or in the type of `x`. The kernel's gradient has the kernel's type."""
    return _forward(x, kernel, input_axes, quantization, kernel_type)[0]


def _forward(
    x: jax.Array, kernel: jax.Array, input_axes: int, quantization: str, kernel_type: Any
) -> Any:
    kernel = kernel.astype(x.dtype)
    axes = _contractions(x, kernel, input_axes)[0]
    if quantization == "fp8":
        # With one scale for a whole array, each operand is rounded once for all three products.
        rounded = quantize(x, TYPES["fp8"]), quantize(kernel, TYPES["fp8"])
        return _scaled_product(*rounded, axes, x.dtype), rounded
    product = _int8_product if quantization else jnp.tensordot
    return product(x, kernel, axes), (x, kernel)


def _backward(
    input_axes: int, quantization: str, kernel_type: Any, operands: Any, d_y: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = operands
    if quantization == "fp8":
        _, for_x, for_kernel = _contractions(x.values, kernel.values, input_axes)
        gradient = quantize(d_y, FP8_GRADIENT)
        # At the default precision cuBLAS accumulates fp8 in fewer bits, which loses small terms.
        return (
            _scaled_product(gradient, kernel, for_x, d_y.dtype, precision="highest"),
            _scaled_product(x, gradient, for_kernel, kernel_type, precision="highest"),
        )
    _, for_x, for_kernel = _contractions(x, kernel, input_axes)
    product = _int8_product if quantization else jnp.tensordot
    # The kernel's gradient is never int8: it sums over tokens, whose gradients differ too much.
    d_kernel = jnp.tensordot(x, d_y, for_kernel, preferred_element_type=kernel_type)
    return product(d_y, kernel, for_x), d_kernel


_mixed.defvjp(_forward, _backward)


def _contractions(x: jax.Array, kernel: jax.Array, input_axes: int) -> list[Contraction]:
    """Those of `y = x·kernel`, of `d_x = d_y·kernel`, and of `d_kernel = x·d_y`."""
    token_axes, output_axes = x.ndim - input_axes, kernel.ndim - input_axes
    pairs = [
        (range(token_axes, x.ndim), range(input_axes)),
        (range(token_axes, token_axes + output_axes), range(input_axes, kernel.ndim)),
        (range(token_axes), range(token_axes)),
    ]
    return [(tuple(left), tuple(right)) for left, right in pairs]


def _int8_product(left: jax.Array, right: jax.Array, axes: Contraction) -> jax.Array:
    """Integers have little range, so each row and each column of a product has its own scale."""
    rounded = quantize(left, jnp.int8, axes[0]), quantize(right, jnp.int8, axes[1])
    return _scaled_product(*rounded, axes, left.dtype)


def _scaled_product(
    left: Quantized, right: Quantized, axes: Contraction, dtype: Any, precision: str | None = None
) -> jax.Array:
    def product(left_values: jax.Array, right_values: jax.Array) -> jax.Array:
        wide = sum_type(left.values, dtype)
        return jax.lax.dot_general(left_values, right_values, (axes, ((), ())), precision, wide)

    if left.values.dtype != jnp.int8 and platforms.scales_fp8_in_products():
        # Nothing is rounded here, since the scales are powers of two.
        scaled = (jnp.bfloat16(x.values) * jnp.bfloat16(x.scale) for x in (left, right))
        return product(*scaled).astype(dtype)
    scale = left.scale.reshape(left.scale.shape + (1,) * right.scale.ndim) * right.scale
    return (product(left.values, right.values) * scale).astype(dtype)


def quantize(x: jax.Array, dtype: Any, axes: tuple[int, ...] | None = None) -> Quantized:
    """`x` is about `values * scale`. The numbers along `axes` share a scale; by default all do."""
    largest = jnp.abs(x).max(axes, keepdims=True).astype(jnp.float32)
    largest = jnp.maximum(largest, 1e-15)  # so that the product of two scales is still a float32
    if dtype == jnp.int8:
        scale = largest / 127
        values = jnp.round(x / scale).astype(dtype)
    else:
        # A power of two changes no digit, so a number rounds alike whatever shares its scale.
        scale = _power_of_two_above(largest / float(jnp.finfo(dtype).max))
        values = (x * (1 / scale)).astype(dtype)
    # A CPU has no 8-bit products. In float32 it multiplies the same numbers.
    values = values.astype(jnp.float32) if platforms.tunes_for_cpu() else values
    return Quantized(values, scale.squeeze(axes))


def sum_type(values: jax.Array, wanted: Any) -> Any:
    """The type for a product of such values, which is scaled and then cast to `wanted`."""
    if values.dtype == jnp.int8:
        return jnp.int32
    # Never float16, whose range the unscaled sums exceed.
    return jnp.float32 if jnp.float32 in (values.dtype, wanted) else jnp.bfloat16


def _power_of_two_above(x: jax.Array) -> jax.Array:
    exponent_bits = jax.lax.bitcast_convert_type(x, jnp.int32) & 0x7F800000
    return 2 * jax.lax.bitcast_convert_type(exponent_bits, jnp.float32)
