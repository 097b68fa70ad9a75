"""A server on this machine that answers as Hugging Face does to requests for files."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants


class FakeHub(ThreadingHTTPServer):
    """Holds repositories in memory.

    Attributes:
        gated: The names of those whose terms have not been accepted.
        requests: The path of each so far.
        environment: What makes another process use it.
    """

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.gated, self.requests = {}, set(), []
        self.is_down = False
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache)}

    def push(self, repository, folder, branch="main"):
        """Commit a folder's files, and give the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        revisions = self.repositories.setdefault(repository, {})
        revisions[branch] = revisions[commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        self.server.requests.append(self.path)
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        revisions = self.server.repositories.get(repository, {})
        commit, files = revisions.get(revision, (None, {}))
        faults = [
            # With a status that the client does not try again after.
            (self.server.is_down, 501, "Down"),
            (repository in self.server.gated, 401, "GatedRepo"),
            (not revisions, 401, "RepoNotFound"),
            (not commit, 404, "RevisionNotFound"),
            (name not in files, 404, "EntryNotFound"),
        ]
        status, code = next((fault[1:] for fault in faults if fault[0]), (200, None))
        content = b"" if code else files[name]
        self.send_response(status)
        headers = {
            "X-Error-Code": code,
            "X-Repo-Commit": commit,
            "ETag": not code and f'"{hashlib.sha256(content).hexdigest()}"',
            "Content-Length": str(len(content)),
        }
        for key, value in headers.items():
            if value:
                self.send_header(key, value)
        self.end_headers()
        return content

    def log_message(self, *arguments):
        pass


@contextmanager
def fake_hub(monkeypatch, folder):
    """With empty caches, for this process and for those that it starts."""
    with FakeHub(folder / "hub-cache") as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("VIDEOINFER_CACHE", str(folder / "cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        # The client has read the environment already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.environment["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
