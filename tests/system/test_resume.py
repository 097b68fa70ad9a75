"""Jobs that are killed, stopped, repeated or changed."""

import contextlib
import os
import random
import shutil
import sqlite3
import time

import pytest

from tests.support.clips import Clip
from tests.support.jobs import (
    command,
    records,
    results,
    start_command,
    store_as_format_1,
    summary,
    tuned,
)
from tests.support.projects import CLIPS, accounts, arguments, with_hazards
from tests.support.waiting import wait_for
from videoinfer.jobs.checkpoint_store import CheckpointStore
from videoinfer.jobs.job import Job
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.models.loaded import LoadedModel
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sinks.checkpoint import decrypt
from videoinfer.sources.spec import FileSignature


def written(out):
    with contextlib.suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in out.rglob("*.jsonl*"))
    return 0


def test_sigkill_at_twenty_seeded_moments(project, unbroken, tmp_path):
    size, expected, resumed = written(unbroken), results(unbroken), 0
    for seed in range(20):
        out, moments = tmp_path / str(seed), random.Random(seed)
        share = max(0, moments.uniform(-0.1, 0.95))
        job = start_command(*arguments(project, out), checkpoint_seconds=moments.choice([0, 0.05]))
        wait_for(lambda: out.exists() and written(out) >= share * size, pause=0.002)  # noqa: B023
        if seed % 2:
            # Or the disk's speed would decide whether any run has something to go on from.
            wait_for(job.has_checkpoint, pause=0.002)
        time.sleep(moments.uniform(0, 0.01))
        job.kill()
        job.join()
        for name, content in results(out, "*.jsonl").items():
            assert content == expected[name], "it looks finished, and is not"
        outcome = command(*arguments(project, out))
        assert results(out) == expected, f"seed {seed}: {outcome.stderr}"
        assert accounts(out) == accounts(unbroken)
        resumed += any(source["resumed_from"] for source in summary(out)["sources"].values())
    assert resumed >= 5


@pytest.fixture
def stop_after(monkeypatch):
    """Makes the next job stop once it has written so many frames, with checkpoints up to there."""
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    finish, limits = Job.finish, []

    def limited(job):
        take, limit = job._core.take, limits.pop() if limits else float("inf")
        job._core.take = lambda *a: job.stop() if job.progress()[1] >= limit else take(*a)
        finish(job)

    monkeypatch.setattr(Job, "finish", limited)
    return limits.append


def test_a_job_stopped_again_and_again(each_device, project, tmp_path, stop_after):
    def run(out):
        flags = arguments(project, out, each_device["device"])
        return command(*flags, "--engine", each_device["engine"])

    run(tmp_path / "whole")
    for _ in range(4):
        stop_after(50)
        assert run(tmp_path / "out").exit_code == 1
        assert results(tmp_path / "out", "*.part")
    assert "Resuming" in run(tmp_path / "out").stderr
    assert summary(tmp_path / "out")["processed"] < 200
    assert accounts(tmp_path / "out") == accounts(tmp_path / "whole")
    for name in CLIPS:
        whole, pieced = (records(tmp_path / out / f"{name}.jsonl") for out in ("whole", "out"))
        for key in ("frame", "time", "events"):
            assert [line.get(key) for line in pieced] == [line.get(key) for line in whole]


@pytest.fixture
def work(tmp_path, project):
    """A copy of the project to change, and the command that runs one model on it."""
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)

    def run(*flags, sources=("in",)):
        paths = [tmp_path / source for source in sources]
        model = [] if "--graph" in flags else ["--model", tmp_path / "shapes.onnx"]
        return command("run", *paths, "--out", tmp_path / "out", "--device", "cpu", *model, *flags)

    return run


def test_finished_files_are_not_opened_again(work, tmp_path, monkeypatch):
    first, before = work("--every", 3), results(tmp_path / "out")
    counts = accounts(tmp_path / "out")
    monkeypatch.setattr(VideoReader, "__init__", None)
    second = work("--every", 3, "--engine", "onnxruntime")
    assert second.exit_code == 0 and "3 of 3 files are finished" in second.stderr
    assert "50 rectangle" in first.stdout and "50 rectangle" in second.stdout
    assert (results(tmp_path / "out"), accounts(tmp_path / "out")) == (before, counts)


