"""A loaded model: regions of pictures in, objects or answers out, one batch at a time."""

from __future__ import annotations

import functools
import threading
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, cast

import numpy as np

from ..devices.base import Device, Stream, Tensor
from ..devices.gpu import GpuDevice, GpuStream
from ..errors import DeviceError, ModelError, SettingsError
from ..frames import DevicePicture, HostPicture, Layout, Picture, picture_format
from ..util.stamps import Stamps
from .input_sizes import InputSizes
from .preprocess import PreprocessKernel, RoiTable, frame_roi, packed_rows
from .settings import HeightWidth, Settings
from .tasks.base import GpuBatch, Output, Selection, SharedTask, Task, join_outputs
from .tasks.host import RawTask

if TYPE_CHECKING:
    # Describing a graph must not load ONNX.
    from ..engines.base import Engine
    from .gpu_batch import StagedBatch

_Buffers = tuple[Tensor, list[Tensor]]
# Capturing a CUDA graph pauses every source, and costs about as much as padding this many batches
# to the largest size. So a batch size gets its own graph only after so many runs.
_RUNS_WORTH_A_CAPTURE = 32


@contextmanager
def errors_naming(file: str) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except (ModelError, SettingsError, DeviceError) as error:
        raise type(error)(f"{file}: {error}") from error
    except OSError as error:
        raise ModelError(f"{file}: {error}") from error


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """How to feed a model and read its outputs.

    Attributes:
        row_bytes: The input and outputs of one image of the default size.
        fingerprint: Equal for two models only if their weights and preprocessing are.
        digest: The hash of its file.
        given: The caller's settings and those of its settings file, without its metadata's.
        exported: The settings that depend on its exporter's files, which `digest` does not cover.
        data_files: The stamps of its external data, by which a reload notices a change.
    """

    sizes: InputSizes
    preprocess: PreprocessKernel
    task: Task
    row_bytes: int
    fingerprint: str
    digest: str
    given: Settings
    exported: Mapping[str, object]
    data_files: Stamps = ()

    @property
    def settings(self) -> Settings:
        return self.task.settings

    @property
    def gpu_batch_size(self) -> int:
        """The default on a GPU: 32, or fewer if its tensors would pass 256 MB.

        A model that large fills the GPU anyway. One for small crops needs 128 to fill it.
        """
        if self.row_bytes * 128 <= 64e6:
            return 128
        return next((rows for rows in (32, 16, 8) if rows * self.row_bytes <= 256e6), 4)


class _Family:
    """The buffers shared by models with one architecture, preprocessing and postprocessing."""

    def __init__(self) -> None:
        # For each stream and input size, by the number of rows.
        self.buffers: dict[tuple[Stream, HeightWidth], dict[int, _Buffers]] = {}
        self.batches: dict[tuple[Stream, HeightWidth], dict[int, StagedBatch]] = {}
        self.unprepared_runs = Counter[tuple[Stream, HeightWidth, int]]()


_families = weakref.WeakValueDictionary[Hashable, _Family]()
_joining = threading.Lock()


