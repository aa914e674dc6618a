"""Any loss of a token's logits, a chunk of tokens at a time, so that all logits never exist.

Under tensor parallelism each device multiplies by its own rows of the head. The devices then trade
pieces, so that each has all the logits of some of the tokens, and the loss needs no collective.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from durax.kernels.loss import from_chunks, in_chunks, padded_head
from durax.kernels.xla_attention import soft_capped
from durax.parallel.sharding import mesh_axes, on_each_shard, shard_count, spec

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

Terms = dict[str, jax.Array]
# From a chunk's logits, the teacher's or None, and the targets: each token's loss, and its terms.
TokenLoss = Callable[[jax.Array, jax.Array | None, jax.Array], tuple[jax.Array, Terms]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logits:
    """Not yet multiplied out. A user's module gives no head, and its logits as `hidden`."""

    hidden: jax.Array  # [batch, length, embed]
    head: jax.Array | None  # [vocab, embed]
    vocab: int = dataclasses.field(metadata={"static": True})
    soft_cap: float = dataclasses.field(default=0.0, metadata={"static": True})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def chunked_loss(
    loss: TokenLoss,
    chunk_tokens: int,
    logits: Logits,
    teacher: Logits | None,
    targets: jax.Array,  # [batch, length]
    weights: jax.Array,  # [batch, length]; 0 leaves a token out
) -> tuple[jax.Array, Terms]:
    """The weighted loss to differentiate; and to report, each token's terms, or 0 if left out."""
    return _forward(loss, chunk_tokens, logits, teacher, targets, weights)[0]


def _forward(
    loss: TokenLoss,
    chunk_tokens: int,
    logits: Logits,
    teacher: Logits | None,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[tuple[jax.Array, Terms], Logits]:
    """Also gives the gradient, which is formed while each chunk's logits are at hand."""
    token_axes, vocab_axes = mesh_axes("batch", "length"), mesh_axes("vocab")
    traders = shard_count("vocab")

    def shard(logits: Logits, teacher: Logits | None, *labels: jax.Array) -> Any:
        chunk = functools.partial(_chunk, loss, logits, teacher, vocab_axes)
        zeros = None if logits.head is None else jnp.zeros(logits.head.shape)
        arrays = logits.hidden, teacher and teacher.hidden, *labels
        d_head, results = jax.lax.scan(chunk, zeros, in_chunks(arrays, chunk_tokens, traders))
        losses, d_hidden = from_chunks(results, labels[0].shape)
        d_hidden, d_head = jax.lax.psum(d_hidden, vocab_axes), jax.lax.psum(d_head, token_axes)
        return losses, dataclasses.replace(logits, hidden=d_hidden, head=d_head)

    labels = spec("batch", "length")
    in_specs = _specs(logits), teacher and _specs(teacher), labels, labels
    run = on_each_shard(shard, in_specs, (labels, _specs(logits)))
    (losses, terms), padded = run(_padded(logits), teacher and _padded(teacher), targets, weights)
    gradients = jax.tree.map(lambda d, x: d[: len(x)].astype(x.dtype), padded, logits)
    return ((weights * losses).sum(), terms), gradients


def _padded(logits: Logits) -> Logits:
    if logits.head is None:
        return logits
    return dataclasses.replace(logits, head=padded_head(logits.head, logits.hidden.dtype))


def _specs(logits: Logits) -> Any:
    specs: list[PartitionSpec] = [spec("batch", "length", None), spec("vocab", None)]
    structure: Any = jax.tree.structure(logits)
    return structure.unflatten(specs[: structure.num_leaves])


def _chunk(
    loss: TokenLoss,
    logits: Logits,
    teacher: Logits | None,
    axes: tuple[str, ...],
    d_head: jax.Array | None,
    chunk: tuple[jax.Array, ...],
) -> tuple[Any, Any]:
    """The head's gradient so far; and one chunk's losses, and its hidden states' gradient."""
    hidden, teacher_hidden, targets, weights = chunk
    teacher_logits = None
    if teacher:
        teacher_logits = _whole_rows(teacher, _products(teacher, teacher_hidden), axes)

    def own_losses(products: jax.Array) -> tuple[jax.Array, Terms]:
        return loss(_whole_rows(logits, products, axes), teacher_logits, _own_share(targets, axes))

    losses, backward, terms = jax.vjp(own_losses, _products(logits, hidden), has_aux=True)
    (d_products,) = backward(_own_share(weights, axes))
    # Whatever a loss makes of a token that is left out, even NaN, has no effect.
    counted = weights != 0
    d_products = jnp.where(counted[:, None], d_products, 0).astype(hidden.dtype)
    results = jax.lax.all_gather((losses, terms), axes, tiled=True) if axes else (losses, terms)
    results = jax.tree.map(lambda each: jnp.where(counted, each, 0), results)
    if logits.head is None or d_head is None:
        return None, (results, d_products)
    d_hidden = _product("tv,ve->te", d_products, logits.head).astype(hidden.dtype)
    return d_head + _product("tv,te->ve", d_products, hidden), (results, d_hidden)


def _products(logits: Logits, hidden: jax.Array) -> jax.Array:
    return hidden if logits.head is None else _product("te,ve->tv", hidden, logits.head)


def _whole_rows(logits: Logits, products: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """All the logits of this device's share of the tokens."""
    if logits.head is None:
        return _own_share(products, axes)
    if axes:
        products = jax.lax.all_to_all(products, axes, split_axis=0, concat_axis=1, tiled=True)
    return soft_capped(products[:, : logits.vocab], logits.soft_cap)


def _own_share(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    if not axes:
        return x
    size = len(x) // jax.lax.axis_size(axes)
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axes) * size, size)


def _backward(loss: TokenLoss, chunk_tokens: int, gradients: Logits, cotangents: Any) -> Any:
    scaled = jax.tree.map(lambda each: (cotangents[0] * each).astype(each.dtype), gradients)
    return scaled, None, None, None


chunked_loss.defvjp(_forward, _backward)
