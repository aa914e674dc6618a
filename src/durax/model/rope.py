"""Rotary position embeddings."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from durax.config import ModelConfig

Rotation = tuple[jax.Array, jax.Array]  # cosines and sines, [batch, 1, length, rotary_dim / 2]


def rotation(config: ModelConfig, positions: jax.Array, local: bool) -> Rotation:
    width = config.attention_shape(local).rotary_dim
    exponents = np.arange(0, width, 2) / width
    gain = 1.0
    if local and config.local_rope_max_timescale > 0:
        radians = config.local_rope_max_timescale**-exponents
    else:
        radians = _stretched(config, config.rope_max_timescale**-exponents, width)
        if config.rope_type == "yarn" and config.rope_attention_scaling:
            gain = yarn_gain(config.rope_factor)
    if config.rope_type == "proportional" and not local:
        # The slowest waves stand still. Unlike partial_rotary_factor, this keeps the others' pace.
        radians[int(config.global_rope_proportion * width // 2) :] = 0
    angles = positions[:, None, :, None] * radians.astype(np.float32)
    # Without the barrier XLA fuses the trigonometry into every head of every layer.
    return jax.lax.optimization_barrier((gain * jnp.cos(angles), gain * jnp.sin(angles)))


def _stretched(config: ModelConfig, radians: np.ndarray, width: int) -> np.ndarray:
    """Waves that turn often within the original context stay; slow ones are stretched."""
    if config.rope_type == "llama3.1":
        turns = config.rope_original_length * radians / (2 * np.pi)
        limits = config.rope_low_frequency_factor, config.rope_high_frequency_factor
        radians = radians * np.interp(turns, limits, (1 / config.rope_scaling_factor, 1))
    if config.rope_type == "yarn":
        first, last = _yarn_ramp(config, width)
        stretch = np.clip((np.arange(len(radians)) - first) / (last - first or 0.001), 0, 1)
        radians = radians * (1 - stretch + stretch / config.rope_factor)
    return radians / config.rope_linear_scaling_factor


def _yarn_ramp(config: ModelConfig, width: int) -> tuple[float, float]:
    """The numbers of the waves at which stretching begins, and at which it is complete."""

    def wave_that_turns(times: float) -> float:
        wavelength = config.original_max_position_embeddings / times
        exponent = math.log(wavelength / (2 * math.pi)) / math.log(config.rope_max_timescale)
        return exponent * width / 2

    first, last = wave_that_turns(config.beta_fast), wave_that_turns(config.beta_slow)
    if config.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, width - 1)


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    """Peng et al. (2023): a longer context spreads attention thin, so queries and keys grow."""
    return 1 + 0.1 * mscale * math.log(factor)


def rotate(x: jax.Array, rotation: Rotation | None, interleaved: bool = False) -> jax.Array:
    """Turn the first numbers of `[batch, heads, length, head_dim]`, in pairs.

    A pair is each half's i-th number or, if `interleaved`, two neighbours. Either way the result
    holds them in halves: scores don't depend on an order that queries and keys share.
    """
    if rotation is None:
        return x
    cos, sin = rotation
    half = cos.shape[-1]
    if interleaved:
        first, second = x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]
        rest = x[..., 2 * half :]
    else:
        first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*turned, rest], axis=-1).astype(x.dtype)
