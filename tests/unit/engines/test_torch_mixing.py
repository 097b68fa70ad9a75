"""Batches whose rows have different weights, against ONNX Runtime on each row's own model.

Inputs and weights are exact in fp16, so a single layer is off only by the rounding of its result.
"""
# ruff: noqa: E501

import gc
import weakref

import numpy as np
import onnxruntime
import pytest

import videoinfer as vi
from tests.support import networks
from videoinfer import ModelError
from videoinfer.devices import open_device
from videoinfer.engines import create_engine, rewrites
from videoinfer.engines.base import EngineBatch, EngineOptions, run_from_host
from videoinfer.engines.network import Network
from videoinfer.models import loaded

pytest.importorskip("torch")
from videoinfer.engines.torch import convolution
from videoinfer.engines.torch.runner import TorchRunner

SHAPE = (3, 11, 13)
# Several layers, each of which rounds values of about 1 to fp16.
TOLERANCE = 6e-3


class Layers(networks.Builder):
    def __init__(self, seed):
        super().__init__()
        self.random = np.random.default_rng(seed)

    def noise(self, *shape, inputs=1):
        return self.constant(self.random.normal(0, inputs**-0.5, shape).astype("f2"))

    def positive(self, *shape):
        return self.constant(self.random.uniform(0.5, 2, shape).astype("f2"))

    def conv(self, x, *shape, bias=True, **attributes):
        weight = self.noise(*shape, inputs=np.prod(shape[1:]))
        return self("Conv", x, weight, *[self.noise(shape[0])] * bias, **attributes)

    def wide(self, x, channels=16):
        return self.conv(x, channels, 3, 1, 1)

    def vector(self, x):
        return self("Flatten", self("GlobalAveragePool", self.wide(x, 20)))

    def sliced(self, x, start, end, axis=1):
        return self("Slice", x, self.integers(start), self.integers(end), self.integers(axis))

    def tokens(self, x):
        flat = self("Reshape", self.wide(x, 20), self.integers(0, 20, -1))
        return self("Transpose", flat, perm=[0, 2, 1])


def beside_infinity(op, x):
    """A slice of channels, behind which lie others that would spoil any sum."""
    y = op("Concat", op.wide(x, 5), op("Mul", op("Mul", op.wide(x, 3), big := op.constant(6e4)), big), axis=1)  # fmt: skip
    return op.conv(op.sliced(y, 0, 5), 8, 5, 3, 3)


def residual_block(op, x):
    """YOLOv8's C2f."""
    first, second = op("Split", op.wide(x, 24), op.integers(8, 16), outputs=2, axis=1)
    third = op("Add", second, op("Relu", op.conv(second, 16, 16, 3, 3, pads=[1] * 4)))
    return op.conv(op("Concat", first, second, third, op("Relu", third), axis=1), 8, 56, 1, 1)


def then_conv(channels, build):
    """What follows the last convolution would be in fp32, and so not be fused."""
    return lambda op, x: op.conv(build(op, x), 4, channels, 1, 1)


def split_down(op, x):
    return op("Split", op.conv(x, 8, 3, 2, 1), op.integers(5, 5), outputs=2, axis=2)


