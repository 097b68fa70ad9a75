"""Frame times that start at zero and always rise."""

from __future__ import annotations

from .resume_point import ClockState


class Clock:
    """Turns timestamps into seconds. Where one is missing or not to be believed, a frame passes.

    Attributes:
        lost_seconds: Set it before a frame without a timestamp, for lost frames that precede it.
    """

    def __init__(self, tick_seconds: float, frame_seconds: float) -> None:
        self._tick_seconds = tick_seconds
        self.frame_seconds = frame_seconds
        self.seconds = -frame_seconds
        self.lost_seconds = 0.0
        self._last: int | None = None
        self._origin: tuple[int, float] | None = None

    def advance(self, timestamp: int | None, following: int | None = None) -> float:
        """The time of the next frame. The timestamp of the one after it exposes an outlier."""
        last, origin, step = self._last, self._origin, self.frame_seconds
        if last is not None and origin is not None:
            if (
                following is not None
                and following > last
                and (timestamp is None or not last < timestamp <= following)
            ):
                timestamp = None
                room = origin[1] + (following - origin[0]) * self._tick_seconds - self.seconds
                step = min(step, room / 2) if room > 0 else step
            elif timestamp == last:
                timestamp = None
            elif timestamp is not None:
                seconds = origin[1] + (timestamp - origin[0]) * self._tick_seconds
                if seconds > self.seconds:
                    self.seconds, self._last = seconds, timestamp
                    return seconds
        self.seconds += step + self.lost_seconds
        self.lost_seconds = 0.0
        if timestamp is not None:
            self._origin, self._last = (timestamp, self.seconds), timestamp
        return self.seconds

    def expects(self, timestamp: int | None) -> float:
        """What `advance` will give, or more if the timestamp turns out to be an outlier."""
        if timestamp is not None and (origin := self._origin):
            seconds = origin[1] + (timestamp - origin[0]) * self._tick_seconds
            if seconds > self.seconds:
                return seconds
        return self.seconds + (self.frame_seconds + self.lost_seconds)

    def forget_timestamps(self) -> None:
        """The next frame follows the last, whatever its timestamp."""
        self._last = self._origin = None

    def state(self) -> ClockState:
        return ClockState(self.seconds, self._last, self._origin, self.lost_seconds)

    def restore(self, state: ClockState) -> None:
        self.seconds, self._last, self._origin = state.seconds, state.timestamp, state.origin
        self.lost_seconds = state.lost_seconds
