"""Qwen3-Next: Gated DeltaNet between gated attention layers, and a gated shared expert."""

from durax.config import ModelConfig
from durax.convert.architecture import repeated
from durax.convert.hf.family import (
    BIAS_KEYS,
    EXPERT_DEFAULTS,
    EXPERT_KEYS,
    KEYS,
    MODULES,
    NO_EXPERTS,
    Json,
    ModelFamily,
    Whole,
    dense_layers,
    mlp,
    read_layer_types,
    shortest_period,
    without,
)

_LAYER_TYPES = {"A": "full_attention", "D": "linear_attention"}
_DELTA_NET = "layers.{}.linear_attn"
_DELTA_NET_KEYS = {
    "gdn_num_key_heads": "linear_num_key_heads",
    "gdn_num_value_heads": "linear_num_value_heads",
    "gdn_key_head_dim": "linear_key_head_dim",
    "gdn_value_head_dim": "linear_value_head_dim",
    "gdn_conv_kernel_dim": "linear_conv_kernel_dim",
}


def _read(hf: Json) -> Json:
    layers = hf["num_hidden_layers"]
    pattern = "D" * min(hf["full_attention_interval"] - 1, layers) + "A"
    if hf.get("layer_types"):
        pattern = read_layer_types(hf["layer_types"], _LAYER_TYPES)
    dense = sorted(hf.get("mlp_only_layers") or ())
    if dense != list(range(len(dense))):
        raise ValueError(f"mlp_only_layers={dense} should be the first layers")
    experts = NO_EXPERTS if len(dense) >= layers else {"first_num_dense_layers": len(dense)}
    return {"mixer_pattern": shortest_period(repeated(pattern, layers)), **experts}


def _write(model: ModelConfig) -> Json:
    pattern = repeated(model.mixer_pattern, model.num_layers)
    return {
        "layer_types": [_LAYER_TYPES[letter] for letter in pattern],
        "mlp_only_layers": list(range(dense_layers(model))),
        "moe_intermediate_size": model.mlp_dim,
        "shared_expert_intermediate_size": model.shared_mlp_dim or model.mlp_dim,
        "norm_topk_prob": model.normalize_expert_weights,
        **{theirs: getattr(model, ours) for ours, theirs in _DELTA_NET_KEYS.items()},
    }


FAMILIES = {
    "qwen3_next": ModelFamily(
        "Qwen3NextForCausalLM",
        {
            # The convolution shares the MLP's activation in transformers, and ours is silu.
            **without(KEYS, "mlp_activations"),
            **BIAS_KEYS,
            **EXPERT_KEYS,
            **_DELTA_NET_KEYS,
            "num_experts": "num_experts",
            "base_moe_mlp_dim": "moe_intermediate_size",
            "base_shared_expert_mlp_dim": "shared_expert_intermediate_size",
            "normalize_expert_weights": "norm_topk_prob",
            "partial_rotary_factor": "partial_rotary_factor",
        },
        {
            **EXPERT_DEFAULTS,
            "head_dim": 256,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "full_attention_interval": 4,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
            **dict(zip(_DELTA_NET_KEYS.values(), (16, 32, 128, 128, 4), strict=True)),
        },
        {
            **MODULES,
            "layers/delta_net/qkv": f"{_DELTA_NET}.in_proj_qkvz",
            "layers/delta_net/controls": f"{_DELTA_NET}.in_proj_ba",
            "layers/delta_net/convolution": Whole(
                f"{_DELTA_NET}.conv1d.weight", 2, lambda taps: taps[:, None]
            ),
            "layers/delta_net/log_decay_rate": Whole(f"{_DELTA_NET}.A_log"),
            "layers/delta_net/step_bias": Whole(f"{_DELTA_NET}.dt_bias"),
            "layers/delta_net/norm": f"{_DELTA_NET}.norm",
            "layers/delta_net/out": f"{_DELTA_NET}.out_proj",
            **mlp("layers/experts/shared", "layers.{}.mlp.shared_expert"),
            "layers/experts/shared_gate": "layers.{}.mlp.shared_expert_gate",
        },
        options={
            "mlp_activations": ("silu", "linear"),
            "normalization_unit_offset": True,
            "use_qk_norm": True,
            "attention_output_gate": True,
            "shared_experts": 1,
            "shared_expert_gate": True,
        },
        supported={"hidden_act": "silu", "decoder_sparse_step": 1},
        read=_read,
        write=_write,
    )
}
