from concurrent.futures import Future

import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks, recordings
from tests.support.clips import COLOURS
from tests.support.running import run_graph
from videoinfer.analytics import views
from videoinfer.graph.builder import nodes_for, with_outputs
from videoinfer.graph.ops import index
from videoinfer.models.hub import DEFAULT_INDEX_MODEL
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sinks.index.store import IndexStore

FRAMES = 75
STRIPED = range(30, 45)


def draw(number, size=(320, 240)):
    """A red box that grows until frame 50 and is gone after 60. It has detail on some frames."""
    rgb = np.full((size[1], size[0], 3), 128, np.uint8)
    if number <= 60:
        half = 12 + min(number, 50)
        box = rgb[120 - half : 120 + half, 130 - half : 130 + half]
        box[:] = COLOURS["rectangle"]
        if number in STRIPED:
            box[4:-4:4, 4:-4] = 150, 0, 0
    return rgb


@pytest.fixture(scope="module")
def growing(tmp_path_factory):
    path = tmp_path_factory.mktemp("growing") / "growing.mp4"
    recordings.write(path, range(FRAMES), size=(320, 240), draw=draw)
    return path


@pytest.fixture(scope="module")
def colours(colour_model):
    return vi.model(colour_model, task="embed")


@pytest.fixture(scope="module")
def striped(tmp_path_factory):
    path = tmp_path_factory.mktemp("striped") / "striped.mp4"
    return recordings.write(path, range(8), size=(320, 240), draw=lambda *given: draw(44))


@pytest.fixture(scope="module")
def parked(tmp_path_factory):
    """Long enough to play as a camera, since a loop would end every track."""
    path, rgb = tmp_path_factory.mktemp("parked") / "parked.mp4", draw(44)
    return recordings.write(path, range(300), size=(320, 240), draw=lambda *given: rgb)


@pytest.fixture(scope="module")
def detail_model(tmp_path_factory):
    """Its vector is how much each row differs from the next, beside a constant."""
    op = networks.Builder()
    steps = op("Conv", "images", op.constant(np.tile([[1.0], [-1.0]], (1, 3, 1, 1))))
    detail = op("Flatten", op("GlobalAveragePool", op("Abs", steps)))
    both = op("Add", op("Mul", detail, op.constant([10.0, 0.0])), op.constant([0.0, 1.0]))
    model = op.model(["batch", 3, 112, 112], [both], {"task": "embed"})
    return networks.save(model, tmp_path_factory.mktemp("detail") / "detail.onnx")


def shows_stripes(out, entry, vector):
    """Whether its thumbnail does, and whether its vector does."""
    thumbnail = cv2.imread(str(out / entry.thumbnail), cv2.IMREAD_GRAYSCALE)
    return np.abs(np.diff(thumbnail.astype(int), axis=0)).mean() > 3, vector[0] / vector[1] > 0.5


def follow(results, condition):
    """A camera's results, until the condition holds for one."""
    for result in results:
        if condition(result):
            return result
        assert result.time < 60


def stored(out):
    """The entries and vectors of each model, in order."""
    with IndexStore(out) as store:
        found = [
            match
            for model in store.models()
            for match in store.nearest(model.fingerprint, np.ones(model.length, np.float32), 1000)
        ]
    return sorted(found, key=lambda match: (match[0].source, match[0].start, match[0].label))


