"""How each `model_type` spells the decoder's options and parameters. Serves import and export."""

from durax.config import ModelConfig
from durax.convert.hf import deepseek, gemma, qwen3_next
from durax.convert.hf.family import (
    BIAS_KEYS,
    DEFAULTS,
    EXPERT_DEFAULTS,
    EXPERT_KEYS,
    KEYS,
    MODULES,
    Json,
    ModelFamily,
    Whole,
    mlp,
    without,
)

_QWEN_DEFAULTS = DEFAULTS | {"use_sliding_window": False, "sliding_window": 4096}
_OLMO2 = ModelFamily(
    "Olmo2ForCausalLM",
    KEYS | BIAS_KEYS,
    DEFAULTS | {"rms_norm_eps": 1e-5},
    {
        **MODULES,
        "layers/post_attention_norm": "layers.{}.post_attention_layernorm",
        "layers/post_mlp_norm": "layers.{}.post_feedforward_layernorm",
    },
    options={
        "use_pre_norm": False,
        "use_post_attn_norm": True,
        "use_post_ffw_norm": True,
        "use_qk_norm": True,
        "qk_norm_across_heads": True,
    },
)

_EXPERTS = "layers.{}.mlp.experts"
_GPT_OSS_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _qwen_pattern(hf: Json) -> str:
    return str("G" * hf.get("max_window_layers", 28) + "L" * hf["num_hidden_layers"])


def _rotations(layers: int, interval: int) -> list[int]:
    """1 for each layer that rotates, which is how SmolLM3's `no_rope_layers` says it."""
    return [int(interval < 1 or (layer + 1) % interval != 0) for layer in range(layers)]


def _smollm3_rotations(hf: Json) -> list[int]:
    layers = hf["num_hidden_layers"]
    flags = hf.get("no_rope_layers") or _rotations(layers, hf.get("no_rope_layer_interval", 4))
    return list(flags[:layers])


def _read_smollm3(hf: Json) -> Json:
    flags = _smollm3_rotations(hf)
    interval = flags.index(0) + 1 if 0 in flags else -1
    if flags != _rotations(hf["num_hidden_layers"], interval):
        raise ValueError("no_rope_layers should leave out every layer of so many")
    return {"nope_layer_interval": interval}


def _read_gpt_oss(hf: Json) -> Json:
    # The published files state 0.9 with the loss switched off. It would swamp the cross-entropy.
    if hf["router_aux_loss_coef"] == 0.9:
        return {"load_balance_loss_weight": EXPERT_DEFAULTS["router_aux_loss_coef"]}
    return {}


def _write_gpt_oss(model: ModelConfig) -> Json:
    limit = model.mlp_activations_limit
    return {
        "num_local_experts": max(model.num_experts, 2),
        "swiglu_limit": limit if limit > 0 else 7.0,
        # Unless config.json says otherwise, transformers assumes YaRN. A later step may too.
        "rope_scaling": {"rope_type": "default"},
    }


