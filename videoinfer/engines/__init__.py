"""Engines run networks: ONNX Runtime, PyTorch and TensorRT behind one interface."""

from __future__ import annotations

from importlib.util import find_spec

from ..devices.base import Device
from ..devices.gpu import GpuDevice
from ..errors import DeviceError
from .base import Engine, EngineOptions
from .choice import ENGINES, Choice
from .network import Network
from .onnxruntime import OnnxRuntimeEngine
from .providers.engine import ProviderEngine
from .providers.provider import COMMON_PROVIDERS, find_provider, present_providers
from .tensorrt.build import cached_plan
from .tensorrt.engine import TensorRtEngine
from .tensorrt.library import installed_tensorrt
from .tensorrt.plan import Plan

_INSTALL = "Install videoinfer with its [nvidia] extra."


def engine_choices() -> list[str]:
    """Every engine worth trying on this machine. One that is absent fails with its fix."""
    providers = dict.fromkeys([*COMMON_PROVIDERS, *present_providers()])
    return [*ENGINES, *(f"onnxruntime:{name}" for name in providers)]


def engine_candidates(text: str, device: Device) -> list[str]:
    """The engines to try for an ONNX file, best first."""
    parsed = Choice.parse(text)
    choice = parsed.engine
    on_gpu = isinstance(device, GpuDevice)
    if choice == "onnxruntime" or (choice == "auto" and not on_gpu):
        device.copies.allow("tensors", "the onnxruntime engine runs on the host")
        if parsed.provider:
            find_provider(parsed)
        return [text if parsed.provider else "onnxruntime"]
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
    if (choice := Choice.parse(name)).provider:
        return ProviderEngine(choice, network, options, device)
    if name == OnnxRuntimeEngine.name:
        return OnnxRuntimeEngine(network, options)
    if name == "torch":
        from .torch.engine import TorchEngine

        return TorchEngine(network, options, device)
    assert isinstance(device, GpuDevice)
    path = cached_plan(network, options, device.architecture, device.description)
    return TensorRtEngine(Plan(path), options.batch_size, network.precision(options.precision))
