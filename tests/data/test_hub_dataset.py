"""hf_path through the real datasets and huggingface_hub, against a stand-in for the Hub."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import pytest
from huggingface_hub import constants

from durax import storage
from tests.data.corpora import json_lines, write
from tests.data.reading import assert_reads, refusal, rows, summary

datasets = pytest.importorskip("datasets")

COMMIT = "c" * 40
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/c4-train.*.json}
  - {split: validation, path: [en/c4-validation.*.json]}
- config_name: de
  data_files: multilingual/**/c4-de.json
---
# Words
"""
NAMES = {
    "org/c4": [
        "en/c4-train.00000-of-00002.json",
        "en/c4-train.00001-of-00002.json",
        "en/c4-validation.00000-of-00001.json",
        "en.noclean/c4-train.00000-of-00001.json",
        "multilingual/c4-de.json",
    ],
}
# Each file's one document is its name.
REPOSITORIES = {repo: {name: json_lines([name]) for name in NAMES[repo]} for repo in NAMES}
REPOSITORIES["org/c4"]["README.md"] = CARD.encode()


def tree(files, folder, is_recursive):
    entries = {}
    for file, content in files.items():
        parts, oid = file.split("/"), hashlib.sha1(content).hexdigest()
        for depth in range(1, len(parts) + 1):
            path, parent = "/".join(parts[:depth]), "/".join(parts[: depth - 1])
            if parent == folder or (
                is_recursive and f"/{parent}/".startswith(f"/{folder}".rstrip("/") + "/")
            ):
                kind = "file" if path == file else "directory"
                entries[path] = {"type": kind, "path": path, "size": len(content), "oid": oid}
    return list(entries.values())


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        address = urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(address.path).removeprefix("/api")
        kind, org, name, action, _, inside = [*path.split("/", 6)[1:], "", "", "", ""][:6]
        files = REPOSITORIES.get(f"{org}/{name}") if kind == "datasets" else None
        if files is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if action == "resolve" and inside in files:
            if self.command == "GET":
                self.server.downloads.append(inside)
            etag = f'"{hashlib.sha1(files[inside]).hexdigest()}"'
            return self.reply(200, files[inside], {"ETag": etag, "X-Repo-Commit": COMMIT})
        if action == "tree" and (
            found := tree(files, inside, "recursive=t" in address.query.lower())
        ):
            return self.reply(200, json.dumps(found).encode(), {})
        if action in ("resolve", "tree"):
            return self.reply(
                404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            )
        siblings = [{"rfilename": file} for file in files]
        facts = {"id": f"{org}/{name}", "sha": COMMIT, "siblings": siblings}
        return self.reply(200, json.dumps(facts).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.downloads = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("settings", "files", "numbers"),
    [
        ({"hf_name": "en"}, "", [0, 1]),
        ({"hf_data_dir": "en"}, "", [0, 1]),
        ({"hf_name": "en", "train_split": "validation"}, "", [2]),
        ({"hf_name": "de"}, "", [4]),
        ({}, "en*/*00000-of-00001.json", [3, 2]),
        ({"hf_data_dir": "en"}, "*.00001-of-*", [1]),
    ],
)
def test_only_the_chosen_files_are_downloaded_and_read(tmp_path, hub, settings, files, numbers):
    names = [NAMES["org/c4"][number] for number in numbers]
    for _ in range(2):
        assert_reads(tmp_path, files, names, hf_path="org/c4", **settings)
    assert sorted(name for name in hub.downloads if name != "README.md") == sorted(names)


def test_the_held_out_split_is_kept_apart(tmp_path, hub):
    named = {"hf_path": "org/c4", "hf_name": "en"}
    assert "eval" not in summary(tmp_path, "", **named)
    lines = summary(tmp_path, "", **named, hf_eval_split="validation")
    assert "train c4: 2 files" in lines and "eval c4: 1 file" in lines
    assert "is held out" in refusal(tmp_path, "", **named, hf_eval_split="train")


@pytest.mark.parametrize(
    "names",
    [
        ["train/a.jsonl", "train/unit_test_code.jsonl", "test/train-00000-of-00001.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/train_sft-00000-of-00001.jsonl", "train.jsonl"],
        ["en/my_train.jsonl", "en/metadata.json", "en/dev.jsonl", "en/latest.jsonl"],
        ["a.jsonl", "b/state.json", "notes.txt"],
    ],
    ids=["by folder", "by shard", "by name", "no splits"],
)
def test_the_splits_of_a_folder_are_those_of_datasets(tmp_path, hub, names):
    for name in names:
        write((tmp_path / "clone" / name).with_suffix(".jsonl"), [name]).rename(
            tmp_path / "clone" / name
        )
    theirs = datasets.load_dataset(str(tmp_path / "clone"), cache_dir=str(tmp_path / "cache"))
    for split, table in theirs.items():
        ours = rows(tmp_path, "", hf_path=tmp_path / "clone", train_split=split)
        assert sorted(row["text"] for row in ours) == sorted(table["text"])


def test_a_loaders_name_means_local_files(tmp_path):
    write(tmp_path / "en/train.jsonl", ["local"])
    loader = {"hf_path": "json", "hf_data_dir": tmp_path / "en"}
    assert_reads(tmp_path, "train*", ["local"], **loader)
    assert "Name the data with train_files" in refusal(tmp_path, "", **loader)


def test_a_restart_needs_no_hub(tmp_path, hub):
    before = rows(tmp_path, "", hf_path="org/c4", hf_name="en")
    hub.shutdown()
    hub.server_close()
    with storage.retry_limit(0.1):
        assert rows(tmp_path, "", hf_path="org/c4", hf_name="en") == before


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"hf_path": "org/none"}, "no such dataset"),
        ({}, "'en', 'de'.*Choose a subset with hf_name"),
        ({"hf_name": "fr"}, "'en', 'de'"),
        ({"hf_name": "en", "train_split": "test"}, "no such split, only: train, validation"),
        ({"hf_data_dir": "fr"}, "a folder with hf_data_dir"),
    ],
)
def test_a_wrong_name_gets_the_choices(tmp_path, hub, settings, expected):
    assert re.search(expected, refusal(tmp_path, "", **{"hf_path": "org/c4"} | settings))
