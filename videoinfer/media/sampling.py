"""Choosing frames by their time or their kind, as `--fps` and `--keyframes` do."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from ..errors import SettingsError

_LEAST_FPS, _MOST_FPS = 1e-6, 1000
# Matroska rounds times to a millisecond, which may put a frame just before its interval.
_ROUNDING_SECONDS = 0.001


@dataclass(frozen=True)
class Sampling:
    """The first frame in each 1/`fps` of a second, or without `fps` the keyframes."""

    fps: float | None

    @classmethod
    def of(cls, fps: float | None, keyframes: bool) -> Sampling | None:
        """None for every frame."""
        if fps is None:
            return cls(None) if keyframes else None
        if keyframes:
            raise SettingsError("fps and keyframes are two ways to choose frames: give one")
        if not isinstance(fps, Real) or not _LEAST_FPS <= fps <= _MOST_FPS:
            raise SettingsError(f"fps is from {_LEAST_FPS:f} to {_MOST_FPS}, not {fps!r}")
        return cls(float(fps))

    def takes(self, seconds: float, before: float | None, is_keyframe: bool) -> bool:
        """`before` is the time of an earlier frame: the last, or the last that was taken."""
        if before is None:
            return True
        if self.fps is None:
            return is_keyframe
        now, then = (math.floor((t + _ROUNDING_SECONDS) * self.fps) for t in (seconds, before))
        return now != then
