"""Compares an engine with ONNX Runtime on one photograph, to catch one that is plainly wrong."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from importlib import resources
from typing import Any

import cv2
import numpy as np

from ..devices.base import Array, CpuStream, Stream
from ..engines.base import Engine, run_in_last_row
from ..errors import ModelError
from ..frames import HostPicture, rgb_picture
from ..util import memo
from .loaded import ModelInfo
from .preprocess import frame_roi
from .settings import Settings


class EngineCheck:
    """Checks one model: call `run` while holding a stream, and `require_agreement` after that.

    The engine runs every time. But outputs that have passed before, bit for bit, pass again
    without the reference, which is the slow part.

    Args:
        reference: Gives the reference engine, if it turns out to be needed.
    """

    def __init__(self, reference: Callable[[], Engine], model: ModelInfo) -> None:
        self._reference, self._model = reference, model
        picture, size = _photograph(), model.sizes.default
        [row] = frame_roi(picture.format, size, Settings(resize="stretch"))
        self._image = np.empty(model.sizes.tensor_shape(size), np.float32)
        model.preprocess.fill(picture, row, self._image)

    def run(self, engine: Engine, stream: Stream) -> list[Array]:
        return run_in_last_row(engine, self._image, engine.batch_sizes[-1], stream)

    def require_agreement(self, engine: Engine, found: list[Array]) -> None:
        model, task = self._model, type(self._model.task)
        reading = task.__module__, task.__qualname__, model.settings
        key = "passed", model.digest, reading, _digest([self._image, *found])
        if memo.recall(key) is not None:
            return
        if fault := self._fault(found):
            # Only an engine that was given fp16 can be asked for fp32: providers choose their own.
            advice = "precision fp32 or " if engine.precision == "fp16" else ""
            raise ModelError(
                f"the {engine.name} engine disagrees with ONNX Runtime on a test picture: {fault}. "
                f"Try {advice}another engine. To use it anyway, pass "
                "--skip-engine-check or set check_engine to false."
            )
        memo.remember(key, b"")

    def _fault(self, found: list[Array]) -> str | None:
        reference = self._reference()
        expected = run_in_last_row(reference, self._image, reference.batch_sizes[0], CpuStream())
        if [item.shape for item in found] != [item.shape for item in expected]:
            return "its outputs have other shapes"
        pairs = zip(found, expected, strict=True)
        if any(np.isfinite(ours).sum() < np.isfinite(theirs).sum() for ours, theirs in pairs):
            return "its outputs hold NaN or infinity"
        return self._model.task.disagreement(found, expected, self._model.sizes.default)


@functools.cache
def _photograph() -> HostPicture:
    content = resources.files(__package__).joinpath("astronaut.jpg").read_bytes()
    pixels: Any = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
    return rgb_picture(pixels)


def _digest(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr((array.shape, array.dtype.str)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
