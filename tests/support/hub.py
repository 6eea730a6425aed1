"""A hub on a loopback port, which the real huggingface_hub talks to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "owner/model"


class Hub(ThreadingHTTPServer):
    """`files` are the main branch's, at the commit `revision`. `sent` counts bytes by file."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.revision = {}, "1" * 40
        self.branches = {}  # from a name to a commit and its files
        self.requests, self.sent = [], {}
        self.failure, self.cut_off, self.has_ranges = None, None, True

    def hold(self, *names):
        """Files whose content is their name."""
        self.files = {name: name for name in names}

    def hold_folder(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def find(self, revision):
        for name, (commit, files) in (
            self.branches | {"main": (self.revision, self.files)}
        ).items():
            if revision in (name, commit):
                return commit, {
                    n: c.encode() if isinstance(c, str) else c for n, c in files.items()
                }
        return None, {}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.failure:
            self.answer(hub.failure[0], {"X-Error-Code": hub.failure[1]})
        elif found := re.fullmatch(f"/api/models/{REPOSITORY}(?:/revision/(.+))?", path):
            self.list_files(*hub.find(found[1] or "main"))
        elif found := re.fullmatch(f"/{REPOSITORY}/resolve/([^/]+)/(.+)", path):
            self.send_file(*hub.find(found[1]), found[2])
        else:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def list_files(self, commit, files):
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name, "size": len(body)} for name, body in files.items()]
        listing = {"id": REPOSITORY, "sha": commit, "siblings": siblings}
        return self.answer(200, {}, json.dumps(listing).encode())

    def send_file(self, commit, files, name):
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        hub, status, body = self.server, 200, files[name]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        if hub.has_ranges and (span := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        if self.command == "GET":
            body = body[:3] if name == hub.cut_off else body
            hub.sent[name] = hub.sent.get(name, 0) + len(body)
        return self.answer(status, headers, body)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def local_hub(folder, monkeypatch):
    """`folder` becomes the current one, with downloads in `hub` and our own cache in `cache`."""
    with Hub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("AILIA_PY_CACHE", str(folder / "cache"))
        monkeypatch.chdir(folder)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def downloaded():
    return {path.name for path in Path("hub").glob("*/snapshots/**/*") if path.is_file()}
