"""Enough of the Hugging Face Hub, on the loopback interface, for its own client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from huggingface_hub import constants, hf_api

REPO = "someone/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.commit = "a" * 40
        self.downloads, self.gated = [], False
        self.lists_trees = True
        self.revisions = {}  # Other commits, and their folders.
        self.before_download = lambda name: None
        # Of the weights alone.
        self.largest_reply = self.breaks_after = self.gone_after = float("inf")
        self.knows_ranges, self.spoil, self.sent = True, bytes, 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


@contextmanager
def serving(folder, tmp_path, monkeypatch):
    """A Hub that has `folder` as REPO, with the client turned to it and to an empty cache."""
    with Hub(folder) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        named = re.search(r"/(?:revision|tree|resolve)/([^/]+)", path)
        known = {"main": (hub.commit, hub.folder)} | hub.revisions
        known |= {commit: (commit, folder) for commit, folder in known.values()}
        if (found := known.get(named[1] if named else "main")) is None:
            self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            return
        commit, folder = found
        files = {
            str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*.*") if x.is_file()
        }
        name = path[named.end() + 1 :] if named else ""
        if path.startswith(f"/api/models/{REPO}/tree"):
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            self._reply(200 if hub.lists_trees else 404, json.dumps(entries).encode())
        elif path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": REPO, "sha": commit, "siblings": siblings}
            self._reply(200, json.dumps(info).encode())
        elif not path.startswith(f"/{REPO}/resolve/"):
            self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.gated:
            self._reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            if self.command == "GET":
                hub.before_download(name)
                hub.downloads.append(name)
            headers = {"ETag": f'"{_digest(files[name])}"', "X-Repo-Commit": commit}
            if self.command == "GET" and name.endswith((".safetensors", ".gguf")):
                self._send_weights(hub.spoil(files[name]), headers)
            else:
                self._reply(200, files[name], headers)

    def do_HEAD(self):
        self.do_GET()

    def _send_weights(self, data, headers):
        hub, status = self.server, 200
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and hub.knows_ranges:
            first, last = int(asked[1]), int(asked[2] or len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        if len(data) > hub.largest_reply:
            self._reply(400, b"")
            return
        part = data[: max(0, min(len(data), hub.breaks_after, hub.gone_after - hub.sent))]
        hub.sent += len(part)
        self._reply(status, part, headers | {"Content-Length": len(data)})

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may want only the start.
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _digest(data):
    return hashlib.sha256(data).hexdigest()
