"""Three tiny models that have every feature between them, and rows to try them on."""

import functools
import math

import jax
import numpy as np

from durax.data.batch import Batch
from durax.model import Model
from durax.parallel.mesh import create_mesh
from tests.helpers import tiny_config

ROWS, LENGTH, VOCAB = 8, 32, 64
LATENT_ATTENTION = {
    "attention_type": "mla",
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
}
DELTA_NET = {
    "gdn_num_key_heads": 4,
    "gdn_num_value_heads": 8,
    "gdn_key_head_dim": 5,
    "gdn_value_head_dim": 3,
    "gdn_chunk_size": 12,
}
MODELS = {
    "latent": LATENT_ATTENTION
    | {
        "rope_type": "yarn",
        "original_max_position_embeddings": 16,
        "first_num_dense_layers": 1,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "base_moe_mlp_dim": 12,
        "shared_experts": 1,
        "routed_score_func": "sigmoid",
        "routed_scaling_factor": 2.5,
        "routed_bias": True,
        "routed_bias_update_rate": 0.01,
        "n_routing_groups": 4,
        "topk_routing_group": 2,
        "mtp_num_layers": 1,
        "use_qk_clip": True,
        "qk_clip_threshold": 2,
    },
    "hybrid": DELTA_NET
    | {
        "mixer_pattern": "DA",
        "attention_sink": True,
        "attention_output_gate": True,
        "partial_rotary_factor": 0.5,
        "use_pre_norm": False,
        "use_post_attn_norm": True,
        "use_post_ffw_norm": True,
        "use_qk_norm": True,
        "qk_norm_across_heads": True,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "base_moe_mlp_dim": 12,
        "mlp_bias": True,
        "mlp_activations": ["quick_gelu", "linear_plus_one"],
        "mlp_activations_limit": 1.5,
        "shared_experts": 1,
        "shared_expert_gate": True,
        "load_balance_loss_weight": 0.01,
    },
    "local": {
        "model_name": "gemma4-26b",
        "sliding_window_size": 5,
        "sliding_window_pattern": "LG",
        "base_num_kv_heads": 4,
        "global_num_kv_heads": 2,
        "global_head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "base_moe_mlp_dim": 12,
    },
}


def configure(layout="", **settings):
    """`layout` is like `fsdp=2 tensor=2 microbatches=2`. Gives the config and its mesh."""
    sizes = {name: int(size) for name, size in (word.split("=") for word in layout.split())}
    settings["gradient_accumulation_steps"] = sizes.pop("microbatches", 1)
    settings |= {f"ici_{axis}_parallelism": size for axis, size in sizes.items()}
    config = tiny_config("unused", **{"vocab_size": VOCAB} | settings)
    return config, create_mesh(config, jax.devices("cpu")[: math.prod(sizes.values())])


def new_model(layout="", **settings):
    return Model(*configure(layout, **settings))


def outline(config):
    """The model of any config, for its counts. It allocates nothing."""
    return Model(config, configure()[1])


def random_params(model):
    """Of the usual sizes, but with no norm of ones or bias of zeros to hide a mistake."""
    random = np.random.default_rng(0)

    def draw(path, leaf):
        values = random.normal(path[-1].key == "scale", 0.2, leaf.shape)
        return values.astype(leaf.dtype)

    return jax.tree.map_with_path(draw, model.template)


def run(model, method, *arguments, **options):
    with model.context():
        return jax.device_get(jax.jit(functools.partial(method, **options))(*arguments))


def packed_batch(seed=0):
    """Documents that count in threes, some shorter than a convolution, with uneven padding."""
    random, index = np.random.default_rng(seed), np.arange(LENGTH)
    starts = (random.random((ROWS, LENGTH)) < 0.12) | (index == 0)
    positions = index - np.maximum.accumulate(starts * index, axis=1)
    segment_ids = starts.cumsum(1) * (index < random.integers(8, 2 * LENGTH, (ROWS, 1)))
    inputs = (random.integers(VOCAB, size=(ROWS, 1)) + 3 * index) % VOCAB
    return Batch(*np.int32([inputs, (inputs + 3) % VOCAB, segment_ids, positions]))
