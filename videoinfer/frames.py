"""Pixels, and how to read them: memory layout, colour, fields and geometry."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .errors import SettingsError

ColourStandard = Literal["bt601", "bt709", "bt2020", "smpte240m", "fcc", "ycgco", "ictcp"]
UntaggedMatrix = Literal["bt601", "bt709"]
Matrix = NDArray[np.floating[Any]]
# Stored pixels that are cut from the left, top, right and bottom.
Crop = tuple[int, int, int, int]
NO_CROP = (0, 0, 0, 0)

_RED_AND_BLUE_WEIGHTS = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}
# From Y and chroma. That of ICtCp is BT.2100's for PQ, and leads to LMS.
_OTHER_MIXES = {
    "ycgco": np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]]),
    "ictcp": 4096 * np.linalg.inv([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]),
}
_BT2020_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
# The x and y of red, green and blue. All three have D65 for white.
_PRIMARIES = {
    "bt709": ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)),
    "bt2020": ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    "p3": ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)
# Deep grey is stretched if it uses no more of its range than 14 bits do of 16.
_NARROW_SHARE = 0.25
# At each end, so that dead and hot pixels do not set the range.
_OUTLIER_SHARE = 0.001
# In steps of the samples. A narrower range is little but noise.
_MIN_GREY_SPAN = 64
_HISTOGRAM_SAMPLES = 250_000


@dataclass(frozen=True)
class Layout:
    """How the three components of a pixel lie in memory.

    Attributes:
        planes: How many components each plane interleaves: (1, 2) for NV12, (3,) for RGB.
        sample_bytes: 1 or 2.
        chroma_shift: The second and third components have 1 / 2**shift of the width and height.
    """

    planes: tuple[int, ...]
    sample_bytes: int = 1
    chroma_shift: tuple[int, int] = (0, 0)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.sample_bytes}")


# Grey is Y, with one sample of Cb and one of Cr for the whole picture.
DEEP_GREY = Layout((1, 1, 1), 2, (15, 15))


@dataclass(frozen=True)
class Hdr:
    """How the RGB of a high dynamic range picture stands for light."""

    transfer: Literal["pq", "hlg"]
    primaries: str = "bt2020"

    @cached_property
    def to_bt709(self) -> Matrix:
        """`[3, 3]`, from linear RGB in these primaries to linear RGB in BT.709's."""
        return np.linalg.solve(_to_xyz("bt709"), _to_xyz(self.primaries))


def _to_xyz(primaries: str) -> Matrix:
    if primaries == "lms":
        return np.asarray(_to_xyz("bt2020") @ np.linalg.inv(_BT2020_TO_LMS))
    points = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_PRIMARIES[primaries], _D65)]).T
    return np.asarray(points[:, :3] * np.linalg.solve(points[:, :3], points[:, 3]))


@dataclass(frozen=True, eq=False)
class PictureFormat:
    """All that the pictures of a stream share. Compared by identity, so it is a cheap cache key.

    Attributes:
        stored_size: Width and height in memory.
        to_rgb: `[3, 4]`, from stored samples and a 1 to RGB in 0-255, before tone mapping.
        width: As shown: cropped, upright, in square pixels.
        height: Likewise.
        to_stored: `[3, 3]`, from shown to stored positions. Pixel (0, 0) spans 0 to 1.
        window: The corners of the stored pixels that are shown.
        is_oblique: It is rotated by other than right angles, so the frame has black corners.
        hdr: Set if it needs tone mapping.
        is_interlaced: It needs deinterlacing.
    """

    layout: Layout
    stored_size: tuple[int, int]
    to_rgb: Matrix
    width: int
    height: int
    to_stored: Matrix
    window: tuple[int, int, int, int]
    is_oblique: bool = False
    hdr: Hdr | None = None
    is_interlaced: bool = False

    @cached_property
    def key(self) -> bytes:
        """Equal for formats with equal values, such as those of two cameras of one kind."""
        values = (getattr(self, field.name) for field in fields(self))
        return repr([v.tolist() if isinstance(v, np.ndarray) else v for v in values]).encode()

    def stored_boxes(self, boxes: NDArray[Any]) -> NDArray[Any]:
        """For `[n, 4]` corners in the frame, those of the stored boxes that enclose them."""
        return np.asarray(boxes @ self._box_to_stored[0] + self._box_to_stored[1])

    @cached_property
    def _box_to_stored(self) -> tuple[Matrix, Matrix]:
        linear, shift = self.to_stored[:2, :2].T, self.to_stored[:2, 2]
        straight, crossed = np.maximum(linear, 0), np.minimum(linear, 0)
        return np.block([[straight, crossed], [crossed, straight]]), np.tile(shift, 2)

    def plane_shapes(self) -> list[tuple[int, int, int]]:
        """Rows, columns and components."""
        (width, height), (shift_x, shift_y) = self.stored_size, self.layout.chroma_shift
        luma, *chroma = self.layout.planes
        smaller = -(-height >> shift_y), -(-width >> shift_x)
        return [(height, width, luma), *((*smaller, components) for components in chroma)]


