"""A loaded model: regions of pictures in, objects or answers out, one batch at a time."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import cast

import numpy as np

from ..devices.base import Device, Stream, Tensor
from ..devices.gpu import GpuStream
from ..engines.base import Engine
from ..frames import DevicePicture, HostPicture, Layout, Picture, picture_format
from .info import ModelInfo
from .roi_table import RoiTable, letterbox, upload_rows, whole_frame
from .tasks.base import GpuBatch, Output
from .tasks.host import RawTask

_Buffers = tuple[Tensor, list[Tensor]]


class LoadedModel:
    """Threads may use it at once, each holding a stream of its own, inside `Device.activate`."""

    def __init__(self, file: str, description: ModelInfo, engine: Engine, device: Device) -> None:
        self.file = file
        self.description = description
        self.engine = engine
        self.device = device
        self.task = description.task
        self.settings = description.settings
        self.name = self.settings.name or file
        self.batch_size = engine.batch_sizes[-1]
        timeout = self.settings.batch_timeout_seconds
        self.batch_timeout_seconds = 0.01 if timeout is None else timeout
        self._buffers: dict[tuple[Stream, tuple[int, int]], dict[int, _Buffers]] = {}

    def is_prepared(self, stream: Stream, size: tuple[int, int]) -> bool:
        return (stream, size) in self._buffers

    def compile(self, size: tuple[int, int]) -> None:
        """The part of `prepare` that can take minutes. Hold no stream, nor `Device.activate`."""
        self.engine.compile(self.description.sizes.tensor_shape(size))

    def prepare(self, stream: Stream, size: tuple[int, int]) -> dict[int, _Buffers]:
        """Make ready for every batch size at this input size, so that no later batch stalls."""
        if (stream, size) not in self._buffers:
            shape, most = self.description.sizes.tensor_shape(size), self.batch_size
            images = self.engine.input_tensor(stream, (most, *shape))
            outputs = [
                stream.scratch(f"output {index}", (most, *spec.shape), spec.dtype)
                for index, spec in enumerate(self.engine.output_specs(shape))
            ]
            # Largest first: smaller batches then fit in the memory that it has taken.
            buffers = {
                rows: (images.first(rows), [output.first(rows) for output in outputs])
                for rows in reversed(self.engine.batch_sizes)
            }
            for arguments in buffers.values():
                self.engine.prepare(*arguments, stream)
            self._buffers[stream, size] = buffers
        return self._buffers[stream, size]

    def run_blank(self, stream: GpuStream) -> None:
        """Run one small picture that is on the device already. A user's head never sees it."""
        if not isinstance(self.task, RawTask):
            pixels, size = (
                stream.scratch("blank", (8, 8, 3), np.uint8),
                self.description.sizes.usual,
            )
            format = picture_format(Layout((3,)), (8, 8), np.eye(3, 4))
            rows = letterbox(format, whole_frame(format), size, self.settings)
            self.run(stream, [DevicePicture(format, (pixels.pointer,), (24,), pixels)], rows, size)

    def run(
        self, stream: Stream, pictures: Sequence[Picture], rows: RoiTable, size: tuple[int, int]
    ) -> Output:
        """Run up to `batch_size` rows, each with its picture, and wait for them."""
        batch_sizes, resampler = self.engine.batch_sizes, self.description.resampler
        padded = batch_sizes[bisect_left(batch_sizes, len(rows))]
        images, outputs = self.prepare(stream, size)[padded]
        if not isinstance(stream, GpuStream):
            for picture, row, image in zip(pictures, rows, images.array, strict=False):
                resampler.fill(cast(HostPicture, picture), row, image)
            self.engine.run(images, outputs, stream)
            return self.task.read(rows, [output.array for output in outputs], size)
        try:
            table = upload_rows(stream, cast(Sequence[DevicePicture], pictures), rows)
            resampler.launch(stream, table, images)
            self.engine.run(images, outputs, stream)
            finish = self.task.launch(GpuBatch(stream, table, rows, outputs, size))
        finally:
            # Even after an error, the pictures must outlive the kernels that read them.
            stream.wait()
        return finish()