# fmt: off
CASES = {
    "pools and a gate": then_conv(16, lambda op, x: op("Mul", op("AveragePool", y := op("MaxPool", op.wide(x), kernel_shape=[3, 3], pads=[1] * 4), kernel_shape=[2, 2]), op("Sigmoid", op.conv(op("GlobalAveragePool", y), 16, 16, 1, 1)))),
    "residual block": residual_block,
    "sum of two, odd channels": then_conv(5, lambda op, x: op("Add", op.wide(x, 5), op.wide(x, 5))),
    "sum with the images": then_conv(3, lambda op, x: op("Add", x, op.wide(x, 3))),
    "broadcast sum": then_conv(8, lambda op, x: op("Add", op.wide(x, 8), op("GlobalAveragePool", op.wide(x, 8)))),
    "sum with itself": then_conv(8, lambda op, x: op("Add", y := op.wide(x, 8), y)),
    "joined twice": then_conv(32, lambda op, x: op("Concat", y := op.wide(x, 8), op("Concat", op.wide(x, 8), y, axis=1), y, axis=1)),
    "joined down": then_conv(8, lambda op, x: op("Concat", op.wide(x, 8), op.wide(x, 8), axis=2)),
    "joined, odd channels": then_conv(16, lambda op, x: op("Concat", op.wide(x, 3), op.wide(x, 13), axis=1)),
    "split down, joined across": then_conv(16, lambda op, x: op("Concat", *split_down(op, x), axis=1)),
    "split, swapped": then_conv(16, lambda op, x: op("Concat", *op("Split", op.wide(x), op.integers(8, 8), outputs=2, axis=1)[::-1], axis=1)),
    "3x3, SiLU": lambda op, x: op("Mul", y := op.conv(op.wide(x), 24, 16, 3, 3, pads=[1] * 4), op("Sigmoid", y)),
    "stem": lambda op, x: op("Relu", op.conv(x, 16, 3, 6, 6, pads=[2] * 4, strides=[2, 2])),
    "uneven window": lambda op, x: op.conv(x, 8, 3, 3, 2, pads=[0, 1, 2, 0], strides=[2, 1], dilations=[1, 3]),
    "same padding": lambda op, x: op.conv(x, 8, 3, 2, 2, auto_pad="SAME_LOWER", bias=False),
    "odd channels, Clip": lambda op, x: op.conv(op("Clip", op.wide(x, 19), op.constant(0.25), op.constant(1)), 1, 19, 3, 3),
    "a slice": lambda op, x: op.conv(op.sliced(op.sliced(op.wide(x, 24), 8, 20), 2, 9, 3), 8, 12, 1, 1),
    "an unaligned slice": lambda op, x: op.conv(op.sliced(op.wide(x), 3, 11), 8, 8, 1, 1),
    "beside infinity": beside_infinity,
    "depthwise": lambda op, x: op("Relu", op.conv(op.wide(x), 16, 1, 3, 3, group=16, pads=[1] * 4)),
    "depthwise, strided": lambda op, x: op.conv(op.wide(x, 12), 12, 1, 3, 3, group=12, strides=[2, 2], pads=[0, 0, 1, 1]),
    "depthwise, dilated": lambda op, x: op.conv(x, 3, 1, 5, 2, group=3, dilations=[2, 3], pads=[4, 1, 4, 2], bias=False),
    "grouped": lambda op, x: op("Relu", op.conv(op.wide(x), 8, 4, 3, 3, group=4)),
    "transposed": lambda op, x: op("ConvTranspose", op.wide(x, 12), op.noise(12, 10, 2, 3, inputs=12), op.noise(10), strides=[2, 3]),
    "transposed, overlapping": lambda op, x: op("ConvTranspose", op.wide(x, 3), op.noise(3, 4, 3, 3, inputs=12), strides=[2, 2]),
    "Gemm": lambda op, x: op("Gemm", op.vector(x), op.noise(7, 20, inputs=20), op.noise(7), transB=1),
    "Gemm by columns": lambda op, x: op("Gemm", op.vector(x), op.noise(20, 7, inputs=20), op.noise(7)),
    "scaled Gemm": lambda op, x: op("Gemm", op.vector(x), op.noise(20, 7, inputs=20), op.noise(1, 7), alpha=0.5),
    "MatMul, Add": lambda op, x: op("Add", op("MatMul", op.tokens(x), op.noise(20, 18, inputs=20)), op.noise(18)),
    "LayerNormalization": lambda op, x: op("MatMul", op("LayerNormalization", op.tokens(x), op.noise(20), op.noise(20)), op.noise(20, 4, inputs=40)),
    "BatchNormalization": lambda op, x: op("BatchNormalization", op.vector(x), *(op.positive(20) for _ in range(4))),
    "InstanceNormalization": lambda op, x: op("InstanceNormalization", op.wide(x, 4), op.noise(4), op.noise(4)),
}
# fmt: on


