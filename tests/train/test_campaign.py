"""Phases: their lengths and rates by arithmetic, and whole campaigns through the trainer."""

import json
import shutil

import jax
import numpy as np
import pytest

import durax
from durax.checkpoint.reading import open_checkpoint
from durax.cli.main import run_command
from durax.config.phases import read_phases
from durax.logging import read_events
from durax.optim.schedule import learning_rate
from durax.train.dry_run import dry_run
from examples.own_model import OneBlock
from tests.data.corpora import write
from tests.helpers import losses, read_lines, tiny_arguments, tiny_config
from tests.trainers import AtStep, assert_same, saved_steps, tiny_trainer

A, B = {"name": "a", "steps": 10}, {"name": "b", "steps": 10}


def campaign(folder, devices=1, **settings):
    return dry_run(tiny_config(folder, **settings)).schedule(devices)


def rates(planned):
    return [planned.rate(step) for step in range(1, planned.total_steps + 1)]


def test_lengths_come_from_steps_or_tokens_and_unset_keys_carry_over(tmp_path):
    phases = [
        A | {"global_batch_size": 4},
        {"name": "b", "tokens": "1e3", "max_target_length": 64},
        {"name": "c", "tokens": 1024, "per_device_batch_size": 1},
    ]
    spans = campaign(tmp_path, devices=2, phases=phases).spans
    assert [(s.end, s.rows_per_step, s.data.spec.length) for s in spans] == [
        (10, 4, 32),
        (14, 4, 64),
        (22, 2, 64),
    ]
    assert campaign(tmp_path, total_tokens="1e4").total_steps == 40


def test_maxtexts_ramp_gives_each_batch_an_equal_share_of_its_rows(tmp_path):
    ramp = {"per_device_batch_size_start": 2, "global_rampup_samples": 60, "steps": 50}
    planned = campaign(tmp_path, 2, enable_rampup_batch_size=True, global_batch_size=None, **ramp)
    assert [(s.rows_per_step, s.end) for s in planned.spans] == [(4, 5), (8, 8), (12, 10), (16, 50)]
    assert rates(planned) == rates(campaign(tmp_path, steps=50))


def test_one_schedule_spans_the_phases_and_an_own_one_starts_at_the_last_rate(tmp_path):
    optimizer = tiny_config(tmp_path).optimizer
    shared = [learning_rate(optimizer, 20, finished) for finished in range(20)]
    assert rates(campaign(tmp_path, phases=[A, B])) == shared

    linear = {"lr_schedule_type": "wsd", "wsd_decay_steps_fraction": 1}
    cooled = rates(campaign(tmp_path, phases=[A, B | linear | {"learning_rate_final_fraction": 0}]))
    np.testing.assert_allclose(cooled, [*shared[:10], *np.linspace(shared[9], 0, 10)], atol=1e-12)

    own = B | {"learning_rate": 1e-2, "warmup_steps_fraction": 0.4}
    warmed = rates(campaign(tmp_path, phases=[A, own]))
    np.testing.assert_allclose(warmed[10:15], np.linspace(shared[9], 1e-2, 5))
    assert warmed[-1] == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("phases", "problem"),
    [
        ([A, {"steps": 1}], "phase 2 .* needs a `name`"),
        ([A, A], "two phases are named `a`"),
        ([A, {"name": "b"}], "phase `b` needs a length"),
        ([A | {"tokens": 5}], "phase `a` needs a length"),
        ([A, B | {"steps": "many"}], r"steps=many \(from phase `b`\)"),
        ([A, B | {"lerning_rate": 1}], "`lerning_rate` in phase `b`: did you mean `learning_rate`"),
        ([A, B | {"base_emb_dim": 8}], "`base_emb_dim` in phase `b`: a phase can set only"),
        ([A, B | {"max_target_length": 0}], "phase `b`.*max_target_length=0"),
        ([A, B | {"gradient_accumulation_steps": 3}], "phase `b`.*should divide"),
    ],
)
def test_a_mistake_names_the_phase_and_the_key(tmp_path, phases, problem):
    with pytest.raises(durax.ConfigError, match=problem):
        read_phases(tiny_config(tmp_path, phases=phases))


@pytest.mark.parametrize(
    ("late", "problem"),
    [
        ({"train_files": "absent.txt"}, "phase `b`.*absent.txt"),
        ({"global_batch_size": 3}, "phase `b`.*global_batch_size=3"),
        ({"steps": 1000}, "num_epoch=1.*phase `b`"),
    ],
)
def test_a_late_phases_mistake_is_found_before_step_1(tmp_path, late, problem):
    data = {"dataset_type": "files", "train_files": write(tmp_path / "a.jsonl", ["a" * 5000])}
    config = tiny_config(tmp_path, phases=[A, B | late], num_epoch=1, **data)
    with pytest.raises(durax.InputError, match=problem):
        durax.Trainer(config, devices=jax.devices()[:2])


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for name in "web", "code":
        write(folder / f"{name}.jsonl", ["".join(f"{name[0]}{n:03}" for n in range(600))])
    phases = [
        {"name": "ramp", "steps": 3, "train_files": "web.jsonl,0.9;code.jsonl,0.1"},
        {"name": "long", "steps": 3, "max_target_length": 64, "rope_max_timescale": 1e5},
        {"name": "cool", "steps": 3, "train_files": "code.jsonl", "learning_rate": 1e-4},
    ]
    data = {"dataset_type": "files", "dataset_path": folder, "train_files": "web.jsonl"}
    return data | {"phases": phases, "max_num_checkpoints_to_keep": 1}


