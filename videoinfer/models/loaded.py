"""A loaded model: regions of pictures in, objects or answers out, one batch at a time."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from ..devices.base import Device, Shape, Stream, Tensor
from ..devices.gpu import GpuStream
from ..errors import DeviceError, ModelError, SettingsError
from ..frames import DevicePicture, HostPicture, Layout, Picture, picture_format
from .preprocess import PreprocessKernel, RoiTable, frame_roi, upload_rows
from .settings import HeightWidth, Settings
from .tasks.base import GpuBatch, Output, Task, task_class
from .tasks.host import RawTask

if TYPE_CHECKING:
    # Describing a graph must not load ONNX.
    from ..engines.base import Engine
    from ..engines.network import InputSpec

_Buffers = tuple[Tensor, list[Tensor]]


@contextmanager
def errors_naming(file: str) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except (ModelError, SettingsError, DeviceError) as error:
        raise type(error)(f"{file}: {error}") from error
    except OSError as error:
        raise ModelError(f"{file}: {error}") from error


@dataclass(frozen=True)
class InputSizes:
    """The sizes, as height and width, in which a model takes its input.

    Its repr is part of the stored `fingerprint`, so neither its name nor its fields may change.

    Attributes:
        stride: For a model with free height and width, what both must be multiples of.
        focus: Whether each 2x2 block of pixels is folded into channels, as YOLOv5's Focus does.
    """

    largest: HeightWidth
    stride: int | None = None
    focus: bool = False

    @classmethod
    def of(cls, image: InputSpec, settings: Settings) -> InputSizes:
        focus = image.channels == 12
        asked = settings.size
        if image.height and image.width:
            fixed = image.height * (1 + focus), image.width * (1 + focus)
            if asked not in (None, fixed):
                raise SettingsError(f"size is {asked}, but the model is fixed at {fixed}")
            return cls(fixed, None, focus)
        stride = settings.stride or 32
        height, width = asked or (640, 640)
        # A pair that is not square is taken literally, and only detectors like other shapes.
        fitted = height == width and task_class(settings).finds_objects
        # RT-DETR is trained on squares alone.
        fitted &= settings.head != "rtdetr"
        if fitted and (height % stride or width % stride):
            raise SettingsError(f"size is {asked}, but must be a multiple of {stride}")
        return cls((height, width), stride if fitted else None, focus)

    def fitting(self, width: float, height: float) -> HeightWidth:
        """The smallest input that holds a picture of this shape at the model's resolution."""
        if self.stride is None:
            return self.largest
        scale = self.largest[0] / max(width, height)
        rows, columns = (
            math.ceil(max(1, round(side * scale)) / self.stride) for side in (height, width)
        )
        min_side = self.smallest[0]
        return max(rows * self.stride, min_side), max(columns * self.stride, min_side)

    @property
    def default(self) -> HeightWidth:
        """For 16:9 video."""
        return self.fitting(16, 9)

    @property
    def smallest(self) -> HeightWidth:
        if self.stride is None:
            return self.largest
        # Any thinner, and there are fewer anchors than the 300 that NMS-free models pick from.
        side = min(math.ceil(128 / self.stride) * self.stride, self.largest[0])
        return side, side

    def tensor_shape(self, size: HeightWidth) -> Shape:
        return (12, size[0] // 2, size[1] // 2) if self.focus else (3, *size)


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """How to feed a model and read its outputs.

    Attributes:
        row_bytes: The input and outputs of one image of the default size.
        fingerprint: Equal for two models only if their weights and preprocessing are.
        digest: Of its file.
        given: What the caller and its settings file say, without what its own file says.
    """

    sizes: InputSizes
    preprocess: PreprocessKernel
    task: Task
    row_bytes: int
    fingerprint: str
    digest: str
    given: Settings

    @property
    def settings(self) -> Settings:
        return self.task.settings

    @property
    def gpu_batch_size(self) -> int:
        """32, or fewer if its tensors would pass 256 MB: such a model fills the GPU anyway."""
        return next((rows for rows in (32, 16, 8) if rows * self.row_bytes <= 256e6), 4)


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
        self.task = description.task
        self.settings = description.settings
        self.name = self.settings.name or file
        self.batch_key: Hashable = object()
        self.batch_size = engine.batch_sizes[-1]
        timeout = self.settings.batch_timeout_seconds
        self.batch_timeout_seconds = 0.01 if timeout is None else timeout
        self._buffers: dict[tuple[Stream, HeightWidth], dict[int, _Buffers]] = {}

    def is_prepared(self, stream: Stream, size: HeightWidth) -> bool:
        return (stream, size) in self._buffers

    def compile(self, size: HeightWidth) -> None:
        """The part of `prepare` that can take minutes. Hold no stream, nor `Device.activate`."""
        self.engine.compile(self.description.sizes.tensor_shape(size))

    def prepare(self, stream: Stream, size: HeightWidth) -> dict[int, _Buffers]:
        """Make ready for every batch size at this input size, so that no later batch stalls."""
        if (stream, size) not in self._buffers:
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
            for arguments in buffers.values():
                self.engine.prepare(*arguments, stream)
            self._buffers[stream, size] = buffers
        return self._buffers[stream, size]

    def run_blank(self, stream: GpuStream) -> None:
        """Run one small picture that is on the device already. A user's head never sees it."""
        if not isinstance(self.task, RawTask):
            pixels = stream.scratch("blank", (8, 8, 3), np.uint8)
            size = self.description.sizes.default
            format = picture_format(Layout((3,)), (8, 8), np.eye(3, 4))
            rows = frame_roi(format, size, self.settings)
            self.run(stream, [DevicePicture(format, (pixels.pointer,), (24,), pixels)], rows, size)

    def run(
        self, stream: Stream, pictures: Sequence[Picture], rows: RoiTable, size: HeightWidth
    ) -> Output:
        """Run up to `batch_size` rows, each with its picture, and wait for them."""
        batch_sizes, preprocess = self.engine.batch_sizes, self.description.preprocess
        padded = batch_sizes[bisect_left(batch_sizes, len(rows))]
        images, outputs = self.prepare(stream, size)[padded]
        if not isinstance(stream, GpuStream):
            for picture, row, image in zip(pictures, rows, images.array, strict=False):
                preprocess.fill(cast(HostPicture, picture), row, image)
            self.engine.run(images, outputs, stream)
            return self.task.read(rows, [output.array for output in outputs], size)
        try:
            table = upload_rows(stream, cast(Sequence[DevicePicture], pictures), rows)
            preprocess.launch(stream, table, images)
            self.engine.run(images, outputs, stream)
            finish = self.task.launch(GpuBatch(stream, table, rows, outputs, size))
        finally:
            # Even after an error, the pictures must outlive the kernels that read them.
            stream.wait()
        return finish()