# An export takes the first family that can express the model, so plainer ones come first.
FAMILIES: dict[str, ModelFamily] = {
    "llama": ModelFamily(
        "LlamaForCausalLM",
        KEYS | BIAS_KEYS | {"mlp_bias": "mlp_bias"},
        DEFAULTS,
        MODULES,
        heads_divide_width=True,
    ),
    "mistral": ModelFamily(
        "MistralForCausalLM",
        KEYS,
        DEFAULTS | {"num_key_value_heads": 8, "sliding_window": 4096},
        MODULES,
        supported={"layer_types": None},
        window_pattern=lambda hf: "L",
    ),
    "ministral": ModelFamily(
        "MinistralForCausalLM",
        KEYS,
        DEFAULTS | {"num_key_value_heads": 8, "sliding_window": 4096, "layer_types": None},
        MODULES,
        window_pattern=lambda hf: "L",
    ),
    "qwen2": ModelFamily(
        "Qwen2ForCausalLM",
        KEYS,
        _QWEN_DEFAULTS | {"layer_types": None},
        MODULES,
        options={"attention_bias": True},
        window_pattern=_qwen_pattern,
    ),
    "qwen3": ModelFamily(
        "Qwen3ForCausalLM",
        KEYS | BIAS_KEYS,
        _QWEN_DEFAULTS | {"head_dim": 128, "layer_types": None},
        MODULES,
        options={"use_qk_norm": True},
        window_pattern=_qwen_pattern,
    ),
    "mixtral": ModelFamily(
        "MixtralForCausalLM",
        KEYS | EXPERT_KEYS,
        DEFAULTS
        | EXPERT_DEFAULTS
        | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_experts_per_tok": 2},
        {
            **MODULES,
            **mlp("layers/experts", "layers.{}.block_sparse_moe.experts.{}", "w1", "w3", "w2"),
            "layers/experts/router": "layers.{}.block_sparse_moe.gate",
        },
        window_pattern=lambda hf: "L",
    ),
    "qwen3_moe": ModelFamily(
        "Qwen3MoeForCausalLM",
        {
            **KEYS,
            **BIAS_KEYS,
            **EXPERT_KEYS,
            "num_experts": "num_experts",
            "base_moe_mlp_dim": "moe_intermediate_size",
            "normalize_expert_weights": "norm_topk_prob",
        },
        _QWEN_DEFAULTS | EXPERT_DEFAULTS | {"norm_topk_prob": False, "num_experts_per_tok": 8},
        MODULES,
        options={"use_qk_norm": True},
        supported={"decoder_sparse_step": 1, "mlp_only_layers": []},
        window_pattern=lambda hf: "L",
    ),
    **gemma.FAMILIES,
    "smollm3": ModelFamily(
        "SmolLM3ForCausalLM",
        KEYS | BIAS_KEYS | {"mlp_bias": "mlp_bias"},
        _QWEN_DEFAULTS
        | {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
        | {"layer_types": None},
        MODULES,
        window_pattern=lambda hf: "".join("G" if flag else "L" for flag in _smollm3_rotations(hf)),
        read=_read_smollm3,
        write=lambda model: {
            "no_rope_layers": _rotations(model.num_layers, model.nope_layer_interval)
        },
    ),
    "gpt2": ModelFamily(
        "GPT2LMHeadModel",
        {
            "vocab_size": "vocab_size",
            "base_emb_dim": "n_embd",
            "base_mlp_dim": "n_inner",
            "base_num_decoder_layers": "n_layer",
            "base_num_query_heads": "n_head",
            "mlp_activations": "activation_function",
            "normalization_layer_epsilon": "layer_norm_epsilon",
            "logits_via_embedding": "tie_word_embeddings",
            "trainable_position_size": "n_positions",
        },
        {
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
            "n_positions": 1024,
        },
        {
            "embedding/tokens": "wte",
            "embedding/positions": "wpe",
            "layers/attention_norm": "h.{}.ln_1",
            "layers/attention/qkv": {"h.{}.attn.c_attn": lambda fused: fused.swapaxes(-3, -2)},
            "layers/attention/out": "h.{}.attn.c_proj",
            "layers/mlp_norm": "h.{}.ln_2",
            "layers/mlp/up": "h.{}.mlp.c_fc",
            "layers/mlp/down": "h.{}.mlp.c_proj",
            "final_norm": "ln_f",
            "head": "lm_head",
        },
        options={
            "normalization_type": "layernorm",
            "rope_type": "none",
            **dict.fromkeys(("attention_bias", "attention_output_bias", "mlp_bias"), True),
        },
        supported={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
        prefix="transformer.",
        gated=False,
        stores_inputs_first=True,
        heads_divide_width=True,
    ),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2._replace(
        architecture="Olmo3ForCausalLM",
        defaults={
            **_OLMO2.defaults,
            "rope_theta": 5e5,
            "sliding_window": 4096,
            "layer_types": None,
        },
        window_pattern=lambda hf: "LLLG",
        has_local_rope=True,
    ),
    "gpt_oss": ModelFamily(
        "GptOssForCausalLM",
        {
            **without(KEYS, "mlp_activations"),
            **BIAS_KEYS,
            **EXPERT_KEYS,
            "mlp_activations_limit": "swiglu_limit",
        },
        {
            **EXPERT_DEFAULTS,
            "head_dim": 64,
            "num_key_value_heads": 8,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "swiglu_limit": 7.0,
            "sliding_window": 128,
            "layer_types": None,
            "rope_theta": 1.5e5,
            "rope_parameters": _GPT_OSS_YARN,
        },
        {
            **MODULES,
            "layers/attention/sinks": Whole("layers.{}.self_attn.sinks"),
            "layers/experts/router": "layers.{}.mlp.router",
            # One tensor holds all of a layer's experts, with gate and up in alternate columns.
            "layers/experts/up/kernel": Whole(f"{_EXPERTS}.gate_up_proj", (1, 1), lambda x: x.mT),
            "layers/experts/up/bias": Whole(f"{_EXPERTS}.gate_up_proj_bias", (1,), lambda x: x.mT),
            "layers/experts/down/kernel": Whole(f"{_EXPERTS}.down_proj", (1, 1)),
            "layers/experts/down/bias": Whole(f"{_EXPERTS}.down_proj_bias", (1,)),
        },
        options={
            "attention_sink": True,
            "mlp_bias": True,
            "mlp_activations": ("quick_gelu", "linear_plus_one"),
        },
        supported={"swiglu_alpha": 1.702},
        window_pattern=lambda hf: "LG",
        read=_read_gpt_oss,
        write=_write_gpt_oss,
    ),
    **deepseek.FAMILIES,
    **qwen3_next.FAMILIES,
}
