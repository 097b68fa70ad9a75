"""Frame times that start at zero and always rise."""

from __future__ import annotations


class Clock:
    """Turns timestamps into seconds. Where one is missing or jumps back, a frame passes."""

    def __init__(self, tick_seconds: float, frame_seconds: float) -> None:
        self._tick_seconds = tick_seconds
        self.frame_seconds = frame_seconds
        self.seconds = -frame_seconds
        self._origin: tuple[int, float] | None = None

    def advance(self, timestamp: int | None) -> float:
        """The time of the next frame."""
        if timestamp is not None and self._origin is not None:
            seconds = self._origin[1] + (timestamp - self._origin[0]) * self._tick_seconds
            if seconds > self.seconds:
                self.seconds = seconds
                return seconds
        self.seconds += self.frame_seconds
        if timestamp is not None:
            self._origin = timestamp, self.seconds
        return self.seconds
