"""What the runtime hands back for each frame, and the table of the objects' columns."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import compress, count
from math import isnan
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from .depth_map import DepthMap
from .errors import SettingsError
from .frames import Image

if TYPE_CHECKING:
    import PIL.Image
    import supervision

Prediction = dict[str, Any]
_ONE_ROW = int, np.integer
_MAX_PRINTED = 10
_MAX_NOTEBOOK_SIDE = 1280
_NO_PICTURE = "To see it drawn, give images=True to vi.run, Pipeline or Model."


class Mask:
    """Which pixels of a frame belong to an object or a class."""

    __slots__ = ("_shape", "_toggles")

    def __init__(self, toggles: NDArray[np.int32], shape: tuple[int, int]) -> None:
        # The column-major positions at which it turns on and off.
        self._toggles = toggles
        self._shape = shape

    def __repr__(self) -> str:
        return f"<Mask {self._shape[1]}x{self._shape[0]}>"

    def to_array(self) -> NDArray[np.bool_]:
        """The frame's `(height, width)` pixels, as booleans."""
        height, width = self._shape
        runs = np.diff(self._toggles, prepend=0, append=height * width)
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T

    def _covers(self, points: NDArray[Any]) -> NDArray[np.bool_]:
        """For each x and y of `[..., 2]`, which lie in the frame."""
        x, y = np.moveaxis(points.astype(int), -1, 0)
        return np.asarray(self._toggles.searchsorted(x * self._shape[0] + y, "right") % 2 == 1)

    def to_rle(self) -> dict[str, Any]:
        """COCO's compressed run-length form, which pycocotools reads."""
        from .util import rle

        text = rle.compress(self._toggles, self._shape[0] * self._shape[1]).tobytes().decode()
        return {"size": list(self._shape), "counts": text}


def mask_from_window(
    window: NDArray[np.bool_], left: int, top: int, shape: tuple[int, int]
) -> Mask:
    """The mask of a frame that is empty outside a window."""
    columns, rows = np.nonzero(np.diff(window.T, axis=1, prepend=False, append=False))
    return Mask(((columns + left) * shape[0] + rows + top).astype(np.int32), shape)


@dataclass(slots=True, eq=False, repr=False)
class Objects:
    """The objects of one frame as parallel host arrays. A field that no node fills is None.

    It has a `len`, and indexing gives another: `objects[objects.labels == "car"]`.

    Attributes:
        xyxy: float32 `[n, 4]` corners, in upright, square pixels of the frame.
        confidence: float32 `[n]`.
        class_id: int32 `[n]`.
        labels: `[n]` class names.
        models: `[n]` names of the models that found them.
        tracker_id: int64 `[n]`, -1 for an object without a track.
        predicted: bool `[n]`, true for a tracker's prediction.
        parent: int64 `[n]`: the position, in the whole frame's objects, of the one that each was
            found in, or -1.
        keypoints: float32 `[n, k, 3]` of x, y and score, NaN where an object has fewer or none.
        masks: `[n]` of `Mask` or None.
        obb: float32 `[n, 5]` oriented boxes of centre x and y, width, height and radians, which
            turn clockwise. NaN where an object has none.
        speed_kmh: float32 `[n]`, on the ground. NaN where it is not known.
        attributes: For each node's name, `[n]` of its prediction or None. A track's frames may
            share one, so copy it before changing it.
        dwell_seconds: For each zone's name, float32 `[n]`: how long each has been inside, which is
            0 without a track, or NaN outside.
    """

    xyxy: NDArray[np.float32]
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int32]
    labels: NDArray[np.object_]
    models: NDArray[np.object_]
    tracker_id: NDArray[np.int64] | None = None
    predicted: NDArray[np.bool_] | None = None
    parent: NDArray[np.int64] | None = None
    keypoints: NDArray[np.float32] | None = None
    masks: NDArray[np.object_] | None = None
    obb: NDArray[np.float32] | None = None
    speed_kmh: NDArray[np.float32] | None = None
    attributes: dict[str, NDArray[np.object_]] = field(default_factory=dict)
    dwell_seconds: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    @property
    def zones(self) -> dict[str, NDArray[np.bool_]]:
        """For each zone's name, `[n]`: whether each is inside."""
        return {name: seconds >= 0 for name, seconds in self.dwell_seconds.items()}

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> Objects:
        """Select by position, slice, list or mask: `objects[objects.labels == "car"]`."""
        rows = [index] if isinstance(index, _ONE_ROW) else index
        return Objects(
            *[None if array is None else array[rows] for array in _arrays(self)],  # type: ignore[arg-type]
            *[{name: array[rows] for name, array in table.items()} for table in _tables(self)],
        )

    def __repr__(self) -> str:
        lines = [f"<Objects: {len(self)}"]
        for row, box in enumerate(self.xyxy[:_MAX_PRINTED].tolist()):
            track = -1 if self.tracker_id is None else self.tracker_id[row]
            name = f"{self.labels[row]}" + f" #{track}" * bool(track >= 0)
            corners = ", ".join(f"{edge:.0f}" for edge in box)
            lines.append(f"{name} {self.confidence[row]:.2f} [{corners}]")
        return "\n  ".join(lines + ["..."] * (len(self) > _MAX_PRINTED)) + ">"


