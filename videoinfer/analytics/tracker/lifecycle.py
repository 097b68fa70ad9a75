"""How a frame's matches start, update and confirm tracks, and when tracks end."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...util.compiling import inner
from . import camera, kalman
from .association import (
    IGNORED,
    UNMATCHED,
    FrameBoxes,
    dot,
    has_expired,
    is_embedded,
    lost_predecessor,
)
from .state import (
    MAX_STILL_SHARE,
    NO_EDGE,
    Element,
    Floats,
    Indices,
    Tracks,
    box_at,
    iou,
    shared_area,
)

# The share of a track's embedding that each new one replaces.
_EMBEDDING_RATE = 0.1
# A lost track is kept while its object could still be hidden: until it has moved this many sizes.
_HIDDEN_SIZES = 5.0
# And for at most this many times as long as it was seen, since a short one may be spurious.
_TIMEOUT_BY_AGE = 3.0
# A match counts for less towards `confirm_frames` if its gain is so low that it could join two
# false alarms, or if this much of it, or of another track, is overlap.
_WEAK_EVIDENCE = 0.5
_MAX_OVERLAP_SHARE = 0.5
_WEAK_GAIN = 0.6
# See Note [Jitter] in analytics/visits.py.
_WEAK_SCORE = 0.5

# The rest are for `check_rate`.
# With frames closer than this, a box that nothing expected is not the rate's fault.
_MIN_STEP_SECONDS = 0.15
# False alarms, and objects that stand still, say nothing of the rate.
_MIN_SCORE = 0.5
_STILL_IOU = 0.8
# Counts cover about the last 200 boxes.
_DECAY = 0.995
# Around this share of unexpected boxes, a count is wrong by more than a tenth.
_MAX_SURPRISE_SHARE = 0.15
_MIN_SURPRISES = 4.0


@inner
def _blend_embedding(
    track: Element, embeddings: Floats, index: int, box_embeddings: Floats, row: int
) -> None:
    for axis in range(embeddings.shape[1]):
        old = embeddings[index, axis] if track.has_embedding else 0.0
        embeddings[index, axis] = old + _EMBEDDING_RATE * (box_embeddings[row, axis] - old)
    scale = 1 / math.sqrt(dot(embeddings, index, embeddings, index))
    for axis in range(embeddings.shape[1]):
        embeddings[index, axis] *= scale
    track.has_embedding = True


@inner
def keep_live(tracker: Element, tracks: Tracks, embeddings: Floats, seconds: float) -> None:
    """Move the tracks that can still be matched to the front."""
    kept = 0
    for index in range(tracker.count):
        track = tracks[index]
        # One without an id outlasts a single miss, so that its start is not forgotten.
        if (track.id >= 0 or track.misses <= 1) and not has_expired(track, seconds):
            if kept < index:
                tracks[kept] = track
                for axis in range(embeddings.shape[1]):
                    embeddings[kept, axis] = embeddings[index, axis]
            kept += 1
    tracker.count = kept


@inner
def skip_still(tracker: Element, tracks: Tracks, seconds: float) -> None:
    """Nothing moved for this long, so most of it does not age the tracks."""
    tracker.seconds += seconds
    for index in range(tracker.count):
        track = tracks[index]
        track.seconds += max(seconds - MAX_STILL_SHARE * track.timeout, 0.0)


@inner
def _vote(track: Element, class_id: int) -> None:
    """Keeps the classes in the order of their votes. In a tie, the one ahead stays ahead."""
    classes, votes, place = track.classes, track.votes, 0
    while place < len(votes) - 1 and votes[place] and classes[place] != class_id:
        place += 1
    count = votes[place] + 1 if classes[place] == class_id else 1
    while place and votes[place - 1] < count:
        classes[place], votes[place] = classes[place - 1], votes[place - 1]
        place -= 1
    classes[place], votes[place] = class_id, count


@inner
def _timeout(tracker: Element, track: Element) -> float:
    # A speed within its own error may be that of an object that stands.
    speed = math.sqrt(kalman.squared_speed(track)) - math.sqrt(track.speed_variance)
    hidden = 0.0 if track.exit_edge != NO_EDGE else _HIDDEN_SIZES / max(speed, 1e-9)
    seconds = min(hidden, _TIMEOUT_BY_AGE * (track.seconds - track.first_seconds))
    timeout: float = min(max(seconds, tracker.min_timeout), tracker.max_timeout)
    return timeout


@inner
def _start(tracker: Element, track: Element, xyxy: Floats, row: int, seconds: float) -> None:
    kalman.start(track, box_at(xyxy, row), seconds)
    track.id, track.hits, track.evidence, track.has_embedding = -1, 0, 0.0, False
    track.first_seconds, track.may_be_entering = seconds, tracker.started
    track.whole_width = track.whole_height = 0
    for side in range(4):
        track.first_xyxy[side] = xyxy[row, side]
    for place in range(len(track.classes)):
        track.classes[place] = track.votes[place] = 0


@inner
def _confirm(
    tracker: Element, tracks: Tracks, embeddings: Floats, index: int, seconds: float
) -> bool:
    """Give a track its id. True if that is a new one, and not a lost track's."""
    track, other = tracks[index], lost_predecessor(tracker, tracks, embeddings, index, seconds)
    if other < 0:
        track.id = tracker.next_id
        tracker.next_id += 1
        return True
    lost = tracks[other]
    track.id, track.first_seconds, track.may_be_entering = lost.id, lost.first_seconds, False
    for place in range(len(track.classes)):
        track.classes[place], track.votes[place] = lost.classes[place], lost.votes[place]
    lost.id, lost.timeout = -1, -1.0
    return False


