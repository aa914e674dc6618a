"""Cross entropy from hidden states, a chunk of tokens at a time, so that all logits never exist.

The gradient is formed while each chunk's logits are at hand, which saves computing them again.
The vocabulary may be cut into tiles, so that a CPU's cache holds the logits that it works on.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from durax.kernels.masking import HIDDEN, soft_capped
from durax.parallel.sharding import (
    computed_once,
    mesh_axes,
    on_cpu,
    on_each_shard,
    shard_count,
    spec,
)

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class LossOptions(NamedTuple):
    chunk_tokens: int
    soft_cap: float = 0.0
    z_loss: float = 0.0
    vocab_tiles: int = 1


class _Tile(NamedTuple):
    first: Any  # the id of its first row
    head: jax.Array  # [rows, embed]


class _Scores(NamedTuple):
    """What one tile knows of a chunk's tokens."""

    capped: jax.Array  # [tokens, rows]
    peak: jax.Array
    odds: jax.Array  # [tokens, rows], relative to the tile's own peak
    own: jax.Array  # the target's row, where it is here
    is_here: jax.Array
    picked: jax.Array  # the target's logit, or 0


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def cross_entropy(
    hidden: jax.Array,  # [batch, length, embed]
    head: jax.Array,  # [vocab, embed]
    targets: jax.Array,  # [batch, length]
    weights: jax.Array,  # [batch, length]; 0 leaves a token out
    options: LossOptions,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The weighted loss to differentiate, and the plain sums `lm_loss` and `z_loss` to report."""
    return _sharded(hidden, head, targets, weights, options, with_gradients=False)[0]


def _sharded(
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    options: LossOptions,
    with_gradients: bool = True,
) -> tuple[Any, Any]:
    vocab = len(head)
    token_axes, vocab_axes = mesh_axes("batch", "length"), mesh_axes("vocab")

    def shard(hidden: jax.Array, head: jax.Array, *labels: jax.Array) -> tuple[Any, Any]:
        first = jax.lax.axis_index(vocab_axes) * len(head) if vocab_axes else 0
        rows = -(-len(head) // options.vocab_tiles)
        tiles = [_Tile(first + at, head[at : at + rows]) for at in range(0, len(head), rows)]
        chunk = functools.partial(_chunk, tiles, vocab, vocab_axes, options)
        tokens = hidden.shape[0] * hidden.shape[1]
        count = -(-tokens // options.chunk_tokens)

        def in_chunks(x: jax.Array) -> jax.Array:
            padding = [(0, -tokens % count)] + [(0, 0)] * (x.ndim - 2)
            return jnp.pad(jax.lax.collapse(x, 0, 2), padding).reshape(count, -1, *x.shape[2:])

        zeros = [jnp.zeros(tile.head.shape) for tile in tiles] if with_gradients else None
        chunks = jax.tree.map(in_chunks, (hidden, *labels))
        d_tiles, (sums, d_hidden) = jax.lax.scan(chunk, zeros, chunks)
        sums = jax.lax.psum(jax.tree.map(jnp.sum, sums), token_axes)
        if d_tiles is None:
            return sums, None
        d_head = jnp.concatenate(d_tiles)
        d_hidden = jax.lax.collapse(d_hidden, 0, 2)[:tokens].reshape(hidden.shape)
        return sums, (jax.lax.psum(d_hidden, vocab_axes), jax.lax.psum(d_head, token_axes))

    padded_head = jnp.pad(head.astype(hidden.dtype), [(0, -vocab % shard_count("vocab")), (0, 0)])
    arrays, labels = (spec("batch", "length", None), spec("vocab", None)), spec("batch", "length")
    out_specs = PartitionSpec(), arrays if with_gradients else None
    run = on_each_shard(shard, (*arrays, labels, labels), out_specs)
    sums, gradients = run(hidden, padded_head, targets, weights)
    return sums, gradients and (gradients[0], gradients[1][:vocab].astype(head.dtype))


def _chunk(
    tiles: list[_Tile],
    vocab: int,
    vocab_axes: tuple[str, ...],
    options: LossOptions,
    d_tiles: list[jax.Array] | None,
    chunk: tuple[jax.Array, jax.Array, jax.Array],
) -> tuple[Any, Any]:
    hidden, targets, weights = chunk
    limit = vocab if vocab_axes else None
    scores = [_score(tile, hidden, targets, limit, options.soft_cap) for tile in tiles]
    peaks = jnp.stack([score.peak for score in scores])
    peak = jax.lax.pmax(peaks.max(0), vocab_axes)
    fades = jnp.exp(peaks - peak)
    totals = jnp.stack([score.odds.sum(-1) for score in scores])
    total = jax.lax.psum((fades * totals).sum(0), vocab_axes)
    log_total = peak + jnp.log(total)
    lm_loss = log_total - jax.lax.psum(sum(score.picked for score in scores), vocab_axes)
    z_loss = options.z_loss * jnp.square(log_total)
    counted = weights != 0
    sums = weights * (lm_loss + z_loss), {"lm_loss": counted * lm_loss, "z_loss": counted * z_loss}
    if d_tiles is None:
        return None, (sums, None)

    pulls = fades * (weights * (1 + 2 * options.z_loss * log_total) / total)
    pieces = zip(tiles, scores, pulls, d_tiles, strict=True)
    gradients = [_differentiate(*piece, hidden, weights, options.soft_cap) for piece in pieces]
    d_hidden = jnp.asarray(sum(d_hidden for _, d_hidden in gradients), hidden.dtype)
    return [d_tile for d_tile, _ in gradients], (sums, d_hidden)


def _score(
    tile: _Tile, hidden: jax.Array, targets: jax.Array, vocab: int | None, soft_cap: float
) -> _Scores:
    """Any of the tile's rows from `vocab` on are padding."""
    rows = len(tile.head)
    capped = soft_capped(_product("te,ve->tv", hidden, tile.head), soft_cap)
    logits = jnp.where(jnp.arange(rows) < vocab - tile.first, capped, HIDDEN) if vocab else capped
    peak, own = logits.max(-1), targets - tile.first
    is_here, own = (own >= 0) & (own < rows), jnp.clip(own, 0, rows - 1)
    picked = jnp.take_along_axis(logits, own[:, None], -1, mode="clip")[:, 0] * is_here
    # Once the target's logit has been read, the odds can overwrite the logits.
    peak, picked = computed_once((peak, picked))
    return _Scores(capped, peak, jnp.exp(logits - peak[:, None]), own, is_here, picked)


def _differentiate(
    tile: _Tile,
    score: _Scores,
    pull: jax.Array,
    d_tile: jax.Array,
    hidden: jax.Array,
    weights: jax.Array,
    soft_cap: float,
) -> tuple[jax.Array, jax.Array]:
    """The tile's gradient so far, and its part of the hidden states'."""
    # The logits' gradient is `pull * odds`, less the weight at each target.
    pull, weights = pull[:, None], (weights * score.is_here)[:, None]
    if on_cpu() and hidden.dtype == jnp.float32 and not soft_cap:
        # A CPU would spend a pass over the tile on forming it, so the small factors take it in.
        d_tile = (d_tile + score.odds.T @ (pull * hidden)).at[score.own].add(-weights * hidden)
        return d_tile, pull * (score.odds @ tile.head) - weights * tile.head[score.own]
    is_target = jnp.arange(len(tile.head)) == score.own[:, None]
    d_logits = pull * score.odds - jnp.where(is_target, weights, 0)
    if soft_cap:
        d_logits *= 1 - jnp.square(score.capped / soft_cap)
    d_logits = d_logits.astype(hidden.dtype)
    d_tile += _product("tv,te->ve", d_logits, hidden)
    return d_tile, _product("tv,ve->te", d_logits, tile.head)


def _backward(options: LossOptions, gradients: Any, cotangents: Any) -> Any:
    scale = cotangents[0]
    return *((scale * gradient).astype(gradient.dtype) for gradient in gradients), None, None


cross_entropy.defvjp(_sharded, _backward)
