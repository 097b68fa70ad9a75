"""What every output head does, and the two layouts that several families of detectors share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ...devices.base import Array, Shape, Tensor
from ...devices.gpu import Argument, GpuStream, Kernel
from ...errors import ModelError
from ..probe import ProbeOutputs, table_problem
from ..settings import HeightWidth, Settings

_THREADS = 128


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
        uses: The settings that it reads, beyond those of every detector.
        implies: Settings that it does not read, each with the value that says what it does.
    """

    defaults: ClassVar[Settings] = Settings()
    uses: tuple[str, ...] = ("normalized_boxes",)
    implies: ClassVar[Settings] = Settings()
    needs_nms: bool = True
    class_count: int
    # Only heads that can carry extra fields set this: whether each field's anchors lie together.
    fields_first: bool | None = None
    normalized = False

    @abstractmethod
    def __init__(self, probe: ProbeOutputs) -> None:
        """Raises ModelError if the outputs do not have this head's layout."""

    def misreading(self, probe: ProbeOutputs) -> str | None:
        """What in the outputs' values contradicts this head, and the fix."""
        return None

    def by_anchor(self, output: Array) -> Array:
        return output.T if self.fields_first else output

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        """From the shapes of one row of each output."""
        return shapes[0][0]

    @abstractmethod
    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: HeightWidth
    ) -> None:
        """Queue the kernels that find the candidates of a batch."""

    @abstractmethod
    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        """Candidates in anchor order. It may leave out any that cannot exceed the confidence."""

    def candidates(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        """The kernels' CPU reference for one row: `[n, 7]` of corners, score, class and anchor."""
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


def box_scale(normalized: bool, size: HeightWidth) -> Array:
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


class CentredHead(BoxHead):
    """YOLOv8 and 11: `[4 + classes, anchors]` or its transpose, with boxes as centre and size."""

    has_objectness = False
    # Whether boxes are relative to their cells, as YOLOX's may be.
    has_offsets = False

    def __init__(self, probe: ProbeOutputs) -> None:
        other_fields = 4 + self.has_objectness + probe.extra_fields
        output = probe.outputs[0]
        layout = f"[batch, {other_fields} + classes, anchors] or its transpose"
        probe.require(output.ndim == 2 and min(output.shape) > other_fields, layout)
        self._field_count = other_fields + len(probe.settings.names or ())
        if self._field_count not in output.shape:
            self._field_count = min(output.shape)
        self.fields_first = output.shape[0] == self._field_count
        self.class_count = self._field_count - other_fields
        self.normalized = probe.has_normalized(self.by_anchor(output)[:, :2])

    def misreading(self, probe: ProbeOutputs) -> str | None:
        return table_problem(
            probe,
            self.by_anchor(probe.outputs[0]),
            needs_nms=self.needs_nms,
            score_count=self.class_count + self.has_objectness,
            has_objectness=self.has_objectness,
            boxes="offsets" if self.has_offsets else "centres",
        )

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return shapes[0][1 if self.fields_first else 0]

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: HeightWidth
    ) -> None:
        layout = map(np.int32, (self._field_count, bool(self.fields_first), self.has_objectness))
        buffers.launch("decode_centred", outputs[0], *layout, *box_scale(self.normalized, size))

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        table, first_class = self.by_anchor(outputs[0]), 4 + self.has_objectness
        classes = slice(first_class, first_class + self.class_count)
        bound = table[:, 4] if self.has_objectness else table[:, classes].max(axis=1)
        anchors = np.flatnonzero(bound > confidence)
        table = table[anchors]
        scores = table[:, classes].max(axis=1) * (table[:, 4] if self.has_objectness else 1)
        centres, sizes = np.split(table[:, :4] * np.tile(box_scale(self.normalized, size), 2), 2, 1)
        return centred(centres, sizes, scores, table[:, classes].argmax(axis=1), anchors)


class ListedHead(BoxHead):
    """YOLOv10, YOLO26 and exports with NMS: `[objects, 6]` of corners, score and class."""

    needs_nms = False
    has_centres = False
    fields_first = False

    def __init__(self, probe: ProbeOutputs) -> None:
        output = probe.outputs[0]
        width = 6 + probe.extra_fields
        probe.require(output.ndim == 2 and output.shape[1] == width, f"[batch, objects, {width}]")
        if not probe.settings.names:
            raise ModelError("its output does not show how many classes it has. Set names.")
        self.class_count = len(probe.settings.names)
        self.normalized = probe.has_normalized(output[:, :4])

    def misreading(self, probe: ProbeOutputs) -> str | None:
        if self.has_centres:
            return table_problem(probe, probe.outputs[0], needs_nms=False)
        return table_problem(probe, probe.outputs[0], needs_nms=False, boxes="corners")

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: HeightWidth
    ) -> None:
        scale = box_scale(self.normalized, size)
        layout = np.int32(outputs[0].shape[2]), np.int32(self.has_centres)
        buffers.launch("decode_listed", outputs[0], *layout, *scale)

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        table, scale = outputs[0], box_scale(self.normalized, size)
        anchors = np.arange(len(table), dtype=np.float32)
        columns = (
            table[:, :2] * scale,
            table[:, 2:4] * scale,
            table[:, 4],
            table[:, 5].round(),
            anchors,
        )
        return centred(*columns) if self.has_centres else np.column_stack(columns)
