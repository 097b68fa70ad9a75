"""An ONNX network, and what it says of its input.

Importing this does not load the library onnx, which takes half a second.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec
import numpy as np

from ..devices.base import Array, Shape
from ..errors import ModelError
from ..util import memo

if TYPE_CHECKING:
    import onnx

Precision = Literal["fp16", "fp32"]
HEAVY_OPERATORS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_NOT_HALVED = frozenset({"QuantizeLinear", "DequantizeLinear", "If", "Loop", "Scan"})


@dataclass(frozen=True)
class InputSpec:
    """What a model file says of its image input. None is a free dimension."""

    name: str
    dtype: np.dtype[Any]
    batch: int | None
    channels: int | None
    height: int | None
    width: int | None
    channels_last: bool = False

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

    def noise(self, rows: int) -> Array:
        """Random images for a trial run, the same each time."""
        shape = rows, *self.row_shape(self.height or 128, self.width or 128)
        peak = 256 if self.dtype == np.uint8 else 1
        return (np.random.default_rng(0).random(shape) * peak).astype(self.dtype)


class _Outline(msgspec.Struct):
    """All that is asked of a network before its graph is, and what the cache keeps of a file."""

    digest: str
    input: tuple[str, str, list[int]]
    metadata: dict[str, str]
    operators: frozenset[str]
    nbytes: int

    @classmethod
    def of(cls, model: onnx.ModelProto, digest: str | None = None) -> Self:
        from .onnx_file import image_input

        content = model.SerializeToString()
        return cls(
            digest or hashlib.sha256(content).hexdigest(),
            image_input(model.graph),
            {entry.key: entry.value for entry in model.metadata_props},
            frozenset(node.op_type for node in model.graph.node),
            len(content),
        )


class Network:
    """An ONNX graph with one image input. `model` must not be changed.

    Attributes:
        digest: Equal for two networks only if their graphs, weights and metadata are.
        nbytes: Its size, which is nearly all weights.
    """

    def __init__(
        self, model: onnx.ModelProto | bytes, name: str, outline: _Outline | None = None
    ) -> None:
        """With an outline, `model` may be a file's content, which is parsed when it is needed."""
        if outline is None:
            assert not isinstance(model, bytes)
            outline = _Outline.of(model)
        self._model, self._operators = model, outline.operators
        self.name = name
        self.digest, self.metadata, self.nbytes = outline.digest, outline.metadata, outline.nbytes
        input_name, dtype, dimensions = outline.input
        self.input = InputSpec.of(input_name, np.dtype(dtype), dimensions)

    @classmethod
    def load(cls, path: Path) -> Self:
        content = path.read_bytes()
        key = "outline", hashlib.sha256(content).hexdigest()
        if stored := memo.recall(key):
            return cls(content, path.stem, msgspec.msgpack.decode(stored, type=_Outline))
        from .onnx_file import parse

        parsed = parse(content, path.absolute().parent)
        outline = _Outline.of(parsed.model, parsed.digest)
        # The key covers no other file. Protobuf gives text that is not UTF-8 as bytes.
        texts = outline.input[0], *outline.metadata, *outline.metadata.values(), *outline.operators
        if not parsed.has_external_data and all(isinstance(text, str) for text in texts):
            memo.remember(key, msgspec.msgpack.encode(outline))
        return cls(parsed.model, path.stem, outline)

    @property
    def model(self) -> onnx.ModelProto:
        if isinstance(model := self._model, bytes):
            from .onnx_file import parse

            model = self._model = parse(model, Path()).model
        return model

    def precision(self, wanted: Precision) -> Precision:
        """The precision that `rewrites.for_gpu` gives."""
        halved = wanted == "fp16" and self.can_halve
        return "fp16" if halved or self.input.dtype == np.float16 else "fp32"

    @property
    def can_halve(self) -> bool:
        """False for networks that are already fp16 or quantised, or have control flow."""
        operators, is_half = self._operators, self.input.dtype == np.float16
        return not is_half and bool(operators & HEAVY_OPERATORS) and not operators & _NOT_HALVED

    def with_input_shape(self, shape: Shape) -> onnx.ModelProto:
        """A copy of the graph with no free dimension in its input."""
        model = copy.deepcopy(self.model)
        dimensions = model.graph.input[0].type.tensor_type.shape.dim
        for dimension, size in zip(dimensions, shape, strict=True):
            dimension.dim_value = size
        return model
