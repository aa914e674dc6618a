"""gs:// on an emulator, for this process and the commands it starts.

The emulator ignores preconditions (ifGenerationMatch), so it can't show a race between writers.
"""

import contextlib
import functools
import http.server
import logging
import os
import re
import sys
import threading
import time
import typing
import urllib.parse
import uuid

import pytest


class Request(typing.NamedTuple):
    time: float
    method: str
    path: str
    size: int
    headers: typing.Any


class Emulator(http.server.ThreadingHTTPServer):
    """Records its requests, and does with each what `fault(request)` says, if anything.

    "refuse" gives a 503, "throttle" a 429, "stall" no answer at all, and "hang up" carries the
    request out but drops the answer.
    """

    request_queue_size = 512  # TensorStore opens many connections at once

    def __init__(self):
        from gcp_storage_emulator.exceptions import NotFound
        from gcp_storage_emulator.server import RequestHandler
        from gcp_storage_emulator.storage import Storage

        turn = threading.Lock()

        class Handler(RequestHandler):
            def handle_one_request(self):
                # One request at a time, but a connection that sends nothing holds up no other.
                self.rfile.peek(1)
                with turn:
                    super().handle_one_request()

            def parse_request(self):
                if not super().parse_request():
                    return False
                size = int(self.headers.get("Content-Length") or 0)
                request = Request(time.monotonic(), self.command, self.path, size, self.headers)
                self.server.requests.append(request)
                fault = self.server.fault(request)
                if fault == "hang up":
                    self.wfile = open(os.devnull, "wb")  # noqa: SIM115
                if fault not in ("refuse", "throttle", "stall"):
                    return True
                self.rfile.read(size)
                if fault == "stall":
                    self.server.stalled.append(self.request)
                else:
                    self.send_error(503 if fault == "refuse" else 429)
                return False

            def end_headers(self):
                # The real service sends this, and TensorStore can't rewrite an object without it.
                path = urllib.parse.urlsplit(self.path).path
                if self.command == "GET" and (found := re.search("/b/([^/]+)/o/(.+)", path)):
                    with contextlib.suppress(NotFound):
                        stored = self.storage.get_file_obj(found[1], urllib.parse.unquote(found[2]))
                        self.send_header("x-goog-generation", stored["generation"])
                super().end_headers()

        self.storage = Storage(use_memory_fs=True)
        self.stalled = []
        self.reset()
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, self.storage))

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients may leave mid-reply
            super().handle_error(request, client_address)

    def shutdown_request(self, request):
        if request not in self.stalled:
            super().shutdown_request(request)

    def reset(self):
        while self.stalled:
            self.stalled.pop().close()
        self.requests = []
        self.fault = lambda request: None


@functools.cache
def emulator():
    """One for the whole process, whose settings stay, since the clients read them only once."""
    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    server = Emulator()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host = f"127.0.0.1:{server.server_port}"
    os.environ.update(
        STORAGE_EMULATOR_HOST=f"http://{host}",
        TENSORSTORE_GCS_HTTP_URL=f"http://{host}",
        TENSORSTORE_GCS_BACKEND="gcs",
        GOOGLE_AUTH_TOKEN_FOR_TESTING="emulator",
        FSSPEC_GCS='{"token": "anon"}',
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GCSFS_NO_TELEMETRY="1",
        EPATH_USE_TF="0",
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=host,
        GCE_METADATA_ROOT=host,
        GCE_METADATA_IP=host,
        # Orbax's storage-control client has no emulator setting. Credentials that don't exist stop
        # it before it connects, also in a child process and on a machine that has real ones.
        GOOGLE_APPLICATION_CREDENTIALS=os.path.join(os.devnull, "none.json"),
    )
    import fsspec.config

    fsspec.config.set_conf_env(fsspec.config.conf)  # it reads FSSPEC_GCS when first imported
    return server


@pytest.fixture
def gcs_bucket():
    pytest.importorskip("gcp_storage_emulator")
    from gcp_storage_emulator.handlers import buckets

    server = emulator()
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    buckets.create_bucket(name, server.storage)
    yield f"gs://{name}"
    server.reset()
    server.storage.wipe()


def client_bucket(address):
    """The bucket in a client of its own, which is independent of Durax's."""
    from google.cloud.storage import Client

    return Client(project=None).bucket(address.removeprefix("gs://"))
