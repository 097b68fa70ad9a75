"""Divides time into intervals that follow a local clock, for tables and for the axes of charts."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, tzinfo

HOUR_SECONDS, DAY_SECONDS = 3600, 86_400


class Intervals:
    """Intervals of `seconds`, which are at most a day, or whole days.

    With a `zone` they start again at each local midnight, and times are seconds since 1970.
    When summer time ends, the repeated hour has intervals of its own, or lengthens a longer one.
    """

    def __init__(self, seconds: int, zone: tzinfo | None) -> None:
        self.seconds, self._zone = seconds, zone
        # Those of the day that was last asked for, with its end.
        self._bounds: Sequence[int] = ()

    def around(self, time: float) -> tuple[int, int]:
        """The start and the end of the interval that this time lies in."""
        if not self._zone:
            start = int(time // self.seconds) * self.seconds
            return start, start + self.seconds
        if not (self._bounds and self._bounds[0] <= time < self._bounds[-1]):
            day = datetime.fromtimestamp(time, self._zone).toordinal()
            self._bounds = self._bounds_of(day)
            if time >= self._bounds[-1]:
                # The clock was put back over midnight.
                self._bounds = self._bounds_of(day + 1)
        at = bisect_right(self._bounds, time)
        return self._bounds[at - 1], self._bounds[at]

    def between(self, first: float, last: float) -> Iterator[tuple[int, int]]:
        """From the one around `first` to the one around `last`."""
        while (interval := self.around(first))[0] <= last:
            yield interval
            first = interval[1]

    def text(self, time: float) -> str:
        """ISO 8601 with the offset from UTC, or seconds."""
        if not self._zone:
            return str(round(time))
        return datetime.fromtimestamp(time, self._zone).isoformat(timespec="seconds")

    def _bounds_of(self, day: int) -> Sequence[int]:
        days = max(1, self.seconds // DAY_SECONDS)
        # The first day of the calendar is a Monday, on which weeks therefore start.
        midnight = datetime.fromordinal(day - (day - 1) % days).replace(tzinfo=self._zone)
        start, end = int(midnight.timestamp()), int((midnight + timedelta(days)).timestamp())
        if end - start == days * DAY_SECONDS:
            return [*range(start, end, self.seconds), end]
        bounds = {end}
        for offset in range(0, days * DAY_SECONDS, self.seconds):
            local = midnight + timedelta(seconds=offset)
            earlier, later = int(local.timestamp()), int(local.replace(fold=1).timestamp())
            is_repeated = later > earlier and self.seconds <= HOUR_SECONDS
            bounds.update([earlier, later] if is_repeated else [earlier])
        return sorted(bound for bound in bounds if bound <= end)
