"""`durax branch`."""

import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

import durax
from durax import storage
from durax.cli.main import run_command
from tests.eval.support import write_lines
from tests.helpers import losses, read_lines, run_job
from tests.trainers import tiny_trainer

COOL = "learning_rate_final_fraction=0"
PLAIN = {"steps": 12, "checkpoint_period": 4, "log_period": 3}
PHASES = [
    {"name": "first", "steps": 2, "train_files": "web/train.jsonl"},
    {"name": "main", "tokens": 4 * 8 * 32, "train_files": "code/train.jsonl"},
    {"name": "cool", "steps": 4, "learning_rate": 1e-3, "lr_schedule_type": "wsd"},
]


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)


def train(folder, fit=None, **settings):
    with tiny_trainer(folder, **{"run_name": "trunk"} | settings) as trainer:
        trainer.fit(fit)
    return Path(trainer.run_dir)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), **PLAIN)


@pytest.fixture
def trunk(plain, tmp_path):
    return Path(shutil.copytree(plain, tmp_path / "trunk"))


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign")
    for name in "web", "code", "math":
        text = "".join(f"{name[0]}{n:03}" for n in range(999))
        write_lines(folder / f"{name}/train.jsonl", [{"text": text}])
    data = {"dataset_type": "files", "dataset_path": folder, "num_epoch": 1}
    return train(folder, phases=PHASES, checkpoint_period=1, **data)


@pytest.fixture
def branch(durax_says):
    def branch(start, name, *settings):
        durax_says("branch", start, f"run_name={name}", *settings)
        return Path(str(start).partition("/checkpoints/")[0]).with_name(name)

    return branch


def series(run_dir, metric="learning/current_learning_rate"):
    lines = read_lines(run_dir / "metrics.jsonl")
    return {line["step"]: line[metric] for line in lines if metric in line}


