import json
import shutil
import tempfile

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from durax import storage
from durax.config import load_config
from durax.convert.export import describe
from durax.convert.hf import weights
from durax.convert.sources import open_weights
from durax.errors import ConfigError, InputError
from tests.convert.hf import reference
from tests.convert.hf.reference import load_in_durax, torch, transformers

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    reference.save_tiny("llama3", folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "llama")


def edit_config(folder, without=(), **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in settings.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def params_of(location, **settings):
    return jax.device_get(load_in_durax(location, **settings)[2])


def model_of(folder, **settings):
    config = load_config(load_parameters_path=folder, **settings)
    return open_weights(str(folder), config).adopt(config).model


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("llama3", {"ici_tensor_parallelism": 2}),
        ("gpt2", {"ici_tensor_parallelism": 4}),
        ("mixtral", {"ici_tensor_parallelism": 2, "ici_expert_parallelism": 2}),
    ],
)
def test_sharded_files_are_read_into_the_mesh(case, mesh, tmp_path):
    model = reference.save_tiny(case, tmp_path / "whole")
    model.save_pretrained(tmp_path / "pieces", max_shard_size="40KB")
    assert len(list((tmp_path / "pieces").glob("*.safetensors"))) > 2
    pieces = tmp_path / "pieces"
    _, ours, params = load_in_durax(pieces, devices=8, **mesh)
    up = params["layers"]["mlp"]["up"]["kernel"]
    assert up.sharding == ours.template["layers"]["mlp"]["up"]["kernel"].sharding
    assert up.addressable_shards[0].data.size == up.size // 8
    np.testing.assert_equal(jax.device_get(params), params_of(tmp_path / "whole"))


def test_a_large_export_is_split_into_files_that_both_sides_read(original, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "MAX_FILE_BYTES", 40_000)
    config, _, params = load_in_durax(original)
    reference.export(config, params, tmp_path)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 2
    np.testing.assert_equal(params_of(tmp_path), jax.device_get(params))
    before, after = (reference.load_in_transformers(f).state_dict() for f in (original, tmp_path))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_files(dtype, original, tmp_path):
    reference.load_in_transformers(original, dtype).save_pretrained(tmp_path)
    rounded = jax.tree.map(lambda x: x.astype(dtype).astype("float32"), params_of(original))
    np.testing.assert_equal(params_of(tmp_path), rounded)
    assert open_weights(str(tmp_path), load_config()).dtype == dtype


def test_the_type_is_that_of_the_tensors_whatever_the_config_states(folder):
    edit_config(folder, dtype="bfloat16")
    assert open_weights(str(folder), load_config()).dtype == "float32"


def test_a_folder_in_a_bucket_is_read_in_place(original, bucket, monkeypatch, tmp_path):
    storage.copy(original, f"{bucket}/llama")
    expected = params_of(original)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    np.testing.assert_equal(params_of(f"{bucket}/llama"), expected)


