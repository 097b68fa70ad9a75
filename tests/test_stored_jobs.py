"""Output folders as released versions left them, which every later version must resume.

Each has a finished file and one that was stopped in the middle, and what an unbroken run gave.
"""

import tarfile
from pathlib import Path

import pytest

from .support.jobs import command, records, summary


def without_boxes(path):
    """Those may differ by rounding on another processor."""
    return [
        (line["frame"], line.get("events"), [item.get("track_id") for item in line["objects"]])
        for line in records(path)
    ]


@pytest.mark.parametrize("version", [1])
def test_a_stored_job_goes_on(version, tmp_path):
    with tarfile.open(Path(__file__).with_name("stored") / f"job-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    graph = "--graph", tmp_path / "graph.lua", "--plugin", tmp_path / "plugin.py"
    outcome = command("run", tmp_path / "in", "--out", tmp_path / "out", "--device", "cpu", *graph)
    assert "1 of 2 files are finished, and 1 go on" in outcome.stderr
    assert summary(tmp_path / "out")["sources"]["long.mp4"]["resumed_from"] > 0
    for name in ("a.mkv.jsonl", "long.mp4.jsonl"):
        assert without_boxes(tmp_path / "out" / name) == without_boxes(tmp_path / "whole" / name)
