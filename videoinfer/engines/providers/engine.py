"""The engine for a provider, which is given fixed shapes only.

NPUs take no others. Elsewhere they let ONNX Runtime fold away a graph's arithmetic on shapes, which
it would otherwise keep on the CPU.
"""

from __future__ import annotations

import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ...devices.base import Device, Shape
from ...devices.gpu import GpuDevice
from ..base import EngineOptions, OncePerShape
from ..choice import EngineChoice
from ..network import Network
from ..onnxruntime import SessionEngine
from .provider import find_provider
from .session import provider_session

log = logging.getLogger(__name__)

_PLATFORMS = {"CUDA": "cuda", "Tensorrt": "cuda", "MIGraphX": "hip"}


class ProviderEngine(SessionEngine):
    # Providers choose their own, and do not tell.
    precision = None
    compiles_each_shape = True

    def __init__(
        self, choice: EngineChoice, network: Network, options: EngineOptions, device: Device
    ) -> None:
        rows = network.input.batch or options.batch_size
        super().__init__(network, [rows])
        provider = find_provider(choice)
        self._gpu: GpuDevice | None = None
        if isinstance(device, GpuDevice) and _PLATFORMS.get(provider.name) == device.platform:
            self._gpu = device
            provider = replace(
                provider, options={"device_id": str(device.index)} | provider.options
            )

        # It goes into summaries, so it has only the options that say where the work runs.
        self.name = f"onnxruntime:{provider.name}"
        if "device_type" in choice.options:
            self.name += f",device_type={choice.options['device_type']}"
        if choice.allow_cpu_nodes:
            self.name += ",allow_cpu_nodes=true"

        def open_session(shape: Shape) -> Any:
            if shape != options.usual:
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

        self._sessions = OncePerShape(open_session)

    def compile(self, shape: Shape) -> None:
        # A provider on our own GPU uses it meanwhile, which would abort a recording.
        with self._gpu.activate() if self._gpu else nullcontext():
            self._sessions.get(shape)

    def _session_for(self, shape: Shape) -> Any:
        return self._sessions.get(shape)
