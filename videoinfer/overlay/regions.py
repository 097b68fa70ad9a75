"""The regions to pixelate, which follow objects so that they stay covered when they are missed."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from ..results import Objects, Prediction
from ..util.boxes import areas, shared_areas

# Left, top, right and bottom, in fractions of the frame.
Box = tuple[float, float, float, float]
FRAME: Box = 0, 0, 1, 1
_MAX_CELLS, _MIN_CELL_PIXELS = 8, 8

# How long an object stays covered once it is missed, and the longest that one miss counts for.
_HOLD_SECONDS, _MAX_MISS_SECONDS = 2.0, 0.6
# How long it is covered before it is first found, if those frames can wait.
LOOKBACK_SECONDS = 0.5
# On each side, as a share of the box.
_MARGIN = 0.15
# Sizes a second by which the margin grows away from a detection, with a known velocity and without.
_GROWTH, _GROWTH_UNKNOWN, _MAX_GROWTH = 0.25, 1.5, 1.0
# Detections this near in time are covered too, since a box may suddenly leave out a head.
_NEARBY_SECONDS = 0.15
_VELOCITY_SECONDS = 0.15
_MIN_IOU, _MIN_IOU_OTHER_LABEL = 0.3, 0.5
# In frame sides a second, of an object that has been found only once.
_MAX_SPEED = 1.5
# Matching is quadratic. With more, the whole frame is covered.
_MAX_TRACKS = 2000


@dataclass(frozen=True, slots=True)
class Regions:
    """Where pixelated objects may be in one frame.

    Attributes:
        labelled: Each region with its object's label. None if they may be anywhere.
    """

    labelled: Sequence[tuple[str, Box]] | None

    def boxes(self, labels: Collection[str]) -> list[Box]:
        """What an output that pixelates these labels must cover."""
        if self.labelled is None:
            return [FRAME] if labels else []
        return [box for label, box in self.labelled if label in labels]


ANYWHERE = Regions(None)


def mosaic_cells(sides: NDArray[np.float64]) -> NDArray[np.int32]:
    """Cells across and down. They grow with the region, so a large face shows no more detail."""
    cell = np.maximum(sides.max(axis=-1, keepdims=True) / _MAX_CELLS, _MIN_CELL_PIXELS)
    return np.asarray(np.maximum(sides // cell, 1), np.int32)


def has_text(*answers: Prediction | None) -> bool:
    return any(answer and "text" in answer for answer in answers)


def is_hidden(
    objects: Objects,
    with_text: Iterable[bool | None],
    size: tuple[int, int],
    labels: Collection[str],
    covered: Sequence[Box],
) -> list[bool]:
    """For each object in a frame of this size, whether its attributes must not be shown.

    A plate's number or a face's name would tell what the mosaic hides. So would the text of an
    object that only reaches under one, as a line does that has a plate in it.
    """
    boxes = (objects.xyxy / np.tile(size, 2)).clip(0, 1)[:, None]
    regions = np.reshape(covered, (-1, 4))
    inside = (boxes[..., :2] >= regions[:, :2]) & (boxes[..., 2:] <= regions[:, 2:])
    touches = (boxes[..., :2] < regions[:, 2:]) & (boxes[..., 2:] > regions[:, :2])
    under = np.where(np.fromiter(with_text, bool)[:, None, None], touches | inside, inside)
    flags = zip(objects.labels.tolist(), under.all(axis=2).any(axis=1).tolist(), strict=True)
    return [label in labels or is_under for label, is_under in flags]


def pixelate(image: NDArray[np.uint8], covered: Sequence[Box], window: Box = FRAME) -> None:
    """In place, in an interleaved image that shows this window of the frame."""
    size = np.array(image.shape[1::-1])
    corners = (np.reshape(covered, (-1, 2, 2)) - window[:2]) / np.subtract(window[2:], window[:2])
    corners *= size
    # The coarsest last, or a small region would show finer detail inside a large one.
    for near, far in sorted(corners, key=lambda pair: (pair[1] - pair[0]).max()):
        start = np.floor(near).clip(0, size).astype(int)
        end = np.ceil(far).clip(0, size).astype(int)
        if (end > start).all():
            part = image[start[1] : end[1], start[0] : end[0]]
            cells = np.maximum(mosaic_cells(far - near) * (end - start) // np.ceil(far - near), 1)
            small = cv2.resize(part, cells.astype(int).tolist(), interpolation=cv2.INTER_AREA)
            part[:] = cv2.resize(small, (end - start).tolist(), interpolation=cv2.INTER_NEAREST)


class _RegionTrack(msgspec.Struct):
    """One object's recent boxes. The fields are a stored format.

    Attributes:
        since: From when it is covered.
        until: When it stops being covered.
        unseen_seconds: For how long it may have been moving before its first box.
    """

    detector: str = msgspec.field(name="finder")
    label: str
    times: list[float]
    boxes: list[Box]
    since: float
    unseen_seconds: float
    missed_seconds: float = 0.0
    until: float = math.inf

    def add(self, seconds: float, box: Box) -> None:
        self.times.append(seconds)
        self.boxes.append(box)

    def extrapolated(self, seconds: float) -> Box:
        """From its last box before this time, or else its first, each edge at its own speed."""
        times = self.times
        if seconds < times[0]:
            end, ahead = 0, max(seconds - times[0], -self.unseen_seconds)
            other = min(bisect_left(times, times[0] + _VELOCITY_SECONDS), len(times) - 1)
        else:
            end = bisect_right(times, seconds) - 1
            ahead, other = seconds - times[end], self._velocity_start(seconds)
        share = ahead / (times[end] - times[other] or math.inf)
        x0, y0, x1, y1 = (
            a + (a - b) * share for a, b in zip(self.boxes[end], self.boxes[other], strict=True)
        )
        return x0, y0, x1, y1

    def region(self, seconds: float, aspect: float) -> Box:
        times = self.times
        before, after = bisect_right(times, seconds) - 1, bisect_left(times, seconds)
        first = max(min(before, bisect_left(times, seconds - _NEARBY_SECONDS)), 0)
        boxes = self.boxes[first : max(after + 1, bisect_right(times, seconds + _NEARBY_SECONDS))]
        width, height = (max(box[side + 2] - box[side] for box in boxes) for side in (0, 1))
        if before < 0:
            gap = min(times[0] - seconds, self.unseen_seconds)
        else:
            gap = min(abs(time - seconds) for time in times[before : after + 1])
        # Also between two boxes, since it may have gone on and turned back.
        boxes.append(self.extrapolated(seconds))
        growth = min(gap * (_GROWTH if len(times) > 1 else _GROWTH_UNKNOWN), _MAX_GROWTH)
        growth *= math.sqrt(width * aspect * height)
        across, down = _MARGIN * width + growth / aspect, _MARGIN * height + growth
        x0, y0, x1, y1 = _enclosing(boxes)
        return max(x0 - across, 0), max(y0 - down, 0), min(x1 + across, 1), min(y1 + down, 1)

    def forget_before(self, seconds: float) -> None:
        needed = self._velocity_start(seconds)
        del self.times[:needed], self.boxes[:needed]

    def _velocity_start(self, seconds: float) -> int:
        """The box from which its velocity at this time is measured."""
        latest = self.times[max(bisect_right(self.times, seconds) - 1, 0)]
        return max(bisect_right(self.times, latest - _VELOCITY_SECONDS) - 1, 0)


class RegionTracker(msgspec.Struct):
    """Turns one source's detections into the regions to pixelate. The fields are a stored format.

    It is apart from `track`, which a graph need not have, and which wants the likeliest box of a
    confirmed object. This wants every place where any object may be, so in doubt it covers more.
    Detections come in order of time, and may be ahead of the frame whose regions are asked for.

    Attributes:
        ran_at: For each detector, which is a node that finds objects, the time of its last run.
        checked_at: Likewise, or of a later frame in which nothing had moved.
    """

    tracks: list[_RegionTrack] = []
    ran_at: dict[str, float] = {}
    checked_at: dict[str, float] = {}

    def update(
        self,
        detector: str,
        seconds: float,
        found: Sequence[tuple[str, Box]],
        labels: Collection[str],
    ) -> bool:
        """Take in all that one run found. False if it is too much to follow."""
        held = self._held(detector)
        is_followed = len(held) + len(found) <= _MAX_TRACKS
        found = found if is_followed else []
        ran_at, checked_at = (
            self.ran_at.get(detector, seconds),
            self.checked_at.get(detector, seconds),
        )
        self.ran_at[detector] = self.checked_at[detector] = seconds
        matches = _match(held, seconds, found)
        owners = {row: held[i] for i, row in matches.items() if found[row][0] == held[i].label}
        missed = [track for index, track in enumerate(held) if index not in matches]
        just_lost = [track for track in missed if not track.missed_seconds]
        for row, (label, box) in enumerate(found):
            owner = owners.get(row)
            if label not in labels or (owner and not owner.missed_seconds):
                continue
            unseen_seconds = max(seconds - checked_at, LOOKBACK_SECONDS)
            since = min(ran_at, seconds - LOOKBACK_SECONDS)
            track = _RegionTrack(detector, label, [], [], since, unseen_seconds)
            # It may be a fast object that was just lost. That one is held too, in case it is not.
            if origin := _nearest(just_lost, label, seconds, box):
                track.times, track.boxes = origin.times.copy(), origin.boxes.copy()
                track.since = min(since, origin.since)
            if origin or not owner:
                track.add(seconds, box)
                # Beside a track that has found its object again, this one ends at its first miss.
                track.missed_seconds = _HOLD_SECONDS if owner else 0
                self.tracks.append(track)
        for index, row in matches.items():
            held[index].add(seconds, found[row][1])
            held[index].missed_seconds = 0
        for track in missed:
            track.missed_seconds += min(seconds - ran_at, _MAX_MISS_SECONDS)
            if track.missed_seconds > _HOLD_SECONDS:
                track.until = seconds
        return is_followed

    def rest(self, detector: str, seconds: float) -> None:
        """Nothing has moved since the detector's last run."""
        if detector in self.ran_at:
            for track in self._held(detector):
                then = track.extrapolated(max(self.checked_at[detector], track.times[-1]))
                track.add(seconds, _enclosing([track.boxes[-1], then]))
            self.checked_at[detector] = seconds

    def keep_detectors(self, detectors: Sequence[str]) -> None:
        """After a change of graph. The first of them takes over what the removed ones had found."""
        for track in self.tracks:
            track.detector = track.detector if track.detector in detectors else detectors[0]
        self.ran_at = {name: time for name, time in self.ran_at.items() if name in detectors}
        self.checked_at = {name: self.checked_at[name] for name in self.ran_at}

    def regions(self, seconds: float, aspect: float) -> list[tuple[str, Box]]:
        """Of a frame of this width over height. No earlier frame may be asked for afterwards."""
        self.tracks = [track for track in self.tracks if seconds < track.until]
        for track in self.tracks:
            track.forget_before(seconds)
        return [(t.label, t.region(seconds, aspect)) for t in self.tracks if t.since <= seconds]

    def _held(self, detector: str) -> list[_RegionTrack]:
        return [t for t in self.tracks if t.detector == detector and t.until == math.inf]


