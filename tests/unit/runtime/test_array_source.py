"""`Pipeline.add_frames`: the results of a file, from iterables that behave in any way."""

import itertools
import queue
import threading

import av
import numpy as np
import PIL.Image
import pytest

import videoinfer as vi
from tests.support.clips import Clip
from tests.support.event_clips import frames_of, place
from tests.support.waiting import wait_for

CLIP = Clip(frames=24)
GATE = {"name": "gate", "points": [(0.35, 1), (0.35, 0)]}
GROUND = {
    "points": [[0, 0], [1, 0], [1, 1], [0, 1]],
    "metres": [[0, 0], [32, 0], [32, 24], [0, 24]],
}


@pytest.fixture(scope="module")
def model(shapes_model):
    return vi.model(shapes_model, size=160)


@pytest.fixture
def pipeline(model):
    with pipeline_of(lambda stream: stream.infer(model)) as pipeline:
        yield pipeline


def pipeline_of(function, **options):
    return vi.Pipeline(vi.Graph(function), **{"device": "cpu", **options})


def shown(count=CLIP.frames):
    """In one buffer, as a capture loop gives them."""
    buffer = CLIP.shown(0)
    for index in itertools.islice(itertools.count(), count):
        buffer[:] = CLIP.shown(index)
        yield buffer


def write_lossless(path, images):
    with av.open(path, "w") as out:
        stream = out.add_stream("png", 25, width=320, height=240, pix_fmt="rgb24")
        for image in [*images, None]:
            out.mux(stream.encode(image if image is None else av.VideoFrame.from_ndarray(image)))
    return path


@pytest.fixture(scope="module")
def counting(model, colour_model):
    def function(stream):
        tracks = stream.infer(model).track().speed(**GROUND).line(**GATE)
        tracks.zone(name="left", points=[(0, 0), (0.3, 0), (0.3, 1), (0, 1)]).infer(colour_model)

    return function


@pytest.fixture(scope="module")
def from_file(counting, tmp_path_factory):
    file = tmp_path_factory.mktemp("lossless") / "a.mov"
    with pipeline_of(counting) as pipeline:
        pipeline.add_source(write_lossless(file, map(CLIP.shown, range(CLIP.frames))))
        return list(pipeline), pipeline.summary()["sources"]["a.mov"]


def test_tracks_and_counts_equal_a_lossless_file_s(each_device, counting, from_file):
    with pipeline_of(counting, **each_device) as pipeline:
        assert pipeline.add_frames(shown(), name="own", rate=25) == "own"
        own = list(pipeline)
    CLIP.check(own)
    for ours, theirs in zip(own, from_file[0], strict=True):
        assert ours.objects.tracker_id.tolist() == theirs.objects.tracker_id.tolist()
        assert ours.objects.attributes.keys() == theirs.objects.attributes.keys()
        np.testing.assert_allclose(ours.objects.speed_kmh, theirs.objects.speed_kmh, atol=0.5)
        assert [event["type"] for event in ours.events] == [e["type"] for e in theirs.events]
    assert np.nanmax(own[-1].objects.speed_kmh) == pytest.approx(36, rel=0.1)
    own, read = pipeline.summary()["sources"]["own"], from_file[1]
    assert all(own[key] == read[key] for key in ("status", "message", "finished", "lines", "zones"))
    assert 1 in own["lines"]["gate"].values()


def test_crops_clips_and_video(model, tmp_path):
    def function(stream):
        stream.infer(model).track().line(**GATE)
        stream.crops().clips(before_seconds=0.2, after_seconds=0.2).video()

    with pipeline_of(function, out=tmp_path) as pipeline:
        pipeline.add_frames(shown(), rate=25)
        [(frame, event)] = [(r.frame, event) for r in pipeline for event in r.events]
    assert (tmp_path / event["crop"]).exists()
    assert frame in [place(rgb, CLIP) for _, rgb in frames_of(tmp_path / event["clip"])]
    assert len(frames_of(tmp_path / "frames.annotated.mp4")) == CLIP.frames
    [video] = pipeline.summary()["sources"]["frames"]["videos"]
    assert not video.get("message") and not list(tmp_path.glob("*.part"))


