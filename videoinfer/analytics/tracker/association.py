"""Which of a frame's boxes continues which track.

A pair's gain is the log of the odds that the box is that track's object, and not a new one. An
optimal assignment maximises the sum: first for the confident boxes, then for the rest.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...util.compiling import inner, inner_sum
from . import camera, kalman
from .state import NO_EDGE, Element, Floats, Indices, Tracks, Xywh, box_at, iou, size_ratio

# In place of a track's index: a box that none has taken, and one that none may take.
UNMATCHED, IGNORED = -1, -2

# Boxes of two classes that overlap this much show one object. A rider and a bicycle overlap less.
_DUPLICATE_IOU = 0.8
# The overlap that makes up for a low score, and for a class that the track has never had.
_LOW_SCORE_IOU = 0.5
_NEW_CLASS_IOU = 0.6
# With frames this far apart boxes need not overlap, so a like size makes up for a new class.
_LONG_STEP_SECONDS = 0.25
_NEW_CLASS_SIZE_RATIO = 1.25

# Gains and costs are log odds. This is the gain of a box whose position has a probability density
# of 1 for each box area.
_MATCH_GAIN = 9.5
_OTHER_CLASS_COST = 1.0
_UNCONFIRMED_COST = 1.7
# New objects come in over the edge, so a box there is far more likely to be one.
_EDGE_COST = 7.0
# The cost of reviving a lost track. It is higher for one that had few boxes or has left the frame,
# and for a box below _SURE_SCORE, which often spans two objects or a part of one.
_LOST_COST = 0.5
_LOST_COST_A_SECOND = 0.1
_FEW_HITS_COST = 3.3
_LEFT_FRAME_COST = 3.4
_LOW_SCORE_COST = 6.0
_SURE_SCORE = 0.7
# A newly confirmed track is no false alarm, so it is more likely than a box to be a lost object.
_CONFIRMED_GAIN = 2.4
_SPEED_WEIGHT = 1.2
# For each unit of cosine similarity above `min_similarity`.
_SIMILARITY_GAIN = 6.0
# For pairs that an option or a track's first step admits against the odds.
_MIN_GAIN = 0.3

# Variances of the log of a side's change. The shorter side varies more, as with a walker's stride.
_LONG_SIDE_VARIANCE = 0.005
_SHORT_SIDE_VARIANCE = 0.07
_SIDE_NOISE = 0.003
_SIDE_WEIGHT = 1.7

# How many sizes from where it is expected a track may take a box: if it is lost, if the embeddings
# agree, and if it has one box, and so may have any speed. The last two need much the same shape.
_LOST_REACH = 2.1
_SIMILAR_REACH = 3.0
_FIRST_REACH = 6.0
_MAX_SIZE_RATIO = 1.5
# How far an object that has bounced may be from its last box, as a multiple of its last step.
_BOUNCE_STEPS = 1.3
# Beyond this many standard deviations and sizes, a pair is not worth working out.
_GATE_DEVIATIONS = 6.0
_GATE_SIZES = 1.5


class FrameBoxes(NamedTuple):
    """One frame's time and boxes. `embeddings` has no columns when there are none."""

    seconds: float
    xyxy: Floats
    scores: Floats
    class_id: NDArray[np.int32]
    embeddings: Floats


@inner_sum
def dot(a: Floats, a_row: int, b: Floats, b_row: int) -> float:
    total = 0.0
    for axis in range(a.shape[1]):
        total += a[a_row, axis] * b[b_row, axis]
    return total


@inner
def is_embedded(embeddings: Floats, row: int) -> bool:
    return 0 < dot(embeddings, row, embeddings, row) < np.inf


@inner
def has_expired(track: Element, seconds: float) -> bool:
    """Only a miss starts the clock, so a detector may run more rarely than the timeout."""
    return not track.active and abs(seconds - track.seconds) > track.timeout