@pytest.fixture(scope="module")
def straight(tmp_path_factory, settings):
    with tiny_trainer(tmp_path_factory.mktemp("straight"), **settings) as trainer:
        trainer.fit()
        return trainer.run_dir, trainer.get_params()


def test_phase_ends_are_kept_and_tokens_are_counted_at_each_length(straight):
    run_dir, _ = straight
    assert saved_steps(run_dir) == [3, 6, 9]
    begun = [(e["step"], e["name"]) for e in read_events(run_dir) if e["event_type"] == "phase"]
    assert begun == [(0, "ramp"), (3, "long"), (6, "cool")]
    lines = read_lines(f"{run_dir}/metrics.jsonl")
    trained = np.cumsum([line["learning/total_weights"] for line in lines]).tolist()
    assert [line["data/tokens"] for line in lines] == trained
    assert lines[-1]["data/web/tokens"] == lines[5]["data/web/tokens"] > 0
    for step, base in (3, 1e4), (9, 1e5):
        assert open_checkpoint(f"{run_dir}/checkpoints/{step}").config["rope_max_timescale"] == base


def test_a_campaign_stopped_within_and_between_phases_ends_the_same(tmp_path, settings, straight):
    for steps in 2, 1, 1, 2, None:
        with tiny_trainer(tmp_path, **settings) as trainer:
            trainer.fit(steps)
            weights = trainer.get_params()
    assert_same(weights, straight[1])
    assert losses(trainer.run_dir) == losses(straight[0])
    assert not [e for e in read_events(trainer.run_dir) if e["event_type"] == "config_change"]


def test_the_next_phase_is_compiled_before_its_boundary(tmp_path, settings, caplog):
    def wait_and_listen(trainer):
        trainer._state.setups[1].programs.__dict__["step"].result()
        caplog.clear()

    settings = settings | {"phases": settings["phases"][:2]}  # the third has a program of its own
    with tiny_trainer(tmp_path, AtStep(1, wait_and_listen, critical=True), **settings) as trainer:
        jax.config.update("jax_log_compiles", True)
        try:
            trainer.fit()
        finally:
            jax.config.update("jax_log_compiles", False)
    assert "_update" not in caplog.text


