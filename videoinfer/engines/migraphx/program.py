"""A compiled MIGraphX program, loaded on the current GPU and run on our memory."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...devices.base import Tensor
from ...devices.gpu import GpuStream
from ...errors import ModelError
from .library import library, migraphx_errors

# main:#output_0, and from the eleventh main:#output_10 or main:#output_:00010, by version.
# A module without a name has output, or output_0.
_OUTPUT = re.compile(r"(?:main:#)?output(?:_:?(\d+))?")
_TYPES = {"half": "float16", "float": "float32", "double": "float64"}


def dtype_of(shape: Any) -> np.dtype[Any]:
    name = shape.type_string().removesuffix("_type")
    if not re.fullmatch(r"half|float|double|bool|u?int(8|16|32|64)", name):
        raise ModelError(f"it has a tensor of {name}; compile it with float inputs and outputs")
    return np.dtype(_TYPES.get(name, name))


class Program:
    """Threads may run it at once, and take turns.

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
        self._turn = threading.Lock()

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: GpuStream) -> None:
        # A program has one block for its activations, whichever stream it runs on, so a turn
        # lasts until the GPU has finished. A copy for each stream would triple its memory.
        with self._turn:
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
