"""A receiver of alerts on loopback."""

import http.server
import json
import threading

import pytest

SECRET = "hunter2"


class Webhook(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"json://127.0.0.1:{self.server_port}/{SECRET}"
        self.messages, self.refusals = [], 0

    def titles(self):
        return [message["title"] for message in self.messages]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_refused, self.server.refusals = self.server.refusals > 0, self.server.refusals - 1
        if not is_refused:
            self.server.messages.append(message)
        self.send_response(503 if is_refused else 200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def webhook(monkeypatch):
    """DURAX_ALERTS names it, also in the processes that the test starts."""
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("DURAX_ALERTS", server.address)
        yield server
        server.shutdown()
