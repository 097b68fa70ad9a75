"""Compares two runs' tensors and results over many frames, each within a tolerance."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal, cast

import numpy as np

from ...devices.base import Array
from ...models.preprocess import PreprocessKernel
from ...models.settings import HeightWidth
from ...models.tasks.base import BatchObjects, Output, Task
from ...models.tasks.detect import DetectTask
from ...models.tasks.instances import SegmentTask
from ...models.tasks.semantic import LabelMapTask, differing_share
from ...models.tasks.top_down import TopDownTask
from ...results import Objects, Prediction
from ...util.boxes import areas, shared_areas
from ...util.oriented import corner_distances


@dataclass(frozen=True)
class Tolerance:
    """How far two runs may differ and still agree. The manual lists these figures.

    Attributes:
        score: The difference between two scores, or two shares of the pixels.
        box: A corner's shift, as a share of the box's longer side.
        pixels: The shift that is allowed however small the box, in pixels of the model's input.
        mask: The share of two masks' pixels that only one of them has.
        tensor: The length of the difference between two outputs, as a share of the reference's.
        wrong: The share of objects or answers that may differ outright.
        ties: The share that may be decided the other way, where two choices are all but equal.
        few_ties: How many of those are allowed however few the objects.
    """

    score: float
    box: float
    pixels: float
    mask: float
    tensor: float
    wrong: float
    ties: float
    few_ties: int


# For postprocessing, where both sides start from the same numbers.
ROUNDING = Tolerance(0.001, 0.0001, 0.02, 0.01, 0.001, wrong=0, ties=0.01, few_ties=0)
# For an engine, which may compute in fp16.
HALF = Tolerance(0.05, 0.02, 2, 0.1, 0.1, wrong=0.1, ties=0.25, few_ties=4)
# One value that rounds the other way moves by a whole step, and the layers after it add to that.
QUANTISED = Tolerance(0.2, 0.08, 6, 0.25, 0.2, wrong=0.2, ties=0.25, few_ties=4)

# In levels of 255: the largest difference, and the largest mean over one input.
PREPROCESSING_LEVELS = 1.0, 0.25
# Decoders of MPEG-1, 2 and 4 need not agree to the bit.
DECODER_LEVELS = 24.0, 1.0

# Compared even if they are below the confidence, so that frames with no object test something.
_MIN_BOXES, _MAX_BOXES = 10, 200
# fp16 may round such a score to nothing.
_NO_SCORE = 1e-4
# A character whose probability is this far below 1 may come out otherwise.
_MIN_DOUBT = 0.3


class Comparison(ABC):
    """Accumulates how one stage's two outputs differ, frame by frame.

    Attributes:
        first: The first frame in which something differed, and what.
    """

    first: tuple[int, str] | None = None
    _has_failed = False

    def note(self, frame: int, difference: str) -> None:
        self.first = self.first or (frame, difference)

    def fail(self, frame: int, difference: str) -> None:
        """Note a difference that is enough by itself."""
        if not self._has_failed:
            self.first, self._has_failed = (frame, difference), True

    @property
    def agrees(self) -> bool:
        return not self._has_failed

    @property
    @abstractmethod
    def measure(self) -> str: ...


class InputComparison(Comparison):
    """Compares input tensors, in levels of 255."""

    def __init__(self, kernel: PreprocessKernel, limits: tuple[float, float]) -> None:
        self._kernel, self._limits = kernel, limits
        self._worst = self._mean = 0.0

    def add(self, frame: int, found: Array, expected: Array) -> None:
        found, expected = self._kernel.planar(found), self._kernel.planar(expected)
        gains = np.resize(self._kernel.gains[0], len(expected))[:, None, None]
        levels = np.abs(found.astype(np.float32) - expected) / gains
        if not np.isfinite(levels).all():
            self.fail(frame, "the tensor holds NaN or infinity")
            return
        worst, mean = float(levels.max()), float(levels.mean())
        self._worst, self._mean = max(self._worst, worst), max(self._mean, mean)
        if worst > self._limits[0] or mean > self._limits[1]:
            channel, y, x = np.unravel_index(levels.argmax(), levels.shape)
            self.fail(frame, f"off by {worst:.1f} levels at x {x}, y {y} of channel {channel}")

    @property
    def measure(self) -> str:
        return f"off by at most {self._worst:.2f} of 255 levels, and {self._mean:.2f} on average"


def _relative_error(found: Array, expected: Array) -> float:
    """The difference's length as a share of the reference's, where that is finite."""
    finite = np.isfinite(expected)
    ours, theirs = found[finite].astype(float), expected[finite].astype(float)
    # The floor keeps an output of all but zeros from making much of little.
    scale = max(float(np.linalg.norm(theirs)), 0.01 * np.sqrt(theirs.size), 1e-9)
    return float(np.nan_to_num(np.linalg.norm(ours - theirs) / scale, nan=np.inf))


class OutputComparison(Comparison):
    """Compares raw outputs: a detector's boxes as sets, since a top-k may reorder them."""

    def __init__(self, task: Task, tolerance: Tolerance) -> None:
        self._task, self._tolerance = task, tolerance
        self._error: float | None = None
        self._boxes = self._unmatched = 0

    def add(
        self, frame: int, found: Sequence[Array], expected: Sequence[Array], size: HeightWidth
    ) -> None:
        task, pairs = self._task, list(zip(found, expected, strict=True))
        if any(np.isfinite(ours).sum() < np.isfinite(theirs).sum() for ours, theirs in pairs):
            self.fail(frame, "an output holds NaN or infinity")
            return
        whole = list(enumerate(pairs))
        if isinstance(task, DetectTask):
            ours, theirs = (task.head.candidates(item, size, 0.0) for item in (found, expected))
            self._match(frame, theirs, ours, task.nms.confidence, "the reference's")
            self._match(frame, ours, theirs, task.nms.confidence, "the engine's")
            whole = whole[1:2] if isinstance(task, SegmentTask) else []
        for index, pair in whole:
            is_labels = isinstance(task, LabelMapTask) and not index
            error = differing_share(*pair) if is_labels else _relative_error(*pair)
            self._error = max(self._error or 0, error)
            if error > self._tolerance.tensor:
                self.fail(frame, f"output {index} is off by {error:.0%} of its size")

    def _match(self, frame: int, boxes: Array, others: Array, confidence: float, who: str) -> None:
        tolerance, scores = self._tolerance, boxes[:, 4]
        count = np.clip((scores > confidence).sum(), _MIN_BOXES, _MAX_BOXES)
        for box in boxes[np.argsort(-scores)[: min(count, (scores > _NO_SCORE).sum())]]:
            slack = max(tolerance.pixels, tolerance.box * (box[2:4] - box[:2]).max())
            # Among weak scores, noise decides the class and moves the box further.
            slack *= 1 if box[4] > confidence else 3
            gaps = np.abs(others - box)
            alike = (gaps[:, :4].max(axis=1) <= slack) & (gaps[:, 4] <= tolerance.score)
            self._boxes += 1
            if not (alike & ((gaps[:, 5] == 0) | (box[4] < 0.5))).any():
                self._unmatched += 1
                label, corners = self._task.names[int(box[5])], box[:4].round().astype(int).tolist()
                what = f"{who} {label} {box[4]:.2f} at {corners} of the input"
                self.note(frame, f"{what} has no match")

    @property
    def agrees(self) -> bool:
        return super().agrees and self._unmatched <= self._tolerance.wrong * self._boxes

    @property
    def measure(self) -> str:
        parts = []
        if isinstance(self._task, DetectTask):
            parts.append(f"{self._boxes - self._unmatched} of {self._boxes} boxes before NMS match")
        if self._error is not None:
            parts.append(f"tensors are off by at most {self._error:.2%}")
        return ", and ".join(parts) or "no output could be measured"


