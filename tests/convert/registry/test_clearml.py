"""ClearML's real SDK, against a loopback server that follows its API schema."""

import io
import json
import random
import time
import types
import zipfile

import pytest
import yaml

from durax import storage
from durax.checkpoint.reading import open_checkpoint
from durax.convert import registry
from durax.convert.registry import clearml
from durax.errors import InputError, RetryableError
from tests.helpers import tiny_config
from tests.registries import Run


def test_the_sdks_model_has_the_config_step_metrics_tags_and_files(clearml_server, tmp_path):
    settings = {"registry_tags": ["baseline"], "registry_tag_versioning": True}
    with Run(tmp_path, registry="clearml", registry_uri=clearml_server.api, **settings) as run:
        run.save(7, 1.25)
    from clearml import Model

    model = Model(run.logged("upload")[0]["address"].removeprefix("clearml://"))
    assert {"baseline", "v1.0", "durax.step=7"} <= set(model.tags)
    assert json.loads(model.comment) == {"step": 7, "eval/avg_loss": 1.25}
    assert yaml.safe_load(model.config_text).items() >= run.config.values().items()
    assert clearml_server.tables["projects"][model.project]["name"] == "durax"
    assert open_checkpoint(model.get_local_copy()).info.step == 7


@pytest.mark.parametrize("task_from", ["", "program", "agent"])
@pytest.mark.parametrize("key", ["", "Lab (new)"])
def test_a_model_goes_to_the_users_project_and_joins_their_task(
    clearml_server, tmp_path, monkeypatch, task_from, key
):
    tables = clearml_server.tables
    for name in ("Lab new", "Of the task"):
        tables["projects"][name] = {"id": name, "name": name}
    task = tables["tasks"]["abc"] = {"id": "abc", "name": "mine", "project": "Of the task"}
    if task_from == "program":
        monkeypatch.setattr("clearml.Task.current_task", lambda: types.SimpleNamespace(id="abc"))
    elif task_from == "agent":
        monkeypatch.setenv("CLEARML_TASK_ID", "abc")
    with Run(tmp_path, registry="clearml", registry_project=key) as run:
        run.save(7, 1.25)
    (model,) = tables["models"].values()
    expected = key or ("Of the task" if task_from else "durax")
    assert tables["projects"][model["project"]]["name"] == expected
    assert model.get("task") == ("abc" if task_from else None)
    outputs = [(each["model"], each["type"], each["iteration"]) for each in task.get("models", [])]
    assert outputs == ([(model["id"], "output", 7)] if task_from else [])


@pytest.mark.parametrize(
    "fault", ["models.get_all", "upload", "models.create", "reply to models.create"]
)
def test_a_failed_upload_is_retried_and_makes_one_version(clearml_server, tmp_path, fault, caplog):
    clearml_server.faults = [fault]
    with Run(tmp_path, registry="clearml") as run:
        run.save(1, 1.0)
    assert [(event["step"], event["will_retry"]) for event in run.logged("upload_failed")] == [
        (1, True)
    ]
    assert "the upload of step 1 failed and will be tried again" in caplog.text
    (model,) = clearml_server.tables["models"].values()
    assert model["uri"].removeprefix(f"{clearml_server.files_url}/") in clearml_server.files


def test_an_upload_that_was_given_up_gets_another_turn_at_the_end(clearml_server, tmp_path):
    clearml_server.faults = ["upload"]
    with storage.retry_limit(0), Run(tmp_path, registry="clearml") as run:
        run.save(1, 1.0)
        deadline = time.monotonic() + 120
        while not run.logged("upload_failed") and time.monotonic() < deadline:
            time.sleep(0.05)
        assert run.uploaded_steps() == []
    assert run.uploaded_steps() == [1]


def test_versions_are_read_past_the_first_page(clearml_server, tmp_path, monkeypatch):
    monkeypatch.setattr(clearml, "PAGE_SIZE", 2)
    with Run(tmp_path, registry="clearml", registry_upload_mode="every-checkpoint") as run:
        for step in range(1, 6):
            run.save(step)
    assert run.uploaded_steps() == [1, 2, 3, 4, 5]


def test_what_cannot_be_downloaded_is_named(clearml_server, tmp_path):
    config = tiny_config(tmp_path)
    with pytest.raises(InputError, match="clearml://abc is not in the registry"):
        registry.download("clearml://abc", config)
    with pytest.raises(InputError, match="should have the form"):
        registry.download("clearml://", config)
    gone = {"id": "abc", "name": "model", "uri": f"{clearml_server.files_url}/gone.zip"}
    clearml_server.tables["models"]["abc"] = gone
    with pytest.raises(RetryableError, match=r"could not download clearml://abc: .*gone\.zip"):
        registry.download("clearml://abc", config)


def test_missing_credentials_say_how_to_sign_in(clearml_server, tmp_path, monkeypatch):
    monkeypatch.delenv("CLEARML_API_ACCESS_KEY")
    monkeypatch.delenv("CLEARML_API_SECRET_KEY")
    with pytest.raises(InputError, match="clearml-init"):
        registry.download("clearml://abc", tiny_config(tmp_path))


@pytest.mark.parametrize("request_bytes", [1, 100, -1])
def test_the_stream_is_a_zip_of_its_stated_length(request_bytes, tmp_path):
    files = {"empty": b"", "d/é": random.Random(0).randbytes(1000), "d/exact": bytes(range(128))}
    (tmp_path / "d").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    stream = clearml.ZippedFolder(str(tmp_path), {name: len(files[name]) for name in files})
    length = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    whole = b"".join(iter(lambda: stream.read(request_bytes), b""))
    assert len(whole) == length == stream.tell()
    with zipfile.ZipFile(io.BytesIO(whole)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files

    stream.seek(0)
    with pytest.raises(io.UnsupportedOperation):
        stream.read(1)
