"""Regions of pictures to model input: the ROI table, the fused kernel and its CPU reference.

The table says where each region goes in the input, and the way back. Each row is a `struct Roi` of
kernels/common.cuh, which describes the fields. The kernel and OpenCV read the same table.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from ..devices.base import Array, Shape, Tensor
from ..devices.gpu import GpuStream, Kernel
from ..errors import SettingsError
from ..frames import DevicePicture, HostPicture, PictureFormat
from .picture_effects import deinterlaced, tone_mapped
from .settings import HeightWidth, Settings

RoiTable = NDArray[np.void]
ROI = np.dtype(
    [
        ("addresses", "u1", 40),
        ("components", "i4", (3, 3)),
        ("sample_bytes", "i4"),
        ("chroma_shift", "i4", 2),
        ("stored_bounds", "i4", 4),
        ("content", "i4", 4),
        ("frame_size", "i4", 2),
        ("to_stored", "f4", (2, 3)),
        ("to_rgb", "f4", (3, 4)),
        ("to_frame", "f4", (2, 2)),
        ("region", "f4", 4),
        ("effects", "i4"),
        ("stored_size", "i4", 2),
        ("to_bt709", "f4", (3, 3)),
    ]
)
_INTERLACED, OBLIQUE = 1, 8
_TRANSFER_EFFECTS = {"pq": 2, "hlg": 4}
# The effects' bits fit the field's first byte. Reading that beats NumPy, and keeps the GIL.
_EFFECTS_AT = cast(Any, ROI.fields)["effects"][1]
# By number of planes: three pointers, three pitches and a zero count, with unused ones left zero.
_ADDRESSES = {
    1: struct.Struct("Q16xi12x"),
    2: struct.Struct("2Q8x2i8x"),
    3: struct.Struct("3Q3i4x"),
}
_BLOCK = (32, 8)
_FILTER_RADII = {"pillow_bilinear": 1, "pillow_bicubic": 2}
_COLOURS = "rgb", "bgr", "grey"
# BT.601's, by which both OpenCV and Pillow make grey.
_GREY = np.array([0.299, 0.587, 0.114], np.float32)


def letterbox(
    format: PictureFormat, regions: NDArray[Any], size: HeightWidth, settings: Settings
) -> RoiTable:
    """Fit `[n, 4]` regions, which lie inside the frame, into inputs of this height and width."""
    corner, extent = regions[:, :2], regions[:, 2:] - regions[:, :2]
    sides = np.array(size[::-1], float)
    if is_affine(settings):
        step, origin, start, end = _around(format, corner + extent / 2, extent, sides, settings)
        readable = np.hstack([origin - 1, origin + sides * step + 1])
    else:
        resized, start = _resized(extent, sides, settings)
        step = extent / resized
        origin, end, readable = corner - start * step, start + resized, regions

    rows = _blank_row(format).repeat(len(regions))
    rows["region"] = regions
    content, to_frame, to_stored = rows["content"], rows["to_frame"], rows["to_stored"]
    content[:, :2], content[:, 2:] = np.maximum(start, 0), np.minimum(end, sides)
    to_frame[:, 0], to_frame[:, 1] = step, origin
    linear, shift = format.to_stored[:2, :2], format.to_stored[:2, 2]
    to_stored[:, :, :2], to_stored[:, :, 2] = linear * step[:, None], origin @ linear.T + shift
    limit_reading(rows, format, readable)
    return rows


def is_affine(settings: Settings) -> bool:
    """Whether a region is cut out with its surroundings, as for top-down pose."""
    return settings.resize in ("affine", "affine_udp")


def _resized(extent: Array, sides: Array, settings: Settings) -> tuple[Array, Array]:
    """Each region's size and corner in the input: whole pixels, as in the resizing of training."""
    if settings.resize == "stretch":
        return sides, np.zeros(2)
    if settings.resize in ("center_crop", "stretch_crop"):
        resized = np.rint(sides / (settings.crop_fraction or 1))
        if settings.resize == "center_crop":
            resized = np.floor(extent * (resized / extent).max(axis=1, keepdims=True) + 1e-6)
        rounded = np.floor if settings.rounding == "down" else np.rint
        return resized, -rounded((resized - sides) / 2)
    if settings.resize == "fit_height":
        return np.minimum(np.ceil(extent * sides[1] / extent[:, 1:] - 1e-6), sides), np.zeros(2)
    resized = np.maximum(np.rint(extent * (sides / extent).min(axis=1, keepdims=True)), 1)
    return resized, (sides - resized) // 2 * (settings.resize != "letterbox_top_left")


