"""A stand-in for the hub on 127.0.0.1, which the real huggingface_hub and datasets talk to."""

import base64
import hashlib
import json
import re
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_WRITE = re.compile(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main")
_LARGE = re.compile(r".*\.(safetensors|gguf|onnx)")

# The status and headers of each error, as the hub sends them.
ERRORS = {
    "429": (429, {}),
    "500": (500, {}),
    "503": (503, {}),
    "gated, not logged in": (401, {"X-Error-Code": "GatedRepo"}),
    "gated, not accepted": (403, {"X-Error-Code": "GatedRepo"}),
    "bad token": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "forbidden": (403, {}),
    "private": (401, {"X-Error-Code": "RepoNotFound"}),
    "no repository": (404, {"X-Error-Code": "RepoNotFound"}),
    "no revision": (404, {"X-Error-Code": "RevisionNotFound"}),
    "no file": (404, {"X-Error-Code": "EntryNotFound"}),
}

# What a message must say of each fault: the cause, and the next step.
EXPECTED = {
    "429": ("too many requests from here (HTTP 429)", "Wait a few minutes"),
    "500": ("a fault of its own (HTTP 500)", "again later"),
    "503": ("a fault of its own (HTTP 503)", "again later"),
    "gated, not logged in": ("it is gated (HTTP 401)", "Accept its terms"),
    "gated, not accepted": ("it is gated (HTTP 403)", "Accept its terms"),
    "bad token": ("does not accept your token (HTTP 401)", "HF_TOKEN"),
    "forbidden": ("forbidden (HTTP 403)", "your token may read it"),
    "private": ("no such repository, or it is private (HTTP 401)", "Check the name"),
    "no repository": ("no such repository, or it is private (HTTP 404)", "Check the name"),
    "timeout": ("did not answer in time", "run the command again"),
    "cut": ("connection to the hub was cut", "run the command again"),
    "reset": ("connection to the hub was cut", "run the command again"),
}


@dataclass
class Fault:
    kind: str
    path: str
    method: str | None


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.fault = None
        self.requests = []
        self.private = set()
        self.large_files = {}
        self.received = []
        """The body of every request."""

    def files_of(self, repository):
        return self.revisions[repository]["main"][1]

    def publish(self, repository, files, branch="main"):
        """Commits `files`, a dict of names and bytes, to a branch, and returns the commit's hash."""
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        revisions = self.revisions.setdefault(repository, {})
        revisions[branch] = revisions[commit] = (commit, files)
        return commit

    def fail(self, kind, path="", method=None):
        """From now on, requests whose path holds `path` get a fault: one of ERRORS, timeout, cut, reset or portal."""
        self.fault = Fault(kind, path, method)

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(self.body)
        self.server.requests.append((self.command, path))
        fault = self.server.fault
        self.kind = None
        if fault and fault.path in path and fault.method in (None, self.command):
            self.kind = fault.kind
        with suppress(ConnectionError):
            if self.kind in ERRORS:
                self.send(*ERRORS[self.kind])
            elif self.kind == "timeout":
                self.rfile.read(1)  # This ends when the client gives up.
            elif self.kind == "portal":
                self.send(200, {"Content-Type": "text/html"}, b"<html>Log in to use this network.</html>")
            elif self.command in ("GET", "HEAD") or _API.fullmatch(path):
                self.serve(path)
            else:
                self.take(path)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def take(self, path):
        """The steps of an upload. Large files go through Git LFS, as they do on the hub when Xet is off."""
        hub = self.server
        write = _WRITE.fullmatch(path)
        if path == "/api/repos/create":
            asked = json.loads(self.body)
            repository = f"{asked['organization']}/{asked['name']}"
            if repository in hub.revisions:
                return self.send_json({"url": f"{hub.url}/{repository}"}, 409)
            hub.publish(repository, {".gitattributes": b"*.safetensors filter=lfs\n"})
            if asked.get("private") or asked.get("visibility") == "private":
                hub.private.add(repository)
            return self.send_json({"url": f"{hub.url}/{repository}"})
        if path == "/api/validate-yaml":
            return self.send_json({})
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(self.body)["objects"]
            for large in objects:
                large["actions"] = {"upload": {"href": f"{hub.url}/lfs/{large['oid']}"}}
            return self.send_json({"transfer": "basic", "objects": objects})
        if path.startswith("/lfs/"):
            hub.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
            return self.send(200, {})
        if write and write[2] == "preupload":
            files = json.loads(self.body)["files"]
            ignored = hub.files_of(write[1]).get(".gitignore", b"").decode().split()
            for file in files:
                mode = "lfs" if _LARGE.fullmatch(file["path"]) else "regular"
                file.update(uploadMode=mode, shouldIgnore=file["path"] in ignored)
            return self.send_json({"files": files})
        if write:
            return self.commit(write[1])
        return self.send(404, {})

    def commit(self, repository):
        parent, files = self.server.revisions[repository]["main"]
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "header" and value.get("parentCommit", parent) != parent:
                return self.send(412, {})
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        commit = self.server.publish(repository, files)
        return self.send_json({"commitOid": commit, "commitUrl": f"{self.server.url}/{repository}/commit/{commit}"})

    def send_json(self, answer, status=200):
        self.send(status, {}, json.dumps(answer).encode())

    def serve(self, path):
        file_request = _FILE.fullmatch(path)
        api_request = _API.fullmatch(path)
        if file_request:
            repository, revision, name = file_request.groups()
        elif api_request:
            repository, verb, revision, name = api_request.groups()
        else:
            return self.send(404, {})
        if repository not in self.server.revisions:
            return self.send(*ERRORS["no repository"])
        if (revision or "main") not in self.server.revisions[repository]:
            return self.send(*ERRORS["no revision"])
        commit, files = self.server.revisions[repository][revision or "main"]
        if file_request and name in files:
            return self.send_file(commit, files[name])
        if name:  # Repositories here have no folders.
            return self.send(*ERRORS["no file"])

        if verb in ("tree", "paths-info"):
            answer = []
            for file in parse_qs(self.body.decode()).get("paths", files):
                if file in files:
                    answer.append({"type": "file", "path": file, "size": len(files[file]), "oid": commit})
        else:
            answer = {"id": repository, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            answer["private"] = repository in self.server.private
        return self.send_json(answer)

    def send_file(self, commit, content):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if "Range" not in self.headers:
            return self.send(200, headers, content)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = content[int(first) : int(last or len(content)) + 1]
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return self.send(206, headers, part)

    def send(self, status, headers, body=b""):
        is_broken_off = self.kind in ("cut", "reset")
        if self.kind == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        if is_broken_off and (self.command == "HEAD" or not body):
            return
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if is_broken_off:
            self.wfile.write(body[: len(body) // 2])
        elif self.command != "HEAD":
            self.wfile.write(body)


def clock_without_sleep():
    """Stands in for the `time` module of a library that waits between its retries."""
    return SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})


@contextmanager
def serving(monkeypatch, home):
    """Yields a LocalHub that this process uses as it would with HF_ENDPOINT set, with empty caches under `home`.

    The client reads its variables once, on import, so their values are set in their place. It retries as it does
    for users, but without the waits.
    """
    hub = LocalHub()
    threading.Thread(target=hub.serve_forever, args=[0.005], daemon=True).start()
    monkeypatch.setenv("HYPERQUANT_CACHE", str(home / "ours"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    for module in (_http, file_download):
        monkeypatch.setattr(module, "time", clock_without_sleep())

    def shorten_timeout(request):
        fault = hub.fault
        # A request with no timeout stays without one, so that a test shows it by hanging.
        if fault and fault.kind == "timeout" and fault.path in request.url.path:
            timeouts = request.extensions["timeout"]
            if fault.method in (None, request.method) and timeouts["read"]:
                timeouts["read"] = 0.02

    def client():
        made = _http.default_client_factory()
        made.event_hooks["request"].append(shorten_timeout)
        return made

    huggingface_hub.set_client_factory(client)
    try:
        yield hub
    finally:
        huggingface_hub.set_client_factory(_http.default_client_factory)
        hub.close()