@inner
def _is_duplicate(frame: FrameBoxes, row: int) -> bool:
    """Whether a better box of another class shows the same object."""
    _, xyxy, scores, class_id, _ = frame
    box = box_at(xyxy, row)
    for other in range(len(xyxy)):
        if (
            class_id[other] != class_id[row]
            and (scores[other] > scores[row] or (scores[other] == scores[row] and other < row))
            and iou(box, box_at(xyxy, other)) >= _DUPLICATE_IOU
        ):
            return True
    return False


@inner
def _resize_cost(track: Element, box: Xywh, step: float) -> float:
    across, down = math.log(box[2] / track.width), math.log(box[3] / track.height)
    long, short = (down, across) if track.height > track.width else (across, down)
    drift = _SIDE_NOISE * step
    error = long**2 / (_LONG_SIDE_VARIANCE + drift) + short**2 / (_SHORT_SIDE_VARIANCE + drift)
    return _SIDE_WEIGHT * math.log1p(error / 4)


@inner
def _squared_reach(track: Element, step: float) -> float:
    """The gating radius around the expected position, in box sizes, squared."""
    reach = _GATE_SIZES + _GATE_DEVIATIONS * math.sqrt(kalman.expected_variance(track, step))
    reach = max(reach, _FIRST_REACH if track.hits == 1 else _SIMILAR_REACH * track.has_embedding)
    reach += (1 + _BOUNCE_STEPS) * step * math.sqrt(kalman.squared_speed(track))
    return reach**2 * kalman.FORESHORTENING


@inner
def _class_allows(
    tracker: Element, track: Element, box: Xywh, class_id: int, seconds: float
) -> bool:
    for place in range(len(track.classes)):
        if track.classes[place] == class_id and track.votes[place] > 0:
            return True
    expected = kalman.expected_box(track, seconds)
    if iou(expected, box) >= (_NEW_CLASS_IOU if track.id >= 0 else tracker.min_iou):
        return True
    is_long_step = track.active and kalman.elapsed(track, seconds) > _LONG_STEP_SECONDS
    return bool(is_long_step and size_ratio(expected, box) < _NEW_CLASS_SIZE_RATIO)


@inner
def _lost_cost(track: Element, score: float, step: float) -> float:
    cost: float = _LOST_COST + _LOST_COST_A_SECOND * step + _FEW_HITS_COST / track.hits
    cost += _LOW_SCORE_COST * max(1 - score / _SURE_SCORE, 0.0)
    return cost + (0.0 if track.exit_edge == NO_EDGE else _LEFT_FRAME_COST)


@inner
def _gain(
    tracker: Element,
    track: Element,
    box: Xywh,
    class_id: int,
    score: float,
    similarity: float,
    seconds: float,
) -> float:
    """Above 0 if the box may continue the track. `similarity` is NaN when unknown."""
    step, expected = kalman.elapsed(track, seconds), kalman.expected_box(track, seconds)
    overlap, is_similar = iou(expected, box), similarity >= tracker.min_similarity
    if score < tracker.start_confidence and overlap < max(tracker.min_iou, _LOW_SCORE_IOU):
        return -np.inf
    if not _class_allows(tracker, track, box, class_id, seconds):
        return -np.inf
    moved_on = kalman.squared_distance(track, box, step)
    squared = min(moved_on, kalman.squared_distance(track, box, 0.0))
    # An active track survives a bad crop. A lost one must not be revived by a stranger, nor make a
    # leap, which would cross every line in between.
    is_leap = squared > (_SIMILAR_REACH if is_similar else _LOST_REACH) ** 2
    if not track.active and (is_leap or similarity < tracker.min_similarity / 2):
        return -np.inf

    moving, stopped = kalman.densities(track, box, step)
    gain = _MATCH_GAIN + math.log(moving + stopped) - _resize_cost(track, box, step)
    gain -= 0.0 if class_id == track.classes[0] else _OTHER_CLASS_COST
    gain -= 0.0 if track.active else _lost_cost(track, score, step)
    gain -= 0.0 if track.id >= 0 else _UNCONFIRMED_COST
    if overlap < tracker.min_iou and camera.may_be_newcomer(tracker, track, box, expected):
        gain -= _EDGE_COST
    if not math.isnan(similarity):
        gain += _SIMILARITY_GAIN * (similarity - tracker.min_similarity)

    if track.active and overlap >= tracker.min_iou:
        return max(gain, _MIN_GAIN * (1 + overlap))
    reach = _SIMILAR_REACH if is_similar else 0.0
    if track.active and track.hits == 1 and (is_similar or math.isnan(similarity)):
        reach = _FIRST_REACH
    elif track.active and track.hits > 2 and math.isnan(similarity):
        # It may have bounced, and is then about one step from where it was. Two boxes alone may
        # be of different objects, so their speed proves nothing.
        reach = min(_BOUNCE_STEPS * step * math.sqrt(kalman.squared_speed(track)), _FIRST_REACH)
        reach = reach if step < _LONG_STEP_SECONDS else 0.0
    if squared < reach**2 and size_ratio(expected, box) <= _MAX_SIZE_RATIO:
        return max(gain, _MIN_GAIN / (1 + squared))
    return gain