def _around(
    format: PictureFormat, centres: Array, extent: Array, sides: Array, settings: Settings
) -> tuple[Array, Array, Array, Array]:
    """The step, origin, and start and end of the content, of regions with their surroundings.

    MMPose's warp, which this is, numbers pixels by their centres. With UDP (unbiased data
    processing) the span ends at the input's last pixel, and otherwise one beyond.
    """
    span = sides * (extent / sides).max(axis=1, keepdims=True) / (settings.crop_fraction or 1)
    step, first = span / (sides - (settings.resize == "affine_udp")), centres - span / 2
    last = np.array([format.width, format.height]) - 1
    start = np.clip(np.ceil(-first / step - 1e-6), 0, sides - 1)
    end = np.maximum(np.floor((last - first) / step + 1e-6), start) + 1
    return step, first + (1 - step) / 2, start, end


def limit_reading(rows: RoiTable, format: PictureFormat, boxes: Array) -> None:
    """Let each row read only a box of the frame, whose edge is then repeated."""
    stored, bounds = format.stored_boxes(boxes), rows["stored_bounds"]
    left, top, right, bottom = format.window
    bounds[:, :2] = np.minimum(
        np.maximum(stored[:, :2] + 1e-6, (left, top)), (right - 1, bottom - 1)
    )
    far = np.maximum(np.ceil(stored[:, 2:] - 1e-6), bounds[:, :2] + 1)
    bounds[:, 2:] = np.minimum(far, (right, bottom))


@functools.lru_cache(maxsize=1024)
def _blank_row(format: PictureFormat) -> RoiTable:
    layout, row = format.layout, np.zeros(1, ROI)
    row["components"][0].T[:] = [
        (plane, position * layout.sample_bytes, count * layout.sample_bytes)
        for plane, count in enumerate(layout.planes)
        for position in range(count)
    ]
    row["sample_bytes"], row["chroma_shift"] = layout.sample_bytes, layout.chroma_shift
    row["frame_size"], row["to_rgb"] = (format.width, format.height), format.to_rgb
    row["stored_size"] = format.stored_size
    row["effects"] = _INTERLACED * format.is_interlaced | OBLIQUE * format.is_oblique
    if format.hdr:
        row["effects"] |= _TRANSFER_EFFECTS[format.hdr.transfer]
        row["to_bt709"] = format.hdr.to_bt709
    return row


def whole_frame(format: PictureFormat) -> NDArray[Any]:
    return np.array([[0, 0, format.width, format.height]], float)


def frame_roi(format: PictureFormat, size: HeightWidth, settings: Settings) -> RoiTable:
    """The one row that fits a whole frame into an input."""
    return letterbox(format, whole_frame(format), size, settings)


def whole_pixels(boxes: NDArray[Any], format: PictureFormat, pad: float = 0) -> NDArray[Any]:
    """Each box, widened by a share of its size, as at least one whole pixel inside the frame."""
    if pad:
        margins = (boxes[:, 2:] - boxes[:, :2]) * pad
        boxes = boxes + np.hstack([-margins, margins])
    sides = np.array([format.width, format.height])
    near = np.minimum(np.maximum(np.rint(boxes[:, :2]), 0), sides - 1)
    return np.hstack([near, np.minimum(np.maximum(np.rint(boxes[:, 2:]), near + 1), sides)])


def join_rows(parts: Sequence[RoiTable]) -> RoiTable:
    # Much quicker than concatenating structured arrays.
    return np.frombuffer(b"".join([part.tobytes() for part in parts]), ROI)


class _TableWithEffects(Tensor):
    """An uploaded ROI table, of whose rows at least one is interlaced, HDR or oblique."""


def kernel_for(table: Tensor, kernel: Kernel) -> Kernel:
    """The variant of a kernel that reads the pixels of this table from `upload_rows`."""
    if isinstance(table, _TableWithEffects):
        return replace(kernel, function=f"{kernel.function}_with_effects")
    return kernel


def packed_rows(pictures: Sequence[DevicePicture], rows: RoiTable) -> bytes:
    """The table as the kernels read it, with the pictures' addresses."""
    packed, size = rows.tobytes(), ROI.itemsize
    start = ROI["addresses"].itemsize
    return b"".join(
        [
            _ADDRESSES[len(item.pointers)].pack(*item.pointers, *item.pitches)
            + packed[index * size + start : (index + 1) * size]
            for index, item in enumerate(pictures)
        ]
    )


