"""Runs a device and engine beside the CPU reference, and finds the first stage that differs.

Each stage is fed the reference's own input to it.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from ...devices.base import Array, CpuDevice, Device, Stream, Tensor, cpu_count
from ...devices.gpu import GpuDevice, GpuStream
from ...engines import engine_for_built_file
from ...engines.base import run_in_last_row
from ...errors import ModelError, SourceError
from ...frames import DevicePicture, HostPicture, Picture
from ...media.decode.hardware import open_decoders
from ...media.decode.session import DecodeOptions
from ...media.decode.video_reader import VideoReader
from ...models import settings
from ...models.hub import model_path
from ...models.loaded import LoadedModel, errors_naming
from ...models.loading import OnnxModel
from ...models.model_file import ModelFile
from ...models.preprocess import upload_rows
from ...models.tasks.base import GpuBatch, Output
from ...sources.names import printable
from . import differences
from .differences import Comparison, InputComparison, OutputComparison, ResultComparison
from .recipe import FrameRoi, recipe

# Frames are at most this far apart by default, so that a long video is not decoded to its end.
_MAX_SPACING = 30
_QUANTISING = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})


@dataclass(frozen=True)
class StageReport:
    """How one stage compared with the reference.

    Attributes:
        product: What it makes, which is what was compared.
        agrees: None if both sides run the same code here, so that there is nothing to compare.
        example: Where they differ: a frame's number, and what differs in it.
    """

    name: str
    product: str
    agrees: bool | None
    measure: str
    example: tuple[int, str] | None


@dataclass(frozen=True)
class VerifyReport:
    """What ran on each side, the preprocessing in words, and how each stage compared."""

    chosen: str
    reference: str
    frames: list[int]
    recipe: dict[str, str]
    stages: list[StageReport]

    @property
    def differing(self) -> list[StageReport]:
        return [stage for stage in self.stages if stage.agrees is False]


def verify(
    spec: settings.ModelSpec,
    video: Path,
    device: Device,
    engine: str,
    *,
    decoder: str = "auto",
    frames: int,
    every: int | None = None,
) -> VerifyReport:
    """Compare up to so many frames, `every` apart; by default they spread over a short video."""
    pool = open_decoders(decoder, device, capacity=1)
    with ExitStack() as stack:
        with _naming(video):
            software = stack.enter_context(
                closing(VideoReader(video, DecodeOptions(codec_threads=cpu_count())))
            )
        with errors_naming(spec.file):
            path = model_path(spec.file)
            if builder := engine_for_built_file(path):
                raise ModelError(
                    "a built engine has no ONNX graph to serve as the reference. Give the ONNX "
                    f"file that it was built from, with --engine {builder.name}."
                )
            file = ModelFile(settings.model(spec, check_engine=False), path, engine)
            onnx, stream = OnnxModel(file, cpu_count()), device.stream()
            model = onnx.load(device, [stream], threading.Event())
        every = every or min(max(software.expected_frames // frames, 1), _MAX_SPACING)
        stack.enter_context(stream.lock)
        stack.enter_context(device.activate())
        hardware = None
        if pool:
            stack.callback(pool.close)
            with _naming(video):
                reader = VideoReader(video, DecodeOptions(hardware=pool))
            stack.callback(reader.close)
            hardware = reader if reader.decoder != "software" else None
        verifier = _Verifier(onnx, model, stream, hardware is not None)
        for number in range(0, frames * every, every):
            skipped = every - 1 if number else 0
            with _naming(video):
                picture = _next_picture(software, skipped)
                decoded = _next_picture(hardware, skipped) if hardware else picture
            if picture is None or decoded is None:
                if picture is not decoded:
                    verifier.decoder.fail(number, "only one of the decoders gives this frame")
                break
            with errors_naming(spec.file):
                verifier.add(number, cast(HostPicture, picture), decoded)
        return verifier.report(hardware.decoder if hardware else "software")


@contextmanager
def _naming(video: Path) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise SourceError(f"{printable(str(video))}: {error}") from error


def _next_picture(reader: VideoReader, skipped: int) -> Picture | None:
    if not all(reader.read(wanted=False) for _ in range(skipped)):
        return None
    frame = reader.read()
    return frame[1] if frame else None


class _Verifier:
    """Feeds frames through both sides' stages, and keeps a comparison for each stage."""

    def __init__(
        self, onnx: OnnxModel, model: LoadedModel, stream: Stream, hardware_decodes: bool
    ) -> None:
        self._model, self._chosen = model, _Stages(model, stream)
        reference = LoadedModel(model.file, onnx.info, onnx.reference, CpuDevice())
        self._reference = _Stages(reference, reference.device.stream())
        self._hardware_decodes = hardware_decodes
        self._on_gpu = isinstance(model.device, GpuDevice)
        self._frames: list[int] = []
        self._recipe: dict[str, str] = {}
        is_quantised = any(node.op_type in _QUANTISING for node in onnx.network.model.graph.node)
        noise = differences.QUANTISED if is_quantised else differences.HALF
        kernel = model.description.preprocess
        self.decoder = InputComparison(kernel, differences.DECODER_LEVELS)
        self._preprocessing = InputComparison(kernel, differences.PREPROCESSING_LEVELS)
        self._engine = OutputComparison(model.task, noise)
        # Keypoints and masks are not among the boxes that the raw outputs are compared by.
        self._engine_results = ResultComparison(model.task, noise)
        self._postprocessing = ResultComparison(model.task, differences.ROUNDING)
        self._whole = ResultComparison(model.task, noise)

    def add(self, frame: int, picture: HostPicture, decoded: Picture) -> None:
        model, reference, chosen = self._model, self._reference, self._chosen
        # Each batch size may run other kernels, so the frames cycle through them, largest first.
        sizes = model.engine.batch_sizes
        batch_size = sizes[-1 - len(self._frames) % len(sizes)]
        self._frames.append(frame)
        self._recipe = self._recipe or recipe(model.description, picture.format)

        at = FrameRoi.of(picture.format, model.description)
        image = reference.preprocess(picture, at)
        outputs = reference.infer(image, at, reference.model.engine.batch_sizes[0])
        results = reference.postprocess(outputs, picture, at)

        adopted = model.device.adopt(picture)
        if decoded is picture:
            decoded = adopted
        elif isinstance(decoded, HostPicture):
            decoded = model.device.adopt(decoded)
        decoded_at = FrameRoi.of(decoded.format, model.description)
        tensor = image
        if self._on_gpu:
            tensor = chosen.preprocess(adopted, at)
            self._preprocessing.add(frame, tensor, image)
        if _size(decoded) != _size(picture):
            self.decoder.fail(frame, f"the frame is {_size(decoded)}, not {_size(picture)}")
        elif self._hardware_decodes:
            self.decoder.add(frame, chosen.preprocess(decoded, decoded_at), tensor)

        raw = chosen.infer(image, at, batch_size)
        if [item.shape for item in raw] != [item.shape for item in outputs]:
            self._engine.fail(frame, "its outputs have other shapes")
            return
        self._engine.add(frame, raw, outputs, at.size)
        if model.task.finds_objects:
            found = reference.postprocess(raw, picture, at)
            self._engine_results.add(frame, found, results, at.step)
        if self._on_gpu:
            pairs = zip(outputs, raw, strict=True)
            same = [np.ascontiguousarray(output, like.dtype) for output, like in pairs]
            found = chosen.postprocess(same, adopted, at)
            expected = reference.postprocess(same, picture, at)
            self._postprocessing.add(frame, found, expected, at.step)
        self._whole.add(frame, chosen.run(decoded, decoded_at, batch_size), results, at.step)

    def report(self, decoder: str) -> VerifyReport:
        model, reference = self._model, self._reference.model.engine
        final = "final objects" if model.task.finds_objects else "final answers"
        other_engine = model.engine.name != reference.name or self._on_gpu
        at_fault = self._engine.agrees and not self._engine_results.agrees
        engine = self._engine_results if at_fault else self._engine
        return VerifyReport(
            f"{model.device.name} ({model.device.description}), {decoder} decoding, "
            f"{model.engine.name} in {model.engine.precision or 'a precision of its own'}",
            f"cpu, software decoding, {reference.name} in {reference.precision}",
            self._frames,
            self._recipe,
            [
                _stage("decoder", "input tensor", self.decoder, self._hardware_decodes),
                _stage("preprocessing", "input tensor", self._preprocessing, self._on_gpu),
                _stage("engine", "raw output", engine, other_engine),
                _stage("postprocessing", final, self._postprocessing, self._on_gpu),
                _stage("end to end", final, self._whole, other_engine or self._hardware_decodes),
            ],
        )


