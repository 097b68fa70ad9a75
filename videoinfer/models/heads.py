"""Output heads, which decode a detector's outputs into candidate boxes."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np

from ..devices.base import Array, Shape, Tensor
from ..devices.gpu import Argument, GpuStream, Kernel
from ..errors import ModelError
from .probe import (
    ProbeOutputs,
    ends_in_no_object,
    grid_strides,
    has_cell_offsets,
    is_rf_detr,
    logits_index,
    table_problem,
)
from .settings import HeightWidth, Settings

_THREADS = 128
IMAGENET = Settings(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
# In the order of `LabelType` in heads.cu.
_LABEL_TYPES = [np.dtype(name) for name in ("int64", "int32", "float32", "float16")]
_Output = TypeVar("_Output")


@dataclass(frozen=True)
class CandidateBuffers:
    """What the kernels of heads.cu read of a batch, and where they put its candidates."""

    stream: GpuStream
    rows: Tensor
    outputs: Sequence[Tensor]
    size: HeightWidth
    keys: Tensor
    candidates: Tensor
    selections: Tensor
    class_count: int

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
            self.selections,
            np.int32(self.class_count),
            np.int32(anchor_count),
            output,
            *arguments,
        )


class BoxHead(ABC):
    """Reads a detector's outputs. Each anchor gives at most one candidate, of its best class.

    Attributes:
        defaults: The preprocessing that models with this head are ordinarily trained with.
        uses: The settings that it reads, beyond those of every detector.
        implies: Settings that it does not read, each with the value that says what it does.
        normalized: Whether its boxes are in fractions of the input.
    """

    defaults = Settings()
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

    @property
    def key(self) -> Hashable:
        """Equal for heads that read outputs alike."""
        return type(self), repr(sorted(vars(self).items()))

    def misreading(self, probe: ProbeOutputs) -> str | None:
        """What in the outputs' values contradicts this head, and the fix."""
        return None

    def by_anchor(self, output: Array) -> Array:
        return output.T if self.fields_first else output

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        """From the shapes of one row of each output."""
        return shapes[0][0]

    @abstractmethod
    def launch(self, buffers: CandidateBuffers) -> None:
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
    """Candidates from centres and sizes. `anchors` matter only for looking up extra fields."""
    anchors = np.zeros(len(scores)) if anchors is None else anchors
    table = np.column_stack([centres - sizes / 2, centres + sizes / 2, scores, classes, anchors])
    return table.astype(np.float32)


def box_scale(normalized: bool, size: HeightWidth) -> Array:
    """What to multiply x and y by for input pixels."""
    return np.array(size[::-1] if normalized else (1, 1), np.float32)


def sigmoid(logits: Array) -> Array:
    probabilities: Array = 1 / (1 + np.exp(-logits))
    return probabilities


def softmax(logits: Array) -> Array:
    """Along the last axis."""
    probabilities: Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    return probabilities


def threshold_logit(confidence: float) -> float:
    """The inverse sigmoid, a little low so that rounding never costs a candidate."""
    if not 0 < confidence < 1:
        return math.inf if confidence else -math.inf
    return math.log(confidence / (1 - confidence)) - 1e-3


