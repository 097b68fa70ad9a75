"""Backpressure: when a live source's frames may enter its graph.

Note [Delay under overload]: a frame's time in its graph is the number of frames in flight over the
rate at which they leave. So the admission controller keeps that number within a window, which it
sets from the times that it sees. Each source also has a window of its own, so that one with a slow
graph cannot fill the common one. Sources that are refused queue up, and a frame that waits too long
is dropped. A source that has lately dropped any sends its newest frames, and drops the rest.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(slots=True)
class _Window:
    """How many frames may be in flight, so that each is through in `target_seconds`.

    Attributes:
        growth: The most that one frame's time can speak for, since it may have needed no model.
    """

    size: float
    target_seconds: float
    growth: float
    inside: int = 0

    def release(self, count: int, inside_at_entry: int, seconds: float, min_size: float) -> None:
        self.inside -= count
        fitting = inside_at_entry * min(self.growth, self.target_seconds / max(seconds, 1e-3))
        # The frames of one whole window replace most of it.
        weight = 0.7 * count / max(inside_at_entry, count)
        self.size = max(min_size, self.size + (fitting - self.size) * weight)


class Admission(NamedTuple):
    """So many frames may enter, and with them so many are inside: in all, and of their source."""

    frames: int
    inside: int
    own_inside: int


@dataclass(slots=True, eq=False)
class SourceQuota:
    """One live source's share of the frames in flight.

    Attributes:
        granted: Room that is kept for it because its turn has come, and that counts as inside.
        owed: It had no frame when its turn came.
        held_back: By its own window.
    """

    wake: Callable[[], None]
    window: _Window
    granted: int = 0
    owed: bool = False
    held_back: bool = False


class AdmissionController:
    """Lets live frames into the graphs no faster than they come out, fairly. Thread-safe.

    Args:
        min_size: The window never gets smaller, so that the models have something to do.
    """

    def __init__(self, min_size: int) -> None:
        self._window = _Window(min_size, target_seconds=0.15, growth=3)
        self._min_size = min_size
        self._lock = threading.Lock()
        self._sources = 0
        self._queue: dict[SourceQuota, None] = {}

    @property
    def inside(self) -> int:
        return self._window.inside

    @property
    def window(self) -> float:
        return self._window.size

    def join(self, wake: Callable[[], None]) -> SourceQuota:
        with self._lock:
            self._sources += 1
        return SourceQuota(wake, _Window(self._min_size, target_seconds=0.3, growth=4))

    def leave(self, quota: SourceQuota) -> None:
        with self._lock:
            self._sources -= 1
            self._queue.pop(quota, None)
            self._window.inside -= quota.granted
            quota.granted, quota.held_back = 0, False
            self._grant()

    def admit(self, quota: SourceQuota, waiting: int) -> Admission | None:
        """For some of its waiting frames. If none may enter, it is woken when they may."""
        common, own = self._window, quota.window
        with self._lock:
            wanted = min(waiting, max(0, round(own.size) - own.inside))
            quota.held_back = wanted < waiting
            granted, quota.granted = quota.granted, 0
            common.inside -= granted
            if not wanted:
                quota.owed = quota.owed or (granted > 0 and not waiting)
            elif granted or quota.owed or (not self._queue and common.inside < common.size):
                quota.owed = False
                room = int(common.size) - common.inside
                if wanted > room or self._queue:
                    share = self._share()
                    # What is left when each source in the queue has had its share.
                    wanted = min(wanted, max(granted, share, room - len(self._queue) * share))
                common.inside += wanted
                own.inside += wanted
            else:
                self._queue[quota], wanted = None, 0
            admission = Admission(wanted, common.inside, own.inside) if wanted else None
            if granted:
                self._grant()
            return admission

    def release(self, quota: SourceQuota, count: int, admission: Admission, seconds: float) -> None:
        """So many of the admitted frames have come out, that long after they entered."""
        with self._lock:
            self._window.release(count, admission.inside, seconds, self._min_size)
            own_min = max(1, self._min_size / max(self._sources, 1))
            quota.window.release(count, admission.own_inside, seconds, own_min)
            if quota.held_back:
                quota.wake()
            if self._queue:
                self._grant()

    def _share(self) -> int:
        return max(1, round(self._window.size / max(self._sources, 1)))

    def _grant(self) -> None:
        while self._queue and self._window.inside < self._window.size:
            quota = next(iter(self._queue))
            del self._queue[quota]
            quota.granted = self._share()
            self._window.inside += quota.granted
            quota.wake()
