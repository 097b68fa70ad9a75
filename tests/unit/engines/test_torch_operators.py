"""The torch engine's translation of each operator, against ONNX Runtime."""
# ruff: noqa: E501

from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.fakes.emulated_gpu import kernel_names
from tests.support import networks
from videoinfer import ModelError
from videoinfer.devices import open_device
from videoinfer.devices.gpu import kernel_source
from videoinfer.engines import create_engine
from videoinfer.engines.base import EngineOptions, run_from_host
from videoinfer.engines.network import Network

pytest.importorskip("torch")

SHAPE = (2, 3, 9, 12)
random = np.random.default_rng(0)


def noise(op, *shape):
    return op.constant(random.normal(size=shape))


def positive(op, *shape):
    return op.constant(random.uniform(0.5, 2, shape))


def as_float(op, value):
    return op("Cast", value, to=onnx.TensorProto.FLOAT)


def whole(op, x):
    return op("Cast", op("Mul", x, op.constant(9)), to=onnx.TensorProto.INT64)


def resize(op, x, scale=None, size=None, **attributes):
    target = [op.constant([1, 1, *scale])] if scale else ["", op.integers(*SHAPE[:2], *size)]
    return op("Resize", x, "", *target, **attributes)


def quantised(op, x, scale, zero):
    return op("DequantizeLinear", op("QuantizeLinear", x, scale, *zero), scale, *zero)


def grid_from_shape(op, x):
    width = op("Gather", op("Shape", x), op.constant(-1, "int64"))
    steps = op("Range", op.constant(0, "int64"), width, op.constant(1, "int64"))
    ones = op(
        "ConstantOfShape",
        op("Shape", x, start=2),
        value=onnx.numpy_helper.from_array(np.ones(1, "f4")),
    )
    return op("Add", x, op("Mul", as_float(op, steps), ones))


def wide(op, x, channels=16):
    """Its channels come in the groups of eight that our own kernels take."""
    return op("Conv", x, noise(op, channels, 3, 1, 1), noise(op, channels))


def split_and_joined(op, x):
    first, second = op("Split", wide(op, x, 24), op.integers(8, 16), outputs=2, axis=1)
    weights = op.constant(random.normal(size=(8, 16, 3, 3)) / 12)
    return op(
        "Concat", second, op("Conv", second, weights, noise(op, 8), pads=[1] * 4), first, axis=1
    )


def sliced(op, x, start, end, axis):
    return op("Slice", x, op.integers(start), op.integers(end), op.integers(axis))


