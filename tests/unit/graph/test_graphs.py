"""Regions, tiles, cascades and filters."""

import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.fakes.emulated_gpu import EmulatedGpu
from tests.support import networks
from tests.support.clips import Clip
from tests.support.jobs import tuned
from tests.support.running import run_graph
from videoinfer.runtime.pool_sizes import PoolSizes

CLIP = Clip(frames=20)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return CLIP.write(tmp_path_factory.mktemp("clip") / "clip.mp4")


@pytest.fixture
def save(tmp_path):
    return lambda name, model: networks.save(model, tmp_path / f"{name}.onnx")


@pytest.fixture
def tune(monkeypatch):
    return lambda **changes: monkeypatch.setattr(PoolSizes, "for_device", tuned(**changes))


def labels_of(objects, name):
    return [answer and answer["label"] for answer in objects.attributes[name]]


def test_parallel_branches_and_filters_join_in_one_record(
    backend, video, shapes_model, colour_model
):
    def graph(stream):
        objects = stream.infer(shapes_model)
        objects.infer(colour_model)
        objects.where(label="patch").infer(colour_model, name="label")
        objects.where(min_score=0.8).infer(colour_model, name="score")
        objects.where(min_width=70, max_height=55).infer(colour_model, name="size", every=2)
        objects.where(min_height=500).infer(colour_model, name="none")
        stream.region(box=[0.5, 0.5, 1, 1]).region(box=[0.4, 0.3, 0.9, 0.7]).infer(colour_model)

    results, summary = run_graph(graph, video, **backend)
    CLIP.check(results)
    for result in results:
        found = {name: labels_of(result.objects, name) for name in result.objects.attributes}
        assert found == {
            "colour": ["red", "green"],
            "label": [None, "green"],
            "score": ["red", None],
            "size": [None, None if result.frame % 2 else "green"],
            "none": [None, None],
        }
        assert result.attributes["colour"]["label"] == "green"
    assert list(summary["models"]) == ["shapes", "colour"]
    assert summary["models"]["colour"]["images"] == 20 * 5 + 10


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 1), (5, 2), (32, 4)])
def test_a_cascade_equals_crops_cut_by_hand(each_device, save, tune, tmp_path, batch_size, workers):
    random = np.random.default_rng(0)
    images = random.integers(256, size=(6, 90, 130, 3), dtype=np.uint8)
    for index, image in enumerate(images):
        cv2.imwrite(tmp_path / f"{index}.png", image[..., ::-1])
    corners = random.uniform(0, 50, (11, 2))
    boxes = np.hstack(
        [corners, corners + random.uniform(1, 14, (11, 2)), np.tile([0.9, 0], (11, 1))]
    )
    finder, embedder = (
        save("finder", networks.box_lister(boxes)),
        save("id", networks.texture_embedder()),
    )
    tune(streams=workers)
    second = vi.model(embedder, batch_size=batch_size)
    results, _ = run_graph(
        lambda s: s.infer(finder).infer(second, pad=0.25), tmp_path, **each_device
    )

    assert [len(result.objects) for result in results] == [11] * 6
    with vi.Model(embedder, device="cpu") as model:
        for result in results:
            for box, answer in zip(
                result.objects.xyxy, result.objects.attributes["id"], strict=True
            ):
                margin = (box[2:] - box[:2]) / 4
                x0, y0, x1, y1 = (
                    np.rint([*(box[:2] - margin), *(box[2:] + margin)]).clip(0).astype(int)
                )
                by_hand = model.commit(images[int(result.source[0])][y0:y1, x0:x1]).result()
                np.testing.assert_allclose(
                    answer["embedding"], by_hand.attributes["id"]["embedding"], atol=2e-3
                )


