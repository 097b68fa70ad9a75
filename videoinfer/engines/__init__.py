"""Engines run networks: ONNX Runtime, PyTorch and TensorRT behind one interface."""

from __future__ import annotations

from importlib.util import find_spec

from ..devices.base import Device
from ..devices.gpu import GpuDevice
from ..errors import DeviceError, SettingsError
from .base import Engine, EngineOptions
from .network import Network
from .onnxruntime import OnnxRuntimeEngine
from .tensorrt.build import cached_plan
from .tensorrt.engine import TensorRtEngine
from .tensorrt.library import installed_tensorrt
from .tensorrt.plan import Plan

ENGINE_NAMES = ("auto", "onnxruntime", "tensorrt", "torch")
_INSTALL = "Install videoinfer with its [nvidia] extra."


def engine_candidates(choice: str, device: Device) -> list[str]:
    """The engines to try for an ONNX file, best first."""
    if choice not in ENGINE_NAMES:
        raise SettingsError(f"engine {choice!r} is not one of {', '.join(ENGINE_NAMES)}")
    on_gpu = isinstance(device, GpuDevice)
    if choice == "onnxruntime" or (choice == "auto" and not on_gpu):
        device.copies.allow("tensors", "the onnxruntime engine runs on the host")
        return ["onnxruntime"]
    if choice == "tensorrt" and not on_gpu:
        raise DeviceError(
            f"the tensorrt engine needs an NVIDIA GPU, but the device is {device.name}"
        )
    installed = {"tensorrt": installed_tensorrt(), "torch": find_spec("torch")}
    names = [name for name, found in installed.items() if found and choice in ("auto", name)]
    if not names:
        missing = "neither tensorrt nor torch is" if choice == "auto" else f"{choice} is not"
        raise DeviceError(f"{missing} installed. {_INSTALL}")
    return names


def create_engine(name: str, network: Network, options: EngineOptions, device: Device) -> Engine:
    if name == OnnxRuntimeEngine.name:
        return OnnxRuntimeEngine(network, options)
    if name == "torch":
        from .torch.engine import TorchEngine

        return TorchEngine(network, options, device)
    assert isinstance(device, GpuDevice)
    path = cached_plan(network, options, device.architecture, device.description)
    return TensorRtEngine(Plan(path), options.batch_size, network.precision(options.precision))
