"""Attention in plain JAX: the reference that every kernel is tested against, and a blockwise one.

Every attention kernel has the signature of `dot_product_attention`. With `n` times as many keys as
queries, the queries are a stripe of the row: every `n`th, up to its last.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

# Finite, so that a row whose keys so far are all hidden gives no NaN.
HIDDEN = -1e30


_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def _visible(
    query_index: jax.Array,  # [queries]
    key_index: jax.Array,  # [keys]
    query_segments: jax.Array,  # [batch, queries]
    key_segments: jax.Array,  # [batch, keys]
    window: int,
) -> jax.Array:  # [batch, queries, keys]
    distance = query_index[:, None] - key_index
    near = (distance >= 0) & (distance < window) if window else distance >= 0
    return near & (query_segments[:, :, None] == key_segments[:, None, :])


def at_queries(by_key: Any, stripes: int) -> Any:
    """From `[..., keys]` to `[..., queries]`."""
    return by_key[..., stripes - 1 :: stripes]


def soft_capped(x: jax.Array, cap: float) -> jax.Array:
    return cap * jnp.tanh(x / cap) if cap else x


def dot_product_attention(
    query: jax.Array,  # [batch, heads, queries, head_dim], already scaled
    key: jax.Array,  # [batch, kv_heads, keys, head_dim]
    value: jax.Array,  # [batch, kv_heads, keys, value_dim]
    segment_ids: jax.Array,  # [batch, keys]
    query_start: jax.Array | int | None = None,  # given if they are consecutive, from this key on
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: jax.Array | None = None,  # [heads], the score of one more key, whose value is zero
) -> jax.Array:  # [batch, heads, queries, value_dim]
    batch, heads, queries, head_dim = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, queries, head_dim)
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", grouped, key, preferred_element_type=jnp.float32)
    key_index = jnp.arange(key.shape[2])
    if query_start is None:
        query_index = at_queries(key_index, key.shape[2] // queries)
    else:
        query_index = query_start + jnp.arange(queries)
    mask = _visible(query_index, key_index, segment_ids[:, query_index], segment_ids, window)
    scores = jnp.where(mask[:, None, None], soft_capped(scores, soft_cap), HIDDEN)
    if sinks is None:
        weights = jax.nn.softmax(scores)
    else:
        sink = jnp.broadcast_to(sinks.reshape(key.shape[1], -1, 1, 1), (*scores.shape[:-1], 1))
        weights = jax.nn.softmax(jnp.concatenate([scores, sink], axis=-1))[..., :-1]
    output = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(value.dtype), value)
    return output.reshape(batch, heads, queries, -1)


def blockwise_attention(
    query: jax.Array,  # [batch, heads, queries, head_dim], already scaled
    key: jax.Array,  # [batch, kv_heads, length, head_dim]
    value: jax.Array,  # [batch, kv_heads, length, value_dim]
    segment_ids: jax.Array,  # [batch, length]
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: jax.Array | None = None,  # [heads]
    block: int = 256,
) -> jax.Array:
    """Holds one block of scores at a time, and skips hidden blocks.

    A query sees one unbroken span of keys, which ends at itself. Only the blocks that some span
    touches are visited, so the causal half, a window's outside and other documents cost nothing.
    """
    block, stripes = min(query.shape[2], block), key.shape[2] // query.shape[2]
    queries, first = _query_blocks(query, key.shape[1], segment_ids, window, block)
    if sinks is not None:
        sinks = jnp.repeat(sinks.astype(jnp.float32), block).reshape(key.shape[1], -1, 1)
    keys, values = (_in_blocks(x, block, multiple=stripes) for x in (key, value))
    return _from_blocks(_attend(queries, keys, values, sinks, first, soft_cap), query.shape, block)


def largest_score_of_each_query(
    query: jax.Array, key: jax.Array, segment_ids: jax.Array, window: int, block: int = 512
) -> jax.Array:  # [batch, heads, length, 1]
    """It visits the blocks that `blockwise_attention` would."""
    block, stripes = min(query.shape[2], block), key.shape[2] // query.shape[2]
    queries, first = _query_blocks(query, key.shape[1], segment_ids, window, block)
    keys = _in_blocks(key, block, multiple=stripes)

    def query_block(inputs: Any) -> jax.Array:
        span, q = inputs

        def key_block(index: Any, peak: jax.Array) -> jax.Array:
            scores = _hide(_product("bhqd,bhkd->bhqk", q, keys[index]), span, index)
            return jnp.maximum(peak, scores.max(-1, keepdims=True))

        return _over_seen_blocks(key_block, span, block, jnp.full((*q.shape[:-1], 1), HIDDEN))

    peaks = jax.lax.map(query_block, (_spans(first, keys), queries))
    return _from_blocks(peaks, query.shape, block)


def _query_blocks(
    query: jax.Array, kv_heads: int, segment_ids: jax.Array, window: int, block: int
) -> tuple[jax.Array, jax.Array]:
    """The queries as `_attend` takes them, and the first key that each of them sees."""
    batch, heads, count, head_dim = query.shape
    index = jnp.arange(segment_ids.shape[1])
    first = jax.lax.cummax(jnp.where(jnp.diff(segment_ids, prepend=0) != 0, index, 0), axis=1)
    if window:
        first = jnp.maximum(first, index - window + 1)
    first = at_queries(first, len(index) // count)
    # The queries that share a key-value head become the rows of one product.
    group = heads // kv_heads
    first = jnp.tile(_in_blocks(first[..., None], block, "edge")[..., 0], group)
    queries = _in_blocks(query, block).reshape(len(first), batch, -1, group * block, head_dim)
    return queries, first


def _from_blocks(out: jax.Array, query_shape: tuple[int, ...], block: int) -> jax.Array:
    batch, heads, length, _ = query_shape
    out = jnp.moveaxis(out.reshape(-1, batch, heads, block, out.shape[-1]), 0, 2)
    return jax.lax.collapse(out, 2, 4)[:, :, :length]


def _in_blocks(x: jax.Array, block: int, padding: str = "constant", multiple: int = 1) -> jax.Array:
    """`[..., length, width]` to `[blocks, ..., block, width]`, with a `multiple` of blocks."""
    extra = -x.shape[-2] % (block * multiple)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, extra), (0, 0)], padding)
    return jnp.moveaxis(x.reshape(*x.shape[:-2], -1, block, x.shape[-1]), -3, 0)


def _spans(first: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """By block of queries: the first key that each sees, and the last, as `[blocks, rows]`."""
    blocks, block = len(first), keys.shape[-2]
    last = at_queries(jnp.arange(len(keys) * block), len(keys) // blocks).reshape(blocks, block)
    return first, jnp.tile(last, first.shape[-1] // block)


def _hide(scores: jax.Array, span: Any, key_block: Any) -> jax.Array:
    (first, last), block = span, scores.shape[-1]
    keys = key_block * block + jnp.arange(block)
    return jnp.where((first[:, None, :, None] <= keys) & (keys <= last[:, None]), scores, HIDDEN)


def _over_seen_blocks(visit: Any, span: Any, block: int, carry: Any) -> Any:
    first, last = span
    return jax.lax.fori_loop(first.min() // block, last[-1] // block + 1, visit, carry)


def _forward(query: Any, key: Any, value: Any, sinks: Any, first: Any, soft_cap: float) -> Any:
    def query_block(inputs: Any) -> Any:
        span, q = inputs

        def key_block(index: Any, carry: Any) -> Any:
            out, peak, total = carry
            scores = soft_capped(_product("bhqd,bhkd->bhqk", q, key[index]), soft_cap)
            scores = _hide(scores, span, index)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            more = _product("bhqk,bhkd->bhqd", weights.astype(value.dtype), value[index])
            return rescale * out + more, new_peak, rescale * total + weights.sum(-1, keepdims=True)

        column = jnp.zeros((*q.shape[:-1], 1))
        # A sink is a key that has been seen already, and that added nothing to the output.
        peak, total = (column + HIDDEN, column) if sinks is None else (column + sinks, column + 1)
        carry = jnp.zeros((*q.shape[:-1], value.shape[-1])), peak, total
        out, peak, total = _over_seen_blocks(key_block, span, key.shape[-2], carry)
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    results = jax.lax.map(query_block, (_spans(first, key), query))
    out, log_total = checkpoint_name(results, "context")
    return out, (query, key, value, sinks, first, out, log_total)


def _backward(soft_cap: float, residuals: Any, d_out: jax.Array) -> Any:
    query, key, value, sinks, first, out, log_total = residuals

    def query_block(carry: Any, inputs: Any) -> Any:
        span, q, o, d_o, log_sum = inputs
        expected = (o.astype(jnp.float32) * d_o).sum(-1, keepdims=True)
        # Keys' gradients are built transposed, since a CPU would otherwise transpose the scores.
        q_t, d_o_t = q.mT, d_o.mT

        def key_block(index: Any, carry: Any) -> Any:
            d_q, d_key, d_value = carry
            scores = soft_capped(_product("bhqd,bhkd->bhqk", q, key[index]), soft_cap)
            weights = jnp.exp(_hide(scores, span, index) - log_sum)
            d_scores = weights * (_product("bhqd,bhkd->bhqk", d_o, value[index]) - expected)
            if soft_cap:
                d_scores *= 1 - jnp.square(scores / soft_cap)
            weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
            return (
                d_q + _product("bhqk,bhkd->bhqd", d_scores, key[index]),
                _add_at(d_key, index, _product("bhdq,bhqk->bhdk", q_t, d_scores)),
                _add_at(d_value, index, _product("bhdq,bhqk->bhdk", d_o_t, weights)),
            )

        carry = jnp.zeros(q.shape), *carry
        d_q, *carry = _over_seen_blocks(key_block, span, key.shape[-2], carry)
        return tuple(carry), d_q.astype(q.dtype)

    zeros = jnp.zeros(key.mT.shape), jnp.zeros(value.mT.shape)
    blocks = _spans(first, key), query, out, d_out, log_total
    (d_key, d_value), d_query = jax.lax.scan(query_block, zeros, blocks)
    d_sinks = None
    if sinks is not None:
        expected = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)
        d_sinks = -(jnp.exp(sinks - log_total) * expected).sum((0, 1))
    return d_query, d_key.mT.astype(key.dtype), d_value.mT.astype(value.dtype), d_sinks, None


def _add_at(blocks: jax.Array, index: Any, more: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[index] + more, index, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(query: Any, key: Any, value: Any, sinks: Any, first: Any, soft_cap: float) -> jax.Array:
    """Takes `[blocks, batch, kv_heads, rows, head_dim]`, and `first` as `[blocks, batch, rows]`."""
    return _forward(query, key, value, sinks, first, soft_cap)[0]


_attend.defvjp(_forward, _backward)
