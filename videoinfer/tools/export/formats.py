"""The writers of COCO, YOLO and MOT. Each streams, so that memory does not grow with the frames."""

import json
import logging
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
import pycocotools.mask
import yaml
from numpy.typing import NDArray

from ...util.oriented import corners
from .records import ClassIds, LabelledFrame, LabelledObject, SourceSurvey, StoredMask
from .samples import Sample

log = logging.getLogger(__name__)

# As for drawing them.
_MIN_KEYPOINT_SCORE = 0.5
_VISIBLE = 2


class DatasetWriter(ABC):
    """Writes one format into an empty folder. Call `add` for each frame, and then `finish`.

    Args:
        surveys: Of all the sources that it will get.
        files: Closes what it opens.
    """

    def __init__(
        self, folder: Path, classes: ClassIds, surveys: Sequence[SourceSurvey], files: ExitStack
    ) -> None:
        self._folder, self._classes, self._surveys, self._files = folder, classes, surveys, files
        self._keypoints: dict[str, int] = {}
        for survey in surveys:
            for label, count in survey.keypoints.items():
                self._keypoints[label] = max(count, self._keypoints.get(label, 0))
        self._begin()

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def picture_path(self, sample: Sample) -> Path: ...

    @abstractmethod
    def add(self, sample: Sample) -> int:
        """Gives the number of objects written. Its picture, if any, is there already."""

    @abstractmethod
    def finish(self) -> None: ...


class CocoWriter(DatasetWriter):
    """One JSON file. Its ids count from 1, since some readers take category 0 for background."""

    def _begin(self) -> None:
        path = self._folder / "annotations" / "instances_default.json"
        path.parent.mkdir()
        self._json = self._files.enter_context(path.open("wb"))
        self._spool = self._files.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        self._json.write(b'{"info": {}, "licenses": [], "images": [')
        self._images = self._annotations = 0

    def picture_path(self, sample: Sample) -> Path:
        return self._folder / "images" / f"{sample.stem}.jpg"

    def add(self, sample: Sample) -> int:
        record, path = sample.record, self.picture_path(sample)
        # A still that is not exported is to be found where the job found it.
        is_own = sample.is_still and not path.exists()
        self._images += 1
        image = {"id": self._images, "file_name": record.source if is_own else path.name}
        for name in ("width", "height", "source", "frame", "time", "wall_time", "file"):
            if (value := getattr(record, name)) is not None:
                image[name] = value
        self._json.write(_item(image, self._images))
        for found in record.objects:
            self._annotations += 1
            self._spool.write(_item(self._annotation(found, record), self._annotations))
        return len(record.objects)

    def _annotation(self, found: LabelledObject, record: LabelledFrame) -> dict[str, Any]:
        *_, width, height = box = _xywh(found)
        annotation = {
            "id": self._annotations,
            "image_id": self._images,
            "category_id": self._classes.of(found.label) + 1,
            "bbox": box,
            "area": round(width * height, 2),
            "iscrowd": 0,
            "segmentation": found.mask or [],
            "score": found.score,
        }
        if found.mask:
            annotation["area"] = int(pycocotools.mask.area(msgspec.structs.asdict(found.mask)))
        if count := self._keypoints.get(found.label):
            points = _keypoints(found, count, record)
            annotation["keypoints"] = [value for point in points for value in point]
            annotation["num_keypoints"] = sum(point[2] == _VISIBLE for point in points)
        further = {"track_id": found.track_id, "obb": found.obb}
        return annotation | {name: value for name, value in further.items() if value is not None}

    def finish(self) -> None:
        self._json.write(b'\n], "annotations": [')
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, self._json)
        self._json.write(b'\n], "categories": [')
        for number, label in enumerate(self._classes.labels(), 1):
            category = {"id": number, "name": label, "supercategory": ""}
            if count := self._keypoints.get(label):
                category |= {"keypoints": list(map(str, range(count))), "skeleton": []}
            self._json.write(_item(category, number))
        self._json.write(b"\n]}\n")


class YoloWriter(DatasetWriter):
    """Ultralytics' layout. All lines have one form, since a trainer reads them for one task."""

    def _begin(self) -> None:
        (self._folder / "labels" / "train").mkdir(parents=True)
        shapes = {shape for survey in self._surveys for shape in survey.shapes}
        masks, oriented = {shape[0] for shape in shapes}, {shape[1] for shape in shapes}
        self._keypoint_count = max(self._keypoints.values(), default=0)
        self._has_masks = masks == {True} and not self._keypoint_count
        self._has_obb = oriented == {True} and not self._keypoint_count
        if (any(masks) and not self._has_masks) or (any(oriented) and not self._has_obb):
            log.warning(
                "YOLO takes one kind of shape, so masks and oriented boxes are left out of these "
                "mixed results. COCO keeps them."
            )

    def picture_path(self, sample: Sample) -> Path:
        return self._folder / "images" / "train" / f"{sample.stem}.jpg"

    def add(self, sample: Sample) -> int:
        lines = [self._line(found, sample.record) for found in sample.record.objects]
        (self._folder / "labels" / "train" / f"{sample.stem}.txt").write_text("".join(lines))
        return len(lines)

    def _line(self, found: LabelledObject, record: LabelledFrame) -> str:
        size, (x0, y0, x1, y1) = np.array([record.width, record.height]), found.box
        if self._has_obb and found.obb:
            points = corners(np.array([found.obb]))[0]
        elif self._has_masks and found.mask and len(outline := _outline(found.mask)) > 2:
            points = _spanning(outline, found.box)
        elif self._has_masks or self._has_obb:
            points = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])
        else:
            near, far = np.reshape(found.box, (2, 2)).clip(0, size)
            points = np.array([(near + far) / 2, far - near])
        values = (points / size).clip(0, 1).ravel().tolist()
        for x, y, visibility in _keypoints(found, self._keypoint_count, record):
            values += x / record.width, y / record.height, visibility
        # Eight digits keep a hundredth of a pixel in the largest frame.
        words = (f"{value:.8f}".rstrip("0").rstrip(".") for value in values)
        return f"{self._classes.of(found.label)} {' '.join(words)}\n"

    def finish(self) -> None:
        names = dict(enumerate(self._classes.labels()))
        data: dict[str, Any] = {"train": "images/train", "val": "images/train", "names": names}
        if self._keypoint_count:
            data["kpt_shape"] = [self._keypoint_count, 3]
        text = yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
        comment = "# Give val other pictures than train before you believe its figures.\n"
        (self._folder / "data.yaml").write_text(comment + text, "utf-8")


