"""Results as JSON Lines."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, compress, count, pairwise, repeat
from typing import Any

import msgspec
import numpy as np

from ..results import Objects, encoder
from .base import ResultBatch


class _Object(msgspec.Struct, gc=False, omit_defaults=True):
    id: int
    box: list[float]
    label: str
    class_id: int
    score: float
    model: str
    track_id: int = -1
    predicted: bool = False
    parent: int = -1
    zones: Any = None
    keypoints: Any = None
    mask: Any = None
    attributes: Any = None


class _Record(msgspec.Struct, gc=False, omit_defaults=True):
    source: str
    frame: int
    time: float
    width: int
    height: int
    objects: list[_Object]
    attributes: Any = None
    segmentation: Any = None
    events: Any = None
    wall_time: float | None = None
    revision: int = 0
    params: Any = None
    error: str | None = None


def encode_lines(records: ResultBatch) -> bytes:
    """One line for each frame. Each column is converted for all the frames at once."""
    objects, spans = records.objects, list(pairwise([0, *records.ends]))
    lines = list(
        map(
            _Object,
            chain.from_iterable([range(end - start) for start, end in spans]),
            # Widened first, since a rounded float32 still prints as 410.20001220703125.
            objects.xyxy.astype(float).round(1).tolist(),
            objects.labels.tolist(),
            objects.class_id.tolist(),
            objects.confidence.astype(float).round(4).tolist(),
            objects.models.tolist(),
            _column(objects.tracker_id, -1),
            _column(objects.predicted, False),
            _column(objects.parent, -1),
            _zones(objects),
            _keypoints(objects),
            _column(objects.masks, None),
            _attributes(objects),
        )
    )
    source, size, extras = records.source, (records.width, records.height), records.extras
    wall_times = records.wall_times
    return encoder.encode_lines(
        [
            _Record(
                source,
                records.frames[index],
                round(records.times[index], 6),
                *size,
                lines[start:end],
                wall_time=round(wall_times[index], 3) if wall_times else None,
                revision=records.revision,
                params=records.params,
                **extras.get(index, {}),
            )
            for index, (start, end) in enumerate(spans)
        ]
    )


def _column(values: Any, missing: object) -> Iterable[Any]:
    return repeat(missing) if values is None else values.tolist()


def _zones(objects: Objects) -> Iterable[Any]:
    if not objects.dwell_seconds:
        return repeat(None)
    merged: list[Any] = [None] * len(objects)
    for name, seconds in objects.dwell_seconds.items():
        alone = (name,)
        for row in compress(count(), (seconds >= 0).tobytes()):
            merged[row] = merged[row] + alone if merged[row] else alone
    return merged


def _keypoints(objects: Objects) -> Iterable[Any]:
    if objects.keypoints is None:
        return repeat(None)
    # A tenth of a pixel, and three digits of the score.
    points = (np.rint(objects.keypoints * [10, 10, 1000]) / [10, 10, 1000]).tolist()
    counts = np.isfinite(objects.keypoints[..., 0]).sum(axis=1).tolist()
    return [own[:known] or None for own, known in zip(points, counts, strict=True)]


def _attributes(objects: Objects) -> Iterable[Any]:
    if not objects.attributes:
        return repeat(None)
    merged: list[Any] = [None] * len(objects)
    for name, answers in objects.attributes.items():
        for row, answer in enumerate(answers.tolist()):
            if answer is not None:
                merged[row] = {**(merged[row] or {}), name: answer}
    return merged
