import re
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import durax
from durax.checkpoint.reading import open_checkpoint
from durax.plan.hardware import Hardware
from durax.plan.step import make_plan
from durax.plan.text import plan_text
from durax.train.step import TrainStep
from tests.data.corpora import write, write_tokenizer
from tests.helpers import losses, read_lines, run_job, tiny_arguments, tiny_config
from tests.steps import Driver, configure
from tests.stock_models import Bigram
from tests.train.test_divergence import SUMS, poison
from tests.trainers import events, tiny_trainer


def train(folder, steps_now=None, **settings):
    with tiny_trainer(folder, **settings) as trainer:
        trainer.fit(steps_now)
    return trainer.run_dir


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return train(tmp_path_factory.mktemp("teacher"), init_weights_seed=1)


@pytest.fixture(scope="module")
def straight(tmp_path_factory, teacher):
    return train(tmp_path_factory.mktemp("straight"), teacher_path=teacher)


def test_the_metrics_and_the_checkpoint(teacher, straight, durax_says):
    lines, plain = (read_lines(f"{run}/metrics.jsonl") for run in (straight, teacher))
    assert lines[0].keys() - plain[0].keys() == {"learning/distill_loss"}
    for line in lines:
        mixed = (line["learning/lm_loss"] + line["learning/distill_loss"]) / 2
        assert line["learning/loss"] == pytest.approx(mixed)
    arrays = [open_checkpoint(run).manifest.arrays.keys() for run in (straight, teacher)]
    assert arrays[0] == arrays[1]
    durax_says("report", straight)
    assert "Divergence from the teacher" in Path(straight, "report.html").read_text()


def test_a_model_has_nothing_to_learn_from_itself(tmp_path, teacher):
    run = train(tmp_path, 1, teacher_path=teacher, load_parameters_path=teacher)
    [line] = read_lines(f"{run}/metrics.jsonl")
    assert line["learning/distill_loss"] == pytest.approx(0, abs=1e-6)
    assert line["learning/lm_loss"] > 5


@pytest.mark.slow
def test_a_resume_keeps_its_teacher_and_notices_another(tmp_path, teacher, straight):
    moved = shutil.copytree(teacher, tmp_path / "moved")
    train(tmp_path, 2, teacher_path=teacher)
    train(tmp_path, 1)
    run = train(tmp_path, 2, teacher_path=moved)
    assert losses(run).items() <= losses(straight).items()
    assert not events(run, "config_change")

    train(tmp_path, run_name="moved", steps=7)
    with pytest.raises(durax.ConfigError, match=r"teacher has changed.*moved/checkpoints/6"):
        train(tmp_path)
    train(tmp_path, allow_data_change=True)
    assert "teacher" in events(run, "config_change")[0]["changes"]


@pytest.mark.slow
def test_a_phase_or_a_resume_changes_the_mix_and_that_is_no_divergence(tmp_path, teacher):
    def phases(last_alpha):
        return [
            {"name": "soft", "steps": 10, "distill_alpha": 1},
            {"name": "hard", "steps": 12, "distill_alpha": 0},
            {"name": "last", "steps": 22, "distill_alpha": last_alpha},
        ]

    train(tmp_path, 32, teacher_path=teacher, phases=phases(1))
    run = train(tmp_path, teacher_path=teacher, phases=phases(0))
    lines = read_lines(f"{run}/metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 45))
    for line in lines:
        is_soft = line["step"] <= 10 or 22 < line["step"] <= 32
        assert ("learning/distill_loss" in line) == is_soft
        assert line["learning/loss"] == line[f"learning/{'distill' if is_soft else 'lm'}_loss"]
        assert (line["learning/loss"] < 2) == is_soft


def test_what_a_teacher_is_refused_for(tmp_path, teacher, durax_says):
    write_tokenizer(tmp_path / "tokenizer.json")
    for settings, message in [
        ({"tokenizer_path": tmp_path / "tokenizer.json"}, "Set tokenizer_path=bytes"),
        ({"vocab_size": 2000}, "it has 258 ids, so it was trained with another tokenizer"),
        ({"teacher_path": tmp_path / "none"}, "none: there are no weights"),
        ({"teacher_path": "", "distill_alpha": 2}, "less than or equal to 1"),
    ]:
        arguments = tiny_arguments(tmp_path, **{"teacher_path": teacher} | settings)
        assert message in durax_says("train", *arguments, code=2)
    assert "no effect without teacher_path" in durax_says("train", "distill_alpha=0.9", code=2)
    assert "logits only" in durax_says("train", "distill_beta=0.1", code=2)
    wide = configure("tensor=4", base_num_kv_heads=4, vocab_size=258, teacher_path=teacher)
    with pytest.raises(durax.ConfigError, match=r"in teacher_path.*base_num_kv_heads=2"):
        TrainStep(*wide)


def test_the_refusal_of_another_tokenizer_gives_a_command_that_works(
    tmp_path, teacher, durax_says, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_tokenizer(tmp_path / "my tokens.json")
    own = {"tokenizer_path": tmp_path / "my tokens.json", "vocab_size": 300}
    with pytest.raises(durax.ConfigError, match="another tokenizer") as refusal:
        TrainStep(*configure(teacher_path=teacher, **own))
    durax_says(*shlex.split(re.search("`durax (resize .*)`", str(refusal.value))[1]))
    step = TrainStep(*configure(teacher_path="teacher", **own))
    assert step.teacher.model.config.vocab_size == 300


@pytest.mark.long
def test_a_users_module_learns_and_teaches(tmp_path, teacher):
    def fit(name, **settings):
        config = tiny_config(tmp_path, run_name=name, **settings)
        with durax.Trainer(config, devices=jax.devices()[:1], model=Bigram) as trainer:
            return trainer.fit().metrics

    assert fit("first", teacher_path=teacher)["learning/distill_loss"] > 0.1
    first = tmp_path / "first"
    again = fit("second", teacher_path=first, load_parameters_path=first, learning_rate=0)
    assert again["learning/distill_loss"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(durax.InputError, match="needs the module that it was trained with"):
        train(tmp_path, teacher_path=first)


def first_metrics(layout, **settings):
    driver = Driver(layout, vocab_size=258, **settings)
    state, frozen = driver.start(), driver.step.teacher.load()[0]
    metrics = driver.compiled(state, driver.batch(0), np.float32(0), frozen)[1]
    return {name: float(value) for name, value in metrics.items()}, frozen


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("pipeline=2 context=2", {}),
        ("diloco=2 fsdp=2 tensor=2", {"enable_diloco": True}),
        ("expert=2", {"num_experts": 2, "mtp_num_layers": 1}),
    ],
)
def test_a_mesh_changes_nothing(teacher, layout, settings):
    alone = {key: value for key, value in settings.items() if key != "enable_diloco"}
    expected, _ = first_metrics("", teacher_path=teacher, **alone)
    found, frozen = first_metrics(layout, teacher_path=teacher, **settings)
    for name in ["loss", "lm_loss", "distill_loss"] + ["raw_grad_norm"] * (alone == settings):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)
    assert not frozen["layers"]["mlp"]["up"]["kernel"].is_fully_replicated


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_come_close(teacher, dtype):
    expected, _ = first_metrics("", teacher_path=teacher)
    found, _ = first_metrics("data=2 tensor=2 microbatches=2", teacher_path=teacher, dtype=dtype)
    for name in "distill_loss", "raw_grad_norm":
        assert found[name] == pytest.approx(expected[name], rel=0.02)


