"""`videoinfer run`: its files, messages and exit status."""

import errno
import os
import shutil

import pytest

from tests.support.clips import Clip
from tests.support.jobs import command, records, summary
from videoinfer.errors import ModelError, writing
from videoinfer.models.loaded import LoadedModel
from videoinfer.sinks.jsonl import LineFile


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def arguments(shapes_model, out):
    return ["run", "--model", str(shapes_model), "--out", str(out), "--device", "cpu"]


@pytest.fixture
def run(arguments):
    return lambda *more: command(*arguments, *more)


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
    assert "[red]_.mp4: it cannot be read as video" in outcome.stderr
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


def test_a_list_of_sources_with_params(videos, shapes_model, tmp_path, out):
    rows = [
        "URL;Name;Every",
        f"{videos.folder}/a.mp4;north/door;10",
        ";;",
        f"{videos.folder}/gate;;",
    ]
    (tmp_path / "list.csv").write_text("\r\n".join(rows), "utf-8-sig")
    (tmp_path / "graph.lua").write_text(
        f"function graph(s) s:infer([[{shapes_model}]], {{ every = tonumber(s.params.every) }}) end"
    )
    flags = "--sources", tmp_path / "list.csv", "--graph", tmp_path / "graph.lua", "--write-params"
    assert command("run", "--out", out, "--device", "cpu", *flags).exit_code == 0
    lines = records(out / "north/door.jsonl")
    assert [(line["frame"], line["params"]) for line in lines] == [
        (frame, {"every": "10"}) for frame in (0, 10, 20, 30)
    ]
    assert len(records(out / "b.mp4.jsonl")) == 13


def test_what_was_passed_over_is_told(run, videos, tmp_path):
    shutil.copy(videos.folder / "gate/c.MKV", tmp_path)
    (tmp_path / "notes.txt").touch()
    for _ in range(2):
        outcome = run(tmp_path)
        assert outcome.exit_code == 0 and "notes.txt" in outcome.stderr
    assert summary(tmp_path / "out")["passed_over"].keys() == {
        "not a video or image",
        "this run's output",
    }


def test_the_matrix_of_untagged_video_can_be_given(run, tmp_path, out):
    path = Clip(standard="bt709", tagged=False).write(tmp_path / "sd.mp4")
    for flags, count in ([], 0), (["--untagged-matrix", "bt709", "--overwrite"], 2):
        run(path, *flags)
        assert len(records(out / "sd.mp4.jsonl")[0]["objects"]) == count
    assert "bt601" in run(path, "--untagged-matrix", "709").stderr


def test_a_cameras_full_disk_is_told_once_and_frees_the_folder(run, tmp_path, monkeypatch, patient):
    def no_room(file, lines):
        with writing(file.path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    clip = Clip(frames=2).write(tmp_path / "a.mp4")
    with monkeypatch.context() as patch:
        patch.setattr(LineFile, "append", no_room)
        outcome = run(clip, "--pace", "once")
    assert outcome.exit_code == 1 and outcome.stderr.count("No space left") == 1
    assert run(clip, "--pace", "once").exit_code == 0


def test_a_job_that_fails_does_not_wait_for_its_tables(run, tmp_path, monkeypatch):
    def noting(sink):
        gives_up.append(sink._is_stopped())
        close(sink)

    def failing(*arguments):
        raise ModelError("it broke")

    sink = pytest.importorskip("videoinfer.sinks.parquet").ParquetSink
    gives_up, close = [], sink.close
    monkeypatch.setattr(sink, "close", noting)
    monkeypatch.setattr(LoadedModel, "run", failing)
    assert run(Clip(frames=2).write(tmp_path / "a.mp4"), "--parquet").exit_code == 1
    assert gives_up and all(gives_up)
