"""`durax eval --all` and `--watch`."""

import contextlib
import json
import shutil
from pathlib import Path

import jax
import pytest

from durax.cli.main import run_command
from durax.config import load_config
from durax.convert.adoption import where_the_run_is
from durax.eval import checkpoints
from durax.eval.checkpoints import CheckpointScorer
from durax.eval.evaluator import Evaluator
from tests.eval.support import write_lines
from tests.helpers import read_lines, run_job, start_durax
from tests.trainers import tiny_trainer

SUMS = [{"context": f"{n}+1=", "choices": [f"{n + 1}", "x"], "answer": 0} for n in range(4)]
RUN = {"steps": 6, "checkpoint_period": 2, "eval_interval": 4}


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with tiny_trainer(tmp_path_factory.mktemp("trained"), **RUN) as trainer:
        trainer.fit()
    return trainer.run_dir


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "default"))


@pytest.fixture
def task(tmp_path):
    return f"eval_tasks={write_lines(tmp_path / 'sums.jsonl', SUMS)}"


@pytest.fixture
def scored(monkeypatch):
    """The parts of each evaluation that is computed."""
    calls, score = [], Evaluator.score

    def recorded(self, params, parts, *rest):
        calls.append(list(parts))
        return score(self, params, parts, *rest)

    monkeypatch.setattr(Evaluator, "score", recorded)
    return calls


@pytest.fixture
def score_all(durax_says):
    def score_all(run_dir, *settings):
        output = durax_says("eval", f"{run_dir}/config.yml", "--all", *settings)
        return {line.pop("step"): line for line in map(json.loads, output.splitlines())}

    return score_all


def curves(run_dir):
    from durax.report.history import History

    series = History(str(run_dir)).series
    return {name: dict(zip(each.steps, each.values, strict=True)) for name, each in series.items()}


def scorer_of(run_dir):
    return CheckpointScorer(where_the_run_is(load_config(f"{run_dir}/config.yml")))


def test_only_what_a_checkpoint_lacks_is_scored(run, task, score_all, scored, durax_says):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    losses = score_all(run)
    assert list(losses) == [2, 4, 6] and scored == [[""]]  # training has scored the other two
    with_task = score_all(run, task)
    assert scored[1:] == [["sums"]] * 3
    assert all(with_task[step].items() > losses[step].items() for step in losses)
    assert score_all(run, task) == with_task and len(scored) == 4
    assert all(path.read_bytes() == content for path, content in before.items())

    for step in 2, 4:
        weights = f"load_parameters_path={run}/checkpoints/{step}"
        alone = json.loads(durax_says("eval", run / "config.yml", task, weights))
        assert with_task[step] == pytest.approx(alone)

    scored.clear()
    write_lines(run.parent / "sums.jsonl", SUMS[:3])
    score_all(run, task)
    score_all(run, task, "eval_fewshot=1", "eval_steps=1")
    assert scored == [["sums"]] * 3 + [["", "sums"]] * 3


def test_the_report_keeps_scores_of_different_kinds_apart(run, task, score_all, durax_says):
    zero_shot = score_all(run, task)
    assert json.loads(durax_says("report", run, "--json"))["metrics"].items() > zero_shot[6].items()
    assert "eval/sums/accuracy" in (run / "report.html").read_text()

    others = score_all(run, task, "eval_fewshot=1", "eval_steps=1")
    found = curves(run)
    for curve, lines, metric in [
        ("eval/avg_loss", zero_shot, "eval/avg_loss"),
        ("eval/[eval_steps=1]/avg_loss", others, "eval/avg_loss"),
        ("eval/sums/bits_per_byte", others, "eval/sums/bits_per_byte"),
        ("eval/[eval_fewshot=0]/sums/bits_per_byte", zero_shot, "eval/sums/bits_per_byte"),
    ]:
        assert found[curve] == {step: line[metric] for step, line in lines.items()}


def test_a_task_that_joins_in_mid_run_gets_one_curve(run, task, score_all):
    with tiny_trainer(run.parent, **RUN | {"steps": 9}, eval_tasks=task.split("=")[1]) as trainer:
        trainer.fit()
    score_all(run)
    found = curves(run)
    assert list(found["eval/sums/accuracy"]) == list(found["eval/avg_loss"]) == [2, 4, 6, 8, 9]
    assert not any("[" in name for name in found)


def test_scores_of_weights_that_are_gone_stay_unless_they_were_undone(run, task, score_all):
    first = score_all(run, task)
    shutil.rmtree(run / "checkpoints/2")
    assert run_command(["rewind", str(run), "--to", "4", "--skip", "5-5"]) == 0
    assert list(curves(run)["eval/sums/accuracy"]) == [2, 4]
    with tiny_trainer(run.parent, **RUN) as trainer:
        trainer.fit()
        assert list(curves(run)["eval/sums/accuracy"]) == [2, 4]
        again = score_all(run, task)
        assert again[4] == first[4] and again[6] != first[6]
        assert list(curves(run)["eval/sums/accuracy"]) == [2, 4, 6]

        trainer.set_params(jax.tree.map(lambda array: array / 2, trainer.get_params()))
        trainer.fit(0)
    assert list(curves(run)["eval/sums/accuracy"]) == [2, 4]
    assert score_all(run, task)[6]["eval/avg_loss"] != again[6]["eval/avg_loss"]