def _size(picture: Picture) -> str:
    return f"{picture.format.width}x{picture.format.height}"


def _stage(name: str, product: str, comparison: Comparison, runs_other_code: bool) -> StageReport:
    if not runs_other_code:
        return StageReport(name, product, None, "the same code as the reference", None)
    example = None if comparison.agrees else comparison.first
    return StageReport(name, product, comparison.agrees, comparison.measure, example)


@dataclass(frozen=True)
class _Stages:
    """A model's stages, each run on any input. Call it inside `activate`, holding the stream."""

    model: LoadedModel
    stream: Stream

    def _buffers(self, at: FrameRoi) -> tuple[Tensor, list[Tensor]]:
        model = self.model
        images, outputs = model.prepare(self.stream, at.size)[model.engine.batch_sizes[0]]
        return images.rows(0, 1), [output.rows(0, 1) for output in outputs]

    def preprocess(self, picture: Picture, at: FrameRoi) -> Array:
        stream, info = self.stream, self.model.description
        if not isinstance(stream, GpuStream):
            image = np.empty(info.sizes.tensor_shape(at.size), np.float32)
            info.preprocess.fill(cast(HostPicture, picture), at.rows[0], image)
            return image
        images, _ = self._buffers(at)
        found = np.empty(images.shape, images.dtype)
        try:
            table = upload_rows(stream, [cast(DevicePicture, picture)], at.rows)
            info.preprocess.launch(stream, table, images)
            stream.download(images, found, "checks")
        finally:
            stream.wait()
        return found.reshape(found.shape[1:])

    def infer(self, image: Array, at: FrameRoi, batch_size: int) -> list[Array]:
        self.model.prepare(self.stream, at.size)
        return run_in_last_row(self.model.engine, image, batch_size, self.stream)

    def postprocess(self, outputs: Sequence[Array], picture: Picture, at: FrameRoi) -> Output:
        """On a GPU, the outputs must have the shapes and types of its engine's."""
        if not isinstance(stream := self.stream, GpuStream):
            return self.model.task.read(at.rows, [item[None] for item in outputs], at.size)
        _, tensors = self._buffers(at)
        try:
            for output, tensor in zip(outputs, tensors, strict=True):
                stream.upload(output, tensor, "checks")
            table = upload_rows(stream, [cast(DevicePicture, picture)], at.rows)
            finish = self.model.task.launch(GpuBatch(stream, table, at.rows, tensors, at.size))
        finally:
            stream.wait()
        return finish()

    def run(self, picture: Picture, at: FrameRoi, batch_size: int) -> Output:
        rows = at.rows.repeat(batch_size)
        output = self.model.run(self.stream, [picture] * batch_size, rows, at.size)
        return output[batch_size - 1 : batch_size]
