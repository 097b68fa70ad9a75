"""The CPU as a device: its memory is the host's, and queued work has already run."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..frames import HostPicture, Picture
from .base import Arena, CopyCounter, CopyKind, Device, Stream, Tensor, cpu_count


def host_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    return Tensor(array, array.ctypes.data, array.shape, array.dtype)


class CpuStream(Stream):
    def __init__(self) -> None:
        super().__init__(Arena(lambda size: np.zeros(size, np.uint8), host_tensor))

    def upload(self, source: np.ndarray[Any, Any], target: Tensor, kind: CopyKind) -> None:
        target.array[: len(source)] = source

    def download(self, source: Tensor, target: np.ndarray[Any, Any], kind: CopyKind) -> None:
        target[...] = source.array[: len(target)]

    def wait(self) -> None:
        pass


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, copies: CopyCounter | None = None) -> None:
        super().__init__(copies)
        self.description = f"{cpu_count()} cores"

    def stream(self) -> CpuStream:
        return CpuStream()

    def adopt(self, picture: HostPicture) -> HostPicture:
        return picture

    def fetch(self, picture: Picture) -> HostPicture:
        assert isinstance(picture, HostPicture)
        return picture

    def planes(self, picture: Picture) -> tuple[Any, ...]:
        shapes, planes = picture.format.plane_shapes(), self.fetch(picture).planes
        return tuple(
            p[:rows, :columns] for p, (rows, columns, _) in zip(planes, shapes, strict=True)
        )
