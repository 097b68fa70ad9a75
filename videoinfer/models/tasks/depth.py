"""Monocular depth: the range and median of each map, and the map itself."""

import logging
from collections.abc import Sequence

import numpy as np

from ...depth_map import DepthMap, rounded
from ...devices.base import Array, Tensor
from ...devices.gpu import Kernel
from ...results import Objects, Prediction
from ..preprocess import RoiTable
from ..probe import ProbeOutputs
from ..settings import HeightWidth, Settings
from .base import Collect, GpuBatch, RowPredictions, SharedTask, require_floats
from .maps import MapLayout, content_cells, seen_window

log = logging.getLogger(__name__)

_THREADS = 512
# Without `maps`, only so many values along a side leave the GPU.
_COARSE_SIDE = 192
# Where an object's depth is sampled, in shares of its box from the centre. The corners of a box
# are mostly background, so without a mask only its middle half counts.
_LATTICE = (np.mgrid[:16, :16].reshape(2, -1).T - 7.5) / 16
_MIDDLE = (np.abs(_LATTICE) < 0.25).all(axis=1)


class DepthTask(SharedTask):
    """Answers with what kind of depth a `[rows, columns]` map holds, its summary, and the map."""

    uses = ("depth_kind", "maps")
    needs_normalization = True
    # A multiple of both the patches of Depth Anything and the strides of convolutional models.
    default_size = (448, 448)

    def __init__(self, probe: ProbeOutputs) -> None:
        output, layout = probe.outputs[0], MapLayout.of(probe.outputs[0].shape, probe.size)
        probe.require(layout and layout.channels == 1, "one map of [batch, rows, columns]")
        require_floats(probe, [output])
        assert layout
        self._layout = layout
        self.settings = settings = probe.settings.over(Settings(resize="stretch"))
        self.kind: str = settings.depth_kind or "unknown"
        self.key = bool(settings.maps)
        if not settings.depth_kind:
            log.warning(
                "%s does not say what its depths mean, so their kind is 'unknown'. Set depth_kind "
                "to metric, inverse (as for Depth Anything and MiDaS) or relative.",
                settings.name,
            )

    def _step(self, sides: HeightWidth) -> int:
        """The stride with which a map of this size is subsampled."""
        return 1 if self.settings.maps else min(-(-max(sides) // _COARSE_SIDE), *sides)

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        stream, maps, count, size = batch.stream, batch.outputs[0], len(batch.rows), batch.size
        height, width = sides = self._layout.sides(maps.shape[1:])
        step = self._step(sides)
        lines, columns = (len(range(step // 2, side, step)) for side in sides)
        summaries, staged_summaries = batch.result("depth summaries", (count, 3), np.float32)
        thinned, staged = batch.result("depths", (count, lines, columns), np.float32)
        stream.launch(
            Kernel("depth", "summarize_depth", half=batch.half),
            (count,),
            (_THREADS,),
            batch.table,
            maps,
            *map(np.int32, (width, height, size[1], size[0])),
            summaries,
        )
        stream.launch(
            Kernel("depth", "thin_depth", half=batch.half),
            (-(-lines * columns // _THREADS), count),
            (_THREADS,),
            maps,
            *map(np.int32, (width, height, step, columns, lines)),
            thinned,
        )
        stream.download(summaries, staged_summaries, "results")
        stream.download(thinned, staged, "results")
        return lambda rows, tasks: [
            task._answer(*row, sides, size)
            for task, *row in zip(tasks, rows, staged_summaries.tolist(), staged, strict=False)
        ]

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> RowPredictions:
        answers: RowPredictions = []
        for row, output in zip(rows, outputs[0], strict=False):
            [depths] = self._layout.planar(output)
            values, step = depths[content_cells(row, depths.shape, size)], self._step(depths.shape)
            values, summary = values[np.isfinite(values)].astype(np.float32, copy=False), [1, 0, 0]
            if len(values):
                middle = (len(values) - 1) // 2
                summary = [values.min(), np.partition(values, middle)[middle], values.max()]
            thinned = depths[step // 2 :: step, step // 2 :: step]
            answers.append(self._answer(row, summary, thinned, depths.shape, size))
        return answers

    def _answer(
        self,
        row: np.void,
        summary: Sequence[float],
        thinned: Array,
        sides: HeightWidth,
        size: HeightWidth,
    ) -> Prediction | None:
        low, median, high = map(rounded, summary)
        if low > high:
            return None
        step, kept, edges = self._step(sides), [], []
        scales, origins = row["to_frame"][:, ::-1].tolist()
        for axis, cells in enumerate(content_cells(row, sides, size)):
            first, end = (-((step // 2 - edge) // step) for edge in (cells.start, cells.stop))
            first = min(first, thinned.shape[axis] - 1)
            end = max(end, first + 1)
            kept.append(slice(first, end))
            # Each value that is kept lies in the middle of the `step` cells that it stands for.
            shift, scale = step // 2 + (1 - step) / 2, size[axis] / sides[axis] * scales[axis]
            edges.append([(edge * step + shift) * scale + origins[axis] for edge in (first, end)])
        (y0, y1), (x0, x1) = edges
        width, height = row["frame_size"].tolist()
        place = (x0, y0, x1, y1), seen_window(row), (height, width)
        depths = DepthMap(thinned[tuple(kept)].astype(np.float32), *place, bool(self.settings.maps))
        return {"kind": self.kind, "min": low, "median": median, "max": high, "map": depths}


def depths_of(objects: Objects, answer: Prediction | None) -> list[Prediction | None]:
    """Each object's median depth, from the answer for its frame."""
    if answer is None:
        return [None] * len(objects)
    near, far = objects.xyxy[:, None, :2], objects.xyxy[:, None, 2:]
    points = (near + far) / 2 + (far - near) * _LATTICE
    if objects.obb is not None:
        obb = objects.obb[:, None]
        offsets = (obb[..., 2:4] * _LATTICE) @ [1, 1j] * np.exp(1j * obb[..., 4])
        turned = obb[..., :2] + np.dstack([offsets.real, offsets.imag])
        points = np.where(np.isnan(turned), points, turned)
    counted = np.tile(_MIDDLE, (len(objects), 1))
    for row, mask in enumerate(() if objects.masks is None else objects.masks):
        if mask and (inside := mask._covers(points[row])).any():
            counted[row] = inside
    samples = answer["map"].at(points)
    counted &= np.isfinite(samples)
    counts, ordered = counted.sum(axis=1), np.sort(np.where(counted, samples, np.inf))
    medians = ordered[np.arange(len(objects)), (counts - 1) // 2]
    return [
        {"kind": answer["kind"], "median": rounded(median)} if count else None
        for median, count in zip(medians.tolist(), counts.tolist(), strict=True)
    ]
