"""Runs `videoinfer serve` in a process of its own, on a free port of loopback."""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import re
import signal
import socket
from importlib.util import find_spec
from urllib.parse import quote

from tests.conftest import need
from tests.support.cameras import LOOP
from tests.support.waiting import wait_for
from videoinfer.cli import app

TOKEN = "correct-horse-battery"
# It emits an event on every fifth frame.
SCRIPT = """
local shapes = vi.model { file = %s, name = "shapes", size = 320 }
function graph(stream)
  stream:infer(shapes, { every = tonumber(stream.params.every or 1) }):rule(function(frame)
    if frame.frame %% 5 == 0 then frame:emit("tick", { note = stream.params.note }) end
  end)
end
"""


def need_server():
    for name in ("fastapi", "httpx", "PIL", "prometheus_client", "psutil", "uvicorn"):
        need(find_spec(name), f"{name} is not installed")


def make_site(folder, model):
    """A script, and a folder of files with one clip. Gives the flags that name them."""
    (folder / "graph.lua").write_text(SCRIPT % json.dumps(str(model)))
    LOOP.write(folder / "files" / "clip.mp4")
    return "--graph", folder / "graph.lua", "--files", folder / "files", "--device", "cpu"


def _serve(arguments, log, environment, constants):
    os.dup2(os.open(log, os.O_WRONLY), 2)
    os.environ.update(environment)
    for name, value in constants.items():
        module, _, constant = name.rpartition(".")
        assert hasattr(pkgutil.resolve_name(module), constant)
        setattr(pkgutil.resolve_name(module), constant, value)
    app(arguments)


class Server(contextlib.AbstractContextManager):
    """`constants` replaces some of the server's own, by their full names."""

    def __init__(self, folder, *arguments, port=0, token=None, constants=None, environment=None):
        need_server()
        import httpx

        self._log = folder / "server.log"
        self._log.write_text("")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "videoinfer.jobs.job", "videoinfer.server.web"])
        arguments = list(map(str, ["serve", "--port", port, *arguments]))
        environment = {"VIDEOINFER_TOKEN": token or ""} | (environment or {})
        self.process = context.Process(
            target=_serve, args=(arguments, self._log, environment, constants or {})
        )
        self.process.start()
        try:
            self.port = wait_for(self._port)
        except BaseException:
            self.process.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def _port(self):
        alive, found = self.process.is_alive(), re.search(r"Serving on \S+:(\d+)/", self.log)
        assert found or alive, self.log
        return found and int(found[1])

    @property
    def log(self):
        return self._log.read_text()

    def add(self, name, url="clip.mp4", **params):
        response = self.http.post("/sources", json={"url": url, "name": name, "params": params})
        assert response.status_code == 201, response.text
        return response.json()["name"]

    def sources(self):
        return self.http.get("/sources").raise_for_status().json()

    def wait_for_frames(self, name, more=3):
        enough = self.sources()[name]["processed"] + more
        wait_for(lambda: self.sources()[name]["processed"] >= enough, pause=0.05)

    def clear(self):
        for name in self.sources():
            self.http.delete(f"/sources/{quote(name)}").raise_for_status()

    def metrics(self):
        """By name, followed by the labels' values in the order of their names."""
        from prometheus_client.parser import text_string_to_metric_families

        return {
            (s.name.removeprefix("videoinfer_"), *(v for _, v in sorted(s.labels.items()))): s.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for s in family.samples
        }

    @contextlib.contextmanager
    def events(self, **query):
        """Gives an iterator of each server-sent event's name and data."""

        def parse(lines):
            name = "message"
            for line in lines:
                field, _, value = line.partition(": ")
                if field == "event":
                    name = value
                elif field == "data":
                    yield name, json.loads(value)
                    name = "message"

        with self.http.stream("GET", "/results", params=query) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield parse(response.iter_lines())

    def connect(self, request_line, *headers):
        """A bare connection that has sent the head of a request."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        lines = [f"{request_line} HTTP/1.1", "Host: localhost", *headers, "", ""]
        connection.sendall("\r\n".join(lines).encode())
        return connection

    def wait(self):
        self.process.join(60)
        assert "Traceback" not in self.log, self.log
        return self.process.exitcode

    def stop(self, number=signal.SIGTERM):
        os.kill(self.process.pid, number)
        return self.wait()

    def __exit__(self, kind, *_):
        self.http.close()
        try:
            assert kind or not self.process.is_alive() or self.stop() == 0, self.log
        finally:
            self.process.kill()
            self.process.join()