def batch(capsys, folder, settings, step):
    arguments = tiny_arguments(folder, **settings | {"phases": json.dumps(settings["phases"])})
    capsys.readouterr()
    assert run_command(["batch", *arguments, "--step", str(step), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_batch_shows_contiguous_rows_that_never_repeat(straight, settings, tmp_path, capsys):
    folder, lines = straight[0].rpartition("/")[0], read_lines(f"{straight[0]}/metrics.jsonl")
    steps = [batch(capsys, folder, settings, step) for step in range(1, 7)]
    assert steps[4] == batch(capsys, tmp_path, settings, 5)  # before any training
    for rows, line in zip(steps, lines, strict=False):
        assert sum(len(row["targets"]) for row in rows) == line["learning/total_weights"]
    corpus = "".join(f"w{n:03}" for n in range(600))
    web = [row for rows in steps[:4] for row in rows if row["source"] == "web"]
    assert all(row["text"] in corpus and row["file"].endswith("web.jsonl") for row in web)
    starts = [corpus.index(row["text"]) for row in web]
    assert len(set(starts)) == len(starts)
    assert run_command(["batch", *tiny_arguments(tmp_path), "--step", "7"]) == 2
    assert "steps are 1 to 6" in capsys.readouterr().err


def test_only_phases_that_have_not_ended_can_change(straight, settings):
    folder, (ramp, long, cool) = straight[0].rpartition("/")[0], settings["phases"]
    for phases, problem in [
        ([ramp | {"steps": 4}, long, cool], "phase `ramp` has finished with steps=3"),
        ([ramp, cool], "phase `long` has finished"),
        ([], "phase `ramp` has finished"),
        ([ramp, long, cool, B], "phase `b` begins after the schedule's last step"),
    ]:
        with pytest.raises(durax.ConfigError, match=problem):
            campaign(folder, **settings | {"phases": phases})
    more = B | {"learning_rate": 1e-3}
    extended = rates(campaign(folder, **settings | {"phases": [ramp, long, cool, more]}))
    lines = read_lines(f"{straight[0]}/metrics.jsonl")
    trained = [line["learning/current_learning_rate"] for line in lines]
    assert extended[:11] == [*trained, trained[-1], 1e-3]


def test_a_plain_run_is_extended_by_phases_without_a_jump(tmp_path):
    with tiny_trainer(tmp_path, steps=10) as trainer:
        last_rate = trainer.fit().metrics["learning/current_learning_rate"]

    more = B | {"steps": 2, "learning_rate_final_fraction": 0}
    with pytest.raises(durax.ConfigError, match="name: b, steps: 10"):
        tiny_trainer(tmp_path, phases=[more])
    with tiny_trainer(tmp_path, phases=[A, more], max_num_checkpoints_to_keep=1) as trainer:
        assert trainer.fit(1).metrics["learning/current_learning_rate"] == last_rate
        assert trainer.fit().metrics["learning/current_learning_rate"] == 0
    assert saved_steps(trainer.run_dir) == [10, 12]


def test_after_a_rewind_the_run_passes_over_the_skipped_batches_for_good(tmp_path):
    frozen = {"learning_rate": 0, "steps": 12, "checkpoint_period": 2}  # a loss names its batch
    with tiny_trainer(tmp_path, **frozen) as trainer:
        trainer.fit()
    before = losses(trainer.run_dir)
    assert run_command(["rewind", trainer.run_dir, "--to", "4", "--skip", "6-8"]) == 0
    for steps in 1, 2, 2:
        with tiny_trainer(tmp_path, **frozen) as trainer:
            trainer.fit(steps)
    after = losses(trainer.run_dir)
    assert [after[step] for step in range(5, 10)] == [before[step] for step in (5, 9, 10, 11, 12)]


def test_a_skip_across_a_boundary_passes_over_both_phases_rows(
    tmp_path, settings, straight, capsys
):
    shutil.copytree(straight[0], tmp_path / "default")

    def rows(*steps):
        batches = (batch(capsys, tmp_path, settings, step) for step in steps)
        return {row["text"] for rows in batches for row in rows if row["source"] == "code"}

    skipped, following = rows(6, 7), rows(8)
    assert run_command(["rewind", f"{tmp_path}/default", "--to", "3", "--skip", "6-7"]) == 0
    assert not rows(6, 7) & skipped
    assert rows(7) & following


def test_the_phase_under_way_can_end_early_but_not_vanish(tmp_path):
    with tiny_trainer(tmp_path, phases=[A, B]) as trainer:
        trainer.fit(4)
    with pytest.raises(durax.ConfigError, match=r"`a` is under way.*`steps: 4`"):
        campaign(tmp_path, phases=[B])
    with pytest.raises(durax.ConfigError, match="`a` has trained 4 steps already"):
        campaign(tmp_path, phases=[A | {"steps": 3}, B])
    assert campaign(tmp_path, phases=[A | {"steps": 4}, B]).total_steps == 14


def test_a_rate_after_a_cool_down_warms_up_again(tmp_path):
    cool = B | {"wsd_decay_steps_fraction": 1, "learning_rate_final_fraction": 0}
    phases = [A, cool, {"name": "c", "steps": 10, "learning_rate": 1e-3}]
    planned = campaign(tmp_path, phases=phases, lr_schedule_type="wsd", warmup_steps_fraction=0.5)
    np.testing.assert_allclose(rates(planned)[20:26], np.linspace(0, 1e-3, 6), atol=1e-12)


def test_a_branch_keeps_its_weights_rope_its_rows_and_its_rate(tmp_path, capsys):
    parent = [A | {"steps": 2}, B | {"steps": 2, "rope_max_timescale": 1e6}]
    with tiny_trainer(tmp_path, phases=parent, global_batch_size=4) as trainer:
        last_rate = trainer.fit().metrics["learning/current_learning_rate"]
    cool = {"name": "cool", "steps": 2, "learning_rate_final_fraction": 0}
    branch = {"run_name": "branch", "load_full_state_path": trainer.run_dir}
    with pytest.raises(durax.ConfigError, match="begin with a phase of 4 steps"):
        tiny_trainer(tmp_path, phases=[cool], **branch)

    branch["phases"] = [{"name": "main", "steps": 4}, cool]
    foreseen = batch(capsys, tmp_path, branch, 5)
    with tiny_trainer(tmp_path, **branch) as trainer:
        assert trainer.config.rope_max_timescale == 1e6
        trainer.fit(0)
    with tiny_trainer(tmp_path, **branch) as trainer:
        assert trainer.fit(1).metrics["learning/current_learning_rate"] == last_rate
    assert batch(capsys, tmp_path, branch, 5) == foreseen


def test_a_model_whose_arrays_follow_the_length_is_refused_before_step_1(tmp_path):
    config = tiny_config(tmp_path, phases=[A, B | {"max_target_length": 64}])
    with pytest.raises(durax.ConfigError, match=r"phase `b`.*other shapes"):
        durax.Trainer(config, model=OneBlock, devices=jax.devices()[:1])


def test_files_that_only_a_phase_names_count_for_other_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write(tmp_path / "a.jsonl", ["a" * 500]).parent)
    phases = [A | {"steps": 1, "train_files": "a.jsonl"}]
    with tiny_trainer(tmp_path, phases=phases, dataset_type="files") as trainer:
        trainer.fit()
    monkeypatch.chdir(trainer.run_dir)
    assert run_command(["batch", "config.yml", "--step", "1"]) == 0
    assert run_command(["eval", "config.yml"]) == 2
    assert "nothing to evaluate" in capsys.readouterr().err
