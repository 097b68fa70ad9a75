"""The torch engine's translation of each operator, against ONNX Runtime."""
# ruff: noqa: E402, E501

from functools import partial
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
from videoinfer.engines.onnxruntime import cpu_session

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from videoinfer.engines.torch.operators.registry import OPERATORS, OnnxNode
from videoinfer.engines.torch.program import Translator
from videoinfer.engines.torch.weights import SplitNetwork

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


def places(op, x, *sizes):
    """[2, 3, len(sizes)] indices that depend on the image. A negative size gives negative ones."""
    corner = sliced(op, op("Reshape", x, op.integers(2, 3, -1)), 0, len(sizes), 2)
    return op("Mod", whole(op, corner), op.integers(*sizes))


def recurrent(op, x, kind, gates, directions, state=False, **attributes):
    tokens = op("Transpose", op("Reshape", x, op.integers(2, 27, 12)), perm=[1, 0, 2])
    weights = [op.constant(random.normal(size=(directions, gates * 5, n)) / 3) for n in (12, 5)]
    rest = [noise(op, directions, gates * 10), "", noise(op, directions, 2, 5)] if state else []
    every, last = op(kind, tokens, *weights, *rest, hidden_size=5, outputs=2, **attributes)
    return op("Transpose", op("Add", every, last), perm=[2, 0, 1, 3])


def aligned(op, x, boxes=None, **attributes):
    corners = op.constant([[-9, 1, 7.3, 30], [3, 2.5, 3.2, 9], [0, 0, 24, 18], [5, 5, 5, 5]])
    corners = op("Add", corners, boxes) if boxes else corners
    options = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, **attributes}
    crops = op("RoiAlign", x, corners, op.integers(1, 0, 1, 0), **options)
    return op("Reshape", crops, op.integers(2, -1))


def line(op, x):
    return op("Reshape", x, op.integers(2, 3, -1))


def standardised(op, x):
    mean = op("ReduceMean", raw := noise(op, 1, 4, 27), op.integers(0, 2), keepdims=0)
    inputs = raw, positive(op, 4), noise(op, 4), mean, positive(op, 4)
    weights, *_ = op("BatchNormalization", *inputs, training_mode=1, outputs=3)
    return op("Conv", x, op("Reshape", weights, op.integers(4, 3, 3, 3)))


