"""`model_size` and `tokens_per_parameter`."""

import json
import re
import shlex

import jax
import numpy as np
import pytest
from flax import nnx

import durax
from durax import ConfigError, load_config
from durax.cli.main import run_command
from durax.config import load_config_from_arguments, sizing
from durax.config.counting import embedding_count, flops_per_token, parameter_count
from durax.config.loading import preset_names
from durax.convert.export import describe
from durax.model import Model
from durax.parallel.mesh import create_mesh
from durax.train.resolve import resolve
from tests.helpers import TINY, losses, tiny_config
from tests.model.architectures import MODELS

UNSIZED = {key: value for key, value in TINY.items() if key not in (*sizing.SHAPE_KEYS, "steps")}


def built(config):
    return Model(config.replace(attention="dot_product"), create_mesh(config, jax.devices()[:1]))


def one_of_each_family():
    """The first preset with each set of features that has parameters."""
    keys = """
        logits_via_embedding attention_bias attention_sink attention_output_gate use_qk_norm
        use_post_attn_norm q_lora_rank shared_experts mixer_pattern mlp_bias mlp_activations
    """.split()
    families = {}
    for name in preset_names():
        config = load_config(model_name=name)
        features = re.match("[a-z]+[0-9]?", name)[0], *(bool(getattr(config, key)) for key in keys)
        families.setdefault(features, name)
    return ["default", *families.values()]


FAMILIES = one_of_each_family()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sized_model_has_the_parameters_and_flops_that_were_counted(name):
    config = load_config(model_name=name, model_size=2e7, vocab_size=4096, max_target_length=1024)
    model = built(config)
    assert model.parameter_count == parameter_count(config.model) == pytest.approx(2e7, rel=0.1)
    assert flops_per_token(config.model, 1024) == pytest.approx(model.flops_per_token(1024), 0.01)


@pytest.mark.parametrize("name", MODELS)
def test_features_that_no_preset_has_are_counted_too(name, tmp_path):
    config = tiny_config(tmp_path, **MODELS[name] | {"vocab_size": 64})
    assert parameter_count(config.model) == built(config).parameter_count


@pytest.mark.parametrize("name", FAMILIES)
def test_every_size_is_met_with_a_shape_that_divides(name):
    random = np.random.default_rng(len(name))
    family = load_config(model_name=name)
    for size in (1e5, *10 ** random.uniform([5, 6, 7, 8, 9], [6, 7, 8, 9, 12]), 1e12):
        vocab_size = max(family.vocab_size, 258) if size > 1e7 else 258
        model = family.replace(model_size=round(size), vocab_size=vocab_size).model
        assert parameter_count(model) == pytest.approx(size, rel=0.1)
        assert model.num_kv_heads % 8 == 0 or model.num_kv_heads in (
            1,
            2,
            4,
            family.model.num_kv_heads,
        )
        if size > 1e8:
            assert model.emb_dim % 16 == model.mlp_dim % 8 == model.qk_head_dim % 8 == 0
            assert model.num_experts == family.num_experts
            growth = model.emb_dim / family.model.emb_dim
            assert 0.5 < model.mlp_dim / family.model.mlp_dim / growth < 2
            assert 0.5 < model.num_layers / family.model.num_layers / growth ** (2 / 3) < 2


@pytest.mark.parametrize(
    ("name", "size", "model_type"),
    [
        ("gemma3-4b", 1e9, "gemma3_text"),
        ("gemma3-27b", 1e5, "gemma3_text"),
        ("deepseek2-16b", 1e11, "deepseek_v2"),
        ("gpt2", 3e7, "gpt2"),
        ("gpt2", 3e8, "gpt2"),
    ],
)
def test_a_sized_model_exports_as_its_family(name, size, model_type):
    config = load_config(model_name=name, model_size=size, vocab_size=32768 if size > 1e7 else 512)
    assert describe(config)["model_type"] == model_type


def test_a_preset_at_its_own_size_is_itself():
    assert load_config(model_name="llama3.1-8b", model_size=8e9).model == (
        load_config(model_name="llama3.1-8b").model
    )


@pytest.mark.parametrize(
    "own",
    [
        {"base_emb_dim": 512},
        {"base_num_decoder_layers": 3},
        {"base_emb_dim": 1536, "base_num_decoder_layers": 4},
        {"base_mlp_dim": 1000, "head_dim": 80},
        {"base_num_query_heads": 6},
        {"base_num_kv_heads": 16, "ici_tensor_parallelism": 16},
        {"num_experts": 16, "num_experts_per_tok": 2},
        {"attention_type": "mla"},
        {"mixer_pattern": "DDA", "mtp_num_layers": 1},
    ],
    ids=",".join,
)
def test_the_users_keys_stay_and_the_others_make_up_for_them(own):
    config = load_config(model_size=2e8, vocab_size=32000, **own)
    assert {key: getattr(config, key) for key in own} == own
    assert parameter_count(config.model) == pytest.approx(2e8, rel=0.1)


def test_the_shape_and_rate_follow_each_change_from_the_family_and_not_from_the_last_shape():
    settings = {"model_name": "qwen3-30b-a3b", "tokens_per_parameter": 20}
    small, large = (load_config(model_size=size, **settings) for size in (1e8, 1e10))
    assert small.replace(model_size=1e10) == large and large.replace(model_size=1e8) == small
    rates = [load_config(model_size=10**power).learning_rate for power in range(5, 12)]
    assert rates == sorted(set(rates), reverse=True)


