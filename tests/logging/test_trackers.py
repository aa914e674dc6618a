import os
import struct
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest

import durax
from durax import background, storage
from durax.logging import batching, trackers
from durax.storage import objects
from durax.train.callbacks import built_in
from tests.helpers import losses, start_durax, tiny_arguments, tiny_config
from tests.trainers import AtStep, tiny_trainer, warnings_in


def curves(folder):
    """By the reader that TensorBoard's server uses."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    reader = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [
            (event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)
        ]
        for tag in reader.Tags()["tensors"]
    }


def wandb_records(file):
    """An offline run is a LevelDB log: blocks of 32 KiB, whose records may span several."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # whole, or a last part
            yield Record.FromString(pending)
            pending = b""


def report_steps(tracker, steps, loss):
    for step in steps:
        tracker.on_step_end(None, durax.Status("training", step, 9, metrics={"loss": loss}))
    tracker.on_fit_end(None, None)


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "FLUSH_SECONDS", 120)

    settings = {"enable_tensorboard": True, "steps": 8, "eval_interval": 2, "checkpoint_period": 4}
    with tiny_trainer(tmp_path, save_checkpoint_on_completion=False, **settings) as trainer:
        trainer.fit(steps=7)
    with tiny_trainer(tmp_path, learning_rate=0.01, **settings) as trainer:
        assert trainer.step == 4
        trainer.fit(steps=2)
        trainer.fit()
    found = curves(f"{trainer.run_dir}/tensorboard")
    assert found["learning/loss"] == list(losses(trainer.run_dir).items())
    assert [step for step, _ in found["eval/avg_loss"]] == [2, 4, 6, 8]
    decays = {tag: curve[0][1] for tag, curve in found.items() if "/weight_decay/" in tag}
    assert sorted(decays.values()) == pytest.approx([0, 0.1])
    for tag in decays:
        rates = found[tag.replace("weight_decay", "learning_rate", 1)]
        assert rates == found["learning/current_learning_rate"]


def test_tensorboard_gets_a_programs_own_metrics_at_their_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "FLUSH_SECONDS", 120)
    logs = AtStep(2, lambda trainer: trainer.log({"mine/a": 2}))
    with tiny_trainer(tmp_path, logs, enable_tensorboard=True) as trainer:
        trainer.log({"mine/a": 0})
        trainer.log({"mine/b": 1})
        trainer.fit()
    found = curves(f"{trainer.run_dir}/tensorboard")
    assert (found["mine/a"], found["mine/b"]) == ([(0, 0), (2, 2)], [(0, 1)])
    assert found["learning/loss"] == list(losses(trainer.run_dir).items())


def test_tensorboard_forgets_the_steps_that_a_rollback_undid(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "FLUSH_SECONDS", 120)
    tracker = trackers.TensorBoard(tiny_config(tmp_path))
    report_steps(tracker, [1, 2], loss=2)
    report_steps(tracker, [3, 4, 5], loss=69)
    report_steps(tracker, [3, 4], loss=1)
    tracker.close()
    assert curves(tmp_path / "default/tensorboard")["loss"] == [(1, 2), (2, 2), (3, 1), (4, 1)]


