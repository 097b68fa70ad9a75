"""Converts pictures, on their own device, to JPEGs, RGB arrays and the motion gate's grid."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from ..devices.base import CopyKind, Device
from ..devices.gpu import GpuDevice, GpuStream, Kernel
from ..frames import DEEP_GREY, DevicePicture, HostPicture, Picture, PictureFormat
from . import preprocess
from .picture_effects import tone_mapped
from .settings import Settings

_PLAIN = Settings(resize="stretch", channels="bgr", scale=1.0)
_SMOOTH = Settings(interpolation="pillow_bilinear").over(_PLAIN)
_FITTED = Settings(resize="letterbox_top_left").over(_SMOOTH)
_THUMBNAILS = preprocess.PreprocessKernel(_FITTED, preprocess.InputLayout(3, True, True))
_THUMBNAILS_AT_ONCE = 16
_QUALITY = 80
_BLOCK = (32, 8)
_CELLS_PER_SIDE = 96
# Smaller cells would not average a codec's noise away.
_MIN_CELL_PIXELS = 8


def grid_of(format: PictureFormat) -> tuple[int, int]:
    """Rows and columns of cells over the picture as it is stored, without what is cropped."""
    left, top, right, bottom = format.window
    width, height = right - left, bottom - top
    side = max(_MIN_CELL_PIXELS, max(width, height) / _CELLS_PER_SIDE)
    return math.ceil(height / side), math.ceil(width / side)


def fitted_size(format: PictureFormat, width: int) -> tuple[int, int]:
    """Height and width: no larger than the picture, and no higher than twice `width`."""
    scale = min(1, width / format.width, 2 * width / format.height)
    return max(1, round(format.height * scale)), max(1, round(format.width * scale))


class FrameConverter:
    """Converts pictures on their device. Thread-safe: on a GPU, threads share one stream."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._stream: GpuStream | None = None
        self._idle_streams: list[GpuStream] = []
        on_gpu = isinstance(device, GpuDevice)
        self._kernel = preprocess.PreprocessKernel(_SMOOTH if on_gpu else _PLAIN)

    def jpeg(
        self, picture: Picture, width: int, edit: Callable[[NDArray[Any]], None] | None = None
    ) -> bytes:
        """`edit` may change the scaled BGR pixels before they are encoded."""
        size = fitted_size(picture.format, width)
        if isinstance(picture, HostPicture):
            bgr = self._on_cpu(picture, size)
        else:
            bgr = self._on_gpu(picture, size)
        if edit:
            edit(bgr)
        return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes()

    def rgb(
        self, picture: Picture, kind: CopyKind, region: NDArray[Any] | None = None
    ) -> NDArray[np.uint8]:
        """The upright pixels of the frame, or of a `[1, 4]` region, counted as a copy of `kind`."""
        region = preprocess.whole_frame(picture.format) if region is None else region
        width, height = (int(side) for side in region[0, 2:] - region[0, :2])
        rows = preprocess.letterbox(picture.format, region, (height, width), _PLAIN)
        if isinstance(picture, HostPicture):
            return _interleaved(preprocess.rgb_levels(picture, rows[0]))
        size = height * width * 3
        # The stream remembers a view for each shape, and crops come in every shape.
        room = (1 << size.bit_length(),)
        with self.device.activate(), (stream := self._gpu_stream()).lock:
            pixels = stream.scratch("rgb", room, np.uint8)
            staged = stream.pinned("rgb", room, np.uint8)[:size]
            grid, table = _blocks(width, height, 1), preprocess.upload_rows(stream, [picture], rows)
            sides = np.int32(width), np.int32(height)
            kernel = preprocess.kernel_for(table, Kernel("pictures", "rgb_bytes"))
            stream.launch(kernel, grid, _BLOCK, table, pixels, *sides)
            try:
                stream.download(pixels, staged, kind)
            finally:
                # Even if the copy is forbidden, the kernel is still reading the picture.
                stream.wait()
            return staged.reshape(height, width, 3).copy()

    def thumbnails(
        self, crops: Sequence[tuple[Picture, NDArray[Any]]], side: int
    ) -> list[NDArray[np.uint8]]:
        """For `[1, 4]` regions of pictures, BGR arrays whose longer side is `side`."""
        size, pictures = (side, side), [picture for picture, _ in crops]
        rows = preprocess.join_rows(
            [preprocess.letterbox(own.format, region, size, _FITTED) for own, region in crops]
        )
        squares = np.empty((len(crops), side, side, 3), np.uint8)
        if isinstance(self.device, GpuDevice):
            self._fill_on_gpu(cast(list[DevicePicture], pictures), rows, squares)
        else:
            for picture, row, square in zip(pictures, rows, squares, strict=True):
                _THUMBNAILS.fill(cast(HostPicture, picture), row, square)
        ends = rows["content"][:, 2:].tolist()
        return [square[:y, :x] for square, (x, y) in zip(squares, ends, strict=True)]

    def _fill_on_gpu(
        self, pictures: list[DevicePicture], rows: preprocess.RoiTable, squares: NDArray[np.uint8]
    ) -> None:
        """On a stream of its own: every open file comes here, and a busy GPU answers slowly."""
        with self.device.activate():
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = cast(GpuStream, self.device.stream())
            for start in range(0, len(rows), _THUMBNAILS_AT_ONCE):
                part = slice(start, start + _THUMBNAILS_AT_ONCE)
                shape = _THUMBNAILS_AT_ONCE, *squares.shape[1:]
                pixels = stream.scratch("thumbnails", shape, np.uint8)
                staged = stream.pinned("thumbnails", shape, np.uint8)[: len(rows[part])]
                table = preprocess.upload_rows(stream, pictures[part], rows[part])
                _THUMBNAILS.launch(stream, table, pixels)
                stream.download(pixels, staged, "results")
                stream.wait()
                squares[part] = staged
            self._idle_streams.append(stream)

    def cells(self, pictures: Sequence[Picture]) -> NDArray[np.float32]:
        """For pictures of one format, the mean level from 0 to 255 in each cell of `grid_of`."""
        format = pictures[0].format
        (lines, columns), (left, top, right, bottom) = grid_of(format), format.window
        xs = np.arange(columns + 1) * (right - left) // columns
        ys = top + np.arange(lines + 1) * (bottom - top) // lines
        # Luma, or of RGB, green.
        component = int(format.layout.planes == (3,))
        if isinstance(pictures[0], HostPicture):
            on_host = cast(list[HostPicture], pictures)
            planes = [p.planes[0][:, left:right, component] for p in on_host]
            bands = [[p[a:b].sum(0, np.uint32) for a, b in pairwise(ys.tolist())] for p in planes]
            sums = np.add.reduceat(np.array(bands), xs[:-1], axis=2)
        else:
            sums = self._cell_sums(cast(list[DevicePicture], pictures), (lines, columns), component)
        gains = format.to_rgb[1, component] / np.outer(np.diff(ys), np.diff(xs))
        levels = np.asarray(sums * gains, np.float32)
        if format.hdr or format.layout == DEEP_GREY:
            return _as_shown(levels, format, component)
        return levels

    def _cell_sums(
        self, pictures: list[DevicePicture], grid: tuple[int, int], component: int
    ) -> NDArray[Any]:
        (lines, columns), shape = grid, (len(pictures), *grid)
        rows = preprocess.join_rows(
            [preprocess.frame_roi(pictures[0].format, grid, _PLAIN)] * len(pictures)
        )
        with self.device.activate(), (stream := self._gpu_stream()).lock:
            sums, staged = stream.scratch("sums", shape, "u4"), stream.pinned("sums", shape, "u4")
            stream.launch(
                Kernel("pictures", "cell_sums"),
                _blocks(columns, lines, len(pictures)),
                _BLOCK,
                preprocess.upload_rows(stream, pictures, rows),
                sums,
                *map(np.int32, (columns, lines, component)),
            )
            stream.download(sums, staged, "results")
            stream.wait()
            return staged.copy()

    def _gpu_stream(self) -> GpuStream:
        assert isinstance(self.device, GpuDevice)
        stream = self._stream = self._stream or self.device.stream()
        return stream

    def _on_cpu(self, picture: HostPicture, size: tuple[int, int]) -> NDArray[Any]:
        # The smoothing filter is slow on a CPU. Four samples for each pixel come close.
        height, width = size
        factor = 2 if picture.format.width > 3 * width else 1
        planes = np.empty((3, height * factor, width * factor), np.float32)
        [row] = preprocess.frame_roi(picture.format, (height * factor, width * factor), _PLAIN)
        self._kernel.fill(picture, row, planes)
        return cv2.resize(_interleaved(planes), (width, height), interpolation=cv2.INTER_AREA)

    def _on_gpu(self, picture: DevicePicture, size: tuple[int, int]) -> NDArray[Any]:
        shape = (1, 3, *size)
        with self.device.activate(), (stream := self._gpu_stream()).lock:
            scaled = stream.scratch("snapshot", shape, np.float32)
            planes = stream.pinned("snapshot", shape, np.float32)
            table = preprocess.upload_rows(
                stream, [picture], preprocess.frame_roi(picture.format, size, _PLAIN)
            )
            self._kernel.launch(stream, table, scaled)
            stream.download(scaled, planes, "results")
            stream.wait()
            return _interleaved(planes[0])


def _as_shown(
    levels: NDArray[np.float32], format: PictureFormat, component: int
) -> NDArray[np.float32]:
    """Levels as they are displayed: from black, and tone-mapped.

    Other formats skip this, since their black is constant and cancels out between two frames.
    """
    mix, offset = format.to_rgb[:, :3], format.to_rgb[:, 3]
    black = np.linalg.lstsq(mix, -offset)[0][component] * mix[1, component]
    levels = np.clip(levels - np.float32(black), 0, 255)
    if format.hdr:
        levels = tone_mapped(np.stack([levels] * 3), format.hdr)[1]
    return np.asarray(levels)


def _blocks(width: int, height: int, count: int) -> tuple[int, int, int]:
    return -(-width // _BLOCK[0]), -(-height // _BLOCK[1]), count


def _interleaved(planes: NDArray[Any]) -> NDArray[Any]:
    levels = cv2.convertScaleAbs(planes.reshape(-1, planes.shape[2]))
    return np.asarray(cv2.merge(list(levels.reshape(planes.shape))))
