"""The verb `rule`: a user's function, which can drop and tag a frame's objects and emit events."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

import msgspec
import numpy as np

from ...errors import SettingsError, describe_failure
from ...results import Objects, encoder, known_obb, known_speeds
from ..batch import Detections, FrameBatch, ObjectFilter
from .base import DictState, Op, Planner, Step, Target

MAX_EVENTS_PER_FRAME = 1000


class RuleError(Exception):
    """A rule failed, and the message already starts with its file and line."""


@runtime_checkable
class RuleMemory(Protocol):
    """All that one source's rules remember, as the attribute `memory` of each of their callbacks.

    For one thread at a time, and never while one of those rules runs.

    Attributes:
        fingerprint: Changes with the rules' code, but not with its comments, layout or file name.
    """

    fingerprint: str

    def save(self) -> bytes:
        """Between frames. Raises UnsavableState, naming the script and the cause."""

    def restore(self, saved: bytes) -> None:
        """Before the first frame, in a graph of the same script, source name and params.

        Raises:
            UnreadableState: The rules are then as they were before any frame.
        """

    def release(self) -> None:
        """Free it all. Until it is restored or a rule starts anew, there is nothing to save."""


@dataclass(slots=True, eq=False, kw_only=True)
class _Taggable:
    """A frame or an object, to which a rule can add attributes."""

    attributes: dict[str, dict[str, Any]]
    tags: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def tag(self, name: str, label: str, score: float = 1.0) -> None:
        """Add the attribute `name`, in the form that a classifier gives."""
        if not (isinstance(name, str) and isinstance(label, str) and math.isfinite(score)):
            raise SettingsError(f"tag takes two strings and a number, not {(name, label, score)!r}")
        # So that text which cannot be written fails here, in the rule.
        name.encode(), label.encode()
        self.attributes[name] = self.tags[name] = {"label": label, "score": float(score)}


@dataclass(slots=True, eq=False, kw_only=True)
class RuleObject(_Taggable):
    """A copy of one object. Only its methods change the results.

    Attributes:
        zones: For each zone that it is in, the seconds since it entered.
    """

    box: list[float]
    label: str
    class_id: int
    score: float
    model: str
    track_id: int | None
    predicted: bool
    keypoints: list[list[float]] | None
    obb: list[float] | None = None
    speed_kmh: float | None = None
    zones: dict[str, float] = field(default_factory=dict)
    dropped: bool = False

    def drop(self) -> None:
        """Take it, and all that was found in it, out of the results."""
        self.dropped = True


@dataclass(slots=True, eq=False, kw_only=True)
class RuleFrame(_Taggable):
    """A copy of one frame's results so far. Only its methods change them.

    Attributes:
        events: Those of earlier nodes, such as lines and zones.
        state: Lasts from frame to frame, for this rule and source, and is saved in checkpoints.
    """

    source: str
    frame: int
    time: float
    width: int
    height: int
    objects: list[RuleObject]
    segmentation: dict[str, dict[str, Any]]
    state: dict[str, Any] = field(default_factory=dict, repr=False)
    events: list[dict[str, Any]] = field(default_factory=list)
    emitted: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def emit(self, type: str, /, **fields: Any) -> None:
        """Add an event to the frame's record. Its fields must be fit for JSON."""
        if not isinstance(type, str) or not type or "type" in fields:
            raise SettingsError("an event needs one type, which is a string")
        if len(self.emitted) >= MAX_EVENTS_PER_FRAME:
            raise SettingsError(f"a rule may emit at most {MAX_EVENTS_PER_FRAME} events in a frame")
        given = {key: value for key, value in fields.items() if value is not None}
        # Through JSON and back, so that what cannot be written fails here, in the rule.
        self.emitted.append(msgspec.json.decode(encoder.encode({"type": type, **given})))


@dataclass(frozen=True)
class Rule(Op[None]):
    """Calls a function for each frame, in order, on one of the pipeline's threads."""

    verb = "rule"

    callback: Callable[[RuleFrame], object]

    @classmethod
    def create(  # type: ignore[override]
        cls, input: int | None, origin: str, /, callback: Callable[[RuleFrame], object]
    ) -> Self:
        if not callable(callback):
            raise SettingsError(f"{origin}: rule: expected a function, got {callback!r}")
        return cls(input, origin, None, callback)

    def plan(self, planner: Planner, target: Target) -> Target:
        identity = planner.identity, getattr(self.callback, "__name__", "")
        state = planner.state("rule", identity, DictState).values
        objects = target if isinstance(target, ObjectFilter) else None
        planner.has_own_events = True
        planner.add_step(RuleStep(self.callback, self.origin, objects, state))
        return target


