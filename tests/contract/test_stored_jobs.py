"""Output folders as released versions left them, which every later version must resume.

Each has a file that was stopped in the middle, and what an unbroken run gave.
"""

import shutil

import av
import pytest

from tests.conftest import ROOT
from tests.support.jobs import command, records, summary
from videoinfer.sinks.timezone import read_timezone


def without_boxes(path):
    """Those may differ by rounding on another processor."""
    return [
        (line["frame"], line.get("events"), [item.get("track_id") for item in line["objects"]])
        for line in records(path)
    ]


def unpack(name, folder):
    shutil.unpack_archive(ROOT / "tests" / "stored" / f"{name}.tar.xz", folder)


@pytest.mark.parametrize("version", [1])
def test_a_stored_job_goes_on(version, tmp_path):
    unpack(f"job-{version}", tmp_path)
    graph = "--graph", tmp_path / "graph.lua", "--plugin", tmp_path / "plugin.py"
    outcome = command("run", tmp_path / "in", "--out", tmp_path / "out", "--device", "cpu", *graph)
    assert "1 of 2 files are finished, and 1 go on" in outcome.stderr
    assert summary(tmp_path / "out")["sources"]["long.mp4"]["resumed_from"] > 0
    for name in ("a.mkv.jsonl", "long.mp4.jsonl"):
        assert without_boxes(tmp_path / "out" / name) == without_boxes(tmp_path / "whole" / name)


@pytest.mark.parametrize("version", [1])
def test_stored_counts_motion_and_video_go_on(version, tmp_path):
    unpack(f"counting-{version}", tmp_path)
    out, whole, graph = tmp_path / "out", tmp_path / "whole", tmp_path / "graph.lua"
    outcome = command("run", tmp_path / "in", "--out", out, "--device", "cpu", "--graph", graph)
    assert outcome.exit_code == 0
    found, wanted = (summary(folder)["sources"]["long.mp4"] for folder in (out, whole))
    assert found["resumed_from"] > 0
    for key in ("lines", "zones", "still"):
        assert found[key] == wanted[key]
    assert without_boxes(out / "long.mp4.jsonl") == without_boxes(whole / "long.mp4.jsonl")
    with av.open(out / "long.mp4.annotated.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) == wanted["frames"]


@pytest.mark.parametrize("version", [1])
def test_stored_joined_files_go_on(version, tmp_path):
    """It was stopped after an overlap and a gap."""
    unpack(f"joined-{version}", tmp_path)
    out, whole, graph = tmp_path / "out", tmp_path / "whole", tmp_path / "graph.lua"
    assert read_timezone(out) == "Europe/Berlin"
    flags = "--join", "--clock", "%Y%m%d_%H%M%S", "--timezone", "Europe/Berlin", "--device", "cpu"
    assert command("run", tmp_path / "gate", "--out", out, "--graph", graph, *flags).exit_code == 0
    found, wanted = (summary(folder)["sources"]["gate"] for folder in (out, whole))
    assert found["resumed_from"] > 60
    assert (found["joined"], found["lines"]) == (wanted["joined"], wanted["lines"])
    assert without_boxes(out / "gate.jsonl") == without_boxes(whole / "gate.jsonl")
    own, unbroken = (
        [(line["file"], line["wall_time"]) for line in records(folder / "gate.jsonl")]
        for folder in (out, whole)
    )
    assert own == unbroken