def test_the_transformers_4_layout_of_llama(original, folder):
    scaling = {key: value for key, value in reference.LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_config(folder, ["rope_parameters"], rope_theta=500, rope_scaling=scaling)
    assert "rope_parameters" in (original / "config.json").read_text()
    assert model_of(folder) == model_of(original)


def test_the_transformers_4_layout_of_gemma3(tmp_path):
    reference.save_tiny("gemma3", tmp_path)
    expected = model_of(tmp_path)
    edit_config(
        tmp_path,
        ["rope_parameters", "layer_types"],
        rope_theta=5000,
        rope_local_base_freq=100,
        rope_scaling={"type": "linear", "factor": 8},
        sliding_window_pattern=2,
    )
    assert model_of(tmp_path) == expected


def test_what_is_added_to_a_config_or_left_out_means_what_transformers_takes_it_for(folder):
    edit_config(folder, original_max_position_embeddings=8)
    assert model_of(folder).rope_original_length == 8

    transformers.Gemma3TextConfig(**reference.CASES["gemma3"][1]).save_pretrained(folder)
    edit_config(folder, rope_scaling={"rope_type": "linear", "factor": 2})
    model = model_of(folder)
    assert (model.rope_max_timescale, model.rope_linear_scaling_factor) == (5000, 2)

    for theirs in transformers.MixtralConfig(), transformers.Qwen3MoeConfig():
        theirs.save_pretrained(folder)
        edit_config(folder, ["num_experts_per_tok"])
        assert model_of(folder).num_experts_per_tok == theirs.num_experts_per_tok


def test_the_text_model_of_a_multimodal_gemma3(tmp_path, caplog):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=reference.CASES["gemma3"][1],
        vision_config=vision | {"num_attention_heads": 1},
        mm_tokens_per_image=4,
    )
    theirs = reference.randomized(transformers.Gemma3ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    _, model, params = load_in_durax(tmp_path)
    assert "without its vision tower" in caplog.text
    reference.assert_same_logits(
        reference.our_logits(model, params), reference.their_logits(theirs)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "falcon"}, "model_type `falcon`"),
        ({"rope_parameters": reference.YARN | {"attention_factor": 3}}, "attention factor 3"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type `dynamic`"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "architecture `LlamaBidirectionalModel`"),
        ({"is_causal": False}, "is_causal=False"),
        ({"vocab_size": -1}, "vocab_size=-1"),
        ({"hidden_act": "mish"}, "activation `mish`"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"num_hidden_layers": 10**9}, "1000000000 layers"),
        ({"num_hidden_layers": 2}, r"doesn't use: model\.layers\.2\."),
        ({"intermediate_size": 50}, r"mlp.* has the shape \[32, 48\]"),
        ({"intermediate_size": "wide"}, "base_mlp_dim=wide"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(changes, message, folder):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=message):
        load_in_durax(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"score.weight": np.ones(3, np.float32)}, "doesn't use: score.weight"),
        ({NORM: None}, "lacks the tensors norm.weight"),
        ({NORM: np.ones(32, np.int8)}, f"{NORM} in .* is I8"),
    ],
)
def test_wrong_tensors_are_refused_by_name(changes, message, folder):
    edit_tensors(folder, changes)
    with pytest.raises(InputError, match=message):
        load_in_durax(folder)


def test_rotary_buffers_of_old_files_are_no_leftovers(original, folder):
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(6, np.float32)})
    np.testing.assert_equal(params_of(folder), params_of(original))


def test_a_pickle_is_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="never unpickles"):
        load_in_durax(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file_is_named(name, folder):
    (folder / name).write_bytes((folder / name).read_bytes()[:-10])
    with pytest.raises(InputError, match=name):
        load_in_durax(folder)


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "tokenizer.json"])
def test_json_of_another_shape_is_named(name, folder):
    (folder / "model.safetensors").unlink()
    (folder / name).write_text('{"weight_map": [1], "post_processor": [1]}')
    with pytest.raises(InputError, match=name):
        load_in_durax(folder)


@pytest.mark.parametrize(
    ("location", "message"),
    [("no/such/folder", "no weights at .*hf://org/name"), ("az://b/m", "neither a local path")],
)
def test_a_place_without_weights(location, message):
    with pytest.raises(InputError, match=message):
        open_weights(location, load_config())


@pytest.mark.parametrize(
    "setting",
    [
        {"base_emb_dim": 128},
        {"vocab_size": 300},
        {"use_qk_norm": True},
        {"sliding_window_size": 4, "attention_type": "local_sliding"},
        {"global_parameter_scale": 2},
    ],
)
def test_a_key_that_contradicts_the_weights_is_an_error(setting, original):
    key = next(iter(setting))
    with pytest.raises(ConfigError, match=f"^{key}=.*llama.* has {key}="):
        model_of(original, **setting)


def test_a_rope_key_is_followed_and_the_others_stay(original):
    published = model_of(original)
    assert (published.rope_max_timescale, published.rope_type) == (500, "llama3.1")
    changed = {"rope_max_timescale": 10000}
    assert model_of(original, **changed) == published.model_copy(update=changed)


def test_keys_that_agree_or_only_steer_training_are_accepted(original):
    agreeing = {"base_emb_dim": 32, "vocab_size": -1, "query_pre_attn_scalar": 12}
    model = model_of(original, dropout_rate=0.1, max_position_embeddings=500, **agreeing)
    assert (model.vocab_size, model.dropout_rate, model.max_position_embeddings) == (261, 0.1, 500)


def test_a_model_that_no_family_has_is_refused_with_its_keys():
    config = load_config(vocab_size=258, final_logits_soft_cap=5)
    with pytest.raises(ConfigError, match=r"final_logits_soft_cap=5.*nearest is Llama"):
        describe(config)
