"""Tracking over a run of frames, as one compiled routine."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..util import compiling
from ..util.compiling import entry, inner, read_only, source_version
from . import (
    assignment,
    association,
    camera_motion,
    frame_edges,
    frame_rate,
    geometry,
    kalman,
    track_life,
    track_state,
)
from .assignment import Indices
from .association import Detections, associate
from .geometry import Floats
from .track_life import Tracks, apply_matches, give_ids, keep_live, skip_rest
from .track_state import STREAM, TRACK, TRACK_INFO, Record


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
    called = assignment, association, camera_motion, frame_edges, frame_rate, geometry, kalman
    version = source_version(compiling, track_life, track_state, *called) * 2 + nogil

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
        rests: NDArray[np.float64],
        infos: NDArray[Any],
    ) -> tuple[Any, ...]:
        _ = version  # puts it in the closure
        stream, found = streams[0], Detections(xyxy, scores, class_id, embeddings)
        for frame in range(len(seconds)):
            if not 0 <= offsets[frame] <= offsets[frame + 1] <= len(scores):
                raise ValueError("offsets must ascend and lie within the boxes")
        ids = np.empty(len(scores), np.int64)
        for row in range(len(ids)):
            ids[row], infos[row].class_id = -1, class_id[row]
        room, guesses = _prediction_room(stream, detected, offsets), 0
        guess_frame, guess_id = np.empty(room, np.int64), np.empty(room, np.int64)
        guess_xyxy, guess_score = np.empty((room, 4), np.float32), np.empty(room, np.float32)
        guess_class = np.empty(room, np.int32)

        for frame in range(len(seconds)):
            now, first, count = seconds[frame], offsets[frame], offsets[frame + 1] - offsets[frame]
            if len(rests):
                skip_rest(stream, tracks, rests[frame])
            if detected[frame]:
                if stream.count + count > len(tracks):
                    size = 2 * (stream.count + count)
                    more = np.empty(size, TRACK)
                    more_looks = np.empty((size, looks.shape[1]), np.float32)
                    keep_live(stream, tracks, looks, more, more_looks, now)
                    tracks, looks = more, more_looks
                rows = slice(first, first + count)
                camera_motion.follow_camera(stream, tracks, xyxy[rows], class_id[rows], now)
                track_of, gains = associate(stream, tracks, looks, found, first, count, now)
                frame_rate.check_rate(stream, tracks, found, first, track_of, now)
                apply_matches(stream, tracks, looks, found, first, track_of, gains, now)
                give_ids(stream, tracks, looks, xyxy, first, track_of, now, ids, infos)
                keep_live(stream, tracks, looks, tracks, looks, now)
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
    rest = read_only(np.float64, 1), *map(numba.typeof, [np.empty(0, TRACK_INFO)])
    return entry(run, (*map(numba.typeof, state), *frames, *boxes, *rest), nogil=nogil)