def between(values, after, last):
    return {step: values[step] for step in range(after + 1, last + 1)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_with_no_other_key_it_repeats_the_trunk_which_stays_untouched(trunk, branch):
    before = contents(trunk)
    same = branch(trunk / "checkpoints/4", "same", "steps=5")
    assert losses(same) == between(losses(trunk), 4, 9)
    assert series(same) == between(series(trunk), 4, 9)
    assert contents(trunk) == before


@pytest.mark.parametrize(("step", "steps"), [(1, 1), (3, 3), (7, 3)])
def test_it_goes_on_with_the_phase_under_way(campaign, branch, step, steps):
    same = branch(campaign / f"checkpoints/{step}", f"from-{step}", f"tokens={steps * 8 * 32}")
    assert losses(same) == between(losses(campaign), step, step + steps)
    assert series(same) == between(series(campaign), step, step + steps)


def test_from_the_end_of_a_phase_it_may_change_what_a_phase_may(campaign, branch):
    changes = "train_files=math/train.jsonl", "max_target_length=16", "rope_max_timescale=500"
    cool = branch(campaign / "checkpoints/6", "main", "steps=3", COOL, *changes)
    assert list(series(cool).values()) == pytest.approx(series(campaign)[6] * np.array([1, 0.5, 0]))
    last = read_lines(cool / "metrics.jsonl")[-1]
    tokens = {name: last[f"data/{name}/tokens"] for name in ("train", "code_train", "math_train")}
    assert tokens == {"train": 2 * 256, "code_train": 4 * 256, "math_train": 3 * 128}
    settings = json.loads((cool / "checkpoints/9/durax.json").read_text())["progress"]
    assert settings["phase_settings"]["rope_max_timescale"] == 500


def test_rates(tmp_path, branch):
    trunk = train(tmp_path, 20, steps=40, lr_schedule_type="wsd", learning_rate=0.01)
    cool = branch(trunk, "cool", "steps=5", COOL)
    assert list(series(cool).values()) == pytest.approx([0.01, 0.0075, 0.005, 0.0025, 0])
    # Past the trunk's end, the flat part goes on, and the decay comes at the new end.
    longer = series(branch(trunk, "longer", "steps=30"))
    assert [longer[step] for step in (21, 45, 50)] == pytest.approx([0.01, 0.01, 0.001])
    held = series(branch(tmp_path / "longer", "held", "steps=2"))
    assert held == pytest.approx({51: 0.001, 52: 0.001})
    warm = series(branch(cool, "warm", "steps=20", "learning_rate=0.002"))
    assert [warm[step] for step in (26, 27, 28)] == pytest.approx([0, 0.001, 0.002])


def test_from_a_batch_ramp_it_keeps_the_batch_that_was_reached(tmp_path, branch, caplog):
    ramp = {"enable_rampup_batch_size": True, "global_batch_size": None, "checkpoint_period": 1}
    ramp |= {"per_device_batch_size_start": 8, "per_device_batch_size_increment": 8}
    ramp |= {"eval_interval": 3, "eval_steps": 1}
    trunk = train(tmp_path, 3, **ramp, per_device_batch_size=16, global_rampup_samples=24, steps=9)
    held = branch(trunk / "checkpoints/2", "held", "steps=3")
    assert losses(held)[3] == losses(trunk)[3]
    # The trunk's one batch of held-out rows is that of the ramp's end.
    assert series(held, "eval/avg_loss")[3] == pytest.approx(series(trunk, "eval/avg_loss")[3])
    assert series(held, "data/tokens") == {step: step * 8 * 32 for step in (3, 4, 5)}
    durax.load_config(held / "config.yml")
    assert "no effect" not in caplog.text


@pytest.mark.slow
def test_it_passes_over_the_batches_that_the_trunk_skips_also_later(tmp_path, branch):
    frozen = {"learning_rate": 0, "steps": 12, "checkpoint_period": 2}  # a loss names its batch
    trunk = train(tmp_path, **frozen)
    batches = {loss: step for step, loss in losses(trunk).items()}
    assert run_command(["rewind", str(trunk), "--to", "2", "--skip", "3-4"]) == 0
    assert run_command(["rewind", str(trunk), "--to", "0", "--skip", "1-1"]) == 0
    train(tmp_path, 4, **frozen)
    assert run_command(["rewind", str(trunk), "--to", "2", "--skip", "4-4"]) == 0
    assert run_command(["rewind", str(trunk), "--to", "0", "--skip", "6-6"]) == 0
    train(tmp_path, 7, **frozen)
    followed = [batches[losses(trunk)[step]] for step in range(1, 8)]
    assert followed == [2, 5, 6, 8, 9, 11, 12]

    first = branch(trunk / "checkpoints/2", "first", "steps=2")
    shutil.rmtree(trunk)
    second = branch(first, "second", "steps=3")
    assert [batches[loss] for loss in (losses(first) | losses(second)).values()] == followed[2:]


def test_the_same_command_resumes_it_exactly_once_the_trunk_is_gone(trunk, branch, durax_says):
    settings = "steps=6", COOL, "checkpoint_period=2"
    straight = losses(branch(trunk, "straight", *settings))
    file = trunk.with_name("cool.yml")
    file.write_text(durax_says("branch", trunk, "run_name=cool", *settings, "--dry-run"))
    assert not trunk.with_name("cool").exists()
    for steps in 0, 3:
        with durax.Trainer(durax.load_config(file)) as trainer:
            trainer.fit(steps)
        shutil.rmtree(trunk, ignore_errors=True)
    cool = branch(trunk, "cool", *settings)
    assert losses(cool) == straight
    assert "config_change" not in (cool / "events.jsonl").read_text()
    for command in "train", "eval", "config", "plan":
        durax_says(command, cool / "config.yml")
    durax_says("launch", "slurm", cool / "config.yml", "--dry-run")
    durax_says("batch", cool / "config.yml", "--step", "14")
    assert losses(branch(trunk, "cool", *settings)) == straight


def test_a_plan_bills_only_the_new_steps(trunk, durax_says, tmp_path):
    file = tmp_path / "cool.yml"
    file.write_text(durax_says("branch", trunk, "run_name=cool", "steps=3", COOL, "--dry-run"))
    plan = json.loads(durax_says("plan", file, "--json"))["campaign"]
    whole = json.loads(durax_says("plan", trunk / "config.yml", "run_name=new", "--json"))
    assert plan["chip_hours"] == pytest.approx(whole["campaign"]["chip_hours"] / 4, abs=0)
    assert [phase["tokens_left"] for phase in plan["phases"]] == [0, 3 * 8 * 32]
    assert (plan["phases"][-1]["last_rate"], plan["steps_done"]) == (0, 12)
    job = durax_says("launch", "slurm", file, "--dry-run")
    assert f"load_full_state_path={trunk}/checkpoints/12" in job and "name: cool" in job


def test_it_has_the_trunks_settings_but_not_its_places_or_code(tmp_path, durax_says):
    shared = {"remat_policy": "full", "log_period": 3, "eval_interval": 7, "ema_decay": 0.5}
    own = {"metrics_file": tmp_path / "copy.jsonl", "callbacks": "tests.trainers:Watcher"}
    own |= {"target_eval_loss": 0.01, "forecast": [2, 1, 3, 9, 9], "wandb_run_name": "trunk"}
    trunk = train(tmp_path, 1, **shared, **own, optimizer_factory="optax:sgd")
    command = "branch", trunk, "run_name=b", "steps=1", "--dry-run"
    assert "pass optimizer_factory=optax:sgd" in durax_says(*command, code=2)
    ours = yaml.safe_load(durax_says(*command, "optimizer_factory=optax:sgd", "log_period=5"))
    theirs = yaml.safe_load((trunk / "config.yml").read_text())
    differing = {key for key in ours if ours[key] != theirs[key]}
    assert differing == {*own, "log_period", "run_name", "phases", "load_full_state_path"}


def test_bad_input_is_refused_and_leaves_nothing(trunk, campaign, branch, durax_says):
    branch(trunk, "cool", "steps=2", COOL)
    train(trunk.parent, 0, run_name="unsaved")
    before = contents(trunk.parent)
    for start, settings, message in [
        (trunk, "steps=2", "needs a name"),
        (trunk, "run_name=b", "needs a length"),
        (trunk, "run_name=b steps=0", "steps=0"),
        (trunk, "run_name=b steps=2 tokens=9", "either `steps` or `tokens`"),
        (trunk, "run_name=b steps=2 learning_rate_schedule_steps=5", "last for steps=N"),
        (trunk, "run_name=b steps=2 base_mlp_dim=8", "has base_mlp_dim=64"),
        (trunk, "run_name=b steps=2 opt_type=muon", "has opt_type=adamw"),
        (trunk, "run_name=b steps=2 wsd_decay_style=cosine", "without lr_schedule_type=wsd"),
        (trunk / "checkpoints/5", "run_name=b steps=2", "checkpoints/5 is no checkpoint"),
        (trunk / "checkpoints/5", "run_name=b steps=2", "The run has steps 4, "),
        (trunk / "checkpoints/4", "run_name=trunk steps=2", "the trunk's name"),
        (trunk, "run_name=unsaved steps=2", "holds another run"),
        (trunk, "run_name=cool steps=2", "holds another run, whose last phase"),
        (trunk / "checkpoints/4", f"run_name=cool steps=2 {COOL}", "holds another run"),
        (trunk.with_name("cool"), "run_name=trunk steps=2", "holds another run"),
    ]:
        assert message in durax_says("branch", start, *settings.split(), code=2)
    assert contents(trunk.parent) == before
    for start, message in (trunk.with_name("cool"), "a learning_rate"), (campaign, "more epochs"):
        assert message in durax_says("branch", start, "run_name=b", "steps=99", code=2)


def test_it_can_be_rewound_to_its_own_copy_of_its_start(trunk, durax_says):
    file = trunk.with_name("b.yml")
    file.write_text(durax_says("branch", trunk, "run_name=b", "steps=3", "--dry-run"))
    expected = durax_says("batch", file, "--step", "14")
    with durax.Trainer(durax.load_config(file)) as trainer:
        trainer.fit(2)
    shutil.rmtree(trunk)
    durax_says("rewind", trainer.run_dir, "--to", "12", "--skip", "13-13")
    durax_says("branch", trunk, "run_name=b", "steps=3")
    assert durax_says("batch", file, "--step", "13") == expected


def test_a_run_of_the_first_release_can_be_branched(tmp_path, monkeypatch, branch):
    with tarfile.open(Path(__file__).with_name("released_run.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    curve = json.loads(Path("curve.json").read_text())
    same = branch(tmp_path / "runs/default", "same", "steps=6", f"dataset_path={tmp_path}")
    for line, expected in zip(read_lines(same / "metrics.jsonl"), curve[12:18], strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_in_a_bucket(trunk, durax_says, bucket):
    storage.copy(trunk, f"{bucket}/runs/trunk")
    durax_says("branch", f"{bucket}/runs/trunk/checkpoints/8/", "run_name=b", "steps=1")
    line = json.loads(storage.read(f"{bucket}/runs/b/metrics.jsonl"))
    assert (line["step"], line["learning/loss"]) == (9, losses(trunk)[9])


@pytest.mark.long
def test_on_two_processes(trunk):
    run_job("branch", trunk / "checkpoints/8", "run_name=b", "steps=2")
    assert losses(trunk.with_name("b")) == pytest.approx(between(losses(trunk), 8, 10), rel=1e-4)
