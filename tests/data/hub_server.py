"""A stand-in for the Hugging Face Hub on loopback, which the real clients talk to."""

import hashlib
import http.server
import json
import threading
import time
import urllib.parse
from typing import NamedTuple

LFS_ENDINGS = (".parquet", ".bin")


class Request(NamedTuple):
    path: str
    status: int
    downloaded: str  # the file whose content was sent, if any
    size: int
    client: str  # its HF_HUB_USER_AGENT_ORIGIN
    time: float


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests = {}, []
        # Gives the headers of an HTTP 429 for a request's method and path, or None to serve it.
        self.limit = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, repository, files):
        """`repository` is `datasets/org/name` or `models/org/name`. Returns the new commit."""
        commits = self.commits.setdefault(repository, {})
        commit = hashlib.sha1(repr((repository, len(commits), files)).encode()).hexdigest()
        commits[commit] = next(reversed(commits.values()), {}) | files
        return commit

    def downloads(self, client=None):
        """Of files other than a data set's card."""
        files = (r.downloaded for r in self.requests if client in (None, r.client))
        return sorted(file for file in files if file not in ("", "README.md"))

    def go_down(self):
        self.shutdown()
        self.server_close()


def entry(path, content):
    oid = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    found = {"type": "file", "path": path, "size": len(content), "oid": oid}
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return found | ({"oid": oid[::-1], "lfs": lfs} if path.endswith(LFS_ENDINGS) else {})


def tree(files, folder, is_recursive):
    entries = {}
    for file, content in files.items():
        parts = file.split("/")
        for depth in range(1, len(parts) + 1):
            path, parent = "/".join(parts[:depth]), "/".join(parts[: depth - 1])
            is_below = f"/{parent}/".startswith(f"/{folder}".rstrip("/") + "/")
            if parent == folder or (is_recursive and is_below):
                directory = {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}
                entries[path] = entry(path, content) if path == file else directory
    return list(entries.values())


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        address = urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(address.path).removeprefix("/api")
        if (headers := self.server.limit(self.command, path)) is not None:
            return self.reply(429, b"{}", headers)
        if not path.startswith(("/datasets/", "/models/")):
            path = f"/models{path}"
        kind, org, name, action, revision, inside = [*path.split("/", 6)[1:], "", "", "", ""][:6]
        if name == "private":
            return self.reply(403, b"{}", {})
        commits = self.server.commits.get(f"{kind}/{org}/{name}")
        if commits is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit = next(reversed(commits)) if revision in ("", "main") else revision
        if commit not in commits:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files, headers = commits[commit], {"X-Repo-Commit": commit}
        if action == "resolve" and inside in files:
            etag = {"ETag": f'"{entry(inside, files[inside])["oid"]}"'}
            return self.reply(200, files[inside], headers | etag, inside)
        if action == "tree" and (found := tree(files, inside, "ive=t" in address.query.lower())):
            return self.reply(200, json.dumps(found).encode(), {})
        if action in ("resolve", "tree"):
            return self.reply(404, b"{}", headers | {"X-Error-Code": "EntryNotFound"})
        siblings = [{"rfilename": file} for file in files]
        facts = {"id": f"{org}/{name}", "sha": commit, "siblings": siblings}
        return self.reply(200, json.dumps(facts).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers, file=""):
        sent, file = (body, file) if self.command == "GET" else (b"", "")
        client = self.headers.get("User-Agent", "").partition("origin/")[2]
        self.server.requests.append(
            Request(self.path, status, file, len(sent), client, time.time())
        )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)

    def log_message(self, *_):
        pass