@inner
def associate(
    tracker: Element, tracks: Tracks, embeddings: Floats, frame: FrameBoxes
) -> tuple[Indices, NDArray[np.float64]]:
    """For each box: its track's index, or UNMATCHED or IGNORED, and the gain of that match."""
    seconds, xyxy, scores, class_id, box_embeddings = frame
    count = len(xyxy)
    track_of, gain_of = np.empty(count, np.int64), np.empty(count, np.float64)
    for row in range(count):
        box = box_at(xyxy, row)
        usable = math.isfinite(box[0] + box[1]) and not _is_duplicate(frame, row)
        track_of[row], gain_of[row] = UNMATCHED if usable else IGNORED, 0.0
    # For each track, where it is expected and its squared reach in pixels, or -1 once it is taken.
    gates = np.empty((tracker.count, 3), np.float64)
    for index in range(tracker.count):
        track = tracks[index]
        gates[index, 0], gates[index, 1], width, height = kalman.expected_box(track, seconds)
        reach = _squared_reach(track, kalman.elapsed(track, seconds)) * width * height
        gates[index, 2] = -1.0 if has_expired(track, seconds) else reach
    starts = np.empty(count + 1, np.int64)
    columns = np.empty(4 * tracker.count, np.int64)
    gains = np.empty(len(columns), np.float64)

    for stage in range(2):
        confident, pairs = stage == 0, 0
        for row in range(count):
            starts[row] = pairs
            if track_of[row] != UNMATCHED or (scores[row] >= tracker.start_confidence) != confident:
                continue
            if pairs + tracker.count > len(columns):
                columns, gains = _doubled(columns, gains)
            box, embedded = box_at(xyxy, row), is_embedded(box_embeddings, row)
            for index in range(tracker.count):
                x, y = box[0] - gates[index, 0], box[1] - gates[index, 1]
                if x * x + y * y > gates[index, 2]:
                    continue
                track = tracks[index]
                if not (confident or track.active):
                    continue
                similarity = np.nan
                if embedded and track.has_embedding:
                    similarity = min(dot(embeddings, index, box_embeddings, row), 1.0)
                gain = _gain(tracker, track, box, class_id[row], scores[row], similarity, seconds)
                if gain > 0:
                    columns[pairs], gains[pairs] = index, gain
                    pairs += 1
        starts[count] = pairs

        if pairs:
            chosen = assign(starts, columns, gains, tracker.count)
            for row in range(count):
                for pair in range(starts[row], starts[row + 1]):
                    if columns[pair] == chosen[row]:
                        track_of[row], gain_of[row] = chosen[row], gains[pair]
                        gates[chosen[row], 2] = -1.0
    return track_of, gain_of


