"""Which of a frame's boxes continues which track.

Matching goes in rounds, each an optimal assignment among what the earlier ones left over.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .assignment import Indices, assign
from .compiling import inner, inner_sum
from .kalman import Box, expected_box, expected_variance
from .track_state import Record

Floats = NDArray[np.float32]

_CONFIDENT = 0  # confident boxes and confirmed tracks, lost ones too
_DOUBTFUL = 1  # low-score boxes and active, confirmed tracks
_UNCONFIRMED = 2  # confident boxes and tracks that have no id yet
_NEARBY = 3  # confident boxes and any track, by distance where overlap has failed

# A low score, or another class than the track's, has to be made up for by this much overlap.
_CLOSE_IOU = 0.5
# Being lost costs more than a change of class, or a car that was once detected as a truck as well
# would go on to alternate between two ids.
_OTHER_CLASS_WEIGHT = 0.8
_LOST_WEIGHT = 0.7
# A match's weight doubles with every third of cosine similarity.
_LOOK_SHARPNESS = 2.0
# The limits of _NEARBY: standard deviations, box sizes, and the ratio of widths or heights.
_REACH_DEVIATIONS = 3.0
_REACH_SIZES = 3.0
_SIZE_RATIO = 1.5
# Gives a box without area something to overlap with.
_SMALLEST_SIDE = 1e-3


class Detections(NamedTuple):
    """A run of frames' boxes. `embeddings` has no columns when there are none."""

    xyxy: Floats
    scores: Floats
    class_id: NDArray[np.int32]
    embeddings: Floats


@inner
def box_at(xyxy: Floats, row: int) -> Box:
    left, top = np.float64(xyxy[row, 0]), np.float64(xyxy[row, 1])
    width, height = xyxy[row, 2] - left, xyxy[row, 3] - top
    x, y = left + width / 2, top + height / 2
    return x, y, max(width, _SMALLEST_SIDE), max(height, _SMALLEST_SIDE)


@inner
def is_finite(box: Box) -> bool:
    return math.isfinite(box[0] + box[1])


@inner_sum
def dot(a: Floats, a_row: int, b: Floats, b_row: int) -> float:
    total = 0.0
    for axis in range(a.shape[1]):
        total += a[a_row, axis] * b[b_row, axis]
    return total


@inner
def has_embedding(embeddings: Floats, row: int) -> bool:
    return 0 < dot(embeddings, row, embeddings, row) < np.inf


@inner
def has_expired(stream: Record, track: Record, seconds: float) -> bool:
    """Only a miss starts the clock, so a detector may run more rarely than `lost_seconds`."""
    return not track.active and abs(seconds - track.seconds) > stream.lost_seconds


@inner
def _iou(a: Box, b: Box) -> float:
    width = (a[2] + b[2]) / 2 - abs(a[0] - b[0])
    height = (a[3] + b[3]) / 2 - abs(a[1] - b[1])
    if width <= 0 or height <= 0:
        return 0.0
    shared = min(width, min(a[2], b[2])) * min(height, min(a[3], b[3]))
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


@inner
def _squared_distance(track: Record, expected: Box, box: Box) -> float:
    """In box sizes, from where the track should be or, in case it has stopped, where it was."""
    width, height = expected[2], expected[3]
    across, down = box[2] / width, box[3] / height
    if max(across, down) > _SIZE_RATIO or min(across, down) < 1 / _SIZE_RATIO:
        return np.inf
    x, y = (box[0] - expected[0]) / width, (box[1] - expected[1]) / height
    old_x, old_y = (box[0] - track.x) / width, (box[1] - track.y) / height
    squared: float = min(x * x + y * y, old_x * old_x + old_y * old_y)
    return squared


@inner
def _closeness(
    stream: Record, track: Record, box: Box, same: bool, seconds: float, turn: int
) -> float:
    """Above 0 if position and class allow a match. `same` tells whether the classes agree."""
    expected = expected_box(track, seconds)
    if turn == _NEARBY:
        squared = _squared_distance(track, expected, box)
        return 1 / (1 + squared) if same and squared <= _REACH_SIZES**2 else 0.0
    iou = _iou(expected, box)
    if iou < stream.min_iou or (iou < _CLOSE_IOU and (turn == _DOUBTFUL or not same)):
        return 0.0
    return iou if same else iou * _OTHER_CLASS_WEIGHT