@dataclass(slots=True, eq=False)
class HostPicture:
    """Planes in host memory, each `[rows, columns, components]`; rows may be padded."""

    format: PictureFormat
    planes: tuple[NDArray[Any], ...]


@dataclass(slots=True, eq=False)
class DevicePicture:
    """Planes in GPU memory, which stay valid while `owner` lives."""

    format: PictureFormat
    pointers: tuple[int, ...]
    pitches: tuple[int, ...]
    owner: object


Picture = HostPicture | DevicePicture


def _mix(standard: ColourStandard) -> Matrix:
    if standard in _OTHER_MIXES:
        return np.asarray(_OTHER_MIXES[standard], float)
    red, blue = _RED_AND_BLUE_WEIGHTS[standard]
    green = 1 - red - blue
    return np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )


def yuv_to_rgb(standard: ColourStandard, *, full_range: bool, bits: int = 8) -> Matrix:
    """The `[3, 4]` matrix from Y, Cb, Cr samples of that depth to RGB in 0-255."""
    step = 2 ** (bits - 8)
    spans = np.full(3, 2**bits - 1) if full_range else np.array([219, 224, 224]) * step
    zeros = np.array([0 if full_range else 16, 128, 128]) * step
    gains = _mix(standard) * 255 / spans
    return np.column_stack([gains, -gains @ zeros])


def picture_format(
    layout: Layout,
    stored_size: tuple[int, int],
    to_rgb: Matrix,
    *,
    turn: Matrix | None = None,
    pixel_aspect: float = 1.0,
    crop: Crop = NO_CROP,
    hdr: Hdr | None = None,
    interlaced: bool = False,
) -> PictureFormat:
    """Describe pictures that are cropped, given square pixels, and then shown through `turn`.

    That is a `[2, 2]` matrix from stored to shown directions. The frame encloses all of its result.
    """
    turn = np.eye(2) if turn is None else turn
    window = crop[0], crop[1], stored_size[0] - crop[2], stored_size[1] - crop[3]
    near, far = np.reshape(window, (2, 2))
    lengths = np.hypot(*turn)
    square_size = np.maximum(np.rint((far - near) * lengths * (pixel_aspect, 1)), 1)
    sides = turn / lengths * square_size
    shown_size = np.maximum(np.rint(np.abs(sides).sum(axis=1)), 1)
    to_shown = np.eye(3)
    to_shown[:2, :2] = sides / (far - near)
    to_shown[:2, 2] = (shown_size - sides.sum(axis=1)) / 2 - to_shown[:2, :2] @ near
    width, height = map(int, shown_size)
    to_stored, is_oblique = np.linalg.inv(to_shown), bool(np.count_nonzero(turn) > 2)
    return PictureFormat(
        layout, stored_size, to_rgb, width, height, to_stored, window, is_oblique, hdr, interlaced
    )


