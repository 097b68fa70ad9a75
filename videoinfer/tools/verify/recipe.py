"""What was done to a frame before the model saw it, in words to compare with training code."""

from dataclasses import dataclass
from itertools import product
from typing import Any, Self, get_args

import numpy as np

from ...frames import DEEP_GREY, ColourStandard, PictureFormat, yuv_to_rgb
from ...models.loaded import ModelInfo
from ...models.preprocess import RoiTable, frame_roi, is_affine
from ...models.settings import HeightWidth
from ...models.tasks.detect import DetectTask

_FILTERS = {
    "bilinear": "no antialiasing, as cv2.resize with INTER_LINEAR",
    "pillow_bilinear": "antialiased, as Pillow's BILINEAR",
    "pillow_bicubic": "antialiased, as Pillow's BICUBIC",
}
# By the signs of the matrix from shown to stored positions, row by row.
_ORIENTATIONS = {
    (1, 0, 0, 1): "upright as stored",
    (0, 1, -1, 0): "turned a quarter clockwise",
    (-1, 0, 0, -1): "turned by half",
    (0, -1, 1, 0): "turned a quarter anticlockwise",
    (-1, 0, 0, 1): "mirrored left to right",
    (1, 0, 0, -1): "mirrored top to bottom",
    (0, 1, 1, 0): "turned a quarter clockwise, then mirrored left to right",
    (0, -1, -1, 0): "turned a quarter anticlockwise, then mirrored left to right",
}


@dataclass(frozen=True)
class FrameRoi:
    """Where a whole frame goes in the model's input, as one row."""

    rows: RoiTable
    size: HeightWidth

    @classmethod
    def of(cls, format: PictureFormat, info: ModelInfo) -> Self:
        size = info.sizes.fitting(format.width, format.height)
        return cls(frame_roi(format, size, info.settings), size)

    @property
    def step(self) -> float:
        """The size of one of the input's pixels in the frame."""
        return float(self.rows["to_frame"][0, 0].max())


def recipe(info: ModelInfo, format: PictureFormat) -> dict[str, str]:
    """Each step in its order, by the name of its setting where it has one."""
    settings, task, at = info.settings, info.task, FrameRoi.of(format, info)
    (height, width), interpolation = at.size, settings.interpolation or "bilinear"
    scale, hdr, layout = settings.scale or 1 / 255, format.hdr, info.sizes.layout
    mapped = f", tone-mapped from {hdr.transfer.upper()} in {hdr.primaries} to SDR" if hdr else ""
    steps = {
        "colour": _colour(format) + mapped,
        "orientation": _orientation(format) + ", deinterlaced" * format.is_interlaced,
        "size": f"{width} wide, {height} high" + ", folded by Focus" * info.sizes.focus,
        "resize": f"{settings.resize}: {_resize(info, format, at)}",
        "interpolation": f"{interpolation}: {_FILTERS[interpolation]}",
        "channels": info.preprocess.colours + ", last" * layout.channels_last,
        "scale": "1/255" if np.isclose(scale, 1 / 255) else f"{scale:g}",
        "mean": ", ".join(f"{value:g}" for value in settings.mean or (0, 0, 0)),
        "std": ", ".join(f"{value:g}" for value in settings.std or (1, 1, 1)),
        "input": "(pixel * scale - mean) / std, with pixels from 0 to 255"
        + ", rounded to uint8" * layout.is_uint8,
        "task": str(settings.task),
    }
    if isinstance(task, DetectTask):
        nms = f"nms_iou {task.nms.iou_limit:g}" if task.nms.suppresses else "no NMS"
        nms += " across classes" * task.nms.agnostic
        steps["task"] += f": head {settings.head}, confidence {task.nms.confidence:g}, {nms}"
    elif settings.activation:
        steps["task"] += f": activation {settings.activation}"
    return steps


def _colour(format: PictureFormat) -> str:
    if np.array_equal(format.to_rgb, np.eye(3, 4)):
        return "RGB from the decoder"
    if format.layout == DEEP_GREY:
        gain, offset = format.to_rgb[0, ::3]
        black, white = abs(offset / gain), (255 - offset) / gain
        return f"grey, with {black:.0f} as black and {white:.0f} as white"
    for standard, full, bits in product(get_args(ColourStandard), (False, True), range(8, 17)):
        if np.allclose(format.to_rgb, yuv_to_rgb(standard, full_range=full, bits=bits)):
            return f"YUV to RGB by {standard}, {'full' if full else 'limited'} range, {bits} bits"
    return f"to RGB by the matrix {format.to_rgb.round(4).tolist()}"


def _orientation(format: PictureFormat) -> str:
    (width, height), matrix = format.stored_size, format.to_stored[:2, :2]
    signs: Any = tuple(np.sign(matrix.round(6)).astype(int).ravel().tolist())
    aspect = 1 / np.hypot(*matrix[0])
    widened = "" if np.isclose(aspect, 1) else f", with pixels {aspect:.3g} times as wide as high"
    shown, stored = f"{format.width}x{format.height}", f"{width}x{height}"
    orientation = _ORIENTATIONS.get(signs, "turned or sheared by its display matrix")
    cropped = f", cropped to {format.window}" * (format.window != (0, 0, width, height))
    as_stored = "" if shown == stored else f" (stored as {stored}{cropped}{widened})"
    return f"{shown}, {orientation}{as_stored}"


def _resize(info: ModelInfo, format: PictureFormat, at: FrameRoi) -> str:
    (x0, y0, x1, y1), (step, origin) = at.rows["content"][0], at.rows["to_frame"][0]
    width, height = np.rint(np.array([format.width, format.height]) / step).astype(int)
    if is_affine(info.settings):
        fill = info.preprocess.fill_level
        return f"to {width}x{height}, about the centre, and padded with {fill:g}"
    if (width, height) == at.size[::-1]:
        return f"to {width}x{height}"
    if (width, height) == (x1 - x0, y1 - y0):
        fill = info.preprocess.fill_level
        return f"to {width}x{height}, placed at x {x0}, y {y0}, and padded with {fill:g}"
    left, top = np.rint(origin / step).astype(int)
    return f"to {width}x{height}, and cut from x {left}, y {top}"
