"""All that a file needs to go on from between two frames. It is stored: see docs/resuming.md."""

from __future__ import annotations

import msgspec

from ..media.decode.resume_point import ResumePoint
from ..sinks.video import VideoState


class Counts(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of the frames before some place. `entered` went into the graph; `errors` are among them."""

    entered: int = 0
    skipped: int = 0
    errors: int = 0
    first_error: str | None = None
    crops_skipped: int = 0
    at_max_objects: int = 0
    still: int = 0


class GraphState(msgspec.Struct, frozen=True):
    """
    Attributes:
        nodes: By kind of state, that of each node which has such, in the order of the graph.
        script: The variables of the source's Lua rules.
    """

    nodes: dict[str, list[bytes]]
    script: bytes | None


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    bookmark: ResumePoint
    counts: Counts
    state: GraphState
    videos: list[VideoState] = []
    pixelation: bytes | None = None
    notices: list[str] = []

    @property
    def video_bytes(self) -> int | None:
        """How much of the side file of the source's video it accounts for, if there is one."""
        return next((v.file_bytes for v in self.videos if v.file_bytes is not None), None)
