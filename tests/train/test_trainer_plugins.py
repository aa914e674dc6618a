"""A user's model, optimizer, data and evaluators, through the trainer and through the config."""

import jax
import numpy as np
import optax
import pytest
import yaml

import durax
from durax.cli.main import run_command
from tests.helpers import ROOT, losses, read_lines, start_job, tiny_arguments, tiny_config
from tests.stock_models import Bigram
from tests.trainers import assert_same, tiny_trainer

NAMED = {
    "dataset_type": "files",
    "model_factory": "tests.stock_models:Bigram",
    "optimizer_factory": "optax:lion",
    "data_factory": "tests.train.test_trainer_plugins:sums",
    "evaluators": "[tests.train.test_trainer_plugins:arithmetic]",
    "eval_interval": 3,
}


def sums(config):
    return [f"{a} + {b} = {a + b}" for a in range(20) for b in range(20)]


def arithmetic(trainer):
    return {"seven": trainer.score([("3 + 4", " = 7")])[0]}


def from_config(folder, **settings):
    return durax.Trainer(tiny_config(folder, **NAMED | settings), devices=jax.devices()[:1])


def from_python(folder, data=None):
    config = tiny_config(folder, dataset_type="files", eval_interval=3)
    plugins = {"model": Bigram, "optimizer": optax.lion, "data": data or sums(config)}
    return durax.Trainer(config, (), {"arithmetic": arithmetic}, jax.devices()[:1], **plugins)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with from_python(tmp_path_factory.mktemp("python")) as trainer:
        trainer.fit()
        yield trainer


def test_config_keys_give_the_same_run_as_arguments(tmp_path, trained):
    for steps in 3, None:
        with from_config(tmp_path) as trainer:
            metrics, weights = trainer.fit(steps).metrics, trainer.get_params()
    assert_same(weights, trained.get_params())
    assert metrics["eval/arithmetic/seven"] == trained.status.metrics["eval/arithmetic/seven"] < 0


def test_scores_and_logits_agree_on_the_current_weights_and_on_given_ones(trained):
    ids = np.array([[256, *b"3 + 4 = 7"]])
    logits = trained.logits(ids)
    expected = float(jax.nn.log_softmax(logits[0])[np.arange(5, 9), ids[0, 6:]].sum())
    assert trained.score([("3 + 4", " = 7")]) == pytest.approx([expected], abs=1e-5)

    blank = jax.tree.map(np.zeros_like, trained.get_params())
    assert trained.score([("3 + 4", " = 7")], blank) == pytest.approx([-4 * np.log(258)])
    assert not trained.logits(ids, params=blank).any()
    np.testing.assert_array_equal(trained.logits(ids), logits)


def test_other_documents_are_noticed_on_a_resume(tmp_path):
    with from_python(tmp_path) as trainer:
        trainer.fit(1)
    with pytest.raises(durax.InputError, match="the data has changed"):
        from_python(tmp_path, data=sums(None)[::-1])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_factory", "no_such_module:Model"),
        ("model_factory", "builtins:len"),
        ("optimizer_factory", "optax:no_such_rule"),
        ("data_factory", "builtins:id"),
        ("evaluators", "[os:getcwd]"),
        ("evaluators", "[os:sep]"),
    ],
)
def test_a_bad_plugin_is_named_before_the_first_step(tmp_path, key, value):
    with pytest.raises(durax.InputError, match=key):
        from_config(tmp_path, **{key: value})
    assert not list(tmp_path.glob("*/metrics.jsonl"))


def test_a_stored_config_imports_nothing_by_itself(tmp_path, monkeypatch, capsys):
    (tmp_path / "watched.py").write_text("from tests.stock_models import Bigram\n")
    monkeypatch.syspath_prepend(tmp_path)
    with tiny_trainer(tmp_path, model_factory="watched:Bigram", steps=1) as trainer:
        trainer.fit()
    monkeypatch.setattr("pkgutil.resolve_name", pytest.fail)
    stored = yaml.safe_load((tmp_path / "default/config.yml").read_text())
    assert stored["model_factory"] == "watched:Bigram"
    assert run_command(["eval", f"load_parameters_path={trainer.run_dir}"]) == 2
    assert "model_factory" in capsys.readouterr().err


@pytest.mark.slow
def test_all_plugins_work_on_two_processes(tmp_path, trained):
    job = start_job("train", *tiny_arguments(tmp_path, **NAMED), cwd=ROOT)
    logs = [process.communicate(timeout=600)[1] for process in job]
    assert [process.returncode for process in job] == [0, 0], logs
    assert losses(tmp_path / "default") == pytest.approx(losses(trained.run_dir), abs=1e-4)
    score = read_lines(tmp_path / "default/metrics.jsonl")[-1]["eval/arithmetic/seven"]
    assert score == pytest.approx(trained.status.metrics["eval/arithmetic/seven"], abs=1e-3)
