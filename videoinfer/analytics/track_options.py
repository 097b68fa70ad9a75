"""The tracker's options, apart from it so that describing a graph does not load Numba."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from ..util.options import not_default

_DEFAULT_TIMEOUTS = 1.0, 10.0


class TrackOptions(msgspec.Struct, frozen=True, kw_only=True):
    """See docs/tracking.md."""

    predict: bool = False
    start_confidence: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.35
    confirm_frames: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 2
    lost_seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)] | None = None
    min_iou: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.3
    min_similarity: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.7

    @property
    def timeouts(self) -> tuple[float, float]:
        """The shortest and the longest time for which a lost track is kept."""
        fixed = self.lost_seconds
        return _DEFAULT_TIMEOUTS if fixed is None else (fixed, fixed)

    def shown(self) -> dict[str, Any]:
        """Stored fingerprints leave out a `lost_seconds` of 1, so this must too."""
        return {k: v for k, v in not_default(self).items() if (k, v) != ("lost_seconds", 1)}
