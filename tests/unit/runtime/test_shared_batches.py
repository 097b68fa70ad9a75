"""Rows of different models in one batch get what each model would give them alone."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from tests.unit.runtime.test_model_store import open_store
from videoinfer.frames import rgb_picture
from videoinfer.graph.batch import Request
from videoinfer.models.preprocess import frame_roi
from videoinfer.models.tasks.base import split_output
from videoinfer.results import encoder

SIDE, ANCHORS = 64, 84
PICTURE = rgb_picture(np.random.default_rng(0).integers(0, 255, (SIDE, SIDE, 3), np.uint8))
NAMES = ("a", "b", "c")


def anchors(*extras):
    """As YOLOv8 gives them: overlapping boxes, with scores of three classes."""
    random = np.random.default_rng(0)
    boxes = random.uniform(20, 44, (4, ANCHORS))
    return np.vstack([boxes, random.random((3, ANCHORS)) ** 6, *extras])


class Listing(vi.Head):
    finds_objects = True

    def decode(self, outputs):
        return outputs[0]


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape)


DETECTORS = [
    {"confidence": 0.3},
    {"confidence": 0.8, "name": "strict"},
    {"labels": ["b"], "nms_iou": 0.9, "name": "choosy"},
    {"names": ["x", "y", "z"], "name": "renamed"},
]
YOLO = {"head": "yolov8", "names": NAMES}
LISTED = [[0, 0, 30, 30, 0.9, 0], [2, 2, 32, 32, 0.5, 0], [30, 30, 60, 60, 0.6, 1]]
# The outputs, the settings that all have, and those of each model.
CASES = {
    "detect": ([anchors()], YOLO, DETECTORS),
    "pose": ([anchors(30 + noise(4, ANCHORS))], YOLO | {"task": "pose", "keypoint_shape": (2, 2)}, DETECTORS),  # noqa: E501
    "segment": ([anchors(noise(2, ANCHORS)), noise(2, 8, 8)], YOLO | {"task": "segment"}, DETECTORS),  # noqa: E501
    "own head": ([np.array(LISTED)], {"head": Listing, "names": NAMES}, DETECTORS),
    "classify": (
        [np.array([2.0, 1.0, 0.0])],
        {"task": "classify", "names": NAMES},
        [{}, {"labels": ["b", "c"]}, {"confidence": 0.9}, {"names": ["x", "y", "z"]}],
    ),
    "semantic": (
        [noise(1, 8, 8)],
        {"task": "semantic", "names": ["a"], "masks": True},
        [{}, {"confidence": 0.2}, {"confidence": 0.7}],
    ),
}  # fmt: skip


def as_json(output):
    if isinstance(output, list):
        return encoder.encode(output)
    found = output.objects
    columns = found.xyxy, found.confidence, found.labels, found.models, found.keypoints, found.masks
    return encoder.encode([output.counts.tolist(), *[c.tolist() for c in columns if c is not None]])


def run(store, models, picture=PICTURE):
    """One row for each model, in one batch."""
    first, stream = models[0], store.pools[store.device.name].streams[0]
    size = first.description.sizes.default
    rows = frame_roi(picture.format, size, first.settings).repeat(len(models))
    pictures = [store.device.adopt(picture)] * len(models)
    with stream.lock, store.device.activate():
        return split_output(first.run(stream, pictures, rows, size, models), [1] * len(models))


def load_case(store, name, folder):
    outputs, common, own = CASES[name]
    file = networks.save(networks.answering(outputs, SIDE), folder / "model.onnx")
    return store.models(*[vi.model(file, batch_size=8, **common | settings) for settings in own])


@pytest.mark.parametrize("name", CASES)
def test_models_that_differ_in_thresholds_or_labels(each_device, name, tmp_path):
    with open_store(each_device) as store:
        models = load_case(store, name, tmp_path)
        assert len({model.batch_key for model in models}) == 1
        alone = {model: as_json(run(store, [model])[0]) for model in models}
        assert len(set(alone.values())) == len(models)
        for mix in (models + models[:1], [models[-1], models[-1], models[0]]):
            assert list(map(as_json, run(store, mix))) == [alone[model] for model in mix]


def test_other_preprocessing_or_limits_get_other_batches(each_device, tmp_path):
    file = networks.save(networks.answering([anchors()], SIDE), tmp_path / "model.onnx")
    others = [{}, {"mean": (0.5,) * 3}, {"channels": "bgr"}, {"max_objects": 2}]
    with open_store(each_device) as store:
        models = store.models(*[vi.model(file, **YOLO, **settings) for settings in others])
        assert len({model.batch_key for model in models}) == len(others)


def embedder(seed, folder):
    op = networks.Builder()
    weight = op.constant(np.random.default_rng(seed).normal(0, 0.2, (8, 3, 3, 3)))
    vector = op("Flatten", op("Conv", "images", weight, strides=[2, 2]))
    model = op.model(["batch", 3, 8, 8], [vector], {"task": "embed"})
    return vi.model(networks.save(model, folder / f"{seed}.onnx"), batch_size=4)


def embeddings(store, models, picture=PICTURE):
    return np.array([answers[0]["embedding"] for answers in run(store, models, picture)])


def test_models_of_one_architecture_come_and_go(torch_on_gpu, tmp_path):
    specs = [embedder(seed, tmp_path) for seed in range(3)]
    interlaced = replace(PICTURE, format=replace(PICTURE.format, is_interlaced=True))
    with open_store({"device": "cpu", "engine": "onnxruntime"}) as store:
        expected, combed = (
            np.vstack([embeddings(store, [model], picture) for model in store.models(*specs)])
            for picture in (PICTURE, interlaced)
        )
    assert np.abs(expected - combed).max() > 0.01
    with open_store(torch_on_gpu) as store:
        models = store.models(specs[0]) + store.models(specs[1])
        np.testing.assert_allclose(embeddings(store, models), expected[:2], atol=1e-3)
        first = weakref.ref(models.pop(0).engine)
        gc.collect()
        assert first() is None
        models += store.models(specs[2])
        assert models[0].batch_key == models[1].batch_key
        np.testing.assert_allclose(embeddings(store, models), expected[1:], atol=1e-3)
        np.testing.assert_allclose(embeddings(store, models, interlaced), combed[1:], atol=1e-3)


def test_each_model_is_charged_for_its_own_rows(each_device, tmp_path):
    with open_store(each_device) as store:
        first, second, *_ = load_case(store, "detect", tmp_path)
        pool, picture, size = (
            store.pools[store.device.name],
            store.device.adopt(PICTURE),
            (SIDE,) * 2,
        )
        row = frame_roi(PICTURE.format, size, first.settings)
        requests = [
            Request(model, size, row.repeat(count), [picture] * count, 0, None)
            for model, count in ((first, 1), (second, 3), (first, 1))
        ]
        pool._run(0, [(request, 0, len(request.rows)) for request in requests])
        ours, theirs = store._stats_of[first], store._stats_of[second]
    assert (ours.batches, ours.images, theirs.batches, theirs.images) == (1, 2, 1, 3)
    assert ours.batch_seconds / theirs.batch_seconds == pytest.approx(2 / 3)
