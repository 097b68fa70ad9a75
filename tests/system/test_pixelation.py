"""What a graph pixelates is legible in none of a source's pictures."""

import contextlib
import json
from dataclasses import dataclass

import av
import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.contract.test_stored_jobs import unpack
from tests.support.clips import COLOURS, Clip
from tests.support.jobs import command, summary, tuned
from tests.support.running import run_graph
from tests.support.waiting import wait_for
from videoinfer.config import RunConfig
from videoinfer.devices import open_device
from videoinfer.graph import pixelation
from videoinfer.graph.builder import nodes_for, with_outputs
from videoinfer.graph.plan import ExecutionPlan
from videoinfer.jobs.checkpoint_store import CheckpointStore
from videoinfer.media.encode.file_writer import FileWriter
from videoinfer.overlay.regions import RegionTracker
from videoinfer.runtime.core import PipelineCore
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.runtime.source import Source
from videoinfer.server.snapshots import SnapshotCache
from videoinfer.sources.spec import SourceSpec
from videoinfer.util.options import as_shown

UNDRAWN = {"boxes": False, "labels": False, "trail_seconds": 0}
COVERED = UNDRAWN | {"pixelate": "rectangle"}
URL = "rtsp://127.0.0.1:8554/a"


@dataclass(frozen=True)
class Striped(Clip):
    """A rectangle with stripes on it, which has another colour when `missed`.

    It moves from frame `first` on, but not while `resting`. The top left corner has stripes too.
    """

    size: tuple[int, int] = (320, 192)
    frames: int = 48
    first: int = 0
    last: int = 10**6
    speed: int = 4
    missed: tuple[int, ...] = ()
    resting: range = range(0)

    def left(self, index):
        steps = sum(step not in self.resting for step in range(self.first, index))
        return 8 + 240 - abs(240 - self.speed * steps % 480)

    def shown(self, index):
        rgb, left = np.full((self.size[1], self.size[0], 3), 128, np.uint8), self.left(index)
        rgb[np.arange(self.size[1]) % 8 < 4, :32] = 255
        rgb[24:] = 128
        if self.first <= index <= self.last:
            colour = (220, 40, 110) if index in self.missed else COLOURS["rectangle"]
            rgb[100:164, left : left + 64] = colour
            for row in range(116, 148, 8):
                rgb[row : row + 4, left + 16 : left + 48] = 255
        return rgb

    def is_legible(self, grey, index):
        left = self.left(index) + 16
        return any(has_stripes(grey[116:148, x : x + 8]) for x in range(left, left + 32, 8))

    def legible(self, greys):
        return [index for index, grey in enumerate(greys) if self.is_legible(grey, index)]


def has_stripes(part):
    part = part.astype(int)
    return np.abs(part[4:] - part[:-4]).mean() > 80


def all_hidden(greys):
    return [index for index, grey in enumerate(greys) if not has_stripes(grey[:24, :32])]


def greys_of(folder):
    [path] = folder.glob("*.annotated.mp4")
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="gray") for frame in file.decode(video=0)]


@pytest.fixture(scope="module")
def detector(shapes_model):
    return vi.model(shapes_model, size=320)


@pytest.fixture
def film(tmp_path):
    def run(clip, graph, **options):
        found, report = run_graph(graph, clip.write(tmp_path / "a.mp4"), out=tmp_path, **options)
        greys = greys_of(tmp_path)
        assert len(greys) == clip.frames
        return greys, found, report["sources"]["a.mp4"]

    return run


def test_misses_and_skipped_frames_are_covered(each_device, film, detector):
    clip = Striped(first=11, missed=(25, *range(33, 42)))
    greys, found, _ = film(
        clip, lambda s: s.infer(detector, every=5).video(**COVERED), **each_device
    )
    assert [result.frame for result in found if len(result.objects)] == [15, 20, 30, 45]
    assert not clip.legible(greys) and all_hidden(greys) == [46, 47]


def test_what_comes_after_the_last_run_is_covered(film, detector):
    clip = Striped(frames=10, first=7)
    greys, *_ = film(clip, lambda s: s.infer(detector, every=5).video(**COVERED))
    assert not clip.legible(greys) and all_hidden(greys) == [6, 7, 8, 9]


def drop_all(frame):
    for item in frame.objects:
        item.drop()


