"""Which crops of a track go into the index, and the thumbnail that shows it.

Note [Choosing views]: frames are gone by the time that a track ends, and keeping crops would fill
checkpoints with pixels. So views are chosen as they come. By its box alone, a view is a candidate
if it is the track's first, is much better than any before, or is nearly as good after a pause. Only
candidates are cut out. Their sharpness then decides whether they are among the best few, and only
those are embedded. Neither choice depends on timing, or on where a batch ends.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ..util.boxes import shared_areas

Box = tuple[float, float, float, float]
THUMBNAIL_SIDE = 160
# One block of most file systems.
MAX_THUMBNAIL_BYTES = 4096
_JPEG_QUALITIES = 80, 65, 50, 35, 20, 10, 1
# How often a subject's box is rated.
_LOOK_SECONDS = 0.2
_MUCH_BETTER, _NEARLY_AS_GOOD = 1.3, 0.7
# The pause doubles each time, so that a parked car costs little.
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 1.0, 16.0
# An entry expires by when it was last stored. So the entry of a track in view is stored again after
# this many seconds, and at least this many times within the retention time.
_REFRESH_SECONDS, _REFRESHES_IN_KEEP = 15.0, 4
# Models take inputs of about this side, so a larger crop shows them no more.
_FULL_SIDE = 224
_EDGE_SHARE, _AT_EDGE = 0.005, 0.5
# What another object costs if it covers the whole box. One behind is still in the crop.
_IN_FRONT, _BEHIND = 0.8, 0.3
# The Laplacian's deviation over the picture's, in a crisp photograph of a thumbnail's size.
_CRISP = 0.5


class Moment(NamedTuple):
    """A frame's number, its `time`, and its `wall_time` if the source has a clock."""

    frame: int
    seconds: float
    wall_time: float | None


class Subject(msgspec.Struct, gc=False):
    """A track so far, or one interval of a scene. The fields are stored in checkpoints.

    Attributes:
        key: The track's id, or the interval's number.
        votes: How often it has been seen with each label.
        best: The highest quality of its candidates' boxes.
        looked_at: When its box was last rated, in the source's seconds, as are the next two.
        chosen_at: When it last had a candidate.
        stored_at: When its entry was last stored.
    """

    key: int
    first: Moment
    last: Moment
    votes: dict[str, int] = {}
    best: float = 0.0
    looked_at: float = -math.inf
    chosen_at: float = -math.inf
    stored_at: float = -math.inf
    pause_seconds: float = _FIRST_PAUSE_SECONDS

    @property
    def label(self) -> str:
        return max(self.votes, key=self.votes.__getitem__)

    def copy(self) -> "Subject":
        return replace(self, votes=dict(self.votes))

    def wants(self, quality: float, seconds: float) -> bool:
        has_paused = seconds - self.chosen_at >= self.pause_seconds
        return quality >= self.best * (_NEARLY_AS_GOOD if has_paused else _MUCH_BETTER)

    def choose(self, quality: float, seconds: float) -> None:
        if quality < self.best * _MUCH_BETTER:
            self.pause_seconds = min(2 * self.pause_seconds, _MAX_PAUSE_SECONDS)
        self.best, self.chosen_at = max(self.best, quality), seconds


class CandidateView(NamedTuple):
    """A view that is worth cutting out. `place` is its frame's among the batch's results."""

    key: int
    place: int
    box: Box
    quality: float


class Sightings(NamedTuple):
    """What one batch has for one `index` node.

    Attributes:
        current: A camera's open subjects whose entries are to be stored or replaced.
    """

    candidates: list[CandidateView]
    current: list[Subject]
    ended: list[Subject]