def test_each_track_has_one_entry_with_its_times_and_a_view_of_it(
    each_device, videos, shapes_model, colours, tmp_path
):
    results, summary = run_graph(
        lambda stream: stream.infer(shapes_model).track().index(colours),
        videos.folder,
        out=tmp_path,
        **each_device,
    )
    tracks = {}
    for result in results:
        objects = result.objects
        for track, label, box in zip(objects.tracker_id, objects.labels, objects.xyxy, strict=True):
            if track >= 0:
                tracks.setdefault((result.source, track, label), {})[result.frame] = result, box
    entries = stored(tmp_path)
    assert sorted((e.source, e.track_id, e.label) for e, _ in entries) == sorted(tracks)
    for entry, vector in entries:
        seen = tracks[entry.source, entry.track_id, entry.label]
        assert (entry.start, entry.end) == (seen[min(seen)][0].time, seen[max(seen)][0].time)
        assert entry.box == pytest.approx(seen[entry.frame][1], abs=0.06)
        thumbnail = cv2.imread(str(tmp_path / entry.thumbnail))[..., ::-1]
        x0, y0, x1, y1 = entry.box
        assert thumbnail.shape[1] / thumbnail.shape[0] == pytest.approx((x1 - x0) / (y1 - y0), 0.05)
        colour = np.median(thumbnail, axis=(0, 1))
        assert np.ptp(colour) > 80
        assert vector == pytest.approx(colour / np.linalg.norm(colour), abs=0.05)
    assert not summary["copies"]["pixels_to_host"]["count"]


def test_few_views_are_embedded_and_the_best_is_large_and_sharp(
    growing, shapes_model, colours, tmp_path
):
    _, summary = run_graph(
        lambda stream: stream.infer(shapes_model).track().index(colours), growing, out=tmp_path
    )
    [(entry, _)] = stored(tmp_path)
    assert entry.frame in STRIPED
    assert 3 <= summary["models"]["colour"]["images"] <= 8


def test_entries_do_not_depend_on_where_batches_end(
    growing, shapes_model, colours, tmp_path, monkeypatch
):
    def entries(frames):
        monkeypatch.setattr(PoolSizes, "batch_frames", lambda *_: frames)
        out = tmp_path / str(frames)
        run_graph(lambda s: s.infer(shapes_model).track().index(colours), growing, out=out)
        return [(e.frame, e.quality, e.start, e.end, vector.tolist()) for e, vector in stored(out)]

    assert entries(1) == entries(16) != []


def test_predicted_boxes_are_no_views(growing, shapes_model, colours, tmp_path):
    run_graph(
        lambda stream: stream.infer(shapes_model, every=3).track(predict=True).index(colours),
        growing,
        out=tmp_path,
    )
    [(entry, _)] = stored(tmp_path)
    assert entry.frame % 3 == 0 and entry.end == pytest.approx(60 / recordings.RATE)


