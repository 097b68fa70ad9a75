"""An ONNX network, and what it says of its input.

Importing this does not load the library onnx, which takes half a second.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec
import numpy as np

from ..devices.base import Array, Shape
from ..errors import ModelError
from ..util import memo
from ..util.stamps import Stamps

if TYPE_CHECKING:
    import onnx

    from .onnx_file import ParsedFile

Precision = Literal["fp16", "fp32"]
HEAVY_OPERATORS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_NOT_HALVED = frozenset({"QuantizeLinear", "DequantizeLinear", "Loop", "Scan"})


@dataclass(frozen=True)
class InputSpec:
    """What a model file says of its image input. None is a free dimension.

    Attributes:
        limits: For a built engine, the smallest, best and largest height and width that it takes.
    """

    name: str
    dtype: np.dtype[Any]
    batch: int | None
    channels: int | None
    height: int | None
    width: int | None
    channels_last: bool = False
    limits: tuple[Shape, ...] = ()

    @classmethod
    def of(cls, name: str, dtype: np.dtype[Any], dimensions: Sequence[int]) -> Self:
        """From a shape in which free dimensions are zero or negative."""
        if dtype not in (np.float32, np.float16, np.uint8):
            raise ModelError(f"its input is {dtype}; export it with float32, float16 or uint8")
        sizes = [size if size > 0 else None for size in dimensions]
        described = f"its input is [{', '.join(str(size or '?') for size in sizes)}]"
        if len(sizes) == 4:
            batch, first, middle, last = sizes
            if first in (1, 3) and last in (1, 3):
                raise ModelError(
                    f"{described}, whose channels may come first or last; export it with the "
                    "height and width that it was trained for"
                )
            if first in (1, 3, 12, None) and last not in (1, 3):
                return cls(name, dtype, batch, first, middle, last)
            if last in (1, 3):
                return cls(name, dtype, batch, last, first, middle, channels_last=True)
        raise ModelError(
            f"{described}; export it with an input of [batch, channels, height, width] or "
            "[batch, height, width, channels], with 1 or 3 channels"
        )

    def row_shape(self, height: int, width: int) -> Shape:
        """Of one image with these sides."""
        channels = self.channels or 3
        return (height, width, channels) if self.channels_last else (channels, height, width)

    def noise(self, rows: int, free_side: int = 128) -> Array:
        """Random images for a trial run, the same each time."""
        shape = rows, *self.row_shape(self.height or free_side, self.width or free_side)
        peak = 256 if self.dtype == np.uint8 else 1
        return (np.random.default_rng(0).random(shape) * peak).astype(self.dtype)


class _Outline(msgspec.Struct):
    """All that is asked of a network before its graph is, and what the cache keeps of a file."""

    digest: str
    input: tuple[str, str, list[int]]
    metadata: dict[str, str]
    operators: frozenset[str]
    nbytes: int
    outputs: dict[str, list[int]]

    @classmethod
    def of(cls, model: onnx.ModelProto, digest: str | None = None) -> Self:
        from .onnx_file import image_input
        from .onnx_graph import metadata_of

        content = model.SerializeToString()
        return cls(
            digest or hashlib.sha256(content).hexdigest(),
            image_input(model.graph),
            metadata_of(model),
            frozenset(node.op_type for node in model.graph.node),
            len(content),
            {
                output.name: [size.dim_value for size in output.type.tensor_type.shape.dim]
                for output in model.graph.output
            },
        )

    def remember(self, key: object) -> None:
        # Protobuf gives text that is not UTF-8 as bytes.
        texts = [self.input[0], *self.metadata, *self.metadata.values()]
        if all(isinstance(text, str) for text in (*texts, *self.operators, *self.outputs)):
            memo.remember(key, msgspec.msgpack.encode(self))


class Network:
    """An ONNX graph with one image input. `model` must not be changed.

    Attributes:
        digest: Equal for two networks only if their graphs, weights and metadata are.
        nbytes: Its size, which is nearly all weights.
        outputs: By name, the dimensions that each declares, of which the free ones are 0.
        file_digest: That of the network which it was derived from, or else its own.
        data_files: Its external data.
    """

    def __init__(
        self,
        model: onnx.ModelProto | Callable[[], onnx.ModelProto],
        name: str,
        outline: _Outline | None = None,
    ) -> None:
        """With an outline, `model` may be a function, which makes it when it is needed."""
        if outline is None:
            assert not callable(model)
            outline = _Outline.of(model)
        self._model, self.operators, self.outputs = model, outline.operators, outline.outputs
        self.name = name
        self.digest, self.metadata, self.nbytes = outline.digest, outline.metadata, outline.nbytes
        self.file_digest = outline.digest
        self.data_files: Stamps = ()
        input_name, dtype, dimensions = outline.input
        self.input = InputSpec.of(input_name, np.dtype(dtype), dimensions)

    @classmethod
    def load(cls, path: Path) -> Self:
        content = path.read_bytes()
        key = "outline", hashlib.sha256(content).hexdigest()

        def parse() -> ParsedFile:
            from . import onnx_file

            return onnx_file.parse(content, path)

        if stored := memo.recall(key):
            outline = msgspec.msgpack.decode(stored, type=_Outline)
            return cls(lambda: parse().model, path.stem, outline)
        parsed = parse()
        outline = _Outline.of(parsed.model, parsed.digest)
        # The key covers no other file.
        if not parsed.data_files:
            outline.remember(key)
        network = cls(parsed.model, path.stem, outline)
        network.data_files = parsed.data_files
        return network

    def derived(self, key: object, change: Callable[[onnx.ModelProto], object]) -> Network:
        """With a copy of the graph that `change` has edited, which the repr of `key` must cover."""
        key = "derived outline", self.digest, key

        def make() -> onnx.ModelProto:
            change(model := copy.deepcopy(self.model))
            return model

        if stored := memo.recall(key):
            network = Network(make, self.name, msgspec.msgpack.decode(stored, type=_Outline))
        else:
            outline = _Outline.of(model := make())
            outline.remember(key)
            network = Network(model, self.name, outline)
        network.file_digest, network.data_files = self.file_digest, self.data_files
        return network

    @property
    def model(self) -> onnx.ModelProto:
        if callable(model := self._model):
            model = self._model = model()
        return model

    def precision(self, wanted: Precision) -> Precision:
        """The precision that `rewrites.for_gpu` gives."""
        halved = wanted == "fp16" and self.can_halve
        return "fp16" if halved or self.input.dtype == np.float16 else "fp32"

    @property
    def can_halve(self) -> bool:
        """False for networks that are already fp16 or quantised, or have loops."""
        operators, is_half = self.operators, self.input.dtype == np.float16
        return not is_half and bool(operators & HEAVY_OPERATORS) and not operators & _NOT_HALVED

    def with_input_shape(self, shape: Shape) -> onnx.ModelProto:
        """A copy of the graph with no free dimension in its input."""
        model = copy.deepcopy(self.model)
        dimensions = model.graph.input[0].type.tensor_type.shape.dim
        for dimension, size in zip(dimensions, shape, strict=True):
            dimension.dim_value = size
        return model
