"""Compares an engine with ONNX Runtime on one photograph, to catch one that is plainly wrong."""

from __future__ import annotations

from importlib import resources
from typing import Any

import cv2
import numpy as np

from ..devices.base import Stream
from ..devices.cpu import CpuStream
from ..engines.base import Engine, run_in_last_row
from ..errors import ModelError
from ..frames import rgb_picture
from .info import ModelInfo
from .roi_table import letterbox, whole_frame
from .settings import Settings


class EngineCheck:
    """Creating it runs the reference, which needs no GPU and can be done before one is taken."""

    def __init__(self, reference: Engine, model: ModelInfo) -> None:
        self._model = model
        content = resources.files(__package__).joinpath("astronaut.jpg").read_bytes()
        photo: Any = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
        picture, size = rgb_picture(photo), model.sizes.usual
        [row] = letterbox(
            picture.format, whole_frame(picture.format), size, Settings(resize="stretch")
        )
        self._image = np.empty(model.sizes.tensor_shape(size), np.float32)
        model.resampler.fill(picture, row, self._image)
        self._expected = run_in_last_row(
            reference, self._image, reference.batch_sizes[0], CpuStream()
        )

    def require_agreement(self, engine: Engine, stream: Stream) -> None:
        found = run_in_last_row(engine, self._image, engine.batch_sizes[-1], stream)
        expected = self._expected
        pairs = zip(found, expected, strict=True)
        if [item.shape for item in found] != [item.shape for item in expected]:
            fault: str | None = "its outputs have other shapes"
        elif any(np.isfinite(ours).sum() < np.isfinite(theirs).sum() for ours, theirs in pairs):
            fault = "its outputs hold NaN or infinity"
        else:
            fault = self._model.task.disagreement(found, expected, self._model.sizes.usual)
        if fault:
            # Only an engine that was given fp16 can be asked for fp32: providers choose their own.
            advice = "precision fp32 or " if engine.precision == "fp16" else ""
            raise ModelError(
                f"the {engine.name} engine disagrees with ONNX Runtime on a test picture: {fault}. "
                f"Try {advice}another engine. To use it anyway, pass "
                "--skip-engine-check or set check_engine to false."
            )
