"""`videoinfer run`: its files, messages and exit status."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from videoinfer.cli import app

from .support.clips import Clip


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def arguments(shapes_model, out):
    return ["run", "--model", str(shapes_model), "--out", str(out), "--device", "cpu"]


@pytest.fixture
def run(arguments):
    return lambda *more: CliRunner().invoke(
        app, [*arguments, *map(str, more)], catch_exceptions=False
    )


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def summary(out):
    return json.loads((out / "summary.json").read_bytes())


def test_files_written(each_device, run, videos, out):
    outcome = run(
        videos.folder, "--device", each_device["device"], "--engine", each_device["engine"]
    )
    assert outcome.exit_code == 0
    assert "13 rectangle, 13 patch" in outcome.stdout and "3 ok" in outcome.stdout
    lines = records(out / "gate/b.mp4.jsonl")
    assert [line["frame"] for line in lines] == list(range(13))
    boxes = videos.clips["gate/b.mp4"].boxes(12)
    assert lines[12] == {
        "source": "gate/b.mp4",
        "frame": 12,
        "time": 0.48,
        "width": 480,
        "height": 272,
        "objects": [
            {
                "id": index,
                "box": pytest.approx(boxes[label], abs=4),
                "label": label,
                "class_id": index,
                "score": score,
                "model": "shapes",
            }
            for index, (label, score) in enumerate([("rectangle", 0.9), ("patch", 0.7)])
        ],
    }
    written = summary(out)
    assert (written["format"], written["processed"]) == (1, 60)
    assert written["models"]["shapes"]["engine"] == each_device["engine"]
    assert {name: s["processed"] for name, s in written["sources"].items()} == {
        name: clip.frames for name, clip in videos.clips.items()
    }


def test_every_confidence_and_labels(run, videos, out):
    run(videos.folder / "a.mp4", "--every", 16, "--confidence", 0.8, "--labels", " patch, ")
    found = [(line["frame"], line["objects"]) for line in records(out / "a.mp4.jsonl")]
    assert found == [(0, []), (16, []), (32, [])]


def test_a_bad_file_gives_status_1_and_odd_names_stay_text(run, videos, tmp_path, out):
    (tmp_path / "in").mkdir()
    shutil.copy(videos.folder / "gate/c.MKV", os.fsdecode(bytes(tmp_path) + b'/in/caf\xe9 "1".mkv'))
    (tmp_path / "in/[red]\x1b.mp4").touch()
    outcome = run(tmp_path / "in")
    assert outcome.exit_code == 1
    assert "[red]?.mp4: it cannot be read as video" in outcome.stderr
    assert records(out / 'caf\ufffd "1".mkv.jsonl')[0]["source"] == 'caf\ufffd "1".mkv'
    assert [source["status"] for source in summary(out)["sources"].values()] == ["failed", "ok"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "absent.onnx"], "absent.onnx: no such file"),
        (["--labels", "pach"], "did you mean 'patch'"),
        (["--confidence", "2"], "confidence cannot be 2.0"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--engine", "tensorrt"], "needs an NVIDIA GPU"),
        (["--require-zero-copy"], "zero copy"),
        (["--every", "0"], "--every"),
    ],
)
def test_status_2_when_nothing_ran(run, videos, out, flags, message):
    outcome = run(videos.folder, *flags)
    assert outcome.exit_code == 2 and message in outcome.stderr
    assert not out.exists()


def test_earlier_results_are_replaced_only_on_request(run, videos, out):
    run(videos.folder / "gate")
    before = (out / "b.mp4.jsonl").read_bytes()
    refused = run(videos.folder / "gate", "--every", 5)
    assert refused.exit_code == 2 and "--overwrite" in refused.stderr
    assert run(videos.folder / "gate", "--overwrite", "--labels", "typo").exit_code == 2
    assert (out / "b.mp4.jsonl").read_bytes() == before
    assert run(videos.folder / "gate", "--every", 5, "--overwrite").exit_code == 0
    assert len(records(out / "b.mp4.jsonl")) == 3


def check_summary_matches_files(out):
    for name, source in summary(out)["sources"].items():
        path = out / f"{name}.jsonl"
        frames = [line["frame"] for line in records(path)] if path.exists() else []
        assert frames == list(range(source["processed"]))
        assert source["frames"] == source["processed"] + source["failed"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_whole_lines_and_a_true_summary(arguments, tmp_path, out, number):
    clip = Clip(frames=100).write(tmp_path / "in/0.mp4")
    for index in range(1, 500):
        os.link(clip, tmp_path / f"in/{index}.mp4")
    with subprocess.Popen([sys.executable, "-m", "videoinfer", *arguments, tmp_path / "in"]) as job:
        while not (out / "0.mp4.jsonl").exists() and job.poll() is None:
            time.sleep(0.05)
        job.send_signal(number)
    assert job.returncode == 1
    assert "stopped" in summary(out)["sources"]["99.mp4"]["message"]
    check_summary_matches_files(out)


def test_a_write_that_fails_is_one_message(arguments, videos, out):
    outcome = subprocess.run(
        [sys.executable, "-B", "-m", "videoinfer", *arguments, videos.folder / "a.mp4"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        capture_output=True,
        text=True,
    )
    assert outcome.returncode == 1 and "Traceback" not in outcome.stderr
    assert "a.mp4.jsonl: File too large" in outcome.stderr
    assert summary(out)["sources"]["a.mp4"]["status"] == "partial"
    check_summary_matches_files(out)
