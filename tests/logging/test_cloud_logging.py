import datetime
import json
import subprocess
import sys

import numpy as np
import pytest

from durax.config import load_config
from durax.errors import ConfigError
from durax.logging import EventLog, batching, read_events
from tests.helpers import free_port
from tests.logging import logging_service
from tests.logging.waiting import wait_until

service = logging_service.service


def cloud_log(folder, endpoint, name="demo", process_index=0, **settings):
    config = load_config(
        enable_checkpoint_cloud_logger=True, cloud_logging_endpoint=endpoint, **settings
    )
    return EventLog(str(folder), name, config.logging, process_index)


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr(batching, "FLUSH_SECONDS", 0.6)


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path):
    """No credentials, a patient flush, and no metadata host but a closed port on loopback."""
    monkeypatch.setattr(batching, "FLUSH_SECONDS", 60)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT", raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "gcloud"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    # google-auth reads that variable when it is imported, which another test may have done.
    metadata = pytest.importorskip("google.auth.compute_engine._metadata")
    monkeypatch.setattr(metadata, "_NO_GCE_CHECK", True)
    for name in ("HOST", "ROOT", "IP"):
        monkeypatch.setenv(f"GCE_METADATA_{name}", f"127.0.0.1:{free_port()}")


def test_entries_are_the_files_events_under_the_goodput_log(service, tmp_path):
    events = cloud_log(tmp_path, service.endpoint, "my run/é", cloud_logging_project="lab")
    events.emit("save", 3, reasons=("period",), loss=np.float32("nan"), size=np.int64(7))
    events.close()

    ((path, request),) = service.requests
    assert path.startswith("/v2/entries:write")
    assert request["logName"] == "projects/lab/logs/goodput_my_run__"
    assert service.payloads == read_events(str(tmp_path))
    (entry,) = service.entries
    assert entry["severity"] == "INFO"
    assert (entry["jsonPayload"]["loss"], entry["jsonPayload"]["size"]) == (None, 7)
    moment = datetime.datetime.fromisoformat(entry["timestamp"]).timestamp()
    assert moment == pytest.approx(entry["jsonPayload"]["time"], abs=1e-5)


def test_a_slow_service_holds_up_no_emit_and_gets_batches_in_order(service, tmp_path):
    service.answering.clear()
    events = cloud_log(tmp_path, service.endpoint)
    events.emit("commit", 0)
    wait_until(lambda: service.requests)
    for step in range(1, 101):
        events.emit("commit", step)
    assert len(service.requests) == 1 and not service.entries

    service.answering.set()
    events.close()
    assert [payload["step"] for payload in service.payloads] == list(range(101))
    assert [len(body["entries"]) for _, body in service.requests] == [1, 32, 32, 32, 4]
    assert len({entry["insertId"] for entry in service.entries}) == 101


def test_a_retry_repeats_the_ids_and_timestamps_and_warns_once(service, tmp_path, caplog):
    service.statuses = [429, 503, 429]
    events = cloud_log(tmp_path, service.endpoint)
    events.emit("save", 1)
    events.close()

    assert len(service.requests) == 4
    assert all(body["entries"] == service.entries for _, body in service.requests)
    assert service.entries[0]["insertId"] and service.entries[0]["timestamp"]
    (warning,) = caplog.messages
    assert "Cloud Logging: 503" in warning and "Trying again" in warning


def test_a_refusal_that_will_not_pass_is_not_retried(service, tmp_path, caplog):
    service.statuses = [403]
    events = cloud_log(tmp_path, service.endpoint)
    for step in (1, 2):
        events.emit("save", step)
        events.flush()
    events.close()
    assert len(service.requests) == 2
    assert [payload["step"] for payload in service.payloads] == [2]
    (warning,) = caplog.messages
    assert "403" in warning


@pytest.mark.parametrize("trouble", ["dead", "silent", "rate-limiting"])
def test_close_gives_up_at_the_deadline_with_one_warning_and_a_whole_file(
    service, tmp_path, caplog, short_deadline, trouble
):
    service.status = 429
    if trouble == "silent":
        service.answering.clear()
    endpoint = f"127.0.0.1:{free_port()}" if trouble == "dead" else service.endpoint
    events = cloud_log(tmp_path, endpoint)
    for step in range(50):
        events.emit("commit", step)
    events.flush()
    events.close()

    (warning,) = caplog.messages
    assert warning.startswith("could not write to Cloud Logging")
    assert not service.entries
    assert len(read_events(str(tmp_path))) == 50


def test_a_long_cause_is_cut_to_fit_an_entry_and_stays_whole_in_the_file(service, tmp_path):
    events = cloud_log(tmp_path, service.endpoint)
    events.emit("save_failed", 1, cause="\N{FIRE}" * 300_000)
    events.close()
    assert len(json.dumps(service.entries[0])) < 256 * 1024
    assert len(read_events(str(tmp_path))[0]["cause"]) == 300_000


def test_only_the_first_process_sends(service, tmp_path):
    events = cloud_log(tmp_path, service.endpoint, process_index=1)
    events.emit("save", 1)
    events.close()
    assert not service.requests and not list(tmp_path.iterdir())


def test_a_program_that_never_closes_the_log_still_sends_it(service, tmp_path):
    service.statuses = [503]
    program = (
        "import sys; from durax.config import load_config; from durax.logging import EventLog;"
        "config = load_config(enable_checkpoint_cloud_logger=True,"
        " cloud_logging_endpoint=sys.argv[1]);"
        "EventLog('.', 'demo', config.logging, 0).emit('run_end', 9)"
    )
    subprocess.run([sys.executable, "-c", program, service.endpoint], cwd=tmp_path, check=True)
    assert [payload["step"] for payload in service.payloads] == [9]


@pytest.mark.parametrize("process_index", [0, 1])
def test_missing_credentials_are_reported_at_start_up(service, tmp_path, process_index):
    with pytest.raises(ConfigError, match="gcloud auth application-default login"):
        cloud_log(tmp_path, "", process_index=process_index)


def test_credentials_without_a_project_ask_for_one(service, tmp_path, monkeypatch):
    user = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "made-up")
    (tmp_path / "user.json").write_text(json.dumps(user | {"type": "authorized_user"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "user.json"))
    with pytest.raises(ConfigError, match="set cloud_logging_project"):
        cloud_log(tmp_path, "")


@pytest.mark.parametrize("endpoint", ["ftp://localhost", "localhost:port", "http://", "[::1"])
def test_a_malformed_endpoint_is_named(service, tmp_path, endpoint):
    with pytest.raises(ConfigError, match="cloud_logging_endpoint="):
        cloud_log(tmp_path, endpoint)
