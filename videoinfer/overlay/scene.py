"""What there is to draw on one video."""

import functools
import math
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..analytics.counting import CountTotals
from ..depth_map import DepthMap
from ..results import Mask, Objects, Prediction, Result, join_objects, no_objects
from ..util.oriented import scaled
from . import DrawOptions
from .depth import DepthShading, depth_text, shading_of
from .regions import ANYWHERE, Regions, has_text

# A scene's objects keep two attributes in place of their predictions: the text that those add to
# the label, and whether any of it was read by a text model.
CAPTION, HAS_TEXT = "caption", "has text"
_MAX_NOTES = 12
# After the graph has changed, a model that stays silent for this long has been removed.
_GRACE_SECONDS = 5.0
_NUMBERS = "xyxy", "confidence", "class_id", "tracker_id", "keypoints", "obb", "speed_kmh"
# However long a trail lasts and however high the frame rate, it has about this many points.
_MAX_TRAIL_POINTS = 32


@dataclass(frozen=True)
class LineOrZone:
    """A line or a zone to draw, with its counts.

    Attributes:
        points: In fractions of the frame.
        counts: A zone's `(occupancy,)`, or a line's `(in, out)`. "In" is from the left to the right
            of someone who walks from the first point to the second.
    """

    kind: Literal["zone", "line"]
    name: str
    points: tuple[tuple[float, float], ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, totals: CountTotals, frame: int) -> Self:
        """As it is after that frame of a batch."""
        options = totals.options
        shown = totals.counts[frame, : 2 if options.KIND == "line" else 1]
        return cls(options.KIND, options.name, options.points, tuple(map(int, shown)))


