"""The homography from the frame to the ground, and the options of `speed`, which give it."""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from .counting import require_fractions

_Points = Annotated[tuple[tuple[float, float], ...], Meta(max_length=100)]
# Of singular values, below which a few digits of the points would decide the result.
_MIN_ASPECT, _MIN_CONDITION = 0.002, 0.005
# A place's latitudes and longitudes differ by less.
_MIN_METRES = 0.02
_MAX_METRES = 1e9
# In fractions of the frame.
_MAX_MISFIT = 0.02
_ON_ONE_LINE = "too many of the {} lie on one line; give four of which no three do"
_SAME_ORDER = "give points and metres in the same order"


class SpeedOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `speed`. See docs/reference/speed.md."""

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
        self.homography()

    def homography(self) -> NDArray[np.float64]:
        """From fractions of the frame to metres from the middle of `metres`.

        Its third row gives a point's nearness, which is 0 on the horizon and positive below.
        """
        points, metres = np.array(self.points, float), np.array(self.metres, float)
        # Map coordinates are large, and would take the precision that small moves need.
        metres -= metres.mean(axis=0)
        to_ground = _fit(points, metres)
        nearness = _homogeneous(points) @ to_ground[2]
        to_ground /= nearness[np.abs(nearness).argmax()]
        if not ((nearness > 0).all() or (nearness < 0).all()):
            raise ValueError(f"no camera sees the ground like that; {_SAME_ORDER}")
        back = _homogeneous(metres) @ np.linalg.inv(to_ground).T
        misfit = np.hypot(*(back[:, :2] / back[:, 2:] - points).T).max()
        if not misfit <= _MAX_MISFIT:
            raise ValueError(
                f"points and metres disagree by {misfit:.0%} of the frame; {_SAME_ORDER}, and "
                "check that all lie on flat ground"
            )
        return to_ground


def _homogeneous(points: NDArray[Any]) -> NDArray[Any]:
    return np.column_stack([points, np.ones(len(points))])


def _whitening(points: NDArray[Any], name: str) -> NDArray[Any]:
    """Spreads the points evenly around 0, so that a long, narrow road is fitted as well as any."""
    middle = points.mean(axis=0)
    _, spreads, axes = np.linalg.svd(points - middle, full_matrices=False)
    if spreads[1] <= _MIN_ASPECT * spreads[0]:
        raise ValueError(_ON_ONE_LINE.format(name))
    linear = axes / spreads[:, None] * np.sqrt(len(points))
    return np.vstack([np.column_stack([linear, -linear @ middle]), [0, 0, 1]])


def _fit(points: NDArray[Any], metres: NDArray[Any]) -> NDArray[np.float64]:
    """The direct linear transform: exact for four points, and least squares for more."""
    of_points, of_metres = _whitening(points, "points"), _whitening(metres, "metres")
    frame, ground = _homogeneous(points) @ of_points.T, _homogeneous(metres) @ of_metres.T
    nothing = np.zeros_like(frame)
    equations = np.block(
        [[frame, nothing, -ground[:, :1] * frame], [nothing, frame, -ground[:, 1:2] * frame]]
    )
    _, strengths, solutions = np.linalg.svd(equations)
    whitened = solutions[-1].reshape(3, 3)
    if min(strengths[7] / strengths[0], 1 / np.linalg.cond(whitened)) < _MIN_CONDITION:
        raise ValueError(_ON_ONE_LINE.format("points or metres") + f", and {_SAME_ORDER}")
    return np.asarray(np.linalg.inv(of_metres) @ whitened @ of_points)