class YoloV8Head(BoxHead):
    """YOLOv8 and 11: `[4 + classes, anchors]` or its transpose, with boxes as centre and size."""

    has_objectness = False
    # Whether boxes are relative to their cells, as YOLOX's may be.
    has_offsets = False
    # Ultralytics gives corners to an NMS of its own.
    _has_corners = False

    def __init__(self, probe: ProbeOutputs) -> None:
        other_fields = 4 + self.has_objectness + probe.extra_fields
        output = probe.outputs[0]
        layout = f"[batch, {other_fields} + classes, anchors] or its transpose"
        probe.require(output.ndim == 2 and min(output.shape) > other_fields, layout)
        self._field_count = other_fields + len(probe.settings.names or ())
        if self._field_count not in output.shape:
            self._field_count = min(output.shape)
        if probe.notes.tail:
            self._field_count = len(output)
        self.fields_first = output.shape[0] == self._field_count
        self.class_count = self._field_count - other_fields
        self.normalized = probe.has_normalized(self.by_anchor(output)[:, :2])
        self._has_corners = bool((tail := probe.notes.tail) and tail.corners)

    def misreading(self, probe: ProbeOutputs) -> str | None:
        return table_problem(
            probe,
            self.by_anchor(probe.outputs[0]),
            needs_nms=self.needs_nms,
            score_count=self.class_count + self.has_objectness,
            has_objectness=self.has_objectness,
            boxes="offsets" if self.has_offsets else "corners" if self._has_corners else "centres",
        )

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return shapes[0][1 if self.fields_first else 0]

    def launch(self, buffers: CandidateBuffers) -> None:
        layout = self._field_count, bool(self.fields_first), self.has_objectness, self._has_corners
        scale = box_scale(self.normalized, buffers.size)
        buffers.launch("decode_centred", buffers.outputs[0], *map(np.int32, layout), *scale)

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        table, first_class = self.by_anchor(outputs[0]), 4 + self.has_objectness
        classes = slice(first_class, first_class + self.class_count)
        bound = table[:, 4] if self.has_objectness else table[:, classes].max(axis=1)
        anchors = np.flatnonzero(bound > confidence)
        table = table[anchors]
        scores = table[:, classes].max(axis=1) * (table[:, 4] if self.has_objectness else 1)
        first, second = np.split(table[:, :4] * np.tile(box_scale(self.normalized, size), 2), 2, 1)
        columns = first, second, scores, table[:, classes].argmax(axis=1), anchors
        return np.column_stack(columns).astype("f4") if self._has_corners else centred(*columns)


def _listed_class_count(probe: ProbeOutputs) -> int:
    if count := probe.notes.class_count or len(probe.settings.names or ()):
        return count
    raise ModelError("its output does not show how many classes it has. Set names.")


class NmsFreeHead(BoxHead):
    """YOLOv10, YOLO26 and exports with NMS: `[objects, 6]` of corners, score and class."""

    needs_nms = False
    has_centres = False
    fields_first = False

    def __init__(self, probe: ProbeOutputs) -> None:
        output = probe.outputs[0]
        width = 6 + probe.extra_fields
        probe.require(output.ndim == 2 and output.shape[1] == width, f"[batch, objects, {width}]")
        self.class_count = _listed_class_count(probe)
        self.normalized = probe.has_normalized(output[:, :4])
        self.has_centres |= probe.settings.task == "obb"

    def misreading(self, probe: ProbeOutputs) -> str | None:
        if self.has_centres:
            return table_problem(probe, probe.outputs[0], needs_nms=False)
        return table_problem(probe, probe.outputs[0], needs_nms=False, boxes="corners")

    def launch(self, buffers: CandidateBuffers) -> None:
        output, scale = buffers.outputs[0], box_scale(self.normalized, buffers.size)
        layout = np.int32(output.shape[2]), np.int32(self.has_centres)
        buffers.launch("decode_listed", output, *layout, *scale)

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        table, scale = outputs[0], box_scale(self.normalized, size)
        anchors = np.arange(len(table), dtype=np.float32)
        first, second = table[:, :2] * scale, table[:, 2:4] * scale
        columns = first, second, table[:, 4], table[:, 5].round(), anchors
        return centred(*columns) if self.has_centres else np.column_stack(columns)