@inner
def _gain(
    stream: Record, track: Record, closeness: float, similarity: float, seconds: float, turn: int
) -> float:
    """What a match is worth, or 0 if it is ruled out. `similarity` is NaN when unknown."""
    gain = closeness if track.active else closeness * _LOST_WEIGHT
    if math.isnan(similarity):
        if turn != _NEARBY:
            return gain
        reach = _REACH_DEVIATIONS**2 * expected_variance(track, seconds)
        return gain if track.active and closeness >= 1 / (1 + reach) else 0.0
    if turn == _NEARBY and similarity < stream.min_similarity:
        return 0.0
    # An active track survives a bad crop; a lost one must not be revived by a stranger.
    if not track.active and similarity < stream.min_similarity / 2:
        return 0.0
    return gain * math.exp(_LOOK_SHARPNESS * (similarity - stream.min_similarity))


@inner
def _takes_part(track: Record, turn: int) -> bool:
    confirmed: bool = track.id >= 0
    if turn == _CONFIDENT:
        return confirmed
    if turn == _DOUBTFUL:
        return confirmed and track.active
    if turn == _UNCONFIRMED:
        return not confirmed
    return bool(track.active or track.has_look)


@inner
def associate(
    stream: Record,
    tracks: NDArray[Any],
    looks: Floats,
    found: Detections,
    first: int,
    count: int,
    seconds: float,
) -> Indices:
    """The index of a track, or -1, for each of `count` rows of `found` from `first` on."""
    xyxy, scores, class_id, embeddings = found
    track_of = np.empty(count, np.int64)
    for row in range(count):
        track_of[row] = -1
    taken = np.empty(stream.count, np.int64)
    for index in range(stream.count):
        taken[index] = has_expired(stream, tracks[index], seconds)
    candidates = np.empty(stream.count, np.int64)
    starts = np.empty(count + 1, np.int64)
    columns = np.empty(4 * stream.count, np.int64)
    gains = np.empty(len(columns), np.float64)

    for turn in range(_NEARBY + 1):
        width = 0
        for index in range(stream.count):
            if not taken[index] and _takes_part(tracks[index], turn):
                candidates[width] = index
                width += 1

        pairs = 0
        for row in range(count):
            starts[row] = pairs
            at = first + row
            doubtful = not scores[at] >= stream.start_confidence
            if width == 0 or track_of[row] >= 0 or doubtful != (turn == _DOUBTFUL):
                continue
            box = box_at(xyxy, at)
            if not is_finite(box):
                continue
            if pairs + width > len(columns):
                columns, gains = _doubled(columns, gains)
            embedded = has_embedding(embeddings, at)
            for column in range(width):
                index = candidates[column]
                track = tracks[index]
                same = track.class_id == class_id[at]
                closeness = _closeness(stream, track, box, same, seconds, turn)
                if closeness == 0:
                    continue
                similarity = np.nan
                if embedded and track.has_look:
                    similarity = min(dot(looks, index, embeddings, at), 1.0)
                gain = _gain(stream, track, closeness, similarity, seconds, turn)
                if gain > 0:
                    columns[pairs], gains[pairs] = column, gain
                    pairs += 1
        starts[count] = pairs

        if pairs:
            chosen = assign(starts, columns, gains, width)
            for row in range(count):
                if chosen[row] >= 0:
                    track_of[row] = candidates[chosen[row]]
                    taken[track_of[row]] = 1
    return track_of


@inner
def _doubled(columns: Indices, gains: NDArray[np.float64]) -> tuple[Indices, NDArray[np.float64]]:
    more_columns = np.empty(2 * len(columns), np.int64)
    more_gains = np.empty(2 * len(columns), np.float64)
    for pair in range(len(columns)):
        more_columns[pair], more_gains[pair] = columns[pair], gains[pair]
    return more_columns, more_gains
