"""AMD's binding, wherever ROCm has put it: running a program, and compiling one for the cache."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...devices.base import Shape, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import DeviceError, ModelError
from ..compiler_process import CompilerProcess
from ..network import Network

log = logging.getLogger(__name__)

INSTALL = (
    "With ROCm's package repository set up, run: sudo apt install migraphx. It has bindings for "
    "some versions of Python only (ls /opt/rocm/lib/migraphx.*.so). "
    "PyPI's migraphx is only a placeholder."
)
_OUT_OF_MEMORY = ("Memory not available", "Gpu allocation failed")
_importing = threading.Lock()
# main:#output_0, and from the eleventh main:#output_10 or main:#output_:00010, by version.
# A module without a name has output, or output_0.
_OUTPUT = re.compile(r"(?:main:#)?output(?:_:?(\d+))?")
_TYPES = {"half": "float16", "float": "float32", "double": "float64"}


def _in_rocm() -> ModuleSpec | None:
    """The system's package puts it beside ROCm's libraries, where no virtual environment looks."""
    folder = Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib")
    return PathFinder.find_spec("migraphx", [str(folder)])


def _is_module(spec: ModuleSpec | None) -> bool:
    # ROCm also has a folder of that name, which Python takes for an empty package.
    return spec is not None and spec.origin is not None


def installed_migraphx() -> bool:
    return _is_module(find_spec("migraphx")) or _is_module(_in_rocm())


def library() -> Any:
    try:
        with _importing:
            if not _is_module(find_spec("migraphx")) and _is_module(spec := _in_rocm()):
                assert spec and spec.loader
                module = module_from_spec(spec)
                spec.loader.exec_module(module)
                sys.modules["migraphx"] = module
            module = import_module("migraphx")
    except (ImportError, OSError) as error:
        raise DeviceError(f"MIGraphX cannot be loaded ({error}). {INSTALL}") from error
    if not hasattr(module, "argument_from_pointer"):
        raise DeviceError(
            f"{module.__file__} is not AMD's MIGraphX; run: pip uninstall migraphx. {INSTALL}"
        )
    return module


@contextmanager
def migraphx_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:  # What pybind11 makes of C++'s.
        if any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise MemoryError(str(error)) from error
        raise ModelError(f"MIGraphX cannot {action}: {error}") from error


def dtype_of(shape: Any) -> np.dtype[Any]:
    name = shape.type_string().removesuffix("_type")
    if not re.fullmatch(r"half|float|double|bool|u?int(8|16|32|64)", name):
        raise ModelError(f"it has a tensor of {name}; compile it with float inputs and outputs")
    return np.dtype(_TYPES.get(name, name))


class MigraphxProgram:
    """A compiled program, loaded on the current GPU and run on our memory. Thread-safe.

    Attributes:
        inputs: MIGraphX's shape for each name.
        results: Its shape for each output.
        output_parameters: Its shape for each name of memory that it wants for outputs, in order.
    """

    def __init__(self, path: Path) -> None:
        self._library = library()
        with migraphx_errors(f"load {path}, which is damaged or made for another GPU or version"):
            self._program = self._library.load(str(path))
        if not self._program.is_compiled():
            raise ModelError("it holds a program that has not been compiled; give the ONNX file")
        parameters = self._program.get_parameter_shapes()
        self.results = self._program.get_output_shapes()
        if any(shape.dynamic() for shape in (*parameters.values(), *self.results)):
            raise ModelError(
                "it has dynamic shapes; compile it for one shape, or give the ONNX file"
            )
        numbers = {name: int(m[1] or 0) for name in parameters if (m := _OUTPUT.fullmatch(name))}
        self.inputs = {name: shape for name, shape in parameters.items() if name not in numbers}
        self.output_parameters = {
            name: parameters[name] for name in sorted(numbers, key=numbers.__getitem__)
        }
        # A constant or repeated output has no parameter, and a slice has a larger one.
        self._in_place = all(shape.standard() for shape in self.results) and [
            shape.bytes() for shape in self.output_parameters.values()
        ] == [shape.bytes() for shape in self.results]
        self._running = threading.Lock()

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: GpuStream) -> None:
        # A program has one block for its activations, whichever stream it runs on, so the lock
        # is held until the GPU has finished. A copy for each stream would triple its memory.
        with self._running:
            try:
                if self._in_place:
                    results = self._queue(images, outputs, stream)
                    # Only the results tell for sure which parameter holds which output.
                    self._in_place = [r.data_ptr() for r in results] == [o.pointer for o in outputs]
                if not self._in_place:
                    self._run_aside(images, outputs, stream)
            finally:
                stream.wait()

    def _queue(self, images: Tensor, targets: Sequence[Tensor], stream: GpuStream) -> list[Any]:
        wrap = self._library.argument_from_pointer
        arguments = {name: wrap(shape, images.pointer) for name, shape in self.inputs.items()}
        for (name, shape), target in zip(self.output_parameters.items(), targets, strict=True):
            arguments[name] = wrap(shape, target.pointer)
        with migraphx_errors("run it"):
            return list(self._program.run_async(arguments, stream.handle, "ihipStream_t"))

    def _run_aside(self, images: Tensor, outputs: Sequence[Tensor], stream: GpuStream) -> None:
        """Give it other memory for its outputs, and fetch them from wherever they end up."""
        targets = [
            stream.scratch(f"migraphx {index}", (shape.bytes(),), np.uint8)
            for index, shape in enumerate(self.output_parameters.values())
        ]
        results = self._queue(images, targets, stream)
        for index, (result, output) in enumerate(zip(results, outputs, strict=True)):
            shape = result.get_shape()
            if shape.standard():
                stream.copy(result.data_ptr(), output.pointer, output.nbytes)
                continue
            stored = stream.pinned("migraphx", (shape.bytes() // shape.type_size(),), output.dtype)
            source = Tensor(None, result.data_ptr(), stored.shape, output.dtype)
            stream.download(source, stored, "tensors")
            stream.wait()
            ordered = stream.pinned(f"migraphx {index}", tuple(shape.lens()), output.dtype)
            strides = [stride * stored.itemsize for stride in shape.strides()]
            ordered[...] = as_strided(stored, ordered.shape, strides)
            stream.upload(ordered, output, "tensors")


def cached_program(
    network: Network, shape: Shape, device: GpuDevice, closing: threading.Event
) -> Path:
    """The program for exactly this graph and input shape, compiled if the cache lacks it."""
    migraphx = library()
    version = migraphx.__version__
    key = (
        network.digest,
        shape,
        # Some builds do not know their version.
        (version, Path(migraphx.__file__).stat().st_mtime_ns if version == "dev" else None),
        sorted(item for item in os.environ.items() if item[0].startswith("MIGRAPHX_")),
        device.architecture,
    )
    compiler = CompilerProcess("MIGraphX", Path(__file__).with_name("compiler.py"), device, closing)
    return compiler.cached(f"{network.name}.mxr", key, lambda: _compile(network, shape, compiler))


def _compile(network: Network, shape: Shape, compiler: CompilerProcess) -> bytes:
    log.info(
        "Compiling %s with MIGraphX for an input of %s. This is done once, and can take minutes.",
        network.name,
        list(shape),
    )
    binding = Path(library().__file__)
    return compiler.run(
        {"network.onnx": network.model.SerializeToString()},
        library_folder=str(binding.parents[1 if binding.stem == "__init__" else 0]),
        dimensions={network.input.name: shape},
    )["program.mxr"]
