"""The systemd unit and the Dockerfiles, as far as they can be tried without their engines."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.conftest import ROOT, need
from tests.support.cameras import LOOP
from tests.support.jobs import records
from tests.support.serving import TOKEN, need_server
from tests.support.waiting import free_port, wait_for

UNIT = ROOT / "deploy/videoinfer.service"
DOCKERFILES = [ROOT / "deploy/Dockerfile.cpu", ROOT / "deploy/Dockerfile.nvidia"]


def after(prefix, text):
    return re.findall(rf"^{prefix}(.*)", text, re.MULTILINE)


def test_systemd_accepts_the_unit():
    need(shutil.which("systemd-analyze"), "systemd-analyze is not installed")
    done = subprocess.run(["systemd-analyze", "verify", UNIT], capture_output=True, text=True)
    # A misspelt setting gets only a warning.
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr


def test_the_units_command_serves_and_stops_cleanly(tmp_path, shapes_model):
    need_server()
    import httpx

    # Its folders move below this one, and its installation is ours.
    unit = re.sub(r"/(etc|var/\w+)/videoinfer", rf"{tmp_path}\g<0>", UNIT.read_text())
    unit = unit.replace("/opt/videoinfer/bin", str(Path(sys.executable).parent))
    [folder], [command] = after("WorkingDirectory=", unit), after("ExecStart=", unit)
    LOOP.write(Path(folder, "clip.mp4"))
    Path(folder, "cameras.csv").write_text("name,url\ngate,clip.mp4\n")
    port = free_port()
    flags = f"--sources cameras.csv --model {shapes_model} --device cpu --workers 1 --port {port}"
    environment = dict(pair.split("=") for pair in after("Environment=", unit))
    environment |= {"VIDEOINFER_TOKEN": TOKEN, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    words = shlex.split(command.replace("$FLAGS", flags))

    with subprocess.Popen(words, cwd=folder, env=environment, stderr=subprocess.PIPE) as server:
        try:
            assert any(b"Serving on" in line for line in server.stderr)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                assert http.get("/sources").status_code == 401
                http.headers["Authorization"] = f"Bearer {TOKEN}"
                wait_for(lambda: http.get("/sources").json()["gate"]["processed"] > 3, pause=0.1)
            assert is_healthy(port)
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
        finally:
            server.kill()

    assert not is_healthy(port)
    out = tmp_path / "var/lib" / after("StateDirectory=", unit)[0]
    summary = json.loads((out / "summary.json").read_text())
    written = [record for path in out.glob("gate.*.jsonl") for record in records(path)]
    assert len(written) == summary["sources"]["gate"]["processed"] > 3
    assert list((tmp_path / "var/cache" / after("CacheDirectory=", unit)[0]).rglob("videoinfer"))


def is_healthy(port):
    """By the images' health check."""
    [check] = {after("HEALTHCHECK .* CMD ", path.read_text())[0] for path in DOCKERFILES}
    _, *arguments = json.loads(check.replace("8000", str(port)))
    return subprocess.run([sys.executable, *arguments], capture_output=True).returncode == 0


@pytest.mark.parametrize("path", DOCKERFILES, ids=lambda path: path.name)
def test_an_image_gets_what_the_wheel_is_built_from(path):
    text, settings = path.read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, wheel = settings["project"], settings["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", project["readme"], *wheel["packages"], *wheel["force-include"]}
    assert {name for line in after("COPY ", text) for name in line.split()[:-1]} == needed
    assert set(after("!", (ROOT / ".dockerignore").read_text())) == needed
    assert set(after("ARG EXTRAS=", text)[0].split(",")) <= project["optional-dependencies"].keys()
