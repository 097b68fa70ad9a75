"""The homography from the frame to the ground, and the options of `speed`, which give it."""

from typing import Annotated, Any

import cv2
import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from .counting import require_fractions

_Points = Annotated[tuple[tuple[float, float], ...], Meta(max_length=100)]
# Points lie on one line if they spread this much less across it than along it.
_MIN_ASPECT = 0.002
# Points that span less than this were probably given as degrees of latitude and longitude.
_MIN_METRES = 0.02
_MAX_METRES = 1e9
# The largest reprojection error, in fractions of the frame.
_MAX_MISFIT = 0.02
_SAME_ORDER = "give points and metres in the same order"


class SpeedOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `speed`. See docs/reference/counting.md."""

    points: _Points
    metres: _Points

    def __post_init__(self) -> None:
        require_fractions(self.points)
        if not 4 <= len(self.points) == len(self.metres):
            raise ValueError(
                "give four or more points, and as many metres; there are "
                f"{len(self.points)} and {len(self.metres)}"
            )
        if not (np.abs(self.metres) < _MAX_METRES).all():
            raise ValueError(f"metres must be numbers below {_MAX_METRES:,.0f}")
        if np.ptp(self.metres, axis=0).max() < _MIN_METRES:
            raise ValueError(
                "metres all lie within 2 cm; convert degrees of latitude and longitude, as to UTM"
            )
        for name, points in ("points", self.points), ("metres", self.metres):
            if _all_but_one_are_collinear(np.unique(points, axis=0)):
                raise ValueError(
                    f"too many of the {name} lie on one line; give four of which no three do"
                )
        self.homography()

    def homography(self) -> NDArray[np.float64]:
        """From fractions of the frame to metres from the middle of `metres`.

        Its third row gives a point's nearness, which is its inverse depth: 0 on the horizon, and 1
        at the nearest of `points`.
        """
        points, metres = np.array(self.points, float), np.array(self.metres, float)
        # Map coordinates are too large for OpenCV, which fits in single precision.
        metres -= metres.mean(axis=0)
        # This way round, so that the error is least in the frame, where the points were marked.
        to_frame, _ = cv2.findHomography(metres, points)
        depths = None if to_frame is None else metres @ to_frame[2, :2] + to_frame[2, 2]
        if depths is None or not (depths > 0).all():
            raise ValueError(f"no camera sees the ground like that; {_SAME_ORDER}")
        misfit = np.hypot(*(cv2.perspectiveTransform(metres[None], to_frame)[0] - points).T).max()
        if not misfit <= _MAX_MISFIT:
            raise ValueError(
                f"points and metres disagree by {misfit:.0%} of the frame; {_SAME_ORDER}, and "
                "check that all lie on flat ground"
            )
        return np.asarray(np.linalg.inv(to_frame) * depths.min())


def _all_but_one_are_collinear(points: NDArray[Any]) -> bool:
    """Whether the points are too nearly on one line to determine a homography."""
    if len(points) < 4:
        return True
    for index in range(len(points)):
        others = np.delete(points, index, axis=0)
        along, across = np.linalg.svd(others - others.mean(axis=0), compute_uv=False)
        if across <= _MIN_ASPECT * along:
            return True
    return False