@pytest.mark.parametrize(
    ("clip", "build"),
    [
        (Striped(first=3, missed=(3, 4, *range(12, 40))), lambda s, m: s.infer(m).track()),
        (Striped(first=6, speed=22), lambda s, m: s.infer(m, every=5)),
        (Striped(first=1, frames=81, speed=2), lambda s, m: s.infer(m, every=40)),
        (Striped(frames=16), lambda s, m: s.infer(m).where(label="rectangle").rule(drop_all)),
        (
            Striped(frames=120, first=42, resting=range(50, 110), missed=(*range(60, 113),)),
            lambda s, m: s.motion(hold_seconds=0.1).infer(m, every=3),
        ),
    ],
    ids=["long-miss", "fast-and-turning", "beyond-the-credits", "dropped", "motion"],
)
def test_nothing_is_legible_in_a_file(clip, build, film, detector):
    greys, *_ = film(clip, lambda s: build(s, detector).video(**COVERED))
    assert not clip.legible(greys)
    assert not set(all_hidden(greys)) & {0, clip.frames - 3}


def test_frames_that_cannot_wait_are_hidden_whole(film, detector, monkeypatch, caplog):
    def watched(self, *arguments):
        output(self, *arguments)
        waiting.append(self._frames_awaiting_regions)

    output, waiting, clip = Source._output_covered, [], Striped(frames=101, first=5, speed=0)
    monkeypatch.setattr(Source, "_output_covered", watched)
    monkeypatch.setattr(pixelation, "MAX_WAITING_BYTES", 0)
    greys, *_ = film(clip, lambda s: s.infer(detector, every=100).video(**COVERED))
    assert not clip.legible(greys) and all_hidden(greys) == list(range(1, 68))
    assert max(waiting) <= 32 + 16 and caplog.text.count("Lower `every`") == 1


def test_a_long_still_time_is_not_hidden(film, detector, monkeypatch):
    monkeypatch.setattr(pixelation, "MAX_WAITING_BYTES", 0)
    clip = Striped(frames=100, first=90)
    greys, _, report = film(
        clip, lambda s: s.motion(hold_seconds=0).infer(detector).video(**COVERED)
    )
    assert report["still"] == 89 and not clip.legible(greys) and not all_hidden(greys)


def test_a_failure_hides_all_until_the_model_has_run_again(film, detector):
    def graph(stream):
        stream.infer(detector, every=4).rule(lambda frame: 1 / (frame.frame - 8)).video(**COVERED)

    assert all_hidden(film(Striped(frames=17), graph)[0]) == [8, 9, 10, 11]


def test_a_camera_covers_a_moving_object_through_misses(detector, tmp_path, patient):
    clip = Striped(frames=32, speed=6, missed=(*range(14, 26),))
    graph = vi.Graph(lambda stream: stream.infer(detector, every=3).video(**COVERED))
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(clip.write(tmp_path / "a.mp4"), pace="once")
        list(pipeline)
    [path] = tmp_path.glob("*.annotated.mp4")
    with av.open(str(path)) as file:
        frames = {round(f.time * 25): f.to_ndarray(format="gray") for f in file.decode(video=0)}
    assert len(frames) >= 16 and not all_hidden(frames.values())
    assert not [index for index, grey in frames.items() if clip.is_legible(grey, index)]


def followed(runs):
    """The regions after each run, at ten a second."""
    tracker, regions = RegionTracker(), []
    for index, found in enumerate(runs):
        tracker.update("model", index / 10, found, ["car"])
        regions.append([box for _, box in tracker.regions(index / 10, 1)])
    return regions, tracker


def test_a_label_may_flicker_for_long_and_what_has_gone_is_forgotten():
    box = 0.4, 0.4, 0.6, 0.6
    regions, tracker = followed([[("car", box)]] * 2 + [[("truck", box)]] * 98 + [[]] * 25)
    np.testing.assert_allclose(regions[:100], [[(0.37, 0.37, 0.63, 0.63)]] * 100)
    assert regions[118] and not regions[122] and not tracker.tracks
    assert not any(followed([[("truck", box)]] * 3)[0])


def test_an_object_is_held_when_a_near_one_appears_and_memory_is_bounded():
    old, new = (0.4, 0.4, 0.5, 0.5), (0.55, 0.4, 0.65, 0.5)
    regions, tracker = followed([[("car", old)]] * 200 + [[("car", new)]] * 10)
    assert min(box[0] for box in regions[-1]) < old[0]
    assert max(len(track.times) for track in tracker.tracks) < 8
    assert not tracker.update("model", 30, [("car", old)] * 3000, ["car"])


