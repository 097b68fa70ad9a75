"""Signals, a full disk, a vanished file and a lack of memory: a message, and nothing lost."""

import errno
import os
import resource
import signal
import subprocess
import sys

import pytest

from tests.support.clips import Clip
from tests.support.jobs import command, records, results, summary, tuned
from tests.support.waiting import wait_for
from videoinfer import SourceError
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.models.loaded import LoadedModel
from videoinfer.runtime.pool_sizes import PoolSizes


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def arguments(shapes_model, tmp_path, out, monkeypatch):
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    Clip(frames=200).write(tmp_path / "in/a.mp4")
    return ["run", tmp_path / "in", "--model", shapes_model, "--out", out, "--device", "cpu"]


def check_summary_matches_files(out):
    for name, source in summary(out)["sources"].items():
        path = out / (f"{name}.jsonl" if source["finished"] else f"{name}.jsonl.part")
        frames = [line["frame"] for line in records(path)] if path.exists() else []
        # Frames that the file lacks keep their numbers.
        lost = source["failed"] if source["finished"] else 0
        assert frames == sorted(set(frames) & set(range(source["processed"] + lost)))
        assert len(frames) == source["processed"]
        assert source["frames"] == source["processed"] + source["failed"]


def check_it_goes_on(arguments, out):
    check_summary_matches_files(out)
    before = results(out)["a.mp4.jsonl.part"]
    assert command(*arguments).exit_code == 0
    assert results(out)["a.mp4.jsonl"].startswith(before)
    assert len(records(out / "a.mp4.jsonl")) == 200
    check_summary_matches_files(out)


SLOW_PLUGIN = """
import pathlib, time

def stall(frame):
    if frame.frame == 64 and (flag := pathlib.Path(__file__).with_name("stall")).exists():
        flag.unlink()
        time.sleep(3600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_wait_for_work_in_hand(arguments, shapes_model, tmp_path, out, number):
    (tmp_path / "plugin.py").write_text(SLOW_PLUGIN)
    script = f"function graph(s) s:infer([[{shapes_model}]]):rule('stall') end"
    (tmp_path / "graph.lua").write_text(script)
    arguments[2:4] = "--graph", tmp_path / "graph.lua", "--plugin", tmp_path / "plugin.py"
    (tmp_path / "stall").touch()
    program = [sys.executable, "-m", "videoinfer", *arguments]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as job:
        wait_for(lambda: not (tmp_path / "stall").exists() and results(out))
        job.send_signal(number)
        assert "run the same command again" in job.communicate(timeout=60)[1]
    assert job.returncode == 1
    assert "stopped" in summary(out)["sources"]["a.mp4"]["message"]
    check_it_goes_on(arguments, out)


def test_a_signal_during_start_up(arguments, tmp_path, out):
    (tmp_path / "plugin.py").write_text("print(flush=True); import time; time.sleep(3600)")
    arguments[2:4] = "--graph", tmp_path / "graph.lua", "--plugin", tmp_path / "plugin.py"
    program = [sys.executable, "-m", "videoinfer", *arguments]
    with subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGINT)
        assert job.communicate(timeout=60)[1] == b""
    assert job.returncode == -signal.SIGINT and not out.exists()


def test_a_write_that_fails_is_one_message(arguments, out):
    outcome = subprocess.run(
        [sys.executable, "-B", "-m", "videoinfer", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (45_000, 45_000)),
        capture_output=True,
        text=True,
    )
    assert outcome.returncode == 1 and "Traceback" not in outcome.stderr
    assert "a.mp4.jsonl.part: File too large" in outcome.stderr
    assert summary(out)["sources"]["a.mp4"]["status"] == "partial"
    check_it_goes_on(arguments, out)


def failing(function, after, error):
    calls = iter(range(10**6))

    def wrapper(*arguments, **options):
        if next(calls) >= after:
            raise error
        return function(*arguments, **options)

    return wrapper


def test_a_disk_that_fills_while_progress_is_stored(arguments, out):
    with pytest.MonkeyPatch.context() as patch:
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        patch.setattr(os, "fsync", failing(os.fsync, 2, full))
        outcome = command(*arguments)
    assert outcome.exit_code == 1 and outcome.stderr.count("No space left") == 1
    assert not (out / "summary.json").exists() and not (out / "a.mp4.jsonl").exists()
    assert command(*arguments).exit_code == 0
    assert summary(out)["sources"]["a.mp4"]["resumed_from"] > 0
    check_summary_matches_files(out)


def test_memory_that_runs_out(arguments, out):
    with pytest.MonkeyPatch.context() as patch:
        error = MemoryError("the GPU has no room for 99 MB more")
        patch.setattr(LoadedModel, "run", failing(LoadedModel.run, 100, error))
        outcome = command(*arguments)
    assert outcome.exit_code == 1
    assert "memory ran out (the GPU has no room" in outcome.stderr
    check_it_goes_on(arguments, out)
    assert summary(out)["sources"]["a.mp4"]["resumed_from"] > 0


def test_a_file_that_vanishes_and_returns(arguments, tmp_path, out):
    path = tmp_path / "in/a.mp4"
    arguments[1:2] = path, Clip().write(tmp_path / "b.mp4")
    with pytest.MonkeyPatch.context() as patch:
        lost = failing(VideoReader.read, 100, SourceError("Stale file handle"))
        patch.setattr(VideoReader, "read", lost)
        assert "a.mp4: Stale file handle" in command(*arguments).stderr
    before = results(out)
    path.rename(tmp_path / "away")
    outcome = command(*arguments)
    assert outcome.exit_code == 1 and "a.mp4: no such file" in outcome.stderr
    assert results(out)["a.mp4.jsonl.part"] == before["a.mp4.jsonl.part"]
    (tmp_path / "away").rename(path)
    assert command(*arguments).exit_code == 0
    assert summary(out)["sources"]["a.mp4"]["resumed_from"] > 0
    check_summary_matches_files(out)


def test_a_damaged_file_is_finished_and_an_unreadable_one_is_tried_again(arguments, tmp_path, out):
    path = Clip(frames=24, index_first=True).write(tmp_path / "in/a.mp4")
    os.truncate(path, path.stat().st_size - 300)
    (tmp_path / "in/late.mp4").touch()
    command(*arguments)
    Clip().write(tmp_path / "in/late.mp4")
    assert command(*arguments).exit_code == 1
    written = summary(out)
    assert [source["status"] for source in written["sources"].values()] == ["partial", "ok"]
    assert written["processed"] == 6
    check_summary_matches_files(out)
