"""Servers and jobs that run with too little disk for what they write."""

import errno
import os
import statistics
import time
from functools import partial

import pytest

from benchmarks.micro.soak import sample, site_flags
from tests.support.cameras import Camera, MediaMtx
from tests.support.clips import Clip
from tests.support.jobs import command, records, summary
from tests.support.live_folders import segment
from tests.support.serving import Server, need_server
from tests.support.waiting import wait_for
from videoinfer.errors import writing
from videoinfer.sinks.disk_space import DiskUsage
from videoinfer.sinks.jsonl import LineFile
from videoinfer.sources.names import utc_stamp

KINDS = "*.jsonl", "*.parquet", "*.annotated.mp4", "*.crops/*", "*.clips/*"
_append = LineFile.append


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def flags(tmp_path, shapes_model, out):
    need_server()
    return site_flags(tmp_path, shapes_model, out)


def one_of_each(out):
    found = [max(out.glob(kind), default=None) for kind in KINDS]
    return all(found) and found


def test_a_soak_is_flat(flags, tmp_path, out):
    def turn_over():
        """Samples, until all that is there now has been deleted."""
        paths, samples = wait_for(lambda: one_of_each(out), pause=0.1), []

        def is_gone():
            samples.append(sample(server, out))
            return not any(map(os.path.exists, paths))

        wait_for(is_gone, pause=0.1)
        return {name: statistics.median(own[name] for own in samples) for name in samples[0]}

    with Server(tmp_path, *flags, "--rotate-seconds", 1, "--max-disk", "80k") as server:
        server.add("gate", "gate.mp4")
        _, early, late = turn_over(), turn_over(), turn_over()
        wait_for(lambda: sample(server, out)["output_kb"] < 150, pause=0.1)
        assert late["memory_mb"] < early["memory_mb"] + 20
        # Each rotation opens five files and an encoder.
        assert all(late[name] <= early[name] + 3 for name in ("descriptors", "threads"))
        crossings = wait_for(lambda: server.http.get("/events?type=cross").json()["events"])
        total = server.metrics()["line_crossings_total", "in", "gate", "gate"]
        assert total >= crossings[0]["count"] > len(crossings)
    assert server.log.count("\n") == 1, server.log


def _usage(dial, folder):
    return DiskUsage(100 * 10**6, dial.stat().st_size)


def _append_if_room(file, lines):
    with writing(file.path):
        if not (file.path.parents[1] / "free").stat().st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    _append(file, lines)


def test_a_disk_that_something_else_fills_and_frees(flags, tmp_path, out):
    def free(megabytes, *paused):
        os.truncate(dial, megabytes * 10**6)
        wait_for(lambda: server.metrics().get(("disk_free_bytes",)) == megabytes * 1e6, pause=0.1)
        metrics = server.metrics().items()
        assert [key[1] for key, value in metrics if key[0] == "disk_paused" and value] == [*paused]

    def next_event():
        ask = partial(server.http.get, "/events", params={"start": time.time() + 0.5})
        return wait_for(lambda: ask().json()["events"], pause=0.1)[0]

    (dial := tmp_path / "free").touch()
    os.truncate(dial, 50 * 10**6)
    constants = {
        "videoinfer.sinks.disk_space.disk_usage": partial(_usage, dial),
        "videoinfer.sinks.jsonl.LineFile.append": _append_if_room,
        "videoinfer.sinks.live_jsonl._LOSING_SECONDS": 1.5,
    }
    with Server(tmp_path, *flags, constants=constants) as server:
        server.add("gate", "gate.mp4")
        wait_for(lambda: any(out.glob("*.annotated.mp4")))
        free(20)
        assert "nearly full: 20.0 MB of 100.0 MB" in server.log and server.metrics()["disk_low",]
        assert "nearly full" in server.http.get("/wall/state").text
        free(4, "recordings", "clips", "crops")
        assert not {"crop", "clip"} & next_event().keys()
        assert "nearly full" in server.sources()["gate"]["videos"][0]["message"]
        free(0, "recordings", "clips", "crops")
        wait_for(lambda: server.metrics()["records_unwritten_total", "gate"], pause=0.1)
        wait_for(lambda: server.http.get("/healthz").status_code == 503)
        wait_for(lambda: "Results are being lost" in server.http.get("/wall/state").text)
        free(50)
        wait_for(lambda: server.http.get("/healthz").status_code == 200, pause=0.1)
        assert {"crop", "clip"} <= next_event().keys()
        wait_for(lambda: len(list(out.glob("*.annotated.mp4"))) == 2)
    assert server.log.count("Records are lost") == 1 and "has room again" in server.log
    report = summary(out)["sources"]["gate"]
    written = sum(len(records(path)) for path in out.glob("*.jsonl"))
    assert report["processed"] - report["unwritten"] == written < report["processed"]
    assert report["status"] == "partial" and "lost to a full disk" in report["message"]


def test_nothing_stays_of_a_camera_that_is_down(flags, tmp_path, out):
    soon = {
        "videoinfer.sinks.rotation._IDLE_SECONDS": 0.5,
        "videoinfer.sinks.live_jsonl._FAULT_SECONDS": 0.2,
    }
    with MediaMtx() as relay, Server(tmp_path, *flags, "--keep", "1s", constants=soon) as server:
        with Camera(relay.url("gate")) as camera:
            server.add("gate", camera.url)
            wait_for(lambda: any(out.glob("*.annotated.mp4")))
        wait_for(lambda: not any(any(out.glob(kind)) for kind in KINDS), pause=0.1)
        assert server.sources()["gate"]["processed"]


def test_a_job_with_workers_keeps_the_results_of_files(shapes_model, tmp_path, out):
    old = time.time() - 10**6
    flags = "--model", shapes_model, "--device", "cpu", "--out", out
    # Its results are named like a segment of the camera `removed`.
    clip = Clip(frames=2).write(tmp_path / "a.mp4")
    stem = f"removed.{utc_stamp(old + 5)}"
    assert command("run", clip.rename(tmp_path / stem), *flags, "--parquet").exit_code == 0
    for path in (results := [out / f"{stem}.jsonl", out / f"{stem}.parquet"]):
        os.utime(path, (old, old))
    theirs = segment(out, "removed", old)
    live = Clip(frames=2).write(tmp_path / "b.mp4"), "--pace", "once", "--workers", 1
    assert command("run", *live, *flags, "--keep", "1d").exit_code == 0
    assert all(map(os.path.exists, results)) and not any(map(os.path.exists, theirs))
    assert summary(out)["sources"]["removed"]["lines"]["gate"]["in"] == 1