@dataclass(eq=False)
class RuleStep(Step):
    """Calls the rule. Without a target, it sees all the objects found so far."""

    shares_state = True

    callback: Callable[[RuleFrame], object]
    origin: str
    target: ObjectFilter | None
    state: dict[str, Any]

    def __call__(self, batch: FrameBatch) -> None:
        members: list[list[tuple[Detections, int, RuleObject]]] = [[] for _ in batch.numbers]
        for node in [self.target.node] if self.target else batch.detections:
            found, present = batch.detections[node], batch.present(node)
            if self.target:
                rows = self.target.rows(batch)
            else:
                rows = np.arange(len(found.frames)) if present is None else present.nonzero()[0]
            frames, copies = found.frames[rows].tolist(), _copies(found.objects[rows])
            for frame, row, copy in zip(frames, rows.tolist(), copies, strict=True):
                members[frame].append((found, row, copy))
        failed = batch.failed_frames()
        for frame, objects in enumerate(members):
            if frame not in failed:
                self._apply(batch, frame, objects)

    def _apply(
        self, batch: FrameBatch, index: int, members: list[tuple[Detections, int, RuleObject]]
    ) -> None:
        extras = batch.extras.get(index, {})
        frame = RuleFrame(
            source=batch.source,
            frame=batch.numbers[index],
            time=batch.times[index],
            width=batch.format.width,
            height=batch.format.height,
            objects=[copy for _, _, copy in members],
            attributes=deepcopy(extras.get("attributes", {})),
            segmentation=deepcopy(extras.get("segmentation", {})),
            events=deepcopy(extras["events"]) if "events" in extras else [],
            state=self.state,
        )
        try:
            self.callback(frame)
        except RuleError as error:
            batch.fail(index, str(error))
            return
        except (Exception, SystemExit) as error:
            batch.fail(index, describe_failure(error, self.origin))
            return
        finally:
            if frame.state is not self.state and isinstance(frame.state, dict):
                # It was assigned to. The plan holds the first dict, so that must stay.
                self.state.clear()
                self.state.update(frame.state)
        if frame.tags:
            batch.field(index, "attributes").update(frame.tags)
        if frame.emitted:
            batch.field(index, "events", list).extend(frame.emitted)
        for found, row, copy in members:
            for name, tag in copy.tags.items():
                found.set_attribute(name, [row], [tag])
            if copy.dropped:
                if found.dropped is None:
                    found.dropped = np.zeros(len(found.frames), bool)
                found.dropped[row] = True


def _copies(objects: Objects) -> list[RuleObject]:
    count = len(objects)
    boxes, scores = objects.xyxy.tolist(), objects.confidence.tolist()
    classes = objects.class_id.tolist()
    tracks = [-1] * count if objects.tracker_id is None else objects.tracker_id.tolist()
    predicted = [False] * count if objects.predicted is None else objects.predicted.tolist()
    keypoints = [()] * count if objects.keypoints is None else objects.keypoints.tolist()
    obb = [None] * count if objects.obb is None else known_obb(objects.obb)
    speeds = [None] * count if objects.speed_kmh is None else known_speeds(objects.speed_kmh)
    columns = objects.attributes.items()
    zones = [(name, seconds.tolist()) for name, seconds in objects.dwell_seconds.items()]
    return [
        RuleObject(
            box=boxes[row],
            label=objects.labels[row],
            class_id=classes[row],
            score=scores[row],
            model=objects.models[row],
            track_id=tracks[row] if tracks[row] >= 0 else None,
            predicted=predicted[row],
            keypoints=[p for p in keypoints[row] if not math.isnan(p[0])] or None,
            obb=obb[row],
            speed_kmh=speeds[row],
            zones={name: round(seconds[row], 3) for name, seconds in zones if seconds[row] >= 0},
            attributes={
                name: deepcopy(item[row]) for name, item in columns if item[row] is not None
            },
        )
        for row in range(count)
    ]
