"""Detection: threshold, NMS and the way back to the frame.

Both the GPU and the CPU give a table for each row of a batch, as kernels/common.cuh describes. Its
first line has the number of objects and whether any were left out, and each further line an object.
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name

import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Kernel
from ...engines.detections import Tail
from ...results import plain_objects
from ...util.boxes import greedy_nms
from ..heads import BoxHead, CandidateBuffers
from ..preprocess import RoiTable
from ..probe import ProbeOutputs, recognise_head
from ..settings import HEADS, HeightWidth, Settings
from .base import (
    BatchObjects,
    Collect,
    GpuBatch,
    Selection,
    SharedTask,
    Task,
    class_names,
    require_floats,
    task_class,
    wanted_classes,
)

log = logging.getLogger(__name__)

DEFAULT_MAX_OBJECTS = 300
# The columns of a table's line: corners, score, class and anchor.
_COLUMNS = 7
# No pair of boxes overlaps by this much, whatever the rounding.
_NO_SUPPRESSION = 2.0
# For comparing engines: fp16 moves a score by a hundredth and a box by a pixel, INT8 by more.
_STRONGEST, _SCORE_SLACK, _BOX_SLACK = 10, 0.2, 0.05


def nms_iou(settings: Settings) -> float:
    return 0.45 if settings.nms_iou is None else settings.nms_iou


@functools.lru_cache(maxsize=256)
def _name_array(names: tuple[str, ...]) -> Array:
    """Models with the same names share one array, so that `is` can compare them."""
    return np.array(names, object)


class Nms:
    """Selects objects from candidates, by label and NMS, for any model that finds boxes.

    In place of a graph's `tail`, it first keeps what that kept, and then what the settings leave
    of those. So the results do not depend on whether a tail could be cut off.

    Attributes:
        max_objects: The length of a table.
        user_limit: The setting `max_objects`, which is that length too unless there is a tail.
        wanted: For each class, whether it goes into the tables.
        warns_of_limit: Whether the next frame with more objects than `user_limit` is logged.
    """

    def __init__(
        self, settings: Settings, names: Sequence[str], *, needs_nms: bool, tail: Tail | None = None
    ) -> None:
        self.name = settings.name or ""
        self.confidence = 0.25 if settings.confidence is None else settings.confidence
        self.agnostic = bool(settings.agnostic_nms)
        self.suppresses = bool(needs_nms or self.agnostic or tail)
        self.iou_limit = nms_iou(settings) if self.suppresses else _NO_SUPPRESSION
        self.max_objects = self.user_limit = settings.max_objects or DEFAULT_MAX_OBJECTS
        self.wanted = self._user_classes = wanted_classes(names, settings.labels)
        self.replaces_tail = tail is not None
        if tail:
            self.confidence = max(self.confidence, tail.confidence)
            self.agnostic |= tail.agnostic and settings.agnostic_nms is None
            self.iou_limit = tail.iou_limit if settings.nms_iou is None else settings.nms_iou
            self.max_objects, self.wanted = tail.limit, np.ones_like(self.wanted)
        self._names = _name_array(tuple(names))
        self.warns_of_limit = True

    @property
    def selection(self) -> Selection:
        return Selection(self.wanted, self.confidence, self.iou_limit, self.agnostic)

    def tables(self, rows: RoiTable, candidates: Sequence[Array]) -> Array:
        """The CPU reference of kernels/select.cu."""
        tables = np.zeros((len(rows), 1 + self.max_objects, _COLUMNS), np.float32)
        for table, row, found in zip(tables, rows, candidates, strict=True):
            found = found[self.wanted[found[:, 5].astype(int)] > 0]
            kept = greedy_nms(found, self.iou_limit, self.max_objects + 1, agnostic=self.agnostic)
            count = min(len(kept), self.max_objects)
            table[0, :2] = count, len(kept) > count
            lines = table[1 : 1 + count]
            lines[:, : found.shape[1]] = found[kept[:count]]
            corners = lines[:, :4].reshape(-1, 2) * row["to_frame"][0] + row["to_frame"][1]
            lines[:, :4] = corners.clip(row["region"][:2], row["region"][2:]).reshape(-1, 4)
        return tables

    def _warn_of_limit(self) -> None:
        if self.warns_of_limit:
            self.warns_of_limit = False
            log.warning(
                "%s found more than %d objects in a frame and kept the best. Raise max_objects.",
                self.name,
                self.user_limit,
            )

    def found(
        self, tables: Array, by_row: Sequence["Nms"] = ()
    ) -> tuple[BatchObjects, tuple[Array, ...]]:
        """The tables' objects, and each one's row and line.

        `by_row` has each row's `Nms`, for a batch of several models.
        """
        counts = tables[:, 0, 0].astype(int)
        lines, overflows = tables[:, 1 : 1 + counts.max()], tables[:, 0, 1]
        real = np.arange(lines.shape[1]) < counts[:, None]
        if self.replaces_tail:
            real, overflows = _narrowed(real, lines[..., 5], by_row or [self])
        for row in overflows.nonzero()[0].tolist():
            (by_row[row] if by_row else self)._warn_of_limit()
        # A box that lay wholly in the padding has been clipped to nothing.
        real &= (lines[..., 2] > lines[..., 0]) & (lines[..., 3] > lines[..., 1])
        places = real.nonzero()
        objects = plain_objects(lines[places], self._names, self.name)
        if by_row.count(self) < len(by_row):
            objects.models = np.array([nms.name for nms in by_row], object)[places[0]]
            if any(nms._names is not self._names for nms in by_row):
                objects.labels = np.stack([nms._names for nms in by_row])[
                    places[0], objects.class_id
                ]
        return BatchObjects(objects, real.sum(axis=1)), places


def _narrowed(real: Array, classes: Array, by_row: Sequence[Nms]) -> tuple[Array, Array]:
    """Which lines each row's labels and limit leave, and whether the limit has left any out."""
    wanted = np.stack([nms._user_classes for nms in by_row])
    real = real & (np.take_along_axis(wanted, np.where(real, classes, 0).astype(int), 1) > 0)
    fits = real.cumsum(axis=1) <= np.array([[nms.user_limit] for nms in by_row])
    return real & fits, np.count_nonzero(real & ~fits, axis=1)