@inner
def _overlaps_a_track(tracker: Element, tracks: Tracks, index: int, seconds: float) -> bool:
    """Whether it may be a part of an object that has an id, or two such objects in one box."""
    box = kalman.expected_box(tracks[index], seconds)
    for other in range(tracker.count):
        track = tracks[other]
        if track.id >= 0 and track.active and track.class_id == tracks[index].class_id:
            known = kalman.expected_box(track, seconds)
            smaller = min(box[2] * box[3], known[2] * known[3])
            if shared_area(box, known) > _MAX_OVERLAP_SHARE * smaller:
                return True
    return False


@inner
def apply_matches(
    tracker: Element,
    tracks: Tracks,
    embeddings: Floats,
    frame: FrameBoxes,
    track_of: Indices,
    gains: NDArray[np.float64],
) -> None:
    """Apply a frame's matches, and start tracks for the confident boxes that had none."""
    seconds, xyxy, scores, class_id, box_embeddings = frame
    for row, index in enumerate(track_of):
        box, step = box_at(xyxy, row), 0.0
        confident = scores[row] >= tracker.start_confidence
        if index >= 0:
            track = tracks[index]
            # Between the detector's frames, also for a track that was lost.
            step = kalman.elapsed(track, seconds) / (track.misses + 1)
            kalman.correct(track, box, seconds)
            if not track.active:
                track.evidence = 0.0
        elif index == UNMATCHED and confident:
            index = track_of[row] = tracker.count
            tracker.count += 1
            track = tracks[index]
            _start(tracker, track, xyxy, row, seconds)
        else:
            continue
        track.score, track.class_id = scores[row], class_id[row]
        track.hits += 1
        _vote(track, class_id[row])
        if confident and track.id < 0:
            is_weak = track.hits > 1 and (
                gains[row] < _WEAK_GAIN or _overlaps_a_track(tracker, tracks, index, seconds)
            )
            track.evidence += _WEAK_EVIDENCE if is_weak else 1.0
        # A low score often means a half-hidden object, whose crop shows something else.
        if (confident or not track.has_embedding) and is_embedded(box_embeddings, row):
            _blend_embedding(track, embeddings, index, box_embeddings, row)
        track.exit_edge = camera.exit_edge(tracker, track, box, step)
    for index in range(tracker.count):
        tracks[index].active, tracks[index].misses = False, tracks[index].misses + 1
    for index in track_of:
        if index >= 0:
            tracks[index].active, tracks[index].misses = True, 0


@inner
def give_ids(
    tracker: Element,
    tracks: Tracks,
    embeddings: Floats,
    frame: FrameBoxes,
    track_of: Indices,
    ids: Indices,
    infos: NDArray[Any],
) -> None:
    """Confirm tracks, now that it is known which are lost, and give each box its id and info."""
    for row, index in enumerate(track_of):
        if index < 0:
            continue
        track, info = tracks[index], infos[row]
        # What is in view at the start has had no chance to be confirmed.
        if track.id < 0 and (track.evidence >= tracker.confirm_frames or not tracker.started):
            info.is_new = _confirm(tracker, tracks, embeddings, index, frame.seconds)
        if track.id >= 0:
            info.entry_edge = camera.entry_edge(tracker, track, box_at(frame.xyxy, row))
        info.timeout = track.timeout = _timeout(tracker, track)
        ids[row], info.class_id, info.exit_edge = track.id, track.classes[0], track.exit_edge
        info.is_weak = track.score < _WEAK_SCORE
        for side in range(4):
            info.first_xyxy[side] = track.first_xyxy[side]
    tracker.started = True


@inner
def check_rate(tracker: Element, tracks: Tracks, frame: FrameBoxes, track_of: Indices) -> None:
    """Notice when frames are too far apart, from a frame's matches before they are applied.

    The sign is that many moving boxes do not even touch the place where their track was expected.
    """
    step, tracker.seconds = frame.seconds - tracker.seconds, frame.seconds
    for row, index in enumerate(track_of):
        if not tracker.started or index == IGNORED or frame.scores[row] < _MIN_SCORE:
            continue
        box, is_expected = box_at(frame.xyxy, row), step < _MIN_STEP_SECONDS
        if index >= 0 and not is_expected:
            track = tracks[index]
            if iou(kalman.expected_box(track, track.seconds), box) > _STILL_IOU:
                continue
            is_expected = iou(kalman.expected_box(track, frame.seconds), box) > 0
        tracker.boxes = tracker.boxes * _DECAY + 1
        tracker.surprises = tracker.surprises * _DECAY + (0 if is_expected else 1)
    if tracker.surprises > _MIN_SURPRISES + _MAX_SURPRISE_SHARE * tracker.boxes:
        tracker.is_rate_too_low = True
