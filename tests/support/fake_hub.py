"""Enough of Hugging Face's HTTP interface, on loopback, for its own client to download from."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(tree|revision|resolve)/[^/]+/?(.*))?")


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # each one's files, as bytes by name
        self.gated = set()
        self.damaged = set()  # files that arrive with a wrong byte
        self.cuts = []  # the next downloads break after so many bytes
        self.ranges = True  # False ignores the Range header
        self.asked = []  # every request's path
        self.sent = []  # each download's file name and first byte

    def publish(self, repo, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repos[repo] = {str(path.relative_to(folder)): path.read_bytes() for path in files}

    @property
    def downloaded(self):
        return {name for name, _ in self.sent}


@contextmanager
def local_hub(monkeypatch, folder):
    """A hub and empty caches, for this process and for those that it starts."""
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub
        hub.shutdown()


def _tag(name, data):
    large = name.endswith((".gguf", ".safetensors"))
    return (hashlib.sha256 if large else hashlib.sha1)(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repo, action, name = route.groups() if route else ("", "", "")
        if (files := self.server.repos.get(repo)) is None:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        tags = {path: _tag(path, data) for path, data in files.items()}
        commit = hashlib.sha1(repr(tags).encode()).hexdigest()
        if action in (None, "revision"):
            return self._send(200, json.dumps({"id": repo, "sha": commit}).encode())
        if action == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in tags
            ]
            return self._send(200, json.dumps(tree).encode())
        if repo in self.server.gated:
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return self._send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        self._send_file(name, files[name], headers | {"ETag": f'"{tags[name]}"'})

    do_HEAD = do_GET

    def _send_file(self, name, data, headers):
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        start = start if self.server.ranges else 0
        cut = None
        if self.command == "GET":
            self.server.sent.append((name, start))
            cut = self.server.cuts.pop(0) if self.server.cuts else None
        if name in self.server.damaged:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        headers["Content-Length"] = len(data) - start
        self._send(206 if start else 200, data[start:][:cut], headers)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
