"""The PyTorch engine: ONNX graphs as torch calls, replayed as CUDA graphs on a GPU.

A network goes through these, in order:

1. `rewrites/` simplifies its ONNX graph, and `weights.py` parts the weights from the architecture.
2. `program.py` translates each node with `operators/`, for one shape of batch. Some of those calls
   use `kernels/`. A layer with weights is wrapped by `mixing.py`, which may use `convolution.py`.
3. `fusion/` joins calls.
4. `runner.py` runs the program, as a CUDA graph that `graphs.py` captures.

One that cannot be captured, as `control.py` tells, goes to `eager.py` instead.
"""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import ClassVar

from ...devices.base import Device, Platform
from ...devices.platforms import has_rocm_torch
from ..base import Engine, EngineOptions
from ..network import Network

_INSTALL = {
    "cpu": "Run: pip install torch",
    "cuda": "Install videoinfer with its [nvidia] extra.",
    "hip": "For PyTorch's ROCm build, run: pip install --force-reinstall torch "
    "--index-url https://download.pytorch.org/whl/rocm7.0",
}


class TorchEngine(Engine):
    """Answers the registry without importing torch, which takes seconds. `TorchRunner` runs."""

    name = "torch"
    auto_ranks: ClassVar[Mapping[Platform, int]] = {"cuda": 1, "hip": 1}
    max_default_batch = 128

    @classmethod
    def install_hint(cls, platform: Platform) -> str | None:
        is_installed = has_rocm_torch() if platform == "hip" else find_spec("torch")
        return None if is_installed else _INSTALL[platform]

    @classmethod
    def preload(cls) -> None:
        import_module("torch")

    @classmethod
    def create(cls, text: str, network: Network, options: EngineOptions, device: Device) -> Engine:
        from .control import needs_eager_runner
        from .eager import EagerRunner
        from .runner import TorchRunner

        if needs_eager_runner(network):
            return EagerRunner(network, options, device)
        return TorchRunner(network, options, device)
