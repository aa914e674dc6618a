"""What a resume, a branch and the other commands take from a run and from its start."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import durax
from durax import ConfigError, load_config
from durax.config import storable
from durax.parallel.mesh import create_mesh
from durax.train.resolve import resolve
from durax.train.starting_point import find_start
from durax.train.step import TrainStep
from tests.helpers import TINY, losses, tiny_config
from tests.trainers import assert_same, saved_steps, tiny_trainer

MACHINE = {key: TINY[key] for key in ("jax_cache_dir", "enable_tensorboard")}
OWN = {"learning_rate": 1e-5, "checkpoint_period": 1, "max_num_checkpoints_to_keep": 2}
PHASES = [{"name": "short", "steps": 2}, {"name": "long", "steps": 2, "max_target_length": 64}]


def resumed(first, then):
    """The config of a second command, in the folder of a run that a first one saved."""
    saved = json.loads(json.dumps(storable(load_config(**{"vocab_size": 258} | first).portable())))
    return find_start(load_config(**then), saved).config


def bare(folder, **settings):
    return load_config(base_output_directory=folder, **MACHINE, **settings)


def fit(config, steps=None):
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        trainer.fit(steps)
        return trainer.config


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    """Stopped at step 3 of 6."""
    return Path(fit(tiny_config(tmp_path_factory.mktemp("trunk"), **OWN), 3).run_dir)


@pytest.fixture
def run(trunk, tmp_path):
    return shutil.copytree(trunk, tmp_path / "default")


def test_a_resume_and_a_branch_that_name_no_setting_train_as_the_whole_command_does(run, tmp_path):
    whole = fit(tiny_config(tmp_path, run_name="whole", **OWN))
    branch = fit(bare(tmp_path, run_name="branch", load_full_state_path=run))
    foreseen = resolve(bare(tmp_path))
    assert fit(bare(tmp_path)) == foreseen
    assert losses(run) == losses(whole.run_dir)
    assert losses(branch.run_dir) == {step: losses(run)[step] for step in (4, 5, 6)}
    assert saved_steps(run) == saved_steps(whole.run_dir) == [5, 6]


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 1e-5, "opt_type": "muon", "muon_beta": 0.9, "dropout_rate": 0.1},
        {"model_name": "mixtral-8x7b", "tokenizer_path": "bytes", "base_num_decoder_layers": 2},
        {"total_tokens": 10**6, "global_batch_size": 16, "gradient_accumulation_steps": 2},
        {"dtype": "bfloat16", "quantization": "int8", "init_weights_seed": 7},
        {"phases": PHASES, "train_files": "a.txt", "dataset_path": "/data", "packing": False},
        {"monitor_metric": "eval/a/b", "monitor_mode": "max", "checkpoint_keep_best": 3},
        {"enable_diloco": True, "dcn_diloco_parallelism": 2},
    ],
)
def test_what_shapes_training_is_kept(settings):
    assert resumed(settings, {}) == load_config(vocab_size=258, **settings).portable()


@pytest.mark.parametrize(
    "settings",
    [
        {"ici_tensor_parallelism": 2, "attention": "dot_product", "remat_policy": "full"},
        {"target_eval_loss": 2, "early_stopping_patience": 3},
        {
            "allow_data_change": True,
            "data_cache_dir": "/scratch",
            "registry": "mlflow",
            "registry_upload_mode": "every-checkpoint",
        },
        {"callbacks": "a:B", "evaluators": "a:b", "model_factory": "a:B", "data_factory": "a:b"},
    ],
)
def test_the_machine_the_stopping_rules_and_code_are_not(settings):
    assert resumed(settings, {}) == load_config(vocab_size=258).portable()


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ({"learning_rate": 1e-5}, {"learning_rate": 3e-3}, {"learning_rate": 3e-3}),
        ({"total_tokens": 10**6}, {"steps": 300}, {"total_tokens": None, "steps": 300}),
        ({"total_tokens": 10**6}, {"phases": PHASES}, {"total_tokens": None}),
        ({"steps": 9}, {"num_epoch": 2}, {"steps": -1}),
        ({"steps": 9, "num_epoch": 2}, {"num_epoch": 2}, {"steps": 9}),
        ({"global_batch_size": 16}, {"per_device_batch_size": 8}, {"global_batch_size": None}),
        ({"batch_devices": 4}, {"per_device_batch_size": 8}, {"batch_devices": 4}),
        ({"batch_devices": 4}, {"per_device_batch_size": 2}, {"batch_devices": None}),
        ({}, {"monitor_metric": "eval/a/accuracy"}, {"monitor_mode": "max"}),
        ({"dataset_type": "synthetic"}, {"train_files": "a"}, {"dataset_type": "files"}),
        ({"hf_path": "a/b", "hf_name": "c"}, {"train_files": "a"}, {"hf_path": "", "hf_name": ""}),
        (
            {"model_name": "gpt2", "tokenizer_path": "bytes", "learning_rate": 3e-3},
            {"model_name": "gpt2"},
            {"tokenizer_path": "bytes", "learning_rate": 3e-3, "vocab_size": 258},
        ),
    ],
)
def test_the_users_key_wins_over_the_stored_ones_that_it_stands_for(first, then, expected):
    config = resumed(first, then)
    assert {key: getattr(config, key) for key in expected} == expected


def test_files_that_are_all_named_again_are_found_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = {"dataset_path": "/old", "train_files": "a", "eval_files": "b"}
    assert resumed(first, {"train_files": "a", "eval_files": "b"}).dataset_path == str(tmp_path)
    assert resumed(first, {"train_files": "a"}).dataset_path == "/old"


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({}, {"base_emb_dim": 64}, "has base_emb_dim=128. Remove the setting, or use another run"),
        ({}, {"model_name": "gpt2"}, "the gpt2 preset.*has base_emb_dim=128"),
        (
            {"sliding_window_pattern": "G", "sliding_window_size": 0},
            {"sliding_window_pattern": "L", "sliding_window_size": 8},
            "has sliding_window_size=0",
        ),
        ({}, {"opt_type": "muon"}, "has opt_type=adamw"),
        ({"phases": PHASES}, {"steps": 9}, "steps=9.*phases=.*no effect"),
        ({"mlp_factory": "a:B"}, {}, "pass mlp_factory=a:B"),
        ({}, {"load_parameters_path": "/a"}, "load_parameters_path.*didn't start there"),
        ({"load_parameters_path": "/ab"}, {"load_parameters_path": "/a"}, "didn't start there"),
        ({"load_parameters_path": "/a"}, {"load_full_state_path": "/a"}, "didn't start there"),
        ({"load_parameters_path": "/a"}, {"use_ema_weights": True}, "has use_ema_weights=False"),
        ({}, {"load_full_state_path": "runs/default/checkpoints/2"}, "durax rewind .* --to 2"),
    ],
)
def test_what_a_resume_cannot_follow_is_refused(first, then, message):
    with pytest.raises(ConfigError, match=message):
        resumed(first, then)


def test_a_key_that_is_newer_than_the_run_had_its_default():
    saved = load_config(vocab_size=258).values()
    del saved["mup_base_emb_dim"]
    assert find_start(load_config(), saved).config.mup_base_emb_dim is None
    with pytest.raises(ConfigError, match=r"mup_base_emb_dim=16.*has mup_base_emb_dim=None"):
        find_start(load_config(mup_base_emb_dim=16), saved)


def test_a_copied_runs_config_names_the_copy_unless_it_is_edited(trunk, run):
    file = run / "config.yml"
    assert resolve(load_config(file)).run_dir == fit(load_config(file), 0).run_dir == str(run)
    assert resolve(load_config(file, run_name="other")).run_dir == str(trunk.with_name("other"))
    file.write_text(file.read_text().replace("run_name: default", "run_name: other", 1))
    assert resolve(load_config(file)).run_dir == str(trunk.with_name("other"))


def test_a_run_is_resolved_without_jax(trunk):
    program = (
        "import sys, durax; from durax.train.resolve import resolve;"
        "print(resolve(durax.load_config(base_output_directory=sys.argv[1])).learning_rate);"
        "print('jax' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, trunk.parent], text=True)
    assert printed.split() == ["1e-05", "False"]


def test_a_run_may_name_itself_as_its_full_state():
    config = resumed({"load_parameters_path": "/a"}, {"load_full_state_path": "runs/default"})
    assert (config.load_parameters_path, config.load_full_state_path) == ("/a", "")


def test_a_branch_with_its_own_length_leaves_the_campaign_from_its_phase(tmp_path):
    campaign = fit(tiny_config(tmp_path, phases=PHASES), 3)
    branch = {"run_name": "branch", "load_full_state_path": campaign.run_dir}
    for settings in ({}, {"phases": PHASES}):
        config = resolve(bare(tmp_path, **branch, **settings))
        assert (config.phases, config.max_target_length) == (campaign.phases, 32)
    config = resolve(bare(tmp_path, **branch, steps=9))
    assert (config.phases, config.steps, config.max_target_length) == ((), 9, 64)


@pytest.mark.parametrize(
    ("key", "step"), [("load_parameters_path", 0), ("load_full_state_path", 3)]
)
def test_a_resumed_run_can_rebuild_its_start_until_that_is_gone(run, tmp_path, key, step):
    with tiny_trainer(tmp_path, run_name="second", **{key: run}) as trainer:
        first_weights = trainer.get_params()
        trainer.fit(1)
    fit(bare(tmp_path, max_num_checkpoints_to_keep=None), 1)  # the first run moves on

    for again in ({}, {key: run}):
        start = find_start(bare(tmp_path, run_name="second", **again), storable(trainer.config))
        train_step = TrainStep(start.config, create_mesh(start.config, jax.devices()[:1]))
        first = start.load(train_step)
        assert first.step == step
        assert_same(jax.device_get(first.state["params"]), first_weights)
    shutil.rmtree(run)
    assert getattr(resolve(bare(tmp_path, run_name="second")), key) == f"{run}/checkpoints/3"
    with pytest.raises(durax.DuraxError, match=r"began from .*checkpoints/3, and can't go back"):
        start.load(train_step)


def test_weights_bring_their_row_length_and_not_their_runs_recipe(trunk, tmp_path):
    config = resolve(bare(tmp_path, load_parameters_path=trunk))
    assert (config.base_emb_dim, config.max_target_length) == (32, 32)
    assert (config.learning_rate, config.steps, config.dataset_type) == (3e-4, 300, "files")
    with pytest.raises(ConfigError, match=r"rope_factor=4.*no effect without rope_type=yarn"):
        resolve(bare(tmp_path, load_parameters_path=trunk, rope_factor=4))


def test_published_weights_bring_their_context_and_need_a_tokenizer(tmp_path, durax_says):
    config = fit(tiny_config(tmp_path, steps=1, max_position_embeddings=512))
    durax_says("export", f"{config.run_dir}/config.yml", "--out", tmp_path / "model")
    more = {"run_name": "more", "load_parameters_path": tmp_path / "model"}
    config = resolve(bare(tmp_path, **more))
    assert (config.learning_rate, config.max_target_length) == (3e-4, 512)

    for file in (tmp_path / "model").glob("tokenizer*"):
        file.unlink()
    (tmp_path / "a.txt").write_text("some text " * 100)
    with pytest.raises(ConfigError, match=r"tokenizer_path.*would be read as bytes"):
        fit(bare(tmp_path, **more, train_files=tmp_path / "a.txt"))
