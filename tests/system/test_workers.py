"""Jobs in several processes give what one process gives, whatever befalls a worker."""

import os
import resource
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import av
import psutil
import pyarrow.parquet
import pytest

import videoinfer as vi
from tests.conftest import emulate_gpus
from tests.fakes.emulated_gpu import open_emulated
from tests.support.clips import Clip
from tests.support.jobs import command, records, results, summary
from tests.support.projects import CLIPS, accounts, arguments, with_hazards, worker_ids
from tests.support.stored_entries import add_index, assert_each_track_once
from tests.support.waiting import wait_for
from videoinfer import devices
from videoinfer.jobs.cluster import launchers
from videoinfer.jobs.cluster.coordinator import Coordinator
from videoinfer.util import process

EMULATING = """\
from tests.fakes.emulated_gpu import EmulatedGpu, open_emulated
from videoinfer import devices
devices._open_gpu, EmulatedGpu.memory = open_emulated, lambda gpu: ({0}, {0})
"""


def workers_here():
    return [p for p in psutil.Process().children() if launchers.__name__ in p.cmdline()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def _no_worker_left():
    yield
    assert not workers_here()


def test_several_workers_and_one_that_is_killed(project, unbroken, tmp_path):
    flags, out = with_hazards(project, tmp_path, "meet", "kill-a.mp4-100"), tmp_path / "out"
    add_index(tmp_path)
    outcome = command(*flags, "--workers", 2, "--parquet")
    assert results(out) == results(unbroken), outcome.stderr
    assert accounts(out) == accounts(unbroken) and outcome.exit_code == 1
    assert "A worker died (Killed)" in outcome.stderr and "Workers: 2; 1 died" in outcome.stdout
    assert os.getpid() not in worker_ids(tmp_path)
    assert_each_track_once(out, "look")

    ours, theirs = summary(out), summary(unbroken)
    assert ours.keys() == theirs.keys() | {"workers"}
    assert ours["processed"] == theirs["processed"] and ours["limited_by"]
    assert ours["models"].keys() == theirs["models"].keys()
    assert ours["sources"]["a.mp4"]["resumed_from"] > 0
    for name in CLIPS:
        objects = sum(len(line["objects"]) for line in records(out / f"{name}.jsonl"))
        assert pyarrow.parquet.read_metadata(out / f"{name}.parquet").num_rows == objects
    assert command("report", out).exit_code == 0


def test_a_file_that_crashes_workers_twice_fails_alone(project, unbroken, tmp_path):
    flags, out = with_hazards(project, tmp_path, "crash-b.ts-40"), tmp_path / "out"
    outcome = command(*flags, "--workers", 1)
    reports, expected = summary(out)["sources"], results(unbroken)
    assert outcome.exit_code == 1 and summary(out)["workers"] == {"count": 1, "deaths": 2}
    assert reports["gate/b.ts"]["status"] == "failed"
    assert "its worker died twice (Segmentation fault)" in reports["gate/b.ts"]["message"]
    del expected["gate/b.ts.jsonl"]
    assert results(out, "*.jsonl") == expected

    (tmp_path / "crash-b.ts-40").unlink()
    assert "2 of 3 files are finished" in command(*flags).stderr
    assert (results(out), accounts(out)) == (results(unbroken), accounts(unbroken))


def test_a_video_outlasts_its_worker(project, tmp_path):
    flags = with_hazards(project, tmp_path, "kill-a.mp4-100")
    flags[1] = tmp_path / "in/a.mp4"
    command(*flags, "--workers", 1, "--video")
    assert summary(tmp_path / "out")["sources"]["a.mp4"]["resumed_from"] > 0
    with av.open(tmp_path / "out/a.mp4.annotated.mp4") as video:
        assert [round(frame.time * 25) for frame in video.decode()] == list(range(150))
    assert not results(tmp_path / "out", "*.part")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_is_stopped_leaves_no_worker_and_goes_on(project, unbroken, tmp_path, number):
    flags, out = with_hazards(project, tmp_path, "meet", "stall-a.mp4-100"), tmp_path / "out"
    program = [sys.executable, "-m", "videoinfer", *flags, "--workers", "2"]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True, process_group=0) as job:
        wait_for(lambda: not (tmp_path / "stall-a.mp4-100").exists())
        # A terminal and a service manager signal the whole group.
        (os.kill if number == signal.SIGKILL else os.killpg)(job.pid, number)
        told = job.communicate(timeout=60)[1]
    wait_for(lambda: all(map(is_gone, worker_ids(tmp_path))))
    assert "Traceback" not in told
    if number != signal.SIGKILL:
        assert job.returncode == 1 and "run the same command again" in told
        reports = summary(out)["sources"]
        assert reports.keys() == CLIPS.keys() and "stopped" in reports["a.mp4"]["message"]
        for own in reports.values():
            assert own["frames"] == own["processed"] + own["skipped"] + own["failed"]
    command(*flags)
    assert (results(out), accounts(out)) == (results(unbroken), accounts(unbroken))


def test_a_script_that_changes_under_a_job_never_mixes_results(project, unbroken, tmp_path):
    flags, script = with_hazards(project, tmp_path, "stall-a.mp4-100"), tmp_path / "graph.lua"
    program, text = (
        [sys.executable, "-m", "videoinfer", *flags, "--workers", "1"],
        script.read_text(),
    )
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as job:
        wait_for(lambda: not (tmp_path / "stall-a.mp4-100").exists())
        script.write_text(text.replace("every = 7", "every = 8"))
        os.kill(*worker_ids(tmp_path), signal.SIGKILL)
        assert "another graph" in job.communicate(timeout=60)[1]
    assert job.returncode == 1
    script.write_text(text)
    command(*flags)
    assert results(tmp_path / "out") == results(unbroken)


