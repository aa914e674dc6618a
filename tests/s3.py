"""s3:// on moto's server or on MinIO, for this process and the commands it starts.

The clients find one endpoint in a profile: a proxy, which strikes requests as in `tests.gcs`.
Only MinIO checks signatures.
"""

import atexit
import contextlib
import functools
import http.client
import http.server
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid

import pytest

from tests.gcs import Request
from tests.helpers import free_port

KEY, SECRET = "made-up-key", "made-up-secret"
_ERRORS = {
    "refuse": (503, "ServiceUnavailable"),
    "throttle": (503, "SlowDown"),
    "forbid": (403, "AccessDenied"),
}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        request = Request(time.monotonic(), self.command, self.path, len(body), self.headers)
        self.server.requests.append(request)
        fault = self.server.fault(request) or None
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            # Like S3's own errors, this repeats a part of the credentials.
            reply = f"<Error><Code>{code}</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId></Error>"
            return self.reply(status, [("Content-Length", len(reply))], reply.encode())
        if fault == "stall":
            self.rfile.read()  # until the client leaves
        else:
            port = minio() if self.path.startswith("/minio-") else moto()
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                server.request(self.command, self.path, body, self.headers)
                reply = server.getresponse()
                content = reply.read()
            if fault != "hang up":
                return self.reply(reply.status, reply.getheaders(), content)
        self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() == "transfer-encoding":
                name, value = "Content-Length", len(content)
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        self.reset()
        super().__init__(("127.0.0.1", 0), Handler)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients may leave mid-reply
            super().handle_error(request, client_address)

    def reset(self):
        self.requests = []
        self.fault = lambda request: None


@functools.cache
def scratch():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="durax-s3-"), True)
    return folder


@functools.cache
def proxy():
    """One for the whole process, whose settings stay, since the clients read them only once."""
    server = Proxy()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with open(f"{scratch()}/config", "w") as config:
        print("[profile lab]", "region = eu-north-1", sep="\n", file=config)
        print(f"endpoint_url = http://127.0.0.1:{server.server_port}", file=config)
    with open(f"{scratch()}/credentials", "w") as keys:
        print(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}", file=keys)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_PROFILE="lab",
        AWS_CONFIG_FILE=config.name,
        AWS_SHARED_CREDENTIALS_FILE=keys.name,
        AWS_EC2_METADATA_DISABLED="true",
    )
    return server


@functools.cache
def moto():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, create_backend_app("s3"))  # one request at a time
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.port


@functools.cache
def minio():
    port = free_port()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    settings["MINIO_SITE_REGION"] = "us-west-2"  # not the profile's, so the clients are redirected
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{scratch()}/minio"]
    process = subprocess.Popen(command, env=os.environ | settings)
    atexit.register(process.kill)
    while process.poll() is None:
        server = http.client.HTTPConnection("127.0.0.1", port)
        with contextlib.suppress(ConnectionError), contextlib.closing(server):
            server.request("GET", "/minio/health/cluster")
            if server.getresponse().status == 200:
                return port
        time.sleep(0.1)
    raise RuntimeError("MinIO did not start")


@functools.cache
def client():
    """One that is independent of Durax's."""
    import boto3

    proxy()
    return boto3.Session().client("s3", region_name="us-west-2")


def new_bucket(server):
    """On "moto" or "minio"."""
    {"moto": moto, "minio": minio}[server]()
    name = f"{server}-{uuid.uuid4().hex[:12]}"
    place = {"LocationConstraint": "us-west-2"}
    client().create_bucket(Bucket=name, CreateBucketConfiguration=place)
    return f"s3://{name}"


@pytest.fixture
def moto_bucket():
    pytest.importorskip("moto")
    yield new_bucket("moto")
    proxy().reset()


@pytest.fixture
def minio_bucket():
    if not shutil.which("minio"):
        pytest.skip("needs MinIO")
    yield new_bucket("minio")
    proxy().reset()
