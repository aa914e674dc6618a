"""A bucket with what gcsfuse needs and the emulator lacks: preconditions, and names ending in /.

`python -m tests.gcsfuse.bucket` serves it on PORT. It is meant for a network namespace of its own.
"""

import base64
import datetime
import http.server
import itertools
import json
import re
import sys
import threading
import typing
import urllib.parse

import google_crc32c

NAME, PORT = "bucket", 8000


class Stored(typing.NamedTuple):
    facts: dict
    content: bytes


class Refused(Exception):
    """With an HTTP status."""


class Bucket:
    def __init__(self):
        self.objects, self.uploads = {}, []
        self.generations = itertools.count(1)

    def require(self, name, conditions):
        facts = self.objects[name].facts if name in self.objects else {}
        for key in "Generation", "Metageneration":
            actual = facts.get(key.lower(), "0")
            if conditions.get(f"if{key}Match", actual) != actual:
                raise Refused(412)

    def get(self, name, conditions):
        stored = self.objects.get(name)
        if not stored or conditions.get("generation") not in (
            None,
            "0",
            stored.facts["generation"],
        ):
            raise Refused(404)
        self.require(name, conditions)
        return stored

    def put(self, name, content, metadata, conditions):
        self.require(name, conditions)
        facts = {
            "bucket": NAME,
            "name": name,
            "size": str(len(content)),
            "generation": str(next(self.generations)),
            "metageneration": "1",
            "updated": datetime.datetime.now(datetime.UTC).isoformat(),
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            "metadata": dict(metadata or {}),
        }
        self.objects[name] = Stored(facts, content)
        return facts

    def list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        items, folders = [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            first, slash, rest = name.removeprefix(prefix).partition("/")
            if delimiter and slash:
                folders.add(f"{prefix}{first}/")
                if rest or query.get("includeTrailingDelimiter") != "true":
                    continue
            items.append(self.objects[name].facts)
        return {"items": items, "prefixes": sorted(folders)}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    bucket, turn = Bucket(), threading.Lock()

    def respond(self):
        address = urllib.parse.urlsplit(self.path)
        query, body = dict(urllib.parse.parse_qsl(address.query)), self.read_body()
        self.status, self.extra_headers = 200, {}
        try:
            with self.turn:
                answer = self.answer(address.path, query, body)
        except Refused as refusal:
            self.status = refusal.args[0]
            answer = {"error": {"code": self.status}}
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(self.status)
        for header in (self.extra_headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def log_message(self, *arguments):
        pass

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while True:
            size = int(self.rfile.readline(), 16)
            chunks.append(self.rfile.read(size + 2)[:-2])
            if not size:
                return b"".join(chunks)

    def answer(self, path, query, body):
        if path.startswith("/upload/"):
            return self.upload(query, body)
        if path.startswith(f"/{NAME}/"):
            return self.download(urllib.parse.unquote(path.removeprefix(f"/{NAME}/")), query)
        # /storage/v1/b/BUCKET/o/NAME/ACTION/b/BUCKET/o/TARGET
        words = [urllib.parse.unquote(word) for word in path.split("/")[6:]]
        if not words:
            return self.bucket.list(query)
        if len(words) == 1:
            return self.use(words[0], query, body)
        if words[1] == "compose":
            order = json.loads(body)
            parts = (self.bucket.get(part["name"], part).content for part in order["sourceObjects"])
            metadata = order["destination"].get("metadata")
            return self.bucket.put(words[0], b"".join(parts), metadata, query)
        source = self.bucket.get(words[0], {"generation": query.get("sourceGeneration")})
        facts = self.bucket.put(words[-1], source.content, source.facts["metadata"], query)
        if words[1] == "moveTo":
            del self.bucket.objects[words[0]]
            return facts
        return {"done": True, "resource": facts}

    def use(self, name, query, body):
        facts = self.bucket.get(name, query).facts
        if self.command == "DELETE":
            del self.bucket.objects[name]
            self.status = 204
            return b""
        if self.command == "PATCH":
            facts["metadata"] |= json.loads(body).get("metadata") or {}
            facts["metageneration"] = str(int(facts["metageneration"]) + 1)
        return facts

    def download(self, name, query):
        facts, content = self.bucket.get(name, query)
        self.extra_headers["X-Goog-Generation"] = facts["generation"]
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            return content
        start = int(asked[1])
        part = content[start : int(asked[2] or len(content)) + 1]
        self.status = 206
        last = start + len(part) - 1
        self.extra_headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
        return part

    def upload(self, query, body):
        uploads = self.bucket.uploads
        if "upload_id" in query:
            order, query, chunks = uploads[int(query["upload_id"])]
            chunks.append(body)
            if self.headers["Content-Range"].endswith("/*"):  # more is to come
                self.extra_headers["X-Http-Status-Code-Override"] = "308"
                return b""
            content = b"".join(chunks)
        elif query["uploadType"] == "resumable":
            address = f"http://127.0.0.1:{PORT}/upload/?upload_id={len(uploads)}"
            self.extra_headers["Location"] = address
            uploads.append((json.loads(body), query, []))
            return b""
        else:
            parts = body.split(b"\r\n--" + self.headers.get_boundary().encode())[:2]
            text, content = (part.partition(b"\r\n\r\n")[2] for part in parts)
            order = json.loads(text)
        return self.bucket.put(order["name"], content, order.get("metadata"), query)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # gcsfuse drops reads it is done with
            super().handle_error(request, address)


if __name__ == "__main__":
    server = Server(("127.0.0.1", PORT), Handler)
    print("ready", flush=True)
    server.serve_forever()
