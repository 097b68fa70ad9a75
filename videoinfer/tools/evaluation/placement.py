"""Puts an image's labels on the upright frame that the model saw, in the form of pycocotools."""

import re
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from pycocotools import mask as coco_masks

from ...errors import SettingsError
from .dataset import Label, LabelledImage, Rle

# By EXIF orientation: whether x and y are mirrored, once they have been swapped.
_MIRRORS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
# The share of its box that a person fills, which training takes where a label has no area.
_FILLED_SHARE = 0.53


class Placement:
    """The way from the coordinates of one image's labels to its frame's.

    Attributes:
        change: How the labels had to be changed, in words, if they were in pixels and had to be.
    """

    def __init__(self, image: LabelledImage, width: int, height: int) -> None:
        self._image, self._frame = image, (width, height)
        self._size = (1, 1) if image.is_normalized else image.size or self._frame
        self._mirrors: tuple[bool, bool] | None = None
        self.change = ""
        if not image.is_normalized and self._size != self._frame:
            self._fit_to_file()

    def _fit_to_file(self) -> None:
        try:
            with Image.open(self._image.path) as file:
                stored, mirrors = file.size, _MIRRORS.get(file.getexif()[ExifTags.Base.Orientation])
        except (OSError, KeyError, Image.DecompressionBombError):
            stored, mirrors = self._frame, None
        if _same_shape(self._size, self._frame):
            self.change = "have another size than their labels state, which were scaled"
        elif mirrors and _same_shape(self._size, stored):
            self._mirrors = mirrors
            self.change = "were labelled without their EXIF rotation, so the labels were turned"
        else:
            raise SettingsError(
                "{} is {}x{}, but its labels are for {}x{}. If it was cropped or turned since, "
                "they do not fit it: give the original images, or correct the labels.".format(
                    self._image.path, *self._frame, *self._size
                )
            )

    def _points(self, values: Sequence[float] | NDArray[Any]) -> NDArray[np.float64]:
        points = np.array(values, float).reshape(-1, 2)
        if self._mirrors:
            points = (points / self._size)[:, ::-1]
            return np.asarray(np.where(self._mirrors, 1 - points, points) * self._frame)
        return np.asarray(points * np.divide(self._frame, self._size))

    def annotation(self, label: Label, iou_type: str, keypoint_count: int) -> dict[str, Any]:
        """Where it lacks the mask or keypoints that `iou_type` compares, it is ignored."""
        if label.points:
            points = self._points(label.points)
            box = [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]
        else:
            box = coco_masks.toBbox(self._mask(label.mask)).tolist()
        area = _FILLED_SHARE * box[2] * box[3]
        if label.area and label.area > 0:
            area = label.area * np.prod(self._frame) / np.prod(self._size)
        entry = {"bbox": box, "area": area, "iscrowd": label.is_crowd}
        if iou_type == "segm" and label.mask:
            entry["segmentation"] = self._mask(label.mask)
        elif iou_type == "segm":
            [region] = coco_masks.frPyObjects(np.array([box]), *self._frame[::-1])
            entry |= {"segmentation": region, "iscrowd": True}
        elif iou_type == "keypoints":
            keypoints = np.zeros((keypoint_count, 3))
            if len(label.keypoints) == keypoints.size:
                keypoints[:] = np.reshape(label.keypoints, (-1, 3))
                keypoints[:, :2] = self._points(keypoints[:, :2])
            entry |= {"keypoints": keypoints.ravel(), "num_keypoints": (keypoints[:, 2] > 0).sum()}
        return entry

    def _mask(self, mask: Rle | Sequence[Sequence[float]]) -> Any:
        if not isinstance(mask, Rle):
            polygons = [self._points(polygon).ravel().tolist() for polygon in mask]
            return coco_masks.merge(coco_masks.frPyObjects(polygons, *self._frame[::-1]))
        height, width = mask.size
        runs = _runs(mask.counts) if isinstance(mask.counts, str) else mask.counts
        # pycocotools makes up the pixels that runs leave out, and can loop on them for ever.
        if sum(runs) != height * width or min(runs) < 0:
            raise SettingsError(f"a mask of {self._image.path} has runs that do not fill its size")
        if (width, height) == self._frame and not self._mirrors:
            return coco_masks.frPyObjects({"size": [height, width], "counts": runs}, height, width)
        if not _same_shape((height, width) if self._mirrors else (width, height), self._frame):
            raise SettingsError(f"a mask of {self._image.path} has another shape than the image")
        pixels = (np.arange(len(runs)) % 2).astype(np.uint8).repeat(runs).reshape(width, height).T
        if self._mirrors:
            across, down = (-1 if is_mirrored else 1 for is_mirrored in self._mirrors)
            pixels = pixels.T[::down, ::across]
        resized = cv2.resize(pixels, self._frame, interpolation=cv2.INTER_NEAREST_EXACT)
        return coco_masks.encode(np.asfortranarray(resized))


def _runs(text: str) -> list[int]:
    """The reverse of `util.rle.compress`."""
    runs: list[int] = []
    # Characters from P on say that more follow.
    for word in re.findall("[P-o]{0,6}[0-O]", text):
        value = sum((ord(letter) - 48 & 31) << 5 * place for place, letter in enumerate(word))
        if ord(word[-1]) - 48 & 16:
            value -= 1 << 5 * len(word)
        runs.append(value + (runs[-2] if len(runs) > 2 else 0))
    return runs


def _same_shape(one: Sequence[int], other: Sequence[int]) -> bool:
    """But for the rounding of their sides to whole pixels."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)
