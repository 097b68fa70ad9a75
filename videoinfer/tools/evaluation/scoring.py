"""COCO's mAP by pycocotools, which matches one image at a time, so that no box or mask is kept."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ...results import Objects, Result
from .dataset import Label
from .placement import Placement

Figures = dict[str, Any]
# What a suggestion is chosen among.
_CONFIDENCES = np.arange(1, 1000) / 1000
_IOU_COUNT = 10


class Matches(NamedTuple):
    """Answers, with whether each is right or ignored at each IoU, and how many labels there are."""

    scores: NDArray[np.float32]
    right: NDArray[np.bool_]
    ignored: NDArray[np.bool_]
    labels: int

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        nothing = np.zeros((_IOU_COUNT, 0), bool)
        scores, right, ignored, labels = zip(
            (np.zeros(0, np.float32), nothing, nothing, 0), *parts, strict=True
        )
        return cls(np.hstack(scores), np.hstack(right), np.hstack(ignored), sum(labels))

    def rates(self, confidences: Sequence[float] | NDArray[Any]) -> dict[str, NDArray[Any]]:
        """At the first IoU, of the answers above each confidence. NaN where there is no figure."""
        counted = ~self.ignored[0]
        answers, right = (
            len(scores) - np.sort(scores).searchsorted(np.array(confidences, np.float32), "right")
            for scores in (self.scores[counted], self.scores[counted & self.right[0]])
        )
        with np.errstate(invalid="ignore"):
            f1 = 2 * right / (answers + self.labels)
            return {"precision": right / answers, "recall": right / self.labels, "f1": f1}

    def suggestion(self, lowest: float) -> Figures | None:
        """The confidence with the best F1, or the middle one of several."""
        confidences = _CONFIDENCES[lowest <= _CONFIDENCES]
        rates = self.rates(confidences)
        if not (f1 := np.nan_to_num(rates["f1"])).any():
            return None
        best = np.flatnonzero(f1 == f1.max())
        columns = {"confidence": confidences, **rates}
        return {key: figure(values[best[len(best) // 2]]) for key, values in columns.items()}

    def average_precisions(self, confidence: float) -> NDArray[Any]:
        """One for each IoU, from the answers of all images as if they were one image's."""
        if not self.labels:
            return np.full(_IOU_COUNT, np.nan)
        kept = self.scores > confidence
        with redirect_stdout(io.StringIO()):
            evaluator = _evaluator([], [], "bbox", len(kept))
            evaluator.params.catIds = [0]
            evaluator.evaluate()
            evaluator.evalImgs = [
                {
                    "dtScores": self.scores[kept],
                    "dtMatches": self.right[:, kept],
                    "dtIgnore": self.ignored[:, kept],
                    "gtIgnore": np.zeros(self.labels),
                }
            ]
            evaluator.accumulate()
        return np.asarray(evaluator.eval["precision"][:, :, 0, 0, 0].mean(axis=1))


def figure(value: Any) -> float | None:
    return None if np.isnan(value) else round(float(value), 4)


def _evaluator(
    labels: list[Figures],
    found: list[Figures],
    kind: str,
    limit: int,
    size: tuple[int, int] = (0, 0),
) -> Any:
    """For one image, and objects of any area."""
    sides = COCO(), COCO()
    for side, entries in zip(sides, (labels, found), strict=True):
        side.dataset = {
            "images": [{"id": 0, "width": size[0], "height": size[1]}],
            "categories": [{"id": entry["category_id"]} for entry in labels + found],
            # From 1, since pycocotools takes a match with the id 0 for none.
            "annotations": [entry | {"id": n, "image_id": 0} for n, entry in enumerate(entries, 1)],
        }
        side.createIndex()
    evaluator = COCOeval(*sides, kind)
    evaluator.params.areaRng, evaluator.params.maxDets = [[0, np.inf]], [limit]
    return evaluator


class ObjectScorer:
    """COCO's mAP of boxes, masks or keypoints.

    Args:
        kind: pycocotools' iouType.
        matches: The model's name for each of the data set's classes that is scored.
        limit: How many of the best objects of a class count in an image.
    """

    def __init__(
        self, kind: str, matches: Mapping[str, str], limit: int, keypoint_count: int
    ) -> None:
        self._kind, self._limit, self._keypoint_count = kind, limit, keypoint_count
        self._ids = {name: id for id, name in enumerate(dict.fromkeys(matches.values()))}
        self._label_ids = {name: self._ids[own] for name, own in matches.items()}
        self._by_image: list[dict[int, Matches]] = [{} for _ in self._ids]

    def add(self, number: int, labels: list[Label], placement: Placement, result: Result) -> None:
        count, size = self._keypoint_count, (result.width, result.height)
        truth = [
            placement.annotation(label, self._kind, count)
            | {"category_id": self._label_ids[label.name]}
            for label in labels
            if label.name in self._label_ids
        ]
        with redirect_stdout(io.StringIO()):
            evaluator = _evaluator(
                truth, self._found(result.objects), self._kind, self._limit, size
            )
            if count and count != 17:
                # COCO's tolerances are for its own keypoints. This is Ultralytics' for any others.
                evaluator.params.kpt_oks_sigmas = np.full(count, 1 / count)
            evaluator.evaluate()
        for entry in filter(None, evaluator.evalImgs):
            self._by_image[entry["category_id"]][number] = Matches(
                np.array(entry["dtScores"], np.float32),
                entry["dtMatches"] > 0,
                entry["dtIgnore"].astype(bool),
                int(np.count_nonzero(entry["gtIgnore"] == 0)),
            )

    def _found(self, objects: Objects) -> list[Figures]:
        found, corners = [], objects.xyxy.astype(float)
        boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()
        for row, (name, score) in enumerate(
            zip(objects.labels, objects.confidence.tolist(), strict=True)
        ):
            if name in self._ids:
                entry = {
                    "category_id": self._ids[name],
                    "score": score,
                    "bbox": boxes[row],
                    "area": 1,
                }
                if self._kind == "segm" and objects.masks is not None:
                    entry["segmentation"] = objects.masks[row].to_rle()
                elif self._kind == "keypoints" and objects.keypoints is not None:
                    entry["keypoints"] = objects.keypoints[row].astype(float).ravel()
                found.append(entry)
        return found

    def figures(self, confidence: float, run_confidence: float) -> Figures:
        """Those of all classes together, with each one's own under `classes`."""
        # In the data set's order, which decides between equal scores.
        classes = {
            name: Matches.joined([part for _, part in sorted(parts.items())])
            for name, parts in zip(self._ids, self._by_image, strict=True)
        }
        precisions = {
            above: {name: own.average_precisions(above) for name, own in classes.items()}
            for above in (confidence, run_confidence)
        }

        def of(names: Sequence[str]) -> Figures:
            matches = Matches.joined([classes[name] for name in names])

            def at(above: float) -> Figures:
                rows = [precisions[above][name] for name in names if classes[name].labels]
                means = np.mean(rows, axis=0) if rows else np.full(_IOU_COUNT, np.nan)
                rates = {key: values[0] for key, values in matches.rates([above]).items()}
                values = {"map": means.mean(), "map50": means[0], "map75": means[5], **rates}
                return {"confidence": above} | {k: figure(v) for k, v in values.items()}

            suggested = matches.suggestion(min(confidence, run_confidence))
            rest = {"run": at(run_confidence), "suggested": suggested}
            return {"labels": matches.labels, **at(confidence), **rest}

        return of(list(classes)) | {"classes": {name: of([name]) for name in classes}}
