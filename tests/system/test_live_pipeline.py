"""Cameras that come and go in a running pipeline, and overload."""

import contextlib
import gc
import itertools
import sys
import threading
import time
from collections import defaultdict

import av
import psutil
import pytest

import videoinfer as vi
from tests.support.cameras import LOOP, PASSWORD, Camera, HttpCamera, MediaMtx, frame_index
from tests.support.clips import Clip
from tests.support.waiting import wait_for
from videoinfer.models.loaded import LoadedModel


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    return LOOP.write(tmp_path_factory.mktemp("loop") / "loop.mp4")


@pytest.fixture
def graph(shapes_model):
    return vi.Graph(lambda stream: stream.infer(vi.model(shapes_model, size=160)).track())


class Watcher:
    """Takes a pipeline's results on a thread, and notes what each frame showed."""

    def __init__(self, pipeline):
        self.pipeline = pipeline
        self.seen = defaultdict(list)
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()

    def _watch(self):
        for result in self.pipeline:
            clip = Clip(size=(result.width, result.height))
            box = result.objects[result.objects.labels == "rectangle"].xyxy[0]
            self.seen[result.source].append((result.frame, frame_index(clip, box), result.width))

    def report(self, name):
        return self.pipeline.summary()["sources"][name]

    def gets_more(self, name, count=10):
        before = len(self.seen[name])
        wait_for(lambda: len(self.seen[name]) >= before + count)

    def check_nothing_lost(self, name):
        """Every frame since the first, each the one after the last."""
        numbers, shown, _ = zip(*self.seen[name], strict=True)
        assert list(numbers) == list(range(numbers[0], numbers[-1] + 1))
        assert {(b - a) % LOOP.frames for a, b in itertools.pairwise(shown)} == {1}

    def close(self):
        self.pipeline.close()
        self._thread.join()
        for name, report in self.pipeline.summary()["sources"].items():
            parts = [report[key] for key in ("processed", "skipped", "dropped", "failed")]
            assert report["frames"] == sum(parts) and min(parts) >= 0
            assert name.startswith("brief") or report["processed"] == len(self.seen[name])


def test_a_file_at_its_own_pace(each_device, graph, loop):
    with vi.Pipeline(graph, **each_device) as pipeline:
        assert pipeline.add_source(loop, pace="once") == ["loop.mp4"]
        results = list(pipeline)
    report = pipeline.summary()["sources"]["loop.mp4"]
    assert (report["status"], report["state"], report["frames"]) == ("ok", "ended", 48)
    assert report["processed"] == len(results) == 48 - report["dropped"] > 0
    for result in results:
        assert abs(result.time - result.frame / 25) < 0.002
        assert abs(result.wall_time - results[0].wall_time - result.time + results[0].time) < 0.01
        box = result.objects[result.objects.labels == "rectangle"].xyxy[0]
        assert frame_index(LOOP, box) == result.frame


def test_one_camera_s_troubles_are_its_own(graph, caplog, patient):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(MediaMtx())
        steady = stack.enter_context(Camera(server.url("steady")))
        killed = stack.enter_context(Camera(server.url("killed", "rtmp")))
        stalled = stack.enter_context(Camera(server.url("stalled")))
        late = Camera(server.url("locked"))
        stack.callback(late.kill)
        pipeline = stack.enter_context(vi.Pipeline(graph, device="cpu"))
        for name, camera in {"steady": steady, "killed": killed, "stalled": stalled}.items():
            pipeline.add_source(camera.url, name=name)
        [locked] = pipeline.add_source(server.url("locked", password=PASSWORD))
        watcher = Watcher(pipeline)
        stack.callback(watcher.close)
        for name in ("steady", "killed", "stalled"):
            watcher.gets_more(name)
        assert watcher.report(locked)["state"] == "connecting"

        killed.kill()
        stalled.stall()
        late.start()
        wait_for(lambda: watcher.report("killed")["state"] == "reconnecting")
        killed.start(Clip(frames=48, b_frames=0, size=(480, 272)))
        wait_for(lambda: watcher.report("stalled")["state"] == "reconnecting")
        stalled.resume()
        wait_for(lambda: watcher.seen["killed"][-1][2] == 480)
        for name in ("stalled", locked, "steady"):
            watcher.gets_more(name)
    watcher.check_nothing_lost("steady")
    assert [watcher.report(name)["reconnects"] > 0 for name in ("steady", "killed", "stalled")] == [
        False,
        True,
        True,
    ]
    assert {report["status"] for report in pipeline.summary()["sources"].values()} == {"ok"}
    assert "s3cr" not in caplog.text + str(pipeline.summary())


def test_what_is_there_after_a_long_outage_is_a_new_object(shapes_model, patient):
    def patch_ids(count):
        found = (r.objects[r.objects.labels == "patch"] for r in itertools.islice(pipeline, count))
        return {int(objects.tracker_id[0]) for objects in found} - {-1}

    model = vi.model(shapes_model, size=160)
    graph = vi.Graph(lambda stream: stream.infer(model).track(lost_seconds=0.2))
    with HttpCamera() as camera, vi.Pipeline(graph, device="cpu") as pipeline:
        pipeline.add_source(camera.url)
        [before] = patch_ids(5)
        camera.kill()
        time.sleep(0.5)
        camera.start()
        wait_for(lambda: patch_ids(1) - {before}, seconds=20, pause=0)


