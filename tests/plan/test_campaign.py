"""A plan's arithmetic, against the run that it foretells."""

import json

import jax
import numpy as np
import pytest

import durax
from durax import storage
from durax.cli.main import run_command
from durax.errors import RetryableError
from durax.plan import campaign as campaigns
from tests.helpers import read_lines, tiny_arguments, tiny_config
from tests.trainers import saved_steps, tiny_trainer


def planned(capsys, folder, **settings):
    arguments = tiny_arguments(folder, **{k: json.dumps(v).strip('"') for k, v in settings.items()})
    assert run_command(["plan", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)["campaign"]


@pytest.fixture
def sources(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, count in {"web": 400, "code": 10}.items():
        lines = (json.dumps({"text": f"{name} document {number}"}) for number in range(count))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return {"dataset_type": "files", "dataset_path": str(folder)}


def test_a_plan_foretells_the_run(sources, tmp_path, capsys):
    settings = sources | {"train_files": "web.jsonl", "warmup_steps_fraction": 0.25}
    settings |= {"checkpoint_period": 2, "max_num_checkpoints_to_keep": 2}
    settings["phases"] = [
        {"name": "main", "steps": 5},
        {"name": "mix", "tokens": 1700, "train_files": "web.jsonl,0.4;code.jsonl,0.6"},
    ]
    plan = planned(capsys, tmp_path / "runs", **settings)
    assert not (tmp_path / "runs").exists()

    with durax.Trainer(
        tiny_config(tmp_path / "runs", **settings), devices=jax.devices()[:1]
    ) as run:
        run.fit()
    lines = read_lines(tmp_path / "runs/default/metrics.jsonl")
    assert (plan["steps"], plan["tokens"]) == (len(lines), 8 * 32 * len(lines))
    for phase, own in zip(plan["phases"], (lines[:5], lines[5:]), strict=True):
        rates = [line["learning/current_learning_rate"] for line in own]
        foretold = [phase[f"{which}_rate"] for which in ("first", "peak", "last")]
        assert foretold == pytest.approx([rates[0], max(rates), rates[-1]])
        assert (phase["first_step"], phase["steps"]) == (own[0]["step"], len(own))
    assert plan["repeats"] == {name: lines[-1][f"data/{name}/epochs"] for name in ("web", "code")}
    (warning,) = plan["warnings"]
    assert "`code` repeats" in warning

    kept = [path for path in tmp_path.glob("runs/default/checkpoints/*") if path.name.isdigit()]
    stored = sum(file.stat().st_size for path in kept for file in path.rglob("values/*"))
    assert plan["checkpoints_kept"] == len(kept)
    assert plan["storage_bytes"] == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "chips", "tflops"),
    [
        ({}, 8, 989),
        ({"launch_accelerator": "v5e-16", "launch_num_slices": 2}, 32, 197),
        ({"launch_accelerator": "b300-8", "launch_num_nodes": 2}, 16, 2250),
        ({"launch_accelerator": "a40-4", "launch_num_nodes": 3}, 12, 989),
        ({"launch_accelerator": "tpu7x-8", "peak_tflops_per_device": 100}, 8, 100),
    ],
)
def test_chip_hours_go_by_the_chips_that_the_config_names(
    settings, chips, tflops, tmp_path, capsys
):
    batch = {"global_batch_size": "None", "per_device_batch_size": 2, "dtype": "auto"}
    plan = planned(capsys, tmp_path, **batch, **settings, plan_mfu=0.25, ici_tensor_parallelism=2)
    flops_per_token = 6 * (2 * (32 * 64 + 32 * 32 + 3 * 32 * 64) + 258 * 32 + 2 * 32 * 32)
    assert plan["tokens"] == 6 * 2 * chips * 32
    hours = plan["tokens"] * flops_per_token / (0.25 * tflops * 1e12) / 3600
    assert plan["chip_hours"] == pytest.approx(hours, rel=1e-6, abs=0)