def stretched_grey(
    format: PictureFormat, samples: NDArray[np.uint16], bits: int
) -> HostPicture | None:
    """For `[rows, columns]` of deep grey that use a narrow range, a picture with that range spread.

    Each picture has its own range, so that no frame depends on where reading began.
    """
    left, top, right, bottom = format.window
    step = math.isqrt(samples.size // _HISTOGRAM_SAMPLES) or 1
    shown, peak = samples[top:bottom:step, left:right:step], 2**bits - 1
    counts = np.bincount(shown.ravel())
    outliers = int(shown.size * _OUTLIER_SHARE)
    low, high = np.searchsorted(counts.cumsum(), [outliers + 1, shown.size - outliers]).tolist()
    # Eight bits that were widened are no deeper than before, and should look as they did.
    is_widened = bits == 16 and counts[::257].sum() == shown.size
    if is_widened or not 0 < high - low <= peak * _NARROW_SHARE:
        return None
    span = max(high - low, _MIN_GREY_SPAN)
    black = low - (span - (high - low)) * low / peak
    to_rgb = np.array([[1, 0, 0, -black]] * 3) * (255 / span)
    no_chroma = np.zeros((1, 1, 1), np.uint16)
    format = replace(format, layout=DEEP_GREY, to_rgb=to_rgb, hdr=None)
    return HostPicture(format, (samples[..., None], no_chroma, no_chroma))


def rgb_picture(image: NDArray[np.uint8]) -> HostPicture:
    """A picture with its own copy of an RGB array."""
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim == 3):
        found = f"{image.dtype} {image.shape}" if hasattr(image, "dtype") else type(image).__name__
        raise SettingsError(f"expected a uint8 NumPy array of (height, width, 3), got {found}")
    height, width, channels = image.shape
    if channels != 3 or not image.size:
        raise SettingsError(f"expected an RGB image of (height, width, 3), got {image.shape}")
    return HostPicture(rgb_format(width, height), (image.copy(),))


@lru_cache(64)
def rgb_format(width: int, height: int) -> PictureFormat:
    """Cached, since making one takes longer than copying a small image, and holds the GIL."""
    return picture_format(Layout((3,)), (width, height), np.eye(3, 4))


class _PictureDevice(Protocol):
    """What an `Image` needs of the device that holds its picture."""

    name: str

    def planes(self, picture: Picture, /) -> tuple[Any, ...]: ...

    def fetch(self, picture: Picture, /) -> HostPicture: ...


class Converter(Protocol):
    """What an `Image` needs of a `FrameConverter`."""

    @property
    def device(self) -> _PictureDevice: ...

    def rgb(self, picture: Picture, kind: Literal["pixels"], /) -> NDArray[np.uint8]: ...


class Overlay(Protocol):
    """Draws a `Result` on its frame, as RGB."""

    def draw(self, picture: HostPicture, result: Any, /) -> NDArray[np.uint8]: ...


class Image:
    """The decoded frame, where the decoder left it. Its memory is held while this or a plane lives.

    Nothing is converted or copied until it is asked for. Safe to use from any thread, also after
    its pipeline has closed.
    """

    __slots__ = ("_converter", "_overlay", "_picture")

    def __init__(self, picture: Picture, converter: Converter, overlay: Overlay) -> None:
        self._picture, self._converter, self._overlay = picture, converter, overlay

    def __repr__(self) -> str:
        format = self._picture.format
        return f"<Image {format.width}x{format.height} on {self._converter.device.name}>"

    def _on_host(self) -> HostPicture:
        return self._converter.device.fetch(self._picture)

    def _for_device(self, name: str) -> Picture:
        """Where it lies if that is this device, and otherwise on the host."""
        return self._picture if self._converter.device.name == name else self._on_host()

    def to_array(self) -> NDArray[np.uint8]:
        """A new `(height, width, 3)` RGB array on the host, upright as the boxes are."""
        return self._converter.rgb(self._picture, "pixels")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an RGB array is always a copy; `planes` makes none")
        return np.asarray(self.to_array(), dtype)

    @property
    def planes(self) -> tuple[Any, ...]:
        """The samples as stored, without a copy: each plane as `[rows, columns, components]`.

        They are CuPy arrays on a GPU and NumPy arrays on the CPU, so they speak DLPack, and on
        NVIDIA `__cuda_array_interface__`. NVDEC's NV12 has one plane of Y and one of Cb and Cr.
        They are not cropped or deinterlaced, and rows may be padded.
        Do not write to them: the decoder or a video may still read them.
        """
        return self._converter.device.planes(self._picture)

    @property
    def to_rgb(self) -> NDArray[Any]:
        """`[3, 4]`: from a pixel's three stored components and a 1 to RGB in 0-255.

        For HDR video that is its own signal, which `to_array` goes on to tone-map.
        """
        return self._picture.format.to_rgb.copy()

    @property
    def to_stored(self) -> NDArray[Any]:
        """`[3, 3]`: from an upright `(x, y, 1)`, as in a box, to its place in the first plane."""
        return self._picture.format.to_stored.copy()
