"""The two ways through a model, cut into stages that can each be given any input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ...devices.base import Stream, Tensor
from ...devices.cpu import CpuStream
from ...devices.gpu import GpuStream
from ...engines.base import Array, run_in_last_row
from ...engines.network import Network
from ...engines.onnxruntime import OnnxRuntimeEngine
from ...frames import DevicePicture, HostPicture, Picture, PictureFormat
from ...models.info import ModelInfo, engine_options
from ...models.loaded import LoadedModel
from ...models.roi_table import RoiTable, letterbox, upload_rows, whole_frame
from ...models.tasks.base import GpuBatch, Output


@dataclass(frozen=True)
class Placement:
    """Where a whole frame goes in the model's input, as one row."""

    rows: RoiTable
    size: tuple[int, int]

    @classmethod
    def of(cls, format: PictureFormat, description: ModelInfo) -> Placement:
        size = description.sizes.fitting(format.width, format.height)
        return cls(letterbox(format, whole_frame(format), size, description.settings), size)


class Reference:
    """The CPU's preprocessing and postprocessing, and ONNX Runtime on the graph as exported."""

    def __init__(self, network: Network, description: ModelInfo, threads: int) -> None:
        options = engine_options(network.input, description.settings, 1, threads)
        self.engine = OnnxRuntimeEngine(network, options)
        self._description = description
        self._stream = CpuStream()

    def preprocess(self, picture: HostPicture, at: Placement) -> Array:
        image = np.empty(self._description.sizes.tensor_shape(at.size), np.float32)
        self._description.resampler.fill(picture, at.rows[0], image)
        return image

    def infer(self, image: Array) -> list[Array]:
        return run_in_last_row(self.engine, image, self.engine.batch_sizes[0], self._stream)

    def postprocess(self, outputs: Sequence[Array], at: Placement) -> Output:
        return self._description.task.read(at.rows, [item[None] for item in outputs], at.size)


class Chosen:
    """A model as a job runs it. Call it inside `Device.activate`, holding the stream."""

    def __init__(self, model: LoadedModel, stream: Stream) -> None:
        self._model = model
        self._stream = stream

    def _buffers(self, at: Placement) -> tuple[Tensor, list[Tensor]]:
        model = self._model
        images, outputs = model.prepare(self._stream, at.size)[model.engine.batch_sizes[0]]
        return images.first(1), [output.first(1) for output in outputs]

    def preprocess(self, picture: Picture, at: Placement) -> Array:
        """Only for a GPU, since a CPU runs the reference's code."""
        stream, (images, _) = cast(GpuStream, self._stream), self._buffers(at)
        found = np.empty(images.shape, images.dtype)
        try:
            table = upload_rows(stream, [cast(DevicePicture, picture)], at.rows)
            self._model.description.resampler.launch(stream, table, images)
            stream.download(images, found, "checks")
        finally:
            stream.wait()
        return found.reshape(found.shape[1:])

    def infer(self, image: Array, at: Placement, batch_size: int) -> list[Array]:
        self._model.prepare(self._stream, at.size)
        return run_in_last_row(self._model.engine, image, batch_size, self._stream)

    def postprocess(self, outputs: Sequence[Array], picture: Picture, at: Placement) -> Output:
        """Only for a GPU. The outputs must have the shapes and types of its engine's."""
        stream, (_, tensors) = cast(GpuStream, self._stream), self._buffers(at)
        try:
            for output, tensor in zip(outputs, tensors, strict=True):
                stream.upload(output, tensor, "checks")
            table = upload_rows(stream, [cast(DevicePicture, picture)], at.rows)
            finish = self._model.task.launch(GpuBatch(stream, table, at.rows, tensors, at.size))
        finally:
            stream.wait()
        return finish()

    def run(self, picture: Picture, at: Placement, batch_size: int) -> Output:
        rows = at.rows.repeat(batch_size)
        output = self._model.run(self._stream, [picture] * batch_size, rows, at.size)
        return output[batch_size - 1 : batch_size]
