"""What a rule is given: one frame, and the means to drop and tag its objects and emit events."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import msgspec

from ..errors import SettingsError
from ..results import encoder

MAX_EVENTS_A_FRAME = 1000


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
        if len(self.emitted) >= MAX_EVENTS_A_FRAME:
            raise SettingsError(f"a rule may emit at most {MAX_EVENTS_A_FRAME} events in a frame")
        given = {key: value for key, value in fields.items() if value is not None}
        # Through JSON and back, so that what cannot be written fails here, in the rule.
        self.emitted.append(msgspec.json.decode(encoder.encode({"type": type, **given})))
