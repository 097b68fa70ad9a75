"""Feeds frames to both sides, each stage from the reference's own input to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from ...devices.base import Device, Stream, cpu_count
from ...devices.gpu import GpuDevice
from ...engines.network import Network
from ...errors import ModelError, SourceError
from ...frames import HostPicture, Picture
from ...media.decode.hardware import open_decoders
from ...media.decode.reader import VideoReader
from ...models import settings
from ...models.hub import model_path
from ...models.info import errors_naming
from ...models.loaded import LoadedModel
from ...models.loading import BUILT_SUFFIXES, load_model
from ...sources.names import printable
from . import tolerances
from .recipe import level_gains, recipe
from .results import ResultTally
from .sides import Chosen, Placement, Reference
from .tensors import InputTally, OutputTally, Tally

# Unless told otherwise, so that a long video is not decoded to its end.
_WIDEST_SPACING = 30
_QUANTISING = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})


@dataclass(frozen=True)
class Stage:
    """
    Attributes:
        product: What it makes, which is what was compared.
        agrees: None if both sides run the same code here, so that there is nothing to compare.
        example: Where they part: a frame's number, and what differs in it.
    """

    name: str
    product: str
    agrees: bool | None
    measure: str
    example: tuple[int, str] | None


@dataclass(frozen=True)
class Report:
    chosen: str
    reference: str
    frames: list[int]
    recipe: dict[str, str]
    stages: list[Stage]

    @property
    def parted(self) -> list[Stage]:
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
) -> Report:
    """Compare up to so many frames, `every` apart; by default they are spread over a short video.

    Raises:
        VideoInferError: If the model or the video cannot be run at all.
    """
    pool = open_decoders(decoder, device, capacity=1)
    with ExitStack() as stack:
        with _naming(video):
            software = stack.enter_context(closing(VideoReader(video, codec_threads=cpu_count())))
        with errors_naming(spec.file):
            path = model_path(spec.file)
            if path.suffix.lower() in BUILT_SUFFIXES:
                raise ModelError(
                    "a built engine has no ONNX graph to serve as the reference. Give the ONNX "
                    "file that it was built from, with --engine tensorrt or migraphx."
                )
            network = Network.load(path)
        stream, unchecked = device.stream(), settings.model(spec, check_engine=False)
        model = load_model(unchecked, device, [stream], engine, cpu_count())
        every = every or min(max(software.expected_frames // frames, 1), _WIDEST_SPACING)
        stack.enter_context(stream.lock)
        stack.enter_context(device.activate())
        hardware = None
        if pool:
            stack.callback(pool.close)
            with _naming(video):
                reader = VideoReader(video, codec_threads=1, hardware=pool)
            stack.callback(reader.close)
            hardware = reader if reader.decoder != "software" else None
        with errors_naming(spec.file):
            comparison = _Comparison(network, model, stream, hardware is not None)
        for number in range(0, frames * every, every):
            skipped = every - 1 if number else 0
            with _naming(video):
                picture = _next_picture(software, skipped)
                decoded = _next_picture(hardware, skipped) if hardware else picture
            if picture is None or decoded is None:
                if picture is not decoded:
                    comparison.decoder.fail(number, "only one of the decoders gives this frame")
                break
            with errors_naming(spec.file):
                comparison.add(number, cast(HostPicture, picture), decoded)
        return comparison.report(hardware.decoder if hardware else "software")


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


class _Comparison:
    def __init__(
        self, network: Network, model: LoadedModel, stream: Stream, decodes_apart: bool
    ) -> None:
        self._model, self._chosen = model, Chosen(model, stream)
        self._reference = Reference(network, model.description, cpu_count())
        self._decodes_apart = decodes_apart
        self._on_gpu = isinstance(model.device, GpuDevice)
        self._frames: list[int] = []
        self._recipe: dict[str, str] = {}
        is_quantised = any(node.op_type in _QUANTISING for node in network.model.graph.node)
        noise = tolerances.QUANTISED if is_quantised else tolerances.HALF
        gains = level_gains(model.description)
        self.decoder = InputTally(gains, tolerances.DECODER_LEVELS)
        self._preprocessing = InputTally(gains, tolerances.PREPROCESSING_LEVELS)
        self._engine = OutputTally(model.task, noise)
        # Keypoints and masks are not among the boxes that the raw outputs are compared by.
        self._engine_results = ResultTally(model.task, noise)
        self._postprocessing = ResultTally(model.task, tolerances.ROUNDING)
        self._whole = ResultTally(model.task, noise)

    def add(self, frame: int, picture: HostPicture, decoded: Picture) -> None:
        model, reference, chosen = self._model, self._reference, self._chosen
        # Each batch size may run other kernels, so the frames take turns, from the largest down.
        sizes = model.engine.batch_sizes
        batch_size = sizes[-1 - len(self._frames) % len(sizes)]
        self._frames.append(frame)
        self._recipe = self._recipe or recipe(model.description, picture.format)

        at = Placement.of(picture.format, model.description)
        image = reference.preprocess(picture, at)
        outputs = reference.infer(image)
        results = reference.postprocess(outputs, at)

        adopted = model.device.adopt(picture)
        if decoded is picture:
            decoded = adopted
        elif isinstance(decoded, HostPicture):
            decoded = model.device.adopt(decoded)
        decoded_at = Placement.of(decoded.format, model.description)
        tensor = image
        if self._on_gpu:
            tensor = chosen.preprocess(adopted, at)
            self._preprocessing.add(frame, tensor, image)
        if _size(decoded) != _size(picture):
            self.decoder.fail(frame, f"the frame is {_size(decoded)}, not {_size(picture)}")
        elif self._decodes_apart and self._on_gpu:
            self.decoder.add(frame, chosen.preprocess(decoded, decoded_at), tensor)
        elif self._decodes_apart:
            own = reference.preprocess(cast(HostPicture, decoded), decoded_at)
            self.decoder.add(frame, own, tensor)

        raw = chosen.infer(image, at, batch_size)
        if [item.shape for item in raw] != [item.shape for item in outputs]:
            self._engine.fail(frame, "its outputs have other shapes")
            return
        self._engine.add(frame, raw, outputs, at.size)
        if model.task.finds_objects:
            self._engine_results.add(frame, reference.postprocess(raw, at), results, at)
        if self._on_gpu:
            same = [
                np.ascontiguousarray(output, like.dtype)
                for output, like in zip(outputs, raw, strict=True)
            ]
            found = chosen.postprocess(same, adopted, at)
            self._postprocessing.add(frame, found, reference.postprocess(same, at), at)
        self._whole.add(frame, chosen.run(decoded, decoded_at, batch_size), results, at)

    def report(self, decoder: str) -> Report:
        model, reference = self._model, self._reference.engine
        final = "final objects" if model.task.finds_objects else "final answers"
        other_engine = model.engine.name != reference.name or self._on_gpu
        at_fault = self._engine.agrees and not self._engine_results.agrees
        engine = self._engine_results if at_fault else self._engine
        return Report(
            f"{model.device.name} ({model.device.description}), {decoder} decoding, "
            f"{model.engine.name} in {model.engine.precision or 'a precision of its own'}",
            f"cpu, software decoding, {reference.name} in {reference.precision}",
            self._frames,
            self._recipe,
            [
                _stage("decoder", "input tensor", self.decoder, self._decodes_apart),
                _stage("preprocessing", "input tensor", self._preprocessing, self._on_gpu),
                _stage("engine", "raw output", engine, other_engine),
                _stage("postprocessing", final, self._postprocessing, self._on_gpu),
                _stage("end to end", final, self._whole, other_engine or self._decodes_apart),
            ],
        )


def _size(picture: Picture) -> str:
    return f"{picture.format.width}x{picture.format.height}"


def _stage(name: str, product: str, tally: Tally, differs: bool) -> Stage:
    if not differs:
        return Stage(name, product, None, "the same code as the reference", None)
    return Stage(name, product, tally.agrees, tally.measure, None if tally.agrees else tally.first)