class MotWriter(DatasetWriter):
    """MOTChallenge's results, a file for each sequence. Frames, ids and pixels count from 1."""

    def _begin(self) -> None:
        self._open = self._files.enter_context(ExitStack())
        self._sequence: str | None = None
        self._untracked = 0

    def picture_path(self, sample: Sample) -> Path:
        return self._folder / sample.sequence / "img1" / f"{sample.record.frame + 1:06d}.jpg"

    def add(self, sample: Sample) -> int:
        if sample.sequence != self._sequence:
            self._open.close()
            path, self._sequence = self._folder / f"{sample.sequence}.txt", sample.sequence
            self._text = self._open.enter_context(path.open("w"))
        objects = sample.record.objects
        # Without tracks it is a file of detections. Among tracks, -1 would be read as one more.
        kept = [found for found in objects if found.track_id is not None or not sample.is_tracked]
        self._untracked += len(objects) - len(kept)
        for found in kept:
            track = -1 if found.track_id is None else found.track_id + 1
            left, top, width, height = _xywh(found)
            box = round(left + 1, 2), round(top + 1, 2), width, height
            number = self._classes.of(found.label) + 1
            row = sample.record.frame + 1, track, *box, found.score, number, -1, -1
            self._text.write(",".join(map(str, row)) + "\n")
        return len(kept)

    def finish(self) -> None:
        names = dict(enumerate(self._classes.labels(), 1))
        (self._folder / "classes.json").write_bytes(msgspec.json.encode(names) + b"\n")
        if self._untracked:
            log.info("Objects without a track, which are left out: %s", f"{self._untracked:,}")
        if any(survey.classes and not survey.has_tracks for survey in self._surveys):
            log.warning("Results without tracks are written as detections, with the id -1.")


WRITERS: dict[str, type[DatasetWriter]] = {"coco": CocoWriter, "yolo": YoloWriter, "mot": MotWriter}


def _item(value: object, place: int) -> bytes:
    """Of a JSON array, in ASCII, since pycocotools reads in the system's encoding."""
    text = json.dumps(value, default=msgspec.structs.asdict, separators=(",", ":"))
    return f"{',' * (place > 1)}\n{text}".encode()


def _xywh(found: LabelledObject) -> tuple[float, float, float, float]:
    x0, y0, x1, y1 = found.box
    return x0, y0, round(x1 - x0, 2), round(y1 - y0, 2)


def _keypoints(
    found: LabelledObject, count: int, record: LabelledFrame
) -> list[tuple[float, float, int]]:
    """`count` of x, y and visibility. One that is unsure, or outside the frame, is not labelled."""
    points = [(0.0, 0.0, 0)] * count
    for at, (x, y, score) in enumerate(found.keypoints[:count]):
        if score >= _MIN_KEYPOINT_SCORE and 0 <= x <= record.width and 0 <= y <= record.height:
            points[at] = x, y, _VISIBLE
    return points


def _outline(mask: StoredMask) -> NDArray[Any]:
    """One polygon, in which each further part and hole is reached by the shortest cut."""
    pixels = pycocotools.mask.decode(msgspec.structs.asdict(mask))
    # Contours join pixels' centres. Traced on the grid of their corners, they lose no half pixel.
    grid = cv2.dilate(np.pad(pixels, (0, 1)), np.ones((2, 2), np.uint8))
    contours, _ = cv2.findContours(grid, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    whole, *rings = sorted((own[:, 0] for own in contours), key=len)[::-1] or [np.empty((0, 2))]
    for ring in rings:
        distances = np.square(whole[:, None] - ring).sum(axis=2)
        here, there = map(int, np.unravel_index(distances.argmin(), distances.shape))
        whole = np.concatenate([whole[: here + 1], ring[there:], ring[: there + 1], whole[here:]])
    return whole


def _spanning(polygon: NDArray[Any], box: tuple[float, float, float, float]) -> NDArray[Any]:
    """The same area, with that box as its extent: readers of YOLO derive the box from the polygon.

    Where it falls short of a side, a line leads there and back. It is cut only by less than a
    pixel, so a mask that reaches far out of its box stays whole.
    """
    near, far = np.reshape(box, (2, 2))
    inside = polygon.clip(near, far)
    polygon = np.where(abs(inside - polygon) < 1, inside, polygon)
    for axis in (0, 1):
        for side, outward in ((near[axis], -1), (far[axis], 1)):
            at = int((polygon[:, axis] * outward).argmax())
            if (side - polygon[at, axis]) * outward > 0:
                tip = polygon[at].copy()
                tip[axis] = side
                polygon = np.insert(polygon, at, [polygon[at], tip], axis=0)
    return polygon
