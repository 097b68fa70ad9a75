"""The `Sink` interface, and the batches of results that sinks are given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..analytics.figures import CountTotals
from ..frames import Image
from ..results import Objects, Result, join_objects


@dataclass(slots=True, eq=False)
class ResultBatch:
    """Consecutive results of one source, with their objects in one table.

    Attributes:
        ends: Where each frame's objects end in the table.
        extras: By position, the further fields of `Result` for the frames that have any.
        wall_times: For a live source, each frame's `wall_time`.
        params: The source's, if they are to be written.
        tallies: Of the graph's zones and lines.
    """

    source: str
    frames: list[int]
    times: list[float]
    width: int
    height: int
    objects: Objects
    ends: list[int]
    extras: dict[int, dict[str, Any]]
    revision: int
    wall_times: list[float] | None = None
    params: Mapping[str, Any] | None = None
    tallies: Sequence[CountTotals] = ()
    images: list[Image] | None = None

    def result(self, index: int) -> Result:
        objects = self.objects[self.ends[index - 1] if index else 0 : self.ends[index]]
        where = self.source, self.frames[index], self.times[index], self.width, self.height
        wall_time = self.wall_times[index] if self.wall_times else None
        extras = self.extras.get(index, {})
        image = self.images[index] if self.images else None
        return Result(
            *where, objects, revision=self.revision, wall_time=wall_time, image=image, **extras
        )

    def error(self, index: int) -> str | None:
        return self.extras[index].get("error") if index in self.extras else None


def join_records(parts: Sequence[ResultBatch]) -> ResultBatch:
    """Those of one live source, of one size and revision, end to end."""
    whole = replace(parts[0], frames=[], times=[], ends=[], extras={})
    whole.objects, whole.wall_times = join_objects([part.objects for part in parts]), []
    for part in parts:
        start, first_row = len(whole.frames), whole.ends[-1] if whole.ends else 0
        if part.extras:
            whole.extras |= {start + index: extra for index, extra in part.extras.items()}
        whole.frames += part.frames
        whole.times += part.times
        whole.wall_times += part.wall_times or ()
        whole.ends += [first_row + end for end in part.ends]
    return whole
