"""The tracker's options, apart from it so that describing a graph does not load Numba."""

from __future__ import annotations

from typing import Annotated

import msgspec


class TrackOptions(msgspec.Struct, frozen=True, kw_only=True):
    """See docs/tracking.md."""

    predict: bool = False
    start_confidence: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.35
    confirm_frames: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 2
    lost_seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 1.0
    min_iou: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.3
    min_similarity: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.7
