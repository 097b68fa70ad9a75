"""Top-down pose: the keypoints of the one subject of each crop, from heat maps or SimCC."""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal, get_args

import msgspec
import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Kernel
from ...errors import ModelError, SettingsError
from ...results import Objects
from ..heads import IMAGENET
from ..preprocess import RoiTable
from ..probe import ProbeOutputs, are_levels
from ..settings import HeightWidth, Settings
from .base import BatchObjects, Collect, GpuBatch, SharedTask, Task, require_floats
from .maps import MapLayout

log = logging.getLogger(__name__)

Refinement = Literal["none", "quarter", "dark"]
_THREADS = 128
# Every model of MMPose's is trained with these, and a box fills 1 / 1.25 of its crop.
_TRAINING = Settings(resize="affine", crop_fraction=0.8, fill=0).over(IMAGENET)
# The numbers of keypoints in COCO, Halpe and COCO-WholeBody.
_HUMAN_COUNTS = 17, 26, 133
# The Gaussian with which transformers smooths a heat map for DARK.
_BLUR_RADIUS, _BLUR_SIGMA = 5, 0.8


def recognise(probe: ProbeOutputs) -> type[Task] | None:
    """The task that outputs of a pose model show, unless they are a detector's."""
    shapes = [output.shape for output in probe.outputs]
    if len(shapes[0]) == 3 and MapLayout.of(shapes[0], probe.size):
        return None if are_levels(shapes, probe.size) else HeatmapTask
    return SimccTask if _simcc_order(probe) else None


def _simcc_order(probe: ProbeOutputs) -> tuple[int, int] | None:
    """Which outputs are for x and for y: their lengths are in the ratio of the input's sides."""
    shapes, (height, width) = [output.shape for output in probe.outputs], probe.size
    if list(map(len, shapes)) != [2, 2] or shapes[0][0] != shapes[1][0]:
        return None
    is_y_first = [name[-1:].lower() for name in probe.output_names] == ["y", "x"]
    for x, y in [(1, 0)] if is_y_first else [(0, 1), (1, 0)]:
        if shapes[x][1] >= width and shapes[x][1] * height == shapes[y][1] * width:
            return x, y
    return None


class TopDownTask(SharedTask):
    """Gives one object for each row: its region, with keypoints, and their mean as its score.

    Keypoints number pixels by their centres, as the libraries' do.
    """

    finds_objects = True
    uses = ("head", "names", "keypoint_shape", "confidence")
    default_size = (256, 192)

    def _describe(self, probe: ProbeOutputs, count: int, defaults: Settings) -> None:
        given = probe.settings
        if given.task not in ("pose", "detect"):
            raise SettingsError(f"head {given.head!r} is for task 'pose', not {given.task!r}")
        if given.keypoint_shape and given.keypoint_shape[0] != count:
            raise ModelError(
                f"keypoint_shape has {given.keypoint_shape[0]} keypoints, but {probe.described}"
            )
        if given.names and len(given.names) != 1:
            raise SettingsError("names is the one class that a top-down model finds keypoints of")
        settings = given.over(defaults).over(_TRAINING)
        if not (settings.resize or "").startswith("affine"):
            settings = msgspec.structs.replace(settings, crop_fraction=given.crop_fraction)
        self.settings = msgspec.structs.replace(settings, task="pose", keypoint_shape=(count, 3))
        self.names = given.names or ("person" if count in _HUMAN_COUNTS else "object",)
        self.confidence = -math.inf if given.confidence is None else given.confidence

    @abstractmethod
    def _queue_points(self, batch: GpuBatch) -> list[Array]:
        """Queue the search for peaks, and give the host memory that they will be in."""

    @abstractmethod
    def _read_points(self, outputs: Sequence[Array], count: int) -> list[Array]:
        """The same on the CPU, for so many rows."""

    @abstractmethod
    def _in_input(
        self, peaks: list[Array], shapes: list[Sequence[int]], size: HeightWidth
    ) -> Array:
        """A new `[rows, keypoints, 3]` of x and y in the input, and score."""

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        peaks, size = self._queue_points(batch), batch.size
        shapes: list[Sequence[int]] = [output.shape[1:] for output in batch.outputs]
        return lambda rows, tasks: _objects(
            rows, tasks[0]._in_input([own[: len(rows)] for own in peaks], shapes, size), tasks
        )

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> BatchObjects:
        peaks = self._read_points(outputs, len(rows))
        points = self._in_input(peaks, [output.shape[1:] for output in outputs], size)
        return _objects(rows, points, [self] * len(rows))


