"""Pictures with their scenes on them, as NV12 in host memory."""

import numpy as np
from numpy.typing import NDArray

from ..devices.base import Device, Tensor
from ..devices.gpu import GpuDevice, GpuStream, Kernel
from ..frames import DevicePicture, HostPicture, Picture
from ..models.preprocess import kernel_for, upload_rows
from .canvas import Viewport, conversion_of, convert, viewport_of
from .display_list import DisplayList, display_list_of
from .raster import paint_shapes
from .scene import Scene
from .text import Atlas

_PAINT = Kernel("overlay", "paint_shapes")
_CONVERT = Kernel("overlay_convert", "convert_picture")
# In both kernels a thread has 2x2 pixels, and a block a tile of this width and height.
_TILE, _THREADS = (64, 16), 256


class Painter:
    """Paints scenes on pictures, on the CPU or a GPU. For one thread and any number of scenes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._on_gpu: GpuPainter | None = None
        self._canvas = np.zeros((0, 0), np.uint8)

    def paint(self, picture: Picture, scene: Scene, size: tuple[int, int]) -> NDArray[np.uint8]:
        """Draw on a copy of the picture, which is letterboxed unless `size` is its `canvas_size`.

        Returns:
            Contiguous NV12 of `(height * 3 // 2, width)`, valid until the next call: upright, in
            square pixels, and BT.709 of limited range.
        """
        width, height = size
        if min(size) < 2 or width % 2 or height % 2:
            raise ValueError(f"NV12 needs an even width and height, not {width}x{height}")
        viewport = viewport_of(picture.format, size)
        display_list = display_list_of(scene, viewport)
        if isinstance(picture, HostPicture):
            if self._canvas.shape != (shape := (height * 3 // 2, width)):
                self._canvas = np.empty(shape, np.uint8)
            convert(picture, viewport, self._canvas)
            paint_shapes(display_list, self._canvas)
            return self._canvas
        assert isinstance(self._device, GpuDevice)
        painter = self._on_gpu = self._on_gpu or GpuPainter(self._device.stream())
        with self._device.activate(), painter.stream.lock:
            return painter.download(painter.launch(picture, viewport, display_list, size))


class GpuPainter:
    """Launches the overlay's kernels on one stream.

    `launch` reuses pinned memory, so the stream must be waited for between two calls.
    """

    def __init__(self, stream: GpuStream) -> None:
        self.stream = stream
        self._atlas: Atlas | None = None
        self._glyph_bytes = 0

    def launch(
        self,
        picture: DevicePicture,
        viewport: Viewport,
        display_list: DisplayList,
        size: tuple[int, int],
    ) -> Tensor:
        """Queue the painting of a canvas on the device."""
        stream, (width, height) = self.stream, size
        shape, grid = (height * 3 // 2, width), (-(-width // _TILE[0]), -(-height // _TILE[1]))
        canvas, glyphs = stream.scratch("canvas", shape, np.uint8), self._glyphs(display_list.atlas)
        conversion = conversion_of(picture.format, viewport, size)
        if conversion.is_needless:
            stream.follow_pictures()
            pointers, pitches = picture.pointers, picture.pitches
        else:
            bare = stream.scratch("bare", shape, np.uint8)
            row = upload_rows(stream, [picture], conversion.rows)
            numbers = map(np.int32, (*viewport.area, *size))
            kernel = kernel_for(row, _CONVERT)
            stream.launch(kernel, grid, (_TILE[0] // 2, _TILE[1] // 2), row, bare, *numbers)
            pointers, pitches = (bare.pointer, bare.pointer + width * height), (width, width)
        stream.launch(
            _PAINT,
            grid,
            (_THREADS,),
            *map(np.uint64, pointers),
            self._table(display_list),
            glyphs,
            canvas,
            *map(np.int32, (*pitches, len(display_list.shapes), width, height)),
        )
        return canvas

    def download(self, canvas: Tensor) -> NDArray[np.uint8]:
        staged = self.stream.pinned("canvas", canvas.shape, np.uint8)
        try:
            self.stream.download(canvas, staged, "pixels")
        finally:
            # Even if the copy is forbidden, the kernel is still reading the caller's picture.
            self.stream.wait()
        return staged

    def _table(self, display_list: DisplayList) -> Tensor:
        """The shapes and then the runs, in one upload."""
        length = display_list.shapes.size + display_list.runs.size
        # Powers of two, so that the scratch views are few.
        room = (1 << max(length.bit_length(), 14),)
        table = self.stream.scratch("shapes", room, np.int32)
        if length:
            staged = self.stream.pinned("shapes", room, np.int32)[:length]
            staged.data.cast("B")[:] = display_list.shapes.tobytes() + display_list.runs.tobytes()
            self.stream.upload(staged, table, "parameters")
        return table

    def _glyphs(self, atlas: Atlas) -> Tensor:
        """The device's copy of the atlas, to which only new glyphs are sent."""
        glyphs = self.stream.scratch("glyphs", atlas.coverage.shape, np.uint8)
        start, end = self._glyph_bytes if atlas is self._atlas else 0, atlas.used
        if end > start:
            target = glyphs.rows(start, end - start)
            self.stream.upload(atlas.coverage[start:end], target, "parameters")
        self._atlas, self._glyph_bytes = atlas, end
        return glyphs
