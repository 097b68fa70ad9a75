"""The index of jobs that are killed, repeated or changed, and of cameras that come and go."""

import shutil
import signal
import time
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

import videoinfer as vi
from tests.support import networks, recordings
from tests.support.clips import Clip
from tests.support.jobs import command, start_command, summary, tuned
from tests.support.serving import Server
from tests.support.stored_entries import (
    assert_each_track_once,
    assert_thumbnails_match,
    entries_in,
)
from tests.support.waiting import wait_for
from videoinfer.errors import OutputError
from videoinfer.jobs.checkpoint_store import CheckpointStore
from videoinfer.runtime.core import PipelineCore
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sources.joined_signature import JoinedSignature, placed_parts

SCRIPT = """local embedder = vi.model { file = "%s.onnx", task = "embed" }
function graph(stream)
  stream:infer(vi.model { file = "shapes.onnx", size = 160 })
    :track { lost_seconds = 0.2 }:index(embedder)
  stream:index(embedder, { interval_seconds = 4 })
end"""


@pytest.fixture
def graph(tmp_path, shapes_model, colour_model):
    """Gives the flags of a graph that indexes with the model `texture` or `colour`."""
    networks.save(networks.texture_embedder(), tmp_path / "texture.onnx")
    for model in (shapes_model, colour_model):
        shutil.copy(model, tmp_path)

    def flags(model="texture", out="out"):
        (script := tmp_path / f"{model}.lua").write_text(SCRIPT % model)
        return "--graph", script, "--device", "cpu", "--out", tmp_path / out

    return flags


def assert_same_index(out, expected):
    assert_each_track_once(out, "texture")
    for (own, vector), (other, its_vector) in zip(
        entries_in(out)["texture"], entries_in(expected)["texture"], strict=True
    ):
        # That one depends on where batches end.
        assert own == replace(other, last_frame=own.last_frame)
        np.testing.assert_allclose(vector, its_vector, atol=0.002)
        assert (out / own.thumbnail).read_bytes() == (expected / own.thumbnail).read_bytes()


def sources_by_model(out):
    assert_thumbnails_match(out)
    return {name: {entry.source for entry, _ in own} for name, own in entries_in(out).items()}


def test_joined_files_that_are_killed_and_gain_more(graph, tmp_path):
    def run(out):
        return "run", tmp_path / "gate", "--join", "--clock", recordings.PATTERN, *graph(out=out)

    out = tmp_path / "out"
    recordings.write_pieces(tmp_path / "gate", [(0, 70), (70, 180), (220, 330)])
    for thumbnails in (2, 7):
        job = start_command(*run("out"), checkpoint_seconds=0)
        wait_for(job.has_checkpoint, pause=0.002)
        wait_for(lambda: len([*out.glob("*.thumbnails/*.jpg")]) >= thumbnails, pause=0.002)  # noqa: B023
        job.kill()
        job.join()
    assert command(*run("out")).exit_code == 0
    assert_each_track_once(out, "texture")
    recordings.write_pieces(tmp_path / "gate", [(330, 360)])
    assert command(*run("out")).exit_code == command(*run("whole")).exit_code == 0
    assert summary(out)["sources"]["gate"]["resumed_from"] > 100
    assert_same_index(out, tmp_path / "whole")
    tracks = [entry for entry, _ in entries_in(out)["texture"] if entry.track_id is not None]
    assert any(entry.start < 6 and entry.end > 9 for entry in tracks), "it spans two files"


