"""Results as JSON Lines."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import msgspec
import numpy as np

from ..results import Result


class _Object(msgspec.Struct, gc=False):
    id: int
    box: list[float]
    label: str
    class_id: int
    score: float
    model: str


class _Record(msgspec.Struct, gc=False):
    source: str
    frame: int
    time: float
    width: int
    height: int
    objects: list[_Object]


_encoder = msgspec.json.Encoder()


def encode_lines(results: Sequence[Result]) -> bytes:
    """One line for each result. Rounding is done for all of them at once."""
    if not results:
        return b""
    parts = [result.objects for result in results]
    # Widened first, since a rounded float32 still prints as 410.20001220703125.
    boxes = iter(np.concatenate([part.xyxy for part in parts], dtype=float).round(1).tolist())
    scores = iter(
        np.concatenate([part.confidence for part in parts], dtype=float).round(4).tolist()
    )
    records = []
    for result, part in zip(results, parts, strict=True):
        count = len(part.xyxy)
        objects = map(
            _Object,
            range(count),
            islice(boxes, count),
            part.labels.tolist(),
            part.class_id.tolist(),
            islice(scores, count),
            part.models.tolist(),
        )
        seconds = round(result.time, 6)
        records.append(
            _Record(
                result.source, result.frame, seconds, result.width, result.height, list(objects)
            )
        )
    return _encoder.encode_lines(records)