class Uploaded(EngineBatch):
    def __init__(self, engine, stream, images):
        self.images = engine.input_tensor(stream, images.shape)
        self.outputs = [
            stream.scratch(f"output {index}", (len(images), *spec.shape), spec.dtype)
            for index, spec in enumerate(engine.output_specs(images.shape[1:]))
        ]
        self.stream, self.source = stream, stream.pinned("source", images.shape, self.images.dtype)
        self.source[:] = images

    def before(self):
        self.stream.upload(self.source, self.images, "checks")

    def after(self):
        results = [self.stream.pinned(f"result {i}", o.shape, o.dtype) for i, o in enumerate(self.outputs)]  # fmt: skip
        for output, result in zip(self.outputs, results, strict=True):
            self.stream.download(output, result, "checks")
        return results


@pytest.fixture
def stream(torch_on_gpu):
    device = open_device(torch_on_gpu["device"])
    with device.activate():
        yield device.stream()


def model_of(build, seed, shape=SHAPE):
    op = Layers(seed)
    return op.model(["batch", *shape], [build(op, "images")])


def engine_of(model, stream, shape=SHAPE, batch_size=3, **options):
    options = EngineOptions(*[shape] * 3, batch_size, **options)
    return create_engine("torch", Network(model, "mixing"), options, stream.device)


def images_of(count, shape=SHAPE):
    return np.random.default_rng(9).normal(size=(count, *shape)).astype("f2").astype("f4")


def make_heavy(monkeypatch):
    monkeypatch.setattr(convolution.CustomLayer, "values", 0)


def reference(model, images):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"images": images})[0]


def check_mixed(build, stream, orders=((1, 0, 1),), tolerance=TOLERANCE, shape=SHAPE):
    models = [model_of(build, seed, shape) for seed in range(2)]
    engines, images = [engine_of(model, stream, shape) for model in models], images_of(3, shape)
    assert engines[0].architecture == engines[1].architecture and engines[0].mixes_weights
    expected = [reference(model, images) for model in models]
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    batch = Uploaded(engines[0], stream, images)
    for order in orders:
        [found] = engines[order[0]].run_batch(batch, stream, [engines[i] for i in order])
        stream.wait()
        for row, index in enumerate(order):
            np.testing.assert_allclose(found[row], expected[index][row], tolerance, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_each_row_gets_its_own_weights(stream, name):
    check_mixed(CASES[name], stream)


@pytest.mark.parametrize("tile", convolution.TILES, ids=str)
def test_every_tile_with_more_steps_than_stages_and_ragged_edges(stream, tile, monkeypatch):
    monkeypatch.setattr(convolution, "best_tile", lambda *_: tile)

    def build(op, x):
        return op.conv(x, tile[1] + 3, 12, 3, 3, pads=[1] * 4)

    check_mixed(build, stream, [(1, 0)], tolerance=1e-3, shape=(12, 10, 13))


@pytest.mark.parametrize("is_light", [True, False])
def test_any_mix_follows_any_other(stream, is_light, monkeypatch):
    if not is_light:
        make_heavy(monkeypatch)
    orders = [(0, 0, 0), (1, 0), (1, 1, 1), (0, 1, 1), (0,), (1,)]
    check_mixed(residual_block, stream, orders)


def test_weights_are_copied_only_for_a_later_model_of_a_heavy_architecture(stream, monkeypatch):
    copies, copy = [], stream.copy
    monkeypatch.setattr(stream, "copy", lambda *arguments: copies.append(1) or copy(*arguments))

    def copies_of_each(case):
        engines, counts = [engine_of(model_of(case, seed), stream) for seed in range(2)], []
        for engine in engines:
            run_from_host(engine, images_of(1), stream)
            copies.clear()
            run_from_host(engine, images_of(1), stream)
            counts.append(len(copies))
        return counts

    assert copies_of_each(lambda op, x: op.wide(x, 9)) == [0, 0]
    make_heavy(monkeypatch)
    assert copies_of_each(lambda op, x: op.wide(x, 10)) == [0, 1]


def test_a_residual_block_takes_few_passes(stream, monkeypatch):
    engine, launch, functions = engine_of(model_of(residual_block, 0), stream), stream.launch, []
    monkeypatch.setattr(stream, "launch", lambda *a: functions.append(a[0].function) or launch(*a))
    run_from_host(engine, images_of(1), stream)
    # Only the last part of the Concat is copied. Each run begins by packing the images.
    assert functions.count("copy_channels") == functions.count("pack_channels") > 0


def batch_second(op, x):
    """Its first axis has three entries, as the largest batch has."""
    by_channel = op("Transpose", x, perm=[1, 0, 2, 3])
    return op("Transpose", op("MatMul", by_channel, op.noise(13, 4, inputs=13)), perm=[1, 0, 2, 3])


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (batch_second, {}),
        (lambda op, x: op("MatMul", op("Flatten", x), op.noise(429, 700, inputs=429)), {"precision": "fp32"}),
    ],
)  # fmt: skip
def test_what_cannot_be_mixed_runs_one_model_at_a_time(stream, build, options):
    models, images = [model_of(build, seed) for seed in range(2)], images_of(3)
    engines = [engine_of(model, stream, **options) for model in models]
    for model, engine in [*zip(models, engines, strict=True)] * 2:
        assert not engine.mixes_weights
        [found] = run_from_host(engine, images, stream)
        np.testing.assert_allclose(found, reference(model, images), TOLERANCE, TOLERANCE)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda op, x: op("MatMul", op("Flatten", x), op.noise(429, 4)), "12 values for weights that take 429"),
        (lambda op, x: op.conv(x, 8, 3, 3, 3), "smaller than its kernel"),
    ],
)  # fmt: skip
def test_an_input_size_that_the_weights_do_not_fit_is_refused(stream, build, message):
    engine = engine_of(model_of(build, 0, (3, "height", "width")), stream)
    with pytest.raises(ModelError, match=message):
        engine.output_specs((3, 2, 2))