def test_a_campaign_compiles_once_for_each_length(tmp_path, task, score_all, caplog):
    phases = [
        {"name": "a", "steps": 2},
        {"name": "long", "steps": 1, "max_target_length": 64, "rope_max_timescale": 1e5},
        {"name": "b", "steps": 1, "max_target_length": 32, "rope_max_timescale": 1e4},
    ]
    with tiny_trainer(tmp_path, phases=phases, checkpoint_period=1, eval_interval=1) as trainer:
        trainer.fit()
    jax.config.update("jax_log_compiles", True)
    try:
        lines = score_all(trainer.run_dir, task, "matmul_precision=highest")
    finally:
        jax.config.update("jax_log_compiles", False)
    assert caplog.text.count("Compiling jit(_token_scores)") == 2
    for logged in read_lines(f"{trainer.run_dir}/metrics.jsonl"):
        assert lines[logged["step"]]["eval/avg_loss"] == pytest.approx(logged["eval/avg_loss"])


@pytest.mark.parametrize("moment", ["select_weights", "model_for"])
def test_a_checkpoint_may_go_or_be_replaced_while_it_is_read(run, monkeypatch, moment):
    with tiny_trainer(run.parent, **RUN, run_name="other", init_weights_seed=1) as other:
        other.fit(2)
    expected = next(scorer_of(other.run_dir).new_lines())
    original = getattr(checkpoints, moment)

    def replace_first(*arguments):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(run / "checkpoints/4")
            shutil.rmtree(run / "checkpoints/2")
            shutil.move(f"{other.run_dir}/checkpoints/2", run / "checkpoints/2")
        return original(*arguments)

    monkeypatch.setattr(checkpoints, moment, replace_first)
    scorer = scorer_of(run)
    lines = list(scorer.new_lines())
    assert [line["step"] for line in lines] == [6, 2] and lines[1] == expected
    assert not list(scorer.new_lines())


def test_damage_spoils_only_its_own_line(run, score_all, capsys):
    whole = score_all(run)
    (run / "checkpoints/4/durax.json").write_text("{")
    for file in (run / "scores").iterdir():
        file.write_text(file.read_text()[:50])
    assert run_command(["eval", f"{run}/config.yml", "--all"]) == 1
    two, four, six = map(json.loads, capsys.readouterr().out.splitlines())
    assert (two, six) == ({"step": 2} | whole[2], {"step": 6} | whole[6])
    assert four == {"step": 4, "error": "durax.json doesn't match its checksum"}


def test_bad_input_gets_one_message(run, durax_says, tmp_path):
    for arguments, message in [
        ([f"base_output_directory={tmp_path}/none", "--all"], "has no checkpoint"),
        ([f"base_output_directory={tmp_path}/none", "--watch"], "none/default is not a folder"),
        ([f"base_output_directory={tmp_path}/none", "--watch", "eval_tasks=/no"], "no JSON Lines"),
        ([f"load_parameters_path={run}", "--all"], "Give its config.yml"),
        ([run, "--all"], f"Did you mean {run}/config.yml?"),
        ([run / "config.yml", "--all", "eval_tasks=/no/such"], "no JSON Lines or Parquet file"),
        ([run / "config.yml", "--all", "base_mlp_dim=8"], "has base_mlp_dim=64"),
    ]:
        assert message in durax_says("eval", *arguments, code=2)
    (run / "scores").mkdir()
    (run / "scores/2-0.json").write_text('{"format_version": 2}')
    assert "Upgrade Durax" in durax_says("eval", run / "config.yml", "--all", code=2)


def test_scores_are_stored_in_a_bucket(run, task, score_all, scored, bucket):
    from durax import storage

    storage.copy(run, remote := f"{bucket}/default")
    cache = f"data_cache_dir={run.parent}/cache"
    assert score_all(remote, task, cache) == score_all(remote, task, cache)
    assert len(scored) == 3 and list(curves(remote)["eval/sums/accuracy"]) == [2, 4, 6]


@pytest.mark.slow
def test_a_watcher_follows_a_live_run_to_its_end(tmp_path, task):
    settings = {"steps": 12, "checkpoint_period": 1, "max_num_checkpoints_to_keep": 1}
    with tiny_trainer(tmp_path, **settings) as trainer:
        trainer.fit(1)
        with start_durax("eval", f"{trainer.run_dir}/config.yml", "--watch", task) as watcher:
            try:
                assert json.loads(watcher.stdout.readline())["step"] == 1
                trainer.fit()
                output, errors = watcher.communicate(timeout=300)
            finally:
                watcher.kill()
    assert watcher.returncode == 0, errors
    assert json.loads(output.splitlines()[-1])["step"] == 12
    assert "The run has ended at step 12: finished" in errors


@pytest.mark.long
def test_two_processes_score_as_one(run, task, score_all):
    (first, _), (second, _) = run_job("eval", run / "config.yml", "--watch", task)
    shutil.rmtree(run / "scores")
    lines = [json.loads(line) for line in first.splitlines() if line.startswith("{")]
    assert "step" not in second
    for line, (step, expected) in zip(lines, score_all(run, task).items(), strict=True):
        assert line == pytest.approx({"step": step} | expected, rel=1e-4)
