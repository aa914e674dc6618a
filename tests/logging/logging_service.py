"""Cloud Logging's write call on loopback, for Google's real client to talk to."""

import http.server
import json
import threading

import pytest


class LoggingService(http.server.ThreadingHTTPServer):
    """Answers with the next of `statuses`, and then with `status`, whenever `answering` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"127.0.0.1:{self.server_port}"
        self.statuses, self.status = [], 200
        self.answering = threading.Event()
        self.answering.set()
        self.requests = []  # (path, body), whatever the answer was
        self.entries = []  # those that were accepted

    @property
    def payloads(self):
        return [entry["jsonPayload"] for entry in self.entries]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(content, parse_constant=_refuse)
        service = self.server
        service.requests.append((self.path, body))
        service.answering.wait()
        status = service.statuses.pop(0) if service.statuses else service.status
        if status == 200:
            service.entries += body["entries"]
        reply = json.dumps({} if status == 200 else {"error": {"message": "refused"}}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


@pytest.fixture
def service():
    pytest.importorskip("google.cloud.logging")
    with LoggingService() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()