def test_a_model_outlives_the_one_that_was_captured(stream):
    models, images = [model_of(CASES["stem"], seed) for seed in range(2)], images_of(1)
    first, second = (engine_of(model, stream) for model in models)
    run_from_host(first, images, stream)
    engine = weakref.ref(first)
    del first
    gc.collect()
    [found] = run_from_host(second, images, stream)
    np.testing.assert_allclose(found, reference(models[1], images), TOLERANCE, TOLERANCE)
    assert engine() is None


def test_the_rewritten_network_is_cached_and_made_again_if_damaged(stream, tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path))
    calls, rewrite = [], rewrites.for_gpu
    monkeypatch.setattr(rewrites, "for_gpu", lambda *a, **k: calls.append(1) or rewrite(*a, **k))
    model, images = model_of(CASES["stem"], 0), images_of(1)

    def load_and_check():
        [found] = run_from_host(engine_of(model, stream), images, stream)
        np.testing.assert_allclose(found, reference(model, images), TOLERANCE, TOLERANCE)
        return len(calls)

    assert [load_and_check(), load_and_check()] == [1, 1]
    [file] = tmp_path.glob("memo/*")
    file.write_bytes(file.read_bytes()[:-100])
    assert [load_and_check(), load_and_check()] == [2, 2]


def test_a_batch_size_is_captured_once_it_is_common(torch_on_gpu, colour_model, monkeypatch):
    capture, sizes = TorchRunner._capture, []
    monkeypatch.setattr(
        TorchRunner, "_capture", lambda *a: sizes.append(a[1].images.shape[0]) or capture(*a)
    )
    monkeypatch.setattr(loaded, "_RUNS_WORTH_A_CAPTURE", 2)
    red = np.broadcast_to(np.uint8([255, 0, 0]), (32, 32, 3))
    with vi.Model(colour_model, batch_size=4, **torch_on_gpu) as model:
        results = [model.commit(red).result() for _ in range(2)]
        assert set(sizes) == {4}
        results += [model.commit(red).result() for _ in range(7)]
        assert set(sizes) == {1, 4}
    assert {result.attributes["colour"]["label"] for result in results} == {"red"}
