"""What holds for both registries."""

import os
import shutil
import signal
import threading
import time

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.callback import Status
from durax.checkpoint.reading import open_checkpoint
from durax.convert import registry
from durax.convert.registry import upload
from durax.convert.registry.interface import next_version_tag
from durax.errors import ConfigError, InputError
from durax.parallel import signals
from tests.helpers import tiny_config
from tests.registries import Run

EVERY = {"registry_upload_mode": "every-checkpoint"}


def downloaded_numbers(address, config):
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    template = {"params": {"w": jax.ShapeDtypeStruct((4,), np.float32, sharding=sharding)}}
    return (
        open_checkpoint(registry.download(address, config)).load(template)["params"]["w"].tolist()
    )


def steps_on_disk(run):
    return sorted(int(name) for name in os.listdir(f"{run.config.run_dir}/checkpoints"))


def block_uploads(run):
    """Uploads wait at the start of their copy until the returned event is set."""
    go_on, store = threading.Event(), run.registry.store
    run.registry.store = lambda *arguments: go_on.wait(300) and store(*arguments)
    return go_on


def test_an_upload_comes_back_whole_and_leaves_the_checkpoint(kind, tmp_path):
    name = 'it\'s "100%" (é)'
    tags = ["baseline", "data=c4=en"]
    with Run(tmp_path, registry=kind, registry_model_name=name, registry_tags=tags) as run:
        run.save(3, 0.5)
    (version,) = run.registry.versions()
    assert version.items() >= {"baseline": "", "data": "c4=en", "durax.score": "0.5"}.items()
    assert open_checkpoint(run.config.run_dir).info.step == 3
    (event,) = run.logged("upload")
    shutil.rmtree(run.config.run_dir)
    assert downloaded_numbers(event["address"], run.config) == [3.5] * 4


@pytest.mark.parametrize(("mode", "expected"), [("min", [1, 3]), ("max", [1, 2, 6])])
def test_only_a_new_best_is_uploaded(kind, tmp_path, mode, expected):
    with Run(tmp_path, registry=kind, monitor_mode=mode) as run:
        for step, score in enumerate([2.0, 3.0, 1.0, 1.0, None, 4.0], start=1):
            run.save(step, score)
    assert run.uploaded_steps() == expected


def test_the_best_survives_a_restart_and_binds_no_other_run(kind, tmp_path):
    with Run(tmp_path, registry=kind, max_num_checkpoints_to_keep=1) as first:
        first.save(1, 1.0)
        first.save(2, 2.0)
    assert steps_on_disk(first) == [1, 2]  # only-best keeps the best
    shutil.rmtree(f"{first.config.run_dir}/checkpoints/1")
    with Run(tmp_path, first.upload.state_dict(), registry=kind) as resumed:
        resumed.save(3, 1.5)
        resumed.save(4, 0.5)
    assert resumed.uploaded_steps() == [1, 4]
    shutil.rmtree(first.config.run_dir)
    with Run(tmp_path, registry=kind) as other:
        other.save(7, 9.0)
    assert other.uploaded_steps() == [1, 4, 7]


def test_a_restart_uploads_what_was_missed_and_nothing_twice(kind, tmp_path):
    with Run(tmp_path, registry=kind, **EVERY) as killed:
        killed.save(1)
        killed.save(2, announce=False)
    assert killed.uploaded_steps() == [1]
    for _ in range(2):
        with Run(tmp_path, registry=kind, **EVERY) as resumed:
            pass
        assert resumed.uploaded_steps() == [1, 2]


def test_an_autosave_is_not_uploaded(mlflow_database, tmp_path):
    with Run(tmp_path, registry="mlflow", **EVERY) as run:
        run.save(1, reason="autosave")
        run.save(2)
    assert run.uploaded_steps() == [2]


def test_version_tags_go_on_from_the_registrys_highest(kind, tmp_path):
    shared = {"registry": kind, "registry_model_name": "model", **EVERY}
    with Run(tmp_path, run_name="a", registry_tag_versioning=True, **shared) as first:
        first.save(1)
    with Run(tmp_path, run_name="b", registry_tags=["v1.8"], **shared) as by_hand:
        by_hand.save(2)
    with Run(tmp_path, run_name="c", registry_tag_versioning=True, **shared) as last:
        for step in (3, 4, 5):
            last.save(step)
    with Run(tmp_path, run_name="mod_l", registry=kind, registry_tag_versioning=True) as other:
        other.save(1, 1.0)
    tags = [event["version_tag"] for run in (first, last, other) for event in run.logged("upload")]
    assert tags == ["v1.0", "v1.9", "v1.10", "v1.11", "v1.0"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 200)), min_size=1))
def test_the_next_version_tag_compares_numbers(pairs):
    versions = [{"version": f"v{major}.{minor}", "v99": "", "x": "v99.9"} for major, minor in pairs]
    major, minor = max(pairs)
    assert next_version_tag(versions) == f"v{major}.{minor + 1}"


