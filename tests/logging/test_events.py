import json
import logging
import time

import pytest

from durax.config import load_config
from durax.errors import InputError
from durax.logging import EventLog, read_events


def event_log(folder, **settings):
    return EventLog(str(folder), "100% demo", load_config(**settings).logging, 0)


def test_an_event_is_on_disk_at_once_with_the_common_fields(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    events, before = event_log(tmp_path), time.time()
    events.emit("delete", 4, cause="old")
    (event,) = read_events(str(tmp_path))
    events.close()
    assert before <= event.pop("time") <= time.time()
    assert event == {
        "event_type": "delete",
        "step": 4,
        "job_name": "100% demo",
        "directory": str(tmp_path),
        "process_index": 0,
        "cause": "old",
        "format_version": 1,
    }
    assert not caplog.messages


def test_the_standard_logger_gives_each_event_as_one_json_line(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    events = event_log(tmp_path, enable_checkpoint_standard_logger=True)
    events.emit("save_failed", 4, cause="two\nlines %s")
    events.close()
    (line,) = caplog.messages
    assert "\n" not in line
    assert [json.loads(line)] == read_events(str(tmp_path))


@pytest.mark.parametrize("has_handlers", [True, False])
def test_the_standard_logger_shows_however_logging_is_set_up(
    tmp_path, caplog, capsys, monkeypatch, has_handlers
):
    monkeypatch.setattr(logging.getLogger("durax"), "level", logging.WARNING)
    monkeypatch.setattr(logging.getLogger("durax"), "propagate", has_handlers)
    events = event_log(tmp_path, enable_checkpoint_standard_logger=True)
    events.emit("save", 4)
    events.close()
    lines = caplog.messages + capsys.readouterr().err.splitlines()
    assert [json.loads(line) for line in lines] == read_events(str(tmp_path))


def test_no_password_reaches_an_event(tmp_path, caplog):
    events, uri = event_log(tmp_path, enable_checkpoint_standard_logger=True), "mysql://me:{}@db/x"
    secret = uri.format("hunter2")
    events.emit("upload_failed", 1, cause=OSError(secret), changes={"key": {"old": [secret]}})
    events.close()
    for text in (tmp_path / "events.jsonl").read_text(), caplog.text:
        assert text.count(uri.format("***")) == 2 and "hunter2" not in text


def test_a_file_that_cannot_be_written_warns_once_and_spares_the_other_sinks(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "events.jsonl").mkdir()
    events = event_log(tmp_path, enable_checkpoint_standard_logger=True)
    events.emit("save_failed", 1)
    events.emit("run_end", 1)
    events.close()
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO", "INFO"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"event_type": "save", "format_version": 2}\n')
    with pytest.raises(InputError, match=r"events\.jsonl has format version 2.*Upgrade"):
        read_events(str(tmp_path))
