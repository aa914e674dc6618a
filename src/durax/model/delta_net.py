"""Gated DeltaNet, as in Qwen3-Next: in attention's place, a state whose size is fixed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from durax.config import ModelConfig
from durax.model.context import Context, LayerCache
from durax.model.delta_rule import gated_delta_rule
from durax.model.draws import HashRng
from durax.model.layer_kinds import LayerKind
from durax.model.layers import Layout, Linear, Norm, random_normal, vector
from durax.parallel.sharding import constrain, mesh_axes, on_each_shard, shard_count


class DeltaNet(nnx.Module):
    """Each key head serves a few value heads. `heads` counts key heads, with those beside them."""

    def __init__(self, config: ModelConfig, draws: HashRng) -> None:
        self.config = config
        embed, heads = {"embed": config.emb_dim}, {"heads": config.gdn_num_key_heads}
        value_heads = config.gdn_num_value_heads
        group = value_heads // config.gdn_num_key_heads
        # A key head's query, key and values, which pass through the convolution.
        self.widths = (*[config.gdn_key_head_dim] * 2, group * config.gdn_value_head_dim)
        parts = dict(zip(("query", "key", "value"), self.widths, strict=True), gate=self.widths[-1])
        fused = {**heads, "fused": sum(parts.values())}
        self.qkv = Linear(config, embed, fused, draws, parts=parts)
        # For each value head: how strongly a token writes, and how long a step of time it takes.
        controls, parts = {**heads, "fused": 2 * group}, {"strength": group, "step": group}
        self.controls = Linear(config, embed, controls, draws, parts=parts)
        taps = {"channels": heads["heads"] * sum(self.widths), "taps": config.gdn_conv_kernel_dim}
        layout = Layout(tuple(taps), "vector")
        self.convolution = random_normal(draws, taps, config.gdn_conv_kernel_dim**-0.5, layout)
        # The heads begin with memories that last from one token to a thousand.
        each_head, steps = {"value_heads": value_heads}, np.geomspace(1e-3, 0.1, value_heads)
        self.log_decay_rate = vector(each_head, np.log(np.geomspace(1, 16, value_heads)))
        self.step_bias = vector(each_head, np.log(np.expm1(steps)))
        self.norm = Norm(config.gdn_value_head_dim, config.normalization_layer_epsilon)
        values = {"heads": value_heads, "head_dim": config.gdn_value_head_dim}
        self.out = Linear(config, values, embed, draws, is_output=True)

    def __call__(
        self, x: jax.Array, context: Context, kind: LayerKind, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        execution = context.execution
        projected = constrain(self.qkv(x, execution), "batch", "length", "heads")
        qkv, gate = jnp.split(checkpoint_name(projected, "qkv_proj"), [sum(self.widths)], axis=-1)
        # Small, and summed over many tokens, so never quantized.
        controls = constrain(
            self.controls(x, execution, quantize=False), "batch", "length", "heads"
        )
        strength, step = (jax.lax.collapse(c, 2) for c in jnp.split(jnp.float32(controls), 2, -1))
        rate = jnp.exp(jnp.float32(self.log_decay_rate[...]))
        log_decay = -rate * jax.nn.softplus(step + self.step_bias[...])

        before = cache or self.empty_cache(len(x), 0, x.dtype)
        arrays = qkv, log_decay, jax.nn.sigmoid(strength), context.segment_ids
        y, after = self._on_whole_rows()(self._taps_by_head(), *arrays, before)
        y = constrain(y, "batch", "length", "heads")
        y = self.norm(y) * jax.nn.silu(gate.reshape(y.shape))
        return self.out(y, execution), None if cache is None else after

    def _taps_by_head(self) -> jax.Array:  # [heads, channels of one, taps]
        """The parameter holds the channels of all queries, then of all keys, then of all values."""
        heads, taps = self.config.gdn_num_key_heads, jnp.float32(self.convolution[...])
        parts = jnp.split(taps, heads * np.cumsum(self.widths[:-1]))
        return jnp.concatenate([part.reshape(heads, -1, part.shape[-1]) for part in parts], axis=1)

    def _on_whole_rows(self) -> Any:
        """The state runs along the row, so devices that split the length take heads instead."""
        divides = self.config.gdn_num_key_heads % shard_count("heads", "length") == 0
        heads = (mesh_axes("heads", "length") if divides else mesh_axes("heads")) or None
        batch = mesh_axes("batch") or None
        tokens, state = PartitionSpec(batch, None, heads), PartitionSpec(batch, heads)
        in_specs = PartitionSpec(heads), *[tokens] * 3, PartitionSpec(batch), (tokens, state)
        mix = functools.partial(_mix, self.config)
        return on_each_shard(mix, in_specs, (tokens, (tokens, state)))

    def empty_cache(self, rows: int, length: int, dtype: Any) -> LayerCache:
        """The convolution's last inputs, and the state. Neither grows with the length."""
        config = self.config
        recent = rows, config.gdn_conv_kernel_dim - 1, config.gdn_num_key_heads, sum(self.widths)
        state = rows, config.gdn_num_value_heads, config.gdn_key_head_dim, config.gdn_value_head_dim
        return jnp.zeros(recent, dtype), jnp.zeros(state, jnp.float32)

    def mixing_products(self, length: int, kind: LayerKind) -> float:
        """A token reads the state with its key, writes to it, and reads it with its query."""
        config = self.config
        state = config.gdn_num_value_heads * config.gdn_key_head_dim * config.gdn_value_head_dim
        return 3 * state + config.gdn_num_key_heads * sum(self.widths) * config.gdn_conv_kernel_dim


def _mix(
    config: ModelConfig,
    taps: jax.Array,  # [heads, channels, taps]
    qkv: jax.Array,  # [batch, length, heads, channels]
    log_decay: jax.Array,  # [batch, length, value heads]
    strength: jax.Array,  # [batch, length, value heads]
    segment_ids: jax.Array,  # [batch, length]
    cache: LayerCache,
) -> tuple[jax.Array, LayerCache]:  # [batch, length, value heads, value_dim]
    recent, state = cache
    inputs = jnp.concatenate([recent, qkv], axis=1)
    mixed = jax.nn.silu(_convolve(jnp.float32(inputs), taps, segment_ids))

    key_dim, group = config.gdn_key_head_dim, log_decay.shape[-1] // qkv.shape[2]
    query, key, value = jnp.split(mixed, [key_dim, 2 * key_dim], axis=-1)
    query, key = (jnp.repeat(_unit_length(part), group, axis=2) for part in (query, key))
    value = value.reshape(*log_decay.shape, -1)
    query, key, value, log_decay, strength = (
        array.swapaxes(1, 2) for array in (query * key_dim**-0.5, key, value, log_decay, strength)
    )
    y, state = gated_delta_rule(
        query, key, value, log_decay, strength, segment_ids, state, config.gdn_chunk_size
    )
    return y.swapaxes(1, 2).astype(qkv.dtype), (inputs[:, qkv.shape[1] :], state)


def _convolve(inputs: jax.Array, taps: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """Each channel alone, within each document. `inputs` begins with the tokens before the row."""
    length, count = segment_ids.shape[1], taps.shape[-1]
    segments = jnp.pad(segment_ids, [(0, 0), (count - 1, 0)], "edge")
    total = jnp.zeros(())
    for tap in range(count):
        same_document = (segments[:, tap : tap + length] == segment_ids)[..., None, None]
        total += jnp.where(same_document, inputs[:, tap : tap + length], 0) * taps[..., tap]
    return total


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