def test_a_size_that_is_nearly_all_embeddings_is_met():
    model = load_config(model_name="llama3.1-8b", model_size=3e6).model
    assert 2.7e6 < embedding_count(model) < parameter_count(model) < 3.3e6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model_size=1e6 model_name=llama3.1-8b", "vocab_size=128256 .* 2,052,096 of them embed"),
        ("model_size=100", "model_size=100 .* the nearest model has"),
        ("model_size=1e18 vocab_size=258", "the nearest model has"),
        ("model_size=1e6 base_emb_dim=4096", "base_emb_dim=4096 .* remove some of the other keys"),
        ("model_size=big", "it should be a number"),
        ("tokens_per_parameter=-2", "greater than 0"),
        ("tokens_per_parameter=20 'phases=[{name: a, steps: 1}]'", "tokens_per_parameter.*phases"),
    ],
)
def test_what_cannot_be_met_gets_one_message(settings, message):
    with pytest.raises(ConfigError, match=message) as error:
        load_config_from_arguments(shlex.split(settings))
    assert "mistakes" not in str(error.value)


@pytest.mark.parametrize(
    ("in_file", "typed", "tokens", "steps"),
    [
        ("steps: 7", "tokens_per_parameter=2", 2 * 919_168, 300),
        ("total_tokens: 7", "tokens_per_parameter=2", 2 * 919_168, 300),
        ("tokens_per_parameter: 2", "steps=7", None, 7),
        ("tokens_per_parameter: 2", "total_tokens=7", 7, 300),
        ("tokens_per_parameter: 2", "num_epoch=1", 2 * 919_168, 300),
        ("{tokens_per_parameter: 2, steps: 7}", "vocab_size=258", None, 7),
    ],
)
def test_the_latest_key_for_the_length_wins(tmp_path, in_file, typed, tokens, steps):
    (tmp_path / "run.yml").write_text(in_file)
    config = load_config_from_arguments([str(tmp_path / "run.yml"), typed])
    assert (config.total_tokens, config.steps) == (tokens, steps)


def test_config_and_plan_show_the_outcome_for_the_vocabulary_of_token_files(tmp_path, capsys):
    np.save(tmp_path / "ids.npy", np.arange(20_000, dtype=np.uint16) % 5000)
    settings = ["model_size=1e6", "tokens_per_parameter=3", f"base_output_directory={tmp_path}"]
    data = f"train_files={tmp_path}/ids.npy", "document_separator_id=-1"
    assert run_command(["plan", *settings, *data, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)["campaign"]
    assert plan["parameters"] == pytest.approx(1e6, rel=0.1)
    assert 0 <= plan["tokens"] - 3 * plan["parameters"] < 8 * 128 * jax.device_count()

    assert run_command(["config", *settings, "vocab_size=5000"]) == 0
    printed = capsys.readouterr().out
    assert f"total_tokens: {3 * plan['parameters']}  # tokens_per_parameter" in printed
    assert f"base_emb_dim: {plan['shape']['base_emb_dim']}  # model_size" in printed
    (tmp_path / "printed.yml").write_text(printed)
    assert parameter_count(load_config(tmp_path / "printed.yml").model) == plan["parameters"]


@pytest.mark.slow
def test_a_run_keeps_its_shape_and_length_under_another_rule(tmp_path, monkeypatch):
    place = UNSIZED | {"base_output_directory": tmp_path}
    settings = place | {"model_size": 3e4, "tokens_per_parameter": 0.05}
    with durax.Trainer(load_config(**settings), devices=jax.devices()[:1]) as trainer:
        trainer.fit()
    first, count = trainer.config, parameter_count(trainer.config.model)
    assert len(losses(first.run_dir)) == np.ceil(0.05 * count / 256)

    def deeper(model, family, size, free):
        return sized(
            model.model_copy(update={"base_num_decoder_layers": 5}),
            family,
            size,
            free - {"base_num_decoder_layers"},
        )

    sized = sizing.sized
    monkeypatch.setattr(sizing, "sized", deeper)
    assert load_config(**settings).model.num_layers == 5 != first.model.num_layers
    own_file = load_config(f"{first.run_dir}/config.yml")
    for again in load_config(**settings), load_config(**place), own_file:
        assert resolve(again).values() == first.values()

    longer = resolve(load_config(**place, tokens_per_parameter=2))
    assert (longer.model, longer.total_tokens) == (first.model, 2 * count)
    by_steps = resolve(load_config(**place, steps=50))
    assert (by_steps.total_tokens, by_steps.tokens_per_parameter) == (None, None)
    from_weights = place | {"run_name": "next", "load_parameters_path": first.run_dir}
    assert resolve(load_config(**from_weights, tokens_per_parameter=2)).total_tokens == 2 * count
    for other in place, from_weights:
        with pytest.raises(ConfigError, match=f"model_size=60000 .* has {count:,} parameters"):
            resolve(load_config(**other, model_size=6e4))


def test_a_users_module_cannot_be_sized(tmp_path):
    def bigram(config, rngs):
        class Bigram(nnx.Module):
            def __init__(self):
                self.table = nnx.Embed(config.vocab_size, config.vocab_size, rngs=rngs)

            def __call__(self, tokens, positions, segment_ids):
                return self.table(tokens)

        return Bigram()

    config = load_config(**UNSIZED, base_output_directory=tmp_path, model_size=1e6)
    with pytest.raises(ConfigError, match=r"model_size=1000000 .* yours has 66,564"):
        durax.Trainer(config, model=bigram, devices=jax.devices()[:1])
