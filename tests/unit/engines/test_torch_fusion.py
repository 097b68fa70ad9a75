"""What the torch engine fuses, and the look-alikes that it must not, against ONNX Runtime."""
# ruff: noqa: E402, E501

import math
from collections import Counter

import numpy as np
import pytest

from tests.unit.engines import test_torch_mixing as mixing
from videoinfer.devices import open_device
from videoinfer.engines import create_engine
from videoinfer.engines.base import EngineOptions, run_from_host
from videoinfer.engines.network import Network

torch = pytest.importorskip("torch")
from videoinfer.engines.torch.fusion.views import ViewChain, ViewStep
from videoinfer.engines.torch.kernels.launch import queued_on

SHAPE, TOKENS, WIDTH = (3, 5, 6), 30, 16


def reshaped(op, x, *shape):
    return op("Reshape", x, op.integers(*shape))


def linear(op, x, outputs=WIDTH):
    return op("Add", op("MatMul", x, op.noise(WIDTH, outputs, inputs=WIDTH)), op.noise(outputs))


def on_tokens(build):
    def network(op, x):
        tokens = op("Transpose", reshaped(op, op.wide(x), 0, WIDTH, -1), perm=[0, 2, 1])
        return op("MatMul", build(op, tokens), op.noise(WIDTH, 8, inputs=WIDTH))

    return network


def attention(op, x, scale="scores", mask=None, axis=-1, merged=False, guarded=False):
    q, k, v = (op("Transpose", reshaped(op, linear(op, x), 0, 0, 2, 8), perm=[0, 2, 1, 3]) for _ in range(3))  # fmt: skip
    k = op("Transpose", k, perm=[0, 1, 3, 2])
    if merged:
        q, k, v = reshaped(op, q, -1, TOKENS, 8), reshaped(op, k, -1, 8, TOKENS), reshaped(op, v, -1, TOKENS, 8)  # fmt: skip
    if scale == "operands":
        q, k = (op("Mul", each, op.constant(0.4)) for each in (q, k))
    scores = op("MatMul", q, k)
    scores = op("Div", scores, op.constant(6)) if scale == "scores" else scores
    scores = op("Add", scores, mask) if mask else scores
    scores = op("Mul", scores, op.constant(0.2)) if scale == "masked scores" else scores
    weights = op("Softmax", scores, axis=axis)
    weights = op("Where", op("IsNaN", weights), op.constant(0), weights) if guarded else weights
    y = reshaped(op, op("MatMul", weights, v), -1, 2, TOKENS, 8)
    return reshaped(op, op("Transpose", y, perm=[0, 2, 1, 3]), 0, 0, WIDTH)


def yolo_attention(op, x):
    q, k, v = op("Split", reshaped(op, op.wide(x, 64), 0, 2, 32, -1), op.integers(8, 8, 16), outputs=3, axis=2)  # fmt: skip
    scores = op("Mul", op("MatMul", op("Transpose", q, perm=[0, 1, 3, 2]), k), op.constant(0.1))
    y = op("MatMul", v, op("Transpose", op("Softmax", scores, axis=-1), perm=[0, 1, 3, 2]))
    return op.conv(reshaped(op, y, 0, 32, *SHAPE[1:]), 8, 32, 1, 1)


def spelled_norm(op, x, axis=-1, variance_axis=None, shape=(WIDTH,)):
    centred = op("Sub", x, op("ReduceMean", x, axes=[axis]))
    variance = op("ReduceMean", op("Pow", centred, op.constant(2)), axes=[variance_axis or axis])
    y = op("Div", centred, op("Sqrt", op("Add", variance, op.constant(1e-3))))
    return op("Add", op("Mul", y, op.noise(*shape)), op.noise(*shape))


def norm(op, x):
    return op("LayerNormalization", x, op.noise(WIDTH), op.noise(WIDTH))


def gelu(op, x, divisor=2**0.5):
    curve = op("Add", op("Erf", op("Div", x, op.constant(divisor))), op.constant(1))
    return op("Mul", op("Mul", x, curve), op.constant(0.5))


def tanh_gelu(op, x):
    cubic = op("Add", x, op("Mul", op.constant(0.044715), op("Pow", x, op.constant(3))))
    curve = op("Tanh", op("Mul", cubic, op.constant(math.sqrt(2 / math.pi))))
    return op("Mul", op("Mul", op.constant(0.5), x), op("Add", op.constant(1), curve))


