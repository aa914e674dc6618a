"""Gated DeltaNet, as in Qwen3-Next: in attention's place, a state whose size is fixed.

It follows the gated delta rule (Yang et al., 2024). Each head has a state, a matrix that maps keys
to values. For each token in turn:

    state = exp(log_decay) * state
    state += outer(key, strength * (value - key @ state))
    output = query @ state

Within a chunk the corrections depend on each other through one triangular system. So matrix
products do all the work but a short loop over the chunks, and the cost is linear in the length.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from durax.config import ModelConfig
from durax.model.blocks import Linear, Norm, random_normal, vector
from durax.model.execution import LayerCache, LayerContext, MixerOutput
from durax.model.layer_kinds import LayerKind
from durax.model.params import HashRng, ParamLayout
from durax.parallel.sharding import constrain, mesh_axes, on_each_shard, shard_count


class DeltaNet(nnx.Module):
    """Each key head serves a few value heads. `heads` counts key heads, with those beside them."""

    def __init__(self, config: ModelConfig, rng: HashRng) -> None:
        self.config = config
        embed, heads = {"embed": config.emb_dim}, {"heads": config.gdn_num_key_heads}
        value_heads = config.gdn_num_value_heads
        group = value_heads // config.gdn_num_key_heads
        # A key head's query, key and values, which pass through the convolution.
        self.widths = (*[config.gdn_key_head_dim] * 2, group * config.gdn_value_head_dim)
        parts = dict(zip(("query", "key", "value"), self.widths, strict=True), gate=self.widths[-1])
        fused = {**heads, "fused": sum(parts.values())}
        self.qkv = Linear(config, embed, fused, rng, parts=parts)
        # For each value head: how strongly a token writes, and how long a step of time it takes.
        controls, parts = {**heads, "fused": 2 * group}, {"strength": group, "step": group}
        self.controls = Linear(config, embed, controls, rng, parts=parts)
        taps = {"channels": heads["heads"] * sum(self.widths), "taps": config.gdn_conv_kernel_dim}
        layout = ParamLayout(tuple(taps), "vector")
        self.convolution = random_normal(rng, taps, config.gdn_conv_kernel_dim**-0.5, layout)
        # The heads begin with memories that last from one token to a thousand.
        each_head, steps = {"value_heads": value_heads}, np.geomspace(1e-3, 0.1, value_heads)
        self.log_decay_rate = vector(each_head, np.log(np.geomspace(1, 16, value_heads)))
        self.step_bias = vector(each_head, np.log(np.expm1(steps)))
        self.norm = Norm(config.gdn_value_head_dim, config.normalization_layer_epsilon)
        values = {"heads": value_heads, "head_dim": config.gdn_value_head_dim}
        self.out = Linear(config, values, embed, rng, is_output=True)

    def __call__(
        self, x: jax.Array, context: LayerContext, kind: LayerKind, cache: LayerCache | None
    ) -> MixerOutput:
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
        return self.out(y, execution), {}, None if cache is None else after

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


def gated_delta_rule(
    query: jax.Array,  # [batch, heads, length, key_dim]
    key: jax.Array,  # [batch, heads, length, key_dim]
    value: jax.Array,  # [batch, heads, length, value_dim]
    log_decay: jax.Array,  # [batch, heads, length]
    strength: jax.Array,  # [batch, heads, length]
    segment_ids: jax.Array,  # [batch, length]; each new document starts from a state of zeros
    state: jax.Array,  # [batch, heads, key_dim, value_dim], before the first token
    chunk_size: int,
) -> tuple[jax.Array, jax.Array]:
    """The outputs, `[batch, heads, length, value_dim]`, and the state after the last token."""
    length = query.shape[2]
    size = min(chunk_size, length)

    def in_chunks(x: jax.Array, mode: str = "constant") -> jax.Array:
        # Padding neither decays the state nor writes to it.
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 3), mode)
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, *x.shape[3:]), 2, 0)

    query, key, value, log_decay, strength = map(
        in_chunks, (query, key, value, log_decay, strength)
    )
    segments = in_chunks(segment_ids[:, None], "edge")  # [chunks, batch, 1, size]
    segment_of_state = jnp.concatenate([segments[:1, ..., :1], segments[:-1, ..., -1:]])

    # How much is left, at token i, of what token j wrote and of the state before the chunk.
    sees = jnp.tril(segments[..., :, None] == segments[..., None, :])
    decayed = jnp.where(sees, log_decay[..., None, :], 0).sum(-1)
    left_of_token = jnp.exp(
        jnp.where(sees, decayed[..., :, None] - decayed[..., None, :], -jnp.inf)
    )
    left_of_state = (jnp.exp(decayed) * (segments == segment_of_state))[..., None]

    strong_key = strength[..., None] * key
    solver = _unit_lower_inverse(jnp.tril(strong_key @ key.mT * left_of_token, -1))
    chunks = (
        solver @ (strength[..., None] * value),
        solver @ (strong_key * left_of_state),
        query * left_of_state,
        query @ key.mT * left_of_token,
        key * left_of_token[..., -1, :, None],
        left_of_state[..., -1:, :],
    )
    state, outputs = jax.lax.scan(_through_chunk, state, chunks)
    return jax.lax.collapse(jnp.moveaxis(outputs, 0, 2), 2, 4)[:, :, :length], state


def _through_chunk(state: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
    solved_values, solved_keys, query, scores, lasting_keys, lasting_share = chunk
    corrections = solved_values - solved_keys @ state
    outputs = query @ state + scores @ corrections
    return lasting_share * state + lasting_keys.mT @ corrections, outputs


def _exact_product(*matrices: jax.Array) -> jax.Array:
    return jnp.einsum("...ij,...jk,...kl->...il", *matrices, precision="highest")


@jax.custom_jvp
def _unit_lower_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of `identity + lower`, where `lower` is zero on and above the diagonal."""
    index = jnp.arange(lower.shape[-1])

    def join_blocks(level: jax.Array, inverse: jax.Array) -> jax.Array:
        # From the inverses of blocks on the diagonal to those of blocks twice as large.
        joins_two_blocks = (index[:, None] ^ index) >> level == 1
        return inverse - _exact_product(inverse, jnp.where(joins_two_blocks, lower, 0), inverse)

    identity = jnp.broadcast_to(jnp.eye(len(index), dtype=lower.dtype), lower.shape)
    return jax.lax.fori_loop(0, (len(index) - 1).bit_length(), join_blocks, identity)


@_unit_lower_inverse.defjvp
def _inverse_and_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_exact_product(inverse, *tangents, inverse)
