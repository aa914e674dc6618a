import os
import traceback

import pytest

from durax import storage
from durax.checkpoint.reading import open_checkpoint
from durax.convert import registry
from durax.convert.registry.mlflow import MLflow
from durax.errors import InputError, RetryableError
from tests.helpers import free_port, tiny_config
from tests.registries import Run


def client_of(database):
    import mlflow

    return mlflow.MlflowClient(f"sqlite:///{database}", f"sqlite:///{database}")


def test_mlflow_sees_the_config_step_metrics_and_tags(mlflow_database, tmp_path):
    with Run(tmp_path, registry="mlflow", registry_tag_versioning=True, learning_rate=0.5) as run:
        run.save(7, 1.25)
    client = client_of(mlflow_database)
    version = client.get_model_version("default", "1")
    assert (version.tags["version"], version.tags["durax.step"]) == ("v1.0", "7")
    (metric,) = client.get_metric_history(version.run_id, "eval/avg_loss")
    assert (metric.step, metric.value) == (7, 1.25)
    logged = client.get_run(version.run_id)
    assert (logged.data.params["learning_rate"], logged.info.status) == ("0.5", "FINISHED")


def test_every_form_of_address(mlflow_database, tmp_path):
    with Run(tmp_path, registry="mlflow", registry_tag_versioning=True) as run:
        for step in (10, 20, 30):
            run.save(step, 100.0 - step)
    client_of(mlflow_database).set_registered_model_alias("default", "champion", "1")
    reader = tiny_config(tmp_path)  # a run that only reads sets no `registry`
    for suffix, step in {"/2": 20, "/latest": 30, "/v1.1": 20, "@champion": 10}.items():
        folder = registry.download(f"models:/default{suffix}", reader)
        assert open_checkpoint(folder).info.step == step
    for address in ("models:/default/4", "models:/other/1", "models:/default@x", "models:/x@x"):
        with pytest.raises(InputError, match=f"{address} is not in the registry"):
            registry.download(address, reader)
    for address in ("models:/default", "models://default/1", "models:/default/best"):
        with pytest.raises(InputError, match="should have the form"):
            registry.download(address, reader)


def test_the_embedded_registry_stays_in_the_output_folder(mlflow_database, tmp_path, monkeypatch):
    (working_folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(working_folder)
    output = tmp_path / "my runs? 100% é"
    with Run(output, registry="mlflow") as run:
        run.save(1, 1.0)
    assert registry.download("models:/default/1", run.config).startswith(f"{output}/mlflow/")
    assert (output / "mlflow/registry.db").is_file()
    assert os.listdir(working_folder) == []
    assert sorted(os.listdir(tmp_path)) == ["here", "mlflow", output.name]


def test_reading_makes_no_registry(mlflow_database, tmp_path):
    with pytest.raises(InputError, match="there is no registry at"):
        registry.download("models:/name/1", tiny_config(tmp_path / "elsewhere"))
    assert not (tmp_path / "elsewhere").exists()


def test_a_server_that_is_down_is_reported_without_its_password(
    mlflow_database, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    with storage.retry_limit(0.3), Run(tmp_path, registry="mlflow") as run:
        run.save(1, 1.0)
    failures = run.logged("upload_failed")
    assert [event["will_retry"] for event in failures[:2]] == [True, False]
    assert "Connection refused" in failures[0]["cause"]
    with pytest.raises(RetryableError, match="could not download models:/default/1") as caught:
        registry.download("models:/default/1", run.config)
    assert "me:***@" in str(caught.value)
    assert "hunter2" not in f"{failures} {caplog.text} {traceback.format_exception(caught.value)}"


def test_a_mistyped_scheme_is_no_fault_that_a_restart_may_mend(
    mlflow_database, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "htp://me:hunter2@127.0.0.1")
    with pytest.raises(InputError, match=r"registry_uri=htp://me:\*+@127\.0\.0\.1") as caught:
        registry.download("models:/name/1", tiny_config(tmp_path))
    assert "hunter2" not in str(caught.value)


def test_a_version_tag_that_two_versions_share_is_refused(mlflow_database, tmp_path):
    with Run(tmp_path, registry="mlflow", registry_tags=["version=v1.0"]) as run:
        run.save(1, 2.0)
        run.save(2, 1.0)
    with pytest.raises(InputError, match=r"several versions .* or models:/default/\d"):
        registry.download("models:/default/v1.0", run.config)


def test_uploads_go_on_after_their_experiment_was_deleted(mlflow_database, tmp_path):
    client = client_of(mlflow_database)
    client.delete_experiment(client.create_experiment("default"))
    with Run(tmp_path, registry="mlflow") as run:
        run.save(1, 2.0)
        run.save(2, 1.0)
    assert run.uploaded_steps() == [1, 2]
    assert len(client.search_runs([client.get_experiment_by_name("default-2").experiment_id])) == 2
    assert client.get_experiment_by_name("default").lifecycle_stage == "deleted"


@pytest.mark.parametrize(
    ("variable", "path"), [("", "/Shared/default"), ("/Users/me/llm", "/Users/me/llm")]
)
def test_on_databricks_the_experiment_is_a_path(
    variable, path, mlflow_database, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # where this client keeps files
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", variable)
    client = client_of(mlflow_database)
    monkeypatch.setattr(MLflow, "_client", client)
    with Run(tmp_path, registry="mlflow", registry_uri="databricks://profile") as run:
        run.save(1, 1.0)
    assert run.uploaded_steps() == [1]
    assert len(client.search_runs([client.get_experiment_by_name(path).experiment_id])) == 1
