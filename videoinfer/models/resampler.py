"""Pictures to model input: the fused kernel on a GPU, and its OpenCV twin on the CPU."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..devices.base import Tensor
from ..devices.gpu import GpuStream, Kernel
from ..frames import HostPicture
from .deinterlacing import deinterlaced
from .roi_table import kernel_for
from .settings import Settings
from .tone_mapping import tone_mapped

_BLOCK = (32, 8)
_FILTER_RADII = {"pillow_bilinear": 1, "pillow_bicubic": 2}


class PreprocessKernel:
    """Input is `(pixel * scale - mean) / std`, with mean and std in the model's channel order."""

    def __init__(self, settings: Settings, *, focus: bool) -> None:
        std = np.array(settings.std or (1, 1, 1))
        gain, offset = (
            (settings.scale or 1 / 255) / std,
            -np.array(settings.mean or (0, 0, 0)) / std,
        )
        self._gains = np.array([gain, offset], np.float32)
        self._fill = 114.0 if settings.fill is None else settings.fill
        self._bgr = settings.channels == "bgr"
        self._focus = focus
        self._filter_radius = _FILTER_RADII.get(settings.interpolation or "", 0)

    @property
    def recipe(self) -> object:
        """All that decides the input's values, apart from the geometry."""
        return self._gains.tolist(), self._fill, self._bgr, self._filter_radius

    def launch(self, stream: GpuStream, rows: Tensor, images: Tensor) -> None:
        """Queue the kernel that fills the first images from the table of rows."""
        height, width = (side * (1 + self._focus) for side in images.shape[2:])
        stream.launch(
            kernel_for(rows, Kernel("preprocess", "preprocess", half=images.dtype == np.float16)),
            (-(-width // _BLOCK[0]), -(-height // _BLOCK[1]), rows.shape[0]),
            _BLOCK,
            rows,
            images,
            stream.device.constant(self._gains),
            np.int32(width),
            np.int32(height),
            np.float32(self._fill),
            np.int32(self._bgr),
            np.int32(self._focus),
            np.int32(self._filter_radius),
        )

    def fill(self, picture: HostPicture, row: np.void, image: np.ndarray[Any, Any]) -> None:
        """Write one row of the input on the CPU."""
        x0, y0, x1, y1 = row["content"].tolist()
        height, width = (side * (1 + self._focus) for side in image.shape[1:])
        planar = np.empty((3, height, width), image.dtype) if self._focus else image
        levels = rgb_levels(picture, row, self._filter_radius)
        for channel, level in enumerate(levels[:: -1 if self._bgr else 1]):
            gain, offset = self._gains[:, channel]
            if (x1 - x0, y1 - y0) != (width, height):
                planar[channel] = self._fill * gain + offset
            level *= gain
            np.add(level, offset, out=planar[channel, y0:y1, x0:x1], casting="same_kind")
        if self._focus:
            blocks = planar.reshape(3, height // 2, 2, width // 2, 2)
            image[...] = blocks.transpose(4, 2, 0, 1, 3).reshape(image.shape)


def rgb_levels(picture: HostPicture, row: np.void, filter_radius: int = 0) -> NDArray[np.float32]:
    """`[3, rows, columns]` of RGB in 0-255, for the row's content."""
    format = picture.format
    # Resampling first and converting the few pixels that are left is what the kernel does too.
    stored = [
        component
        for index in range(len(picture.planes))
        for component in (
            _antialiased(picture, row, index, filter_radius)
            if filter_radius and not format.is_oblique
            else _bilinear(picture, row, index)
        )
    ]
    levels = np.empty((3, *stored[0].shape), np.float32)
    for level, mix in zip(levels, format.to_rgb, strict=True):
        cv2.addWeighted(stored[0], mix[0], stored[1], mix[1], mix[3], dst=level)
        cv2.scaleAdd(stored[2], mix[2], level, dst=level)
        np.clip(level, 0, 255, out=level)
    if format.hdr:
        levels = tone_mapped(levels, format.hdr)
    if format.is_oblique:
        x0, y0, x1, y1 = row["content"].tolist()
        x, y = np.arange(x0, x1) + 0.5, np.arange(y0, y1)[:, None] + 0.5
        bounds = row["stored_bounds"].reshape(2, 2).T
        for (a, b, shift), (near, far) in zip(row["to_stored"], bounds, strict=True):
            position = a * x + b * y + shift
            levels *= (position >= near) & (position <= far)
    return levels


def bounded_plane(picture: HostPicture, row: np.void, index: int) -> tuple[NDArray[Any], int, int]:
    """The part of a plane that the row may read, deinterlaced, and its first column and row."""
    format = picture.format
    shift_x, shift_y = format.layout.chroma_shift if index else (0, 0)
    x0, y0, x1, y1 = row["stored_bounds"].tolist()
    left, top, bottom = x0 >> shift_x, y0 >> shift_y, ((y1 - 1) >> shift_y) + 1
    columns = picture.planes[index][:, left : ((x1 - 1) >> shift_x) + 1]
    if not format.is_interlaced:
        return columns[top:bottom], left, top
    rows = format.plane_shapes()[index][0]
    return deinterlaced(columns[:rows], top, bottom), left, top


def _bilinear(picture: HostPicture, row: np.void, index: int) -> list[Any]:
    """The components of one plane at each content pixel, as float32."""
    shift_x, shift_y = picture.format.layout.chroma_shift if index else (0, 0)
    plane, left, top = bounded_plane(picture, row, index)

    # OpenCV counts from the centre of the first pixel, and we from its corner.
    x0, y0, x1, y1 = row["content"].tolist()
    from_content = np.array([[1, 0, x0 + 0.5], [0, 1, y0 + 0.5], [0, 0, 1]])
    warp = np.diag([0.5**shift_x, 0.5**shift_y]) @ row["to_stored"] @ from_content
    warp[:, 2] -= left + 0.5, top + 0.5
    return [
        cv2.warpAffine(
            plane[..., component].astype(np.float32),
            warp,
            (x1 - x0, y1 - y0),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        for component in range(plane.shape[2])
    ]


def _antialiased(picture: HostPicture, row: np.void, index: int, radius: int) -> list[Any]:
    """The same with Pillow's filters, as a matrix of weights for each stored axis."""
    shifts = picture.format.layout.chroma_shift if index else (0, 0)
    warp, content, bounds = row["to_stored"], row["content"], row["stored_bounds"]
    turned = int(abs(warp[0, 1]) > abs(warp[0, 0]))
    plane, *corner = bounded_plane(picture, row, index)
    weights, pixels = [], []
    for axis in range(2):
        step = warp[axis, axis ^ turned]
        centres = (np.arange(*content[axis ^ turned :: 2]) + 0.5) * step + warp[axis, 2]
        stored = np.arange(*bounds[axis::2])
        d = np.abs(stored + 0.5 - centres[:, None]).astype(np.float32) / max(abs(step), 1)
        cubic = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (((d - 5) * d + 8) * d - 4))
        taps = np.where(d < radius, 1 - d if radius == 1 else cubic, 0)
        weights.append(taps / taps.sum(axis=1, keepdims=True))
        pixels.append((stored >> shifts[axis]) - corner[axis])
    plane = plane.take(pixels[1], axis=0).take(pixels[0], axis=1)
    results = [
        weights[1] @ plane[..., component].astype(np.float32) @ weights[0].T
        for component in range(plane.shape[2])
    ]
    return [np.ascontiguousarray(result.T if turned else result) for result in results]
