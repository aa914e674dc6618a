"""OLMo 2 and 3: norms after each block instead of before it, and across all heads."""

from durax.convert.hf.families.family import BIAS_KEYS, DEFAULTS, KEYS, MODULES, Family

_OLMO2 = Family(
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

FAMILIES = {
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
}
