"""What a pipeline is given to read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Pace = Literal["once", "loop"]
Params = Mapping[str, str | int | float | bool]


@dataclass(frozen=True, slots=True)
class FurtherTrack:
    """The name of the source that reads a file's main track, and another track's number."""

    parent: str
    number: int


@dataclass(frozen=True, slots=True)
class SourceSpec:
    """
    Attributes:
        location: A file's absolute path, or a URL, which may hold a password.
        params: What the graph sees as `stream.params`.
        named: Whether the user chose the name.
        pace: For a file that stands in for a camera: whether it plays "once" or in a "loop".
        track: None for the main track.
    """

    name: str
    location: Path | str = field(repr=False)
    params: Params = field(default_factory=dict)
    named: bool = False
    pace: Pace | None = None
    track: FurtherTrack | None = None

    @property
    def is_live(self) -> bool:
        return self.pace is not None or isinstance(self.location, str)