class DetectTask(SharedTask):
    """Finds boxes: its head decodes candidates, and `Nms` selects among them."""

    finds_objects = True
    uses: tuple[str, ...] = ("head", "names", "confidence", "labels", "max_objects", "agnostic_nms")

    @classmethod
    def for_outputs(cls, probe: ProbeOutputs) -> type[Task]:
        """This is the task of a model that sets none, so it may turn out to be RTMPose."""
        settings, names = probe.settings, set(probe.output_names)
        if settings.task == "detect" and not settings.head and names == {"simcc_x", "simcc_y"}:
            return task_class(Settings(task="pose", head="simcc"))
        return cls

    def __init__(self, probe: ProbeOutputs) -> None:
        name, tail = probe.settings.head or recognise_head(probe), probe.notes.tail
        if tail and name == "yolo_nms_free":
            # That is the layout of the file, whose tail has been cut off.
            name = "yolov8"
        probe = replace(probe, settings=Settings(head=name).over(probe.settings))
        if name != "labels_boxes_scores":
            require_floats(probe, probe.outputs[:1])
        self.head: BoxHead = resolve_name(HEADS[name])(probe)
        carries_extras = self.head.fields_first is not None
        probe.require(carries_extras or not probe.extra_fields, "the task 'detect'")
        self.settings = probe.settings.over(self.head.defaults).over(Settings(resize="letterbox"))
        self.names = class_names(self.settings, self.head.class_count)
        self.nms = Nms(self.settings, self.names, needs_nms=self.head.needs_nms, tail=tail)
        self.uses += self.head.uses + ("nms_iou",) * self.nms.suppresses
        self.implies = self.implies.over(self.head.implies)
        self.key = self.head.key, self.nms.max_objects, self.nms.replaces_tail
        self.selection = self.nms.selection

    def misreading(self, probe: ProbeOutputs) -> str | None:
        return self.head.misreading(probe)

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        _, tables = self._launch_tables(batch, selections)
        return lambda _, tasks: found_by(tasks, tables)[0]

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> BatchObjects:
        return self.nms.found(self._read_tables(rows, outputs, size))[0]

    def _launch_candidates(self, batch: GpuBatch, selections: Tensor) -> CandidateBuffers:
        stream, count = batch.stream, len(batch.rows)
        anchors = self.head.anchor_count([output.shape[1:] for output in batch.outputs])
        buffers = CandidateBuffers(
            stream,
            batch.table,
            batch.outputs,
            batch.size,
            keys=stream.scratch("keys", (count, anchors), np.uint64),
            candidates=stream.scratch("candidates", (count, anchors, 6), np.float32),
            selections=selections,
            class_count=self.head.class_count,
        )
        self.head.launch(buffers)
        return buffers

    def _launch_tables(self, batch: GpuBatch, selections: Tensor) -> tuple[Tensor, Array]:
        stream, nms, buffers = batch.stream, self.nms, self._launch_candidates(batch, selections)
        count, anchors = buffers.keys.shape
        tables, staged = batch.result("tables", (count, 1 + nms.max_objects, _COLUMNS), "f4")
        stream.launch(
            Kernel("select", "select_objects"),
            (count,),
            (256,),
            batch.table,
            buffers.keys,
            buffers.candidates,
            selections,
            np.int32(anchors),
            np.int32(nms.max_objects),
            tables,
        )
        stream.download(tables, staged, "results")
        return tables, staged

    def _read_tables(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> Array:
        candidates = [
            self.head.candidates([item[row] for item in outputs], size, self.nms.confidence)
            for row in range(len(rows))
        ]
        return self.nms.tables(rows, candidates)

    def disagreement(
        self, found: Sequence[Array], expected: Sequence[Array], size: HeightWidth
    ) -> str | None:
        """Compares candidates, since a top-k in the model may order its tensors differently.

        They need not be confident, so this also tests a model that knows nothing in the image.
        """
        ours, theirs = (self.head.candidates(outputs, size, 0.0) for outputs in (found, expected))
        lost, invented = _unmatched(theirs, ours, max(size)), _unmatched(ours, theirs, max(size))
        if max(lost, invented) <= _STRONGEST // 3:
            return None
        return f"of the {_STRONGEST} strongest boxes it loses {lost} and invents {invented}"


def found_by(tasks: Sequence[DetectTask], tables: Array) -> tuple[BatchObjects, tuple[Array, ...]]:
    """`Nms.found` for the first tables, each with its task."""
    return tasks[0].nms.found(tables[: len(tasks)], [task.nms for task in tasks])


def _unmatched(candidates: Array, others: Array, side: int) -> int:
    """How many of the strongest candidates have no match among the others."""
    count = 0
    for candidate in candidates[np.argsort(-candidates[:, 4])[:_STRONGEST]]:
        if candidate[4] < 1e-6:  # fp16 may round such a score to nothing.
            break
        gaps = np.abs(others - candidate)
        slack = max(_BOX_SLACK * (candidate[2:4] - candidate[:2]).max(), side / 100)
        alike = (gaps[:, :4].max(axis=1) <= slack) & (gaps[:, 4] <= _SCORE_SLACK)
        # Among weak scores, noise decides the class.
        count += not (alike & ((gaps[:, 5] == 0) | (candidate[4] < 0.5))).any()
    return count
