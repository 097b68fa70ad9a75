"""Settings of the whole process, which a command or a worker may make and a library may not.

Note [A few cores]: a lone process that drives a GPU is kept on a few cores, while those are enough.
Its threads hand the GIL to one another thousands of times a second. Spread over many cores, each
hand-over wakes an idle core with cold caches, and the process loses a quarter of its speed.
Workers are left alone, since they would choose the same cores.
"""

import gc
import os
import random
import resource
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ..util.threads import start_thread

_CORES = 6
_CHECK_SECONDS = 1.0
# In cores that are busy: with this process alone, and on the chosen cores with anything at all.
_MIN_WORK, _MAX_WORK, _MAX_LOAD = 0.5, 4.0, 4.8
_MAX_REST_CHECKS = 300


class CoreChooser:
    """Chooses the cores for this process, once a second. See Note [A few cores]."""

    def __init__(self, allowed: list[int]) -> None:
        self.cores = self._allowed = allowed
        self._rest = 0
        self._next_rest = 2

    def update(self, own_work: float, load: Mapping[int, float]) -> None:
        """From how many cores' worth this process has used, and each core's busy share."""
        allowed = self._allowed
        if self.cores is not allowed:
            if sum(load[core] for core in self.cores) > _MAX_LOAD:
                # Unevenly, so that processes which chose the same cores do not all do so again.
                self._rest = random.randint(self._next_rest, 2 * self._next_rest)
                self._next_rest = min(2 * self._next_rest, _MAX_REST_CHECKS)
                self.cores = allowed
        elif self._rest:
            self._rest -= 1
        elif _MIN_WORK < own_work < _MAX_WORK:
            # Neighbours by number usually share a cache.
            groups = [allowed[at : at + _CORES] for at in range(0, len(allowed) - _CORES + 1, 2)]
            quietest = min(groups, key=lambda group: sum(load[core] for core in group))
            if sum(load[core] for core in quietest) < _MAX_LOAD - 1:
                self.cores = quietest


def _ticks() -> dict[int, tuple[int, int]]:
    """For each core, how long it has been busy and how long idle."""
    ticks = {}
    for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name.startswith("cpu") and name != "cpu":
            user, nice, system, idle, waiting, hard, soft = map(int, fields[:7])
            ticks[int(name[3:])] = user + nice + system + hard + soft, idle + waiting
    return ticks


def _move_to(cores: list[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def _watch(allowed: list[int], over: threading.Event) -> None:
    chooser = CoreChooser(allowed)
    # A container may show other cores than it has, or forbid the choice.
    with suppress(OSError, KeyError, ValueError):
        try:
            then = _ticks(), time.process_time(), time.monotonic()
            while not over.wait(_CHECK_SECONDS):
                now = _ticks(), time.process_time(), time.monotonic()
                load, before = {}, chooser.cores
                for core in allowed:
                    busy, idle = (b - a for a, b in zip(then[0][core], now[0][core], strict=True))
                    load[core] = busy / max(busy + idle, 1)
                chooser.update((now[1] - then[1]) / (now[2] - then[2]), load)
                if chooser.cores is not before:
                    _move_to(chooser.cores)
                then = now
        finally:
            _move_to(allowed)


@contextmanager
def few_cores(*, on_gpu: bool) -> Iterator[None]:
    """Does nothing where the user has narrowed the cores already, or set VIDEOINFER_ALL_CORES."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if not on_gpu or len(allowed) <= _CORES + 2 or os.environ.get("VIDEOINFER_ALL_CORES"):
        yield
        return
    over = threading.Event()
    thread = start_thread("cores", _watch, allowed, over)
    try:
        yield
    finally:
        over.set()
        thread.join()


def allow_many_descriptors() -> None:
    """A source takes two or three, and the default soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


@contextmanager
def at_speed() -> Iterator[None]:
    """For the time when the models are loaded and frames are flowing."""
    thresholds = gc.get_threshold()
    # A full collection would go through all that the libraries hold, and stall every thread.
    gc.freeze()
    # Frames make many small containers and no cycles.
    gc.set_threshold(10_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