def test_three_levels_of_300_crops_finish_with_the_smallest_queues(
    each_device, save, tune, colour_model, tmp_path
):
    cells = [(3 * x, 4 * y) for y in range(16) for x in range(20)]
    boxes = [
        (x, y, x + 3, y + 4, 0.3 + index * 7 % 320 / 500, 0) for index, (x, y) in enumerate(cells)
    ]
    first = vi.model(save("first", networks.box_lister(boxes)), batch_size=1)
    second = vi.model(
        save("second", networks.box_lister([(32, 0, 64, 32, 0.9, 0)], ["part"])), batch_size=1
    )
    tune(streams=1, spare_threads=0, decode_threads=1, source_bytes=1)
    clip = Clip(frames=3, size=(320, 256))

    def graph(stream):
        stream.infer(first).infer(second).infer(vi.model(colour_model, batch_size=1))

    results, summary = run_graph(graph, clip.write(tmp_path / "a.mp4"), **each_device)
    assert len(results) == 3 and summary["sources"]["a.mp4"]["crops_skipped"] == 3 * 20
    for result in results:
        objects = result.objects
        parts = objects[objects.labels == "part"]
        assert sorted(parts.parent) == list(range(300)), "the best come first"
        assert (objects.parent[:320] == -1).all() and None not in labels_of(parts, "colour")
        x0, y0, x1, y1 = objects.xyxy[parts.parent].T
        np.testing.assert_allclose(parts.xyxy.T, [(x0 + x1) / 2, y0, x1, (y0 + y1) / 2], atol=1e-3)


def test_a_region_sees_only_its_part_and_answers_in_frame_coordinates(
    each_device, video, shapes_model
):
    results, _ = run_graph(
        lambda s: s.region(box=[0.5, 0.5, 1, 1]).infer(shapes_model), video, **each_device
    )
    assert len(results) == CLIP.frames
    for result in results:
        assert list(result.objects.labels) == ["patch"]
        np.testing.assert_allclose(result.objects.xyxy[0], CLIP.boxes(0)["patch"], atol=3)


@pytest.mark.parametrize("whole", [False, True])
def test_tiles_give_each_object_once_and_uncut(each_device, video, shapes_model, whole):
    def graph(stream):
        stream.tiles(columns=3, rows=2, overlap=0.6, whole=whole).infer(shapes_model)

    results, summary = run_graph(graph, video, **each_device)
    CLIP.check(results)
    assert [len(result.objects) for result in results] == [2] * 20
    assert summary["models"]["shapes"]["images"] == 20 * (6 + whole)


def test_a_model_on_another_device(each_device, video, shapes_model, colour_model):
    def graph(stream):
        stream.infer(shapes_model).infer(vi.model(colour_model, device="cpu"))

    results, summary = run_graph(graph, video, **each_device)
    assert [labels_of(result.objects, "colour") for result in results] == [["red", "green"]] * 20
    assert summary["models"]["colour"]["device"] == "cpu"
    assert bool(summary["copies"]["pixels_to_host"]["bytes"]) == (each_device["device"] != "cpu")


def test_a_model_that_cannot_fit_is_refused_with_the_figures(
    emulated_tensorrt, shapes_model, monkeypatch
):
    monkeypatch.setattr(EmulatedGpu, "memory", lambda self: (5e6, 8e9))
    with pytest.raises(
        vi.DeviceError, match=r"shapes\.onnx: .* 5 of 8,000 MB free.* \d+ MB for its batches"
    ):
        vi.Model(shapes_model, **emulated_tensorrt)


def test_running_out_of_gpu_memory_while_loading(cuda, save, colour_model):
    op = networks.Builder()
    huge = op("Add", op("GlobalAveragePool", "images"), op.constant(np.ones((1, 1, 4096, 1))))
    huge = op("Add", huge, op.constant(np.ones((1, 1, 1, 4096 * 4))))
    model = op.model(
        ["batch", 3, 16, 16], [op("ReduceMean", huge, axes=[2, 3], keepdims=0)], {"task": "embed"}
    )
    with pytest.raises(vi.DeviceError, match="does not fit on cuda:0"):
        vi.Model(save("huge", model), batch_size=256, **cuda)
    with vi.Model(colour_model, **cuda) as small:
        assert small.commit(CLIP.shown(0)).result().attributes


