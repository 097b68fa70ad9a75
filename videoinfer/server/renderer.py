"""Pictures as small, upright JPEGs, scaled where they lie by the models' own preprocessing."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..devices.base import Device
from ..devices.gpu import GpuDevice, GpuStream
from ..models.preprocess import Preprocessor
from ..models.rows import Rows, place, upload_rows, whole_frame
from ..models.settings import Settings
from ..pictures import DevicePicture, HostPicture, Picture, PictureFormat

_PLAIN = Settings(resize="stretch", channels="bgr", scale=1.0)
_SMOOTH = Settings(interpolation="pillow_bilinear").over(_PLAIN)
_QUALITY = 80


def fitted_size(format: PictureFormat, width: int) -> tuple[int, int]:
    """Height and width: no larger than the picture, and no higher than twice `width`."""
    scale = min(1, width / format.width, 2 * width / format.height)
    return max(1, round(format.height * scale)), max(1, round(format.width * scale))


class Renderer:
    """For one thread at a time, inside `device.working()`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stream: GpuStream | None = None
        on_gpu = isinstance(device, GpuDevice)
        self._preprocessor = Preprocessor(_SMOOTH if on_gpu else _PLAIN, focus=False)

    def jpeg(self, picture: Picture, width: int) -> bytes:
        size = fitted_size(picture.format, width)
        if isinstance(picture, HostPicture):
            bgr = self._on_cpu(picture, size)
        else:
            bgr = self._on_gpu(picture, size)
        return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes()

    def _on_cpu(self, picture: HostPicture, size: tuple[int, int]) -> NDArray[Any]:
        # The smoothing filter is slow on a CPU. Four samples for each pixel come close.
        height, width = size
        factor = 2 if picture.format.width > 3 * width else 1
        planes = np.empty((3, height * factor, width * factor), np.float32)
        [row] = _rows(picture, (height * factor, width * factor))
        self._preprocessor.fill(picture, row, planes)
        return cv2.resize(_interleaved(planes), (width, height), interpolation=cv2.INTER_AREA)

    def _on_gpu(self, picture: DevicePicture, size: tuple[int, int]) -> NDArray[Any]:
        assert isinstance(self._device, GpuDevice)
        stream = self._stream = self._stream or self._device.stream()
        shape = (1, 3, *size)
        with stream.lock:
            scaled = stream.scratch("snapshot", shape, np.float32)
            planes = stream.pinned("snapshot", shape, np.float32)
            table = upload_rows(stream, [picture], _rows(picture, size))
            self._preprocessor.launch(stream, table, scaled)
            stream.download(scaled, planes, "results")
            stream.wait()
            return _interleaved(planes[0])


def _rows(picture: Picture, size: tuple[int, int]) -> Rows:
    return place(picture.format, whole_frame(picture.format), size, _PLAIN)


def _interleaved(planes: NDArray[Any]) -> NDArray[Any]:
    levels = cv2.convertScaleAbs(planes.reshape(-1, planes.shape[2]))
    return np.asarray(cv2.merge(list(levels.reshape(planes.shape))))
