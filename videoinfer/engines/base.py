"""The interface that every engine has."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from ..devices.base import Array, Device, Platform, Shape, Stream, Tensor
from ..devices.gpu import GpuStream
from ..errors import ModelError
from .network import InputSpec, Network, Precision

Made = TypeVar("Made")


class BatchNotFirst(ModelError):
    """An output has its batch along the second axis, as a recurrent network's may."""


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's name, element type, and the shape of one row of its batch."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, name: str, shape: Shape, dtype: np.dtype[Any], rows: int) -> Self:
        """From the whole shape that an output has for a batch of `rows`."""
        if not shape or shape[0] != rows or min(shape) < 1:
            raise (BatchNotFirst if len(shape) == 3 and shape[1] == rows else ModelError)(
                f"its output {name} is {list(shape)} for a batch of {rows}, but it needs a fixed "
                "size with the batch first; export the model for one image, or without built-in NMS"
            )
        return cls(name, tuple(shape[1:]), dtype)


@dataclass(frozen=True)
class EngineOptions:
    """What an engine is made for. The three shapes are of one row of its input.

    Attributes:
        closing: Set when the engine is no longer wanted, which ends a compilation if it can.
    """

    smallest: Shape
    default: Shape
    largest: Shape
    batch_size: int
    precision: Precision = "fp16"
    compile: bool = False
    cpu_threads: int = 1
    closing: threading.Event = field(default_factory=threading.Event, compare=False, repr=False)


@dataclass(frozen=True)
class BuiltFile:
    """A file that an engine has built, loaded: what a `Network` tells, and the way to run it.

    Attributes:
        engine_for: Makes the engine, for batches up to a size where the file leaves that open.
    """

    input: InputSpec
    metadata: Mapping[str, str]
    digest: str
    engine_for: Callable[[int], "Engine"]


class EngineBatch(ABC, Generic[Made]):
    """A batch's tensors on one GPU stream, and the work that is queued around the engine's.

    That work must be the same each time, on the same memory, since an engine may capture it once.
    It may also be queued for a trial, before the outputs are right.
    """

    images: Tensor
    outputs: Sequence[Tensor]

    @abstractmethod
    def before(self) -> None:
        """Queue what fills the images."""

    @abstractmethod
    def after(self) -> Made:
        """Queue what reads the outputs. Its result serves every replay, so must not hold `self`."""


