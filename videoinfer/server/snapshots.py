"""Each source's latest JPEGs, made on request by one thread that rests most of the time."""

import logging
import queue
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from ..devices.base import Device
from ..errors import describe_error
from ..models.converter import FrameConverter
from ..overlay.regions import Box, has_text, is_hidden, pixelate
from ..results import Result
from ..runtime.live_source import LiveSource, Snapshot
from ..sinks.jsonl import encode_result
from ..util.threads import start_thread

log = logging.getLogger(__name__)

WIDTHS = 320, 640, 1280, 1920
FRESH_SECONDS = 0.08
# The share of one core that pictures may take, however many viewers and sources there are.
_SHARE = 0.125
_LONGEST_REST_SECONDS = 1.0


def offered_width(wanted: int) -> int:
    return next((width for width in WIDTHS if width >= wanted), WIDTHS[-1])


@dataclass(frozen=True, slots=True)
class SnapshotJpeg:
    """A JPEG, and the record of that very frame. Later shots have higher numbers."""

    number: int
    jpeg: bytes
    record: bytes
    wall_time: float
    made_at: float
    pixelated: frozenset[str]


@dataclass(slots=True)
class Slot:
    """One source at one width. `error` is why the last try failed."""

    width: int
    shot: SnapshotJpeg | None = None
    pending: bool = False
    error: str | None = None


@dataclass(frozen=True, slots=True)
class SnapshotState:
    """What a viewer is told of one source at one width.

    Attributes:
        shot: The best that there is, unless the viewer has it.
        number: That of the last shot at this very width, or 0.
        is_coming: A newer one is worth waiting for.
        cause: Why there may be none.
    """

    shot: SnapshotJpeg | None
    number: int = 0
    is_coming: bool = False
    cause: str = ""


class SnapshotCache:
    """Makes and keeps the sources' JPEGs. Its methods are for one thread, and never wait."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots = weakref.WeakKeyDictionary[LiveSource, dict[int, Slot]]()
        # A slot has one job at most. Its frame is in a list, so that `_work` can free it early.
        self._jobs = queue.SimpleQueue[tuple[Slot, list[Snapshot]] | None]()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def states(
        self, cameras: Iterable[tuple[LiveSource, int]], width: int, max_bytes: int
    ) -> dict[str, SnapshotState]:
        """Ask for these cameras' pictures. Each comes with the number of the shot that is shown."""
        states = {}
        for camera, shown in cameras:
            slot, state = self.ask(camera, width), camera.state
            is_starting = state == "connecting" and not camera.stats().message
            # Before the shot is read, so that one which is made meanwhile is not missed.
            is_coming = slot.pending and (state == "running" or is_starting)
            number, shot = slot.shot.number if slot.shot else 0, self.last(camera, width)
            shot = shot if shot and shot.number > shown and max_bytes > 0 else None
            max_bytes -= len(shot.jpeg) if shot else 0
            cause = slot.error or f"the source's state is {state}"
            states[camera.name] = SnapshotState(shot, number, is_coming, cause)
        return states

    def ask(self, camera: LiveSource, width: int) -> Slot:
        """Unless the slot's shot is fresh, have it replaced from the source's next frame."""
        slot = self._slots.setdefault(camera, {}).setdefault(width, Slot(width))
        fresh = slot.shot and time.monotonic() - slot.shot.made_at < FRESH_SECONDS
        if not (fresh or slot.pending or camera.finalized or self._closed.is_set()):
            if not self._thread:
                self._thread = start_thread("snapshots", self._work)
            slot.pending = True
            camera.snapshot().add_done_callback(partial(self._enqueue, slot))
        return slot

    def last(self, camera: LiveSource, width: int) -> SnapshotJpeg | None:
        """At this width if there is one, or else the latest at any."""
        shots = {
            slot.width: shot
            for slot in self._slots.get(camera, {}).values()
            # One from before a change of graph may show what is now pixelated.
            if (shot := slot.shot) and shot.pixelated >= camera.snapshot_labels
        }
        return shots.get(width) or max(shots.values(), key=lambda shot: shot.number, default=None)

    def _enqueue(self, slot: Slot, future: Future[Snapshot]) -> None:
        if not self._closed.is_set():
            self._jobs.put((slot, [future.result()]))

    def _work(self) -> None:
        converter = FrameConverter(self._device)
        # From the clock, so that they go on rising when a worker is replaced.
        for number in count(time.time_ns() // 1000):
            if (job := self._jobs.get()) is None:
                return
            slot, frames = job
            started, used = time.monotonic(), time.thread_time()
            # The frame is let go in here too. See Note [Capture needs a quiet context].
            with self._device.activate():
                if not self._closed.is_set():
                    self._render(converter, slot, frames[0], number)
                frames.clear()
            rest = max(time.monotonic() - started, (time.thread_time() - used) * (1 / _SHARE - 1))
            self._closed.wait(min(rest, _LONGEST_REST_SECONDS))

    def _render(self, converter: FrameConverter, slot: Slot, frame: Snapshot, number: int) -> None:
        picture, result, labels, covered = frame
        try:
            jpeg = converter.jpeg(picture, slot.width, partial(pixelate, covered=covered))
            if labels:
                result = _without_hidden_attributes(result, labels, covered)
            record = encode_result(result)
            slot.shot = SnapshotJpeg(
                number, jpeg, record, result.wall_time or 0, time.monotonic(), labels
            )
            slot.error = None
        except Exception as error:
            # Such as a GPU with no room for it, which is no reason to stop the pipeline.
            if not slot.error:
                log.warning("%s: no picture can be made: %s", result.source, describe_error(error))
            slot.error = describe_error(error)
        slot.pending = False

    def close(self) -> None:
        self._closed.set()
        self._jobs.put(None)
        if self._thread:
            self._thread.join()


def _without_hidden_attributes(
    result: Result, labels: Collection[str], covered: Sequence[Box]
) -> Result:
    """The page writes attributes over the picture."""
    objects = result.objects
    shown = {name: column.copy() for name, column in objects.attributes.items()}
    with_text = [has_text(*(own[row] for own in shown.values())) for row in range(len(objects))]
    hidden = is_hidden(objects, with_text, (result.width, result.height), labels, covered)
    for column in shown.values():
        column[hidden] = None
    of_frame = {k: v for k, v in result.attributes.items() if not (covered and has_text(v))}
    return replace(result, objects=replace(objects, attributes=shown), attributes=of_frame)
