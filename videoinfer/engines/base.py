"""The interface that every engine has."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from ..devices.base import Shape, Stream, Tensor
from ..errors import ModelError

Precision = Literal["fp16", "fp32"]
Array = np.ndarray[Any, Any]
Made = TypeVar("Made")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's name, element type, and the shape of one row of its batch."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, name: str, shape: Shape, dtype: np.dtype[Any], rows: int) -> TensorSpec:
        """From the whole shape that an output has for a batch of `rows`."""
        if not shape or shape[0] != rows or min(shape) < 1:
            raise ModelError(
                f"its output {name} is {list(shape)} for a batch of {rows}, but it needs a fixed "
                "size with the batch first; export the model without built-in NMS"
            )
        return cls(name, tuple(shape[1:]), dtype)


@dataclass(frozen=True)
class InputSpec:
    """What a model file says of its image input. None is a free dimension."""

    name: str
    dtype: np.dtype[Any]
    batch: int | None
    channels: int
    height: int | None
    width: int | None

    @classmethod
    def of(cls, name: str, dtype: np.dtype[Any], dimensions: Sequence[int]) -> InputSpec:
        """From a shape in which free dimensions are zero or negative."""
        sizes = [size if size > 0 else None for size in dimensions]
        if len(sizes) != 4 or sizes[1] not in (3, 12, None):
            shape = ", ".join(str(size or "?") for size in sizes)
            raise ModelError(
                f"its input is [{shape}]; export it with an input of [batch, 3, height, width]"
            )
        return cls(name, dtype, sizes[0], sizes[1] or 3, sizes[2], sizes[3])


@dataclass(frozen=True)
class EngineOptions:
    """What an engine is made for. The three shapes are channels, height and width.

    Attributes:
        closing: Set when the engine is no longer wanted, which ends a compilation if it can.
    """

    smallest: Shape
    usual: Shape
    largest: Shape
    batch_size: int
    precision: Precision = "fp16"
    compile: bool = False
    cpu_threads: int = 1
    closing: threading.Event = field(default_factory=threading.Event, compare=False, repr=False)


class Engine(ABC):
    """Runs a network on memory and a stream that belong to the caller.

    Call it inside `Device.activate`. Threads may call it at once, each on a stream of its own.

    Attributes:
        name: As the user would choose it.
        precision: Of its convolutions and matrix products, if known.
        input_dtype: float32 or float16.
        batch_sizes: Those that it runs, ascending. The caller pads a batch up to the next one.
        compiles_each_shape: Whether a new shape of input can take it minutes, in `compile`.
    """

    name: str
    precision: Precision | None
    input_dtype: np.dtype[Any]
    batch_sizes: Sequence[int]
    compiles_each_shape = False

    def compile(self, shape: Shape) -> None:  # noqa: B027
        """Do now the work for rows of this shape that needs no stream, nor `Device.activate`."""

    @abstractmethod
    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        """The outputs for input rows of this shape."""

    def input_tensor(self, stream: Stream, shape: Shape) -> Tensor:
        """The stream's scratch memory in which `run` must be given its images."""
        return stream.scratch("images", shape, self.input_dtype)

    @abstractmethod
    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        """Queue one batch. The outputs are complete when the stream has run this far."""

    def prepare(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:  # noqa: B027
        """Do now any slow work that the first `run` with these arguments would do."""


class OncePerShape(Generic[Made]):
    """What is slow to make for each shape of input. Making one does not hold up the others."""

    def __init__(self, make: Callable[[Shape], Made]) -> None:
        self._make = make
        self._made: dict[Shape, Made] = {}
        self._making: dict[Shape, threading.Lock] = {}

    def get(self, shape: Shape) -> Made:
        if shape not in self._made:
            with self._making.setdefault(shape, threading.Lock()):
                if shape not in self._made:
                    self._made[shape] = self._make(shape)
        return self._made[shape]


def batch_sizes_up_to(limit: int, fixed: int | None) -> Sequence[int]:
    return [fixed] if fixed else range(1, limit + 1)


def run_from_host(
    engine: Engine, images: Array, stream: Stream, *, only_row: int | None = None
) -> list[Array]:
    """A trial run on host arrays, whose length must be one of the engine's batch sizes."""
    batch = engine.input_tensor(stream, images.shape)
    outputs = [
        stream.scratch(f"output {index}", (len(images), *spec.shape), spec.dtype)
        for index, spec in enumerate(engine.output_specs(images.shape[1:]))
    ]
    source = np.ascontiguousarray(images, engine.input_dtype)
    wanted = outputs if only_row is None else [output.row(only_row) for output in outputs]
    results = [np.empty(output.shape, output.dtype) for output in wanted]
    stream.upload(source, batch, "checks")
    engine.run(batch, outputs, stream)
    for output, result in zip(wanted, results, strict=True):
        stream.download(output, result, "checks")
    stream.wait()
    return results


def run_in_last_row(engine: Engine, image: Array, batch_size: int, stream: Stream) -> list[Array]:
    """The other rows are blank, so that an engine which mixes rows up is found out."""
    images = np.zeros((batch_size, *image.shape), engine.input_dtype)
    images[-1] = image
    return [item[0] for item in run_from_host(engine, images, stream, only_row=batch_size - 1)]