class Column(NamedTuple):
    """How one field of `Objects` is joined and written.

    Attributes:
        key: Its name in a record.
        missing: The value of a row that lacks it. A record leaves that out.
        to_record: From the field to a value for each object.
        by_name: The field is a dict of arrays, and not one array.
    """

    key: str
    missing: object = None
    to_record: Callable[[Any], Iterable[Any]] = np.ndarray.tolist
    by_name: bool = False


def _rounded(digits: int) -> Callable[[NDArray[Any]], Any]:
    # Widened first, since a rounded float32 still prints as 410.20001220703125.
    return lambda values: values.astype(float).round(digits).tolist()


def _zone_names(dwell_seconds: dict[str, NDArray[np.float32]]) -> list[Any]:
    merged: list[Any] = [None] * len(next(iter(dwell_seconds.values())))
    for name, seconds in dwell_seconds.items():
        alone = (name,)
        for row in compress(count(), (seconds >= 0).tobytes()):
            merged[row] = merged[row] + alone if merged[row] else alone
    return merged


def _known_keypoints(keypoints: NDArray[np.float32]) -> list[Any]:
    # A tenth of a pixel, and three digits of the score.
    points = (np.rint(keypoints * [10, 10, 1000]) / [10, 10, 1000]).tolist()
    counts = np.isfinite(keypoints[..., 0]).sum(axis=1).tolist()
    return [own[:known] or None for own, known in zip(points, counts, strict=True)]


def known_obb(obb: NDArray[np.float32]) -> list[Any]:
    """As records have them: to a tenth of a pixel, with four digits of the angle, or None."""
    steps = [10, 10, 10, 10, 10_000]
    return [None if isnan(box[0]) else box for box in (np.rint(obb * steps) / steps).tolist()]


def known_speeds(speed_kmh: NDArray[np.float32]) -> list[Any]:
    """As records have them: to a tenth, or None."""
    return [None if isnan(speed) else speed for speed in speed_kmh.astype(float).round(1).tolist()]


def _predictions(attributes: dict[str, NDArray[np.object_]]) -> list[Any]:
    merged: list[Any] = [None] * len(next(iter(attributes.values())))
    for name, predictions in attributes.items():
        for row, prediction in enumerate(predictions.tolist()):
            if prediction is not None:
                merged[row] = {**(merged[row] or {}), name: prediction}
    return merged


# Every field of `Objects`, in the order of a record. Selecting, joining and JSON follow it.
COLUMNS = {
    "xyxy": Column("box", to_record=_rounded(1)),
    "obb": Column("obb", np.nan, known_obb),
    "labels": Column("label"),
    "class_id": Column("class_id"),
    "confidence": Column("score", to_record=_rounded(4)),
    "models": Column("model"),
    "tracker_id": Column("track_id", -1),
    "predicted": Column("predicted", False),
    "parent": Column("parent", -1),
    "dwell_seconds": Column("zones", np.nan, _zone_names, by_name=True),
    "speed_kmh": Column("speed_kmh", np.nan, known_speeds),
    "keypoints": Column("keypoints", np.nan, _known_keypoints),
    "masks": Column("mask"),
    "attributes": Column("attributes", None, _predictions, by_name=True),
}
# In the order of the constructor, where the dicts come last.
_ARRAYS = [f.name for f in fields(Objects) if not COLUMNS[f.name].by_name]
_TABLES = [f.name for f in fields(Objects) if COLUMNS[f.name].by_name]
_arrays, _tables = attrgetter(*_ARRAYS), attrgetter(*_TABLES)


def copy_objects(objects: Objects) -> Objects:
    """With arrays of its own, in a fraction of the time that selecting every row takes."""
    return Objects(
        *[None if array is None else array.copy() for array in _arrays(objects)],  # type: ignore[arg-type]
        *[{name: array.copy() for name, array in table.items()} for table in _tables(objects)],
    )


def join_objects(parts: Sequence[Objects]) -> Objects:
    """One or more parts end to end, with each part's missing fields filled in."""
    if len(parts) == 1:
        return parts[0]

    def join(field: str, arrays: Sequence[Any]) -> Any:
        present = [array for array in arrays if array is not None]
        if not present:
            return None
        shapes = {array.shape[1:] for array in present}
        if len(present) == len(parts) and len(shapes) == 1:
            return np.concatenate(present)
        shape = sum(map(len, parts)), *max(shapes)
        joined, start = np.full(shape, COLUMNS[field].missing, present[0].dtype), 0
        for part, array in zip(parts, arrays, strict=True):
            if array is not None:
                joined[start:][tuple(map(slice, array.shape))] = array
            start += len(part)
        return joined

    def join_by_name(field: str, tables: Sequence[dict[str, Any]]) -> Any:
        names = dict.fromkeys(name for table in tables for name in table)
        return {name: join(field, [table.get(name) for table in tables]) for name in names}

    return Objects(
        *map(join, _ARRAYS, zip(*map(_arrays, parts), strict=True)),
        *map(join_by_name, _TABLES, zip(*map(_tables, parts), strict=True)),
    )


