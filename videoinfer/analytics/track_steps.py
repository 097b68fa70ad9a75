"""The life of tracks over a run of frames, as one compiled routine."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from . import assignment, association, compiling, kalman, track_state
from .assignment import Indices
from .association import (
    Detections,
    Floats,
    associate,
    box_at,
    dot,
    has_embedding,
    has_expired,
    is_finite,
)
from .compiling import entry, inner, read_only
from .track_state import STREAM, TRACK, Record

Tracks = NDArray[Any]

# The share of a track's look that each new embedding replaces.
_LOOK_RATE = 0.1


@inner
def _blend_look(track: Record, looks: Floats, index: int, embeddings: Floats, row: int) -> None:
    for axis in range(looks.shape[1]):
        old = looks[index, axis] if track.has_look else 0.0
        looks[index, axis] = old + _LOOK_RATE * (embeddings[row, axis] - old)
    scale = 1 / math.sqrt(dot(looks, index, looks, index))
    for axis in range(looks.shape[1]):
        looks[index, axis] *= scale
    track.has_look = True


@inner
def _keep_live(
    stream: Record, tracks: Tracks, looks: Floats, to: Tracks, to_looks: Floats, seconds: float
) -> None:
    """Move the tracks that can still be matched to the front of `to`, which may be `tracks`."""
    kept = 0
    for index in range(stream.count):
        track = tracks[index]
        if track.active or (track.id >= 0 and not has_expired(stream, track, seconds)):
            if kept < index or len(to) != len(tracks):
                to[kept] = track
                for axis in range(looks.shape[1]):
                    to_looks[kept, axis] = looks[index, axis]
            kept += 1
    stream.count = kept


@inner
def _advance(
    stream: Record,
    tracks: Tracks,
    looks: Floats,
    found: Detections,
    first: int,
    track_of: Indices,
    seconds: float,
    ids: Indices,
) -> None:
    """Apply a frame's matches, and start tracks for the confident boxes that had none."""
    xyxy, scores, class_id, embeddings = found
    for index in range(stream.count):
        tracks[index].active = False
    for row in range(first, first + len(track_of)):
        index, box = track_of[row - first], box_at(xyxy, row)
        confident = scores[row] >= stream.start_confidence
        if index >= 0:
            track = tracks[index]
            kalman.correct(track, box, seconds)
        elif confident and is_finite(box):
            index = stream.count
            stream.count += 1
            track = tracks[index]
            track.id, track.hits, track.has_look = -1, 0, False
            kalman.start(track, box, seconds)
        else:
            continue
        track.active, track.score, track.class_id = True, scores[row], class_id[row]
        track.hits += 1
        # What is in view at the start has had no chance to be confirmed.
        if track.id < 0 and (track.hits >= stream.confirm_frames or not stream.started):
            track.id = stream.next_id
            stream.next_id += 1
        # A low score often means a half-hidden object, whose crop shows something else.
        if (confident or not track.has_look) and has_embedding(embeddings, row):
            _blend_look(track, looks, index, embeddings, row)
        ids[row] = track.id
    stream.started = True


@inner
def _prediction_room(stream: Record, detected: NDArray[np.bool_], offsets: Indices) -> int:
    room, active = 0, stream.count
    for frame in range(len(detected)):
        if detected[frame]:
            active = offsets[frame + 1] - offsets[frame]
        elif stream.predict:
            room += active
    return room


@functools.cache
def compiled_run(nogil: bool) -> Callable[..., Any]:
    """The routine behind StreamTracker.update, which takes seconds to compile if not cached."""
    # Numba's cache notices changes to this file and to a closure's values, but not to the files
    # of the routines that it calls.
    digest = hashlib.sha256()
    for module in (assignment, association, compiling, kalman, track_state):
        digest.update(Path(inspect.getfile(module)).read_bytes())
    version = int.from_bytes(digest.digest()[:7]) * 2 + nogil

    def run(
        streams: NDArray[Any],
        tracks: Tracks,
        looks: Floats,
        seconds: NDArray[np.float64],
        detected: NDArray[np.bool_],
        offsets: Indices,
        xyxy: Floats,
        scores: Floats,
        class_id: NDArray[np.int32],
        embeddings: Floats,
    ) -> tuple[Any, ...]:
        _ = version  # puts it in the closure
        stream, found = streams[0], Detections(xyxy, scores, class_id, embeddings)
        for frame in range(len(seconds)):
            if not 0 <= offsets[frame] <= offsets[frame + 1] <= len(scores):
                raise ValueError("offsets must ascend and lie within the boxes")
        ids = np.empty(len(scores), np.int64)
        for row in range(len(ids)):
            ids[row] = -1
        room, guesses = _prediction_room(stream, detected, offsets), 0
        guess_frame, guess_id = np.empty(room, np.int64), np.empty(room, np.int64)
        guess_xyxy, guess_score = np.empty((room, 4), np.float32), np.empty(room, np.float32)
        guess_class = np.empty(room, np.int32)

        for frame in range(len(seconds)):
            now, first, count = seconds[frame], offsets[frame], offsets[frame + 1] - offsets[frame]
            if detected[frame]:
                if stream.count + count > len(tracks):
                    size = 2 * (stream.count + count)
                    more = np.empty(size, TRACK)
                    more_looks = np.empty((size, looks.shape[1]), np.float32)
                    _keep_live(stream, tracks, looks, more, more_looks, now)
                    tracks, looks = more, more_looks
                track_of = associate(stream, tracks, looks, found, first, count, now)
                _advance(stream, tracks, looks, found, first, track_of, now, ids)
                _keep_live(stream, tracks, looks, tracks, looks, now)
            elif stream.predict:
                for index in range(stream.count):
                    track = tracks[index]
                    if track.active and track.id >= 0:
                        x, y, width, height = kalman.expected_box(track, now)
                        guess_xyxy[guesses, 0] = x - width / 2
                        guess_xyxy[guesses, 1] = y - height / 2
                        guess_xyxy[guesses, 2] = x + width / 2
                        guess_xyxy[guesses, 3] = y + height / 2
                        guess_frame[guesses], guess_id[guesses] = frame, track.id
                        guess_score[guesses], guess_class[guesses] = track.score, track.class_id
                        guesses += 1
        guessed = guess_frame, guess_xyxy, guess_score, guess_class, guess_id
        return tracks, looks, ids, guesses, guessed

    state = np.empty(0, STREAM), np.empty(0, TRACK), np.empty((0, 0), np.float32)
    frames = read_only(np.float64, 1), read_only(np.bool_, 1), read_only(np.int64, 1)
    matrix = read_only(np.float32, 2)
    boxes = matrix, read_only(np.float32, 1), read_only(np.int32, 1), matrix
    return entry(run, (*map(numba.typeof, state), *frames, *boxes), nogil=nogil)
