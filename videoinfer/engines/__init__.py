"""Engines run networks: ONNX Runtime, PyTorch, TensorRT and MIGraphX behind one interface."""

from __future__ import annotations

from importlib.util import find_spec

from ..devices.base import Device
from ..devices.gpu import GpuDevice
from ..devices.platforms import has_rocm_torch
from ..errors import DeviceError
from .base import Engine, EngineOptions
from .choice import ENGINES, EngineChoice
from .migraphx.engine import MigraphxEngine
from .migraphx.library import INSTALL as INSTALL_MIGRAPHX
from .migraphx.library import installed_migraphx
from .network import Network
from .onnxruntime import OnnxRuntimeEngine
from .providers.engine import ProviderEngine
from .providers.provider import COMMON_PROVIDERS, find_provider, present_providers
from .tensorrt.build import cached_plan
from .tensorrt.engine import TensorRtEngine
from .tensorrt.library import installed_tensorrt
from .tensorrt.plan import TensorRtPlan

# Each platform's engines, best first, with the way to get each.
_NVIDIA_EXTRA = "Install videoinfer with its [nvidia] extra."
_OFFERED = {
    "cpu": {"torch": "Run: pip install torch"},
    "cuda": {"tensorrt": _NVIDIA_EXTRA, "torch": _NVIDIA_EXTRA},
    "hip": {
        "migraphx": INSTALL_MIGRAPHX,
        "torch": "For PyTorch's ROCm build, run: pip install --force-reinstall torch "
        "--index-url https://download.pytorch.org/whl/rocm7.0",
    },
}
_NEEDS = {"tensorrt": "an NVIDIA GPU (--device cuda)", "migraphx": "an AMD GPU (--device hip)"}


def engine_choices() -> list[str]:
    """Every engine worth trying on this machine. One that is absent fails with its fix."""
    providers = dict.fromkeys([*COMMON_PROVIDERS, *present_providers()])
    return [*ENGINES, *(f"onnxruntime:{name}" for name in providers)]


def engine_candidates(text: str, device: Device) -> list[str]:
    """The engines to try for an ONNX file, best first."""
    choice = EngineChoice.parse(text)
    platform = device.platform if isinstance(device, GpuDevice) else "cpu"
    if choice.engine == "onnxruntime" or (choice.engine, platform) == ("auto", "cpu"):
        device.copies.allow("tensors", "the onnxruntime engine runs on the host")
        if not choice.provider:
            return ["onnxruntime"]
        find_provider(choice)
        return [text]
    wanted = {
        name: fix for name, fix in _OFFERED[platform].items() if choice.engine in ("auto", name)
    }
    if not wanted:
        raise DeviceError(
            f"the {choice.engine} engine needs {_NEEDS[choice.engine]}, "
            f"but the device is {device.name}"
        )
    names = [name for name in wanted if _is_installed(name, platform)]
    if not names:
        missing = f"neither {' nor '.join(wanted)} is" if len(wanted) > 1 else f"{text} is not"
        fixes = " ".join(dict.fromkeys(wanted.values()))
        raise DeviceError(f"{missing} installed for {device.name}. {fixes}")
    return names


def _is_installed(name: str, platform: str) -> bool:
    if name == "tensorrt":
        return bool(installed_tensorrt())
    if name == "migraphx":
        return installed_migraphx()
    return has_rocm_torch() if platform == "hip" else bool(find_spec("torch"))


def create_engine(name: str, network: Network, options: EngineOptions, device: Device) -> Engine:
    if (choice := EngineChoice.parse(name)).provider:
        return ProviderEngine(choice, network, options, device)
    if name == OnnxRuntimeEngine.name:
        return OnnxRuntimeEngine(network, options)
    if name == "torch":
        from .torch.engine import TorchEngine

        return TorchEngine(network, options, device)
    assert isinstance(device, GpuDevice)
    if name == MigraphxEngine.name:
        return MigraphxEngine(network, options, device)
    path = cached_plan(network, options, device.architecture, device.description)
    return TensorRtEngine(
        TensorRtPlan(path), options.batch_size, network.precision(options.precision)
    )