class _LabelsBoxesScoresHead(BoxHead):
    """`[objects]` labels, `[objects, 4]` corners and `[objects]` scores, in any order."""

    needs_nms = False

    def __init__(self, probe: ProbeOutputs) -> None:
        layout = "labels and scores as [batch, objects], and boxes as [batch, objects, 4]"
        probe.require(listed := probe.listed, layout)
        self._places = list(listed or ())
        labels, boxes, scores = (probe.outputs[place] for place in self._places)
        probe.require(boxes.shape == (len(labels), 4) and scores.shape == labels.shape, layout)
        are_alike = boxes.dtype == scores.dtype and boxes.dtype in ("f2", "f4")
        are_alike &= labels.dtype in (*_LABEL_TYPES[:3], boxes.dtype)
        probe.require(are_alike, "boxes and scores of one type")
        self.class_count = _listed_class_count(probe)
        self.normalized = probe.has_normalized(boxes)

    def misreading(self, probe: ProbeOutputs) -> str | None:
        labels, boxes, scores = (probe.outputs[place] for place in self._places)
        if (labels % 1).any():
            return "its labels are not whole numbers. Correct the names of its outputs."
        if (last := labels[scores > 0].max(initial=0)) >= self.class_count:
            return (
                f"it gives the label {last:.0f}, but has {self.class_count} names. Correct names."
            )
        stated = probe.settings.normalized_boxes, probe.notes.normalized_boxes
        if stated == (None, None) and not boxes.any():
            return "it shows no box that tells pixels from fractions. Set normalized_boxes."
        if "detection_boxes" in probe.output_names:
            return "TensorFlow's boxes have y before x. Decode them with a head of your own."
        if (boxes[:, 2:] < boxes[:, :2]).any(axis=1).sum() > (scores > 0).sum() / 4 + 1:
            return "its boxes are not pairs of corners. Decode them with a head of your own."
        table = np.column_stack([boxes, scores])
        return table_problem(probe, table, needs_nms=True, boxes="corners")

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return shapes[self._places[0]][0]

    def launch(self, buffers: CandidateBuffers) -> None:
        labels, boxes, scores = (buffers.outputs[place] for place in self._places)
        label_type = np.int32(_LABEL_TYPES.index(labels.dtype))
        scale = box_scale(self.normalized, buffers.size)
        buffers.launch("decode_labels_boxes_scores", boxes, scores, labels, label_type, *scale)

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        labels, boxes, scores = (outputs[place] for place in self._places)
        corners = boxes * np.tile(box_scale(self.normalized, size), 2)
        return np.column_stack([corners, scores, labels, np.arange(len(labels), dtype=np.float32)])


def labels_boxes_scores_head(probe: ProbeOutputs) -> BoxHead:
    """torchvision's detectors, and the official exports of RT-DETR, D-FINE and DEIM."""
    # Masks and keypoints have been joined with them into one table.
    head = NmsFreeHead(probe) if probe.extra_fields else _LabelsBoxesScoresHead(probe)
    # A graph that selects its objects has its own threshold. The others list their best 300.
    confidence = 0.0 if probe.notes.has_threshold else 0.5
    head.defaults = Settings(confidence=confidence).over(_antialiased_stretch(probe))
    return head


def _antialiased_stretch(probe: ProbeOutputs) -> Settings:
    """The input of models that are trained with torchvision's transforms."""
    plain = Settings(resize="stretch", interpolation="pillow_bilinear")
    return plain.over(IMAGENET) if probe.notes.has_dino_backbone else plain


class YoloV5Head(YoloV8Head):
    """YOLOv5 and v7: `[anchors, 5 + classes]`, scored as objectness times class probability."""

    has_objectness = True


class YoloV5RawHead(BoxHead):
    """YOLOv5 and v7 without their decoding: one tensor of logits for each level.

    A level is `[priors * (5 + classes), rows, columns]`, or has the 5 + classes last.
    """

    uses = ("anchors",)
    implies = Settings(activation="sigmoid")

    def __init__(self, probe: ProbeOutputs) -> None:
        shapes, anchors = [output.shape for output in probe.outputs], probe.settings.anchors
        layout = "one [batch, anchors * (5 + classes), rows, columns] for each level of anchors"
        probe.require({len(shape) for shape in shapes} in ({3}, {4}), layout)
        if not anchors:
            raise ModelError(
                f"{probe.described}, which look like raw YOLOv5 or YOLOv7 levels. Set anchors: for "
                'each level, finest first, its [width, height] pairs in pixels, such as "anchors": '
                "[[[10, 13], [16, 30], [33, 23]], ...]"
            )
        self._prior_count = len(anchors[0])
        same_counts = self._prior_count and {len(level) for level in anchors} == {self._prior_count}
        probe.require(len(anchors) == len(shapes) and same_counts, layout)
        self._fields_first = len(shapes[0]) == 3
        depths = {math.prod(shape) / math.prod(shape[1:3]) / self._prior_count for shape in shapes}
        depth = depths.pop()
        probe.require(not depths and depth.is_integer() and depth > 5, layout)
        self.class_count = int(depth) - 5
        # Outputs come in any order; anchors are given finest first.
        grids = sorted((shape[1] for shape in shapes), reverse=True)
        self._priors = [np.array(anchors[grids.index(shape[1])], np.float32) for shape in shapes]

    def misreading(self, probe: ProbeOutputs) -> str | None:
        if all(level.min() >= 0 and level.max() <= 1 for level in probe.outputs):
            return "they hold probabilities, not logits. Export it without its last sigmoid."
        return None

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return self._prior_count * sum(shape[1] * shape[2] for shape in shapes)

    def launch(self, buffers: CandidateBuffers) -> None:
        first_anchor = 0
        for output, priors in zip(buffers.outputs, self._priors, strict=True):
            rows, columns = output.shape[2:4]
            buffers.launch(
                "decode_yolov5_raw",
                output,
                buffers.stream.device.constant(priors),
                np.int32(self._prior_count),
                np.int32(columns),
                np.int32(rows),
                np.float32(buffers.size[0] / rows),
                np.int32(first_anchor),
                np.int32(self._fields_first),
                threads=self._prior_count * rows * columns,
            )
            first_anchor += self._prior_count * rows * columns

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        levels = []
        for logits, priors in zip(outputs, self._priors, strict=True):
            rows, columns = logits.shape[1:3]
            if self._fields_first:
                logits = logits.reshape(self._prior_count, -1, rows, columns).transpose(0, 2, 3, 1)
            prior, row, column = np.nonzero(logits[..., 4] > threshold_logit(confidence))
            logits = logits[prior, row, column]
            box = 2 * sigmoid(logits[:, :4])
            centres = (box[:, :2] - 0.5 + np.column_stack([column, row])) * (size[0] / rows)
            sizes = box[:, 2:] ** 2 * priors[prior]
            scores = sigmoid(logits[:, 4]) * sigmoid(logits[:, 5:].max(axis=1))
            levels.append(centred(centres, sizes, scores, logits[:, 5:].argmax(axis=1)))
        return np.concatenate(levels)


