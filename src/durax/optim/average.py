"""The moving average of the weights. With their types and shardings, it can stand in for them."""

import jax
import jax.numpy as jnp

from durax.model import Params
from durax.optim.rounding import Rounding


def averaged(average: Params, params: Params, decay: float, step: jax.Array) -> Params:
    """`step` counts from 0, so the first average is the first trained weights.

    Until it spans `1 / (1 - decay)` steps, it spans about the last tenth of the run: this is
    polynomial-decay averaging (Shamir and Zhang, 2013).
    """
    rounded, share = Rounding(~step), jnp.maximum(1 - decay, 9 / (step + 9))

    def one(old: jax.Array, param: jax.Array) -> jax.Array:
        if not jnp.issubdtype(param.dtype, jnp.floating):
            return param
        return rounded(old + share * (jnp.float32(param) - old), old.dtype)

    return jax.tree.map(one, average, params)