def test_a_file_that_grows(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    path = recordings.write(tmp_path / "a.ts", range(20, 110))
    whole = path.read_bytes()
    command("run", path, *graph(out="whole"))
    path.write_bytes(whole[: len(whole) * 3 // 4])
    command("run", path, *graph("colour", "short"))
    shutil.copytree(tmp_path / "short", tmp_path / "long")
    # Only a long one keeps a checkpoint to go on from.
    for name, views_share in (("short", 0.01), ("long", 10)):
        monkeypatch.setattr("videoinfer.jobs.checkpoint_writer._MAX_VIEWS_SHARE", views_share)
        path.write_bytes(whole[: len(whole) * 3 // 4])
        command("run", path, *graph(out=name), "--overwrite")
        path.write_bytes(whole)
        assert command("run", path, *graph(out=name)).exit_code == 0
        out = tmp_path / name
        assert bool(summary(out)["sources"]["a.ts"]["resumed_from"]) == (name == "long")
        assert_same_index(out, tmp_path / "whole")
        assert "colour" in entries_in(out)


def test_other_models_entries_stay_while_they_are_true(graph, tmp_path, monkeypatch):
    def again(model, *flags, source=""):
        assert command("run", tmp_path / "in" / source, *graph(model), *flags).exit_code == 0
        return sources_by_model(out)

    def crash(*_):
        raise OutputError("before any checkpoint")

    a, out, both = tmp_path / "in/a.mp4", tmp_path / "out", {"a.mp4", "b.mp4"}
    for path in (a, a.with_stem("b")):
        recordings.write(path, range(45, 56))
    plain = "--model", tmp_path / "shapes.onnx", "--device", "cpu", "--out", out
    assert command("run", a.parent, *plain).exit_code == 0
    refused = command("run", a.parent, *graph())
    assert refused.exit_code == 2 and "changing its model, needs --overwrite" in refused.stderr
    assert again("texture", "--overwrite") == {"texture": both}
    # A new model, for one file at a time, and with a run that gets nowhere.
    assert again("colour", "--overwrite", source="a.mp4") == {"texture": both, "colour": {"a.mp4"}}
    with monkeypatch.context() as patch:
        patch.setattr(PipelineCore, "add", crash)
        assert command("run", a.with_stem("b"), *graph("colour"), "--overwrite").exit_code
    assert again("colour") == {"texture": both, "colour": both}
    # Another input under the same name.
    recordings.write(a, range(20, 28))
    assert again("colour", "--overwrite") == {"texture": {"b.mp4"}, "colour": both}
    assert_each_track_once(out, "colour")
    covering = "--overwrite", "--pixelate", "rectangle"
    assert again("texture", *covering) == {"texture": both}
    assert again("colour", *covering) == {"texture": both, "colour": both}
    for lost in (CheckpointStore.path_in(out), out / "summary.json", *out.glob("*.jsonl")):
        lost.unlink()
    assert again("texture") == {"texture": both}
    # A run that has no index of its own, and whose worker tells what it pixelates.
    assert command("run", a.parent, *plain, *covering, "--workers", 1).exit_code == 0
    assert sources_by_model(out) == {}


def test_a_joined_folder_whose_index_is_deleted_or_whose_file_changes(graph, tmp_path, monkeypatch):
    def run(model, *flags):
        return command("run", tmp_path / "gate", "--join", *graph(model), *flags)

    def failing(signature, index, *times):
        if index:
            raise OSError("before the second file")
        add(signature, index, *times)

    def stored():
        with closing(CheckpointStore(out)) as ledger:
            return ledger.entries()["gate"]

    out, add = tmp_path / "out", JoinedSignature.add
    _, last = recordings.write_pieces(tmp_path / "gate", [(0, 50), (50, 55)])
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    plain = "--join", "--model", tmp_path / "shapes.onnx", "--device", "cpu", "--out", out
    assert command("run", last.parent, *plain).exit_code == 0
    run("texture", "--overwrite")
    shutil.rmtree(out / ".videoinfer/index")
    assert run("texture").exit_code == 0
    assert_each_track_once(out, "texture")
    with monkeypatch.context() as patch:
        patch.setattr(JoinedSignature, "add", failing)
        assert run("colour", "--overwrite").exit_code
    # Clips of the earlier model's hits still find their files.
    assert (len(placed_parts(stored().stamp)), len(placed_parts(stored().index_stamp))) == (1, 2)
    assert command("search", out, "--like", next(out.glob("*/*.jpg"))).exit_code == 0
    assert (out / "search.html").exists()
    recordings.write(last, range(5))
    assert run("colour").exit_code == 0
    assert entries_in(out).keys() == {"colour"} and not (out / "search.html").exists()
    assert_each_track_once(out, "colour")


def test_python_replaces_its_own_entries_and_any_that_are_not_covered(graph, tmp_path):
    def run(model, frames, covered=None):
        def function(stream):
            tracks = stream.infer(vi.model(tmp_path / "shapes.onnx", size=160)).track()
            tracks.index(vi.model(tmp_path / f"{model}.onnx", task="embed"))
            if covered:
                stream.video(pixelate=covered)

        with vi.Pipeline(vi.Graph(function), out=out, device="cpu") as pipeline:
            pipeline.add_source(recordings.write(tmp_path / "a.mp4", frames))
            list(pipeline)
        assert_thumbnails_match(out)
        return {name: len(own) for name, own in entries_in(out).items()}

    out = tmp_path / "out"
    assert run("texture", range(45, 56)) == {"texture": 2}
    assert run("colour", range(45, 56)) == {"texture": 2, "colour": 2}
    assert run("texture", range(5)) == {"texture": 1, "colour": 2}
    assert run("texture", range(5), "rectangle") == {"texture": 1}


def test_a_camera_outlasts_a_kill_and_keeps_only_what_is_recent(graph, tmp_path):
    def tracks():
        entries = (entry for entry, _ in entries_in(out).get("texture", ()))
        return {e.id: e for e in entries if e.track_id is not None}

    out, clip = tmp_path / "out", Clip(frames=250, b_frames=0).write(tmp_path / "gate.mp4")
    flags = *graph(), clip, "--pace", "loop"
    with Server(tmp_path, *flags) as server:
        before = wait_for(tracks, pause=0.1)
        server.stop(signal.SIGKILL)
    with Server(tmp_path, *flags):
        wait_for(lambda: tracks().keys() > before.keys(), pause=0.1)
    earlier = tracks()
    assert len({entry.track_id for entry in earlier.values()}) == len(earlier)
    with Server(tmp_path, *flags, "--keep", "2s") as server:
        wait_for(lambda: not tracks().keys() & earlier.keys(), pause=0.1)
        # The patch never moves, so its track lasts.
        wait_for(lambda: any(e.wall_start < time.time() - 4 for e in tracks().values()), pause=0.1)
        server.clear()
        wait_for(lambda: not (entries_in(out) or any(out.glob("*.thumbnails/*.jpg"))), pause=0.1)
