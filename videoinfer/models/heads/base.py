"""What every output head does, and the helpers that they share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ...devices.base import Shape, Tensor
from ...devices.gpu import Argument, GpuStream, Kernel
from ...engines.base import Array
from ...errors import ModelError
from ..settings import Settings

_THREADS = 128


@dataclass(frozen=True)
class ProbeOutputs:
    """A model's outputs for one grey input of `size`, from which its head is worked out.

    `extra_fields` follow the class scores of each anchor: mask coefficients or keypoints.
    """

    outputs: list[Array]
    size: tuple[int, int]
    settings: Settings
    extra_fields: int = 0
    output_names: Sequence[str] = ()

    def require(self, fits: object, layout: str) -> None:
        if not fits:
            head = self.settings.head
            who = f"head {head!r}" if head else f"task {self.settings.task!r}"
            raise ModelError(f"{who} needs {layout}, but {self.described}")

    @property
    def described(self) -> str:
        shapes = (f"[batch, {', '.join(map(str, output.shape))}]" for output in self.outputs)
        return f"its outputs are {', '.join(shapes)}"

    def has_normalized(self, boxes: Array) -> bool:
        """Whether boxes are fractions of the input. In pixels, some would lie well away from 0."""
        if self.settings.normalized_boxes is not None:
            return self.settings.normalized_boxes
        return bool(0 < np.abs(boxes).max() < 4)


@dataclass(frozen=True)
class CandidateBuffers:
    """Where the kernels of heads.cu put their candidates."""

    stream: GpuStream
    rows: Tensor
    keys: Tensor
    candidates: Tensor
    wanted: Tensor
    confidence: float

    def launch(
        self, function: str, output: Tensor, *arguments: Argument, threads: int | None = None
    ) -> None:
        """Run a kernel on one thread for each anchor, or on `threads`."""
        row_count, anchor_count = self.keys.shape
        self.stream.launch(
            Kernel("heads", function, half=output.dtype == np.float16),
            (-(-(threads or anchor_count) // _THREADS), row_count),
            (_THREADS,),
            self.rows,
            self.keys,
            self.candidates,
            self.wanted,
            np.int32(self.wanted.shape[0]),
            np.int32(anchor_count),
            np.float32(self.confidence),
            output,
            *arguments,
        )


class BoxHead(ABC):
    """Reads a detector's outputs. Each anchor gives at most one candidate, of its best class.

    Attributes:
        defaults: The preprocessing that models with this head are ordinarily trained with.
    """

    defaults: ClassVar[Settings] = Settings()
    needs_nms: bool = True
    class_count: int
    # Only heads that can carry extra fields set this: whether each field's anchors lie together.
    fields_first: bool | None = None
    normalized = False

    @abstractmethod
    def __init__(self, trial: ProbeOutputs) -> None:
        """Raises ModelError if the outputs do not have this head's layout."""

    def by_anchor(self, output: Array) -> Array:
        return output.T if self.fields_first else output

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        """From the shapes of one row of each output."""
        return shapes[0][0]

    @abstractmethod
    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: tuple[int, int]
    ) -> None:
        """Queue the kernels that find the candidates of a batch."""

    @abstractmethod
    def _decode(self, outputs: Sequence[Array], size: tuple[int, int], confidence: float) -> Array:
        """Candidates in anchor order. It may leave out any that cannot exceed the confidence."""

    def candidates(
        self, outputs: Sequence[Array], size: tuple[int, int], confidence: float
    ) -> Array:
        """The kernels' twin for one row: `[n, 7]` of input corners, score, class and anchor."""
        with np.errstate(over="ignore", invalid="ignore"):
            found = self._decode(
                [np.asarray(item, np.float32) for item in outputs], size, confidence
            )
        known = (found[:, 5] >= 0) & (found[:, 5] < self.class_count)
        kept: Array = found[(found[:, 4] > confidence) & known & np.isfinite(found).all(axis=1)]
        return kept


def centred(
    centres: Array, sizes: Array, scores: Array, classes: Array, anchors: Array | None = None
) -> Array:
    """Candidates. Their anchors matter only where there are extra fields to look up."""
    anchors = np.zeros(len(scores)) if anchors is None else anchors
    table = np.column_stack([centres - sizes / 2, centres + sizes / 2, scores, classes, anchors])
    return table.astype(np.float32)


def box_scale(normalized: bool, size: tuple[int, int]) -> Array:
    """What to multiply x and y by for input pixels."""
    return np.array(size[::-1] if normalized else (1, 1), np.float32)


def sigmoid(logits: Array) -> Array:
    probabilities: Array = 1 / (1 + np.exp(-logits))
    return probabilities


def threshold_logit(confidence: float) -> float:
    """The inverse sigmoid, a little low so that rounding never costs a candidate."""
    if not 0 < confidence < 1:
        return math.inf if confidence else -math.inf
    return math.log(confidence / (1 - confidence)) - 1e-3


def grid_strides(size: tuple[int, int], cell_count: float) -> tuple[int, ...] | None:
    """The strides of the usual detection levels that have this many cells in all."""
    for strides in ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)):
        if sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in strides) == cell_count:
            return strides
    return None


def are_levels(shapes: Sequence[Shape], size: tuple[int, int]) -> bool:
    """Whether these outputs are grids at the usual strides, one for each."""
    grids = len(shapes) > 1 and all(len(shape) in (3, 4) for shape in shapes)
    return grids and bool(grid_strides(size, sum(shape[1] * shape[2] for shape in shapes)))
