"""Which activations a layer keeps for the backward pass, and where. It recomputes the others."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from durax.config import Config, ExecutionConfig, ModelConfig
from durax.kernels.jobs import rows_per_device
from durax.model.layer_kinds import LayerKind, layer_kinds
from durax.parallel.context import Share

_ATTENTION = ("qkv_proj", "out_proj")
# By the names that the layers and the kernels give them with `checkpoint_name`.
SAVED_ACTIVATIONS = {
    "minimal_with_context": (*_ATTENTION, "context", "mlpwi", "mlpwo"),
    "minimal": (*_ATTENTION, "mlpwi", "mlpwo"),
    "save_dot_with_context_except_mlp": (*_ATTENTION, "context"),
    "save_dot_except_mlpwi": (*_ATTENTION, "mlpwo"),
    "save_dot_except_mlp": _ATTENTION,
    "save_qkv_proj": ("qkv_proj",),
    "save_out_proj": ("out_proj",),
    "full": (),
}
_OFFLOADED_ACTIVATIONS = {
    "qkv_proj_offloaded": SAVED_ACTIVATIONS["save_qkv_proj"],
    "minimal_offloaded": SAVED_ACTIVATIONS["minimal"],
}
# Keys that name a part of one fused product, which is kept whole if any part is.
_WHOLE = {
    **dict.fromkeys(("query_proj", "key_proj", "value_proj", "mla_q", "mla_kv"), "qkv_proj"),
    **dict.fromkeys(("mlpwi_0", "mlpwi_1", "moe_mlpwi_0", "moe_mlpwi_1"), "mlpwi"),
    "moe_mlpwo": "mlpwo",
}
_LAYER_INPUT = "decoder_layer_input"
# Those that `auto` picks from, with the least recomputation first.
AUTO_POLICIES = ("none", "minimal_with_context", "save_dot_with_context_except_mlp", "full")

# A CPU shares its memory with everything else, so activations get a fixed amount of it.
_CPU_ACTIVATION_BYTES = 4e9
# The rest is for what the estimate leaves out, such as the compiler's copies.
_USABLE_SHARE = 0.85
# A round of expert parallelism has this much room over an even load, so one is usually enough.
ROUND_HEADROOM = 1.25
_MOMENTS = {"adamw": 2, "muon": 2, "sgd": 1, "adafactor": 0}


class SavedActivations(NamedTuple):
    on_device: tuple[str, ...] = ()
    on_host: tuple[str, ...] = ()

    @classmethod
    def under(cls, policy: str, asked: ExecutionConfig) -> "SavedActivations":
        if policy != "custom":
            return cls(SAVED_ACTIVATIONS.get(policy, ()), _OFFLOADED_ACTIVATIONS.get(policy, ()))
        on_device = {_WHOLE.get(key, key) for key in asked.activations("device")}
        on_host = {_WHOLE.get(key, key) for key in asked.activations("offload")} - on_device
        # The layer's input stays on the device without being named.
        return cls(tuple(sorted(on_device - {_LAYER_INPUT})), tuple(sorted(on_host)))


def with_remat(
    layer: Callable[..., Any], kept: SavedActivations, is_scanned: bool
) -> Callable[..., Any]:
    """`layer` takes the residual stream as its first argument."""

    def named(x: Any, *others: Any) -> Any:
        return layer(checkpoint_name(x, _LAYER_INPUT), *others)

    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=kept.on_device,
        names_which_can_be_offloaded=kept.on_host,
        offload_src="device",
        offload_dst="pinned_host",
    )
    return jax.checkpoint(named, policy=policy, prevent_cse=not is_scanned)


def cheapest_that_fits(
    config: Config, mesh: Mapping[str, int], dtype: Any, memory: int | None
) -> str:
    """The policy that recomputes least. `memory` is one accelerator's, and None for a CPU."""

    def fits(policy: str) -> bool:
        if memory is None:
            return sum(layer_bytes(config, mesh, dtype, policy)) <= _CPU_ACTIVATION_BYTES
        return estimated_bytes(config, mesh, dtype, policy) <= _USABLE_SHARE * memory

    return next(filter(fits, AUTO_POLICIES), "full")


def estimated_bytes(config: Config, mesh: Mapping[str, int], dtype: Any, policy: str) -> float:
    """One accelerator's whole need under one of `AUTO_POLICIES`, without compiling."""
    kept = sum(layer_bytes(config, mesh, dtype, policy))
    # The backward pass also holds all of one layer's activations, and their gradients.
    in_use = 2 * max(layer_bytes(config, mesh, dtype, "none"))
    return kept + in_use + _bytes_besides_activations(config, mesh)