def test_a_write_that_fails_stops_all_with_one_message(project, tmp_path):
    outcome = subprocess.run(
        [sys.executable, "-B", "-m", "videoinfer", *arguments(project, tmp_path), "--workers", "2"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, 120_000)),
        capture_output=True,
        text=True,
    )
    assert outcome.returncode == 1 and outcome.stderr.count("error: cannot write") == 1
    assert "Traceback" not in outcome.stderr
    assert any(
        "the run failed" in (r["message"] or "") for r in summary(tmp_path)["sources"].values()
    )


def test_a_bad_model_is_told_once_and_nothing_is_written(videos, tmp_path):
    (tmp_path / "bad.onnx").write_text("not a model")
    flags = "--out", tmp_path / "out", "--model", tmp_path / "bad.onnx", "--device", "cpu"
    outcome = command("run", videos.folder, *flags, "--workers", 2)
    assert outcome.exit_code == 2 and outcome.stderr.count("error:") == 1
    assert outcome.stderr == command("run", videos.folder, *flags).stderr
    assert not (tmp_path / "out").exists()
    assert "workers is from 1 to" in command("run", videos.folder, *flags, "--workers", 0).stderr


def test_cameras_are_dealt_out_and_return_after_a_death(project, tmp_path):
    flags = with_hazards(project, tmp_path, "kill-a.mp4-live")
    for name in CLIPS:
        Clip(frames=60, container=CLIPS[name].container).write(tmp_path / "in" / name)
    command(*flags, "--workers", 2, "--pace", "once", "--parquet")
    ours = summary(tmp_path / "out")
    assert ours["workers"] == {"count": 2, "deaths": 1} and len(worker_ids(tmp_path)) >= 2
    assert ours["sources"]["a.mp4"]["frames"] > 60 and ours["latency_seconds"]["p99"] > 0
    assert all(own["finished"] for own in ours["sources"].values())
    for ending in ("jsonl", "parquet"):
        assert len(list(tmp_path.glob(f"out/a.mp4.*.{ending}"))) == 2


def test_python_gets_each_frame_once_although_workers_die(shapes_model, tmp_path):
    Clip(frames=1500, size=(80, 80)).write(tmp_path / "long.mp4")
    Clip(frames=30).write(tmp_path / "short.mp4")

    def run(**options):
        found = defaultdict(list)
        model = vi.model(shapes_model, size=96)
        for result in vi.run(tmp_path, model=model, track=True, device="cpu", **options):
            if options and result.frame == 100:
                for worker in workers_here():
                    worker.kill()
            boxes, ids = result.objects.xyxy.tolist(), result.objects.tracker_id.tolist()
            found[result.source].append((result.frame, result.time, boxes, ids))
        return found

    assert run(workers=2) == run()


def test_python_workers_end_with_the_loop_and_take_a_head_of_the_script(videos, shapes_model):
    class Constant(vi.Head):
        def decode(self, outputs):
            return {"label": "same"}

    model = vi.model(shapes_model, head=Constant, name="own")
    found = vi.run(videos.folder, model=model, device="cpu", workers=1)
    assert next(found).attributes["own"]["label"] == "same" and workers_here()
    found.close()
    with pytest.raises(vi.SettingsError, match="takes no workers"):
        next(vi.run(videos.folder, model=None, images=True, workers=2))


@pytest.mark.parametrize(("free_bytes", "workers"), [(80 * 2**30, 2), (6 * 2**30, 1)])
def test_a_gpu_gets_as_many_workers_as_fit(
    videos, shapes_model, tmp_path, monkeypatch, free_bytes, workers
):
    emulate_gpus(monkeypatch)
    monkeypatch.setattr("videoinfer.jobs.run.default_count", lambda *given, encodes: 2)
    monkeypatch.setattr(process, "_PROGRAM", EMULATING.format(free_bytes) + process._PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    flags = "--model", shapes_model, "--device", "cuda", "--engine", "onnxruntime"
    begin, left = Coordinator.begin, []
    monkeypatch.setattr(
        Coordinator,
        "begin",
        lambda own, *a: begin(own, *a) or left.append(len(own._launcher._connections)),
    )
    assert command("run", videos.folder, "--out", tmp_path, *flags).exit_code == 0
    assert left == [workers] and summary(tmp_path)["device"]["name"] == "cuda:0"
    for name, clip in videos.clips.items():
        assert len(records(tmp_path / f"{name}.jsonl")) == clip.frames


def test_workers_on_a_gpu(cuda, project, unbroken, tmp_path):
    flags = with_hazards(project, tmp_path, "meet", "kill-a.mp4-100")
    flags[flags.index("cpu")] = cuda["device"]
    command(*flags, "--engine", cuda["engine"], "--workers", 2)
    assert accounts(tmp_path / "out") == accounts(unbroken)
    assert {own["decoder"] for own in summary(tmp_path / "out")["sources"].values()} == {"nvdec"}


def test_a_model_for_any_gpu_stays_on_its_worker_s_own(videos, shapes_model, monkeypatch):
    def open_numbered(platform, index, copies):
        gpu = open_emulated(platform, index, copies)
        gpu.name = f"cuda:{index}"
        return gpu

    emulate_gpus(monkeypatch)
    monkeypatch.setattr(devices, "_open_gpu", open_numbered)
    model = vi.model(shapes_model, device="cuda", engine="onnxruntime")
    with vi.Pipeline(vi.Graph(lambda stream: stream.infer(model)), device="cuda:1") as pipeline:
        pipeline.add_source(videos.folder / "a.mp4")
        assert pipeline.summary()["models"]["shapes"]["device"] == "cuda:1"
