"""A tally of how two sides' objects or answers differ, over many frames."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal, cast

import numpy as np

from ...models.tasks.base import BatchObjects, Output, Task
from ...models.tasks.boxes import DetectTask
from ...results import Mask, Objects, Prediction
from ...util.boxes import areas, shared_areas
from .sides import Placement
from .tensors import Tally, relative_error
from .tolerances import Tolerance

# A tie is a difference that noise can cause, but only now and then.
Verdict = tuple[Literal["same", "tie", "wrong"], str]
_SAME: Verdict = "same", ""


class ResultTally(Tally):
    def __init__(self, task: Task, tolerance: Tolerance) -> None:
        self._task, self._tolerance = task, tolerance
        self._counts = Counter[str]()

    def add(self, frame: int, found: Output, expected: Output, at: Placement) -> None:
        if isinstance(found, BatchObjects) and isinstance(expected, BatchObjects):
            ours, theirs, step = found.objects, expected.objects, at.rows["to_frame"][0, 0].max()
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
        selector, tolerance = cast(DetectTask, self._task).selector, self._tolerance
        is_full = len(others) == selector.max_objects
        floor = others.confidence.min() if is_full else selector.confidence
        verdicts: list[Verdict] = []
        for index, (box, score) in enumerate(zip(own.xyxy, own.confidence, strict=True)):
            slack = max(tolerance.pixels * step, tolerance.box * (box[2:] - box[:2]).max())
            shifts = np.abs(others.xyxy - box).max(axis=1)
            same_class = others.class_id == own.class_id[index]
            same_score = np.abs(others.confidence - score) <= tolerance.score
            corners = box.round().astype(int).tolist()
            what = f"{who} {own.labels[index]} {score:.2f} at {corners}"
            if len(twins := np.flatnonzero((shifts <= slack) & same_class & same_score)):
                # NMS may have kept a neighbouring anchor, which has extras of its own.
                extra = self._extras(own[index], others[twins[shifts[twins].argmin()]], slack)
                verdicts.append(("tie", f"{what} has {extra}") if extra else _SAME)
            elif score > floor + tolerance.score and (box[2:] - box[:2]).min() > slack / 2:
                shared = shared_areas(box, others.xyxy)
                overlaps = shared / (areas(box) + areas(others.xyxy) - shared)
                rivals = same_score & (overlaps > min(selector.iou_limit, 0.8))
                barely = same_class & (np.abs(overlaps - selector.iou_limit) <= tolerance.score)
                verdicts.append(("tie" if (rivals | barely).any() else "wrong", f"{what} is alone"))
        return verdicts

    def _extras(self, own: Objects, twin: Objects, slack: float) -> str | None:
        if own.keypoints is not None and twin.keypoints is not None:
            gaps, is_seen = np.abs(own.keypoints - twin.keypoints)[0], own.keypoints[0, :, 2] > 0.5
            shift, change = gaps[is_seen, :2].max(initial=0), gaps[:, 2].max()
            if not (shift <= slack and change <= self._tolerance.score):
                return f"keypoints that are off by {shift:.1f} pixels and {change:.2f} in score"
        if own.masks is not None and twin.masks is not None:
            differing, covered = _mask_difference(own.masks[0], twin.masks[0])
            if differing > max(self._tolerance.mask * covered, 4):
                return f"a mask that differs in {differing / covered:.0%} of its pixels"
        return None

    def _answers(self, found: Prediction, expected: Prediction) -> Verdict:
        task = self._task.settings.task
        if task == "classify":
            return self._classes(found, expected)
        if task == "semantic":
            return self._shares(found, expected)
        ours, theirs = (
            answer["tensors"].values() if task == "raw" else [answer["embedding"]]
            for answer in (found, expected)
        )
        error = max(map(relative_error, ours, theirs))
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

    def _shares(self, found: Prediction, expected: Prediction) -> Verdict:
        for label in {**expected["shares"], **found["shares"]}:
            gap = abs(found["shares"].get(label, 0) - expected["shares"].get(label, 0))
            masks = [answer.get("masks", {}).get(label) for answer in (found, expected)]
            if all(masks):
                gap = max(gap, float(np.mean(masks[0].to_array() ^ masks[1].to_array())))
            if gap > self._tolerance.score:
                return "wrong", f"{label} differs in {gap:.1%} of the frame"
        return _SAME


def _mask_difference(first: Mask, second: Mask) -> tuple[int, int]:
    """How many pixels only one of them has, and how many either has."""
    a, b = first.to_array(), second.to_array()
    return int(np.count_nonzero(a ^ b)), int(np.count_nonzero(a | b))
