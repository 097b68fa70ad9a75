"""Reads the arrays that a user's iterable gives, as a decoder reads a file."""

import atexit
import ctypes
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from ..errors import SettingsError
from ..frames import HostPicture, Image
from ..util.threads import start_thread
from .decode.formats import FrameTooLarge, check_size
from .decode.timestamps import DEFAULT_RATE

_EXIT_SECONDS = 0.5
_threads = weakref.WeakSet[threading.Thread]()


class ArrayFrame(NamedTuple):
    """A copy of one of the user's arrays, with its number and time."""

    number: int
    seconds: float
    picture: HostPicture


def frame_iterator(frames: Iterable[Any]) -> Iterator[Any]:
    """Raises SettingsError for what is no iterable of frames. No frame is taken yet."""
    is_one = isinstance(frames, Image) or hasattr(frames, "getbands")
    if is_one or getattr(frames, "ndim", None) in (2, 3):
        raise SettingsError("expected an iterable of frames, not one image: give [image]")
    if not isinstance(frames, str | bytes | Mapping):
        try:
            return iter(frames)
        except TypeError:
            pass
    raise SettingsError(
        f"expected an iterable of frames, such as a list or a generator, "
        f"not {type(frames).__name__}. Files and cameras go to add_source."
    )


class ArrayReader:
    """Copies frames from an iterator, up to a batch ahead of whoever calls `take`.

    It has a thread of its own, since the iterator may block for any length of time.

    Args:
        batch_frames: How many frames of so many bytes make a batch.

    Attributes:
        ended: No more frames will be added to those that wait.
        error: What the iterator raised, or why a frame was refused.
        assumes_rate: Nothing has said how far apart the frames are.
        reading_seconds: The time spent in the iterator and in copying.
        stalled_seconds: The time spent waiting for room.
    """

    def __init__(
        self, frames: Iterator[Any], rate: float | None, batch_frames: Callable[[int], int]
    ) -> None:
        self._frames: Iterator[Any] = frames
        self._rate, self._batch_frames = rate or DEFAULT_RATE, batch_frames
        self.frame_seconds, self.assumes_rate = 1 / self._rate, rate is None
        self.frame_bytes, self.reading_seconds, self.stalled_seconds = 1, 0.0, 0.0
        self.ended = self._stopped = self._is_timed = False
        self.error: BaseException | None = None
        self._waiting: deque[ArrayFrame] = deque()
        self._room = threading.Condition()

    def start(self, name: str, on_ready: Callable[[], None]) -> None:
        """Errors give that name. `on_ready` is called after each frame, and at the end."""
        self._name, self._on_ready = name, on_ready
        self._thread = start_thread("frames", self._work)
        _threads.add(self._thread)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def take(self) -> list[ArrayFrame]:
        """Those that have gathered, if any."""
        with self._room:
            self._room.notify()
            return [self._waiting.popleft() for _ in range(self.waiting)]

    def stop(self) -> None:
        """From any thread, without waiting. The iterator is not asked again."""
        with self._room:
            self._stopped, self._on_ready = True, lambda: None
            self._waiting.clear()
            self._room.notify()

    def join(self, timeout: float | None) -> bool:
        """Wait for a stopped reader's thread. False if it is still inside the iterator."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _work(self) -> None:
        try:
            self._read()
        except BaseException as error:
            self.error = error
        # A generator that nobody else holds now runs its `finally`, on this same thread.
        self._frames, self.ended = iter(()), True
        self._on_ready()

    def _read(self) -> None:
        frame, asked_at = None, time.monotonic()
        for item in self._frames:
            frame = self._frame(item, frame)
            self.frame_bytes = sum(plane.nbytes for plane in frame.picture.planes)
            read_at = time.monotonic()
            self.reading_seconds += read_at - asked_at
            with self._room:
                if not self._stopped:
                    self._waiting.append(frame)
            self._on_ready()
            with self._room:
                self._room.wait_for(lambda: self.waiting < self._batch_frames(self.frame_bytes))
            if self._stopped:
                return
            asked_at = time.monotonic()
            self.stalled_seconds += asked_at - read_at

    def _frame(self, item: Any, last: ArrayFrame | None) -> ArrayFrame:
        from .decode.given_image import host_picture

        number, is_timed = last.number + 1 if last else 0, isinstance(item, tuple)
        if not last:
            self._is_timed, self.assumes_rate = is_timed, self.assumes_rate and not is_timed
        try:
            if is_timed != self._is_timed:
                raise SettingsError("give (seconds, image) for every frame, or for none")
            seconds, image = _checked_pair(item, last) if is_timed else (number / self._rate, item)
            picture = host_picture(image)
            check_size(picture.format.stored_size)
        except (SettingsError, FrameTooLarge) as error:
            raise SettingsError(f"{self._name}: frame {number}: {error}") from None
        if last and last.picture.format.key == picture.format.key:
            # Batches, caches and motion gates go by the identity of a format.
            picture.format = last.picture.format
        return ArrayFrame(number, seconds, picture)


def _checked_pair(pair: tuple[Any, ...], last: ArrayFrame | None) -> tuple[float, Any]:
    # OpenCV's `read` gives (True, image).
    if len(pair) != 2 or isinstance(pair[0], bool) or not isinstance(pair[0], Real):
        found = ", ".join(type(part).__name__ for part in pair[:4])
        raise SettingsError(f"expected an image or (seconds, image), got ({found})")
    seconds = float(pair[0])
    if not 0 <= seconds < math.inf:
        raise SettingsError(f"its time must be 0 or more seconds, not {seconds}")
    if last and seconds <= last.seconds:
        raise SettingsError(f"times must rise, but {seconds} follows {last.seconds}")
    return seconds, pair[1]


@atexit.register
def _end_busy_iterators() -> None:
    """After the pipelines have closed, raise SystemExit in those that have yet to yield.

    Python would end their threads inside a library's call, and OpenCV then aborts the process.
    """
    busy = [thread for thread in _threads if thread.is_alive()]
    for thread in busy:
        given = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(*given)
    for thread in busy:
        thread.join(_EXIT_SECONDS / len(busy))