@functools.cache
def _cells(size: HeightWidth, strides: tuple[int, ...]) -> Array:
    """The column, row and stride of each cell."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((-(-size[0] // stride), -(-size[1] // stride))).reshape(2, -1)
        levels.append(np.column_stack([columns, rows, np.full(len(rows), stride)]))
    return np.concatenate(levels).astype(np.float32)


class YoloxHead(YoloV5Head):
    """YOLOX: `[cells, 5 + classes]`, with boxes relative to their cells or already decoded."""

    defaults = Settings(resize="letterbox_top_left", channels="bgr", scale=1.0)

    def __init__(self, probe: ProbeOutputs) -> None:
        shape = probe.outputs[0].shape
        strides = grid_strides(probe.size, shape[0]) if len(shape) == 2 else None
        probe.require(strides and shape[1] > 5, "[batch, grid cells, 5 + classes]")
        self.class_count = shape[1] - 5
        self._field_count = shape[1]
        self.has_offsets = has_cell_offsets(probe)
        self._strides = strides if self.has_offsets else None
        if self.has_offsets:
            self.uses = ()

    def launch(self, buffers: CandidateBuffers) -> None:
        if self._strides is None:
            super().launch(buffers)
        else:
            cells = buffers.stream.device.constant(_cells(buffers.size, self._strides))
            buffers.launch("decode_yolox", buffers.outputs[0], cells)

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        if self._strides is None:
            return super()._decode(outputs, size, confidence)
        likely = outputs[0][:, 4] > confidence
        table, cells = outputs[0][likely], _cells(size, self._strides)[likely]
        centres = (table[:, :2] + cells[:, :2]) * cells[:, 2:]
        sizes = np.exp(table[:, 2:4]) * cells[:, 2:]
        scores = table[:, 4] * table[:, 5:].max(axis=1)
        return centred(centres, sizes, scores, table[:, 5:].argmax(axis=1))


class _QueryHead(BoxHead):
    """Reads `[queries, logits]`, and `[queries, 4]` boxes as centre and size in fractions."""

    uses = ()
    needs_nms = False

    def __init__(self, probe: ProbeOutputs) -> None:
        index = logits_index(probe)
        probe.require(index is not None, "[batch, queries, logits] and [batch, queries, 4]")
        self._logits_index = index or 0
        self._logit_count: int = probe.outputs[self._logits_index].shape[1]
        probe.require(probe.outputs[0].dtype == probe.outputs[1].dtype, "outputs of one type")

    def _logits_and_boxes(self, outputs: Sequence[_Output]) -> tuple[_Output, _Output]:
        return outputs[self._logits_index], outputs[1 - self._logits_index]


class DetrHead(_QueryHead):
    """DETR and YOLOS: a softmax over each query's logits, of which the last is "no object"."""

    # Its scores crowd towards 1, so YOLO's threshold would let guesses through.
    defaults = Settings(resize="stretch", confidence=0.7).over(IMAGENET)
    implies = Settings(normalized_boxes=True, activation="softmax")

    def __init__(self, probe: ProbeOutputs) -> None:
        super().__init__(probe)
        probe.require(self._logit_count > 1, 'a logit for each class and one for "no object"')
        self.class_count = self._logit_count - 1

    def misreading(self, probe: ProbeOutputs) -> str | None:
        logits = probe.outputs[self._logits_index]
        if not probe.settings.names and (logits.argmax(axis=1) < self.class_count).all():
            return (
                'the last logit does not mean "no object". Set head to sigmoid_detr, or names if '
                "it does."
            )
        return None

    def launch(self, buffers: CandidateBuffers) -> None:
        logits, boxes = self._logits_and_boxes(buffers.outputs)
        buffers.launch("decode_detr", logits, boxes, *box_scale(True, buffers.size))

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        logits, boxes = self._logits_and_boxes(outputs)
        best = logits[:, :-1].max(axis=1, keepdims=True)
        scores, scale = 1 / np.exp(logits - best).sum(axis=1), box_scale(True, size)
        return centred(boxes[:, :2] * scale, boxes[:, 2:] * scale, scores, logits[:, :-1].argmax(1))


