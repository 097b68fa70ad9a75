"""COCO's mAP by pycocotools, and the precision and recall at each confidence."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ...results import Objects
from .dataset import Label
from .placement import Placement

Figures = dict[str, Any]
# What a suggestion is chosen among.
_CONFIDENCES = np.arange(1, 1000) / 1000
# By iouType, the key of an annotation that it compares.
_SHAPE_KEYS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


class Outcomes(NamedTuple):
    """The scores of the true and of the false positives, and how many labels there are."""

    true: NDArray[np.float32]
    false: NDArray[np.float32]
    labels: int

    def rates(self, confidence: ArrayLike) -> dict[str, Any]:
        """Of what scores above one confidence, or above each of several. NaN for no figure."""
        true, false = (
            len(scores) - np.sort(scores).searchsorted(np.array(confidence, np.float32), "right")
            for scores in (self.true, self.false)
        )
        with np.errstate(invalid="ignore"):
            f1 = 2 * true / (true + false + self.labels)
            return {"precision": true / (true + false), "recall": true / self.labels, "f1": f1}

    def suggestion(self, lowest: float) -> Figures | None:
        """The confidence with the best F1, or the middle one of several."""
        confidences = _CONFIDENCES[lowest <= _CONFIDENCES]
        rates = self.rates(confidences)
        if not (f1 := np.nan_to_num(rates["f1"])).any():
            return None
        best = np.flatnonzero(f1 == f1.max())
        columns = {"confidence": confidences, **rates}
        return {key: figure(values[best[len(best) // 2]]) for key, values in columns.items()}


def figure(value: Any) -> float | None:
    return None if np.isnan(value) else round(float(value), 4)


class _ClassInImage(NamedTuple):
    """One class in one image: its labels, and the score and shape of each object found."""

    truth: list[Figures]
    scores: NDArray[np.float32]
    shapes: NDArray[Any]


class ObjectScorer:
    """COCO's mAP of boxes, masks or keypoints.

    pycocotools needs a dict for each object, which takes many times the memory of a row in an
    array. So the objects are kept in arrays, and it is given one class at a time.

    It gets the digits that records have, so that scoring a run's records gives the same figures.
    Even a score's fifth digit can change them, since DETR's all lie near 1.

    Args:
        iou_type: `bbox`, `segm` or `keypoints`.
        matches: The model's name for each of the data set's classes that is scored.
        limit: How many of the best objects of a class count in an image.
    """

    def __init__(
        self, iou_type: str, matches: Mapping[str, str], limit: int, keypoint_count: int
    ) -> None:
        self._iou_type, self._matches = iou_type, matches
        self._limit, self._keypoint_count = limit, keypoint_count
        self._classes = {name: dict[int, _ClassInImage]() for name in matches.values()}

    def add(self, number: int, labels: list[Label], placement: Placement, objects: Objects) -> None:
        names = {self._matches.get(label.name) for label in labels} | set(objects.labels)
        best_first = np.argsort(-objects.confidence, kind="stable")
        for name in self._classes.keys() & names:
            truth = [
                placement.annotation(label, self._iou_type, self._keypoint_count)
                for label in labels
                if self._matches.get(label.name) == name
            ]
            found = objects[best_first[objects.labels[best_first] == name][: self._limit]]
            self._classes[name][number] = _ClassInImage(
                truth, found.confidence, self._shapes(found)
            )

    def _shapes(self, found: Objects) -> NDArray[Any]:
        if self._iou_type == "segm" and found.masks is not None:
            return np.array([mask.to_rle() for mask in found.masks], object)
        if self._iou_type == "keypoints" and found.keypoints is not None:
            return found.keypoints.reshape(-1, 3 * self._keypoint_count).round(1)
        corners = found.xyxy.astype(float).round(1)
        return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])

    def _evaluate(self, name: str, confidence: float) -> tuple[NDArray[Any], Outcomes]:
        """A class's average precision at each IoU, and its outcomes at the first, 0.5."""
        images, key = self._classes[name], _SHAPE_KEYS[self._iou_type]
        threshold = float(np.float32(confidence))
        truth = [entry | {"image_id": n} for n, own in images.items() for entry in own.truth]
        found = [
            {"image_id": n, key: shape, "area": 1, "score": round(score, 4), "unrounded": score}
            for n, own in images.items()
            for score, shape in zip(own.scores.tolist(), own.shapes.tolist(), strict=True)
            if score > threshold
        ]
        with redirect_stdout(io.StringIO()):
            answers = _coco(images, found)
            evaluator = COCOeval(_coco(images, truth), answers, self._iou_type)
            evaluator.params.areaRng, evaluator.params.maxDets = [[0, np.inf]], [self._limit]
            if (count := self._keypoint_count) not in (0, 17):
                # COCO's tolerances are for its own keypoints. This is Ultralytics' for any others.
                evaluator.params.kpt_oks_sigmas = np.full(count, 1 / count)
            evaluator.evaluate()
            evaluator.accumulate()
        true, false, labels = list[float](), list[float](), 0
        for image in filter(None, evaluator.evalImgs):
            scores = np.array([entry["unrounded"] for entry in answers.loadAnns(image["dtIds"])])
            counted = image["dtIgnore"][0] == 0
            true += scores[counted & (image["dtMatches"][0] > 0)].tolist()
            false += scores[counted & (image["dtMatches"][0] == 0)].tolist()
            labels += int(np.count_nonzero(image["gtIgnore"] == 0))
        outcomes = Outcomes(np.array(true, np.float32), np.array(false, np.float32), labels)
        return evaluator.eval["precision"][:, :, 0, 0, 0].mean(axis=1), outcomes

    def figures(self, confidence: float, run_confidence: float) -> Figures:
        """Those of all classes together, with each one's own under `classes`."""
        lowest = min(confidence, run_confidence)
        results = {
            above: {name: self._evaluate(name, above) for name in self._classes}
            for above in {confidence, run_confidence}
        }

        def of(names: Sequence[str]) -> Figures:
            true, false, labels = zip(*(results[lowest][name][1] for name in names), strict=True)
            outcomes = Outcomes(np.hstack(true), np.hstack(false), sum(labels))
            labelled = [name for name, count in zip(names, labels, strict=True) if count]

            def at(above: float) -> Figures:
                rows = [results[above][name][0] for name in labelled]
                means = np.mean(rows, axis=0) if rows else np.full(10, np.nan)
                maps = {"map": means.mean(), "map50": means[0], "map75": means[5]}
                values = maps | outcomes.rates(above)
                return {"confidence": above} | {k: figure(v) for k, v in values.items()}

            rest = {"run": at(run_confidence), "suggested": outcomes.suggestion(lowest)}
            return {"labels": outcomes.labels, **at(confidence), **rest}

        return of(list(self._classes)) | {"classes": {name: of([name]) for name in self._classes}}


def _coco(images: Mapping[int, object], annotations: list[Figures]) -> COCO:
    """A data set of one class."""
    # From 1, since pycocotools takes a match with the id 0 for none.
    for number, annotation in enumerate(annotations, 1):
        annotation.update(id=number, category_id=1)
    coco = COCO()
    coco.dataset = {
        # The sizes would serve to turn polygons into masks, which `Placement` has done.
        "images": [{"id": number, "width": 0, "height": 0} for number in images],
        "categories": [{"id": 1}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
