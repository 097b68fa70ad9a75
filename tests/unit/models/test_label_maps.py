"""Semantic models that give class numbers, or their scores last."""

import numpy as np
import onnx
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.tasks import run_task
from videoinfer.models.tasks.maps import MapLayout

LABELS = np.random.default_rng(0).integers(4, size=(2, 48, 80))
NAMES = list("abcd")


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f2", "f4"])
@pytest.mark.parametrize("shape", [(48, 80), (1, 48, 80), (48, 80, 1)])
def test_class_numbers(stream, dtype, shape):
    labels = LABELS.copy()
    labels[:, 10:20] = 255
    output = labels.reshape(2, *shape).astype(dtype)
    answers = run_task(stream, "semantic", [output], names=NAMES, resize="letterbox", masks=True)
    for answer, own in zip(answers, labels[:, 4:44], strict=True):
        shares = {name: np.mean(own == number) for number, name in enumerate(NAMES)}
        assert answer["shares"] == pytest.approx(shares, abs=1e-6)
        expected = own.repeat(4, 0).repeat(4, 1) == 2
        np.testing.assert_array_equal(answer["masks"]["c"].to_array(), expected)


@pytest.mark.parametrize("dtype", ["?", "u1"])
def test_a_lone_class_is_what_is_not_zero(stream, dtype):
    [answer] = run_task(stream, "semantic", [(LABELS[:1] * 80).astype(dtype)], names=["road"])
    assert answer["shares"] == pytest.approx({"road": np.mean(LABELS[0] > 0)}, abs=1e-6)


@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_unnamed_classes_keep_their_numbers(stream, dtype):
    [answer] = run_task(stream, "semantic", [(LABELS[:1] * 100).astype(dtype)])
    assert list(answer["shares"]) == ["0", "100", "200", "300"]


def test_class_numbers_that_looked_like_a_probability_fail_their_frame(stream):
    output = np.stack([np.zeros((48, 80)), LABELS[0] == 1, LABELS[1]]).astype("f4")
    blank, binary, several = run_task(stream, "semantic", [output])
    assert (blank, list(binary["shares"])) == ({"shares": {}}, ["0"])
    assert isinstance(several, vi.ModelError) and "set names" in str(several)


def test_scores_with_their_classes_last(stream):
    scores = np.random.default_rng(0).normal(size=(2, 4, 6, 10)).astype("f4")
    last = np.ascontiguousarray(scores.transpose(0, 2, 3, 1))
    found = run_task(stream, "semantic", [last], names=NAMES)
    for answer, own in zip(found, scores.argmax(axis=1), strict=True):
        shares = {name: np.mean(own == number) for number, name in enumerate(NAMES)}
        assert answer["shares"] == pytest.approx(shares, abs=1e-6)


def test_nearly_as_many_classes_as_rows_can_come_last():
    assert MapLayout.of((128, 128, 133), (512, 512)) == (133, True)
    assert MapLayout.of((7, 12, 20), (360, 640)) == (7, False)


def strongest_colour():
    op = networks.Builder()
    scores = op("Conv", "images", op.constant(np.diag([1, 1, 1.1]).reshape(3, 3, 1, 1)))
    labels = op("Cast", op("ArgMax", scores, axis=1, keepdims=0), to=onnx.TensorProto.UINT8)
    model = op.model([1, 3, 16, 16], [labels], {"task": "semantic"})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    return model


def test_a_network_that_ends_in_argmax(backend, tmp_path):
    path = networks.save(strongest_colour(), tmp_path / "net.onnx")
    image = np.zeros((16, 16, 3), np.uint8)
    image[:4, :, 0] = image[4:, :, 2] = 200
    with vi.Model(path, names=["red", "green", "blue"], **backend) as model:
        answer = model.commit(image).result().segmentation["net"]
    assert answer == {"shares": {"red": 0.25, "blue": 0.75}}
    with pytest.raises(vi.ModelError, match="the class number 2, but has 2 classes"):
        vi.Model(path, names=["red", "green"], **backend)


def test_classes_of_one_name_count_together(stream):
    [answer] = run_task(stream, "semantic", [LABELS[:1]], names=list("abac"), masks=True)
    assert answer["shares"]["a"] == pytest.approx(np.mean(LABELS[0] % 2 == 0), abs=1e-6)
    assert answer["masks"]["a"].to_array().mean() == pytest.approx(answer["shares"]["a"], abs=0.01)