def test_scenes_need_no_detector_and_cover_their_intervals(growing, colours, tmp_path):
    run_graph(lambda stream: stream.index(colours, interval_seconds=1), growing, out=tmp_path)
    entries, last = [entry for entry, _ in stored(tmp_path)], 1 - 1 / recordings.RATE
    assert len(entries) == -(-FRAMES // recordings.RATE)
    assert [(entry.start, entry.end) for entry in entries[:2]] == [
        (0, pytest.approx(last)),
        (1, pytest.approx(1 + last)),
    ]
    assert {(e.label, e.track_id, e.box) for e in entries} == {("scene", None, (0, 0, 320, 240))}


def test_scenes_add_no_frames_to_a_graph(growing, shapes_model, colours, tmp_path):
    def graph(stream):
        stream.index(colours, interval_seconds=1)
        stream.infer(shapes_model, every=10)

    results, _ = run_graph(graph, growing, out=tmp_path)
    assert [result.frame for result in results] == list(range(0, FRAMES, 10))
    assert stored(tmp_path)


def test_scenes_of_two_intervals_do_not_replace_each_other(growing, colours, tmp_path):
    def graph(stream):
        stream.index(colours, interval_seconds=4).index(colours, interval_seconds=5)

    run_graph(graph, growing, out=tmp_path)
    spans = sorted((entry.start, entry.end) for entry, _ in stored(tmp_path))
    assert spans == [(0, 3.9), (0, 4.9), (4, 7.4), (5, 7.4)]


def test_what_a_later_rule_drops_is_not_indexed(growing, shapes_model, colours, tmp_path):
    def drop_after_a_second(frame):
        for found in frame.objects if frame.time > 1 else ():
            found.drop()

    def graph(stream):
        stream.infer(shapes_model).track().index(colours).rule(drop_after_a_second)

    run_graph(graph, growing, out=tmp_path)
    [(entry, _)] = stored(tmp_path)
    assert entry.time <= entry.end == 1


def test_the_label_is_that_of_most_frames():
    chooser = views.ViewChooser()
    for frame, label in enumerate(["truck", "car", "car", "car", "car", "truck"]):
        chooser.see([7], [label], views.Moment(frame, frame / 25, None))
    assert [subject.label for subject in chooser.end_all_but([])] == ["car"]


@pytest.mark.parametrize("pixelate", [True, False])
def test_what_is_pixelated_is_hidden_from_the_thumbnail_and_the_model(
    each_device, pixelate, striped, shapes_model, detail_model, tmp_path
):
    def graph(stream):
        stream.infer(shapes_model).track().index(detail_model, pixelate=pixelate)
        stream.region(box=(0.2, 0.25, 0.6, 0.75)).index(detail_model, pixelate=pixelate)
        stream.video(pixelate="rectangle")

    run_graph(graph, striped, out=tmp_path, **each_device)
    shown = [shows_stripes(tmp_path, *match) for match in stored(tmp_path)]
    assert shown == [(not pixelate, not pixelate)] * 2


def test_a_model_that_widens_its_crops_sees_nothing_around_them(
    each_device, striped, detail_model, tmp_path
):
    model = vi.model(detail_model, resize="affine", crop_fraction=0.5)
    beside_the_box = 0.6, 0.3, 0.85, 0.7
    run_graph(
        lambda s: s.region(box=beside_the_box).index(model), striped, out=tmp_path, **each_device
    )
    [(_, (detail, constant))] = stored(tmp_path)
    assert detail / constant < 0.01


def test_reloads_add_an_index_cover_its_open_tracks_and_remove_it(
    patient, parked, shapes_model, detail_model, tmp_path
):
    def graph(*, indexes=True, pixelate=None):
        def function(stream):
            tracks = stream.infer(shapes_model).track()
            if indexes:
                tracks.index(detail_model)
            if pixelate:
                stream.video(pixelate=pixelate)

        return vi.Graph(function)

    def shown():
        return [shows_stripes(tmp_path, *match) for match in stored(tmp_path)]

    with vi.Pipeline(graph(indexes=False), device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(parked, pace="once")
        next(results := iter(pipeline))
        pipeline.reconfigure(graph())
        follow(results, lambda _: shown() == [(True, True)])
        [(clear, _)] = stored(tmp_path)
        pipeline.reconfigure(graph(pixelate="rectangle"))
        follow(results, lambda _: shown() == [(False, False)])
        pipeline.reconfigure(graph(indexes=False))
        removed = follow(results, lambda result: result.revision == 3)
    [(entry, _)] = stored(tmp_path)
    assert (entry.id, entry.start) == (clear.id, clear.start)
    assert clear.time < entry.time <= entry.end < removed.time


def test_a_stopped_camera_s_entries_end_without_the_vectors_that_are_late(
    patient, parked, shapes_model, colours, tmp_path, monkeypatch, caplog
):
    def embed_once(*arguments, embed=index._embed):
        requests.append(embed(*arguments) if not requests else Future())
        return requests[-1]

    requests = []
    monkeypatch.setattr(index, "_embed", embed_once)
    monkeypatch.setattr("videoinfer.sinks.index.sink._STOP_SECONDS", 0)
    graph = vi.Graph(lambda stream: stream.infer(shapes_model).track().index(colours))
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(parked, pace="once")
        last = follow(pipeline, lambda own: own.time > 1 and requests[1:] and requests[0].done())
    [(entry, _)] = stored(tmp_path)
    assert entry.time == entry.start < entry.end >= last.time
    assert "the index's model was behind" in caplog.text


def test_a_camera_s_tracks_are_stored_while_they_are_in_view(
    patient, videos, shapes_model, colours, tmp_path
):
    graph = vi.Graph(lambda stream: stream.infer(shapes_model).track().index(colours))
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(videos.folder / "a.mp4", pace="loop")
        result = follow(pipeline, lambda _: stored(tmp_path))
        early = stored(tmp_path)
    assert early and all(entry.is_live and entry.wall_start for entry, _ in early)
    final = {entry.id: entry for entry, _ in stored(tmp_path)}
    assert all(final[entry.id].end >= entry.end for entry, _ in early)
    assert max(entry.end for entry in final.values()) >= result.time


def test_a_script_may_leave_out_the_model(tmp_path):
    script = tmp_path / "graph.lua"
    script.write_text("function graph(s) s:index(); s:index {}; s:index { pixelate = false } end")
    nodes = nodes_for(vi.Graph.from_lua(script), "a")
    assert [node.model.file for node in nodes] == [DEFAULT_INDEX_MODEL] * 3
    assert [node.options.pixelate for node in nodes] == [True, True, False]


def test_the_flag_indexes_each_tracker_unless_the_graph_has_an_index(shapes_model):
    def inputs(function):
        nodes = nodes_for(with_outputs(vi.Graph(function), index=True), "a")
        return [node.input for node in nodes if node.verb == "index"]

    assert inputs(lambda s: s.infer(shapes_model).track().infer(shapes_model).track()) == [1, 3]
    assert inputs(lambda s: s.index().infer(shapes_model).track()) == [None]
    with pytest.raises(vi.SettingsError, match="needs a graph that calls track"):
        inputs(lambda stream: stream.infer(shapes_model))


def test_run_tracks_and_indexes_into_a_folder(
    striped, shapes_model, colours, tmp_path, monkeypatch
):
    monkeypatch.setattr(index.Index.create.__func__, "__defaults__", (colours,))
    results = list(vi.run(striped, model=shapes_model, index=tmp_path, device="cpu"))
    [(entry, _)] = stored(tmp_path)
    assert [entry.track_id] == results[-1].objects.tracker_id.tolist()
    with pytest.raises(vi.SettingsError, match="the folder to write to"):
        next(vi.run(striped, model=shapes_model, index=True))
    with pytest.raises(vi.SettingsError, match="one folder"):
        next(vi.run(striped, model=shapes_model, index=tmp_path, video=tmp_path / "other"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, shapes, embedder: s.infer(shapes).index(embedder), "call track first"),
        (lambda s, shapes, embedder: s.index(shapes), "needs an embedding model"),
        (lambda s, shapes, embedder: s.index(embedder, pad=0.1), "runs on the frame"),
        (
            lambda s, shapes, embedder: s.infer(shapes).track().index(embedder, interval_seconds=1),
            "is for scenes",
        ),
    ],
)
def test_mistakes_are_named(call, message, growing, shapes_model, colours, tmp_path):
    with pytest.raises(vi.SettingsError, match=message):
        run_graph(lambda stream: call(stream, shapes_model, colours), growing, out=tmp_path)


def test_it_needs_a_folder(growing, colours):
    with pytest.raises(vi.SettingsError, match="needs a folder"):
        run_graph(lambda stream: stream.index(colours), growing)


def test_a_box_is_worth_less_if_small_doubtful_cut_off_or_hidden():
    size, box = (640, 480), (100, 100, 200, 300)
    whole = views.box_quality(box, 0.9, size)
    for other, score in [((100, 100, 150, 200), 0.9), (box, 0.5), ((0, 100, 100, 300), 0.9)]:
        assert views.box_quality(other, score, size) < 0.6 * whole
    apart, behind, in_front = (
        views.visibility(np.array([box, other], float), 0)
        for other in [(300, 100, 400, 300), (150, 0, 250, 290), (150, 100, 250, 310)]
    )
    assert 1 == apart > behind > in_front


def test_even_noise_fits_a_thumbnail():
    side = views.THUMBNAIL_SIDE
    noise = np.random.default_rng(0).integers(0, 2, (side, side, 3), np.uint8) * 255
    assert len(views.as_jpeg(noise)) <= views.MAX_THUMBNAIL_BYTES
