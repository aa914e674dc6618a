"""What differs between a CPU and an accelerator, so that callers read the same on both."""

from typing import Any

import jax
import jax.numpy as jnp

from durax.parallel.sharding import on_cpu


def tunes_for_cpu() -> bool:
    """Whether to take the CPU's shortcuts. Without them a CPU runs what an accelerator runs."""
    return on_cpu()


def scatters_in_any_order() -> bool:
    """A GPU does, so its sums differ from run to run. A TPU and a CPU keep to one order."""
    return _tunes_for_gpu()


def scales_fp8_in_products() -> bool:
    """On a GPU, XLA hands cuBLAS the operands' scales. Scaling the result takes another pass."""
    return _tunes_for_gpu()


def _tunes_for_gpu() -> bool:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return not tunes_for_cpu() and (device.platform if device else jax.default_backend()) != "tpu"


def computed_once(tree: Any) -> Any:
    """On a CPU, keep XLA from computing these arrays again in each of their uses."""
    return jax.lax.optimization_barrier(tree) if tunes_for_cpu() else tree


def fast_product_type() -> Any:
    """The type for products that need little precision. A CPU only emulates bfloat16."""
    return jnp.float32 if tunes_for_cpu() else jnp.bfloat16


def sum_over(x: jax.Array, axes: str | tuple[str, ...]) -> jax.Array:
    """`jax.lax.psum`. The CPU compiler aborts on a bfloat16 sum over part of a mesh."""
    return jax.lax.psum(jnp.float32(x) if on_cpu() else x, axes)