class ViewChooser:
    """The `State` of an `index` node: its open subjects. See Note [Choosing views]."""

    def __init__(self) -> None:
        self.subjects: dict[int, Subject] = {}
        self._refresh_seconds = _REFRESH_SECONDS
        self._covered: Collection[str] | None = None

    def covers_more(self, labels: Collection[str]) -> bool:
        """Note what is pixelated. If that is more than it was, every subject wants a new view."""
        before, self._covered = self._covered, labels
        if before is None or labels == before or set(labels) <= set(before):
            return False
        for subject in self.subjects.copy().values():
            subject.best = 0.0
        return True

    def outlast(self, keep_seconds: float) -> None:
        """Have open subjects stored often enough that they do not expire."""
        self._refresh_seconds = min(_REFRESH_SECONDS, keep_seconds / _REFRESHES_IN_KEEP)

    def to_data(self) -> Any:
        return {"subjects": msgspec.msgpack.encode(list(self.subjects.values()))}

    def restore(self, data: Any) -> None:
        subjects = msgspec.msgpack.decode(data["subjects"], type=list[Subject])
        self.subjects = {subject.key: subject for subject in subjects}

    def see(
        self, keys: Sequence[int], labels: Sequence[str], now: Moment
    ) -> list[tuple[int, Subject]]:
        """Note a frame's subjects. Gives those due to be rated, each with its index in `keys`."""
        due, subjects, latest = [], self.subjects, now.seconds - _LOOK_SECONDS + 1e-6
        for place, key in enumerate(keys):
            subject = subjects.get(key) or subjects.setdefault(key, Subject(key, now, now))
            subject.last, votes, label = now, subject.votes, labels[place]
            votes[label] = votes.get(label, 0) + 1
            if subject.looked_at <= latest:
                subject.looked_at = now.seconds
                due.append((place, subject))
        return due

    def changed(self, candidates: Iterable[CandidateView]) -> list[Subject]:
        """Copies of the open subjects that have new views, or whose stored times are old."""
        keys, changed = {candidate.key for candidate in candidates}, []
        for subject in self.subjects.values():
            is_old = subject.last.seconds - subject.stored_at > self._refresh_seconds
            if is_old or subject.key in keys:
                subject.stored_at = subject.last.seconds
                changed.append(subject.copy())
        return changed

    def end_all_but(self, keys: Collection[int]) -> list[Subject]:
        return [self.subjects.pop(key) for key in sorted(self.subjects.keys() - keys)]


def box_quality(box: Box, score: float, frame_size: tuple[int, int]) -> float:
    """From 0 to 1, by its size and score, and whether the frame's edge cuts it off."""
    (x0, y0, x1, y1), (width, height) = box, frame_size
    size = min(1, math.sqrt(max(x1 - x0, 0) * max(y1 - y0, 0)) / _FULL_SIDE)
    room = min(x0 / width, y0 / height, 1 - x1 / width, 1 - y1 / height)
    return size * min(max(score, 0), 1) * (_AT_EDGE if room < _EDGE_SHARE else 1)


def visibility(boxes: NDArray[Any], row: int) -> float:
    """How unoccluded a box is, from 0 to 1. Boxes that reach further down count as in front."""
    x0, y0, x1, y1 = boxes[row].tolist()
    hidden = shared_areas(boxes[row], boxes) * np.where(boxes[:, 3] >= y1, _IN_FRONT, _BEHIND)
    hidden[row] = 0
    return 1 - float(hidden.max()) / max((x1 - x0) * (y1 - y0), 1)


def sharpness(thumbnail: NDArray[np.uint8]) -> float:
    """From 0 to 1, whatever its contrast. All have one size, so a tiny crop counts as blurred."""
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY)
    # The added levels keep a flat picture's noise from passing for detail.
    contrast = cv2.meanStdDev(grey)[1].item() + 4
    detail = cv2.meanStdDev(cv2.Laplacian(grey, cv2.CV_16S))[1].item() + 0.1
    return math.sqrt(min(1, detail / contrast / _CRISP))


def as_jpeg(thumbnail: NDArray[np.uint8]) -> bytes:
    """At the highest quality that fits in `MAX_THUMBNAIL_BYTES`."""
    for quality in _JPEG_QUALITIES:
        options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
        jpeg = cv2.imencode(".jpg", thumbnail, options)[1]
        if len(jpeg) <= MAX_THUMBNAIL_BYTES:
            break
    return jpeg.tobytes()