@pytest.mark.long
def test_a_rollback_keeps_the_teacher(tmp_path, teacher, monkeypatch):
    poison(monkeypatch, 1e37, batches=(12,))
    files = {"dataset_type": "files", "train_files": write(tmp_path / "sums.jsonl", SUMS)}
    run = train(tmp_path, teacher_path=teacher, steps=40, checkpoint_period=5, **files)
    assert len(events(run, "rollback")) == 1
    assert 0 < read_lines(f"{run}/metrics.jsonl")[-1]["learning/distill_loss"] < 2


def test_the_teacher_is_held_in_dtype(teacher):
    step = TrainStep(*configure(vocab_size=258, teacher_path=teacher, dtype="bfloat16"))
    assert {array.dtype.name for array in jax.tree.leaves(step.teacher.load()[0])} == {"bfloat16"}


@pytest.mark.slow
def test_no_whole_logits_exist(tmp_path):
    sizes = {"vocab_size": 8192, "base_num_decoder_layers": 1}
    teacher = train(tmp_path, **sizes, steps=1)
    config, mesh = configure(**sizes, teacher_path=teacher, global_batch_size=128)
    step = TrainStep(config, mesh, loss=optax.softmax_cross_entropy_with_integer_labels)
    memory = step.lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < (128 * 32 * 8192 * 4) / 2


@pytest.mark.slow
def test_a_plan_counts_the_teacher(tmp_path, teacher):
    config = tiny_config(tmp_path, peak_tflops_per_device=1)
    cpu = Hardware(jax.devices("cpu")[:1], 1, 10**9, {"ici": 1e9, "dcn": 1e9})
    plain, taught = make_plan(config, cpu), make_plan(config.replace(teacher_path=teacher), cpu)
    assert taught.argument_bytes - plain.argument_bytes == 4 * plain.parameters
    assert (plain.teacher_bytes, taught.teacher_bytes) == (0, 4 * plain.parameters)
    assert "  teacher" in plan_text(taught)
    assert f"{plain.parameters:,} parameters, frozen" in plan_text(taught)
    assert "teacher" not in plan_text(plain).lower()
    assert taught.checkpoint_bytes == plain.checkpoint_bytes
    assert taught.compute_seconds == pytest.approx(4 / 3 * plain.compute_seconds)
    assert taught.campaign.chip_hours == pytest.approx(4 / 3 * plain.campaign.chip_hours)


@pytest.mark.long
def test_two_processes_go_on_from_one(tmp_path, teacher, straight):
    run = train(tmp_path, 3, teacher_path=teacher)
    run_job("train", *tiny_arguments(tmp_path, record_internal_nn_metrics=2, replay_check_period=2))
    assert losses(run) == pytest.approx(losses(straight), rel=1e-5)


@pytest.mark.long
def test_a_resized_student_with_its_own_loss_on_two_processes(tmp_path, teacher, durax_says):
    changes = {"base_num_decoder_layers": 3, "num_experts": 2, "mtp_num_layers": 1}
    words = [f"{key}={value}" for key, value in changes.items()]
    durax_says("resize", teacher, "--out", tmp_path / "student", *words)
    own = changes | {"load_parameters_path": tmp_path / "student", "teacher_path": teacher}
    own |= {"loss_factory": "optax:softmax_cross_entropy_with_integer_labels"}
    straight = train(tmp_path, run_name="straight", **own)
    assert read_lines(f"{straight}/metrics.jsonl")[0]["learning/distill_loss"] < 1e-6
    train(tmp_path, 3, run_name="resumed", **own)
    assert losses(train(tmp_path, run_name="resumed", **own)) == losses(straight)
    run_job("train", *tiny_arguments(tmp_path, run_name="two", **own))
    assert losses(tmp_path / "two") == pytest.approx(losses(straight), rel=1e-4)