def test_tensorboard_in_a_bucket_starts_new_files_and_loses_nothing(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "BUCKET_FILE_BYTES", 200)
    monkeypatch.setattr(objects, "SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(batching, "FLUSH_SECONDS", 120)
    tracker = trackers.TensorBoard(tiny_config(bucket))
    for step in range(1, 10):
        report_steps(tracker, [step], loss=step)
    tracker.close()
    storage.copy(f"{bucket}/default/tensorboard", tmp_path)
    assert 1 < len(os.listdir(tmp_path)) < 9
    assert curves(tmp_path)["loss"] == [(step, step) for step in range(1, 10)]


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_broken_tracker_costs_one_warning(tmp_path, monkeypatch, caplog, fault):
    monkeypatch.setattr(batching, "FLUSH_SECONDS", 0.2)
    if fault == "hangs":
        monkeypatch.setattr(
            trackers.TensorBoard, "write", lambda *_, **__: threading.Event().wait()
        )
    else:
        (tmp_path / "default").mkdir()
        (tmp_path / "default/tensorboard").write_text("a file where the folder belongs")
    with tiny_trainer(tmp_path, enable_tensorboard=True) as trainer:
        assert trainer.fit().reason == "completed"
    assert ["TensorBoard" in warning.message for warning in warnings_in(caplog)] == [True]


def wandb_rows(records):
    return [
        {item.key or item.nested_key[0]: float(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]


@pytest.mark.slow
def test_wandb_offline_gets_every_step_under_one_id_across_a_resume(tmp_path):
    pytest.importorskip("wandb")
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    environment["WANDB_PROJECT"] = "overruled by the key"
    settings = {"enable_wandb": True, "wandb_project_name": "tests", "eval_interval": 3}
    for steps in (3, 6):
        arguments = tiny_arguments(tmp_path, steps=steps, **settings)
        process = start_durax("train", *arguments, env=environment)
        output, log = process.communicate(timeout=600)
        assert (process.returncode, output) == (0, ""), log
        assert "Weights & Biases" not in log
    files = sorted(tmp_path.glob("default/wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    runs = [(r.run.run_id, r.run.project, r.run.display_name) for r in records if r.HasField("run")]
    assert len(files) == 2
    assert set(runs) == {(runs[0][0], "tests", "default")}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0, 0]
    rows = wandb_rows(records)
    assert [(r["_step"], r["learning/loss"]) for r in rows] == [
        *losses(tmp_path / "default").items()
    ]
    assert [row["_step"] for row in rows if "eval/avg_loss" in row] == [3, 6]
    assert sum(name.startswith("learning/weight_decay/") for name in rows[0]) == 2


@pytest.mark.slow
def test_wandb_keeps_the_steps_after_a_rollback_and_takes_its_project_variable(tmp_path):
    pytest.importorskip("wandb")
    script = """
import durax
from durax.logging.trackers import WeightsAndBiases
tracker = WeightsAndBiases(durax.load_config(base_output_directory="."))
for step, loss in (1, 5), (2, 69), (3, 69), (2, 4), (3, 3), (3, 2), (4, 1):
    tracker.on_step_end(None, durax.Status("training", step, 9, metrics={"loss": loss}))
tracker.add(4, {"mine/value": 7})
tracker.close()
"""
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    environment |= {"WANDB_PROJECT": "mine"}
    command = [sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | environment, cwd=tmp_path, check=True, timeout=300)
    [file] = tmp_path.glob("default/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    rows = wandb_rows(records)
    expected = [(1, 5), (2, 69), (3, 69), (2, 4), (3, 3), (3, 2), (4, 1)]
    assert [(row["step"], row["loss"]) for row in rows] == expected
    assert [row["_step"] for row in rows] == [1, 2, 3, 4, 5, 6, 7] and rows[-1]["mine/value"] == 7
    assert {record.run.project for record in records if record.HasField("run")} == {"mine"}
    axes = [(r.metric.glob_name, r.metric.step_metric) for r in records if r.HasField("metric")]
    assert ("*", "step") in axes


def test_a_failing_wandb_is_not_waited_for(tmp_path, monkeypatch, caplog):
    def refuse(**settings):
        raise RuntimeError("no API key")

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=refuse, Settings=dict))
    monkeypatch.setattr(trackers.extras, "require", lambda *arguments: None)
    monkeypatch.setattr(trackers, "WANDB_FINISH_SECONDS", 1e6)
    tracker = trackers.WeightsAndBiases(tiny_config(tmp_path))
    tracker.on_step_end(None, durax.Status("training", 1, 9))
    background.submit("close", tracker.close).result(60)  # it doesn't wait for the deadline
    assert ["no API key" in warning.message for warning in warnings_in(caplog)] == [True]


def test_wandb_without_its_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(durax.InputError, match=r'enable_wandb needs .* "\.\[wandb\]"'):
        built_in(tiny_config(tmp_path, enable_wandb=True), 0)


@pytest.mark.filterwarnings("ignore:builtin type event_stats")
@pytest.mark.parametrize(("skip", "steps"), [(1, 2), (0, 100)])
def test_the_profiler_leaves_one_trace_that_jax_reads(tmp_path, skip, steps):
    from jax.profiler import ProfileData

    settings = {"skip_first_n_steps_for_profiler": skip, "profiler_steps": steps}
    with tiny_trainer(tmp_path, profiler="xplane", **settings) as trainer:
        trainer.fit(steps=2)
        trainer.fit()
        (trace,) = Path(trainer.run_dir).glob("tensorboard/plugins/profile/*/*.xplane.pb")
    planes = ProfileData.from_file(str(trace)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert "jit__update" in {dict(event.stats).get("hlo_module") for event in events}


def test_no_trackers_library_is_imported_before_the_first_step(tmp_path):
    pytest.importorskip("wandb")
    script = """
import sys, time, durax
from durax.train.callbacks import built_in
config = durax.load_config(enable_wandb=True, registry="mlflow")
for callback in built_in(config, 0):
    callback.on_fit_start(None, durax.Status("compiling", 0, 9))
time.sleep(0.2)
print([name for name in ("tensorboard", "wandb", "mlflow", "websockets") if name in sys.modules])
assert "apprise" not in sys.modules
"""
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True, cwd=tmp_path, timeout=300) == "[]\n"