# A tie is a difference that noise can cause, but only now and then.
Verdict = tuple[Literal["same", "tie", "wrong"], str]
_SAME: Verdict = "same", ""


def _depths(answer: Prediction) -> dict[str, Any]:
    return {
        "summary": [answer[key] for key in ("min", "median", "max")],
        "map": answer["map"].values,
    }


class ResultComparison(Comparison):
    """Compares final objects or answers."""

    def __init__(self, task: Task, tolerance: Tolerance) -> None:
        self._task, self._tolerance = task, tolerance
        self._counts = Counter[str]()

    def add(self, frame: int, found: Output, expected: Output, step: float) -> None:
        """`step` is the size of one of the input's pixels in the frame."""
        if isinstance(found, BatchObjects) and isinstance(expected, BatchObjects):
            ours, theirs = found.objects, expected.objects
            verdicts = self._objects(theirs, ours, step, "the reference's")
            verdicts += self._objects(ours, theirs, step, "this run's")
        else:
            verdicts = [self._answers(*(cast(Any, item)[0] or {} for item in (found, expected)))]
        for kind, difference in verdicts:
            self._counts[kind] += 1
            if difference:
                self.note(frame, difference)

    @property
    def agrees(self) -> bool:
        counts, limit, total = self._counts, self._tolerance, self._counts.total()
        few_ties = counts["tie"] <= max(limit.few_ties, limit.ties * total)
        return super().agrees and few_ties and counts["wrong"] <= limit.wrong * total

    @property
    def measure(self) -> str:
        counts, things = self._counts, "objects" if self._task.finds_objects else "answers"
        if not counts:
            return f"no {things} to compare in these frames"
        ties = f", and {counts['tie']} more nearly" if counts["tie"] else ""
        return f"{counts['same']} of {counts.total()} {things} match{ties}"

    def _objects(self, own: Objects, others: Objects, step: float, who: str) -> list[Verdict]:
        """Leaves out those that noise could have put on either side of a threshold."""
        tolerance = self._tolerance
        if isinstance(self._task, TopDownTask):
            floor, iou_limit = self._task.confidence, 1.0
        else:
            nms = cast(DetectTask, self._task).nms
            is_full, iou_limit = len(others) in (nms.max_objects, nms.user_limit), nms.iou_limit
            floor = others.confidence.min() if is_full else nms.confidence
        verdicts: list[Verdict] = []
        for index, (box, score) in enumerate(zip(own.xyxy, own.confidence, strict=True)):
            slack = max(tolerance.pixels * step, tolerance.box * (box[2:] - box[:2]).max())
            shifts = np.abs(others.xyxy - box).max(axis=1)
            same_class = others.class_id == own.class_id[index]
            same_score = np.abs(others.confidence - score) <= tolerance.score
            corners = box.round().astype(int).tolist()
            what = f"{who} {own.labels[index]} {score:.2f} at {corners}"
            if len(matches := np.flatnonzero((shifts <= slack) & same_class & same_score)):
                # NMS may have kept a neighbouring anchor, which has extras of its own.
                extra = self._extras(own[index], others[matches[shifts[matches].argmin()]], slack)
                verdicts.append(("tie", f"{what} has {extra}") if extra else _SAME)
            elif score > floor + tolerance.score and (box[2:] - box[:2]).min() > slack / 2:
                shared = shared_areas(box, others.xyxy)
                overlaps = shared / (areas(box) + areas(others.xyxy) - shared)
                contested = same_score & (overlaps > min(iou_limit, 0.8))
                barely = same_class & (np.abs(overlaps - iou_limit) <= tolerance.score)
                is_tie = (contested | barely).any()
                verdicts.append(("tie" if is_tie else "wrong", f"{what} has no match"))
        return verdicts

    def _extras(self, own: Objects, match: Objects, slack: float) -> str | None:
        if own.keypoints is not None and match.keypoints is not None:
            gaps, is_seen = np.abs(own.keypoints - match.keypoints)[0], own.keypoints[0, :, 2] > 0.5
            shift, change = gaps[is_seen, :2].max(initial=0), gaps[:, 2].max()
            if not (shift <= slack and change <= self._tolerance.score):
                return f"keypoints that are off by {shift:.1f} pixels and {change:.2f} in score"
        if own.obb is not None and match.obb is not None:
            shift = corner_distances(own.obb, match.obb)[0]
            if not shift <= slack:
                return f"an oriented box whose corners are off by {shift:.1f} pixels"
        if own.masks is not None and match.masks is not None:
            ours, theirs = own.masks[0].to_array(), match.masks[0].to_array()
            differing, covered = np.count_nonzero(ours ^ theirs), np.count_nonzero(ours | theirs)
            if differing > max(self._tolerance.mask * covered, 4):
                return f"a mask that differs in {differing / covered:.0%} of its pixels"
        return None

    def _answers(self, found: Prediction, expected: Prediction) -> Verdict:
        task = self._task.settings.task
        if task == "classify":
            return self._classes(found, expected)
        if task == "text":
            return self._texts(found, expected)
        if task == "semantic":
            return self._shares(found, expected)
        if task == "depth" and found and expected:
            found, expected = ({"tensors": _depths(answer)} for answer in (found, expected))
        elif bool(found) != bool(expected):
            return "wrong", "only one side has an answer"
        # Any other task's answer holds arrays or numbers.
        ours, theirs = (
            map(np.asarray, answer.get("tensors", answer).values()) for answer in (found, expected)
        )
        error = max(map(_relative_error, ours, theirs), default=0)
        if error <= self._tolerance.tensor:
            return _SAME
        return "wrong", f"the answer is off by {error:.1%} of its size"

    def _classes(self, found: Prediction, expected: Prediction) -> Verdict:
        ours, theirs = (
            {item["label"]: item["score"] for item in answer.get("top", [answer]) if item}
            for answer in (found, expected)
        )
        settings = self._task.settings
        threshold = 0.5 if settings.confidence is None else settings.confidence
        difference = f"the answer is {ours or 'none'}, and the reference's {theirs or 'none'}"
        for own, others in [(ours, theirs), (theirs, ours)]:
            # A class that is not listed scores no more than this.
            floor = min(others.values()) if len(others) == settings.top_k else threshold
            for label, score in own.items():
                gap = abs(score - others[label]) if label in others else score - floor
                if gap > self._tolerance.score * max(1, abs(score)):
                    return "wrong", difference
        return _SAME if found.get("label") == expected.get("label") else ("tie", difference)

    def _texts(self, found: Prediction, expected: Prediction) -> Verdict:
        (ours, score), (theirs, their_score) = (
            (answer.get("text", ""), answer.get("score", 0)) for answer in (found, expected)
        )
        difference = f"it reads {ours!r} {score:.2f}, the reference {theirs!r} {their_score:.2f}"
        if ours == theirs:
            is_close = abs(score - their_score) <= self._tolerance.score
            return _SAME if is_close else ("wrong", difference)
        # Noise may change as many characters as either side can be unsure of.
        edits = SequenceMatcher(None, ours, theirs).get_opcodes()
        changed = sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")
        doubt = max((1 - score) * len(ours), (1 - their_score) * len(theirs))
        return "tie" if changed <= doubt / _MIN_DOUBT else "wrong", difference

    def _shares(self, found: Prediction, expected: Prediction) -> Verdict:
        for label in {**expected["shares"], **found["shares"]}:
            gap = abs(found["shares"].get(label, 0) - expected["shares"].get(label, 0))
            masks = [answer.get("masks", {}).get(label) for answer in (found, expected)]
            if all(masks):
                gap = max(gap, float(np.mean(masks[0].to_array() ^ masks[1].to_array())))
            if gap > self._tolerance.score:
                return "wrong", f"{label} differs in {gap:.1%} of the frame"
        return _SAME