@pytest.mark.parametrize(
    ("every", "options"), [(3, {}), (1, {"fps": 10}), (1, {"keyframes": True})]
)
def test_frames_are_chosen_as_in_a_file(every, options, model, tmp_path):
    images = [CLIP.shown(min(index, 5)) for index in range(30)]

    def function(stream):
        stream.motion(hold_seconds=0.1, refresh_seconds=0.5).infer(model, every=every)

    with pipeline_of(function, rate=25, **options) as pipeline:
        pipeline.add_frames(images)
        pipeline.add_source(write_lossless(tmp_path / "a.mov", images))
        results = list(pipeline)
    own, read = ([r.frame for r in results if r.source == s] for s in ("frames", "a.mov"))
    assert own == read and 2 < len(own) < 15
    own, read = pipeline.summary()["sources"].values()
    assert all(own[key] == read[key] for key in ("frames", "skipped", "still"))


def test_own_times_sizes_that_change_and_params(model, tmp_path):
    times, sizes = 1.8e9 + np.array([0, 0.1, 0.5, 0.6]), [(320, 240), (241, 321)] * 2
    seen = []

    def function(stream):
        seen.append(dict(stream.params))
        stream.infer(model).track().video()

    with pipeline_of(function, out=tmp_path) as pipeline:
        images = (Clip(size).shown(0) for size in sizes)
        pipeline.add_frames(zip(times, images, strict=True), params={"site": 3})
        results = list(pipeline)
    assert [result.time for result in results] == list(times)
    assert [(result.width, result.height) for result in results] == sizes
    assert seen == [{"site": 3}] and not pipeline.summary()["sources"]["frames"]["message"]
    in_video = [seconds for seconds, _ in frames_of(tmp_path / "frames.annotated.mp4")]
    assert in_video == pytest.approx([0, 0.1, 0.5, 0.6], abs=0.002)


def test_images_of_other_kinds(pipeline, videos):
    decoded = vi.run(videos.folder / "a.mp4", model=None, images=True)
    pipeline.add_frames((result.image for result in decoded), name="decoded")
    pipeline.add_frames(PIL.Image.fromarray(image).convert("RGBA") for image in shown())
    results = list(pipeline)
    videos.clips["a.mp4"].check([result for result in results if result.source == "decoded"])
    CLIP.check([result for result in results if result.source == "frames"])


def test_an_endless_generator_keeps_pace_and_leaves_a_whole_video(model, tmp_path):
    given, finished = itertools.count(), threading.Event()

    def endless():
        try:
            while True:
                yield CLIP.shown(next(given))
        finally:
            finished.set()

    with pipeline_of(lambda stream: stream.infer(model).video(), out=tmp_path) as pipeline:
        pipeline.add_frames(endless())
        assert [result.frame for result in itertools.islice(pipeline, 60)] == list(range(60))
    assert finished.is_set() and next(given) <= 60 + 48
    assert len(frames_of(tmp_path / "frames.annotated.mp4")) >= 60
    assert "assume 25 frames/s" in pipeline.summary()["sources"]["frames"]["message"]


@pytest.mark.parametrize("pixelate", [[], ["rectangle"]])
def test_a_producer_may_wait_for_each_result(pixelate, shapes_model, tmp_path, monkeypatch):
    monkeypatch.setattr("videoinfer.runtime.array_source._PAUSE_SECONDS", 0.05)
    model = vi.model(shapes_model, size=160, batch_size=64, batch_timeout_seconds=10)
    frames = queue.SimpleQueue()
    with pipeline_of(lambda s: s.infer(model).video(pixelate=pixelate), out=tmp_path) as pipeline:
        pipeline.add_frames(map(CLIP.shown, iter(frames.get, None)), rate=25)
        frames.put(0)
        for result in pipeline:
            frames.put(result.frame + 1 if result.frame < 9 else None)
    assert result.frame == 9 and len(frames_of(tmp_path / "frames.annotated.mp4")) == 10


