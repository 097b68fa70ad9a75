"""Frame times that go on rising from one connection, or one pass of a file, to the next."""

from __future__ import annotations

from ..clock import Clock
from .supply import StreamInfo


class Timeline:
    """Within a track, time follows its timestamps; between two, the time that really passed.

    Attributes:
        loops: How many times a file has begun again.
    """

    def __init__(self) -> None:
        self.loops = 0
        self._last: tuple[float, float] | None = None

    def start(self, track: StreamInfo, due: float) -> None:
        """A new track, whose first keyframe is due then."""
        self._offset = 0.0
        self.loops += bool(track.start_seconds)
        if self._last:
            seconds, last_due = self._last
            start = seconds + due - last_due if track.start_seconds is None else track.start_seconds
            self._offset = max(start, seconds + track.frame_seconds)
        self._clock = Clock(track.tick_seconds, track.frame_seconds)
        self._number: int | None = None

    def advance(self, timestamp: int | None, number: int, due: float) -> float:
        """The time of that frame. Those between it and the one before were dropped."""
        if timestamp is None and self._number is not None:
            self._clock.seconds += (number - self._number - 1) * self._clock.frame_seconds
        self._number = number
        seconds = self._offset + self._clock.advance(timestamp)
        self._last = seconds, due
        return seconds
