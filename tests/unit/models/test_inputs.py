"""Inputs with their channels last, of one channel, or of bytes, on every engine."""

import cv2
import numpy as np
import onnx
import pytest

import videoinfer as vi
from tests.support.networks import Builder, save
from videoinfer.engines.network import InputSpec
from videoinfer.models.input_sizes import InputSizes
from videoinfer.models.settings import Settings

IMAGE = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)


def passing_through(shape, dtype, channels_last):
    """Gives its input back with the channels first, by way of a convolution."""
    op, x = Builder(), "images"
    channels = shape[3 if channels_last else 1]
    if dtype == "uint8":
        x = op("Cast", x, to=onnx.TensorProto.FLOAT)
    if channels_last:
        x = op("Transpose", x, perm=[0, 3, 1, 2])
    weights = op.constant(np.eye(channels).reshape(channels, channels, 1, 1))
    # OpenVINO declines a graph that is too small to gain from it.
    x = op("Conv", op("Relu", op("Conv", x, weights)), weights)
    model = op.model(shape, [x], {"task": "raw", "videoinfer": "{}"})
    tensor = model.graph.input[0].type.tensor_type
    tensor.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [([1, 16, 24, 3], "uint8"), (["n", "h", "w", 1], "float32"), (["n", 1, 16, 24], "uint8")],
)
def test_the_network_gets_the_pixels(backend, tmp_path, shape, dtype):
    path = save(passing_through(shape, dtype, shape[3] != 24), tmp_path / "net.onnx")
    with vi.Model(path, size=(16, 24), batch_size=2, **backend) as model:
        [found] = model.commit(IMAGE).result().attributes["net"]["tensors"].values()
    grey = cv2.cvtColor(IMAGE, cv2.COLOR_RGB2GRAY)[None]
    expected, tolerance = (IMAGE.transpose(2, 0, 1), 0) if 3 in shape else (grey, 1)
    levels = found if dtype == "uint8" else found * 255
    np.testing.assert_allclose(levels, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "dtype", "settings", "message"),
    [
        ([1, 3, 16, 3], "float32", {}, r"\[1, 3, 16, 3\], whose channels may come first or last"),
        ([1, 4, 16, 24], "float32", {}, "with 1 or 3 channels"),
        ([1, 3, 16, 24], "int64", {}, "int64; export it with a float32, float16 or uint8"),
        ([1, 3, 16, 24], "uint8", {"scale": 1 / 255}, "uint8, but .* from 0 to 1. Remove"),
        ([1, 3, 16, 24], "uint8", {"mean": 120}, "uint8, but .* from -120 to 135"),
        ([1, 1, 16, 24], "float32", {"mean": [0.4, 0.5, 0.6]}, "one channel, but mean or std"),
    ],
)
def test_what_is_refused(tmp_path, shape, dtype, settings, message):
    path = save(passing_through(shape, dtype, False), tmp_path / "net.onnx")
    with pytest.raises(vi.VideoInferError, match=message):
        vi.Model(path, device="cpu", **settings)


@pytest.mark.parametrize(
    ("dimensions", "settings", "expected"),
    [
        ([0, 12, 12, 3], {}, (12, 12, 3)),
        ([0, 0, 0, 0], {"size": (8, 9)}, (3, 8, 9)),
        ([0, 0, 0, 0], {"size": (8, 9), "channels": "grey"}, (1, 8, 9)),
        ([0, 3, 48, 0], {"size": (320, 320)}, (3, 48, 320)),
        ([0, 48, 0, 3], {"size": (48, 200)}, (48, 200, 3)),
    ],
)
def test_free_dimensions_come_from_the_settings(dimensions, settings, expected):
    image = InputSpec.of("images", np.dtype("f4"), dimensions)
    sizes = InputSizes.of(image, Settings(task="raw", **settings))
    assert sizes.tensor_shape(sizes.default) == expected


def test_the_layout_stays_out_of_the_repr_that_fingerprints_hold():
    sizes = InputSizes.of(InputSpec.of("images", np.dtype("f4"), [1, 3, 0, 0]), Settings())
    assert repr(sizes) == "InputSizes(largest=(640, 640), stride=32, focus=False)"


def test_a_preprocessor_makes_them_too(each_device):
    options = {"dtype": "uint8", "channels_last": True, "device": each_device["device"]}
    np.testing.assert_array_equal(vi.Preprocessor((16, 24), **options)(IMAGE)[0].on_host(), [IMAGE])
