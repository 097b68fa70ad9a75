"""Annotated videos from jobs and pipelines: whole, true to their sources, and resumable."""

import errno
import json
import random
import re
import shutil
import threading
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
import pytest

import videoinfer as vi
from tests.support.cameras import LOOP, MediaMtx
from tests.support.clips import COLOURS, Clip
from tests.support.jobs import command, results, start_command, summary
from tests.support.running import run_graph
from tests.support.waiting import free_port, wait_for
from videoinfer.errors import OutputError, writing
from videoinfer.media.decode.live.reader import LiveReader
from videoinfer.media.encode.file_writer import FileWriter
from videoinfer.media.encode.live_writers import SegmentWriter

UNDRAWN = {"boxes": False, "labels": False, "trail_seconds": 0}


def decoded(path):
    """Times, and RGB frames by the file's own tags."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    assert {(frame.colorspace, frame.color_range) for frame in frames} == {(1, 1)}
    images = [frame.to_ndarray(format="rgb24", src_colorspace="itu709") for frame in frames]
    return np.array([frame.time for frame in frames]), np.array(images, int)


@dataclass(frozen=True)
class Uneven(Clip):
    def _frame(self, index):
        frame = super()._frame(index)
        frame.pts, frame.time_base = index + index // 3 * 2, Fraction(1, 25)
        return frame


@pytest.mark.parametrize(
    "clip",
    [
        Clip(frames=9, rotation=90),
        Clip(frames=9, full_range=True, standard="bt601", mirrored=True),
        Uneven(frames=9, pixel_format="yuv420p10le"),
    ],
    ids=["turned", "full-range", "variable-rate"],
)
def test_frames_times_and_colours_are_the_sources(each_device, clip, shapes_model, tmp_path):
    path = clip.write(tmp_path / "a.mp4")
    with av.open(str(path)) as container:
        expected = [frame.time for frame in container.decode(video=0)]
    found, report = run_graph(
        lambda s: s.video(**UNDRAWN).infer(shapes_model, every=4), path, out=tmp_path, **each_device
    )
    clip.check_objects(found[-1].objects, 8)
    assert [result.frame for result in found] == [0, 4, 8]
    times, images = decoded(tmp_path / "a.mp4.annotated.mp4")
    np.testing.assert_allclose(times, np.subtract(expected, expected[0]), atol=0.001)
    for index, image in enumerate(images):
        assert np.abs(image[:20] - 128).max() <= 5
        for label, (x0, y0, x1, y1) in clip.boxes(index).items():
            middle = image[y0 + 6 : y1 - 6, x0 + 6 : x1 - 6]
            assert np.abs(middle.mean((0, 1)) - COLOURS[label]).max() <= 5
            assert np.abs(image[(y0 + y1) // 2, [x0 + 1, x1 - 2]] - 128).max(axis=1).min() > 30
    source = report["sources"]["a.mp4"]
    assert (source["frames"], source["skipped"], source["videos"][0]["frames"]) == (9, 6, 9)
    assert sorted(item.name for item in tmp_path.iterdir()) == ["a.mp4", "a.mp4.annotated.mp4"]


def test_what_one_node_found_is_held_while_its_twin_runs(shapes_model, tmp_path):
    def graph(stream):
        stream.region(box=[0, 0, 1, 0.5]).infer(shapes_model)
        stream.region(box=[0, 0.5, 1, 1]).infer(shapes_model, every=6)
        stream.video()

    clip = Clip(frames=6)
    found, _ = run_graph(graph, clip.write(tmp_path / "a.mp4"), out=tmp_path)
    assert [result.objects.models.tolist() for result in found[:2]] == [["shapes"] * 2, ["shapes"]]
    _, images = decoded(tmp_path / "a.mp4.annotated.mp4")
    x0, y0, x1, _ = clip.boxes(0)["patch"]
    assert (np.abs(images[:, y0 - 4, x0:x1] - 128).mean((1, 2)) > 20).all()


def test_the_flag_draws_and_changes_no_record(videos, shapes_model, tmp_path):
    inputs = shutil.copytree(videos.folder, tmp_path / "in")
    flags = "--model", shapes_model, "--device", "cpu", "--track", "--every", 20
    assert command("run", inputs, "--out", tmp_path / "plain", *flags).exit_code == 0
    for more in [], ["--overwrite"]:
        outcome = command("run", inputs, "--out", inputs, "--video", *flags, *more)
        assert outcome.exit_code == 0 and "3 encoded by libx264" in outcome.stdout
    assert results(inputs) == results(tmp_path / "plain") and not results(inputs, "*.part")
    for name, clip in videos.clips.items():
        _, images = decoded(inputs / f"{name}.annotated.mp4")
        x0, y0, x1, _ = clip.boxes(0)["patch"]
        # The label stays over the frames that are skipped.
        assert (np.abs(images[:, y0 - 4, x0:x1] - 128).mean((1, 2)) > 20).all()
        assert len(images) == clip.frames
    assert "another model, graph" in command("run", inputs, "--out", inputs, *flags).stderr
    command("run", inputs, "--out", inputs, *flags, "--overwrite")
    assert not results(inputs, "*.annotated.*")


def test_run_in_python_leaves_nothing_unfinished(videos, shapes_model, tmp_path):
    path = Clip(frames=120).write(tmp_path / "long.mp4")
    running = vi.run(path, model=shapes_model, device="cpu", video=tmp_path / "out")
    next(running)
    running.close()
    assert not list((tmp_path / "out").iterdir())
    list(vi.run(videos.folder / "gate", model=shapes_model, device="cpu", video=tmp_path / "out"))
    assert sorted(results(tmp_path / "out", "*")) == ["b.mp4.annotated.mp4", "c.MKV.annotated.mp4"]


@dataclass(frozen=True)
class Resting(Clip):
    def boxes(self, index):
        return super().boxes(index if index // 48 != 1 else 47)


def test_sigkill_leaves_one_whole_video_and_the_same_counts(shapes_model, tmp_path):
    path = Resting(frames=190).write(tmp_path / "in" / "a.mp4")
    script = tmp_path / "graph.lua"
    script.write_text(f"""function graph(stream)
        stream:motion {{ hold_seconds = 0.1, refresh_seconds = 0.7 }}
          :infer(vi.model {{ file = "{shapes_model}", size = 160 }}, {{ every = 3 }})
          :track {{ lost_seconds = 0.2 }}
          :line {{ name = "gate", points = {{ {{ 0.4, 0.9 }}, {{ 0.4, 0.1 }} }} }}
          :zone {{ name = "right", points = {{ {{0.6, 0}}, {{1, 0}}, {{1, 1}}, {{0.6, 1}} }} }}
          :crops():video {{ b_frames = 2 }}
        end""")

    def arguments(out):
        return "run", path, "--out", out, "--graph", script, "--device", "cpu"

    def outcome(out):
        report = summary(out)["sources"]["a.mp4"]
        return results(out), results(out, "*.jpg"), report | {"resumed_from": 0}

    assert command(*arguments(tmp_path / "whole")).exit_code == 0
    expected, resumed = outcome(tmp_path / "whole"), 0
    times, images = decoded(tmp_path / "whole/a.mp4.annotated.mp4")
    assert expected[2]["still"] > 8 and expected[2]["lines"] == {"gate": {"in": 3, "out": 0}}
    for seed in range(5):
        out, size = tmp_path / str(seed), len(expected[0]["a.mp4.jsonl"])
        size *= random.Random(seed).uniform(0.1, 1)
        job = start_command(*arguments(out), checkpoint_seconds=0)
        part, whole = out / "a.mp4.jsonl.part", out / "a.mp4.jsonl"
        wait_for(lambda: whole.exists() or length_of(part) >= size, pause=0.002)  # noqa: B023
        wait_for(job.has_checkpoint, pause=0.002)
        job.kill()
        job.join()
        if seed == 4:
            (out / "a.mp4.annotated.mp4.part").unlink(missing_ok=True)
        assert command(*arguments(out)).exit_code == 0
        assert outcome(out) == expected and not results(out, "*.part")
        own_times, own_images = decoded(out / "a.mp4.annotated.mp4")
        assert own_times.tolist() == times.tolist()
        assert (np.abs(own_images - images) > 100).sum((1, 2, 3)).max() < 10
        resumed += summary(out)["sources"]["a.mp4"]["resumed_from"] > 0
    assert resumed


def length_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_full_disk_stops_the_job_and_other_faults_one_file(
    code, videos, shapes_model, tmp_path, monkeypatch
):
    def failing(file, nv12, seconds):
        with writing(file.path):
            if file.path.name.startswith("a.mp4") and seconds > 1:
                raise OSError(code, "no")
        write(file, nv12, seconds)

    write = FileWriter.write
    flags = "run", videos.folder, "--out", tmp_path, "--model", shapes_model, "--video"
    with monkeypatch.context() as patch:
        patch.setattr(FileWriter, "write", failing)
        outcome = command(*flags)
    assert outcome.exit_code == 1 and "a.mp4.annotated.mp4: no" in outcome.stderr
    assert ("To go on" in outcome.stderr) == (code == errno.ENOSPC)
    assert not (tmp_path / "a.mp4.jsonl").exists()
    assert code == errno.ENOSPC or (tmp_path / "gate/c.MKV.annotated.mp4").exists()
    assert command(*flags).exit_code == 0
    assert len(decoded(tmp_path / "a.mp4.annotated.mp4")[0]) == 40


def test_a_live_source_is_recorded_in_rotating_files(shapes_model, tmp_path, patient):
    path, out = LOOP.write(tmp_path / "gate.mp4"), tmp_path / "out"
    flags = "--model", shapes_model, "--pace", "once", "--rotate-seconds", 1, "--every", 2
    assert command("run", path, "--out", out, "--video", *flags).exit_code == 0
    names = sorted(results(out, "*.mp4"))
    assert len(names) > 1
    assert all(re.fullmatch(r"gate\.mp4\.\d{8}T\d{6}Z\.annotated\.mp4", name) for name in names)
    [report] = summary(out)["sources"]["gate.mp4"]["videos"]
    assert sum(len(decoded(out / name)[0]) for name in names) == report["frames"]
    assert report["frames"] + report["dropped"] == 48


def test_frames_that_sampling_leaves_out_are_not_dropped(shapes_model, tmp_path, patient):
    path, out = LOOP.write(tmp_path / "gate.mp4"), tmp_path / "out"
    flags = "--model", shapes_model, "--pace", "once", "--fps", 3
    assert command("run", path, "--out", out, "--video", *flags).exit_code == 0
    source = summary(out)["sources"]["gate.mp4"]
    [report] = source["videos"]
    assert 1 < report["frames"] == source["processed"] < 12
    assert report["dropped"] == 0


def test_a_stuck_or_broken_recording_costs_no_result(shapes_model, tmp_path, monkeypatch, patient):
    def stuck(*_):
        assert released.wait(60)
        raise OutputError("it broke")

    released = threading.Event()
    monkeypatch.setattr(SegmentWriter, "write", stuck)
    graph = vi.Graph(lambda stream: stream.infer(shapes_model).video())
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(LOOP.write(tmp_path / "gate.mp4"), pace="once")
        for result in pipeline:
            if result.frame == 47:
                released.set()
    report = pipeline.summary()["sources"]["gate.mp4"]
    assert (report["status"], report["processed"]) == ("ok", 48)
    assert (
        report["videos"][0].items() >= {"frames": 0, "dropped": 48, "message": "it broke"}.items()
    )


def test_a_camera_outlives_a_stream_that_cannot_be_encoded(shapes_model, tmp_path, patient):
    options = {"url": f"rtsp://127.0.0.1:{free_port()}/a", "codec": "hevc"}
    graph = vi.Graph(lambda stream: stream.infer(shapes_model).video(**options))
    with vi.Pipeline(graph, device="cpu") as pipeline:
        pipeline.add_source(Clip((80, 60), frames=12).write(tmp_path / "a.mp4"), pace="once")
        assert len(list(pipeline)) == 12
    [report] = pipeline.summary()["sources"]["a.mp4"]["videos"]
    assert report["dropped"] == 12 and "from 64 to" in report["message"]


def test_frames_that_a_camera_drops_are_counted_for_its_video(
    shapes_model, tmp_path, monkeypatch, patient
):
    def lossy(feed, *arguments):
        return [frame for frame in take(feed, *arguments) if frame.number not in (3, 4)]

    take = LiveReader.take
    monkeypatch.setattr(LiveReader, "take", lossy)
    graph = vi.Graph(lambda stream: stream.infer(shapes_model).video())
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(Clip(frames=12).write(tmp_path / "a.mp4"), pace="once")
        list(pipeline)
    [report] = pipeline.summary()["sources"]["a.mp4"]["videos"]
    assert (report["frames"], report["dropped"]) == (10, 2)


@pytest.mark.parametrize(("protocol", "pace"), [("rtsp", "loop"), ("rtmp", None)])
def test_a_published_video_is_read_back(protocol, pace, shapes_model, tmp_path):
    path, seen = Clip(frames=48 if pace else 1500, size=(160, 120)).write(tmp_path / "a.mp4"), []
    with MediaMtx() as server:
        url = server.url("out/{source}", protocol)
        graph = vi.Graph(lambda s: s.infer(shapes_model, every=8).video(url=url, **UNDRAWN))
        with (
            vi.Pipeline(graph, device="cpu") as publishing,
            vi.Pipeline(vi.Graph(lambda s: s.infer(shapes_model)), device="cpu") as reading,
        ):
            publishing.add_source(path, name="gate", pace=pace)
            consumer = threading.Thread(target=list, args=[publishing])
            consumer.start()
            reading.add_source(server.url("out/gate"))
            for result in reading:
                seen.append(sorted(result.objects.labels))
                if len(seen) == 10:
                    break
        consumer.join()
    assert seen == [["patch", "rectangle"]] * 10
    [report] = publishing.summary()["sources"]["gate"]["videos"]
    assert report["target"] == server.url("out/gate", protocol) and report["frames"] >= 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codek": "hevc"}, "unknown option 'codek'; did you mean 'codec'?"),
        ({"pixelate": "rectangel"}, "unknown label 'rectangel'; did you mean 'rectangle'?"),
        ({"font": "missing.ttf"}, "missing.ttf"),
        ({"url": "http://user:secret@127.0.0.1/a"}, "must start with one of rtsp://"),
    ],
)
def test_mistakes(options, message, videos, shapes_model, tmp_path):
    with pytest.raises(vi.SettingsError, match=re.escape(message)) as raised:
        run_graph(lambda s: s.infer(shapes_model).video(**options), videos.folder, out=tmp_path)
    assert "secret" not in str(raised.value) and "video" in str(raised.value)


def test_what_would_mostly_be_bare_cannot_be_pixelated(videos, shapes_model, tmp_path):
    patches = vi.model(shapes_model, labels="patch", name="patches")
    for build, cause in [
        (lambda s: s.infer(patches), "`labels` leave it out"),
        (lambda s: s.infer(patches).track().infer(shapes_model, every=5), "on some frames only"),
    ]:
        with pytest.raises(vi.SettingsError, match=f"'rectangle' cannot be pixelated.*{cause}"):
            run_graph(lambda s: build(s).video(pixelate="rectangle"), videos.folder, out=tmp_path)  # noqa: B023


def test_check_shows_no_password(shapes_model, tmp_path):
    url = json.dumps("rtsp://user:secret@127.0.0.1/a")
    script = tmp_path / "a.lua"
    script.write_text(f'function graph(s) s:infer("{shapes_model}"):video {{ url = {url} }} end')
    shown = command("check", script).stdout
    assert "127.0.0.1/a" in shown and "secret" not in shown