def _objects(rows: RoiTable, points: Array, tasks: Sequence[TopDownTask]) -> BatchObjects:
    to_frame = rows["to_frame"][:, None]
    points[..., :2] = (points[..., :2] + 0.5) * to_frame[:, :, 0] + to_frame[:, :, 1] - 0.5
    scores = points[..., 2].mean(axis=1).clip(0, 1)
    is_kept = scores > [task.confidence for task in tasks]
    labels = np.array([task.names[0] for task in tasks], object)
    models = np.array([task.settings.name for task in tasks], object)
    classes = np.zeros(len(rows), np.int32)
    objects = Objects(rows["region"], scores, classes, labels, models, keypoints=points)
    return BatchObjects(objects[is_kept], is_kept.astype(np.int64))


class HeatmapTask(TopDownTask):
    """Reads `[keypoints, rows, columns]`, as ViTPose and HRNet give."""

    def __init__(self, probe: ProbeOutputs) -> None:
        output, layout = probe.outputs[0], MapLayout.of(probe.outputs[0].shape, probe.size)
        fits = layout and output.ndim == 3 and min(layout.sides(output.shape)) > 1
        probe.require(fits, "heat maps of [batch, keypoints, rows, columns]")
        require_floats(probe, [output])
        assert layout
        self._layout = layout
        self._describe(probe, layout.channels, Settings(head="heatmap", resize="affine_udp"))
        self._is_udp = self.key = self.settings.resize == "affine_udp"
        self._refinement: Refinement = "dark" if self._is_udp else "quarter"
        if not probe.settings.resize:
            log.warning(
                "%s is taken as trained with UDP, like ViTPose. Set resize to affine_udp if it "
                "was, and to affine if not, like the original HRNet.",
                self.settings.name,
            )

    def _queue_points(self, batch: GpuBatch) -> list[Array]:
        sides = self._layout.sides(batch.outputs[0].shape[1:])
        return [_queue_peaks(batch, 0, self._layout, sides, self._refinement)]

    def _read_points(self, outputs: Sequence[Array], count: int) -> list[Array]:
        maps = map(self._layout.planar, outputs[0][:count])
        return [np.array([_peaks(own, self._refinement) for own in maps])]

    def _in_input(
        self, peaks: list[Array], shapes: list[Sequence[int]], size: HeightWidth
    ) -> Array:
        # With UDP the last cell lies on the last pixel.
        cells = np.subtract(self._layout.sides(tuple(shapes[0])), self._is_udp)
        down, across = np.subtract(size, self._is_udp) / cells
        return peaks[0] * np.array([across, down, 1], np.float32)


class SimccTask(TopDownTask):
    """Reads `[keypoints, bins]` for x and for y, as RTMPose gives. A score is the lesser peak."""

    def __init__(self, probe: ProbeOutputs) -> None:
        order = _simcc_order(probe)
        probe.require(order, "[batch, keypoints, bins] for the input's width, and for its height")
        require_floats(probe, probe.outputs)
        assert order
        self._order = self.key = order
        self._describe(probe, len(probe.outputs[0]), Settings(head="simcc"))

    def _queue_points(self, batch: GpuBatch) -> list[Array]:
        layout = MapLayout(batch.outputs[0].shape[1], False)
        sides = [(1, output.shape[2]) for output in batch.outputs]
        return [_queue_peaks(batch, index, layout, sides[index], "none") for index in self._order]

    def _read_points(self, outputs: Sequence[Array], count: int) -> list[Array]:
        vectors = (outputs[index][:count, :, None] for index in self._order)
        return [np.array([_peaks(own, "none") for own in rows]) for rows in vectors]

    def _in_input(
        self, peaks: list[Array], shapes: list[Sequence[int]], size: HeightWidth
    ) -> Array:
        (x, y), scale = peaks, size[1] / shapes[self._order[0]][1]
        return np.dstack([x[..., 0] * scale, y[..., 0] * scale, np.minimum(x[..., 2], y[..., 2])])


