"""Compares an engine with ONNX Runtime on one photograph, to catch one that is plainly wrong."""

from __future__ import annotations

from importlib import resources
from typing import Any

import cv2
import numpy as np

from ..devices.base import Stream
from ..devices.cpu import CpuStream
from ..engines.base import Array, Engine, run_from_host
from ..errors import ModelError
from ..pictures import rgb_picture
from .description import Description
from .geometry import place

_BEST = 10
# fp16 moves a score by a hundredth and a box by a pixel; INT8 by a few times that.
_SCORE_SLACK = 0.2
_BOX_SLACK = 0.05


def check_engine(engine: Engine, reference: Engine, model: Description, stream: Stream) -> None:
    """Raise unless the strongest candidates of each are among the other's.

    Candidates are compared, not tensors, since a top-k in the model may order them differently.
    They need not be confident, so this also tests a model that knows nothing in the photograph.
    """
    size, head = model.sizes.usual, model.selector.head
    photo: Any = cv2.imdecode(
        np.frombuffer(
            resources.files(__package__).joinpath("astronaut.jpg").read_bytes(), np.uint8
        ),
        cv2.IMREAD_COLOR_RGB,
    )
    picture = rgb_picture(photo)
    image = np.empty(model.sizes.tensor_shape(size), np.float32)
    model.preprocessor.fill(picture, place(picture.format, size, "stretch"), image)

    def last_row(runner: Engine, rows: int, on: Stream) -> list[Array]:
        images = np.zeros((rows, *image.shape), runner.input_dtype)
        images[-1] = image
        return [output[-1] for output in run_from_host(runner, images, on)]

    expected = last_row(reference, reference.batch_sizes[0], CpuStream())
    found = last_row(engine, engine.batch_sizes[-1], stream)
    if [item.shape for item in found] != [item.shape for item in expected]:
        fault = "its outputs have other shapes"
    elif any(
        np.isfinite(a).sum() < np.isfinite(b).sum() for a, b in zip(found, expected, strict=True)
    ):
        fault = "its outputs hold NaN or infinity"
    else:
        ours, theirs = (head.candidates(outputs, size, 0.0) for outputs in (found, expected))
        missing, invented = _unmatched(theirs, ours, max(size)), _unmatched(ours, theirs, max(size))
        if max(missing, invented) <= _BEST // 3:
            return
        fault = f"of the {_BEST} strongest boxes it loses {missing} and invents {invented}"
    raise ModelError(
        f"the {engine.name} engine disagrees with ONNX Runtime on a test picture: {fault}. "
        "Try precision fp32 or another engine. To use it anyway, pass --skip-engine-check or set "
        "check_engine to false."
    )


def _unmatched(candidates: Array, others: Array, side: int) -> int:
    """How many of the strongest candidates have no like among the others."""
    count = 0
    for candidate in candidates[np.argsort(-candidates[:, 4])[:_BEST]]:
        if candidate[4] < 1e-6:  # fp16 may round such a score to nothing.
            break
        gaps = np.abs(others - candidate)
        slack = max(_BOX_SLACK * (candidate[2:4] - candidate[:2]).max(), side / 100)
        alike = (gaps[:, :4].max(axis=1) <= slack) & (gaps[:, 4] <= _SCORE_SLACK)
        # Among weak scores, noise decides the class.
        count += not (alike & ((gaps[:, 5] == 0) | (candidate[4] < 0.5))).any()
    return count
