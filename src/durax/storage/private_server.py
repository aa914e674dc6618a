"""An HTTP server for a job's own use. It answers only requests that carry its secret."""

import hmac
import http.server
import io
import socket
import socketserver
from collections.abc import Callable
from typing import IO

from durax import background
from durax.storage.retries import SECONDS_OF_SILENCE

Answer = Callable[[str], IO[bytes]]  # from a request's path; a LookupError if there is nothing


class PrivateServer(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, address: str, secret: str, answer: Answer) -> None:
        """Listens on a free port of this one address, until `close`."""
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, 0), _Handler)
        self.port, self.secret, self.answer = self.server_address[1], secret, answer
        background.submit("private server", self.serve_forever)

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """The client reports what has failed."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: PrivateServer
    timeout = SECONDS_OF_SILENCE

    def do_GET(self) -> None:
        given = self.headers.get("Authorization", "")
        if not hmac.compare_digest(given.encode(), self.server.secret.encode()):
            return self.send_error(403)
        try:
            content = self.server.answer(self.path)
        except LookupError:
            return self.send_error(404)
        with content:
            self.send_response(200)
            self.send_header("Content-Length", str(content.seek(0, io.SEEK_END)))
            self.end_headers()
            content.seek(0)
            while block := content.read(1 << 20):
                self.wfile.write(block)

    def log_message(self, format: str, *arguments: object) -> None:
        pass
