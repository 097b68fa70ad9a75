"""The options of zones and lines, apart from their counters so that a graph does not load Numba."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

_Point = tuple[float, float]
MAX_CORNERS = 1000
# The point of a box that counts, in fractions of the box.
ANCHORS = {
    "bottom": (0.5, 1.0),
    "center": (0.5, 0.5),
    "top": (0.5, 0.0),
    "left": (0.0, 0.5),
    "right": (1.0, 0.5),
}


class CountOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of a line or a zone. `COUNTS` names the columns of its `CountTotals`."""

    KIND: ClassVar[Literal["zone", "line"]]
    COUNTS: ClassVar[tuple[str, ...]]

    name: Annotated[str, Meta(min_length=1, max_length=200)]
    points: tuple[_Point, ...]
    anchor: Literal["bottom", "center", "top", "left", "right"] = "bottom"
    margin: Annotated[float, Meta(ge=0, le=10)] = 0.15

    def __post_init__(self) -> None:
        for point in self.points:
            if not all(0 <= value <= 1 for value in point):
                raise ValueError(
                    f"points are fractions of the frame, from 0 to 1, and {list(point)} is not; "
                    "divide pixels by the width and height"
                )


class LineOptions(CountOptions, frozen=True, kw_only=True):
    KIND = "line"
    COUNTS = "in", "out"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.points) != 2 or self.points[0] == self.points[1]:
            raise ValueError("points must be a line's two ends, which differ")


class ZoneOptions(CountOptions, frozen=True, kw_only=True):
    KIND = "zone"
    COUNTS = "occupancy", "most", "entered", "left", "dwell_seconds"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 3 <= len(self.points) <= MAX_CORNERS:
            raise ValueError(f"points must be from 3 to {MAX_CORNERS:,} corners")
        starts = np.array(self.points)
        edges = np.roll(starts, -1, axis=0) - starts

        def sides(points: NDArray[Any]) -> NDArray[Any]:
            """For each edge and point, on which side of the edge the point lies."""
            offsets = points - starts[:, None]
            turns = edges[:, :1] * offsets[..., 1] - edges[:, 1:] * offsets[..., 0]
            return np.asarray(np.sign(turns.round(12)))

        if not sides(starts).any():
            raise ValueError("the points lie on one line, so nothing can be inside them")
        straddles = sides(starts) * sides(starts + edges) < 0
        if (straddles & straddles.T).any():
            raise ValueError("the zone's edges cross; give its corners in order around it")


@dataclass(frozen=True, slots=True, eq=False)
class CountTotals:
    """A zone's or line's totals after each frame of a run: float64 `[frames, len(COUNTS)]`."""

    figure: CountOptions
    counts: NDArray[np.float64]

    def totals(self, frame: int) -> dict[str, float]:
        return {
            name: round(value, 3) if name.endswith("_seconds") else int(value)
            for name, value in zip(self.figure.COUNTS, self.counts[frame].tolist(), strict=True)
        }
