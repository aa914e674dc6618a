"""The decoder. Options are named for features; a family is a set of them in configs/models."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from durax.config import ModelConfig
from durax.data.batch import Batch
from durax.model.context import Context, LayerCache, Statistics
from durax.model.draws import HashRng
from durax.model.embedding import Embedding, Head, logit_divisor
from durax.model.execution import Execution
from durax.model.layer import Layer, Replacements
from durax.model.layer_kinds import LayerKind, layer_groups, layer_kinds
from durax.model.layers import dropout, new_norm
from durax.model.multi_token import Predictor, depth_names, looking_ahead
from durax.model.rope import rotation
from durax.model.stack import Stacks, run_layers

Cache = dict[str, LayerCache]  # by group, with its layers stacked on axis 0


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, replacements: Replacements, draws: HashRng) -> None:
        self.config = config
        self.embedding = Embedding(config, draws)
        # A group is one Layer whose parameters are stacked on axis 0, scanned or not.
        kinds, seeds = layer_kinds(config), draws.seeds(config.num_layers)
        for group, numbers in layer_groups(config).items():
            stack = _new_stack(config, kinds[numbers[0]], replacements, seeds[np.array(numbers)])
            setattr(self, group, stack)
        self.final_norm = new_norm(config, config.emb_dim)
        self.head = None if config.logits_via_embedding else Head(config, draws)
        predictors = {name: Predictor(config, replacements, draws) for name in depth_names(config)}
        self.mtp = nnx.Dict(predictors) if predictors else None

    def new_context(
        self,
        execution: Execution,
        batch: Batch,
        dropout_keys: jax.Array | None = None,
        cache_start: jax.Array | int | None = None,
    ) -> Context:
        config, (tokens, _, segment_ids, positions) = self.config, batch
        windows = {0, *(kind.window for kind in layer_kinds(config))}
        rotations = {}
        if config.rope_type != "none":
            rotations = {window: rotation(config, positions, window > 0) for window in windows}
        rows = tokens, positions, segment_ids, segment_ids != 0
        return Context(execution, *rows, rotations, dropout_keys, cache_start)

    def __call__(
        self, context: Context, cache: Cache | None = None
    ) -> tuple[jax.Array, Statistics, Cache]:
        """The last states, `[batch, length, embed]`; statistics by layer; the longer cache."""
        config, groups = self.config, layer_groups(self.config)
        x = self.embedding(context.tokens, context.positions, context.execution)
        x = dropout(x, config.dropout_rate, context.dropout_keys, 0)

        outputs: Stacks = {}
        kinds, leading = layer_kinds(config), config.first_num_dense_layers
        for run in filter(None, (kinds[:leading], kinds[leading:])):
            stacks = {
                group: (getattr(self, group), jnp.array(groups[group]), cache and cache[group])
                for group in {kind.group for kind in run}
            }
            x, more = run_layers(_run_layer, run, x, context, stacks)
            outputs |= more
        statistics = {group: outputs[group][0] for group in groups}
        longer_cache = {group: outputs[group][1] for group in groups}
        return self.final_norm(x), _by_layer(statistics, groups), longer_cache

    def further_states(
        self, state: jax.Array, context: Context, batch: Batch
    ) -> Iterator[tuple[jax.Array, Batch, Statistics]]:
        """For each depth of multi-token prediction: its states, its targets, its statistics."""
        for depth, predictor in enumerate(self.predictors, 1):
            ahead = looking_ahead(batch, depth)
            embedded = self.embedding(ahead.inputs, ahead.positions, context.execution)
            # What lies past a document's end comes last in it, so no place that counts sees it.
            counted = dataclasses.replace(context, is_token=ahead.segment_ids != 0)
            number = jnp.array(self.config.num_layers + depth - 1)
            predict = context.execution.with_remat(_run_predictor)
            state, statistics = predict(state, predictor, embedded, counted, number)
            yield state, ahead, statistics

    def with_head(self, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The two factors of the logits: `[batch, length, embed]` and `[vocab, embed]`."""
        head = self.embedding.tokens if self.head is None else self.head.kernel
        divisor = logit_divisor(self.config)
        return state if divisor == 1 else state / divisor, head[...]

    @property
    def predictors(self) -> list[Predictor]:
        return [self.mtp[name] for name in depth_names(self.config)] if self.mtp else []

    def empty_cache(self, rows: int, length: int, dtype: Any) -> Cache | None:
        """None if a mixer of the user's own has no cache."""
        cache = {}
        for group, numbers in layer_groups(self.config).items():
            arrays = getattr(self, group).attention.empty_cache(rows, length, dtype)
            if arrays is None:
                return None
            cache[group] = tuple(jnp.repeat(array[None], len(numbers), 0) for array in arrays)
        return cache


def _new_stack(
    config: ModelConfig, kind: LayerKind, replacements: Replacements, seeds: jax.Array
) -> Layer:
    return jax.vmap(lambda seed: Layer(config, kind, replacements, HashRng(seed)))(seeds)


def _run_layer(kind: LayerKind, x: jax.Array, context: Context, own: Any) -> Any:
    layer, number, cache = own
    return layer(x, context, kind, number, cache)


def _run_predictor(state: jax.Array, predictor: Predictor, *arguments: Any) -> Any:
    return predictor(state, *arguments)


def _by_layer(by_group: dict[str, Statistics], groups: dict[str, list[int]]) -> Statistics:
    """Each statistic of all the layers that have it, in their order."""
    merged = {}
    for name in sorted({name for statistics in by_group.values() for name in statistics}):
        having = [group for group in groups if name in by_group[group]]
        order = np.argsort(np.concatenate([groups[group] for group in having]))
        merged[name] = jnp.concatenate([by_group[group][name] for group in having])[order]
    return merged
