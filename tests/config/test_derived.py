"""The keys left at `auto`, and what a preset brings besides its architecture."""

import pytest

from durax import ConfigError, load_config
from durax.config import load_config_from_arguments
from durax.config.loading import preset_names
from durax.config.phases import read_phases


@pytest.mark.parametrize(
    ("settings", "rate", "length"),
    [
        ({}, 3e-3, 128),
        ({"model_name": "gpt2"}, 1.6e-3, 1024),
        ({"model_name": "llama3.1-8b"}, 3e-4, 2048),
        ({"model_name": "llama3.1-70b"}, 1.5e-4, 2048),
        ({"model_name": "llama3.1-8b", "load_parameters_path": "weights"}, 3e-5, 2048),
        ({"model_name": "llama3.1-8b", "mup_base_emb_dim": 256}, 3e-3, 2048),
        ({"model_name": "gpt2", "learning_rate": 3e-3, "max_target_length": 128}, 3e-3, 128),
        ({"trainable_position_size": 48}, 3e-3, 48),
        ({"base_emb_dim": 4096, "max_position_embeddings": 512}, 3e-4, 128),
    ],
)
def test_the_rate_and_the_row_length_suit_the_model(settings, rate, length):
    config = load_config(**settings)
    assert (config.learning_rate, config.max_target_length) == (rate, length)


def test_auto_follows_a_copys_values_but_not_a_phases():
    assert load_config().replace(base_emb_dim=4096).learning_rate == 3e-4
    phases = [{"name": "a", "steps": 1, "max_position_embeddings": 512}]
    (phase,) = read_phases(load_config(model_name="llama2-7b", phases=phases))
    assert phase.config.max_target_length == 2048


def test_every_preset_names_a_tokenizer_of_its_own():
    names = {name: load_config(model_name=name).tokenizer_path for name in preset_names()}
    assert names["gpt2"] == "openai-community/gpt2"
    assert all(path.count("/") == 1 for path in names.values())


@pytest.mark.parametrize(
    ("settings", "tokenizer"),
    [
        ({"vocab_size": 50304}, "openai-community/gpt2"),
        ({"vocab_size": -1}, "openai-community/gpt2"),
        ({"dataset_type": "synthetic", "eval_tasks": "arc.jsonl"}, "openai-community/gpt2"),
        ({"dataset_type": "synthetic"}, "bytes"),
        ({"vocab_size": 264}, "bytes"),
        ({"tokenizer_path": "mine"}, "mine"),
    ],
)
def test_a_presets_tokenizer_is_for_text_in_its_vocabulary(settings, tokenizer):
    assert load_config(model_name="gpt2", **settings).tokenizer_path == tokenizer


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, 300), ({"num_epoch": 2}, -1), ({"num_epoch": 2, "steps": 300}, 300)],
)
def test_num_epoch_alone_sets_the_length(settings, steps):
    assert load_config(**settings).steps == steps


@pytest.mark.parametrize(
    ("settings", "loss_weight", "bias_rate"),
    [
        ({}, 0, 0),
        ({"num_experts": 4}, 0.05, 0),
        ({"num_experts": 4, "load_balance_loss_weight": 0}, 0, 0),
        ({"num_experts": 4, "routed_bias": True}, 0, 0.001),
        ({"num_experts": 4, "routed_bias": True, "routed_bias_update_rate": 0}, 0.05, 0),
    ],
)
def test_experts_are_balanced_in_one_way(settings, loss_weight, bias_rate):
    config = load_config(**settings)
    assert config.load_balance_loss_weight == loss_weight
    assert config.routed_bias_update_rate == bias_rate


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        ("eval/avg_loss", "min"),
        ("learning/loss", "min"),
        ("eval/arc/bits_per_byte", "min"),
        ("eval/quiz/error", "min"),
        ("eval/quiz/accuracy", "max"),
        ("eval/ema/arc/accuracy_norm", "max"),
    ],
)
def test_a_metrics_name_gives_its_direction(metric, mode):
    assert load_config(monitor_metric=metric).monitor_mode == mode
    assert (
        load_config(monitor_metric="eval/a/accuracy").replace(monitor_metric=metric).monitor_mode
        == mode
    )


@pytest.mark.parametrize("metric", ["eval/quiz/score", "eval/loss/f1", "eval/quiz/inaccuracy"])
def test_any_other_metric_needs_monitor_mode(metric, tmp_path):
    (tmp_path / "config.yml").write_text(load_config().to_yaml())
    for file in ([], [str(tmp_path / "config.yml")]):
        with pytest.raises(ConfigError, match="Set monitor_mode to min or max"):
            load_config_from_arguments([*file, f"monitor_metric={metric}"])
    assert load_config(monitor_metric=metric, monitor_mode="max").monitor_mode == "max"


def test_a_registry_that_takes_the_best_has_it_kept():
    assert load_config(registry="mlflow").checkpoint_keep_best == 1