def script_for(shapes_model, folder, rest):
    path = folder / "graph.lua"
    model = f'vi.model {{ file = "{shapes_model}", size = 320 }}'
    path.write_text(f"function graph(stream) stream:infer({model}, {{ every = 5 }}){rest} end")
    return "--graph", path, "--device", "cpu"


def test_a_resumed_video_is_covered_as_an_unbroken_one(shapes_model, tmp_path, monkeypatch):
    def watched(file, nv12, seconds):
        if seconds > stop_at:
            raise vi.errors.OutputError("stop")
        canvases[round(seconds * 25)] = nv12.tobytes()
        write(file, nv12, seconds)

    write, canvases, stop_at = FileWriter.write, {}, 100
    monkeypatch.setattr(FileWriter, "write", watched)
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    clip = Striped(frames=80, first=13, missed=(*range(28, 52),))
    flags = clip.write(tmp_path / "a.mp4"), *script_for(shapes_model, tmp_path, "")
    flags = "run", *flags, "--pixelate", "rectangle", "--out"
    assert command(*flags, tmp_path / "whole").exit_code == 0
    expected, canvases, starts = canvases, {}, set()
    for stop_at in (0.7, 1.4, 2.1, 100):
        assert command(*flags, tmp_path / "out").exit_code == (stop_at < 100)
        starts.add(summary(tmp_path / "out")["sources"]["a.mp4"]["resumed_from"])
    assert len(starts) > 1 and canvases == expected
    assert summary(tmp_path / "out")["sources"]["a.mp4"]["videos"][0]["pixelated"] is True


def test_a_checkpoint_without_pixelation_gives_its_scenes_objects(shapes_model, tmp_path):
    unpack("counting-1", tmp_path)
    with contextlib.closing(CheckpointStore(tmp_path / "out")) as ledger:
        start = ledger.entries()["long.mp4"].checkpoint
    scene = pixelation.restore_state(start.videos[0].scene)
    graph = vi.Graph(lambda stream: stream.infer(shapes_model).video(pixelate="rectangle"))
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        [compiled] = pipeline._core.compile([SourceSpec("a", tmp_path)])
        state = pixelation.Pixelator(
            ExecutionPlan(compiled).pixelation, is_live=False, start=start
        )._state
    [(_, region)] = state.tracker.regions(scene["time"], 1)
    box = scene["objects"]["xyxy"][scene["objects"]["labels"].index("rectangle")]
    region = np.multiply(region, np.tile(scene["size"], 2))
    assert not state.blind and (region[:2] < box[:2]).all() and (region[2:] > box[2:]).all()


