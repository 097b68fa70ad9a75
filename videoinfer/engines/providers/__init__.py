"""ONNX Runtime on a provider other than its own CPU one: OpenVINO, Vitis AI, CUDA and so on."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ...devices.base import Device, Shape
from ...devices.gpu import GpuDevice
from .. import EngineChoice
from ..base import Engine, EngineOptions, OncePerShape
from ..network import Network
from ..onnxruntime import SessionEngine
from .discovery import find_provider, present_providers
from .sessions import provider_session

log = logging.getLogger(__name__)

_PLATFORMS = {"CUDA": "cuda", "Tensorrt": "cuda", "MIGraphX": "hip"}
_COMMON_PROVIDERS = ("OpenVINO", "VitisAI", "CUDA")


class ProviderEngine(SessionEngine):
    """Runs a network on a provider, with one session for each fixed shape of input.

    NPUs take no other shapes. Elsewhere they let ONNX Runtime fold away a graph's arithmetic on
    shapes, which it would otherwise keep on the CPU.
    """

    name = "onnxruntime"
    # Every batch is padded to the full size, so it gets large ones only on request.
    max_default_batch = 1
    compiles_each_shape = True

    def __init__(
        self, choice: EngineChoice, network: Network, options: EngineOptions, device: Device
    ) -> None:
        super().__init__(network, options, device)
        [rows] = self.batch_sizes = self.batch_sizes[-1:]
        # Providers choose their own, and do not tell.
        self.precision = None
        provider = find_provider(choice)
        self._gpu: GpuDevice | None = None
        if isinstance(device, GpuDevice) and _PLATFORMS.get(provider.name) == device.platform:
            self._gpu = device
            provider.options.setdefault("device_id", str(device.index))

        # It goes into summaries, so it has only the options that say where the work runs.
        self.name = f"onnxruntime:{provider.name}"
        if "device_type" in choice.options:
            self.name += f",device_type={choice.options['device_type']}"
        if choice.allow_cpu_nodes:
            self.name += ",allow_cpu_nodes=true"

        def open_session(shape: Shape) -> Any:
            if shape != options.default:
                log.info(
                    "Compiling %s with %s for an input of %s. Results may pause meanwhile.",
                    network.name,
                    provider.name,
                    [rows, *shape],
                )
            given = dict(provider.options)
            if None in (network.input.batch, network.input.height, network.input.width):
                # Vitis AI would find the program for another shape under the same key.
                for key in given.keys() & {"cache_key", "cacheKey"}:
                    given[key] += "-" + "x".join(map(str, (rows, *shape)))
            return provider_session(
                network.with_input_shape((rows, *shape)),
                replace(provider, options=given),
                options.cpu_threads,
                allow_cpu_nodes=choice.allow_cpu_nodes,
            )

        self._session_for = OncePerShape(open_session).get

    @classmethod
    def choices(cls) -> list[str]:
        """The common ones too, since one that is absent fails with the way to install it."""
        providers = dict.fromkeys([*_COMMON_PROVIDERS, *present_providers()])
        return [f"onnxruntime:{name}" for name in providers]

    @classmethod
    def variants(cls, text: str) -> list[str]:
        kinds = ("GPU", "NPU") if text == "onnxruntime:OpenVINO" else ()
        return [f"{text},device_type={kind}" for kind in kinds]

    @classmethod
    def check_choice(cls, text: str) -> None:
        find_provider(EngineChoice.parse(text))

    @classmethod
    def create(cls, text: str, network: Network, options: EngineOptions, device: Device) -> Engine:
        return cls(EngineChoice.parse(text), network, options, device)

    def compile(self, shape: Shape) -> None:
        # A provider on our own GPU uses it meanwhile, which would abort a CUDA graph's capture.
        with self._gpu.activate() if self._gpu else nullcontext():
            self._session_for(shape)
