"""Ends a network read from another thread.

Note [Reading without the GIL]: given a read timeout, PyAV takes the GIL to look at the clock around
every read of the socket, dozens of times for each frame of an RTSP camera. Given none, it leaves
the GIL alone, but a camera that sends only RTCP or audio then holds the thread for ever. So reads
have no timeout until one must end, when a zero is written into the container's `timeout_info`.
PyAV has no call for that. The field's place is found by experiment, and if it is not, PyAV's own
timeout is used.
"""

from __future__ import annotations

import ctypes
import functools
import io
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

_MARK_SECONDS = 12345.678
_local = threading.local()


def _doubles(container: InputContainer) -> ctypes.Array[ctypes.c_double]:
    count = type(container).__basicsize__ // ctypes.sizeof(ctypes.c_double)
    return (ctypes.c_double * count).from_address(id(container))


@functools.cache
def _timeout_place() -> int | None:
    """Which of a container's doubles is the read timeout during `demux`, and -1 outside it."""
    with av.open(io.BytesIO(bytes(64)), "r", "u8", timeout=(None, _MARK_SECONDS)) as container:
        before = list(_doubles(container))
        packets = container.demux()
        next(packets)
        pairs = enumerate(zip(before, _doubles(container), strict=True))
        places = [place for place, pair in pairs if pair == (-1, _MARK_SECONDS)]
        del packets
    return places[0] if len(places) == 1 else None


def can_interrupt() -> bool:
    return _timeout_place() is not None


def interrupt(container: InputContainer) -> None:
    """Make its `demux` fail within 0.1 s. It must have been opened with an open timeout."""
    if (place := _timeout_place()) is not None:
        _doubles(container)[place] = 0.0


class _Linger:
    """Python frees the local values of other threads just after it has begun to shut down."""

    done = False

    def __del__(self) -> None:
        if sys.is_finalizing() and not _Linger.done:
            _Linger.done = True
            time.sleep(0.3)


@contextmanager
def exit_guard() -> Iterator[None]:
    """Lets a thread that is still connecting end before the interpreter does.

    It takes the GIL every 0.1 s to look at the clock. While Python is shutting down, that ends the
    thread; once Python is gone, it crashes the process. So the shutdown is made to last longer.
    """
    _local.linger = _Linger()
    try:
        yield
    finally:
        del _local.linger
