"""What every engine must do, on every device that it runs on."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from tests.support import networks
from videoinfer.devices import open_device
from videoinfer.engines import create_engine
from videoinfer.engines.base import EngineOptions, run_from_host
from videoinfer.engines.network import Network


@pytest.fixture
def load(backend):
    """Gives a device and an engine for a model."""
    device = open_device(backend["device"])

    def make(model, batch_size=5, precision="fp16", **extra):
        network = Network(model, "contract")
        shapes = [(3, 32, 32), (3, 32, 64), (3, 64, 64)]
        if network.input.height:
            shapes = [(3, network.input.height, network.input.width)] * 3
        options = EngineOptions(*shapes, batch_size, precision, **extra)
        with device.activate():
            return device, create_engine(backend["engine"], network, options, device)

    return make


def rewrites_for_gpu(backend):
    return backend["device"] != "cpu" and not backend["engine"].startswith("onnxruntime")


def has_one_batch_size(backend):
    return backend["engine"] == "migraphx" or ":" in backend["engine"]


def assert_right(model, device, engine, stream, shape, seed=0):
    images = np.random.default_rng(seed).random(shape, np.float32)
    with device.activate():
        found = run_from_host(engine, images, stream)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    rows = [session.run(None, {"images": image[None]}) for image in images]
    for output, expected in zip(found, zip(*rows, strict=True), strict=True):
        assert output.dtype == np.float32
        # The first output is near 1000, where fp16 would be off by up to 0.25. A provider chooses
        # its own precision, and on an NPU that is fp16 throughout.
        may_halve = engine.precision is None and "VIDEOINFER_TEST_ENGINE" in os.environ
        rtol = 2**-10 if may_halve else 0
        np.testing.assert_allclose(output, np.concatenate(expected), atol=0.005, rtol=rtol)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_every_batch_size_and_input_size(load, backend, precision):
    model = networks.convolutional()
    device, engine = load(model, precision=precision)
    stream = device.stream()
    assert engine.batch_sizes[0] == (5 if has_one_batch_size(backend) else 1)
    assert engine.batch_sizes[-1] == 5
    for seed in range(2):
        for rows in engine.batch_sizes:
            for size in [(32, 64), (64, 32), (64, 64)]:
                assert_right(model, device, engine, stream, (rows, 3, *size), seed)
    with device.activate():
        assert [spec.shape for spec in engine.output_specs((3, 32, 64))] == [(6, 128), (6, 8, 16)]


def test_precision_is_reported_truly(load, backend):
    _, engine = load(networks.convolutional())
    unhalved = None if ":" in backend["engine"] else "fp32"
    expected = ("fp16", "f2") if rewrites_for_gpu(backend) else (unhalved, "f4")
    assert (engine.precision, engine.input_dtype) == expected


def test_a_fixed_batch_is_the_only_size(load):
    model = networks.convolutional(3, (32, 32))
    device, engine = load(model)
    assert list(engine.batch_sizes) == [3]
    assert_right(networks.convolutional(), device, engine, device.stream(), (3, 3, 32, 32))


def test_an_export_for_one_image_takes_batches_on_a_gpu(load, backend):
    model = networks.convolutional(1, (32, 32))
    device, engine = load(model)
    rows = 5 if rewrites_for_gpu(backend) else 1
    assert engine.batch_sizes[-1] == rows
    assert_right(model, device, engine, device.stream(), (rows, 3, 32, 32))


def test_threads_run_at_once_on_streams_of_their_own(load):
    model = networks.convolutional()
    device, engine = load(model)

    def work(seed):
        stream = device.stream()
        for turn in range(12):
            rows = engine.batch_sizes[(seed + turn) % len(engine.batch_sizes)]
            assert_right(model, device, engine, stream, (rows, 3, 32, 64), 100 * seed + turn)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_two_models_take_turns_on_one_stream(load):
    models = [networks.convolutional(seed=seed) for seed in range(2)]
    (device, first), (_, second) = map(load, models)
    stream = device.stream()
    for turn in range(4):
        assert_right(
            models[turn % 2], device, (first, second)[turn % 2], stream, (5, 3, 64, 64), turn
        )
