"""JAX's splash attention for TPUs. It skips the blocks that the causal mask or a window hides."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from durax.kernels.xla_attention import at_queries
from durax.parallel.sharding import on_cpu

# A block is a multiple of the 128 lanes. Those of 512 fit every generation's vector memory.
_BLOCKS, _SAFE_BLOCK = (2048, 1024, 512, 256, 128), 512


def splash_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: jax.Array | None = None,
    block: int = _SAFE_BLOCK,
    fused: bool = False,  # one backward kernel for all gradients, which computes the scores once
) -> jax.Array:
    _, heads, length, _ = query.shape
    stripes = key.shape[2] // length
    # Large blocks are much faster, so they are worth up to an eighth more length.
    fitting = (size for size in _BLOCKS if size <= block and -length % size <= length // 8)
    block = next(fitting, _BLOCKS[-1])
    extra = -length % block
    shape = length + extra, stripes * (length + extra)
    mask = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.CausalMask(shape)
    mask.q_sequence = at_queries(np.arange(shape[1], dtype=np.int32), stripes)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            # A large block's scores are computed in parts, which leaves room for wide heads.
            block_kv_compute=min(block, _SAFE_BLOCK),
            block_kv_dkv_compute=min(block, _SAFE_BLOCK),
            block_q_dq=None if fused else block,
            block_kv_dq=None if fused else block,
            use_fused_bwd_kernel=fused,
        ),
        attn_logits_soft_cap=soft_cap or None,
        residual_checkpoint_name="context",
        interpret=on_cpu(),
    )
    padded = (
        jnp.pad(x, [(0, 0), (0, 0), (0, extra * x.shape[2] // length), (0, 0)])
        for x in (query, key, value)
    )
    of_keys = jnp.pad(segment_ids, [(0, 0), (0, stripes * extra)])
    segments = splash.SegmentIds(at_queries(of_keys, stripes), of_keys)
    each_row = jax.vmap(lambda *row: kernel(*row, sinks=sinks))
    return each_row(*padded, segments)[:, :, :length]


splash_fused_attention = functools.partial(splash_attention, fused=True)
