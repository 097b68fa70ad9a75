"""Backpressure for live sources: how many of their frames may enter the graphs.

Note [Delay under overload]: a frame's time in its graph has a fixed part, which fewer frames in
flight would not shorten: the wait for a fuller batch, and that batch's run. The rest is queueing,
and grows with the frames in flight. The admission controller keeps their number within a window,
which it sets so that the queueing stays within a budget. If it counted the fixed part too, a slow
model or a long batch timeout would close the window, and throughput would collapse.

Each source also has a window of its own, so that one with a slow graph cannot fill the common one.
That allows for only a short fixed part, or a camera with a slow model would take every stream.
A frame that waits too long is dropped, and a source that has lately dropped any sends its newest.
"""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from operator import itemgetter
from typing import NamedTuple

_QUEUEING_SECONDS, _OWN_QUEUEING_SECONDS = 0.12, 0.25
_MAX_OWN_FIXED_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class Window:
    """How many frames may be in flight, so that none queues for longer than `budget_seconds`.

    One thread admits, and one at a time releases. Each field is written by only one of the two.

    Attributes:
        growth: The most that one frame's time can speak for, since it may have needed no model.
        turn: When it last had frames admitted, in the controller's order.
    """

    size: float
    budget_seconds: float
    growth: float
    admitted: int = 0
    released: int = 0
    turn: int = 0

    @property
    def inside(self) -> int:
        return self.admitted - self.released

    def release(
        self, frames: int, inside_at_entry: int, seconds: float, fixed: float, min_size: float
    ) -> None:
        self.released += frames
        fitting = inside_at_entry * min(self.growth, (fixed + self.budget_seconds) / seconds)
        # The frames of one whole window replace most of it.
        weight = 0.7 * frames / max(inside_at_entry, frames)
        self.size = max(min_size, self.size + (fitting - self.size) * weight)


class Admission(NamedTuple):
    """So many frames may enter, and with them so many are inside: in all, and of their source."""

    frames: int
    inside: int
    own_inside: int


@dataclass(eq=False)
class AdmissionController:
    """Lets live frames into the graphs no faster than they come out, fairly.

    One thread calls `admit`, once a tick for all sources. Any may call `release`.

    Attributes:
        min_size: The window never gets smaller, so that the models have something to do.
        is_refusing: Frames were left waiting at the last tick.
    """

    min_size: int
    is_refusing: bool = False
    _turns: "count[int]" = field(default_factory=lambda: count(1))

    def __post_init__(self) -> None:
        self._window = Window(self.min_size, _QUEUEING_SECONDS, growth=3)
        self._sources: set[Window] = set()
        self._releasing = threading.Lock()

    @property
    def inside(self) -> int:
        return self._window.inside

    @property
    def window(self) -> float:
        return self._window.size

    def source_window(self) -> Window:
        """For a new source, until it calls `leave`."""
        self._sources.add(own := Window(self.min_size, _OWN_QUEUEING_SECONDS, growth=4))
        return own

    def leave(self, own: Window) -> None:
        """Its last frame has been released."""
        self._sources.remove(own)

    def admit(self, waiting: Mapping[Window, int]) -> dict[Window, Admission]:
        """From each source's window and its frames that wait, the sources that may send any."""
        granted = {
            own: min(frames, room)
            for own, frames in waiting.items()
            # Less a tenth, since a window that shrinks towards a whole number never reaches it.
            if (room := math.ceil(own.size - 0.1) - own.admitted + own.released) > 0
        }
        room = math.ceil(self._window.size) - self._window.inside
        if room <= 0 and sum(own.inside > 0 for own in self._sources.copy()) <= self.min_size:
            # These few may be stuck, as in a rule, and then nothing would ever widen the window.
            granted, room = {own: 1 for own in granted if not own.inside}, 1
        if sum(granted.values()) > room:
            granted = _share(granted, room)
        total = sum(granted.values())
        self.is_refusing = total < sum(waiting.values())
        self._window.admitted += total
        inside, admissions = self._window.inside, {}
        # Those that got an odd frame more go to the back.
        for own, frames in sorted(granted.items(), key=itemgetter(1)):
            own.admitted += frames
            own.turn = next(self._turns)
            admissions[own] = Admission(frames, inside, own.inside)
        return admissions

    def release(self, own: Window, admission: Admission, seconds: float, fixed: float) -> None:
        """The frames have come out, that long after they entered. `fixed` of it was no queueing."""
        frames, seconds = admission.frames, max(seconds, 1e-3)
        # However few the sources are, together they need the whole of the smallest window.
        own_min = max(1, self.min_size / len(self._sources))
        own_fixed = min(fixed, _MAX_OWN_FIXED_SECONDS)
        with self._releasing:
            self._window.release(frames, admission.inside, seconds, fixed, self.min_size)
            own.release(frames, admission.own_inside, seconds, own_fixed, own_min)


def _share(wanted: Mapping[Window, int], room: int) -> dict[Window, int]:
    """A frame to each in turn, beginning with the source that has waited longest."""
    granted, hungry = dict[Window, int](), sorted(wanted, key=lambda own: own.turn)
    while room > 0:
        for own in hungry[:room]:
            granted[own] = granted.get(own, 0) + 1
        room -= len(hungry)
        hungry = [own for own in hungry if granted.get(own, 0) < wanted[own]]
    return granted
