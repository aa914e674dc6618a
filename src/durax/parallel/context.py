"""Context parallelism: how the devices that split a row share out its attention.

They trade their piece of every head for the whole length of a few heads, attend, and trade back.
Past the number of heads, several devices take the same heads. Each of `n` then gets all of those
keys and values, and a stripe of the queries: every `n`th. So all have the same work, wherever
documents begin and however wide a window is.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from durax.config import Config

# Some heads of zeros cost less than more stripes, which move more keys and rule out cuDNN.
_LEAST_BUSY_SHARE = 3 / 4
_NO_DOCUMENT = -1


class Share(NamedTuple):
    """What one device attends with."""

    kv_heads: int
    group: int  # query heads for each key-value head
    stripes: int  # keys for each query

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @classmethod
    def of(cls, heads: int, kv_heads: int, devices: int, piece: int) -> "Share":
        """The fewest stripes that keep the devices busy. They divide each `piece` of the row."""
        shares = []
        for stripes in range(1, devices + 1 if devices > heads else 2):
            if devices % stripes == piece % stripes == 0:
                copies = key_copies(heads, kv_heads, devices // stripes)
                own = -(-kv_heads * copies * stripes // devices)
                shares.append(cls(own, heads // (kv_heads * copies), stripes))

        def busy_share(share: Share) -> float:
            return min(heads * share.stripes / (share.heads * devices), _LEAST_BUSY_SHARE)

        return max(shares, key=busy_share)

    @classmethod
    def in_run(cls, config: Config, mesh: Mapping[str, int], is_local: bool) -> "Share":
        """For the layers with a window, or for those without."""
        kv_heads, devices = config.model.attention_shape(is_local).kv_heads, mesh["context"]
        group, own = config.model.num_query_heads // kv_heads, -(-kv_heads // mesh["tensor"])
        return cls.of(own * group, own, devices, config.execution.max_target_length // devices)


def key_copies(heads: int, kv_heads: int, devices: int) -> int:
    """The fewest copies of each key-value head that leave a device the fewest query heads."""
    group = heads // kv_heads
    choices = (copies for copies in range(1, group + 1) if group % copies == 0)
    return min(choices, key=lambda copies: -(-kv_heads * copies // devices) * (group // copies))


def attend_to_whole_rows(
    attend: Callable[..., jax.Array],
    axes: tuple[str, ...],
    takes_stripes: bool,
    query: jax.Array,  # [batch, heads, length / devices, head_dim]
    key: jax.Array,  # [batch, kv_heads, length / devices, head_dim]
    value: jax.Array,
    segment_ids: jax.Array,  # [batch, length]
    sinks: jax.Array | None,  # [heads]
) -> jax.Array:
    """Inside a `shard_map` whose `axes` split the length."""
    (batch, heads, piece, _), devices = query.shape, jax.lax.axis_size(axes)
    share = Share.of(heads, key.shape[1], devices, piece if takes_stripes else 1)
    stripes, per_stripe = share.stripes, devices // share.stripes
    stripe, place = jnp.divmod(jax.lax.axis_index(axes), per_stripe)

    def filled_up(x: jax.Array, each: int) -> jax.Array:
        """With heads of zeros, until `each` go to every device of a stripe."""
        return jnp.pad(x, [(0, 0), (0, per_stripe * each - x.shape[1]), (0, 0), (0, 0)])

    def traded(x: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(x, axes, split_axis=1, concat_axis=2, tiled=True)

    def whole(x: jax.Array) -> jax.Array:
        copied = jnp.repeat(x, heads // share.group // x.shape[1], axis=1)
        return traded(jnp.tile(filled_up(copied, share.kv_heads), (1, stripes, 1, 1)))

    by_stripe = filled_up(query, share.heads).reshape(
        batch, -1, piece // stripes, stripes, query.shape[3]
    )
    query = traded(jax.lax.collapse(jnp.moveaxis(by_stripe, 3, 1), 1, 3))
    key, value = whole(key), whole(value)
    if stripes > 1:
        # Kernels expect the stripe that ends with the row. Any other becomes it, if the keys after
        # its last query move to the front, where they belong to no document.
        unseen = stripes - 1 - stripe
        key, value = (jnp.roll(x, unseen, axis=2) for x in (key, value))
        is_unseen = jnp.arange(key.shape[2]) < unseen
        segment_ids = jnp.where(is_unseen, _NO_DOCUMENT, jnp.roll(segment_ids, unseen, axis=1))
    if sinks is not None:
        sinks = jnp.pad(sinks, (0, per_stripe * share.heads - heads)).reshape(per_stripe, -1)[place]

    output = attend(query, key, value, segment_ids, sinks)
    output = jax.lax.all_to_all(output, axes, split_axis=2, concat_axis=1, tiled=True)
    by_stripe = output.reshape(batch, stripes, -1, *output.shape[2:])[:, :, :heads]
    return jax.lax.collapse(jnp.moveaxis(by_stripe, 1, 3), 2, 4)
