"""The decoder as pure functions of a plain nested dict of parameters."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from durax.config import Config
from durax.data.batch import Batch
from durax.kernels.loss import LossOptions, cross_entropy
from durax.kernels.masking import soft_capped
from durax.model.decoder import Cache, Decoder
from durax.model.draws import Draws
from durax.model.execution import Execution
from durax.parallel.sharding import shardings_of, stored_array

Params = dict[str, Any]


class Model:
    """Call its methods under `context()`. Constructing it allocates nothing."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config.model, mesh
        self.execution = Execution.choose(config, mesh)
        self._precision = config.execution.matmul_precision
        self._weight_dtype = jnp.dtype(config.execution.weight_dtype)
        self._graph, state = nnx.split(jax.eval_shape(self._new_decoder, 0))
        self.layouts = nnx.to_pure_dict(state, lambda param: param.role)
        self.template = jax.tree.map(
            lambda array, layout: stored_array(
                mesh, layout.names(array.ndim), array.shape, self._weight_dtype
            ),
            nnx.to_pure_dict(state),
            self.layouts,
        )

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The mesh and the precision under which to trace the methods below."""
        with jax.set_mesh(self.mesh), jax.default_matmul_precision(self._precision):
            yield

    def as_stored(self, tree: Params) -> Params:
        """Shard a tree of gradients as the parameters are."""
        if self.mesh.size == 1:
            return tree
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, self.template)
        return jax.lax.with_sharding_constraint(tree, specs)

    def _new_decoder(self, seed: Any) -> Decoder:
        return Decoder(self.config, self.execution, Draws(seed))

    def init(self, seed: int) -> Params:
        """Random parameters, each created where it will rest."""

        def create(seed: jax.Array) -> Params:
            params = nnx.to_pure_dict(nnx.state(self._new_decoder(seed)))
            return jax.tree.map(lambda array: array.astype(self._weight_dtype), params)

        return jax.jit(create, out_shardings=shardings_of(self.template))(np.uint32(seed))

    def loss(
        self,
        params: Params,
        batch: Batch,
        token_weight: jax.Array | float = 1.0,
        z_loss: float = 0.0,
        dropout_keys: jax.Array | None = None,
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The objective, in which each target counts `token_weight`, and unweighted sums."""
        decoder = nnx.merge(self._graph, params)
        hidden, routing, _ = decoder(batch.inputs, batch.segment_ids, batch.positions, dropout_keys)
        weights = jnp.where(batch.segment_ids != 0, jnp.float32(token_weight), 0)
        chunk, tiles = self.execution.loss_chunk_tokens, self.execution.loss_vocab_tiles
        options = LossOptions(chunk, self.config.final_logits_soft_cap, z_loss, tiles)
        objective, sums = cross_entropy(*decoder.with_head(hidden), batch.targets, weights, options)
        if routing:
            balance = self.config.load_balance_loss_weight * routing["balance"].mean()
            objective += token_weight * balance
            sums = sums | {"moe_lb_loss": balance, "expert_load": routing["load"]}
        return objective, sums

    def logits(self, params: Params, tokens: jax.Array) -> jax.Array:
        """`[batch, length]` to `[batch, length, vocab]`, with one document a row."""
        return self.extend(params, None, tokens, 0)[0]

    def init_cache(self, rows: int, length: int) -> Cache:
        config = self.config
        shape = config.num_layers, rows, config.num_kv_heads, length, config.head_dim
        return jnp.zeros(shape, self.execution.dtype), jnp.zeros(shape, self.execution.dtype)

    def extend(
        self, params: Params, cache: Cache | None, tokens: jax.Array, start: jax.Array | int
    ) -> tuple[jax.Array, Cache | None]:
        """Logits for tokens that follow the `start` tokens in the cache, and the longer cache."""
        decoder = nnx.merge(self._graph, params)
        positions = jnp.broadcast_to(start + jnp.arange(tokens.shape[1]), tokens.shape)
        hidden, _, cache = decoder(tokens, jnp.ones_like(positions), positions, None, cache, start)
        head = decoder.head_kernel.astype(hidden.dtype)
        logits = jnp.einsum("ble,ve->blv", hidden, head, preferred_element_type=jnp.float32)
        return soft_capped(logits, self.config.final_logits_soft_cap), cache