@inner
def lost_predecessor(
    tracker: Element, tracks: Tracks, embeddings: Floats, index: int, seconds: float
) -> int:
    """The lost track that a newly confirmed one continues, or -1."""
    new, best, best_gain = tracks[index], -1, -_CONFIRMED_GAIN
    box = kalman.expected_box(new, seconds)
    for other in range(tracker.count):
        lost = tracks[other]
        if lost.id < 0 or lost.seconds >= new.first_seconds or has_expired(lost, seconds):
            continue
        similarity = np.nan
        if new.has_embedding and lost.has_embedding:
            similarity = dot(embeddings, index, embeddings, other)
        gain = _gain(tracker, lost, box, new.classes[0], new.score, similarity, seconds)
        gain -= _SPEED_WEIGHT * math.log1p(kalman.speed_error(lost, new))
        if gain > best_gain:
            best, best_gain = other, gain
    return best


@inner
def _doubled(columns: Indices, gains: NDArray[np.float64]) -> tuple[Indices, NDArray[np.float64]]:
    more_columns = np.empty(2 * len(columns), np.int64)
    more_gains = np.empty(2 * len(columns), np.float64)
    for pair in range(len(columns)):
        more_columns[pair], more_gains[pair] = columns[pair], gains[pair]
    return more_columns, more_gains


@inner
def assign(starts: Indices, columns: Indices, gains: NDArray[np.float64], width: int) -> Indices:
    """Each row's column, or -1, such that the total gain is greatest.

    Row r may take columns[starts[r]:starts[r + 1]], each below `width`, for the gains beside them.
    It finds shortest augmenting paths over these pairs alone. A box overlaps few tracks, so a
    search stays within its own cluster however full the frame is.
    """
    height = len(starts) - 1
    column_of = np.empty(height, np.int64)
    row_price = np.empty(height, np.float64)
    row_of = np.empty(width, np.int64)
    column_price = np.empty(width, np.float64)
    distance = np.empty(width, np.float64)
    reached_from = np.empty(width, np.int64)
    # The columns that a search has met; the first `done` have their final distance.
    met = np.empty(width, np.int64)
    is_done = np.empty(width, np.int64)
    for column in range(width):
        row_of[column] = -1
        column_price[column] = 0.0
        distance[column] = np.inf
        is_done[column] = 0

    for first in range(height):
        column_of[first] = -1
        row_price[first] = 0.0
        row, length, count, done, end = first, 0.0, 0, 0, -1
        # A path ends at a free column, or at a row that then goes without one.
        loser, loser_length = first, 0.0
        while end < 0:
            base = length - row_price[row]
            if base < loser_length:
                loser, loser_length = row, base
            for pair in range(starts[row], starts[row + 1]):
                column = columns[pair]
                through = base - gains[pair] - column_price[column]
                if through < distance[column] and not is_done[column]:
                    if distance[column] == np.inf:
                        met[count] = column
                        count += 1
                    distance[column] = through
                    reached_from[column] = row

            nearest, length, free = -1, loser_length, True
            for place in range(done, count):
                column = met[place]
                # Ties go to a free column, or identical boxes would take cubic time.
                if distance[column] < length or (distance[column] == length and not free):
                    nearest, length, free = place, distance[column], row_of[column] < 0
            if nearest < 0:
                end = column_of[loser]
                column_of[loser] = -1
                break
            column = met[nearest]
            met[nearest] = met[done]
            met[done] = column
            is_done[column] = 1
            done += 1
            row = row_of[column]
            if free:
                end = column

        row_price[first] = length
        for place in range(count):
            column = met[place]
            if place < done and row_of[column] >= 0:
                column_price[column] -= length - distance[column]
                row_price[row_of[column]] += length - distance[column]
            distance[column] = np.inf
            is_done[column] = 0
        while end >= 0:
            row = reached_from[end]
            row_of[end] = row
            end, column_of[row] = column_of[row], end
    return column_of