class Scene:
    """What there is to draw on one video, after the records so far.

    For one thread at a time. `options` may be reassigned between frames.

    Attributes:
        pixelated: Of the next frame to be painted. Assign it before each.
        size: The width and height of the frame that `objects` and `trails` lie in.
        notes: By node name, the text of the frame's attributes.
        text_notes: The names of those that a text model read.
        segmentation: By node name and label, the semantic masks.
        label_colours: A number for each of their labels, in order of first appearance.
        depths: By node name, the depth maps.
        display_list: Cached here by `display_list_of`, until the next change.
        cache: Likewise its parts, such as masks' runs, for as long as each frame uses them.
    """

    def __init__(self, options: DrawOptions) -> None:
        self.options = options
        self.pixelated: Regions = ANYWHERE
        self.size, self.time = (1, 1), 0.0
        self.objects = no_objects()
        self.trails = Trails()
        self.lines_and_zones: tuple[LineOrZone, ...] = ()
        self.notes: dict[str, str] = {}
        self.text_notes: set[str] = set()
        self.segmentation: dict[str, dict[str, Mask]] = {}
        self.depths: dict[str, DepthShading] = {}
        self.label_colours: dict[str, int] = {}
        self.display_list: Any = None
        self.cache: dict[object, Any] = {}
        self._revision = 0
        self._silent: set[str] = set()
        self._silent_until = 0.0

    def update(
        self, result: Result, ran: Collection[str], lines_and_zones: Sequence[LineOrZone]
    ) -> None:
        """Take in a frame's record. What a model outside `ran` found before is held."""
        self._resize((result.width, result.height))
        self.time, self.lines_and_zones = result.time, tuple(lines_and_zones)
        self.display_list = None
        fresh = _drawable(result.objects)
        detectors = {*ran, *fresh.models.tolist()}
        answered = {*result.attributes, *result.segmentation}
        removed = self._removed(result, detectors | answered)

        # A tracker's predictions come without the model having run, and replace only their tracks.
        replaced, predicted = {*ran, *removed}, {key for key in _keys(fresh) if key[1] >= 0}
        held = [
            row
            for row, key in enumerate(_keys(self.objects))
            if key[0] not in replaced and key not in predicted
        ]
        self.objects = join_objects([self.objects[held], fresh]) if held else fresh
        self.trails.extend(fresh, result.time, self.options.trail_seconds)
        self._take_answers(result, {*ran, *answered, *removed})

    def _resize(self, size: tuple[int, int]) -> None:
        if size != self.size:
            scale = np.divide(size, self.size, dtype=np.float32)
            self.objects.xyxy = self.objects.xyxy * np.tile(scale, 2)
            if self.objects.keypoints is not None:
                self.objects.keypoints = self.objects.keypoints * np.append(scale, np.float32(1))
            if self.objects.obb is not None:
                self.objects.obb = scaled(self.objects.obb, scale)
            self.size, self.trails = size, Trails()

    def _removed(self, result: Result, renewed: set[str]) -> set[str]:
        if result.revision != self._revision:
            self._revision, self._silent_until = result.revision, result.time + _GRACE_SECONDS
            self._silent = {*self.objects.models, *self.notes, *self.segmentation, *self.depths}
        self._silent -= renewed
        if result.time < self._silent_until:
            return set()
        removed, self._silent = self._silent, set()
        return removed

    def _take_answers(self, result: Result, outdated: set[str]) -> None:
        notes = {name: text for name, text in self.notes.items() if name not in outdated}
        notes |= {name: text for name, item in result.attributes.items() if (text := _text(item))}
        self.notes = dict(list(notes.items())[-_MAX_NOTES:])
        self.text_notes |= {name for name, item in result.attributes.items() if has_text(item)}
        self.text_notes &= self.notes.keys()
        self.segmentation = {
            name: item for name, item in self.segmentation.items() if name not in outdated
        }
        self.depths = {name: item for name, item in self.depths.items() if name not in outdated}
        for name, answer in result.attributes.items():
            if isinstance(answer.get("map"), DepthMap):
                self.depths[name] = shading_of(answer)
        for name, answer in result.segmentation.items():
            if masks := answer.get("masks"):
                self.segmentation[name] = dict(masks)
                for label in masks:
                    self.label_colours.setdefault(label, len(self.label_colours))

    def to_data(self) -> dict[str, Any]:
        """All but `options` and `pixelated`, as plain values and arrays. The keys are stored."""
        objects, captions = self.objects, self.objects.attributes.get(CAPTION)
        return {
            "size": self.size,
            "time": self.time,
            "objects": {name: getattr(objects, name) for name in _NUMBERS}
            | {
                "labels": objects.labels.tolist(),
                "models": objects.models.tolist(),
                "captions": None if captions is None else captions.tolist(),
                "has_text": None if captions is None else objects.attributes[HAS_TEXT].tolist(),
                "masks": None if objects.masks is None else list(map(_mask_data, objects.masks)),
            },
            "trails": asdict(self.trails),
            "figures": [asdict(item) for item in self.lines_and_zones],
            "notes": dict(self.notes),
            "text_notes": sorted(self.text_notes),
            "regions": {
                name: {label: _mask_data(mask) for label, mask in masks.items()}
                for name, masks in self.segmentation.items()
            },
            "depths": {name: list(shading) for name, shading in self.depths.items()},
            "region_colours": dict(self.label_colours),
            "revision": self._revision,
            "silent": sorted(self._silent),
            "silent_until": self._silent_until,
        }

    def restore(self, data: dict[str, Any]) -> None:
        saved = data["objects"]
        self.objects = Objects(
            **{name: saved.get(name) for name in _NUMBERS},
            labels=np.array(saved["labels"], object),
            models=np.array(saved["models"], object),
        )
        if saved["captions"] is not None:
            self.objects.attributes[CAPTION] = np.array(saved["captions"], object)
            with_text = saved.get("has_text") or [False] * len(self.objects)
            self.objects.attributes[HAS_TEXT] = np.array(with_text, object)
        if saved["masks"] is not None:
            self.objects.masks = np.array([item and _mask(item) for item in saved["masks"]], object)
        self.size, self.time = (data["size"][0], data["size"][1]), data["time"]
        self.trails = Trails(**data["trails"])
        self.lines_and_zones = msgspec.convert(data["figures"], tuple[LineOrZone, ...])
        self.notes, self.label_colours = dict(data["notes"]), dict(data["region_colours"])
        self.text_notes = set(data.get("text_notes", ()))
        self.segmentation = {
            name: {label: _mask(item) for label, item in masks.items()}
            for name, masks in data["regions"].items()
        }
        self.depths = {name: DepthShading(*item) for name, item in data.get("depths", {}).items()}
        self._revision, self._silent = data["revision"], set(data["silent"])
        self._silent_until, self.display_list = data["silent_until"], None


