"""What an export reads of the records, and learns from a first pass over them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Annotated

import msgspec

from ...sinks.stored import StoredFrame
from ...stats import ModelStats

_Side = Annotated[int, msgspec.Meta(gt=0)]


class StoredMask(msgspec.Struct, gc=False):
    """A mask in COCO's compressed run-length form."""

    size: tuple[int, int]
    counts: str


class LabelledObject(msgspec.Struct, gc=False):
    """An object of a record, with all that a data set can hold."""

    box: tuple[float, float, float, float]
    label: str
    class_id: Annotated[int, msgspec.Meta(ge=0, lt=1_000_000)]
    score: float
    model: str
    track_id: int | None = None
    predicted: bool = False
    obb: tuple[float, float, float, float, float] | None = None
    keypoints: tuple[tuple[float, float, float], ...] = ()
    mask: StoredMask | None = None


class LabelledFrame(StoredFrame, kw_only=True, gc=False):
    """A record, with all that a data set can hold."""

    source: str
    width: _Side
    height: _Side
    objects: list[LabelledObject]
    file: str | None = None


@dataclass
class SourceSurvey:
    """What is known of a source once all of its records have been seen.

    Attributes:
        intervals: As `SourceStats.detector_intervals`.
        classes: Each model, class id and label that occurs.
        shapes: Whether objects have a mask, and whether an oriented box: each pair that occurs.
        keypoints: By label, the most that an object has.
        first_times: For each joined file in order, its first frame's time if that has a record.
    """

    intervals: dict[str, int]
    classes: set[tuple[str, int, str]] = field(default_factory=set)
    shapes: set[tuple[bool, bool]] = field(default_factory=set)
    keypoints: dict[str, int] = field(default_factory=dict)
    has_tracks: bool = False
    first_times: dict[str, float | None] = field(default_factory=dict)

    def read(self, records: Iterable[LabelledFrame]) -> None:
        last = -1
        for record in records:
            if record.file and record.file not in self.first_times:
                self.first_times[record.file] = record.time if record.frame == last + 1 else None
            last = record.frame
            for found in record.objects:
                if found.predicted:
                    # The statistics are of another graph, or of a release that lacked intervals.
                    if record.frame % (self.intervals.get(found.model) or 1) == 0:
                        self.intervals[found.model] = 0
                    continue
                self.classes.add((found.model, found.class_id, found.label))
                self.shapes.add((bool(found.mask), bool(found.obb)))
                self.has_tracks |= found.track_id is not None
                if len(found.keypoints) > self.keypoints.get(found.label, 0):
                    self.keypoints[found.label] = len(found.keypoints)

    def was_searched(self, record: LabelledFrame) -> bool:
        """Whether every detector is known to have run on it, so that what it lacks is absent."""
        ran = {found.model for found in record.objects if not found.predicted}
        return not any(found.predicted for found in record.objects) and all(
            record.frame % every == 0 if every else model in ran
            for model, every in self.intervals.items()
        )


class ClassIds:
    """One id for each label: its model's, unless a model with more classes has taken that.

    Args:
        found: Each model, class id and label that occurs.
        models: From summaries, which also list the labels that do not occur.
    """

    def __init__(self, found: Iterable[tuple[str, int, str]], models: Iterable[ModelStats]) -> None:
        by_model = defaultdict[str, list[tuple[int, str]]](list)
        for name, number, label in sorted(found):
            by_model[name].append((number, label))
        is_empty, sizes = not by_model, Counter[str]()
        for model in models:
            listed = list(enumerate(model.labels))
            # A model may write nothing, and a summary may be of another model with its name.
            if (is_empty or model.name in by_model) and set(by_model[model.name]) <= set(listed):
                by_model[model.name], sizes[model.name] = listed, len(listed)
        self._labels: dict[int, str] = {}
        self._ids: dict[str, int] = {}
        largest_first = [by_model[own] for own in sorted(by_model, key=lambda own: -sizes[own])]
        for number, label in chain(*largest_first):
            if number not in self._labels and label not in self._ids:
                self._ids[label], self._labels[number] = number, label
        for _, label in chain(*largest_first):
            self.of(label)

    def of(self, label: str) -> int:
        """Also of one that a running job has found since the survey."""
        if label not in self._ids:
            number = self._ids[label] = max(self._labels, default=-1) + 1
            self._labels[number] = label
        return self._ids[label]

    def labels(self) -> list[str]:
        """By id, without gaps: trainers refuse those, and supervision would renumber the rest."""
        count = max(self._labels, default=0) + 1
        return [self._labels.get(number, f"unused_{number}") for number in range(count)]