def _enclosing(boxes: Iterable[Box]) -> Box:
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return min(x0), min(y0), max(x1), max(y1)


def _match(
    held: list[_RegionTrack], seconds: float, found: Sequence[tuple[str, Box]]
) -> dict[int, int]:
    """For each track its detection, best first. One of another label serves if labels flicker."""
    if not (held and found):
        return {}
    boxes = np.array([box for _, box in found])
    expected = [(track.boxes[-1], track.extrapolated(seconds)) for track in held]
    iou = _iou(np.array(expected)[:, :, None], boxes).max(axis=1)
    is_same = np.array([[track.label] for track in held]) == [label for label, _ in found]
    indices, rows = np.nonzero(iou >= np.where(is_same, _MIN_IOU, _MIN_IOU_OTHER_LABEL))
    order = np.argsort(-(iou + is_same)[indices, rows], kind="stable")
    matches, taken = dict[int, int](), set[tuple[str, int]]()
    for index, row in zip(indices[order].tolist(), rows[order].tolist(), strict=True):
        if index not in matches and (key := (held[index].label, row)) not in taken:
            matches[index] = row
            taken.add(key)
    return matches


def _iou(expected: NDArray[np.float64], found: NDArray[np.float64]) -> NDArray[np.float64]:
    shared = shared_areas(expected, found)
    # A shrinking box may have been extrapolated until its edges crossed.
    return np.asarray(shared / (areas(expected).clip(0) + areas(found) - shared))


def _nearest(
    tracks: list[_RegionTrack], label: str, seconds: float, box: Box
) -> _RegionTrack | None:
    """Of those that may have come as far as this box."""

    def distance(track: _RegionTrack, other: Box = box) -> float:
        return max(abs(a - b) for a, b in zip(track.boxes[-1], other, strict=True))

    def reach(track: _RegionTrack) -> float:
        if len(track.times) == 1:
            return _MAX_SPEED * (seconds - track.times[-1])
        return 2 * distance(track, track.extrapolated(seconds))

    side = max(box[2] - box[0], box[3] - box[1])
    near = (t for t in tracks if t.label == label and distance(t) <= side + reach(t))
    return min(near, key=distance, default=None)
