"""DBNet, which is PaddleOCR's detector: from a map of probabilities to a box for each line of text.

It is trained to mark the core of each line. So the smallest box around each blob of the map is
scored by the map's mean within it, and then widened again ("unclipped"). The constants are those of
RapidOCR, which publishes these models as ONNX.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Kernel
from ...errors import ModelError
from ...util.oriented import along_text, enclosing
from ..preprocess import RoiTable
from ..probe import ProbeOutputs, are_scores
from ..settings import HeightWidth, Settings
from .base import BatchObjects, Collect, GpuBatch, SharedTask, class_names, require_floats
from .detect import Nms
from .oriented import LINE, filled, oriented_objects, table_of
from .text import with_centred_pixels

_DEFAULTS = Settings(names=("text",), resize="letterbox", channels="bgr", confidence=0.5)
_THRESHOLD, _UNCLIP_RATIO = 0.3, 1.6
# A blob must be this many pixels wide, between the centres of its outermost.
_MIN_SIDE = 3
# So that rounding does not decide about a box of just that width.
_MIN_BOX_SIDE = _MIN_SIDE - 0.001
# A box's score takes in the pixels that its edges pass through.
_MARGIN = 0.45
# There is room for a blob in so many pixels: the smallest square one, and a gap on two sides.
_PIXELS_PER_BLOB = (_MIN_SIDE + 2) ** 2
_THREADS, _FITTING_BLOCKS = 128, 64


class DbnetTask(SharedTask):
    """Finds lines of text, as oriented boxes whose width runs along the line."""

    finds_objects = True
    uses = ("head", "names", "confidence", "max_objects")
    default_size = (1280, 1280)

    def __init__(self, probe: ProbeOutputs) -> None:
        if probe.settings.task not in ("detect", "obb"):
            raise ModelError(f"head 'dbnet' is for the task 'obb', not {probe.settings.task!r}")
        shapes = probe.size, (1, *probe.size)
        probe.require(probe.outputs[0].shape in shapes, "[batch, 1, height, width] of its input")
        require_floats(probe, probe.outputs[:1])
        self.settings = (
            Settings(task="obb").over(with_centred_pixels(probe.settings)).over(_DEFAULTS)
        )
        self.names = class_names(self.settings, 1)
        self.nms = Nms(self.settings, self.names, needs_nms=False)
        self.key, self.selection = self.nms.max_objects, self.nms.selection

    def misreading(self, probe: ProbeOutputs) -> str | None:
        if not are_scores(probe.outputs[0]):
            return "its map is not from 0 to 1. If it holds logits, export it with its sigmoid."
        return None

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        stream, maps, count, table = batch.stream, batch.outputs[0], len(batch.rows), batch.table
        height, width = batch.size
        capacity, max_objects = -(-height * width // _PIXELS_PER_BLOB), self.nms.max_objects
        neighbours = stream.scratch("neighbours", (count, height, width), np.uint8)
        keys = stream.scratch("keys", (count, capacity), np.uint64)
        lines = stream.scratch("candidates", (count, capacity, LINE), np.float32)
        tables, staged = batch.result("tables", (count, 1 + max_objects, LINE), np.float32)

        def launch(function: str, threads: int, *arguments: Tensor | float) -> None:
            typed = [
                np.int32(x) if isinstance(x, int) else np.float32(x) if isinstance(x, float) else x
                for x in arguments
            ]
            kernel = Kernel("dbnet", function, half=batch.half)
            stream.launch(kernel, (-(-threads // _THREADS), count), (_THREADS,), table, *typed)

        launch("mark_neighbours", height * width, maps, width, height, _THRESHOLD, neighbours)
        launch("find_blobs", height * width, neighbours, width, height, _MIN_SIDE, capacity, keys)
        launch(
            "fit_blobs",
            _FITTING_BLOCKS * _THREADS,
            *(selections, maps, neighbours, width, height, _MIN_BOX_SIDE, _MARGIN),
            *(capacity, _FITTING_BLOCKS, keys, lines),
        )
        launch("list_blobs", capacity, keys, lines, capacity, max_objects, tables)
        stream.download(tables, staged, "results")
        return lambda rows, tasks: _text_lines(staged, rows, [task.nms for task in tasks])

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> BatchObjects:
        maps = outputs[0][: len(rows)].reshape(-1, *size)
        tables = np.stack(list(map(self._table, maps, rows["content"].tolist())))
        return _text_lines(tables, rows, [self.nms] * len(rows))

    def _table(self, whole: Array, content: Sequence[int]) -> Array:
        """The CPU reference of kernels/dbnet.cu."""
        left, top, right, bottom = content
        scores = whole[top:bottom, left:right].astype(np.float32)
        # Dilating moves a blob by half a pixel, so that a pixel's number serves as its position.
        blobs = cv2.dilate((scores > _THRESHOLD).view(np.uint8), np.ones((2, 2), np.uint8))
        outlines, nesting = cv2.findContours(blobs, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        found = []
        for index, outline in enumerate(outlines):
            is_hole = nesting[0, index, 3] >= 0
            if is_hole or min(cv2.boundingRect(outline)[2:]) <= _MIN_SIDE:
                continue
            (x, y), sides, degrees = cv2.minAreaRect(outline)
            score = _mean_within(scores, np.array([x, y, *sides, angle := math.radians(degrees)]))
            if score > self.nms.confidence and min(sides) >= _MIN_BOX_SIDE:
                # Ties go to the blob that begins first.
                rank = -score, *outline[0, 0, ::-1].tolist()
                found.append((rank, [x + left, y + top, *sides, score, 0, angle]))
        lines = np.reshape([line for _, line in sorted(found)], (-1, LINE))
        return table_of(lines, self.nms.max_objects)

    def disagreement(
        self, found: Sequence[Array], expected: Sequence[Array], size: HeightWidth
    ) -> str | None:
        """The map of a picture without text is nearly empty, and its faint marks are unsteady."""
        share = (np.abs(found[0].astype(np.float32) - expected[0]) > _THRESHOLD).mean()
        return f"{share:.0%} of its map is off" if share > 0.01 else None


def _mean_within(scores: Array, box: Array) -> np.float32:
    box[2:4] += 2 * _MARGIN
    left, top, right, bottom = np.maximum(enclosing(box), 0).astype(int).tolist()
    window = scores[top : bottom + 1, left : right + 1]
    x = np.arange(window.shape[1]) + (left - box[0])
    y = np.arange(window.shape[0])[:, None] + (top - box[1])
    cos, sin = math.cos(box[4]), math.sin(box[4])
    inside = (abs(x * cos + y * sin) <= box[2] / 2) & (abs(y * cos - x * sin) <= box[3] / 2)
    return np.float32(window[inside].mean(dtype=float))


def _text_lines(tables: Array, rows: RoiTable, by_row: Sequence[Nms]) -> BatchObjects:
    tables = filled(tables, len(rows))
    sides = tables[:, 1:, 2:4]
    # Each edge moves outwards by the ratio, times the area over the perimeter.
    sides += (_UNCLIP_RATIO * sides.prod(axis=2) / np.maximum(sides.sum(axis=2), 1))[..., None]
    found = oriented_objects(tables, rows, by_row)
    assert found.objects.obb is not None
    found.objects.obb = along_text(found.objects.obb)
    return found