def test_the_fingerprint_follows_weights_and_preprocessing(save, colour_model):
    def fingerprint(file, **settings):
        with vi.Model(file, device="cpu", task="embed", **settings) as model:
            return model.fingerprint

    embedder = save("id", networks.texture_embedder())
    changes = [{}, {"channels": "bgr"}, {"mean": [0.5] * 3}, {"resize": "center_crop"}]
    prints = {fingerprint(embedder, **change) for change in changes} | {fingerprint(colour_model)}
    assert len(prints) == 5
    assert fingerprint(embedder, name="other", batch_size=3, resize="stretch") == fingerprint(
        embedder
    )


class Spelling(vi.Head):
    def decode(self, outputs):
        return {"text": self.names[outputs[0].argmax()].upper()}


class Centre(vi.Head):
    finds_objects = True

    def decode(self, outputs):
        if outputs[0].argmax() == 1:
            raise ValueError("too green")
        return [[4, 4, 12, 12, 0.9, 2], [4, 4, 12, 11, 0.8, 2], [0, 0, 3, 3, 0.1, 0]]


def test_a_head_of_ones_own(each_device, video, shapes_model, colour_model):
    def graph(stream):
        objects = stream.infer(shapes_model).infer(vi.model(colour_model, head=Spelling))
        objects.where(label="rectangle").infer(
            vi.model(colour_model, head=Centre, resize="stretch")
        )
        objects.where(label="patch").infer(vi.model(colour_model, head=Centre), every=19)

    results, _ = run_graph(graph, video, **each_device)
    assert [bool(result.error) for result in results] == [True] + [False] * 18 + [True]
    assert "test_graphs.py:" in results[0].error and "ValueError: too green" in results[0].error
    objects = results[1].objects
    assert list(objects.attributes["colour"]) == [{"text": "RED"}, {"text": "GREEN"}, None]
    assert (list(objects.labels[2:]), list(objects.parent)) == (["blue"], [-1, -1, 0])
    np.testing.assert_allclose(
        objects.xyxy[2], np.add(objects.xyxy[0], [16, 15, -16, -15]), atol=1.5
    )


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda s, boxes, colour: s.infer(colour).track(), "track needs objects"),
        (lambda s, boxes, colour: s.where(min_score=0.5).infer(boxes), "where needs objects"),
        (lambda s, boxes, colour: s.infer(boxes).tiles(), "tiles works on a stream or a region"),
        (lambda s, boxes, colour: s.tiles().infer(colour), "tiles need a model that finds objects"),
        (lambda s, boxes, colour: s.infer(boxes).where(label="pach"), "did you mean 'patch'"),
        (lambda s, boxes, colour: s.infer(boxes).track().track(), "already tracked"),
        (lambda s, boxes, colour: [(o := s.infer(boxes)).track(), o.track()], "already tracked"),
        (lambda s, boxes, colour: s.infer(boxes).infer(boxes).track(predict=True), "their parents"),
        (lambda s, boxes, colour: s.infer(boxes).infer(colour, keep="vote"), "call track first"),
        (
            lambda s, boxes, colour: s.infer(boxes).track().infer(boxes, keep="best"),
            "does not suit",
        ),
        (lambda s, boxes, colour: s.infer(colour).infer(colour), "two nodes give the attribute"),
        (lambda s, boxes, colour: s.infer(boxes, evry=2), "did you mean 'every'"),
    ],
)
def test_a_graph_that_makes_no_sense_names_its_line(
    video, shapes_model, colour_model, graph, message
):
    with pytest.raises(vi.SettingsError, match=rf"^test_graphs\.py:\d+: .*{message}"):
        run_graph(lambda stream: graph(stream, shapes_model, colour_model), video)


def test_objects_past_the_limits(video, save):
    cells = [[x, y, x + 2, y + 2, 0.9, 0] for x in range(0, 64, 2) for y in range(0, 64, 2)]
    model = save("crowd", networks.box_lister(cells))
    results, summary = run_graph(lambda stream: stream.infer(model, every=1000), video)
    assert len(results[0].objects) == 1000
    assert summary["sources"]["clip.mp4"]["at_max_objects"] == 1
    [result], summary = run_graph(
        lambda s: s.tiles(rows=4, columns=4).infer(model, every=1000), video
    )
    assert "16,000 objects, and a frame may have 10,000" in result.error
    assert summary["sources"]["clip.mp4"]["failed"] == 1