def layer_bytes(config: Config, mesh: Mapping[str, int], dtype: Any, policy: str) -> list[float]:
    """What each layer keeps on one device."""
    model = config.model
    tokens = rows_per_device(config.execution, mesh) * config.execution.max_target_length

    @functools.cache  # a search asks for thousands of meshes
    def per_token(kind: LayerKind) -> float:
        numbers = _numbers_per_token(model, mesh, kind)[policy]
        if policy == "none" and mesh["context"] > 1 and not kind.has_delta_net:
            numbers += _copied_keys(config, mesh, is_local=kind.window > 0)
        floats = _delta_rule_floats(model) if kind.has_delta_net and policy == "none" else 0
        return numbers * jnp.dtype(dtype).itemsize + 4 * floats

    return [tokens * per_token(kind) for kind in layer_kinds(model)]


def _copied_keys(config: Config, mesh: Mapping[str, int], is_local: bool) -> int:
    """A token's keys and values beyond the first copy, under context parallelism."""
    shape, share = config.model.attention_shape(is_local), Share.in_run(config, mesh, is_local)
    held = share.kv_heads * mesh["context"] * mesh["tensor"]
    return (held - shape.kv_heads) * (shape.key_dim + shape.value_dim)


def _delta_rule_floats(model: ModelConfig) -> float:
    """A token's float32 arrays inside a DeltaNet, counted from what its backward pass is given."""
    key, value, chunk = model.gdn_key_head_dim, model.gdn_value_head_dim, model.gdn_chunk_size
    channels = 2 * model.gdn_num_key_heads * key + model.gdn_num_value_heads * value
    each_head = 11 * key + 10 * value + 14 * chunk + 3 * key * value / chunk
    return (7 + model.gdn_conv_kernel_dim) * channels + model.gdn_num_value_heads * each_head


def _numbers_per_token(
    model: ModelConfig, mesh: Mapping[str, int], kind: LayerKind
) -> dict[str, float]:
    """What a layer keeps under each policy. Tensor parallelism copies the residual stream."""
    residual = model.emb_dim * mesh["tensor"]
    kv_heads, key_dim, value_dim, *_ = model.attention_shape(is_local=kind.window > 0)
    qkv = (model.num_query_heads + kv_heads) * key_dim + kv_heads * value_dim
    if kind.has_delta_net:  # queries and keys, and values and their gates
        keys = model.gdn_num_key_heads * model.gdn_key_head_dim
        qkv = 2 * (keys + model.gdn_num_value_heads * model.gdn_value_head_dim)
    rows = model.num_experts_per_tok * (ROUND_HEADROOM if mesh["expert"] > 1 else 1)
    mlp = len(model.mlp_activations) * (model.mlp_dim * rows + model.shared_mlp_dim)
    # Each expert that a token visits gets a copy of it, and gives one back.
    visits: float = 2 * residual * model.num_experts_per_tok if model.num_experts > 1 else 0
    if mesh["expert"] > 1:  # a round's copies, and the whole group's tokens
        visits = residual * (rows + mesh["expert"])
    return {
        "none": 6 * residual + 2 * qkv + 2 * mlp + visits,
        "minimal_with_context": 4 * residual + qkv + mlp,
        "save_dot_with_context_except_mlp": 3 * residual + qkv,
        "full": residual,
    }


def _bytes_besides_activations(config: Config, mesh: Mapping[str, int]) -> float:
    """On one device: the state, the gradients, the weights in use, and a chunk of logits."""
    model, asked, optimizer = config.model, config.execution, config.optimizer
    attention = 2 * (model.num_query_heads + model.num_kv_heads) * model.head_dim
    mlp = (len(model.mlp_activations) + 1) * (
        model.mlp_dim * model.num_experts + model.shared_mlp_dim
    )
    layer, table = model.emb_dim * (attention + mlp), model.emb_dim * model.vocab_size
    parameters = model.num_layers * layer + table * (1 if model.logits_via_embedding else 2)

    moments = 0.0 if asked.optimizer_memory_host_offload else _MOMENTS[optimizer.opt_type]
    moments /= mesh["data"] if asked.shard_optimizer_over_data else 1
    copies = 1 + moments + bool(optimizer.ema_decay) + 2 * optimizer.enable_diloco
    gradients = 1 if asked.gradient_accumulation_steps == 1 else 2
    each = copies * jnp.dtype(asked.weight_dtype).itemsize + 2  # and a copy in 16 bits
    each += gradients * jnp.dtype(asked.grad_dtype).itemsize
    resting = each * parameters * mesh["diloco"] * mesh["data"] / math.prod(mesh.values())

    # Gathered, with their gradients: two layers, or the head beside 4,096 tokens' logits.
    in_use = max(2 * layer / mesh["expert"], table + 4096 * model.vocab_size)
    return resting + 6 * in_use / mesh["tensor"]
