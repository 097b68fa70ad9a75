"""The lock that lets a CUDA graph be captured while other threads use the GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class CaptureLock:
    """Keeps other threads off a GPU while a CUDA graph is being captured.

    Note [Capture needs a quiet context]: opening or closing an NVDEC decoder on any thread aborts a
    capture in progress on any stream of the same context. So every thread works inside `shared`,
    and a capture, which takes milliseconds, inside `exclusive`. It is a readers-writer lock that
    prefers the writer, and lets a reader become one.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._writers = 0
        self._writer_lock = threading.Lock()

    @contextmanager
    def shared(self) -> Iterator[None]:
        if threading.get_ident() in self._inside:
            yield
            return
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def outside(self) -> Iterator[None]:
        """For waiting on another thread, which a capture may be keeping out."""
        is_inside = threading.get_ident() in self._inside
        self._leave()
        try:
            yield
        finally:
            if is_inside:
                self._enter()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait until no other thread is inside. The caller must be inside `shared`."""
        try:
            with self._changed:
                self._writers += 1
                self._leave()
                self._changed.wait_for(lambda: not self._inside)
            with self._writer_lock:
                yield
        finally:
            with self._changed:
                self._writers -= 1
                self._changed.notify_all()
            self._enter()

    def _enter(self) -> None:
        with self._changed:
            while self._writers:
                self._changed.wait()
            self._inside.add(threading.get_ident())

    def _leave(self) -> None:
        with self._changed:
            self._inside.discard(threading.get_ident())
            if self._writers:
                self._changed.notify_all()