UNARY = (
    "Abs Ceil Cos Erf Exp Floor Gelu GlobalAveragePool HardSigmoid HardSwish Identity LeakyRelu "
    "Mish Neg Relu Round Sigmoid Sin Softmax Softplus Tanh Flatten"
)
# fmt: off
OWN_KERNELS = {
    "wide Conv": wide,
    "Conv, SiLU": lambda op, x: op("Mul", y := wide(op, x), op("Sigmoid", y)),
    "Conv, Relu": lambda op, x: op("Relu", wide(op, x)),
    "Conv, Clip": lambda op, x: op("Clip", wide(op, x), op.constant(-1), op.constant(2)),
    "Conv, upper Clip": lambda op, x: op("Clip", wide(op, x), "", op.constant(0.5)),
    "Conv, crossed Clip": lambda op, x: op("Clip", wide(op, x), op.constant(1), op.constant(0)),
    "Conv, Relu, Clip": lambda op, x: op("Clip", op("Relu", wide(op, x)), op.constant(-1), op.constant(2)),
    "Conv read twice": lambda op, x: op("Add", y := wide(op, x), op("Relu", y)),
    "Conv of 12, Relu": lambda op, x: op("Concat", op("Relu", wide(op, x, 12)), wide(op, x), axis=1),
    "Split, Conv, Concat": split_and_joined,
    "Concat of odd channels": lambda op, x: op("Concat", sliced(op, y := wide(op, x), 1, 9, 1), y, axis=1),
    "Concat of some rows": lambda op, x: op("Concat", sliced(op, y := wide(op, x), 0, 4, 2), sliced(op, y, 5, 9, 2), axis=1),
    "Concat of some columns": lambda op, x: op("Concat", sliced(op, y := wide(op, x), 0, 4, 3), sliced(op, y, 5, 9, 3), axis=1),
    "Concat down": lambda op, x: op("Concat", wide(op, x), wide(op, x), axis=2),
    "wide MaxPool": lambda op, x: op("MaxPool", sliced(op, wide(op, x), 8, 16, 1), kernel_shape=[5, 5], pads=[2] * 4),
    "wide MaxPool, strided": lambda op, x: op("MaxPool", wide(op, x), kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "wide MaxPool, oblong": lambda op, x: op("MaxPool", wide(op, x), kernel_shape=[3, 2]),
    "wide MaxPool, rounded up": lambda op, x: op("MaxPool", wide(op, x), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    "wide AveragePool": lambda op, x: op("AveragePool", wide(op, x), kernel_shape=[2, 2], strides=[2, 2]),
    "wide AveragePool, padded": lambda op, x: op("AveragePool", wide(op, x), kernel_shape=[3, 3], pads=[1] * 4),
    "wide GlobalAveragePool": lambda op, x: op("GlobalAveragePool", resize(op, sliced(op, wide(op, x, 24), 8, 24, 1), (2, 2))),
    "squeeze and excitation": lambda op, x: op("Mul", op("GlobalAveragePool", wide(op, x)), sliced(op, wide(op, x, 24), 8, 24, 1)),
    "wide Mul by channel": lambda op, x: op("Mul", wide(op, x), noise(op, 1, 16, 1, 1)),
    "Resize threefold": lambda op, x: resize(op, sliced(op, wide(op, x), 8, 16, 1), (3, 3)),
}
CASES = {
    **OWN_KERNELS,
    **{name: lambda op, x, name=name: op(name, x) for name in UNARY.split()},
    **{name: lambda op, x, name=name: op(name, op("Exp", x)) for name in ("Log", "Sqrt", "Reciprocal")},
    **{name: lambda op, x, name=name: op(name, x, positive(op, 3, 1, 1))
       for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")},
    **{name: lambda op, x, name=name: as_float(op, op(name, op("Round", x), op.constant(1)))
       for name in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")},
    **{name: lambda op, x, name=name: op(name, x, op.integers(1, -1), keepdims=0)
       for name in ("ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum", "ReduceL2")},
    "logic": lambda op, x: op("Where", op("Or", op("Not", op("Less", x, op.constant(1))), op(
        "And", op("Less", x, op.constant(0)), op("Greater", x, op.constant(-1)))), x, op.constant(5)),
    "Xor": lambda op, x: as_float(op, op("Xor", op("Less", x, op.constant(1)), op("Less", x, op.constant(0)))),
    "Pow": lambda op, x: op("Pow", x, op.constant(2)),
    "whole Div": lambda op, x: as_float(op, op("Div", whole(op, x), op.integers(4))),
    "Mod": lambda op, x: as_float(op, op("Mod", whole(op, x), op.integers(4))),
    "Clip": lambda op, x: op("Clip", x, "", op.constant(0.5)),
    "SiLU": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "shared Sigmoid": lambda op, x: op("Add", op("Mul", x, s := op("Sigmoid", x)), s),
    "ArgMax": lambda op, x: as_float(op, op("ArgMax", x, axis=1)),
    "TopK": lambda op, x: op("GatherElements", op("Neg", x), op("TopK", x, op.integers(4), outputs=2)[1], axis=3),
    "CumSum": lambda op, x: op("CumSum", x, op.constant(2, "int64")),
    "Einsum": lambda op, x: op("Einsum", x, noise(op, 12, 5), equation="bchw,wk->bkh"),
    "MatMul": lambda op, x: op("MatMul", x, noise(op, 12, 5)),
    "Gemm": lambda op, x: op("Gemm", op("Flatten", x), noise(op, 5, 324), noise(op, 5), transB=1, alpha=0.1, beta=2.0),
    "Conv": lambda op, x: op("Conv", x, noise(op, 6, 1, 3, 2), noise(op, 6), group=3, dilations=[2, 1], pads=[1, 0, 0, 1]),
    "Conv same": lambda op, x: op("Conv", x, noise(op, 4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    "Conv same lower": lambda op, x: op("Conv", x, noise(op, 4, 3, 2, 2), auto_pad="SAME_LOWER"),
    "ConvTranspose": lambda op, x: op("ConvTranspose", x, noise(op, 3, 2, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
    "MaxPool": lambda op, x: op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    "MaxPool uneven": lambda op, x: op("MaxPool", x, kernel_shape=[2, 2], pads=[0, 0, 1, 1]),
    "AveragePool": lambda op, x: op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "BatchNormalization": lambda op, x: op("BatchNormalization", x, *(positive(op, 3) for _ in range(4))),
    "InstanceNormalization": lambda op, x: op("InstanceNormalization", x, noise(op, 3), noise(op, 3)),
    "LayerNormalization": lambda op, x: op("LayerNormalization", x, noise(op, 12), noise(op, 12)),
    "Resize nearest": lambda op, x: resize(op, x, (2, 3)),
    "Resize floor": lambda op, x: resize(op, x, size=(13, 7), coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    "Resize linear": lambda op, x: resize(op, x, size=(20, 7), mode="linear"),
    "Resize axes": lambda op, x: op("Resize", x, "", "", op.integers(20, 7), axes=[3, 2], mode="linear"),
    "Resize corners": lambda op, x: resize(op, x, (2, 2), mode="linear", coordinate_transformation_mode="align_corners"),
    "GridSample": lambda op, x: op("GridSample", x, noise(op, 2, 4, 5, 2)),
    "quantised": lambda op, x: quantised(op, x, op.constant(0.013), []),
    "quantised by channel": lambda op, x: quantised(op, x, op.constant([0.01, 0.02, 0.1]), [op.constant([0, -5, 9], "int8")]),
    "Shape, Range": grid_from_shape,
    "Reshape": lambda op, x: op("Reshape", x, op.integers(0, -1, 0)),
    "Squeeze": lambda op, x: op("Squeeze", op("Unsqueeze", x, op.integers(-1, 1)), op.integers(1)),
    "Transpose": lambda op, x: op("Transpose", x, perm=[0, 3, 1, 2]),
    "Expand": lambda op, x: op("Expand", op("GlobalAveragePool", x), op.integers(1, 4, 5)),
    "Tile": lambda op, x: op("Tile", x, op.integers(1, 2, 1, 3)),
    "Split": lambda op, x: op("Concat", *op("Split", x, op.integers(5, 7), outputs=2, axis=3)[::-1], axis=3),
    "Split evenly": lambda op, x: op("Split", x, outputs=2, axis=2, num_outputs=2)[1],
    "Slice": lambda op, x: op("Slice", x, op.integers(1, -2), op.integers(2**62, -(2**62)), op.integers(2, -1), op.integers(2, -3)),
    "Gather": lambda op, x: op("Gather", x, op.constant([[0, -1], [2, 2]], "int64"), axis=2),
    "Gather one": lambda op, x: op("Gather", x, op.constant(1, "int64"), axis=1),
    "Pad": lambda op, x: op("Pad", x, op.integers(0, 1, 0, 2, 0, 0, 3, 1), op.constant(7)),
    "Pad reflect": lambda op, x: op("Pad", x, op.integers(1, 2, 2, 1), "", op.integers(2, 3), mode="reflect"),
}
# fmt: on


def torch_outputs(model, images, device_name="cpu", **options):
    device = open_device(device_name)
    options = EngineOptions(*[SHAPE[1:]] * 3, batch_size=2, precision="fp32", **options)
    with device.activate():
        engine = create_engine("torch", Network(model, "operators"), options, device)
        return run_from_host(engine, images, device.stream())


def check(names, device_name, tolerance, **options):
    op = networks.Builder()
    model = op.model(SHAPE, [CASES[name](op, "images") for name in names], opset=20)
    images = random.normal(size=SHAPE).astype(np.float32)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"images": images})
    found = torch_outputs(model, images, device_name, **options)
    for name, ours, theirs in zip(names, found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    check([name], "cpu", 1e-4)


@pytest.mark.parametrize("stream", ["emulated"], indirect=True)
def test_our_own_kernels_between_convolutions(stream, monkeypatch):
    from videoinfer.engines.torch.kernels import queued_on

    # The emulated GPU's memory is the host's, so its kernels can work on torch's CPU tensors.
    monkeypatch.setattr(stream, "launch", launch := mock.Mock(wraps=stream.launch))
    with queued_on(stream):
        check(list(OWN_KERNELS), "cpu", 1e-4)
    assert {call.args[0].function for call in launch.mock_calls} == set(
        kernel_names(kernel_source("layers", half=False))
    )


def test_all_operators_can_be_recorded_in_a_cuda_graph(cuda):
    # Convolutions run in TF32 there.
    check(list(CASES), "cuda", 1e-2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda op, x: op("Atan", op("Sinh", x)), "operator Atan, Sinh"),
        (lambda op, x: resize(op, x, (2, 2), mode="cubic"), "Resize with cubic"),
        (lambda op, x: op("Reshape", x, whole(op, op("Flatten", x))), "depends on the image"),
    ],
)
def test_what_is_not_supported_is_named(case, message):
    op = networks.Builder()
    with pytest.raises(ModelError, match=message):
        torch_outputs(op.model(SHAPE, [case(op, "images")], opset=20), np.zeros(SHAPE, "f4"))