def test_retention_waits_for_uploads(kind, tmp_path):
    with Run(tmp_path, registry=kind, max_num_checkpoints_to_keep=1, **EVERY) as run:
        go_on = block_uploads(run)
        for step in (1, 2, 3):
            run.save(step)
        assert steps_on_disk(run) == [1, 2, 3]
        go_on.set()
    assert run.uploaded_steps() == [1, 2, 3]
    assert steps_on_disk(run) == [3]


def test_a_slow_registry_cannot_fill_the_disk(mlflow_database, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "MOST_HELD", 2)
    with Run(tmp_path, registry="mlflow", max_num_checkpoints_to_keep=1, **EVERY) as run:
        go_on = block_uploads(run)
        for step in (1, 2, 3, 4):
            run.save(step)
        assert steps_on_disk(run) == [1, 2, 4]
        go_on.set()
    assert run.uploaded_steps() == [1, 2, 4]
    assert [(e["step"], e["will_retry"]) for e in run.logged("upload_failed")] == [(3, False)]


def test_closing_sees_an_upload_that_ends_between_two_looks(mlflow_database, tmp_path):
    with Run(tmp_path, registry="mlflow") as run:
        # The release is slow, so a look times out before the news comes.
        run.checkpointer.hold = lambda step: lambda: time.sleep(0.3)
        go_on = block_uploads(run)
        run.save(1, 1.0)
        closing = threading.Thread(target=run.upload.close, daemon=True)
        closing.start()
        threading.Timer(0.3, go_on.set).start()
        closing.join(40)
        assert not closing.is_alive()
    assert run.uploaded_steps() == [1]


def test_a_preempted_run_leaves_a_hung_upload_to_the_next(mlflow_database, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "SECONDS_AFTER_SIGNAL", 0.1)
    with Run(tmp_path, registry="mlflow", max_num_checkpoints_to_keep=1) as run:
        block_uploads(run)
        run.save(1, 1.0)
        run.save(2)
        run.upload.on_fit_end(run, Status("stopped", 2, 100, reason="preempted"))
    assert "the run ended first" in run.logged("upload_failed")[0]["cause"]
    with Run(tmp_path, registry="mlflow", max_num_checkpoints_to_keep=1) as resumed:
        pass
    assert resumed.uploaded_steps() == [1]


def test_a_signal_after_the_fit_ends_the_wait_too(mlflow_database, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "SECONDS_AFTER_SIGNAL", 0.1)
    with signals.caught(), Run(tmp_path, registry="mlflow") as run:
        block_uploads(run)
        run.save(1, 1.0)
        signal.raise_signal(signal.SIGTERM)
    assert "the run ended first" in run.logged("upload_failed")[0]["cause"]


def test_clearml_gets_a_checkpoint_on_gcs_without_a_temporary_file(
    clearml_server, gcs_bucket, tmp_path, monkeypatch
):
    with Run(gcs_bucket, registry="clearml") as run:
        run.save(2, 0.25, announce=False)  # the save itself writes Orbax's small metadata there
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with Run(gcs_bucket, registry="clearml") as run:
        pass  # it uploads what the first left
    assert downloaded_numbers(run.logged("upload")[0]["address"], run.config) == [2.25] * 4


def test_mlflow_gets_a_checkpoint_on_gcs_one_file_at_a_time(
    mlflow_database, gcs_bucket, tmp_path, monkeypatch
):
    from mlflow import MlflowClient

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    copies, log_artifact = [], MlflowClient.log_artifact

    def count_copies(*arguments):
        copies.append(sum(path.is_file() for path in scratch.rglob("*")))
        log_artifact(*arguments)

    monkeypatch.setattr(MlflowClient, "log_artifact", count_copies)
    with Run(gcs_bucket, registry="mlflow", registry_uri=f"sqlite:///{mlflow_database}") as run:
        run.save(2, 0.25)
    assert len(copies) > 3 and set(copies) == {1}
    assert downloaded_numbers(run.logged("upload")[0]["address"], run.config) == [2.25] * 4


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for extra, address in (("mlflow", "models:/name/1"), ("clearml", "clearml://abc")):
        with pytest.raises(InputError, match=rf'pip install "\.\[{extra}\]"'):
            registry.download(address, tiny_config(tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_interval": -1}, "the best needs evaluations"),
        ({"registry_model_name": "team/model"}, "can't hold /"),
        ({"run_name": "12:30"}, "Set registry_model_name"),
        ({"registry_tags": ["a+b"]}, r"tag name `a\+b`"),
        ({"registry_tags": ["=1"]}, "tag name ``"),
        ({"registry_tags": ["durax.step=1"]}, "tag name `durax.step`"),
        ({"registry_uri": "host:5000"}, "give an address"),
        ({"registry": "clearml", "registry_uri": "host:8008"}, "give the API server"),
        ({"base_output_directory": "gs://bucket"}, "needs a disk"),
    ],
)
def test_settings_that_cannot_work_are_refused(mlflow_database, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        config = tiny_config(tmp_path, **{"registry": "mlflow", "eval_interval": 1} | settings)
        registry.open_registry(config.registry, config)