def _drawable(objects: Objects) -> Objects:
    """A copy, from the far to the near, since an order by score would make labels flicker."""
    boxes = objects.xyxy.tolist()
    finite = [row for row, box in enumerate(boxes) if math.isfinite(sum(box))]
    copy = objects[np.array(sorted(finite, key=lambda row: boxes[row][3]), np.intp)]
    copy.predicted = copy.parent = None
    if copy.attributes:
        by_object = list(zip(*copy.attributes.values(), strict=True))
        captions = [" ".join(filter(None, map(_text, answers))) for answers in by_object]
        with_text = [has_text(*answers) for answers in by_object]
        copy.attributes = {
            CAPTION: np.array(captions, object),
            HAS_TEXT: np.array(with_text, object),
        }
    return copy


def track_ids(objects: Objects) -> list[int]:
    """-1 for an object without a track."""
    return [-1] * len(objects) if objects.tracker_id is None else objects.tracker_id.tolist()


def _keys(objects: Objects) -> list[tuple[str, int]]:
    return list(zip(objects.models.tolist(), track_ids(objects), strict=True))


def _text(answer: Prediction | None) -> str:
    text = answer.get("label", answer.get("text", depth_text(answer))) if answer else None
    return str(text) if isinstance(text, str | int | float) else ""


def _mask_data(mask: Mask | None) -> dict[str, Any] | None:
    return None if mask is None else {"toggles": mask._toggles, "shape": mask._shape}


def _mask(data: dict[str, Any]) -> Mask:
    return Mask(data["toggles"], (data["shape"][0], data["shape"][1]))


@dataclass
class Trails:
    """Where tracks have been, oldest point first. The names of the fields are a stored format."""

    tracks: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    times: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    points: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 2), np.float32))

    def extend(self, objects: Objects, time: float, seconds: float) -> None:
        if len(self.times) and not time - seconds <= self.times[0] <= self.times[-1] <= time:
            kept = slice(bisect_left(self.times, time - seconds), bisect_right(self.times, time))
            self.tracks, self.times = self.tracks[kept], self.times[kept]
            self.points = self.points[kept]
        is_due = not len(self.times) or time - self.times[-1] >= seconds / _MAX_TRAIL_POINTS
        if seconds and is_due and objects.tracker_id is not None:
            _, tracks, points = _tracked(objects)
            self.tracks = np.concatenate([self.tracks, tracks])
            self.times = np.concatenate([self.times, np.full(len(tracks), time)])
            self.points = np.concatenate([self.points, points])

    def leading_to(self, objects: Objects) -> tuple[NDArray[Any], NDArray[Any], list[int]]:
        """Its tracks and points, followed by those of the tracked objects, and their rows."""
        rows, tracks, points = _tracked(objects)
        return np.concatenate([self.tracks, tracks]), np.concatenate([self.points, points]), rows


@functools.lru_cache(maxsize=256)
def _number_of(model: str) -> int:
    return zlib.crc32(model.encode(errors="replace")) << 31


def _tracked(objects: Objects) -> tuple[list[int], NDArray[np.int64], NDArray[np.float32]]:
    """Their rows, a number for each track, and where each stands: the middle of its lower edge."""
    ids, models, boxes = track_ids(objects), objects.models.tolist(), objects.xyxy.tolist()
    rows = [row for row, track in enumerate(ids) if track >= 0]
    # The trackers of two models may give out the same ids.
    tracks = [ids[row] ^ _number_of(models[row]) for row in rows]
    feet = [((boxes[row][0] + boxes[row][2]) / 2, boxes[row][3]) for row in rows]
    return rows, np.array(tracks, np.int64), np.array(feet, np.float32).reshape(-1, 2)