def test_new_files_join_and_deleted_results_are_made_again(work, tmp_path):
    work("--every", 3)
    before = results(tmp_path / "out")
    Clip().write(tmp_path / "in/new.mp4")
    (tmp_path / "out/gate/c.mkv.jsonl").unlink()
    assert work("--every", 3).exit_code == 0
    assert summary(tmp_path / "out")["processed"] == 2 + 3
    assert results(tmp_path / "out").items() > before.items()


def replace_in(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


CHANGES = {
    "script": (lambda at: replace_in(at / "graph.lua", b"every = 7", b"every = 8"), "another"),
    "rule": (lambda at: replace_in(at / "graph.lua", b"== 21", b"== 22"), "another"),
    "plugin": (lambda at: replace_in(at / "plugin.py", b"+ 1", b"+ 2"), "another"),
    "model": (lambda at: replace_in(at / "colour.onnx", b"\0\0\x80@", b"\0\0\x90@"), "another"),
    "settings": (lambda at: (at / "shapes.json").write_text('{"confidence": 0.8}'), "another"),
    "longer video": (lambda at: Clip(frames=250).write(at / "in/a.mp4"), "it has changed"),
    "same size": (lambda at: replace_in(at / "in/a.mp4", b"Lavf", b"Lavg"), "content differs"),
    "results": (lambda at: os.truncate(next(at.glob("out/a.mp4.jsonl*")), 99), "has been changed"),
}


@pytest.mark.parametrize("finished", [False, True])
def test_a_change_is_noticed_and_nothing_is_touched(work, tmp_path, stop_after, subtests, finished):
    flags = "--graph", tmp_path / "graph.lua", "--plugin", tmp_path / "plugin.py"
    stop_after(float("inf") if finished else 60)
    work(*flags, sources=["in/a.mp4"])
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name, (change, message) in CHANGES.items():
        with subtests.test(name):
            change(tmp_path)
            fails_alone = name in ("longer video", "same size")
            pattern = "*.jsonl*" if fails_alone else "*.json*"
            before = results(tmp_path / "out", pattern)
            outcome = work(*flags, sources=["in/a.mp4"])
            assert outcome.exit_code == (1 if fails_alone else 2)
            assert message in outcome.stderr and "--overwrite" in outcome.stderr
            assert results(tmp_path / "out", pattern) == before
        (tmp_path / "shapes.json").unlink(missing_ok=True)
        for path, content in files.items():
            path.write_bytes(content)
    replace_in(tmp_path / "graph.lua", b"local seen", b"-- A comment.\r\n  local seen")
    (tmp_path / "shapes.json").write_text('{"batch_size": 2}')
    assert "Resuming" in work(*flags, sources=["in/a.mp4"]).stderr


@pytest.mark.parametrize(
    "flags",
    [["--track"], ["--confidence", 0.5], ["--untagged-matrix", "bt601"], ["--write-params"]],
)
def test_other_flags_need_overwrite(work, tmp_path, flags):
    work(sources=["in/gate/c.mkv"])
    assert work(*flags, sources=["in/gate/c.mkv"]).exit_code == 2
    assert work(*flags, "--overwrite", sources=["in/gate/c.mkv"]).exit_code == 0
    assert summary(tmp_path / "out")["processed"] == 9
    assert work(*flags, sources=["in/gate/c.mkv"]).exit_code == 0
    assert len(records(tmp_path / "out/c.mkv.jsonl")) == 9


def test_a_large_file_is_known_by_its_ends_and_its_time(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(bytes(5 * 2**20))
    stamp = FileSignature.of(path)
    assert stamp.difference(shutil.copy2(path, tmp_path / "copy")) is None
    os.utime(path, (0, 0))
    assert "time" in stamp.difference(path)
    (tmp_path / "copy").write_bytes(bytes(5 * 2**20 - 1) + b"x")
    assert "content" in stamp.difference(tmp_path / "copy")


def test_one_folder_never_holds_two_graphs_unawares(work, tmp_path):
    work(sources=["in/gate/c.mkv"])
    Clip().write(tmp_path / "d.mp4")
    Clip().write(tmp_path / "e.mp4")
    assert work(sources=["d.mp4"]).exit_code == 0
    assert summary(tmp_path / "out")["sources"].keys() == {"c.mkv", "d.mp4"}
    assert "another model" in work("--track", sources=["e.mp4"]).stderr
    outcome = work("--track", "--overwrite", sources=["e.mp4"])
    assert "2 other source(s)" in outcome.stderr and len(results(tmp_path / "out")) == 3
    assert summary(tmp_path / "out")["sources"].keys() == {"e.mp4"}
    assert "no record of what made it" in work("--track", sources=["d.mp4"]).stderr


def test_a_name_once_given_is_kept(work, tmp_path):
    for frames, folder in enumerate("xyz", 2):
        Clip(frames=frames).write(tmp_path / folder / "a.mp4")
    work(sources=["y"])
    assert work(sources=["x", "y"]).exit_code == 0
    assert work(sources=["z"]).exit_code == 0
    assert work("--overwrite", sources=["x/a.mp4"]).exit_code == 0
    lengths = {name: text.count(b"\n") for name, text in results(tmp_path / "out").items()}
    assert lengths == {"a.mp4.jsonl": 3, "a~2.mp4.jsonl": 2, "a~3.mp4.jsonl": 4}


def test_folders_may_move(work, tmp_path, stop_after):
    stop_after(60)
    work()
    (tmp_path / "in").rename(tmp_path / "elsewhere")
    assert "Resuming" in work(sources=["elsewhere"]).stderr
    assert results(tmp_path / "out").keys() == {f"{name}.jsonl" for name in CLIPS}


def test_a_second_run_on_one_folder_is_refused(work, project, tmp_path):
    # The first run stalls, so that it cannot end before the others have asked.
    job = start_command(*with_hazards(project, tmp_path, "stall-a.mp4-140"), checkpoint_seconds=0)
    try:
        wait_for(lambda: job.has_checkpoint() and not (tmp_path / "stall-a.mp4-140").exists())
        for flags in [], ["--overwrite"]:
            outcome = work(*flags)
            assert outcome.exit_code == 2 and "another run is using" in outcome.stderr
        assert job.is_alive() and (tmp_path / "out/a.mp4.jsonl.part").stat().st_size
    finally:
        job.kill()
        job.join()


def test_a_crash_just_before_the_renaming(work, tmp_path):
    work(sources=["in/gate/c.mkv"])
    (tmp_path / "out/c.mkv.jsonl").rename(tmp_path / "out/c.mkv.jsonl.part")
    assert work(sources=["in/gate/c.mkv"]).exit_code == 0
    assert results(tmp_path / "out").keys() == {"c.mkv.jsonl"}
    assert summary(tmp_path / "out")["processed"] == 0


def test_a_ledger_that_cannot_be_read(work, tmp_path):
    work(sources=["in/gate/c.mkv"])
    path = CheckpointStore.path_in(tmp_path / "out")
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    assert "newer videoinfer" in work("--overwrite").stderr
    path.write_bytes(b"garbage" * 999)
    outcome = work()
    assert outcome.exit_code == 2 and "is damaged" in outcome.stderr
    assert results(tmp_path / "out").keys() == {"c.mkv.jsonl"}


def test_state_that_cannot_be_saved_is_said_once(work, tmp_path, stop_after):
    (tmp_path / "plugin.py").write_text("def count(frame): frame.state['odd'] = object()")
    flags = "--graph", tmp_path / "graph.lua", "--plugin", tmp_path / "plugin.py"
    stop_after(60)
    assert work(*flags, sources=["in/a.mp4"]).stderr.count("frame.state['odd']") == 1
    work(*flags, sources=["in/a.mp4"])
    assert [line["frame"] for line in records(tmp_path / "out/a.mp4.jsonl")] == list(range(150))


def test_a_missing_file_neither_takes_nor_loses_results(work, tmp_path):
    work(sources=["in/gate"])
    before, other = results(tmp_path / "out"), Clip().write(tmp_path / "other.mp4")
    outcome = work(sources=["typo/c.mkv", other])
    assert outcome.exit_code == 1 and "c~2.mkv: no such file" in outcome.stderr
    (tmp_path / "in/gate/c.mkv").unlink()
    outcome = work("--overwrite", sources=["in/gate/c.mkv", other])
    assert outcome.exit_code == 1 and "left as they are" in outcome.stderr
    reports = summary(tmp_path / "out")["sources"]
    assert reports["c.mkv"].keys() == reports["other.mp4"].keys()
    assert results(tmp_path / "out").items() > before.items()


def test_overwriting_spares_another_file_of_the_same_name(work, tmp_path):
    for frames, folder in (2, "x"), (3, "y"):
        Clip(frames=frames).write(tmp_path / folder / "a.mp4")
        work("--overwrite", sources=[folder])
    assert [len(records(tmp_path / f"out/{name}.mp4.jsonl")) for name in ("a", "a~2")] == [2, 3]


def test_a_file_that_grows_while_it_is_read_is_not_finished(work, tmp_path, monkeypatch):
    path, usual = tmp_path / "in/gate/b.ts", VideoReader.read

    def read(reader, **options):
        if (frame := usual(reader, **options)) is None:
            path.write_bytes(path.read_bytes() * 2)
        return frame

    monkeypatch.setattr(VideoReader, "read", read)
    outcome = work(sources=[path])
    assert outcome.exit_code == 1 and "changed while it was being read" in outcome.stderr
    assert results(tmp_path / "out").keys() == {"b.ts.jsonl.part"}


def test_a_file_that_is_being_written_goes_on_from_before_its_end(work, tmp_path, monkeypatch):
    path = Clip(frames=120, container="mpegts").write(tmp_path / "dvr/a.ts")
    whole, usual = path.read_bytes(), VideoReader.read
    work("--track", sources=["dvr"])
    expected = results(tmp_path / "out")

    def read(reader, **options):
        if (frame := usual(reader, **options)) is None:
            path.write_bytes(whole)
        return frame

    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    path.write_bytes(whole[: len(whole) * 2 // 3])
    with monkeypatch.context() as patch:
        patch.setattr(VideoReader, "read", read)
        assert work("--track", "--overwrite", sources=["dvr"]).exit_code == 1
    first_end = len(records(tmp_path / "out/a.ts.jsonl.part"))
    assert work("--track", sources=["dvr"]).exit_code == 0
    assert 0 < summary(tmp_path / "out")["sources"]["a.ts"]["resumed_from"] <= first_end - 32
    assert results(tmp_path / "out") == expected


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("container", ["mpegts", "matroska"])
def test_a_file_that_has_grown_goes_on(work, tmp_path, stop_after, container, finished):
    path = Clip(frames=200, container=container).write(tmp_path / "dvr/a.ts")
    whole, out, flags = path.read_bytes(), tmp_path / "out", ("--track", "--parquet")
    work(*flags, sources=["dvr"])
    expected = results(out), accounts(out)
    # A recorder fills in the header when it has finished.
    path.write_bytes(whole[: len(whole) * 2 // 3].replace(b"Lavf", b"Lavg"))
    stop_after(float("inf") if finished else 40)
    work(*flags, "--overwrite", sources=["dvr"])
    assert (out / "a.ts.parquet").exists() == finished
    path.write_bytes(whole)
    assert work("--track", sources=["dvr"]).exit_code == 0
    assert (results(out), accounts(out)) == expected
    assert summary(out)["sources"]["a.ts"]["resumed_from"] >= 32
    assert not (out / "a.ts.parquet").exists()


def test_a_file_that_has_changed_fails_alone(work, tmp_path):
    work(sources=["in/gate"])
    before = results(tmp_path / "out")
    Clip(frames=5, container="matroska").write(tmp_path / "in/gate/c.mkv")
    Clip().write(tmp_path / "in/gate/new.mp4")
    assert work(sources=["in/gate"]).exit_code == 1
    statuses = {name: own["status"] for name, own in summary(tmp_path / "out")["sources"].items()}
    assert statuses == {"b.ts": "ok", "c.mkv": "failed", "new.mp4": "ok"}
    assert results(tmp_path / "out").items() > before.items()


def test_redoing_a_file_removes_all_that_was_made_of_it(work, tmp_path):
    out, sources = tmp_path / "out", ["in/gate/c.mkv"]
    work("--video", "--parquet", sources=sources)
    (out / "c.mkv.crops").mkdir()
    for name in ("3-0.jpg", "20260101T000000Z-3-0.jpg"):
        (out / "c.mkv.crops" / name).touch()
    (out / "c.mkv.jsonl").unlink()
    assert work(sources=sources).exit_code == 0
    left = {path.name for path in out.glob("c.mkv*/**/*")} | set(results(out, "c.mkv.*l"))
    assert left == {"20260101T000000Z-3-0.jpg", "c.mkv.jsonl"}
    assert not [*out.glob("*.parquet"), *out.glob("*.mp4")]


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text in path.read_bytes()]


def test_params_are_not_stored(work, tmp_path):
    def run(name, size=160):
        (tmp_path / "list.csv").write_text(f"url,name,every,token\nin/gate/c.mkv,{name},2,s3cret")
        (tmp_path / "graph.lua").write_text(f"""function graph(stream)
          local shapes = vi.model {{ file = "shapes.onnx", size = {size} }}
          stream:infer(shapes, {{ every = tonumber(stream.params.every or 1) }})
        end""")
        flags = "--graph", tmp_path / "graph.lua", "--sources", tmp_path / "list.csv"
        return work(*flags, sources=[])

    assert run("one").exit_code == run("two").exit_code == 0
    assert summary(tmp_path / "out")["sources"].keys() == {"one", "two"}
    assert not files_with(b"s3cret", tmp_path / "out")
    assert "another model" in run("three", size=96).stderr


@pytest.mark.parametrize("format", [1, 2])
def test_params_that_a_rule_can_reach_are_not_stored(work, tmp_path, stop_after, format):
    (tmp_path / "list.csv").write_text("url,token\nin/a.mp4,s3cret")
    (tmp_path / "graph.lua").write_text("""function graph(stream)
      local header, count = "Bearer " .. stream.params.token, 0
      stream:infer(vi.model { file = "shapes.onnx", size = 96 }):rule(function(frame)
        count = count + 1
        assert(count == frame.frame + 1 and header:sub(8) == stream.params.token)
      end)
    end""")
    out = tmp_path / "out"
    flags = "--graph", tmp_path / "graph.lua", "--sources", tmp_path / "list.csv"
    stop_after(40)
    work(*flags, sources=[])
    if format == 1:
        with contextlib.closing(CheckpointStore(out)) as ledger:
            [entry], params = ledger.entries().values(), {"token": "s3cret"}
        clear = {"params": params, "checkpoint": decrypt(entry.checkpoint, params)}
        store_as_format_1(out, clear)
        assert files_with(b"Bearer s3cret", out)
        CheckpointStore(out).close()
    assert not files_with(b"s3cret", out)
    assert work(*flags, sources=[]).exit_code == 0
    assert summary(out)["sources"]["a.mp4"]["resumed_from"] >= 32
    assert not files_with(b"s3cret", out)


def test_params_leave_a_ledger_of_format_1(work, tmp_path):
    work(sources=["in/gate/c.mkv"])
    store_as_format_1(tmp_path / "out", {"params": {"token": "s3cret" * 2000}})
    assert files_with(b"s3cret", tmp_path / "out")
    assert work(sources=["in/gate/b.ts"]).exit_code == 0
    assert summary(tmp_path / "out")["sources"].keys() == {"c.mkv", "b.ts"}
    assert not files_with(b"s3cret", tmp_path / "out")


def test_a_slow_graph_has_a_checkpoint_after_its_first_burst(
    work, tmp_path, stop_after, monkeypatch
):
    run = LoadedModel.run
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0.2, streams=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoadedModel, "run", lambda *a: time.sleep(0.03) or run(*a))
        stop_after(16)
        work(sources=["in/a.mp4"])
    work(sources=["in/a.mp4"])
    assert summary(tmp_path / "out")["sources"]["a.mp4"]["resumed_from"] == 16
