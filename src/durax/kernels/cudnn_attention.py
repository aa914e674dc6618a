"""cuDNN's fused attention, for models without a soft cap or sinks.

For packed rows, cuDNN takes a list of documents. The list's length is fixed at compile time, and
cuDNN's memory grows with it. So it is kept short, and a batch with more documents than it holds
goes through in several rounds.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from durax.kernels.xla_attention import blockwise_attention
from durax.parallel import jax_internals

Arrays = tuple[Array, Array, Array]  # queries, keys and values, [batch, length, heads, width]


def cudnn_attention(
    query: Array,
    key: Array,
    value: Array,
    segment_ids: Array,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: None = None,
) -> Array:
    """For a run that trains on one document a row. Padding ends a row, so no token sees it."""
    arrays = query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2)
    return _attend_whole_rows(arrays, segment_ids, window).swapaxes(1, 2)


def cudnn_packed_attention(
    query: Array,
    key: Array,
    value: Array,
    segment_ids: Array,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: None = None,
) -> Array:
    # Keys and values share their offsets, so they need the same width.
    padded = jnp.pad(value, [(0, 0)] * 3 + [(0, key.shape[-1] - value.shape[-1])])
    arrays = query.swapaxes(1, 2), key.swapaxes(1, 2), padded.swapaxes(1, 2)
    # Padding counts as a document, so that every output is written.
    is_start = (segment_ids != jnp.roll(segment_ids, 1, axis=1)).at[:, 0].set(True)
    documents = jnp.cumsum(is_start.ravel()).reshape(is_start.shape) - 1
    return _attend(arrays, documents, window).swapaxes(1, 2)[..., : value.shape[-1]]


def _documents_a_round(rows: int, length: int) -> int:
    """Enough for web text, whose documents average about 500 tokens."""
    return rows * min(length // 384 + 2, 24)


class _Round(NamedTuple):
    sequences: tuple[Array, ...]  # as `jax_internals.cudnn_attention` takes them
    has_token: Array  # [batch, length, 1, 1]; cuDNN leaves the others' results unwritten


def _round(arrays: Arrays, documents: Array, index: Any) -> _Round:
    """`documents` numbers each token's document, counting on through the rows."""
    rows, length = documents.shape
    size = _documents_a_round(rows, length)
    # Past the last document, every start is the end of the batch, and so every length is 0.
    numbers = index * size + jnp.arange(size + 1)
    starts = jnp.searchsorted(documents.ravel(), numbers, method="compare_all")
    lengths = jnp.diff(starts).reshape(rows, -1)
    # XLA reads both lists flat, though it wants them in these shapes.
    starts = jnp.pad(starts, (0, rows - 1), "edge").reshape(rows, -1)
    offsets = (starts * (x.shape[2] * x.shape[3]) for x in arrays[:2])
    return _Round((lengths, lengths, *offsets), (documents // size == index)[..., None, None])


def _with_later_rounds(compute: Any, first: Any, arrays: Arrays, documents: Array | None) -> Any:
    """The first round's results, completed by `compute(sequences)` for any further rounds."""
    if documents is None:
        return first

    def add_round(index: Array, results: Any) -> Any:
        sequences, has_token = _round(arrays, documents, index)
        return jax.tree.map(functools.partial(jnp.where, has_token), compute(sequences), results)

    rounds = documents[-1, -1] // _documents_a_round(*documents.shape) + 1
    return jax.lax.fori_loop(1, rounds, add_round, first)


def _first_sequences(arrays: Arrays, documents: Array | None) -> Any:
    return None if documents is None else _round(arrays, documents, 0).sequences


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _attend(arrays: Arrays, documents: Array, window: int) -> Array:
    return _forward(arrays, documents, window)[0]


def _forward(arrays: Arrays, documents: Array | None, window: int) -> Any:
    attend = functools.partial(jax_internals.cudnn_attention, arrays, window=window)
    output, statistics = attend(_first_sequences(arrays, documents))
    output = _with_later_rounds(lambda sequences: attend(sequences)[0], output, arrays, documents)
    output, statistics = checkpoint_name((output, statistics), "context")
    return output, (arrays, documents, output, statistics)


def _backward(window: int, saved: Any, d_output: Array) -> Any:
    arrays, documents, output, statistics = saved
    attend = functools.partial(jax_internals.cudnn_attention, arrays, window=window)

    def gradients(sequences: Any, statistics: Array) -> Any:
        return tuple(attend(sequences, saved=(statistics, output, d_output)))

    def of_a_later_round(sequences: Any) -> Any:
        return gradients(sequences, attend(sequences)[1])  # only the first's statistics were kept

    first = gradients(_first_sequences(arrays, documents), statistics)
    return _with_later_rounds(of_a_later_round, first, arrays, documents), None


_attend.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _attend_whole_rows(arrays: Arrays, segment_ids: Array, window: int) -> Array:
    """This body runs only without gradients. Scoring packs its rows even if training doesn't."""

    def keeping_documents_apart() -> Array:
        query, key, value = (x.swapaxes(1, 2) for x in arrays)
        return blockwise_attention(query, key, value, segment_ids, window).swapaxes(1, 2)

    is_one_document = ((segment_ids == segment_ids[:, :1]) | (segment_ids == 0)).all()
    return jax.lax.cond(
        is_one_document, lambda: _forward(arrays, None, window)[0], keeping_documents_apart
    )


_attend_whole_rows.defvjp(lambda arrays, _, window: _forward(arrays, None, window), _backward)
