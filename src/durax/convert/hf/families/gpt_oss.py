"""gpt-oss: attention sinks, and experts with biases and clamped activations."""

from durax.config import ModelConfig
from durax.convert.hf.families.family import (
    BIAS_KEYS,
    EXPERT_DEFAULTS,
    EXPERT_KEYS,
    KEYS,
    MODULES,
    Family,
    Json,
    Whole,
    without,
)

_EXPERTS = "layers.{}.mlp.experts"
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _read(hf: Json) -> Json:
    # The published files state 0.9 with the loss switched off. It would swamp the cross-entropy.
    if hf["router_aux_loss_coef"] == 0.9:
        return {"load_balance_loss_weight": EXPERT_DEFAULTS["router_aux_loss_coef"]}
    return {}


def _write(model: ModelConfig) -> Json:
    limit = model.mlp_activations_limit
    return {
        "num_local_experts": max(model.num_experts, 2),
        "swiglu_limit": limit if limit > 0 else 7.0,
        # Unless config.json says otherwise, transformers assumes YaRN. `write_rope` may do so.
        "rope_scaling": {"rope_type": "default"},
    }


FAMILIES = {
    "gpt_oss": Family(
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
            "rope_parameters": _YARN,
        },
        {
            **MODULES,
            "layers/attention/sinks": Whole("layers.{}.self_attn.sinks"),
            "layers/experts/router": "layers.{}.mlp.router",
            # One tensor holds all of a layer's experts, with gate and up in alternate columns.
            "layers/experts/up/kernel": Whole(f"{_EXPERTS}.gate_up_proj", 2, lambda up: up.mT),
            "layers/experts/up/bias": Whole(f"{_EXPERTS}.gate_up_proj_bias", 1, lambda up: up.mT),
            "layers/experts/down/kernel": Whole(f"{_EXPERTS}.down_proj", 2),
            "layers/experts/down/bias": Whole(f"{_EXPERTS}.down_proj_bias", 1),
        },
        options={
            "attention_sink": True,
            "mlp_bias": True,
            "mlp_activations": ("quick_gelu", "linear_plus_one"),
        },
        supported={"swiglu_alpha": 1.702},
        window_pattern=lambda hf: "LG",
        read=_read,
        write=_write,
    )
}