def convnext_block(op, x):
    y = op.conv(x := op.wide(x), WIDTH, 1, 7, 7, group=WIDTH, pads=[3] * 4)
    y = linear(op, gelu(op, linear(op, norm(op, op("Transpose", y, perm=[0, 2, 3, 1])))))
    y = op("Mul", op("Transpose", y, perm=[0, 3, 1, 2]), op.noise(1, WIDTH, 1, 1))
    return op.conv(op("Add", y, x), 8, WIDTH, 1, 1)


def batch_norm(op, x):
    return op("BatchNormalization", x, *(op.positive(WIDTH) for _ in range(4)))


def branches(op, x, pads=(1, 1, 1, 1)):
    large = batch_norm(op, op.conv(x, WIDTH, 3, 3, 3, pads=pads, bias=False))
    return op("Relu", op("Add", batch_norm(op, op.wide(x)), large))


def deformable(op, x, **attributes):
    """Two heads and two maps, with three points on each. Some lie outside."""
    values = op("Transpose", linear(op, x), perm=[0, 2, 1])
    places, samples = (
        reshaped(op, op("Mul", linear(op, x, 24), op.constant(0.4)), 0, 0, 2, 6, 2),
        [],
    )
    for level, (start, height, width) in enumerate([(0, 4, 6), (24, 3, 2)]):
        plane = reshaped(op, op.sliced(values, start, start + height * width, 2), -1, 8, height, width)  # fmt: skip
        grid = op("Transpose", op.sliced(places, 3 * level, 3 * level + 3, 3), perm=[0, 2, 1, 3, 4])
        samples.append(op("GridSample", plane, reshaped(op, grid, -1, TOKENS, 3, 2), **attributes))
    shares = op("Softmax", reshaped(op, linear(op, x, 12), 0, 0, 2, 6), axis=-1)
    shares = reshaped(op, op("Transpose", shares, perm=[0, 2, 1, 3]), -1, 1, TOKENS, 6)
    y = op("ReduceSum", op("Mul", op("Concat", *samples, axis=-1), shares), op.integers(-1), keepdims=0)  # fmt: skip
    return op("Transpose", reshaped(op, y, -1, WIDTH, TOKENS), perm=[0, 2, 1])


# Each network, and how many calls of some operators must be left.
# fmt: off
CASES = {
    "attention": (on_tokens(attention), {"Attention": 1, "Softmax": 0}),
    "attention, as PyTorch exports it": (on_tokens(lambda op, x: attention(op, x, "operands", guarded=True)), {"Attention": 1, "Mul": 0}),
    "attention with a bias": (on_tokens(lambda op, x: attention(op, x, mask=op.noise(2, TOKENS, TOKENS))), {"Attention": 1}),
    "attention with a causal mask": (on_tokens(lambda op, x: attention(op, x, mask=op.constant(np.triu(np.full((TOKENS, TOKENS), -3e38), 1)))), {"Attention": 1}),
    "attention with heads in the batch": (on_tokens(lambda op, x: attention(op, x, merged=True)), {"Attention": 1}),
    "YOLO's attention": (yolo_attention, {"Attention": 1}),
    "a softmax over the queries": (on_tokens(lambda op, x: attention(op, x, axis=2)), {"Attention": 0}),
    "a scaled mask": (on_tokens(lambda op, x: attention(op, x, "masked scores", op.noise(TOKENS, TOKENS))), {"Attention": 0}),
    "layer norm in arithmetic": (on_tokens(spelled_norm), {"LayerNormalization": 1, "Mul": 0, "ReduceMean": 0}),
    "layer norm of channels": (mixing.then_conv(WIDTH, lambda op, x: spelled_norm(op, op.wide(x), 1, shape=(WIDTH, 1, 1))), {"LayerNormalization": 1, "Mul": 0}),
    "a variance along another axis": (on_tokens(lambda op, x: spelled_norm(op, x, variance_axis=1)), {"LayerNormalization": 0}),
    "layer norm of a sum that is needed": (on_tokens(lambda op, x: op("Mul", norm(op, y := op("Add", x, op("Tanh", x))), op("Sigmoid", y))), {"AddNorm": 1, "Add": 0}),
    "GELU": (on_tokens(lambda op, x: gelu(op, linear(op, x))), {"Erf": 0, "Gelu": 0, "Add": 0}),
    "GELU by tanh": (on_tokens(lambda op, x: tanh_gelu(op, linear(op, x))), {"Tanh": 0, "Gelu": 0}),
    "quick GELU": (on_tokens(lambda op, x: op("Mul", y := linear(op, x), op("Sigmoid", op("Mul", y, op.constant(1.702))))), {"Sigmoid": 0, "Gelu": 0}),
    "GELU alone": (on_tokens(gelu), {"Gelu": 1}),
    "nearly GELU": (on_tokens(lambda op, x: gelu(op, linear(op, x), 1.3)), {"Erf": 1}),
    "ConvNeXt's block": (convnext_block, {"Add": 0, "Mul": 0}),
    "a shift of each token": (on_tokens(lambda op, x: op("Add", linear(op, x), op.noise(TOKENS, 1))), {"Add": 1}),
    "branches": (mixing.then_conv(WIDTH, branches), {"Conv": 2, "BatchNormalization": 0, "Relu": 0}),
    "branches off centre": (mixing.then_conv(WIDTH, lambda op, x: branches(op, x, (0, 2, 2, 0))), {"Conv": 2}),
    "deformable attention": (on_tokens(deformable), {"Deformable": 1, "GridSample": 0}),
    "deformable attention, aligned corners": (on_tokens(lambda op, x: deformable(op, x, align_corners=1)), {"Deformable": 1}),
    "samples with a border": (on_tokens(lambda op, x: deformable(op, x, padding_mode="border")), {"Deformable": 0}),
}
# fmt: on


