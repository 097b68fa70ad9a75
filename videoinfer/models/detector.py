"""A loaded detector: pictures in, objects out, one batch at a time."""

from __future__ import annotations

import functools
import logging
from bisect import bisect_left
from collections.abc import Sequence
from typing import cast

import numpy as np

from ..devices.base import Stream, Tensor
from ..devices.gpu import GpuStream
from ..engines.base import Engine
from ..pictures import DevicePicture, HostPicture, Picture, PictureFormat
from ..results import Objects
from .description import Description
from .geometry import Placement, place
from .rows import upload_rows
from .selection import Tables

log = logging.getLogger(__name__)

_Buffers = tuple[Tensor, list[Tensor]]


class Detector:
    """Threads may use it at once, each holding a stream of its own, inside `Device.working`."""

    def __init__(self, file: str, description: Description, engine: Engine) -> None:
        settings = description.settings
        self.file = file
        self.name = settings.name or file
        self.description = description
        self.engine = engine
        self.batch_size = engine.batch_sizes[-1]
        timeout = settings.batch_timeout_seconds
        self.batch_timeout_seconds = 0.01 if timeout is None else timeout
        self._names = np.array(description.names, object)
        self._buffers: dict[tuple[Stream, tuple[int, int]], dict[int, _Buffers]] = {}
        self._warned_of_limit = False

    def placement(self, format: PictureFormat) -> Placement:
        """Where whole frames of this format go. It depends on them alone, never on batch-mates."""
        return _whole_frame(self.description, format)

    def prepare(self, stream: Stream, size: tuple[int, int]) -> dict[int, _Buffers]:
        """Make ready for every batch size at this input size, so that no later batch stalls."""
        if (stream, size) not in self._buffers:
            shape, most = self.description.sizes.tensor_shape(size), self.batch_size
            images = stream.scratch("images", (most, *shape), self.engine.input_dtype)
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

    def detect(
        self, stream: Stream, pictures: Sequence[Picture], placements: Sequence[Placement]
    ) -> list[Objects]:
        """Run up to `batch_size` pictures whose placements have one size, and wait for them."""
        size, batch_sizes = placements[0].size, self.engine.batch_sizes
        padded = batch_sizes[bisect_left(batch_sizes, len(pictures))]
        images, outputs = self.prepare(stream, size)[padded]
        preprocessor, selector = self.description.preprocessor, self.description.selector
        if isinstance(stream, GpuStream):
            try:
                rows = upload_rows(stream, cast(Sequence[DevicePicture], pictures), placements)
                preprocessor.launch(stream, rows, images)
                self.engine.run(images, outputs, stream)
                tables = selector.launch(stream, rows, outputs, size)
            finally:
                # Even after an error, the pictures must outlive the kernels that read them.
                stream.wait()
        else:
            for picture, placement, image in zip(pictures, placements, images.array, strict=False):
                preprocessor.fill(cast(HostPicture, picture), placement, image)
            self.engine.run(images, outputs, stream)
            tables = selector.select([output.array for output in outputs], placements)
        return self._objects(tables)

    def _objects(self, tables: Tables) -> list[Objects]:
        """Cut a batch's tables into one set of arrays, of which each frame gets a slice."""
        counts = tables[:, 0, 0].astype(int)
        if tables[:, 0, 1].any() and not self._warned_of_limit:
            self._warned_of_limit = True
            log.warning(
                "%s found more than %d objects in a frame and kept the best. Raise max_objects.",
                self.name,
                tables.shape[1] - 1,
            )
        lines = tables[:, 1 : 1 + counts.max()]
        # A box that lay wholly in the padding has been clipped to nothing.
        real = (lines[..., 2] > lines[..., 0]) & (lines[..., 3] > lines[..., 1])
        real &= np.arange(lines.shape[1]) < counts[:, None]
        lines = lines[real]
        xyxy, confidence = lines[:, :4].copy(), lines[:, 4].copy()
        class_id = lines[:, 5].astype(np.int32)
        labels, models = self._names[class_id], np.empty(len(lines), object)
        models.fill(self.name)
        ends = real.sum(axis=1).cumsum().tolist()
        return [
            Objects(xyxy[rows], confidence[rows], class_id[rows], labels[rows], models[rows])
            for rows in map(slice, [0, *ends], ends)
        ]


@functools.lru_cache(maxsize=1024)
def _whole_frame(description: Description, format: PictureFormat) -> Placement:
    size = description.sizes.fitting(format.width, format.height)
    return place(format, size, description.settings.resize or "letterbox")