def test_a_reload_keeps_what_was_found(shapes_model, detector, tmp_path):
    def graph(model):
        return vi.Graph(lambda stream: stream.infer(model, every=5).video(**COVERED))

    clip = Striped(frames=146, speed=1, missed=tuple(n for n in range(150) if n % 40))
    with vi.Pipeline(graph(detector), device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(clip.write(tmp_path / "a.mp4"))
        for result in pipeline:
            if result.frame == 0:
                pipeline.reconfigure(graph(vi.model(shapes_model, size=320, name="other")))
    greys = greys_of(tmp_path)
    assert result.revision == 1 and not clip.legible(greys) and len(all_hidden(greys)) < 5


@dataclass(frozen=True)
class Passing(Striped):
    """A patch stands beside the rectangle."""

    def shown(self, index):
        rgb = super().shown(index)
        rgb[100:164, 88:128] = COLOURS["patch"]
        return rgb


@pytest.mark.parametrize("is_covered", [True, False])
def test_crops_cover_whoever_stands_in_them(is_covered, each_device, film, detector, tmp_path):
    def tell(frame):
        for item in frame.objects:
            if frame.frame == 6 and item.label == "patch":
                frame.emit("seen", track_id=item.track_id)

    def graph(stream):
        stream.infer(detector).track().rule(tell).crops(pad=10, pixelate=is_covered)
        stream.video(**COVERED)

    clip = Passing(frames=10, speed=0, missed=tuple(range(8)))
    film(clip, graph, **each_device)
    [path] = tmp_path.glob("*.crops/*.jpg")
    grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    assert clip.is_legible(grey, 6) != is_covered and not all_hidden([grey])


def test_snapshots_are_covered_unless_the_script_says(each_device, detector, tmp_path):
    def tag(frame):
        for item in frame.objects:
            item.tag("name", "Ann")

    def graph(build):
        return vi.Graph(lambda stream: build(stream.infer(detector).rule(tag)))

    def fresh(revision):
        next(results)
        snapshots.ask(run, 320)
        shot = snapshots.last(run, 320)
        if shot and json.loads(shot.record).get("revision", 0) == revision:
            grey = cv2.imdecode(np.frombuffer(shot.jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
            return clip.is_legible(grey, 0), b"Ann" in shot.record, bool(all_hidden([grey]))

    clip, device = Striped(frames=8, speed=0), open_device(each_device["device"])
    config = RunConfig(engine=each_device["engine"], out=tmp_path)
    core = PipelineCore(graph(lambda s: s), config, device)
    results = core.consume([], yields=True)
    with contextlib.closing(core), contextlib.closing(SnapshotCache(device)) as snapshots:
        core.add([SourceSpec("a", clip.write(tmp_path / "a.mp4"), pace="loop")])
        run = core.sources["a"]
        assert wait_for(lambda: fresh(0)) == (True, True, False)
        core.reconfigure(graph(lambda s: s.video(**COVERED)))
        assert not snapshots.last(run, 640)
        assert wait_for(lambda: fresh(1)) == (False, False, False)
        core.reconfigure(graph(lambda s: s.video(**COVERED).snapshots(pixelate=False)))
        assert wait_for(lambda: fresh(2)) == (True, True, False)


@pytest.mark.parametrize(
    ("videos", "flags", "expected"),
    [
        ([{"url": URL, "pixelate": "a"}], {"video": True}, ["a", "a"]),
        ([{}, {"url": URL, "pixelate": "a"}], {}, ["a", "a"]),
        ([{"pixelate": "a"}, {"url": URL}], {}, ["a", "a"]),
        ([{"pixelate": False}, {"url": URL, "pixelate": "a"}], {"video": True}, ["", "a"]),
        ([{"pixelate": "b"}, {"url": URL, "pixelate": "a"}], {}, ["b", "a"]),
        ([{"url": URL, "pixelate": "a"}], {"pixelate": ["b"]}, ["ab", "ab"]),
        ([{"url": URL}], {"pixelate": "b"}, ["b", "b"]),
        ([{"url": URL, "pixelate": False}, {"pixelate": False}], {"pixelate": "b"}, ["", "b"]),
    ],
)
def test_which_videos_cover_what(videos, flags, expected):
    graph = vi.Graph(lambda stream: [stream.infer("m.onnx"), *(stream.video(**v) for v in videos)])
    nodes = nodes_for(with_outputs(graph, **flags), "a")
    assert ["".join(n.options.draw.pixelate) for n in nodes if n.verb == "video"] == expected


def test_only_what_a_file_inherits_is_in_the_fingerprint():
    def shown(*videos):
        graph = vi.Graph(lambda s: [s.infer("m.onnx"), *(s.video(**v) for v in videos)])
        return as_shown(nodes_for(graph, "a")[1].options)

    assert shown({"url": URL}, {"pixelate": "a"}) == {"url": URL}
    assert shown({}, {"url": URL, "pixelate": "a"}) == {"pixelate": ("a",)}
    assert shown({"pixelate": False}, {"url": URL, "pixelate": "a"}) == {}


def test_the_flag_and_python(shapes_model, detector, tmp_path):
    clip = Striped(frames=12)
    path = clip.write(tmp_path / "a.mp4")
    options = {"model": detector, "device": "cpu", "every": 11, "pixelate": "rectangle"}
    first, _ = vi.run(path, video=tmp_path / "python", images=True, **options)
    assert clip.is_legible(np.asarray(first.image)[..., 1], 0)
    flags = "run", path, "--out", tmp_path / "out", "--model", shapes_model, "--every", 11
    assert command(*flags, "--pixelate", "patch, rectangle").exit_code == 0
    assert not clip.legible(greys_of(tmp_path / "python")) + clip.legible(
        greys_of(tmp_path / "out")
    )
    with pytest.raises(vi.SettingsError, match="video=DIR"):
        next(vi.run(path, **options))
    for labels, message in [("rectangel", "--pixelate: unknown label"), (",", "one or more")]:
        outcome = command(*flags, "--pixelate", labels)
        assert outcome.exit_code == 2 and message in outcome.stderr
