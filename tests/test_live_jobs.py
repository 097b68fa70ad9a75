"""`videoinfer run` with cameras and brokers."""

import os
import re
import signal

import pytest

from .support.cameras import LOOP, PASSWORD, Camera, MediaMtx
from .support.clips import Clip
from .support.jobs import command, records, results, start_command, summary, wait_for


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def flags(shapes_model, out):
    return "--model", shapes_model, "--out", out, "--device", "cpu"


def test_files_rotate_and_none_is_replaced(flags, tmp_path, out):
    path, processed = LOOP.write(tmp_path / "gate.mp4"), 0
    for more in [], ["--overwrite"]:
        assert (
            command("run", path, *flags, "--pace", "once", "--rotate-seconds", 1, *more).exit_code
            == 0
        )
        processed += summary(out)["sources"]["gate.mp4"]["processed"]
    names = sorted(results(out))
    assert len(names) >= 4
    assert all(re.fullmatch(r"gate\.mp4\.\d{8}T\d{6}Z\.jsonl", name) for name in names)
    times = [line["wall_time"] for name in names for line in records(out / name)]
    assert times == sorted(times) and len(times) == processed


def test_a_camera_and_a_file_until_ctrl_c(flags, tmp_path, out):
    path = Clip().write(tmp_path / "a.mp4")
    with MediaMtx() as server, Camera(server.url("locked")):
        job = start_command("run", server.url("locked", password=PASSWORD), path, *flags)
        try:
            wait_for(
                lambda: (out / "a.mp4.jsonl").exists() and any(results(out, "*Z.jsonl").values())
            )
        finally:
            os.kill(job.pid, signal.SIGINT)
            job.join()
    assert job.exitcode == 0
    [(name, content)] = results(out, "*Z.jsonl").items()
    report = summary(out)["sources"][name.rsplit(".", 2)[0]]
    assert report["processed"] == content.count(b"\n") and report["latency_seconds"]["max"] > 0
    for file in filter(os.path.isfile, out.rglob("*")):
        assert b"s3cr" not in file.read_bytes() + bytes(file)
