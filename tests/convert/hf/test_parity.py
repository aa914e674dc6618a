import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from durax.config import load_config
from durax.model import Model
from durax.parallel.mesh import create_mesh
from tests.convert.hf import reference
from tests.convert.hf.reference import assert_same_logits, our_logits, their_logits
from tests.helpers import TINY
from tests.model.architectures import LATENT_ATTENTION


@pytest.mark.parametrize("case", reference.CASES)
def test_each_family_matches_transformers_in_both_directions(case, durax_says, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    theirs = reference.save_tiny(case, source)
    _, model, params = reference.load_in_durax(source)
    ours = our_logits(model, params)
    assert_same_logits(ours, their_logits(theirs))

    durax_says("export", f"load_parameters_path={source}", "--out", out)
    exported = reference.load_in_transformers(out)
    assert type(exported) is type(theirs)
    assert_same_logits(ours, their_logits(exported))
    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    np.testing.assert_equal(after, before)


SMALL = TINY | {"vocab_size": 261, "max_target_length": reference.LENGTH}
GEMMA4 = {"model_name": "gemma4-31b", "sliding_window_size": 5, "sliding_window_pattern": "LG"}
GEMMA4 |= {"global_head_dim": 16, "global_num_kv_heads": 2}


@pytest.mark.parametrize(
    "settings",
    [
        # Our default for a tied head divides the logits, which no family does.
        {"logits_via_embedding": True},
        {"model_name": "gemma3-4b", "normalize_embedding_logits": True, "sliding_window_size": 5},
        {"model_name": "gpt2", "normalize_embedding_logits": True, "base_num_kv_heads": 4},
        {"global_parameter_scale": 2, "mlp_activations": ["relu_squared", "linear"]},
        {"base_num_query_heads": 6, "mlp_activations": ["gelu_exact", "linear"]},
        {"num_experts": 3, "base_moe_mlp_dim": 16, "rope_linear_scaling_factor": 2},
        {"model_name": "gemma2-2b", "mup_base_emb_dim": 8, "sliding_window_size": 5},
        {"rope_type": "yarn", "original_max_position_embeddings": 16, "mup_base_emb_dim": 16},
        LATENT_ATTENTION | {"rope_interleave": False},
        GEMMA4 | {"rope_type": "yarn", "original_max_position_embeddings": 16},
        GEMMA4 | {"rope_linear_scaling_factor": 2, "share_kv_projections": False},
    ],
    ids=lambda settings: ",".join(map(str, settings)),
)
def test_models_that_began_here_compute_the_same_in_transformers(settings, tmp_path):
    config = load_config(**SMALL | settings)
    model = Model(config, create_mesh(config, jax.devices()[:1]))
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: random.normal(0, 0.3, x.shape).astype(x.dtype), model.template)
    params["final_norm"]["scale"] += 2
    reference.export(config, params, tmp_path)
    exported = reference.load_in_transformers(tmp_path)
    assert_same_logits(our_logits(model, params), their_logits(exported))
    is_tied = exported.lm_head.weight is exported.get_input_embeddings().weight
    assert is_tied == config.logits_via_embedding
