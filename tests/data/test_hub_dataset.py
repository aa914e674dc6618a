"""hf_path through the real huggingface_hub, against a stand-in for the Hub on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest
from huggingface_hub import constants

from durax.data.preparation import prepare_split
from durax.data.tokenizer import ByteTokenizer
from durax.errors import InputError
from tests.data.corpora import (
    assert_corpus_holds,
    byte_ids,
    files_config,
    json_lines,
    prepare,
    write,
)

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
    "org/plain": ["data/latest.jsonl", "data/test.jsonl", "plain.py"],
}
# Each file's one document is its name.
REPOSITORIES = {repo: {name: json_lines([name]) for name in NAMES[repo]} for repo in NAMES}
REPOSITORIES["org/c4"]["README.md"] = CARD.encode()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        kind, org, name, action, *rest = [*path.removeprefix("/api").split("/")[1:], "", "", ""]
        files = REPOSITORIES.get(f"{org}/{name}") if kind == "datasets" else None
        if files is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if action == "resolve":
            file = "/".join(filter(None, rest[1:]))
            if self.command == "GET":
                self.server.downloads.append(file)
            etag = f'"{hashlib.sha1(files[file]).hexdigest()}"'
            return self.reply(200, files[file], {"ETag": etag, "X-Repo-Commit": COMMIT})
        listing = [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
        ]
        facts = {
            "id": f"{org}/{name}",
            "sha": COMMIT,
            "siblings": [{"rfilename": f} for f in files],
        }
        return self.reply(200, json.dumps(listing if action == "tree" else facts).encode(), {})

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
        assert_corpus_holds(prepare(tmp_path, files, hf_path="org/c4", **settings), byte_ids(names))
    assert sorted(name for name in hub.downloads if name != "README.md") == sorted(names)


def test_the_held_out_split_is_kept_apart(tmp_path, hub):
    config = files_config(tmp_path, "", hf_path="org/c4", hf_name="en")
    assert prepare_split(config, "eval", ByteTokenizer({})) == []
    config = config.replace(hf_eval_split="validation")
    for split, names in ("eval", NAMES["org/c4"][2:3]), ("train", NAMES["org/c4"][:2]):
        assert_corpus_holds(*prepare_split(config, split, ByteTokenizer({})), byte_ids(names))


def test_files_named_after_no_split_are_for_training(tmp_path, hub):
    assert_corpus_holds(prepare(tmp_path, "", hf_path="org/plain"), byte_ids(["data/latest.jsonl"]))


def test_a_local_folder_needs_no_hub(tmp_path, hub):
    for name in "clone/en/train.jsonl", "clone/en/test.jsonl":
        write(tmp_path / name, [name])
    expected = byte_ids(["clone/en/train.jsonl"])
    assert_corpus_holds(prepare(tmp_path, "", hf_path=tmp_path / "clone"), expected)
    loader = {"hf_path": "json", "hf_data_dir": tmp_path / "clone/en"}
    assert_corpus_holds(prepare(tmp_path, "train*", **loader), expected)
    with pytest.raises(InputError, match=r"hf_data_dir=.*Name the data with train_files"):
        prepare(tmp_path, "", **loader)


def test_a_restart_needs_no_hub(tmp_path, hub):
    before = prepare(tmp_path, "", hf_path="org/c4", hf_name="en")
    hub.shutdown()
    hub.server_close()
    assert prepare(tmp_path, "", hf_path="org/c4", hf_name="en").identity() == before.identity()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"hf_path": "org/none"}, "no such dataset"),
        ({}, "choose one of its subsets with hf_name: en, de"),
        ({"hf_name": "fr"}, "no such subset, only: en, de"),
        ({"hf_name": "en", "train_split": "test"}, "no such split, only: train, validation"),
        ({"hf_data_dir": "fr"}, "hf_data_dir=fr.*no file of that split"),
    ],
)
def test_a_wrong_name_gets_the_choices(tmp_path, hub, settings, expected):
    with pytest.raises(InputError, match=expected):
        prepare(tmp_path, "", **{"hf_path": "org/c4"} | settings)
