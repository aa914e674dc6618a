"""Stored configs. version_1.yml was printed by release 5dc0a41, and is never written again."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from durax import ConfigError, load_config
from durax.config import default_values, storable, stored

VERSION_1 = Path(__file__).with_name("version_1.yml")


@pytest.fixture(params=["config.yml", "checkpoint"])
def migrated(request, tmp_path):
    if request.param == "config.yml":
        return load_config(shutil.copy(VERSION_1, tmp_path / "config.yml")).values()
    in_manifest = yaml.safe_load(VERSION_1.read_text())
    del in_manifest["config_version"]
    return stored(in_manifest)


def test_an_old_run_keeps_the_settings_that_it_trained_with(migrated):
    kept = {"learning_rate": 3e-3, "max_target_length": 128, "tokenizer_path": "bytes"}
    kept |= {"steps": 300, "load_balance_loss_weight": 0, "base_output_directory": "/runs/a$b"}
    assert {key: migrated[key] for key in kept} == kept
    assert migrated.keys() == default_values().keys()


def test_an_old_run_gets_todays_protection(migrated):
    for key in ("rollback_on_divergence", "checkpoint_period_seconds"):
        assert migrated[key] == default_values()[key]
    assert migrated["monitor_mode"] == "max"
    assert migrated["registry_uri"] == "postgresql://me:${REGISTRY_PASSWORD}@db/mlflow"


def test_a_new_runs_choice_of_an_old_default_stays():
    config = load_config(rollback_on_divergence=False, checkpoint_period_seconds=0)
    assert stored(storable(config)) == config.values()


def test_a_later_version_is_refused():
    with pytest.raises(ConfigError, match="Upgrade Durax"):
        stored({"config_version": 3})


def test_phases_that_share_many_files_are_stored_small_and_load(tmp_path):
    first, second = (";".join(f"{name}/part-{n:090}" for n in range(3000)) for name in "ab")
    mixtures = [first, second, second, first, second]
    phases = [{"name": f"p{n}", "steps": 1, "train_files": m} for n, m in enumerate(mixtures)]
    config = load_config(train_files=first, phases=phases, registry_tags=["t" * 300] * 2)

    in_manifest = json.dumps(storable(config))
    assert (in_manifest.count(first), in_manifest.count(second)) == (1, 1)
    assert stored(json.loads(in_manifest)) == config.values()
    (tmp_path / "config.yml").write_text(config.to_yaml())
    assert config.to_yaml().count(second) == 1
    assert load_config(tmp_path / "config.yml") == config