def test_a_large_corpus_counts_once_it_is_prepared(sources, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(campaigns, "MOST_BYTES_TO_TOKENIZE", 1000)
    settings, runs = sources | {"train_files": "web.jsonl"}, tmp_path / "runs"
    plan = planned(capsys, runs, **settings)
    assert (plan["steps"], plan["repeats"]) == (6, {})
    assert "durax prepare" in plan["warnings"][0]
    assert planned(capsys, runs, **settings, steps=-1)["steps"] is None
    assert not runs.exists()

    assert run_command(["prepare", *tiny_arguments(runs, **settings)]) == 0
    capsys.readouterr()
    plan = planned(capsys, runs, **settings, steps=-1)
    assert (plan["repeats"]["web"], plan["warnings"]) == (pytest.approx(1, abs=0.05), [])


def test_data_that_is_elsewhere_leaves_only_the_repeats_open(tmp_path, capsys):
    phases = "[{name: a, steps: 3, train_files: /missing/a}, {name: b, tokens: 1e12}]"
    arguments = tiny_arguments(tmp_path, dataset_type="files", phases=phases)
    assert run_command(["plan", *arguments]) == 0
    text = capsys.readouterr().out
    assert "3,906,250,003 steps, 1,000,000,000,768 tokens" in text
    assert "repeats are unknown" in text and "/missing/a" in text


def test_a_resume_and_a_branch_are_planned_from_their_checkpoints(tmp_path, capsys):
    trunk = {"steps": 4, "checkpoint_period": 2}
    whole = planned(capsys, tmp_path, **trunk)
    with tiny_trainer(tmp_path, **trunk) as run:
        run.fit()
    finished = planned(capsys, tmp_path, **trunk)
    assert (whole["steps_done"], finished["steps_done"], finished["chip_hours"]) == (0, 4, 0)
    assert finished["checkpoints_kept"] == len(saved_steps(run.run_dir))

    branch = {"run_name": "branch", "load_full_state_path": f"{run.run_dir}/checkpoints/4"}
    branch |= {"steps": 7, "global_batch_size": 16, "checkpoint_period": 2}
    plan = planned(capsys, tmp_path, **branch)
    with tiny_trainer(tmp_path, **branch) as run:
        last = run.fit().metrics
    assert plan["tokens"] == last["data/tokens"] == (4 * 8 + 3 * 16) * 32
    assert plan["phases"][0]["last_rate"] == pytest.approx(last["learning/current_learning_rate"])
    assert plan["chip_hours"] == pytest.approx(1.5 * whole["chip_hours"], rel=1e-6, abs=0)
    for each in plan, planned(capsys, tmp_path, **branch):
        assert each["checkpoints_kept"] == len(saved_steps(run.run_dir))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_epoch": 1, "phases": "[{name: a, steps: 900}]"}, "Allow more epochs"),
        ({"train_data_columns": "body"}, "body"),
        ({"vocab_size": 100}, "beyond a vocabulary of 100"),
        ({"launch_accelerator": "h100-80gb-8", "launch_num_nodes": 4}, "divide among 32"),
    ],
)
def test_a_plan_refuses_what_training_would(sources, tmp_path, durax_says, settings, message):
    arguments = tiny_arguments(tmp_path / "runs", **sources, train_files="web.jsonl", **settings)
    assert message in durax_says("plan", *arguments, code=2)


def test_token_files_give_the_size_of_the_vocabulary(tmp_path, capsys):
    np.save(tmp_path / "ids.npy", np.arange(1000).reshape(-1, 20))
    plan = planned(capsys, tmp_path, dataset_type="files", train_files=f"{tmp_path}/ids.npy")
    assert plan["parameters"] - planned(capsys, tmp_path)["parameters"] == 2 * 32 * (1000 - 258)


@pytest.mark.parametrize(
    ("hours", "settings", "kept"),
    [
        (0.2, {}, 1),
        (10, {}, 3),
        (10, {"checkpoint_period": 10}, 100),
        (10, {"checkpoint_period": 500, "max_num_checkpoints_to_keep": 1}, 2),
        (10.5, {"checkpoint_period_seconds": 3600}, 11),
    ],
)
def test_timed_saves_count_towards_the_storage(tmp_path, capsys, hours, settings, kept):
    chip_hours = planned(capsys, tmp_path, steps=1000, peak_tflops_per_device=1)["chip_hours"]
    peak = chip_hours / 8 / hours
    plan = planned(capsys, tmp_path, steps=1000, peak_tflops_per_device=peak, **settings)
    assert plan["checkpoints_kept"] == kept


def test_a_run_folder_that_cannot_be_read_here_is_planned_as_new(tmp_path, capsys, monkeypatch):
    names = storage.names

    def unreachable(folder):
        if str(folder).startswith(str(tmp_path)):
            raise RetryableError("could not list it")
        return names(folder)

    monkeypatch.setattr(storage, "names", unreachable)
    plan = planned(capsys, tmp_path)
    assert (plan["steps"], plan["steps_done"]) == (6, 0)
    assert plan["warnings"] == ["This is the plan of a new run, since could not list it"]
