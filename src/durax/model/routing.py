"""Which experts each token visits, and the two ways to keep their loads even."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from durax.config import ModelConfig
from durax.model.context import Context, Statistics
from durax.model.draws import hashed


class Routes(NamedTuple):
    choices: jax.Array  # [batch, length, choice]: numbers of experts
    weights: jax.Array  # [batch, length, choice]
    # The balancing loss, and each expert's load.
    statistics: Statistics


def route(
    config: ModelConfig,
    logits: jax.Array,  # [batch, length, experts]
    bias: jax.Array | None,  # [experts]
    context: Context,
    layer: jax.Array,
) -> Routes:
    if config.routed_score_func == "sigmoid":
        scores = jax.nn.sigmoid(logits)
        probabilities = scores / _total(scores)
    else:
        scores = probabilities = jax.nn.softmax(logits)

    # The bias steers the choice alone. The weights come from the scores without it.
    appeal = scores if bias is None else scores + bias
    if config.use_random_routing:
        places = context.tokens[..., None], context.positions[..., None]
        appeal = jnp.float32(hashed(layer, *places, jnp.arange(config.num_experts)))
    if config.n_routing_groups > 1:
        appeal = _within_best_groups(config, appeal)
    _, choices = jax.lax.top_k(appeal, config.num_experts_per_tok)

    chosen = jax.nn.one_hot(choices, config.num_experts)  # [batch, length, choice, expert]
    weights = (chosen * scores[:, :, None]).sum(-1)
    if config.normalize_expert_weights:
        # One weight over itself is 1 whatever the router says. With a constant divisor it still
        # is, but the router gets the gradient of the weight's logarithm.
        is_straight_through = config.num_experts_per_tok == 1 and config.straight_through_router
        total = _total(weights)
        weights /= jax.lax.stop_gradient(total) if is_straight_through else total
    statistics = _balance(chosen.sum(2), probabilities, context.is_token[..., None])
    return Routes(choices, weights * config.routed_scaling_factor, statistics)


def _total(x: jax.Array) -> jax.Array:
    # Sigmoids can all be 0. The gradient squares this floor, which float32 must still hold.
    return jnp.maximum(x.sum(-1, keepdims=True), 1e-18)


def _within_best_groups(config: ModelConfig, appeal: jax.Array) -> jax.Array:
    """A group counts as its best softmax score (DeepSeek-V2), or its two best sigmoids (V3)."""
    grouped = appeal.reshape(*appeal.shape[:-1], config.n_routing_groups, -1)
    counted = min(2 if config.routed_score_func == "sigmoid" else 1, grouped.shape[-1])
    group_appeal = jax.lax.top_k(grouped, counted)[0].sum(-1)
    _, best = jax.lax.top_k(group_appeal, config.topk_routing_group)
    is_open = (best[..., None] == jnp.arange(config.n_routing_groups)).any(-2)
    return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(appeal.shape)


def _balance(visits: jax.Array, probabilities: jax.Array, is_token: jax.Array) -> Statistics:
    # Balance is judged within each row, so that accumulation and the mesh don't change it.
    # It is 1 a token when the load is even.
    load = (visits * is_token).sum(1)
    share = load / jnp.maximum(load.sum(-1, keepdims=True), 1)
    balance = load.shape[-1] * (share[:, None] * probabilities * is_token).sum()
    return {"balance": balance, "load": load.sum(0)}


def rebalanced(bias: jax.Array, load: jax.Array, rate: float) -> jax.Array:
    """Wang et al. (2024): raise the bias of each expert under an even load, and lower the rest."""
    return bias + rate * jnp.sign(load.mean(-1, keepdims=True) - load)
