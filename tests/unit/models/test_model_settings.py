"""Telling a model's head, and where its settings come from."""

import json

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from videoinfer.devices.base import CpuDevice
from videoinfer.engines.base import InputSpec
from videoinfer.models.input_sizes import InputSizes
from videoinfer.models.loading import load_model
from videoinfer.models.settings import Settings

CELLS = 84  # in a 64x64 input
NAMES = {"names": "{0: 'cat', 1: 'dog'}"}
ANCHORS = {"anchors": str([[[1, 2]] * 3] * 3)}
LEVELS = [(21, 8, 8), (21, 4, 4), (21, 2, 2)]


def filled(*shapes, low=0, high=1):
    return [np.random.default_rng(0).uniform(low, high, shape) for shape in shapes]


def yolox():
    return [np.hstack([*filled((CELLS, 4), low=-1, high=2), *filled((CELLS, 3))])]


def listed(count):
    [table] = filled((count, 6))
    table[:, 2:4] += table[:, :2]
    return [table]


@pytest.fixture
def describe(tmp_path):
    def load(outputs, metadata=NAMES, channels=3, **settings):
        model = networks.answering(outputs, 32 if channels == 12 else 64, metadata, channels)
        spec, device = (
            vi.model(networks.save(model, tmp_path / "net.onnx"), **settings),
            CpuDevice(),
        )
        return load_model(spec, device, [device.stream()], "auto", 1).description

    return load


@pytest.mark.parametrize(
    ("head", "outputs", "metadata"),
    [
        ("yolov8", filled((6, CELLS)), {}),
        ("yolov8", filled((CELLS, 6)), {}),
        ("yolov5", filled((3 * CELLS, 7)), {}),
        ("yolov5", filled((3 * CELLS, 7), (3, 8, 8, 7), (3, 4, 4, 7)), {}),
        ("yolov5_raw", filled(*LEVELS, low=-9), ANCHORS),
        ("yolov5_raw", filled((3, 8, 8, 7), (3, 4, 4, 7), (3, 2, 2, 7), low=-9), ANCHORS),
        ("yolox", yolox(), {}),
        ("yolo_nms_free", listed(300), {"end2end": "True"}),
        ("yolo_nms_free", listed(CELLS), {"args": "{'batch': 1, 'nms': True}"}),
        ("rtdetr", filled((300, 6)), {"head": "RTDETRDecoder"}),
        ("detr", filled((100, 3), low=-9) + filled((100, 4)), {}),
        ("detr", filled((100, 4)) + filled((100, 3), low=-9), {}),
    ],
)
def test_heads_are_recognised(describe, head, outputs, metadata):
    description = describe(outputs, NAMES | metadata)
    assert (description.settings.head, description.task.names) == (head, ("cat", "dog"))


@pytest.mark.parametrize(
    ("outputs", "metadata", "settings", "message"),
    [
        (filled((1000,)), NAMES, {}, r"outputs are \[batch, 1000\]\. Set head to one of yolov5,"),
        (filled((CELLS, 7)), NAMES, {}, "Set head"),
        (filled((300, 6)), NAMES, {}, "Set head"),
        (filled((100, 2), (100, 4)), NAMES, {}, "Set head"),
        (filled((38, CELLS), (32, 16, 16)), {}, {}, "Set head"),
        (filled(*LEVELS), NAMES, {}, "Set anchors"),
        (filled((300, 6)), {}, {"head": "yolo_nms_free"}, "Set names"),
        (filled((6, CELLS)), NAMES, {"head": "detr"}, r"head 'detr' needs .* \[batch, 6, 84\]"),
        (filled((7, CELLS)), NAMES, {}, "2 class names, but .* 3 classes"),
        (filled((56, CELLS)), {"task": "pose"}, {}, "set keypoint_shape"),
        (filled((6, CELLS)), NAMES, {"labels": ["Dogs"]}, "label 'Dogs'; did you mean 'dog'"),
        (filled((6, CELLS)), NAMES, {"size": 320}, r"fixed at \(64, 64\)"),
        (filled((6, CELLS)), {"videoinfer": '{"device": "cuda"}'}, {}, "metadata: device belongs"),
    ],
)
def test_what_cannot_be_told_is_asked_for(describe, outputs, metadata, settings, message):
    with pytest.raises(vi.VideoInferError, match=rf"net\.onnx: .*{message}"):
        describe(outputs, metadata, **settings)


