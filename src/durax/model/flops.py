"""Counts that are read off the modules, so that they follow every option."""

import functools

import jax
from flax import nnx

from durax.config import ModelConfig
from durax.model.decoder import Decoder
from durax.model.draws import HashRng
from durax.model.layer import Replacements
from durax.model.layer_kinds import layer_kinds


def count_parameters(config: ModelConfig) -> int:
    return parameters_of(_outline(config))


def training_flops_per_token(config: ModelConfig, length: int) -> float:
    return flops_of(_outline(config), length)


@functools.cache
def _outline(config: ModelConfig) -> Decoder:
    """The decoder with shapes in place of arrays."""
    return jax.eval_shape(lambda seed: Decoder(config, Replacements(), HashRng(seed)), 0)


def parameters_of(decoder: Decoder) -> int:
    return sum(array.size for array in jax.tree.leaves(decoder))


def flops_of(decoder: Decoder, length: int) -> float:
    """Matrix products forward and backward, without recomputation. Causal attention counts half."""
    config, state = decoder.config, nnx.state(decoder)
    layouts = jax.tree.leaves(nnx.to_pure_dict(state, lambda param: param.role))
    products = 0.0
    for array, layout in zip(jax.tree.leaves(nnx.to_pure_dict(state)), layouts, strict=True):
        if layout.kind == "matrix" and "experts" in layout.axes:
            products += array.size // config.num_experts * config.num_experts_per_tok
        elif layout.kind == "matrix":
            products += array.size
    products += (1 + config.mtp_num_layers) * config.vocab_size * config.emb_dim

    layers = [(getattr(decoder, kind.group), kind) for kind in layer_kinds(config)]
    layers += [(predictor.layer, predictor.kind) for predictor in decoder.predictors]
    products += sum(layer.attention.mixing_products(length, kind) for layer, kind in layers)
    # A multiplication and an addition, once forward and twice backward.
    return 6 * products
