"""`Preprocessor`: the fused kernel by itself, for a model that the caller runs."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..devices import open_device
from ..devices.base import Tensor
from ..devices.buffer import Buffer
from ..devices.gpu import GpuStream
from ..errors import SettingsError
from ..frames import DevicePicture, HostPicture, Image, Picture, rgb_picture
from ..results import Result
from ..util.options import check_names
from .crops import crop_rows
from .preprocess import (
    InputLayout,
    PreprocessKernel,
    RoiTable,
    frame_roi,
    join_rows,
    upload_rows,
)
from .settings import Settings

FrameInput = Image | NDArray[np.uint8]
_SETTINGS = "resize crop_fraction interpolation fill channels scale mean std".split()
# A launch takes only so many rows, and the stream remembers a table for each length.
_ROWS_PER_LAUNCH = 256


class Preprocessor:
    """Turns frames, or regions of a frame, into a model's input. Safe to share between threads.

    Args:
        size: The input's side, or its height and width.
        dtype: float32, float16, or uint8, which takes plain pixels unless told otherwise.
        channels_last: Rows of `[height, width, channels]`, and not `[channels, height, width]`.
        device: "auto", "cpu", "cuda:N" or "hip:N".
        **settings: As for a model: `resize`, which is "letterbox" unless given, `crop_fraction`,
            `interpolation`, `fill`, `channels`, `scale`, `mean` and `std`. With `channels="grey"`
            there is one channel.

    Attributes:
        device: The device in use, such as "cuda:0".
    """

    def __init__(
        self,
        size: int | tuple[int, int],
        *,
        dtype: DTypeLike = "float32",
        channels_last: bool = False,
        device: str = "auto",
        **settings: Any,
    ) -> None:
        check_names(settings, _SETTINGS, "Preprocessor: ")
        size = int(size) if isinstance(size, np.integer) else size
        self._settings = Settings.parse(settings | {"size": size}, "Preprocessor")
        if self._settings.size is None:
            raise SettingsError("Preprocessor: size is a side, or a height and a width")
        if dtype not in ("float32", "float16", "uint8", np.float32, np.float16, np.uint8):
            raise SettingsError(f"Preprocessor: dtype is float32, float16 or uint8, not {dtype!r}")
        self._size, self._dtype = self._settings.size, np.dtype(dtype)
        channels = 1 if self._settings.channels == "grey" else 3
        layout = InputLayout(channels, bool(channels_last), self._dtype == np.uint8)
        self._kernel = PreprocessKernel(layout.defaults_under(self._settings), layout)
        self._device = open_device(device)
        self._stream = self._device.stream()
        self.device = self._device.name

    def __call__(
        self,
        frames: FrameInput | Sequence[FrameInput],
        *,
        boxes: ArrayLike | None = None,
        out: Buffer | None = None,
    ) -> tuple[Buffer, NDArray[np.float32]]:
        """Make one row of input for each frame, or for each box. It returns when they are done.

        Args:
            frames: One or several of `result.image`, which is read where it lies, or of uint8 RGB
                arrays of `(height, width, 3)`.
            boxes: `[n, 4]` corners in one frame, which are cut out as whole pixels inside it.
            out: Takes the rows at its start, in place of a new buffer of device memory.

        Returns:
            The buffer of `n` rows, and `[n, 2, 3]` matrices that take a row's
            `(x, y, 1)` back to its frame.
        """
        pictures, rows = self._lay_out(frames, boxes)
        shape = (len(rows), *self._kernel.layout.shape(self._size))
        buffer = Buffer._on(self._device, shape, self._dtype) if out is None else out
        self._require_fit(buffer, shape)
        tensor = buffer._fresh_tensor(write=True, replace=buffer.shape == shape)
        if isinstance(self._stream, GpuStream):
            if out is not None:
                self._stream.device.finish_callers_work()
            self._launch(self._stream, cast(list[DevicePicture], pictures), rows, tensor)
        else:
            for picture, row, image in zip(pictures, rows, tensor.array, strict=False):
                self._kernel.fill(cast(HostPicture, picture), row, image)
        to_frame = np.zeros((len(rows), 2, 3), np.float32)
        to_frame[:, [0, 1], [0, 1]], to_frame[..., 2] = rows["to_frame"].transpose(1, 0, 2)
        return buffer, to_frame

    def _lay_out(self, frames: Any, boxes: ArrayLike | None) -> tuple[list[Picture], RoiTable]:
        is_several = isinstance(frames, list | tuple) or getattr(frames, "ndim", 0) == 4
        pictures = [self._picture(frame) for frame in (frames if is_several else [frames])]
        if boxes is None:
            parts = [frame_roi(picture.format, self._size, self._settings) for picture in pictures]
            return pictures, join_rows(parts)
        if len(pictures) != 1:
            raise SettingsError(f"boxes lie in one frame, but {len(pictures)} were given")
        rows = crop_rows(pictures[0].format, _checked_boxes(boxes), self._size, self._settings)
        return pictures * len(rows), rows

    def _picture(self, frame: FrameInput | Result | None) -> Picture:
        if frame is None or isinstance(frame, Result):
            raise SettingsError("give result.image, which results have only with images=True")
        picture = frame._for_device(self.device) if isinstance(frame, Image) else rgb_picture(frame)
        return self._device.adopt(picture) if isinstance(picture, HostPicture) else picture

    def _require_fit(self, out: Buffer, shape: tuple[int, ...]) -> None:
        if not (
            isinstance(out, Buffer)
            and (out.device, out.dtype, out.shape[1:]) == (self.device, self._dtype, shape[1:])
            and out.shape[0] >= shape[0]
        ):
            found = repr(out) if isinstance(out, Buffer) else f"a {type(out).__name__}"
            raise SettingsError(
                f"out must be a Buffer of {shape} or more rows, of {self._dtype} on {self.device}, "
                f"but it is {found}"
            )

    def _launch(
        self, stream: GpuStream, pictures: list[DevicePicture], rows: RoiTable, images: Tensor
    ) -> None:
        with stream.lock, self._device.activate():
            for start in range(0, len(rows), _ROWS_PER_LAUNCH):
                part = slice(start, start + _ROWS_PER_LAUNCH)
                try:
                    table = upload_rows(stream, pictures[part], rows[part])
                    self._kernel.launch(stream, table, images.rows(start, table.shape[0]))
                finally:
                    stream.wait()


def _checked_boxes(boxes: ArrayLike) -> NDArray[Any]:
    try:
        corners = np.asarray(boxes, float)
    except (TypeError, ValueError) as error:
        raise SettingsError(f"boxes must be numbers of shape (n, 4): {error}") from None
    if corners.shape == (0,):
        return corners.reshape(0, 4)
    if corners.ndim != 2 or corners.shape[1] != 4:
        raise SettingsError(f"boxes must have the shape (n, 4), not {corners.shape}")
    if not np.isfinite(corners).all() or (corners[:, 2:] < corners[:, :2]).any():
        raise SettingsError("each box must be a finite left, top, right and bottom, in that order")
    return corners