def has_effects(packed: bytes) -> bool:
    return any(packed[_EFFECTS_AT :: ROI.itemsize])


def upload_rows(stream: GpuStream, pictures: Sequence[DevicePicture], rows: RoiTable) -> Tensor:
    """Queue the table's upload, behind whatever is still writing the pictures."""
    return upload_packed_rows(stream, packed_rows(pictures, rows))


def upload_packed_rows(stream: GpuStream, content: bytes) -> Tensor:
    shape = (len(content) // ROI.itemsize, ROI.itemsize)
    staged, table = stream.pinned("rows", shape, np.uint8), stream.scratch("rows", shape, np.uint8)
    staged.data.cast("B")[:] = content
    stream.follow_pictures()
    stream.upload(staged, table, "parameters")
    if has_effects(content):
        return _TableWithEffects(table.array, table.pointer, table.shape, table.dtype)
    return table


class InputLayout(NamedTuple):
    """How a model's input holds an image.

    Attributes:
        channels: 1, 3, or 12 if each 2x2 block of pixels is folded into them, as by YOLOv5's Focus.
    """

    channels: int = 3
    channels_last: bool = False
    is_uint8: bool = False

    def shape(self, size: HeightWidth) -> Shape:
        if self.channels == 12:
            return 12, size[0] // 2, size[1] // 2
        return (*size, self.channels) if self.channels_last else (self.channels, *size)

    def defaults_under(self, settings: Settings) -> Settings:
        """A uint8 input takes plain pixels, whatever its head would have."""
        return settings.over(_PLAIN_PIXELS) if self.is_uint8 else settings


_PLAIN_PIXELS = Settings(scale=1.0, mean=(0, 0, 0), std=(1, 1, 1))
_PLANAR = InputLayout()


class PreprocessKernel:
    """Converts, resizes and normalises regions of pictures in one pass.

    Input is `(pixel * scale - mean) / std`, with mean and std in the model's channel order.

    Attributes:
        colours: "rgb", "bgr" or "grey".
    """

    def __init__(self, settings: Settings, layout: InputLayout = _PLANAR) -> None:
        std = np.array(settings.std or (1, 1, 1))
        gain = (settings.scale or 1 / 255) / std
        offset = -np.array(settings.mean or (0, 0, 0)) / std
        self.gains = np.array([gain, offset], np.float32)
        self.fill_level = 114.0 if settings.fill is None else settings.fill
        self.colours = "grey" if layout.channels == 1 else settings.channels or "rgb"
        self.layout = layout
        self._filter_radius = _FILTER_RADII.get(settings.interpolation or "", 0)
        if layout.channels == 1 and np.ptp(self.gains, axis=1).any():
            raise SettingsError(
                "its input has one channel, but mean or std differs from colour to colour; "
                "set one value for each, as in its training"
            )
        black, white = offset, 255 * gain + offset
        # Quantised inputs may lose a little at either end, as they did in calibration.
        kept = np.minimum(white, 255) - np.maximum(black, 0)
        if layout.is_uint8 and (kept < np.maximum(0.9 * (white - black), 32)).any():
            raise SettingsError(
                f"its input is uint8, but scale, mean and std give values from {black.min():.3g} "
                f"to {white.max():.3g}. Remove them: such a model takes plain pixels."
            )

    @property
    def recipe(self) -> object:
        """All that decides the input's values, apart from the geometry. Fingerprints hold it."""
        recipe = self.gains.tolist(), self.fill_level, self.colours == "bgr", self._filter_radius
        return (*recipe, "grey") if self.colours == "grey" else recipe

    def planar(self, image: Array) -> Array:
        """A view of one row of the input, with its channels first."""
        return image.transpose(2, 0, 1) if self.layout.channels_last else image

    def launch(self, stream: GpuStream, rows: Tensor, images: Tensor) -> None:
        """Queue the kernel that fills the first images from the table of rows."""
        channels, channels_last, is_uint8 = self.layout
        sides = images.shape[1:3] if channels_last else images.shape[2:]
        height, width = (side * (1 + (channels == 12)) for side in sides)
        function = "preprocess_bytes" if is_uint8 else "preprocess"
        stream.launch(
            kernel_for(rows, Kernel("preprocess", function, half=images.dtype == np.float16)),
            (-(-width // _BLOCK[0]), -(-height // _BLOCK[1]), rows.shape[0]),
            _BLOCK,
            rows,
            images,
            stream.device.constant(self.gains),
            np.int32(width),
            np.int32(height),
            np.float32(self.fill_level),
            np.int32(_COLOURS.index(self.colours)),
            np.int32(channels),
            np.int32(channels_last),
            np.int32(self._filter_radius),
        )

    def fill(self, picture: HostPicture, row: np.void, image: Array) -> None:
        """Write one row of the input on the CPU. For uint8, a float image gets whole numbers."""
        x0, y0, x1, y1 = row["content"].tolist()
        focus, is_uint8 = self.layout.channels == 12, self.layout.is_uint8
        planar = target = self.planar(image)
        height, width = (side * (1 + focus) for side in target.shape[1:])
        if focus or is_uint8:
            planar = np.empty((min(len(target), 3), height, width), np.float32)
        levels = rgb_levels(picture, row, self._filter_radius)
        if self.colours == "grey":
            levels[: len(planar)] = np.einsum("c,cyx->yx", _GREY, levels)
        elif self.colours == "bgr":
            levels = levels[::-1]
        for plane, level, (gain, offset) in zip(planar, levels, self.gains.T, strict=False):
            if (x1 - x0, y1 - y0) != (width, height):
                plane[...] = self.fill_level * gain + offset
            level *= gain
            np.add(level, offset, out=plane[y0:y1, x0:x1], casting="same_kind")
        if is_uint8:
            planar = np.floor(np.clip(planar + 0.5, 0, 255))
        if focus:
            blocks = planar.reshape(3, height // 2, 2, width // 2, 2)
            planar = blocks.transpose(4, 2, 0, 1, 3).reshape(target.shape)
        if planar is not target:
            target[...] = planar


def rgb_levels(picture: HostPicture, row: np.void, filter_radius: int = 0) -> NDArray[np.float32]:
    """`[3, rows, columns]` of RGB in 0-255, for the row's content."""
    format, is_oblique = picture.format, row["effects"] & OBLIQUE
    # Resampling first and converting the few pixels that are left is what the kernel does too.
    stored = [
        component
        for index in range(len(picture.planes))
        for component in (
            _antialiased(picture, row, index, filter_radius)
            if filter_radius and not is_oblique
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
    if is_oblique:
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


def warped(plane: Array, warp: Array, size: Shape, method: int = cv2.INTER_LINEAR) -> Array:
    """An image of this width and height, sampled from the plane. Its edge is repeated."""
    flags = method | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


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
        warped(plane[..., component].astype(np.float32), warp, (x1 - x0, y1 - y0))
        for component in range(plane.shape[2])
    ]


def _antialiased(picture: HostPicture, row: np.void, index: int, radius: int) -> list[Any]:
    """As `_bilinear`, but with Pillow's filters, along one stored axis and then the other."""
    shifts = picture.format.layout.chroma_shift if index else (0, 0)
    warp, content, bounds = row["to_stored"], row["content"], row["stored_bounds"]
    swapped = int(abs(warp[0, 1]) > abs(warp[0, 0]))
    plane, *corner = bounded_plane(picture, row, index)
    for axis in (1, 0):
        step = warp[axis, axis ^ swapped]
        centres = (np.arange(*content[axis ^ swapped :: 2]) + 0.5) * step + warp[axis, 2]
        scale, (low, high) = max(abs(step), 1), bounds[axis::2]
        reach = int(radius * scale) + 1
        stored = np.floor(centres).astype(int)[:, None] + np.arange(-reach, reach + 1)
        d = (np.abs(stored + 0.5 - centres[:, None]) / scale).astype(np.float32)
        cubic = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (((d - 5) * d + 8) * d - 4))
        taps = np.where(d < radius, 1 - d if radius == 1 else cubic, 0)
        taps[(stored < low) | (stored >= high)] = 0
        pixels = plane.take((stored.clip(low, high - 1) >> shifts[axis]) - corner[axis], axis=0)
        # Unlike a matrix product, this starts no BLAS threads.
        plane = np.einsum("nt,nt...->n...", taps / taps.sum(axis=1, keepdims=True), pixels)
        plane = plane.swapaxes(0, 1)
    return list(np.ascontiguousarray(plane.T if swapped else plane.transpose(2, 0, 1)))
