"""Tiny transformers models of every family, and ways to compare ours with them."""

import jax
import numpy as np
import pytest

from durax.config import load_config
from durax.convert.export import write_model
from durax.convert.sources import open_weights
from durax.model import Model
from durax.parallel.mesh import create_mesh

torch = pytest.importorskip("torch", reason="the parity tests need requirements/torch.txt")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)

# Longer than every window and original context below.
LENGTH = 40
SIZES = {
    "vocab_size": 261,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 64,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 16,
}
GEMMA = {"sliding_window": 7, "query_pre_attn_scalar": 20}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    },
}
GPT2 = {"vocab_size": 261, "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 48}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.3}
YARN |= {"original_max_position_embeddings": 16}
DEEPSEEK = {key: size for key, size in SIZES.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 11,
    "qk_nope_head_dim": 7,
    "qk_rope_head_dim": 6,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 13,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
QWEN3_NEXT = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "linear_conv_kernel_dim": 3,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 13,
    "shared_expert_intermediate_size": 17,
}
QWEN3_5 = {
    key: value for key, value in QWEN3_NEXT.items() if "expert" not in key and "moe" not in key
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 7,
    "global_head_dim": 20,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.3,
            "rope_theta": 50.0,
        },
    },
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 13,
}
OLMO3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
    "full_attention": YARN,
}
NO_PADDING = {"pad_token_id": None, "bos_token_id": 256, "eos_token_id": 257}
CASES = {
    "llama2": ("llama", SIZES | {"num_key_value_heads": 4, "head_dim": 8}),
    "llama3": ("llama", SIZES | {"rope_parameters": LLAMA3_ROPE}),
    "llama-biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", SIZES | {"tie_word_embeddings": True, "rope_theta": 1e5}),
    "mistral": ("mistral", SIZES | {"sliding_window": 7}),
    "ministral": ("ministral", SIZES | {"sliding_window": 7, "layer_types": GEMMA3["layer_types"]}),
    "qwen2": (
        "qwen2",
        SIZES | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", SIZES),
    "gemma2": (
        "gemma2",
        SIZES | GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", SIZES | GEMMA3),
    "gpt2": ("gpt2", GPT2 | {"bos_token_id": 256, "eos_token_id": 257}),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4, "sliding_window": 7}),
    "qwen3-moe": (
        "qwen3_moe",
        SIZES | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
    ),
    "deepseek-v2": (
        "deepseek_v2",
        # transformers rotates these as complex numbers, which needs even strides.
        DEEPSEEK
        | {
            "q_lora_rank": None,
            "kv_lora_rank": 14,
            "qk_nope_head_dim": 10,
            "topk_method": "group_limited_greedy",
        },
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": 9, "attention_bias": True}),
    "olmo2": ("olmo2", SIZES | NO_PADDING),
    "olmo3": (
        "olmo3",
        SIZES
        | NO_PADDING
        | {
            "sliding_window": 7,
            "layer_types": GEMMA3["layer_types"],
            "rope_parameters": OLMO3_ROPE,
        },
    ),
    "smollm3": ("smollm3", SIZES | NO_PADDING | {"no_rope_layer_interval": 2}),
    "gpt-oss": (
        "gpt_oss",
        SIZES
        | {
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "sliding_window": 7,
            "swiglu_limit": 0.9,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "qwen3-next": ("qwen3_next", SIZES | QWEN3_NEXT),
    "qwen3.5": ("qwen3_5_text", SIZES | QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", SIZES | QWEN3_NEXT),
    "gemma4": ("gemma4_text", SIZES | NO_PADDING | GEMMA4),
    "gemma4-moe": ("gemma4_text", SIZES | NO_PADDING | GEMMA4 | GEMMA4_EXPERTS),
}
# Only the eager attention caps its scores, and only the eager experts take odd sizes.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
TOKENS = np.random.default_rng(0).integers(0, 258, (2, LENGTH))


def randomized(model):
    """Every parameter random: a norm of ones or a bias of zeros would hide a misplaced tensor."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(parameter + 0.3 * noise if parameter.ndim == 1 else 0.2 * noise)
        for name, parameter in model.named_parameters():
            # Gemma 4 doesn't divide its scores. Sharp ones would magnify float32's rounding.
            if name.endswith("k_norm.weight") and model.config.model_type == "gemma4_text":
                parameter *= 0.3
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2, generator=generator)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5, generator=generator)
    return model.eval()


def save_tiny(case, folder, **overrides):
    model_type, settings = CASES[case]
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    torch.manual_seed(0)  # some vectors start at random
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    randomized(model).save_pretrained(folder)
    return model


def load_in_transformers(folder, dtype="float32"):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **EAGER
    )
    assert not any(report.values()), report
    return model


def their_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def load_in_durax(location, devices=1, **settings):
    """The config, the model and its parameters."""
    exact = {"dtype": "float32", "matmul_precision": "highest"}
    config = load_config(load_parameters_path=location, **exact, **settings)
    weights = open_weights(str(location), config)
    config = weights.adopt(config)
    model = Model(config, create_mesh(config, jax.devices()[:devices]))
    return config, model, weights.load(model.template)


def export(config, params, folder):
    """Parameters that are in no checkpoint."""
    list(write_model(folder, config, params, None, {}))


def our_logits(model, params, tokens=TOKENS):
    with model.context():
        # Each program runs once, so optimizing it would only cost time.
        logits = jax.jit(model.logits, compiler_options={"xla_backend_optimization_level": 0})
        return np.asarray(logits(params, tokens))


def assert_same_logits(ours, theirs):
    assert theirs.std() > 0.1
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