class Engine(ABC):
    """Runs a network on memory and a stream that belong to the caller.

    The class's attributes and methods tell the registry when to offer it. Call an instance inside
    `Device.activate`. Threads may call it at once, each on a stream of its own.

    Attributes:
        name: As the user would choose it.
        platforms: The kinds of device that it suits.
        auto_ranks: Those on which `auto` tries it, each with its place there: lowest first.
        on_host: Whether it computes in host memory on any device, which zero copy forbids.
        built_suffixes: Of the files that `load_built` takes, in lower case.
        max_default_batch: On a GPU, the largest batch size that it gets unless a model sets one.
        compiles_each_shape: Whether a new shape of input can take it minutes, in `compile`.
        captures_each_batch: Whether a new batch size takes a capture, which pauses all threads.
        mixes_weights: Whether a batch's rows may be for different engines of one `architecture`.
        precision: Of its convolutions and matrix products, if known.
        input_dtype: float32, float16 or uint8.
        batch_sizes: Those that it runs, ascending. The caller pads a batch up to the next one.
    """

    name: str
    platforms: ClassVar[tuple[Platform, ...]] = ("cpu", "cuda", "hip")
    auto_ranks: ClassVar[Mapping[Platform, int]] = {}
    on_host: ClassVar[bool] = False
    built_suffixes: ClassVar[tuple[str, ...]] = ()
    max_default_batch: ClassVar[int] = 32
    compiles_each_shape = False
    captures_each_batch = False
    mixes_weights = False

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        """For an engine that runs the network as it was exported."""
        fixed = network.input.batch
        self.precision: Precision | None = network.precision("fp32")
        self.input_dtype: np.dtype[Any] = network.input.dtype
        self.batch_sizes: Sequence[int] = [fixed] if fixed else range(1, options.batch_size + 1)

    @classmethod
    def install_hint(cls, platform: Platform) -> str | None:
        """How to get its library, or None if that is installed. It must not import it."""
        return None

    @classmethod
    def choices(cls) -> list[str]:
        """The ways to choose it that `doctor` tries."""
        return [cls.name]

    @classmethod
    def variants(cls, text: str) -> list[str]:
        """Further choices for `doctor` to try once that one works."""
        return []

    @classmethod  # noqa: B027
    def check_choice(cls, text: str) -> None:
        """Raise if what follows its name in the user's choice cannot be had on this machine."""

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import its library now, if that takes seconds."""

    @classmethod
    def create(
        cls, text: str, network: Network, options: EngineOptions, device: Device
    ) -> "Engine":
        """Make it for an ONNX network. `text` is the user's choice."""
        return cls(network, options, device)

    @classmethod
    def load_built(cls, path: Path, device: Device) -> BuiltFile:
        """Load a file with one of the `built_suffixes`, inside `Device.activate`."""
        raise NotImplementedError

    @property
    def architecture(self) -> Hashable:
        """Engines that have it in common differ only in weights, and take the same tensors."""
        return self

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

    def run_batch(
        self, batch: EngineBatch[Made], stream: GpuStream, engines: Sequence["Engine"]
    ) -> Made:
        """Queue all of a batch's work, and give what its `after` gave.

        `engines` has each row's, up to the padding. Without `mixes_weights` all are this one.
        """
        batch.before()
        self.run(batch.images, batch.outputs, stream)
        return batch.after()

    def prepare_batch(self, batch: EngineBatch[Any], stream: GpuStream) -> None:
        """As `prepare`, for `run_batch`."""
        self.prepare(batch.images, batch.outputs, stream)


def captured_batch_sizes(least: int, most: int) -> list[int]:
    """The few sizes that batches are padded to, where each takes a capture on every stream."""
    # Below 4 rows a batch takes hardly less time.
    return sorted({least, most, *(n for n in (4, 8, 16, 32, 64, 128) if least < n < most)})


class OncePerShape(Generic[Made]):
    """Caches what is slow to make for each shape of input. Making one holds up no other."""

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


def run_from_host(
    engine: Engine, images: Array, stream: Stream, *, only_row: int | None = None
) -> list[Array]:
    """A trial run on host arrays, whose length must be one of the engine's batch sizes."""
    batch = engine.input_tensor(stream, images.shape)
    return _trial(engine, batch, images, stream, only_row)


def run_in_last_row(engine: Engine, image: Array, batch_size: int, stream: Stream) -> list[Array]:
    """A trial run of one image. The other rows are blank, which shows up rows that are mixed."""
    batch = engine.input_tensor(stream, (batch_size, *image.shape))
    stream.clear(batch)
    return [item[0] for item in _trial(engine, batch, image[None], stream, batch_size - 1)]


def _trial(
    engine: Engine, batch: Tensor, last_images: Array, stream: Stream, only_row: int | None
) -> list[Array]:
    rows, source = batch.shape[0], np.ascontiguousarray(last_images, engine.input_dtype)
    outputs = [
        stream.scratch(f"output {index}", (rows, *spec.shape), spec.dtype)
        for index, spec in enumerate(engine.output_specs(batch.shape[1:]))
    ]
    wanted = outputs if only_row is None else [output.rows(only_row, 1) for output in outputs]
    results = [np.empty(output.shape, output.dtype) for output in wanted]
    stream.upload(source, batch.rows(rows - len(source), len(source)), "checks")
    engine.run(batch, outputs, stream)
    for output, result in zip(wanted, results, strict=True):
        stream.download(output, result, "checks")
    stream.wait()
    return results
