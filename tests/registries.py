"""Real checkpoints of a few numbers, and both registries on loopback."""

import email.parser
import functools
import http.server
import importlib
import json
import os
import re
import tempfile
import threading
import time
import types
import uuid

import jax.numpy as jnp
import pytest

from durax.callback import Status
from durax.checkpoint.checkpointer import Checkpointer
from durax.convert import registry
from durax.convert.registry.upload import Upload
from durax.logging import EventLog, read_events
from tests.helpers import tiny_config


class Run:
    """One attempt at a run: what the loop does with checkpoints, without a model."""

    def __init__(self, folder, state=None, **settings):
        self.config = config = tiny_config(folder, **{"eval_interval": 1} | settings)
        self.events = EventLog(config.run_dir, config.run_name, config.logging, 0)
        self.checkpointer = Checkpointer(config, self.events.emit)
        self.registry = registry.open_registry(config.registry, config)
        self.upload = Upload(config, self.registry)
        if state:
            self.upload.load_state_dict(state)

    def __enter__(self):
        self.upload.on_fit_start(self, Status("training", 0, 100))
        return self

    def __exit__(self, *error):
        self.upload.close()
        self.checkpointer.close()
        self.events.close()

    def save(self, step, score=None, announce=True, reason="period"):
        metrics = {} if score is None else {"eval/avg_loss": score}
        state = {"params": {"w": jnp.full(4, step + (score or 0.0))}}
        self.checkpointer.save(step, state, {}, [reason], metrics, self.config)
        for info in self.checkpointer.wait():
            if announce:
                self.upload.on_checkpoint(self, Status("training", step, 100, checkpoint=info))

    def logged(self, event_type):
        return [e for e in read_events(self.config.run_dir) if e["event_type"] == event_type]

    def uploaded_steps(self):
        return sorted(int(tags["durax.step"]) for tags in self.registry.versions())


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length") or 0))

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def serve(handler):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


class ClearMLServer:
    """The calls that models need. Requests and replies must fit the SDK's own API schemas."""

    def __init__(self):
        import jwt

        claims = {"exp": time.time() + 86400, "api_version": "2.23"}
        self.token = jwt.encode(claims, "only the test server signs with this", "HS256")
        self.reset()
        self.api, self.files_url = serve(self._api_handler()), serve(self._file_handler())

    def reset(self):
        self.tables = {"models": {}, "projects": {}, "tasks": {}}
        self.files = {}
        self.faults = []  # each names a call that fails once: "upload", "models.create", ...

    def fails(self, call):
        if fails := call in self.faults:
            self.faults.remove(call)
        return fails

    def call(self, service, action, request):
        import jsonschema

        if (service, action) == ("auth", "login"):
            return {"token": self.token}
        module = importlib.import_module(f"clearml.backend_api.services.v2_23.{service}")
        name = action.title().replace("_", "")
        jsonschema.validate(request, getattr(module, f"{name}Request")._schema)
        reply = getattr(self, action)(self.tables[service], service, request)
        jsonschema.validate(reply, getattr(module, f"{name}Response")._schema)
        return reply

    def create(self, table, service, request):
        row = request | {"id": uuid.uuid4().hex}
        table[row["id"]] = row
        return {"id": row["id"]}

    def add_or_update_model(self, table, service, request):
        table[request["task"]].setdefault("models", []).append(request)
        return {"updated": 1}

    def get_by_id(self, table, service, request):
        return {"model": table[request["model"]]}

    def get_all(self, table, service, request):
        rows = [
            {key: row[key] for key in request.get("only_fields", row) if key in row}
            for row in table.values()
            if re.search(request.get("name", ""), row["name"])
            and row["id"] in request.get("id", table)
        ]
        size = request.get("page_size", len(rows))
        return {service: rows[request.get("page", 0) * size :][:size]}

    def _api_handler(server):
        class Api(Handler):
            def do_GET(self):
                call = self.path.partition("?")[0].rpartition("/")[2]
                request = json.loads(self.body() or "{}")
                signed_in = self.headers["Authorization"] == f"Bearer {server.token}"
                if not (signed_in or call == "auth.login"):
                    return self.answer(401, {})
                if server.fails(call):
                    return self.answer(500, {})
                data = server.call(*call.split("."), request)
                self.answer(500 if server.fails(f"reply to {call}") else 200, data)

            def answer(self, status, data):
                endpoint = {
                    "name": self.path,
                    "requested_version": "2.23",
                    "actual_version": "2.23",
                }
                meta = {"id": "1", "trx": "1", "endpoint": endpoint, "result_code": status}
                meta |= {"result_subcode": 0, "result_msg": self.responses[status][0]}
                self.reply(status, json.dumps({"meta": meta, "data": data}).encode())

            do_POST = do_GET

        return Api

    def _file_handler(server):
        class Files(Handler):
            def do_POST(self):
                header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
                form = email.parser.BytesParser().parsebytes(header + self.body())
                if self.headers["Authorization"] != f"Bearer {server.token}":
                    return self.reply(401, b"")
                if server.fails("upload"):
                    return self.reply(500, b"the disk is full")
                for part in form.get_payload():
                    server.files[part.get_filename().lstrip("/")] = part.get_payload(decode=True)
                self.reply(200, b"[]")

            def do_GET(self):
                content = server.files.get(self.path.lstrip("/"))
                self.reply(200 if content else 404, content or b"")

            do_HEAD = do_GET

        return Files


@functools.cache
def _clearml():
    """One for the whole process, whose settings stay, since the SDK reads them only once."""
    server, home = ClearMLServer(), tempfile.TemporaryDirectory()
    os.environ.pop("CLEARML_AUTH_TOKEN", None)
    os.environ.update(
        CLEARML_CONFIG_FILE=os.devnull,
        CLEARML_API_HOST=server.api,
        CLEARML_WEB_HOST=server.api,
        CLEARML_FILES_HOST=server.files_url,
        CLEARML_API_ACCESS_KEY="key",
        CLEARML_API_SECRET_KEY="secret",
        CLEARML_CACHE_DIR=home.name,
    )
    return types.SimpleNamespace(server=server, home=home)


@pytest.fixture
def clearml_server():
    if not importlib.util.find_spec("clearml"):
        pytest.skip("needs the clearml extra")
    server = _clearml().server
    server.reset()
    return server


@pytest.fixture(scope="session")
def _empty_mlflow_database(tmp_path_factory):
    if not importlib.util.find_spec("mlflow"):
        pytest.skip("needs the mlflow extra")
    database = tmp_path_factory.mktemp("mlflow") / "registry.db"
    config = tiny_config(database.parent, registry_uri=f"sqlite:///{database}")
    registry.open_registry("mlflow", config).versions()
    return database.read_bytes()


@pytest.fixture
def mlflow_database(tmp_path, _empty_mlflow_database, monkeypatch):
    """The embedded registry of `tmp_path`, without the seconds that making its tables takes."""
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    database = tmp_path / "mlflow/registry.db"
    database.parent.mkdir()
    database.write_bytes(_empty_mlflow_database)
    return database
