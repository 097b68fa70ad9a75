"""The MIGraphX engine, each of whose programs takes one batch size and one input size.

It has run against a fake only, never on an AMD GPU.
"""

import hashlib
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from ...devices.base import Device, Platform, Shape, Stream, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import ModelError
from ..base import BuiltFile, Engine, EngineOptions, OncePerShape, TensorSpec
from ..network import InputSpec, Network
from ..onnxruntime import OnnxRuntimeEngine
from ..rewrites import for_gpu, with_flat_outputs
from .library import INSTALL, MigraphxProgram, cached_program, dtype_of, installed_migraphx

log = logging.getLogger(__name__)


def _loaded(path: Path, device: GpuDevice) -> MigraphxProgram:
    # A program stays on the GPU that is current while it loads.
    with device.activate():
        program = MigraphxProgram(path)
    if not all(shape.standard() for shape in program.results):
        cause = f"an output of {path.name} is not contiguous, and is put in order on the host"
        device.copies.allow("tensors", cause)
        log.warning("This model will be slow: %s.", cause)
    return program


class MigraphxEngine(Engine):
    """Runs an ONNX file, which is compiled for each input size when a source first needs it."""

    name = "migraphx"
    platforms = ("hip",)
    auto_ranks: ClassVar[Mapping[Platform, int]] = {"hip": 0}
    built_suffixes = (".mxr",)
    # It pads every batch to the full size, which a few cameras would seldom fill if it were 32.
    max_default_batch = 8
    compiles_each_shape = True

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        assert isinstance(device, GpuDevice)
        # Not quantize_fp16, which halves box decoding too, where fp16 steps by half a pixel. Its
        # list of operators cannot spare the head, which uses the same ones as the backbone.
        with device.waiting():
            rewritten = with_flat_outputs(
                for_gpu(network, options.precision, options.batch_size, fp32_norms=True)
            )
        rows = rewritten.input.batch or options.batch_size
        self.precision = network.precision(options.precision)
        self.input_dtype = rewritten.input.dtype
        self.batch_sizes = [rows]

        def build_file(shape: Shape) -> tuple[Path, list[TensorSpec]]:
            # A program keeps neither the outputs' names nor, once they are flat, their shapes.
            specs = OnnxRuntimeEngine(network, options, device).output_specs(shape)
            return cached_program(rewritten, (rows, *shape), device, options.closing), specs

        def load(shape: Shape) -> tuple[MigraphxProgram, list[TensorSpec]]:
            path, specs = self._files.get(shape)
            program = _loaded(path, device)
            found = [(result.elements(), dtype_of(result)) for result in program.results]
            if found != [(rows * math.prod(spec.shape), spec.dtype) for spec in specs]:
                raise ModelError(
                    "MIGraphX gives its outputs other sizes or types than ONNX Runtime"
                )
            return program, specs

        # Two caches, so that no thread waits for the capture lock with a lock its holder needs.
        self._files: OncePerShape[tuple[Path, list[TensorSpec]]] = OncePerShape(build_file)
        self._programs = OncePerShape(load)

    @classmethod
    def install_hint(cls, platform: Platform) -> str | None:
        return None if installed_migraphx() else INSTALL

    @classmethod
    def load_built(cls, path: Path, device: Device) -> BuiltFile:
        assert isinstance(device, GpuDevice)
        engine = MxrEngine(path, device)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return BuiltFile(engine.input, {}, digest, lambda _: engine)

    def compile(self, shape: Shape) -> None:
        self._files.get(shape)

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        return self._programs.get(shape)[1]

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        assert isinstance(stream, GpuStream) and images.shape[0] in self.batch_sizes
        self._programs.get(images.shape[1:])[0].run(images, outputs, stream)


class MxrEngine(Engine):
    """Runs a program that the user has compiled."""

    name = "migraphx"
    precision = None

    def __init__(self, path: Path, device: GpuDevice) -> None:
        program = self._program = _loaded(path, device)
        if not program.output_parameters:
            raise ModelError(
                'it works on host memory; compile it for the "gpu" target with offload_copy=False'
            )
        if len(program.inputs) != 1:
            raise ModelError(f"it needs one input, but has {', '.join(program.inputs) or 'none'}")
        [(name, shape)] = program.inputs.items()
        self.input_dtype = dtype_of(shape)
        if not shape.standard():
            raise ModelError(f"its input must be contiguous, not {shape}")
        self.input = InputSpec.of(name, self.input_dtype, shape.lens())
        [rows] = self.batch_sizes = shape.lens()[:1]
        self._specs = [
            TensorSpec.of(f"output{index}", tuple(result.lens()), dtype_of(result), rows)
            for index, result in enumerate(program.results)
        ]

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        return self._specs

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        assert isinstance(stream, GpuStream) and images.shape[0] in self.batch_sizes
        self._program.run(images, outputs, stream)