class LoadedModel:
    """Runs batches of a model: preprocessing, its engine, and its task's postprocessing.

    Threads may use it at once, each holding a stream of its own, inside `Device.activate`.

    Attributes:
        batch_key: Models that have it in common can share a batch, and have one `batch_size`.
    """

    def __init__(self, file: str, description: ModelInfo, engine: Engine, device: Device) -> None:
        self.file = file
        self.description = description
        self.engine = engine
        self.device = device
        self.task = task = description.task
        self.settings = description.settings
        self.name = self.settings.name or file
        self.batch_size = engine.batch_sizes[-1]
        postprocess = type(task), task.key if isinstance(task, SharedTask) else task.finds_objects
        key = device, engine.architecture, repr(description.preprocess.recipe), postprocess
        with _joining:
            self._family = _families.setdefault(key, _Family())
        self.batch_key: Hashable = self._family if engine.mixes_weights else (self._family, engine)
        self._prepared: set[tuple[Stream, HeightWidth]] = set()

    def is_prepared(self, stream: Stream, size: HeightWidth) -> bool:
        return (stream, size) in self._prepared

    def compile(self, size: HeightWidth) -> None:
        """The part of `prepare` that can take minutes. Hold no stream, nor `Device.activate`."""
        self.engine.compile(self.description.sizes.tensor_shape(size))

    def prepare(
        self, stream: Stream, size: HeightWidth, *, every_batch_size: bool = True
    ) -> dict[int, _Buffers]:
        """Make ready for this input size, so that no later batch stalls. Gives each size's tensors.

        Without `every_batch_size` that is only for the largest, and `run` does the rest as needed.
        """
        buffers = self._buffers(stream, size)
        if not self.is_prepared(stream, size):
            for rows in buffers if every_batch_size else [self.batch_size]:
                if isinstance(stream, GpuStream):
                    batch = self._family.batches[stream, size][rows]
                    batch.stage()
                    self.engine.prepare_batch(batch, stream)
                else:
                    self.engine.prepare(*buffers[rows], stream)
            if every_batch_size or len(buffers) == 1:
                self._prepared.add((stream, size))
        return buffers

    def _buffers(self, stream: Stream, size: HeightWidth) -> dict[int, _Buffers]:
        if buffers := self._family.buffers.get((stream, size)):
            return buffers
        shape, max_rows = self.description.sizes.tensor_shape(size), self.batch_size
        images = self.engine.input_tensor(stream, (max_rows, *shape))
        outputs = [
            stream.scratch(f"output {index}", (max_rows, *spec.shape), spec.dtype)
            for index, spec in enumerate(self.engine.output_specs(shape))
        ]
        # Largest first: smaller batches then fit in the memory that it has taken.
        buffers = {
            rows: (images.rows(0, rows), [output.rows(0, rows) for output in outputs])
            for rows in reversed(self.engine.batch_sizes)
        }
        if isinstance(stream, GpuStream):
            from .gpu_batch import StagedBatch

            self._family.batches[stream, size] = {
                rows: StagedBatch(stream, size, tensors, self.description.preprocess, self.task)
                for rows, tensors in buffers.items()
            }
        self._family.buffers[stream, size] = buffers
        return buffers

    @functools.cached_property
    def _selection(self) -> bytes:
        own = self.task.selection if isinstance(self.task, SharedTask) else Selection()
        return own.packed(cast(GpuDevice, self.device))

    def run_blank(self, stream: GpuStream) -> None:
        """Warm up on a small picture that is on the device already. A user's head never sees it."""
        if not isinstance(self.task, RawTask):
            pixels = stream.scratch("blank", (8, 8, 3), np.uint8)
            size = self.description.sizes.default
            format = picture_format(Layout((3,)), (8, 8), np.eye(3, 4))
            rows = frame_roi(format, size, self.settings)
            self.run(stream, [DevicePicture(format, (pixels.pointer,), (24,), pixels)], rows, size)

    def _padded(self, stream: Stream, size: HeightWidth, rows: int) -> int:
        """The batch size that runs so many rows."""
        batch_sizes, runs = self.engine.batch_sizes, self._family.unprepared_runs
        padded = batch_sizes[bisect_left(batch_sizes, rows)]
        captures = self.engine.captures_each_batch and isinstance(stream, GpuStream)
        if not captures or self.is_prepared(stream, size):
            return padded
        runs[stream, size, padded] += 1
        return padded if runs[stream, size, padded] > _RUNS_WORTH_A_CAPTURE else self.batch_size

    def run(
        self,
        stream: Stream,
        pictures: Sequence[Picture],
        rows: RoiTable,
        size: HeightWidth,
        models: Sequence[LoadedModel] = (),
    ) -> Output:
        """Run up to `batch_size` rows, each with its picture, and wait for them.

        `models` has each row's, if not all are this one's. They must have its `batch_key`.
        """
        models, padded = models or [self] * len(rows), self._padded(stream, size, len(rows))
        images, outputs = self._buffers(stream, size)[padded]
        if isinstance(stream, GpuStream):
            packed = packed_rows(cast(Sequence[DevicePicture], pictures), rows)
            batch = self._family.batches[stream, size][padded]
            try:
                batch.stage(packed, b"".join([model._selection for model in models]))
                collect = self.engine.run_batch(batch, stream, [model.engine for model in models])
            finally:
                # Even after an error, the pictures must outlive the kernels that read them.
                stream.wait()
            if collect:
                return collect(rows, [model.task for model in models])
        else:
            for picture, row, image in zip(pictures, rows, images.array, strict=False):
                self.description.preprocess.fill(cast(HostPicture, picture), row, image)
            self.engine.run(images, outputs, stream)

        parts, start = [], 0
        for model, run in groupby(models):
            count = len(list(run))
            own, tensors = rows[start : start + count], [o.rows(start, count) for o in outputs]
            if isinstance(stream, GpuStream):
                table = batch.table.rows(start, count)
                finish = model.task.launch(GpuBatch(stream, table, own, tensors, size))
                stream.wait()
                parts.append(finish())
            else:
                parts.append(model.task.read(own, [tensor.array for tensor in tensors], size))
            start += count
        return join_outputs(parts)