def _queue_peaks(
    batch: GpuBatch, index: int, layout: MapLayout, sides: HeightWidth, refinement: Refinement
) -> Array:
    count, (height, width) = layout.channels, sides
    peaks, staged = batch.result(f"peaks {index}", (len(batch.rows), count, 3), np.float32)
    batch.stream.launch(
        Kernel("top_down", "find_peaks", half=batch.half),
        (count, len(batch.rows)),
        (_THREADS,),
        batch.outputs[index],
        *map(np.int32, (count, width, height, layout.channels_last)),
        np.int32(get_args(Refinement).index(refinement)),
        peaks,
    )
    batch.stream.download(peaks, staged, "results")
    return staged


def _peaks(maps: Array, refinement: Refinement) -> Array:
    """The x and y in cells, and the value, of the peak of each of `[count, rows, columns]`."""
    count, height, width = maps.shape
    y, x = np.divmod(maps.reshape(count, -1).argmax(axis=1), width)
    peaks = np.column_stack([x, y, maps[np.arange(count), y, x]]).astype(np.float32)
    if refinement == "none":
        return peaks
    # The three rows and columns around each peak, repeating the edge.
    ys, xs = (np.clip(at[:, None] + (-1, 0, 1), 0, n - 1) for at, n in ((y, height), (x, width)))
    maps = maps.astype(np.float32, copy=False)
    if refinement == "quarter":
        near = maps[np.arange(count)[:, None, None], ys[:, :, None], xs[:, None]]
        rises = np.column_stack([near[:, 1, 2] - near[:, 1, 0], near[:, 2, 1] - near[:, 0, 1]])
        is_inner = (x > 1) & (x < width - 1) & (y > 1) & (y < height - 1)
        peaks[:, :2] += np.sign(rises) * is_inner[:, None] / 4
    else:
        moved = peaks[:, :2] + _dark_step(maps, ys, xs)
        peaks[:, :2] = np.clip(moved, -1, (width, height))
    return peaks


def _dark_step(maps: Array, ys: Array, xs: Array) -> Array:
    """One step of Newton's method on the logarithm of each map's blur (Zhang et al., 2020)."""
    offsets = np.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1)
    weights = np.exp(-(offsets**2) / (2 * _BLUR_SIGMA**2))
    weights /= weights.sum()

    def mirrored(places: Array, length: int) -> Array:
        taps = (places[..., None] + offsets) % (2 * length)
        return np.asarray(np.minimum(taps, 2 * length - 1 - taps))

    rows, columns = mirrored(ys, maps.shape[1]), mirrored(xs, maps.shape[2])
    own = np.arange(len(maps)).reshape(-1, 1, 1, 1, 1)
    windows = maps[own, rows[:, :, None, :, None], columns[:, None, :, None, :]]
    near = np.log(np.clip(windows @ weights @ weights, 0.001, 50))
    near = (near - near[:, 1:2, 1:2]).transpose(1, 2, 0)
    dx, dy = (near[1, 2] - near[1, 0]) / 2, (near[2, 1] - near[0, 1]) / 2
    xx, yy = near[1, 2] + near[1, 0], near[2, 1] + near[0, 1]
    xy = (near[2, 2] + near[0, 0] - xx - yy) / 2
    determinant = xx * yy - xy * xy
    determinant[~(np.abs(determinant) > 1e-12)] = np.inf
    return np.asarray(
        np.column_stack([xy * dy - yy * dx, xy * dx - xx * dy]) / determinant[:, None]
    )