def test_two_hundred_sources_come_and_go(graph, loop, patient):
    def open_decoders():
        return sum(type(item) is av.VideoCodecContext for item in gc.get_objects())

    process, decoders_at_first = psutil.Process(), open_decoders()

    def churn(rounds):
        for index in rounds:
            name = f"brief {index % 3}"
            if index % 2:
                pipeline.add_source(loop, name=name, pace="loop" if index % 4 == 1 else None)
            else:
                pipeline.add_source(camera.url, name=name)
            if index % 10 < 2:
                watcher.gets_more(name, 1)
            else:
                time.sleep(index % 7 * 0.005)
            pipeline.remove_source(name)
        wait_for(lambda: sum(t.name == "videoinfer-camera" for t in threading.enumerate()) == 1)
        watcher.gets_more("steady")
        watcher.seen = defaultdict(list, steady=watcher.seen["steady"])
        return process.num_threads(), process.num_fds(), process.memory_info().rss

    with (
        MediaMtx() as server,
        Camera(server.url("gate")) as camera,
        vi.Pipeline(graph, device="cpu") as pipeline,
    ):
        pipeline.add_source(camera.url, name="steady")
        # A pool starts its threads as files overlap, which the churn leaves to chance.
        for index in range(3):
            pipeline.add_source(loop, name=f"brief {index}")
        for index in range(3):
            pipeline.remove_source(f"brief {index}")
        with contextlib.closing(Watcher(pipeline)) as watcher:
            watcher.gets_more("steady")
            before, after = churn(range(50)), churn(range(50, 200))
    watcher.check_nothing_lost("steady")
    assert after[0] <= before[0] and after[1] <= before[1]
    assert after[2] - before[2] < 30e6
    assert list(pipeline._core.sources) == ["steady"]
    assert open_decoders() <= decoders_at_first + 1, "only the test's camera may have one"


def test_a_removed_source_gives_nothing_more_and_frees_its_name(graph, loop, videos):
    with vi.Pipeline(graph, device="cpu") as pipeline:
        pipeline.add_source(videos.folder / "a.mp4", name="gate", params={"lane": 2})
        with pytest.raises(vi.SettingsError, match="already a source"):
            pipeline.add_source(loop, name="Gate")
        next(iter(pipeline))
        pipeline.remove_source("gate")
        assert "removed" in pipeline.summary()["sources"]["gate"]["message"]
        with pytest.raises(vi.SettingsError, match="no source named"):
            pipeline.remove_source("gate")
        pipeline.add_source(videos.folder / "gate/c.MKV", name="gate")
        assert [(result.frame, result.width) for result in pipeline] == [(n, 240) for n in range(7)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pace": True}, "'once' or 'loop'"),
        ({"name": "../up"}, "starts with a dot"),
        ({"params": {"a": [1]}}, "text, numbers and booleans"),
        ({"params": {"a": "x" * 70_000}}, "at most 64 KiB"),
    ],
)
def test_bad_sources_are_refused(graph, loop, options, message):
    with vi.Pipeline(graph, device="cpu") as pipeline, pytest.raises(vi.SettingsError) as caught:
        pipeline.add_source(loop, **options)
    assert message in str(caught.value)


def test_overload_is_shared_and_counted(graph, loop, monkeypatch):
    run = LoadedModel.run
    monkeypatch.setattr(LoadedModel, "run", lambda *a: time.sleep(0.05) or run(*a))
    names = [f"camera {index}" for index in range(8)]
    with vi.Pipeline(graph, device="cpu") as pipeline:
        for name in names:
            pipeline.add_source(loop, name=name, pace="loop")
        with contextlib.closing(Watcher(pipeline)) as watcher:
            wait_for(lambda: sum(len(watcher.seen[name]) for name in names) > 160)
    counts = [len(watcher.seen[name]) for name in names]
    assert min(counts) > 0.6 * max(counts)
    for name in names:
        assert watcher.report(name)["dropped"] > 0
        assert all(shown == number % LOOP.frames for number, shown, _ in watcher.seen[name])
    assert pipeline.summary()["limited_by"] == "inference"


def test_a_new_graph_for_running_cameras(each_device, graph, loop, shapes_model):
    with vi.Pipeline(graph, **each_device) as pipeline:
        pipeline.add_source(loop, pace="loop")
        results = iter(pipeline)
        next(results)
        pipeline.reconfigure(vi.Graph(lambda s: s.infer(vi.model(shapes_model, labels=["patch"]))))
        changed = next(result for result in results if result.revision)
    assert list(changed.objects.labels) == ["patch"]


def test_a_rule_that_hangs_or_fails_is_its_own_source_s_trouble(
    shapes_model, loop, patient, caplog
):
    def rule(frame):
        if frame.source == "hangs":
            over.wait(60)
        elif frame.source == "exits":
            sys.exit(3)
        elif frame.source == "odd text":
            frame.tag("name", "\udc80")

    model, over, frames = vi.model(shapes_model, size=160), threading.Event(), []
    with vi.Pipeline(vi.Graph(lambda s: s.infer(model).rule(rule)), device="cpu") as pipeline:
        for name in ("hangs", "exits", "odd text", "steady"):
            pipeline.add_source(loop, name=name, pace="loop")
        steady = (result.frame for result in pipeline if result.source == "steady")
        frames += itertools.islice(steady, 40)
        reports = pipeline.summary()["sources"]
        over.set()
    assert frames == list(range(40)) and reports["hangs"]["processed"] == 0
    assert "SystemExit" in reports["exits"]["message"] and caplog.text.count("SystemExit") == 1
    assert "surrogates" in reports["odd text"]["message"]


@pytest.mark.parametrize("typed", ["rtsp:/me:s3cret@h/1", "rtsp//me:s3cret@h", "me:s3cret@h"])
def test_a_mistyped_url_is_not_shown(graph, typed):
    with vi.Pipeline(graph, device="cpu") as pipeline, pytest.raises(vi.SourceError) as caught:
        pipeline.add_source(typed)
    assert "s3cret" not in str(caught.value)
