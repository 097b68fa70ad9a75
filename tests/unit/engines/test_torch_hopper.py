"""The kernel for compute capability 9.0, against ONNX Runtime."""
# ruff: noqa: E501

import numpy as np
import pytest

from tests.fakes.emulated_gpu import EmulatedGpu
from tests.unit.engines import test_torch_fusion as fusion
from tests.unit.engines import test_torch_mixing as mixing
from videoinfer.devices import open_device
from videoinfer.devices.gpu import kernel_source
from videoinfer.engines.base import run_from_host

pytest.importorskip("torch")
from videoinfer.engines.torch import convolution, runner
from videoinfer.engines.torch.kernels import hopper

# fmt: off
CASES = {
    name: mixing.CASES[name]
    for name in ("residual block", "sum of two, odd channels", "stem", "uneven window", "odd channels, Clip", "a slice", "an unaligned slice", "beside infinity", "Gemm by columns", "MatMul, Add")
} | {
    "GELU": fusion.CASES["ConvNeXt's block"][0],
    "no bias": lambda op, x: op.conv(x, 8, 3, 1, 1, bias=False),
    "strided 1x1": lambda op, x: op.conv(op.wide(x), 8, 16, 1, 1, strides=[2, 2]),
    "ReLU after a residual": mixing.then_conv(16, lambda op, x: op("Relu", op("Add", op.wide(x), op.wide(x)))),
}
# fmt: on


@pytest.fixture
def stream(torch_on_gpu, monkeypatch):
    device = open_device(torch_on_gpu["device"])
    if isinstance(device, EmulatedGpu):
        monkeypatch.setattr(device, "architecture", "9.0")
    if not hopper.has_warp_groups(device):
        pytest.skip("it needs compute capability 9.0")
    # So that each block takes several tiles.
    monkeypatch.setattr(device, "processor_count", 2)
    monkeypatch.setattr(runner, "is_light", lambda layers: False)
    monkeypatch.setattr(convolution.CustomLayer, "is_fastest", lambda *_: False)
    with device.activate():
        yield device.stream()


def check(build, stream, monkeypatch, shape=mixing.SHAPE):
    launch, files = stream.launch, []
    monkeypatch.setattr(stream, "launch", lambda *a: files.append(a[0].file) or launch(*a))
    model, images = mixing.model_of(build, 0, shape), mixing.images_of(3, shape)
    [found] = run_from_host(mixing.engine_of(model, stream, shape), images, stream)
    np.testing.assert_allclose(found, mixing.reference(model, images), *[mixing.TOLERANCE] * 2)
    assert "hopper" in files


@pytest.mark.parametrize("name", CASES)
def test_a_layer_agrees(stream, name, monkeypatch):
    check(CASES[name], stream, monkeypatch)


@pytest.mark.parametrize("tile", hopper.TILES, ids=str)
def test_every_tile_with_more_steps_than_stages_and_ragged_edges(stream, tile, monkeypatch):
    monkeypatch.setattr(hopper, "best_tile", lambda *_: tile)

    def build(op, x):
        return op.conv(op.wide(x, 72), tile[1] + 3, 72, 2, 2, pads=[1, 0, 0, 1])

    check(build, stream, monkeypatch, (3, tile[0] // 18, 13))


def test_it_compiles():
    pytest.importorskip("cupy")
    from videoinfer.devices.hopper import binary_of

    assert b"product_128x128" in binary_of(kernel_source("hopper", half=True))