UNARY = (
    "Abs Ceil Cos Erf Exp Floor Gelu GlobalAveragePool HardSigmoid HardSwish Identity LeakyRelu "
    "Mish Neg Relu Round Sigmoid Sin Softmax Softplus Tanh Flatten Asinh Atan Celu Cosh Dropout Elu "
    "GlobalMaxPool LogSoftmax LpNormalization Selu Sign Sinh Softsign ThresholdedRelu Trilu"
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
       for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu", "Sum", "Mean")},
    **{name: lambda op, x, name=name: as_float(op, op(name, op("Round", x), op.constant(1)))
       for name in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")},
    **{name: lambda op, x, name=name: op(name, x, op.integers(1, -1), keepdims=0)
       for name in ("ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum", "ReduceL2", "ReduceL1", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare")},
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
    "ConvTranspose uneven": lambda op, x: op("ConvTranspose", x, noise(op, 3, 2, 3, 3), noise(op, 2), strides=[2, 2], pads=[0, 2, 1, 1]),
    "ConvTranspose same": lambda op, x: op("ConvTranspose", x, noise(op, 3, 2, 3, 5), strides=[2, 2], auto_pad="SAME_UPPER"),
    "ConvTranspose to a size": lambda op, x: op("ConvTranspose", x, noise(op, 3, 2, 2, 2), strides=[2, 2], output_shape=[17, 24]),
    "Conv of a line": lambda op, x: op("Add", y := line(op, x), op("Relu", op("Conv", y, noise(op, 3, 3, 3), noise(op, 3), pads=[3, 1], dilations=[2]))),
    "ConvTranspose of a line": lambda op, x: op("ConvTranspose", line(op, x), noise(op, 3, 2, 3), strides=[2], output_padding=[1]),
    "pools of a line": lambda op, x: op("AveragePool", op("MaxPool", line(op, x), kernel_shape=[3], pads=[1, 1]), kernel_shape=[2], strides=[2]),
    "Conv, standardised": standardised,
    "Col2Im": lambda op, x: op("Col2Im", op("Reshape", x, op.integers(2, 27, 12)), op.integers(6, 8), op.integers(3, 3), pads=[1] * 4, strides=[2, 2]),
    "AveragePool same": lambda op, x: op("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    "AveragePool uneven": lambda op, x: op("AveragePool", x, kernel_shape=[2, 3], pads=[0, 2, 1, 0], count_include_pad=1),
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
    "Pad wrap": lambda op, x: op("Pad", x, op.integers(1, 2, 2, 1), "", op.integers(2, 3), mode="wrap"),
    "Pad channels": lambda op, x: op("Pad", x, op.integers(1, 2), "", op.integers(1), mode="edge"),
    "Slice from before the start": lambda op, x: op("Slice", x, *map(op.integers, (-99, -99, 2, -1))),
    "IsNaN": lambda op, x: op("Where", op("IsNaN", op("Sqrt", x)), op.constant(7), x),
    "IsInf": lambda op, x: as_float(op, op("IsInf", op("Reciprocal", op("Round", x)), detect_negative=0)),
    "Clip by the image": lambda op, x: op("Clip", x, "", op("ReduceMean", x, keepdims=0)),
    "HardSigmoid of torch": lambda op, x: op("HardSigmoid", op("Mul", x, op.constant(4)), alpha=1 / 6),
    "CastLike, Size": lambda op, x: op("Mul", x, op("CastLike", op("Size", x), x)),
    "ArgMin of ties": lambda op, x: as_float(op, op("ArgMin", op("Round", x), axis=2, select_last_index=1)),
    "uint8 labels": lambda op, x: as_float(op, op("Cast", op("ArgMax", x, axis=3, keepdims=0), to=2)),
    "ReduceSum of no axes": lambda op, x: op("ReduceSum", x, noop_with_empty_axes=1),
    "CumSum backwards": lambda op, x: op("CumSum", x, op.constant(-1, "int64"), exclusive=1, reverse=1),
    "LRN": lambda op, x: op("LRN", x, size=3, alpha=0.5),
    "DepthToSpace": lambda op, x: op("DepthToSpace", wide(op, x), blocksize=2),
    "pixel shuffle": lambda op, x: op("DepthToSpace", wide(op, x), blocksize=2, mode="CRD"),
    "SpaceToDepth": lambda op, x: op("SpaceToDepth", x, blocksize=3),
    "Gather one by the image": lambda op, x: op("Gather", x, op("Cast", op("Sign", op("ReduceMin", x, keepdims=0)), to=7), axis=2),
    "GatherND": lambda op, x: op("GatherND", x, places(op, x, 2, -3, 9)),
    "GatherND by row": lambda op, x: op("GatherND", x, places(op, x, -3, 9), batch_dims=1),
    "ScatterND": lambda op, x: op("ScatterND", x, op.constant([[0, -1], [1, 1]], "int64"), op("Gather", x, op.constant(0, "int64"), axis=1)),
    "ScatterND, added": lambda op, x: op("ScatterND", x, places(op, x, 2, -3, 9), noise(op, 2, 3, 12), reduction="add"),
    "ScatterElements": lambda op, x: op("ScatterElements", op("Reshape", x, op.integers(2, 3, -1)), places(op, x, -4, 4), noise(op, 2, 3, 2), axis=2, reduction="max"),
    "OneHot": lambda op, x: op("OneHot", places(op, x, -3, 9), op.integers(5), op.constant([-1, 2]), axis=1),
    "Resize cubic": lambda op, x: resize(op, x, size=(20, 7), mode="cubic"),
    "Resize smoothed": lambda op, x: resize(op, x, size=(4, 5), mode="cubic", cubic_coeff_a=-0.5, antialias=1, exclude_outside=1),
    "Resize by odd factors": lambda op, x: resize(op, x, (1.7, 0.6)),
    "Resize to fit": lambda op, x: op("Resize", x, "", "", op.integers(20, 20), axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
    "Resize channels last": lambda op, x: op("Resize", x, "", op.constant([1, 2, 2, 1]), mode="linear"),
    "GridSample cubic": lambda op, x: op("GridSample", x, noise(op, 2, 4, 5, 2), mode="cubic", align_corners=1),
    "AffineGrid": lambda op, x: op("AffineGrid", op("Gather", sliced(op, sliced(op, x, 0, 2, 2), 0, 3, 3), op.constant(0, "int64"), axis=1), op.integers(2, 3, 4, 5)),
    "RoiAlign": aligned,
    "RoiAlign by the image": lambda op, x: aligned(op, x, op("ReduceMean", x, keepdims=0), sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"),
    "LSTM": lambda op, x: recurrent(op, x, "LSTM", 4, 2, state=True, direction="bidirectional"),
    "LSTM backwards": lambda op, x: recurrent(op, x, "LSTM", 4, 1, direction="reverse"),
    "GRU": lambda op, x: recurrent(op, x, "GRU", 3, 1, state=True),
    "GRU of torch": lambda op, x: recurrent(op, x, "GRU", 3, 2, state=True, direction="bidirectional", linear_before_reset=1),
}
# Those that need another opset, by it.
OTHER_OPSETS = {
    9: {
        "Upsample": lambda op, x: op("Upsample", x, op.constant([1, 1, 1.5, 3])),
        "Upsample linear": lambda op, x: op("Upsample", x, op.constant([1, 1, 2, 2]), mode="linear"),
        "Slice": lambda op, x: op("Slice", x, starts=[1], ends=[99], axes=[2]),
        "Pad": lambda op, x: op("Pad", x, pads=[0, 0, 1, 2, 0, 0, 0, 1], value=3.0),
        "TopK": lambda op, x: op("TopK", x, k=3, outputs=2)[0],
        "Softmax": lambda op, x: op("Softmax", x, axis=2),
    },
    10: {
        "Clip": lambda op, x: op("Clip", x, min=-0.5, max=0.7),
        "Conv, Clip": lambda op, x: op("Clip", wide(op, x), min=0.0, max=6.0),
        "Conv, lower Clip": lambda op, x: op("Clip", wide(op, x), min=0.0),
        "Clip of fp16": lambda op, x: as_float(op, op("Clip", op("Cast", op("Floor", x), to=10), min=0.0, max=float(np.finfo("f4").max))),
        "Resize": lambda op, x: op("Resize", x, op.constant([1, 1, 0.6, 2.5])),
        "Resize linear": lambda op, x: op("Resize", x, op.constant([1, 1, 0.6, 2.5]), mode="linear"),
    },
    24: {
        "Attention": lambda op, x: op("Attention", x, op("Sin", x), op("Cos", x), noise(op, 9, 9)),
        "Attention, causal": lambda op, x: op("Attention", y := op("Reshape", x, op.integers(2, 27, 12)), k := sliced(op, y, 0, 6, 2), k, q_num_heads=4, kv_num_heads=2, is_causal=1, scale=0.3),
        "RotaryEmbedding": lambda op, x: op("RotaryEmbedding", x, noise(op, 2, 9, 4), noise(op, 2, 9, 4), rotary_embedding_dim=8, interleaved=1),
        "RMSNormalization": lambda op, x: op("RMSNormalization", x, noise(op, 12)),
        "GroupNormalization": lambda op, x: op("GroupNormalization", wide(op, x), noise(op, 16), noise(op, 16), num_groups=4),
        "Swish": lambda op, x: op("Swish", x, alpha=1.7),
    },
}
# fmt: on


def torch_outputs(model, images, device_name="cpu", **options):
    device = open_device(device_name)
    options = EngineOptions(*[SHAPE[1:]] * 3, batch_size=2, precision="fp32", **options)
    with device.activate():
        engine = create_engine("torch", Network(model, "operators"), options, device)
        return run_from_host(engine, images, device.stream())


def model_of(names, cases=CASES, opset=20):
    op = networks.Builder()
    return op.model(SHAPE, [cases[name](op, "images") for name in names], opset=opset)


def check(names, device_name, tolerance, cases=CASES, opset=20, **options):
    model = model_of(names, cases, opset)
    images = random.normal(size=SHAPE).astype(np.float32)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"images": images})
    found = torch_outputs(model, images, device_name, **options)
    for name, ours, theirs in zip(names, found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    check([name], "cpu", 1e-4)


@pytest.mark.parametrize("opset", OTHER_OPSETS)
def test_operators_of_other_opsets(opset):
    check(list(cases := OTHER_OPSETS[opset]), "cpu", 1e-4, cases, opset)


@pytest.mark.parametrize(
    "transform",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize_by_any_factor(transform):
    roundings = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ways = [{"nearest_mode": rounding} for rounding in roundings]
    ways += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "cubic_coeff_a": -0.5}]
    targets = [{"scale": (factor, factor)} for factor in (2, 3, 5, 7, 41, 0.5, 1.5, 1 / 3, 2.3)]
    targets += [{"size": size} for size in ((27, 36), (1, 1), (14, 14), (6, 8), (9, 23))]
    cases = {
        f"{way} {target}": partial(
            resize, **target, **way, coordinate_transformation_mode=transform
        )
        for way in ways
        for target in targets
    }
    check(list(cases), "cpu", 1e-4, cases)


def test_grid_sample_of_fp16_with_its_channels_last():
    check_grid_sample("cpu")


def test_grid_sample_of_fp16_on_a_gpu(cuda):
    check_grid_sample("cuda")


def check_grid_sample(device_name):
    values = random.normal(size=(4, 32, 80, 80)).astype("f2")
    grid = random.uniform(-1.1, 1.1, (4, 50, 4, 2)).astype("f2")
    op = networks.Builder()
    model = op.model(values.shape, [op("GridSample", "images", op.constant(grid))])
    [expected] = cpu_session(model, 1).run(None, {"images": values.astype("f4")})
    inputs = [torch.from_numpy(each).to(device_name) for each in (values, grid)]
    inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    found = OPERATORS["GridSample"](OnnxNode(op.nodes[0], 17, inputs, [False] * 2))(*inputs)
    assert found.dtype == torch.float16
    np.testing.assert_allclose(found.cpu(), expected, atol=2e-3)


class OnlyOnTheDevice(TorchDispatchMode):
    """Fails a call that takes or gives a tensor on the host, which a CUDA graph would not replay."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        for each in tree_leaves([arguments, keywords, result]):
            assert not isinstance(each, torch.Tensor) or each.is_meta or not each.ndim, function
        return result


@pytest.mark.parametrize(("opset", "cases"), [(20, CASES), *OTHER_OPSETS.items()])
def test_no_operator_reads_back_or_uploads_as_it_runs(opset, cases):
    # Tensors on torch's meta device have no values, so that reading one raises.
    split = SplitNetwork.for_cpu(Network(model_of(cases, cases, opset), "net"))
    block = torch.empty(len(split.block), dtype=torch.uint8, device="meta")
    inputs = torch.empty(SHAPE, device="meta"), *split.layout.views(block)
    program, _ = Translator(split.layout, block.device).translate(*inputs)
    with OnlyOnTheDevice():
        assert len(program(*inputs)) == len(cases)


@pytest.mark.parametrize("stream", ["emulated"], indirect=True)
def test_our_own_kernels_between_convolutions(stream, monkeypatch):
    from videoinfer.engines.torch.kernels.launch import queued_on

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
    for opset, cases in OTHER_OPSETS.items():
        check(list(cases), "cuda", 1e-2, cases, opset)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda op, x: op("Det", op("Hardmax", x)), "operator Det, Hardmax"),
        (lambda op, x: aligned(op, x, mode="max"), "RoiAlign with mode max"),
        (lambda op, x: op("Cast", x, to=onnx.TensorProto.BFLOAT16), "the type bfloat16"),
        (lambda op, x: op("Reshape", x, whole(op, op("Flatten", x))), "depends on the image"),
    ],
)
def test_what_is_not_supported_is_named(case, message):
    op = networks.Builder()
    with pytest.raises(ModelError, match=message):
        torch_outputs(op.model(SHAPE, [case(op, "images")], opset=20), np.zeros(SHAPE, "f4"))
