"""Averages, moving averages and users' models, from runs that really trained."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import durax
from durax.convert.export import warn_if_not_exportable
from durax.train.starting_point import find_start
from tests.convert.hf.test_tokenizer import trained_json
from tests.helpers import tiny_arguments, tiny_config

BIGRAM = "tests.stock_models:Bigram"


def train(config, **plugins):
    with durax.Trainer(config, devices=jax.devices()[:1], **plugins) as trainer:
        trainer.fit()


def restored(path):
    """As Orbax itself reads it."""
    checkpointer = ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(path).item_metadata.tree
    arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    return checkpointer.restore(path, restore_args=arguments)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    tokenizer = trained_json(tmp_path_factory.mktemp("tokenizer"))
    train(tiny_config(folder, checkpoint_period=2, ema_decay=0.5, tokenizer_path=tokenizer))
    shutil.rmtree(tokenizer)
    return folder / "default"


@pytest.fixture(scope="module")
def users_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("users")
    train(tiny_config(folder, model_factory=BIGRAM, steps=2))
    return folder / "default"


def exported_embedding(durax_says, out, *arguments):
    durax_says("export", *arguments, "--out", out)
    return load_file(out / "model.safetensors")["model.embed_tokens.weight"]


def test_an_average_is_the_mean_and_stands_alone(run, durax_says, tmp_path):
    copy, out = shutil.copytree(run, tmp_path / "copy"), tmp_path / "mean"
    steps = [copy / "checkpoints" / str(step) for step in (4, 2, 6)]
    expected = jax.tree.map(lambda *x: np.mean(x, 0), *(restored(s)["params"] for s in steps))
    assert durax_says("average", *steps[:2], copy, "--out", out) == f"{out}\n"
    shutil.rmtree(copy)
    found = restored(out)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=3e-7), found, {"params": expected}
    )
    embedding = exported_embedding(durax_says, tmp_path / "hf", f"load_parameters_path={out}")
    np.testing.assert_array_equal(embedding, found["params"]["embedding"]["tokens"])
    assert (tmp_path / "hf" / "tokenizer.json").exists()
    error = durax_says("train", *tiny_arguments(tmp_path, load_full_state_path=out), code=2)
    assert "an average holds only weights" in error


def test_an_average_in_a_bucket(run, durax_says, tmp_path, bucket):
    durax_says("average", run, run, run, "--out", f"{bucket}/mean")
    asked = f"load_parameters_path={bucket}/mean"
    expected = restored(run / "checkpoints" / "6")["params"]["embedding"]["tokens"]
    np.testing.assert_array_equal(exported_embedding(durax_says, tmp_path, asked), expected)


def test_an_average_refuses_other_models_and_overwrites_nothing(
    run, users_run, durax_says, tmp_path
):
    assert "are different models" in durax_says(
        "average", run, users_run, "--out", tmp_path, code=2
    )
    (tmp_path / "notes.txt").write_text("mine")
    assert "holds notes.txt" in durax_says("average", run, "--out", tmp_path, code=2)
    assert "is a file" in durax_says("average", run, "--out", tmp_path / "notes.txt", code=2)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_an_average_needs_one_tokenizer_wherever_it_lies(run, durax_says, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    durax_says("average", run, copy, "--out", tmp_path / "same")
    file = copy / "tokenizer" / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(tokenizer))
    error = durax_says("average", run, copy, "--out", tmp_path / "other", code=2)
    assert "have different tokenizers" in error


def test_damaged_weights_leave_no_average(run, durax_says, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    largest = max((copy / "checkpoints" / "6").rglob("*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(bytes(byte ^ 1 for byte in largest.read_bytes()))
    assert "checkpoints/6 is damaged" in durax_says(
        "average", copy, "--out", tmp_path / "out", code=1
    )
    durax_says("average", run, "--out", tmp_path / "out")


def test_use_ema_weights_takes_the_moving_average(run, users_run, durax_says, tmp_path):
    state = restored(run / "checkpoints" / "6")
    embedding = exported_embedding(durax_says, tmp_path, run / "config.yml", "use_ema_weights=true")
    np.testing.assert_array_equal(embedding, state["ema"]["embedding"]["tokens"])
    assert not np.array_equal(embedding, state["params"]["embedding"]["tokens"])
    error = durax_says("eval", users_run / "config.yml", "use_ema_weights=true", code=2)
    assert "holds no moving average" in error


def test_an_export_has_the_settings_of_the_phase_that_was_saved(durax_says, tmp_path):
    long = "{name: long, steps: 1, max_target_length: 64, rope_max_timescale: 5e4}"
    settings = {"phases": f"[{{name: short, steps: 1}}, {long}]", "rope_max_timescale": 2e4}
    train(tiny_config(tmp_path, **settings))
    for named in (tiny_arguments(tmp_path, **settings), [tmp_path / "default" / "config.yml"]):
        durax_says("export", *named, "--out", tmp_path / "out")
        exported = json.loads((tmp_path / "out" / "config.json").read_text())
        assert (exported["rope_theta"], exported["max_position_embeddings"]) == (5e4, 64)


def test_a_users_model_is_imported_only_when_the_user_names_it(users_run, durax_says, tmp_path):
    asked = [f"load_parameters_path={users_run}", f"base_output_directory={tmp_path}"]
    assert f"pass model_factory={BIGRAM}" in durax_says("eval", *asked, code=2)
    output = durax_says("eval", *asked, f"model_factory={BIGRAM}", "eval_steps=1")
    assert np.isfinite(json.loads(output.splitlines()[-1])["eval/avg_loss"])
    for key in ("load_parameters_path", "load_full_state_path"):
        config = tiny_config(tmp_path, **{key: users_run})
        assert find_start(config).config.plugins == config.plugins


def test_a_users_model_starts_another_run(users_run, tmp_path):
    config = tiny_config(tmp_path, model_factory=BIGRAM, load_parameters_path=users_run)
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        found = jax.tree.leaves(jax.device_get(trainer.get_params()))
    saved = jax.tree.leaves(restored(users_run / "checkpoints" / "2")["params"])
    jax.tree.map(np.testing.assert_array_equal, found, saved)


def test_export_says_that_it_cannot_serve_a_users_model(users_run, durax_says, tmp_path):
    for named in (users_run / "config.yml", f"load_parameters_path={users_run}"):
        assert "your own modules" in durax_says("export", named, "--out", tmp_path, code=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({}, None),
        ({"mlp_factory": "some.where:Mlp"}, "your own modules"),
        ({"normalization_type": "layernorm"}, "normalization_type=layernorm"),
    ],
)
def test_a_model_that_export_would_refuse_gets_a_notice(settings, notice, tmp_path, caplog):
    warn_if_not_exportable(tiny_config(tmp_path, vocab_size=258, **settings))
    assert [notice in message for message in caplog.messages] == ([True] if notice else [])


def test_ids_with_no_known_tokenizer_are_not_decoded_as_bytes(durax_says, tmp_path):
    (np.arange(400, dtype=np.uint16) % 65).tofile(tmp_path / "characters.bin")
    files = {"dataset_type": "files", "train_files": tmp_path / "characters.bin"}
    train(tiny_config(tmp_path, steps=1, token_dtype="uint16", **files))
    config_file = tmp_path / "default" / "config.yml"
    assert "come with no tokenizer" in durax_says("generate", config_file, code=2)
    durax_says("export", config_file, "--out", tmp_path / "out")
    assert not list((tmp_path / "out").glob("tokenizer*"))
    durax_says("export", config_file, "tokenizer_path=bytes", "--out", tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").exists()
