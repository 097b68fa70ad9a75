"""Scores a model that finds objects: chooses what is scored, and notes what limits the figures."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

from ...models.loaded import LoadedModel
from ...models.settings import MAX_OBJECTS_PER_FRAME
from ...models.tasks.detect import DetectTask
from ...results import Result
from .dataset import Dataset, Label
from .placement import Placement
from .scoring import Figures, ObjectScorer

_TRAINING_CONFIDENCE = 0.001
# By their names in the report: the iouType, and COCO's limit on a class's objects in an image.
_KINDS = {"boxes": ("bbox", 100), "masks": ("segm", 100), "keypoints": ("keypoints", 20)}
# Their graphs choose among the objects, perhaps by a threshold that was not recognised.
_SELECTING_HEADS = "labels_boxes_scores", "yolo_nms_free"


class DetectionScores:
    """The mAP of boxes, and of masks or keypoints where both the model and the labels have them.

    Args:
        plain: The model as a plain run loads it.
        matches: The model's name for each of the data set's classes that is scored.

    Attributes:
        images: Those that the model is to see. `add` takes a position in them.
        settings: What the model needs for that, over its own.
        notes: What the user should know of the figures. `figures` adds the last.
    """

    def __init__(
        self,
        plain: LoadedModel,
        data: Dataset,
        matches: Mapping[str, str],
        confidence: float | None,
    ) -> None:
        self.images, self.notes = data.images, list[str]()
        own, nms = plain.settings, cast(DetectTask, plain.task).nms
        self._confidence = _TRAINING_CONFIDENCE if confidence is None else confidence
        self._run_confidence = nms.confidence
        # NMS lets no weaker object change a stronger one, so one pass serves both confidences.
        # With its names given, it does not warn a second time that the file has none.
        lowest = min(self._confidence, nms.confidence)
        self.settings: dict[str, Any] = {"confidence": lowest, "names": plain.task.names}
        self._changes, self._lowest_score = Counter[str](), 1.0
        keypoints = own.keypoint_shape[0] if own.task == "pose" and own.keypoint_shape else 0
        labels = [label for label in data.labels() if label.name in matches]
        counts = [
            Counter(matches[label.name] for label in image.labels if label.name in matches)
            for image in data.images
        ]
        if (most := max(map(Counter.total, counts))) > nms.user_limit:
            self.notes.append(f"An image has {most:,} labels, but max_objects is {nms.user_limit}")
        most, self._scorers = max(n for count in counts for n in count.values()), {}
        for kind in self._kinds(own.task, labels, keypoints):
            name, limit = _KINDS[kind]
            if most > limit:
                self.notes.append(
                    f"An image has {most:,} labels of one class, so COCO's limit of {limit} "
                    f"objects is lifted for {kind}"
                )
                limit = MAX_OBJECTS_PER_FRAME
            self._scorers[kind] = ObjectScorer(name, matches, limit, keypoints)

    def _kinds(self, task: str | None, labels: list[Label], keypoints: int) -> list[str]:
        if crowds := sum(label.is_crowd for label in labels):
            self.notes.append(f"{crowds:,} label(s) are crowds (iscrowd), and are ignored")
        if task == "obb":
            self.notes.append("Oriented boxes are scored by the level boxes that enclose them")
        if task not in ("segment", "pose"):
            return ["boxes"]
        kind, what = ("keypoints", f"{keypoints} keypoints") if keypoints else ("masks", "a mask")
        have = [
            len(label.keypoints) == 3 * keypoints if keypoints else bool(label.mask)
            for label in labels
            if not label.is_crowd
        ]
        if not all(have):
            outcome = "the others are ignored for" if any(have) else "there is no figure for"
            self.notes.append(
                f"{sum(have):,} of {len(have):,} labels have {what}, so {outcome} {kind}"
            )
        return ["boxes", kind] if any(have) else ["boxes"]

    def add(self, number: int, result: Result) -> None:
        image = self.images[number]
        placement = Placement(image, result.width, result.height)
        self._changes[placement.change] += 1
        self._lowest_score = float(result.objects.confidence.min(initial=self._lowest_score))
        for scorer in self._scorers.values():
            scorer.add(number, image.labels, placement, result.objects)

    def figures(self, model: LoadedModel) -> Figures:
        """`model` is the one that ran."""
        self.notes += [f"{n:,} image(s) {how}" for how, n in sorted(self._changes.items()) if how]
        confidence, lowest = self._confidence, self._lowest_score
        if (threshold := cast(DetectTask, model.task).nms.confidence) > confidence:
            confidence = threshold
            self.notes.append(
                f"The export keeps only what scores above {threshold:.3g}, so its mAP may be lower "
                "than in training. Export it with a lower threshold, or without NMS."
            )
        elif model.settings.head in _SELECTING_HEADS and max(10 * confidence, 0.01) < lowest < 1:
            self.notes.append(
                f"No object scored under {lowest:.3g}. If the export has a threshold of its own, "
                "its mAP may be lower than in training."
            )
        confidences = round(confidence, 7), round(self._run_confidence, 7)
        kinds = {kind: scorer.figures(*confidences) for kind, scorer in self._scorers.items()}
        return kinds.pop("boxes") | kinds