def test_unnamed_classes(describe, caplog):
    assert describe(filled((3 * CELLS, 85)), {}).task.names[:3] == ("person", "bicycle", "car")
    assert "taking its 80 as COCO's" in caplog.text
    assert describe(filled((6, CELLS)), {}).task.names == ("0", "1")


def test_twelve_channels_mean_focus(describe):
    assert describe(filled((3 * CELLS, 7)), channels=12).sizes == InputSizes((64, 64), None, True)


@pytest.mark.parametrize("name", ["net.json", "net.onnx.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_caller_over_file_over_metadata_over_head(describe, tmp_path, name, encoding):
    text = '{\r\n"names": {"0": "chat", "1": "écureuil"}, "confidence": 0.5, "scale": 2}\r\n'
    (tmp_path / name).write_text(text, encoding)
    settings = describe(yolox(), confidence=0).settings
    assert (settings.names, settings.confidence) == (("chat", "écureuil"), 0)
    assert (settings.scale, settings.channels) == (2, "bgr")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"confidense": 0.5}', "unknown option 'confidense'; did you mean 'confidence'"),
        ('{"confidence": 50}', "confidence cannot be 50: expected float <= 1"),
        ('{"confidence": NaN}', "confidence cannot be nan"),
        ('{"head": "yolo"}', "head cannot be 'yolo': choose from .*yolov8"),
        ('{"std": [1, 0, 1]}', r"std cannot be \[1, 0, 1\]"),
        ('{"names": {"cat": 0}}', "class numbers as its keys"),
        ('{"size": 64,\n "size": 32}', "'size' is given twice"),
        ('{"size": 64,\n oops}', "not valid JSON: .*line 2"),
        ("[]", "must hold an object"),
        ('{"device": "cpu"}', "device belongs in the script"),
    ],
)
def test_a_bad_settings_file_names_the_cause(describe, tmp_path, text, message):
    (tmp_path / "net.json").write_text(text)
    with pytest.raises(vi.SettingsError, match=rf"net\.json.*{message}"):
        describe(filled((6, CELLS)))


@pytest.mark.parametrize(
    ("settings", "frame", "size"),
    [
        ({}, (1920, 1080), (384, 640)),
        ({}, (810, 1080), (640, 480)),
        ({}, (5000, 2), (128, 640)),
        ({"size": (320, 320)}, (100, 100), (320, 320)),
        ({"size": (256, 512)}, (100, 900), (256, 512)),
        ({"stride": 640}, (1920, 1080), (640, 640)),
    ],
)
def test_free_inputs_fit_the_source(settings, frame, size):
    image = InputSpec("images", np.dtype("f4"), None, 3, None, None)
    assert InputSizes.of(image, Settings(**settings)).fitting(*frame) == size


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.onnx", None, "no such file"),
        ("empty.onnx", b"", "not an ONNX file"),
        ("text.onnx", b"version https://git-lfs", "not a whole ONNX file"),
        ("weights.pt", b"PK", "export it to ONNX"),
    ],
)
def test_files_that_are_not_models(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(vi.ModelError, match=f"{name}: .*{message}"):
        vi.Model(tmp_path / name, device="cpu")


def test_settings_take_numpy_values_and_single_labels():
    spec = vi.model("m.onnx", confidence=np.float32(0.5), mean=np.zeros(3), labels="car", size=64)
    expected = json.loads(
        '{"confidence": 0.5, "mean": [0, 0, 0], "labels": ["car"], "size": [64, 64]}'
    )
    assert spec == vi.model("m.onnx", **expected)


def test_a_later_head_replaces_a_head_of_ones_own():
    own = vi.model("m.onnx", head=vi.Head)
    assert vi.model(own, head="yolov8") == vi.model("m.onnx", head="yolov8")
    assert vi.model(own, head=None, confidence=0.5).custom_head is vi.Head


@pytest.mark.parametrize("value", [0.5, [0.5], [0.5, 0.5, 0.5]])
def test_one_mean_or_std_serves_every_channel(value):
    settings = Settings.parse({"mean": value, "std": value}, "a test")
    assert settings.mean == settings.std == (0.5, 0.5, 0.5)
