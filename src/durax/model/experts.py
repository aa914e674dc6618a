"""A mixture of experts that drops no token."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from durax.config import ModelConfig
from durax.kernels.grouped_matmul import grouped_matmul
from durax.kernels.matmul import matmul
from durax.model.context import Context, Statistics
from durax.model.draws import HashRng
from durax.model.execution import Execution
from durax.model.expert_parallel import visit_split_experts
from durax.model.layers import Layout, Linear, activate, mlp_parts
from durax.model.mlp import Mlp
from durax.model.routing import Routes, route
from durax.parallel.sharding import constrain, gathered, mesh_axes, on_each_shard, spec, spec_in_use


class _Matrices(NamedTuple):
    up: Any  # [experts, embed, fused, mlp]
    up_bias: Any  # [experts, fused, mlp], or None
    down: Any  # [experts, mlp, embed]


class Experts(nnx.Module):
    def __init__(self, config: ModelConfig, draws: HashRng) -> None:
        self.config, bias = config, config.mlp_bias
        embed, choices = {"embed": config.emb_dim}, {"choices": config.num_experts}
        self.router = Linear(config, embed, choices, draws, bias)
        self.routing_bias = (
            nnx.Param(jnp.zeros(config.num_experts), role=Layout(("choices",), "buffer"))
            if config.routed_bias
            else None
        )
        experts, width = {"experts": config.num_experts}, {"expert_embed": config.emb_dim}
        mlp, count = {"mlp": config.mlp_dim}, len(config.mlp_activations)
        fused = {"fused": count, **mlp}
        self.up = Linear(config, width, fused, draws, bias, mlp_parts(config), copies=experts)
        self.down = Linear(config, mlp, width, draws, bias, copies=experts, is_output=True)
        # Several shared experts compute what one wider MLP does.
        self.shared = Mlp(config, config.shared_mlp_dim, draws) if config.shared_experts else None
        self.shared_gate = (
            Linear(config, embed, {"gate": 1}, draws) if config.shared_expert_gate else None
        )

    def __call__(
        self, x: jax.Array, context: Context, layer: jax.Array
    ) -> tuple[jax.Array, Statistics]:
        # A small error in the logits picks another expert, so they stay in float32.
        logits = self.router(x.astype(jnp.float32), context.execution, quantize=False)
        logits = constrain(logits, "batch", "length")
        bias = None if self.routing_bias is None else self.routing_bias[...]
        routes = route(self.config, logits, bias, context, layer)
        y = self._routed(x, routes, context.execution)
        if self.shared:
            shared, _ = self.shared(x, context, layer)
            if self.shared_gate:
                shared *= jax.nn.sigmoid(self.shared_gate(x, context.execution, quantize=False))
            y += shared
        return y, routes.statistics

    def _routed(self, x: jax.Array, routes: Routes, execution: Execution) -> jax.Array:
        def gather(param: Any) -> jax.Array:
            return gathered(param[...], x.dtype, execution.grad_dtype, *param.role.axes)

        params = self.up.kernel, self.up.bias, self.down.kernel
        matrices = _Matrices(*(None if p is None else gather(p) for p in params))
        matrix_specs = _Matrices(
            *(None if p is None else spec_in_use(*p.role.axes) for p in params)
        )
        weights = routes.weights.astype(x.dtype)
        run_experts = functools.partial(_run_experts, self.config, execution)
        expert_axes, mlp_axes = mesh_axes("experts"), mesh_axes("mlp")

        def visit(matrices: _Matrices, x: jax.Array, choices: Any, weights: Any) -> jax.Array:
            matrices = jax.tree.map(lambda matrix: matrix.astype(x.dtype), matrices)
            if expert_axes:
                y = visit_split_experts(run_experts, matrices, x, choices, weights, expert_axes)
            else:
                y = _visit_all_experts(run_experts, matrices, x, choices, weights)
            return jax.lax.psum(y, mlp_axes)

        tokens = spec("batch", "length", None)
        visit = on_each_shard(visit, (matrix_specs, tokens, tokens, tokens), tokens)
        y = visit(matrices, x, routes.choices, weights)
        if self.down.bias is not None:
            chosen = jax.nn.one_hot(routes.choices, self.config.num_experts, dtype=x.dtype)
            shares = (chosen * weights[..., None]).sum(2)
            y += matmul(shares, self.down.bias[...], 1, grad_dtype=execution.grad_dtype)
        return y


def _run_experts(
    config: ModelConfig,
    execution: Execution,
    matrices: _Matrices,
    rows: jax.Array,  # [rows, embed], sorted by expert
    sizes: jax.Array,  # [experts]: how many rows each has
    weights: jax.Array | None = None,  # [rows]
) -> jax.Array:  # [rows, embed]
    options = execution.grouped_matmul, execution.quantization
    fused = grouped_matmul(rows, jax.lax.collapse(matrices.up, 2), sizes, *options)
    fused = checkpoint_name(fused, "mlpwi").reshape(len(rows), *matrices.up.shape[2:])
    if matrices.up_bias is not None:
        expert_of_row = (jnp.arange(len(rows))[:, None] >= jnp.cumsum(sizes)).sum(1)
        # As a product, whose gradient sums an expert's rows in float32. A scatter would not.
        is_own = jax.nn.one_hot(expert_of_row, len(sizes), dtype=rows.dtype)
        fused += jnp.tensordot(is_own, matrices.up_bias, 1)
    hidden = activate(fused, config.mlp_activations, config.mlp_activations_limit)
    if weights is not None:
        # Weighted before the last product, which the backward pass then needn't repeat.
        hidden *= weights[:, None]
    return grouped_matmul(hidden, matrices.down, sizes, *options)


def _visit_all_experts(
    run_experts: Any,
    matrices: _Matrices,
    x: jax.Array,  # [batch, length, embed]
    choices: jax.Array,  # [batch, length, choice]
    weights: jax.Array,  # [batch, length, choice]
) -> jax.Array:
    order = jnp.argsort(choices.ravel())
    places = jnp.argsort(order)
    sizes = (choices.reshape(-1, 1) == jnp.arange(len(matrices.up))).sum(0)
    rows = _permute(jnp.repeat(x.reshape(-1, x.shape[-1]), choices.shape[-1], 0), order, places)
    outputs = _permute(run_experts(matrices, rows, sizes), places, order)
    return (outputs.reshape(*choices.shape, -1) * weights[..., None]).sum(2)


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    return rows.at[order].get(mode="promise_in_bounds")


def _permute_back(orders: tuple[jax.Array, jax.Array], d_rows: jax.Array) -> Any:
    # A gather, where automatic differentiation would give a much slower scatter.
    return _permute(d_rows, *orders[::-1]), None, None


_permute.defvjp(lambda rows, *orders: (_permute(rows, *orders), orders), _permute_back)