class SigmoidDetrHead(_QueryHead):
    """RT-DETR, D-FINE and RF-DETR: a sigmoid of each logit, so a query may give several objects.

    Each pair of a query and a class counts as an anchor.
    """

    defaults = Settings(resize="stretch", confidence=0.5)
    implies = Settings(normalized_boxes=True, activation="sigmoid")

    def __init__(self, probe: ProbeOutputs) -> None:
        super().__init__(probe)
        self.class_count = self._logit_count
        if not is_rf_detr(probe):
            self.defaults = self.defaults.over(_antialiased_stretch(probe))
        else:
            self.defaults = self.defaults.over(IMAGENET)
            # It has a spare logit, which training only ever pushes down. That is the last in the
            # versions that write metadata, but may be the first in older ones.
            has_spare = len(probe.settings.names or ()) == self._logit_count - 1 > 0
            self.class_count -= has_spare and "rfdetr_inference" in probe.metadata

    def misreading(self, probe: ProbeOutputs) -> str | None:
        logits = probe.outputs[self._logits_index]
        if logits.min() >= 0 and logits.max() <= 1 and logits.any():
            return "they hold probabilities, not logits. Export it without its last sigmoid."
        if not probe.settings.names and not is_rf_detr(probe) and ends_in_no_object(logits):
            return (
                "the last class would be found all over a blank image. Set head to detr if its "
                'logit means "no object", and otherwise names.'
            )
        return None

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return shapes[0][0] * self._logit_count

    def launch(self, buffers: CandidateBuffers) -> None:
        logits, boxes = self._logits_and_boxes(buffers.outputs)
        scale = box_scale(True, buffers.size)
        buffers.launch("decode_sigmoid_detr", logits, boxes, np.int32(self._logit_count), *scale)

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        logits, boxes = self._logits_and_boxes(outputs)
        anchors = np.flatnonzero(logits > threshold_logit(confidence))
        queries, classes = np.divmod(anchors, self._logit_count)
        centres, sizes = np.split(boxes[queries] * np.tile(box_scale(True, size), 2), 2, 1)
        return centred(centres, sizes, sigmoid(logits[queries, classes]), classes, anchors)


class _RtDetrScoresHead(YoloV8Head):
    """RT-DETR's older exports: `[queries, 4 + classes]`."""

    defaults = Settings(resize="stretch")
    needs_nms = False


class _RtDetrListHead(NmsFreeHead):
    """RT-DETR's newer exports: `[objects, 6]`, ending in a score and a class."""

    defaults = Settings(resize="stretch")
    has_centres = True


def rtdetr_head(probe: ProbeOutputs) -> BoxHead:
    """Ultralytics' RT-DETR, in either of its layouts."""
    # With two classes both layouts are six wide, but only one ends in whole numbers.
    output = probe.outputs[0]
    listed = output.ndim == 2 and output.shape[1] == 6 and not (output[:, 5] % 1).any()
    return _RtDetrListHead(probe) if listed else _RtDetrScoresHead(probe)