def check(name, device, tolerance, **options):
    build, calls = CASES[name]
    model, images = mixing.model_of(build, 0, SHAPE), mixing.images_of(3, SHAPE)
    options = EngineOptions(SHAPE, SHAPE, SHAPE, len(images), **options)
    engine = create_engine("torch", Network(model, name), options, device)
    [found] = run_from_host(engine, images, device.stream())
    expected = mixing.reference(model, images)
    assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()
    counts = Counter(step.operator for step in engine._program(images.shape).steps)
    assert {operator: counts[operator] for operator in calls} == calls


@pytest.fixture
def gpu(torch_on_gpu, monkeypatch):
    # As for any real transformer, whose weights are too many to copy for each row.
    monkeypatch.setattr("videoinfer.engines.torch.mixing._MAX_GATHERED_BYTES", -1)
    device = open_device(torch_on_gpu["device"])
    with device.activate():
        yield device


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    check(name, open_device("cpu"), 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, gpu):
    check(name, gpu, 4e-3)


@pytest.mark.parametrize("name", ["ConvNeXt's block", "deformable attention"])
def test_on_a_gpu_in_fp32(name, gpu):
    # cuDNN may round its operands to tf32.
    check(name, gpu, 2e-3, precision="fp32")


def test_fused_layers_still_take_each_rows_weights(torch_on_gpu):
    device = open_device(torch_on_gpu["device"])
    with device.activate():
        for name in (
            "attention with a bias",
            "ConvNeXt's block",
            "layer norm of a sum that is needed",
        ):
            mixing.check_mixed(CASES[name][0], device.stream(), tolerance=0.02, shape=SHAPE)


def test_any_chain_of_views_gives_what_its_steps_do():
    random = np.random.default_rng(0)

    def any_view(shape):
        axis, order = random.integers(len(shape)), random.permutation(len(shape)).tolist()
        start, step = random.integers(shape[axis]), random.integers(1, 3)
        size = int(random.choice([n for n in range(1, 7) if math.prod(shape) % n == 0]))
        return random.choice(
            [
                lambda x: x.permute(order),
                lambda x: x.reshape(size, -1, 1),
                lambda x: x.reshape(-1, size),
                lambda x: x[(slice(None),) * axis + (slice(start, None, step),)],
                lambda x: x.unsqueeze(0).expand(2, *shape),
            ]
        )

    source = torch.arange(4 * 6 * 12).reshape(4, 6, 12).permute(1, 0, 2)[1:]
    for _ in range(500):
        expected, steps = source, []
        for _ in range(4):
            steps.append(ViewStep.of(any_view(expected.shape), expected.shape))
            expected = steps[-1].call(expected)
        with queued_on(object()):
            assert ViewChain(steps)(source).equal(expected)