def plain_objects(boxes: NDArray[Any], names: NDArray[np.object_], model: str) -> Objects:
    """From rows that start with x0, y0, x1, y1, score and class."""
    class_id, models = boxes[:, 5].astype(np.int32), np.empty(len(boxes), object)
    models.fill(model)
    xyxy, confidence = boxes[:, :4].astype(np.float32), boxes[:, 4].astype(np.float32)
    return Objects(xyxy, confidence, class_id, names[class_id], models)


def no_objects() -> Objects:
    return plain_objects(np.zeros((0, 6)), np.empty(0, object), "")


@dataclass(slots=True, eq=False, repr=False)
class Result:
    """One frame's record. In a notebook, one that has its frame shows itself drawn.

    Attributes:
        source: The source's name.
        frame: Position in the video from 0, skipped frames included.
        time: Seconds from the first frame.
        width: Of the upright frame, in square pixels.
        height: Likewise.
        objects: What the models found.
        attributes: For each node's name, its prediction about the frame or a region of it.
        segmentation: For each semantic node's name, its `shares` and perhaps `masks` by label.
        events: Those of lines, zones and rules.
        revision: How many times the graph had been changed.
        error: Why the frame failed, in which case it has no objects.
        wall_time: In seconds since 1970: when a live frame arrived, or a file's time by `clock`.
        image: The frame itself, with `images=True`.
        file: With `join`, the name of the file that the frame is from.
        watched: Where frames are skipped, the spans of `time` that were watched since the record
            before. It is given after a gap, and for a live source after any pause of over 2 s.
    """

    source: str
    frame: int
    time: float
    width: int
    height: int
    objects: Objects
    attributes: dict[str, Prediction] = field(default_factory=dict)
    segmentation: dict[str, Prediction] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    revision: int = 0
    error: str | None = None
    wall_time: float | None = None
    image: Image | None = None
    file: str | None = None
    watched: list[tuple[float, float]] | None = None

    def draw(self) -> PIL.Image.Image:
        """The frame as an annotated video shows it, but without trails, as a new RGB image.

        What the graph pixelates is covered. It needs `images=True`.
        """
        import PIL.Image

        if not self.image:
            raise SettingsError(f"this result has no picture. {_NO_PICTURE}")
        return PIL.Image.fromarray(self.image._overlay.draw(self.image._on_host(), self))

    def to_supervision(self) -> supervision.Detections:
        """A copy of the objects for supervision, which must be installed.

        Its `data` has the labels as `class_name`, and oriented boxes as `xyxyxyxy`. Among objects
        with masks or oriented boxes, one without gets an empty mask or its plain box.
        """
        import supervision

        from .util import oriented

        objects, masks = copy_objects(self.objects), None
        data: dict[str, Any] = {"class_name": objects.labels.astype(str)}
        if objects.masks is not None:
            masks = np.zeros((len(objects), self.height, self.width), bool)
            for pixels, mask in zip(masks, objects.masks, strict=True):
                if mask:
                    pixels[:] = mask.to_array()
        if objects.obb is not None:
            obb = np.where(np.isnan(objects.obb), oriented.from_corners(objects.xyxy), objects.obb)
            data["xyxyxyxy"] = oriented.corners(obb).astype(np.float32)
        return supervision.Detections(
            xyxy=objects.xyxy,
            mask=masks,
            confidence=objects.confidence,
            class_id=objects.class_id,
            tracker_id=objects.tracker_id,
            data=data,
        )

    def __repr__(self) -> str:
        found = [f"{n} {label}" for label, n in Counter(self.objects.labels).most_common()]
        for name, answer in (self.attributes | self.segmentation).items():
            label = answer.get("label") if isinstance(answer, dict) else None
            found.append(name if label is None else f"{name}={label}")
        found += [f"{len(self.events)} event(s)"] * bool(self.events)
        listed = ", ".join(found[:_MAX_PRINTED] + ["..."] * (len(found) > _MAX_PRINTED))
        what = f"failed: {self.error}" if self.error else listed or "no objects"
        return f"<Result {self.source} frame {self.frame}, {self.width}x{self.height}: {what}>"

    def _repr_png_(self) -> bytes | None:
        if not self.image:
            return None
        drawn = self.draw()
        drawn.thumbnail((_MAX_NOTEBOOK_SIDE, _MAX_NOTEBOOK_SIDE))
        drawn.save(file := io.BytesIO(), "PNG", compress_level=3)
        return file.getvalue()

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {} if self.image else {"text/plain": f"{self!r}\n{_NO_PICTURE}"}


def _plain(value: Any) -> Any:
    """JSON for what predictions and events may hold besides plain values: arrays and masks."""
    if isinstance(value, Mask):
        return value.to_rle()
    if isinstance(value, DepthMap):
        return value._to_record()
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    if value.dtype in (np.float32, np.float16):
        # Widened as they are, they would print with ten digits of noise.
        return np.round(value.astype(float), 7).tolist()
    return value.tolist()


encoder = msgspec.json.Encoder(enc_hook=_plain)