@pytest.mark.parametrize("pauses", [[3], [0, 3, 6]])
def test_pauses_uncover_nothing(pauses, model, tmp_path, monkeypatch):
    """The rectangle comes between two runs of the model. Its white line must not show."""
    monkeypatch.setattr("videoinfer.runtime.array_source._PAUSE_SECONDS", 0.05)
    has_result = [threading.Event() for _ in range(13)]

    def frames():
        for index in range(13):
            image = CLIP.shown(0)
            x0, y0, x1, y1 = CLIP.boxes(0)["rectangle"]
            if index < 7:
                image[y0:y1, x0:x1] = 128
            else:
                image[60:62, x0 + 16 : x1 - 16] = 255
            yield image
            if index in pauses:
                has_result[index].wait(60)

    def function(stream):
        stream.infer(model, every=3).video(pixelate="rectangle")

    with pipeline_of(function, out=tmp_path) as pipeline:
        pipeline.add_frames(frames(), rate=25)
        for result in pipeline:
            has_result[result.frame].set()
    green = [rgb[60, 56:80, 1].mean() for _, rgb in frames_of(tmp_path / "frames.annotated.mp4")]
    assert len(green) == 13 and max(green) < 160


def test_blocked_iterables_hold_up_nothing(pipeline, videos, monkeypatch):
    monkeypatch.setattr("videoinfer.runtime.core._JOIN_SECONDS", 0)
    frames, before = queue.SimpleQueue(), set(threading.enumerate())
    names = [pipeline.add_frames(iter(frames.get, None)) for _ in range(20)]
    pipeline.add_source(videos.folder / "gate/b.mp4")
    assert [result.frame for result in itertools.islice(pipeline, 13)] == list(range(13))
    for name in names[1:]:
        pipeline.remove_source(name)
    pipeline.close()
    for _ in names:
        frames.put(None)
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_reconfigure_and_remove(pipeline, model):
    pipeline.add_frames(shown(None), name="own", rate=25)
    frames = [next(iter(pipeline)).frame]
    pipeline.reconfigure(vi.Graph(lambda stream: stream.infer(model, every=2).track()))
    frames += [result.frame for result in itertools.islice(pipeline, 60)]
    assert frames == sorted(set(frames)) and frames[-1] - frames[-2] == 2
    pipeline.remove_source("own")
    assert not list(pipeline)
    assert pipeline.add_frames([], name="own") == "own" and not list(pipeline)


def test_an_exception_follows_the_earlier_results(pipeline):
    def failing():
        yield from shown(5)
        raise KeyError("unplugged")

    pipeline.add_frames(failing())
    frames = []
    with pytest.raises(KeyError, match="unplugged"):
        for result in pipeline:
            frames.append(result.frame)
    assert frames == list(range(5))
    assert pipeline.summary()["sources"]["frames"]["status"] == "partial"


IMAGE = CLIP.shown(0)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (IMAGE, "not one image"),
        ("a.mp4", "add_source"),
        (shown, "not function"),
        ([IMAGE, IMAGE / 255], "frames: frame 1: .*float64"),
        ([IMAGE.transpose(2, 0, 1)], r"\(3, 240, 320\)"),
        ([None], "got None"),
        ([(True, IMAGE)], r"got \(bool, ndarray\)"),
        ([(1, IMAGE), (1, IMAGE)], "must rise"),
        ([(np.nan, IMAGE)], "not nan"),
        ([(0, IMAGE), IMAGE], "for every frame"),
        ([np.zeros((1, 20_000, 3), np.uint8)], "20000x1 is past"),
    ],
)
def test_what_is_refused(frames, message, pipeline):
    with pytest.raises(vi.SettingsError, match=message):
        pipeline.add_frames(frames)
        list(pipeline)
