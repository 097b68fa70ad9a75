"""One source on its way through a pipeline: what it has read, what is in flight, and its order."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..devices.base import Device
from ..media.discovery import Source
from ..media.reader import VideoReader
from ..models.detector import Detector
from ..pictures import HostPicture
from ..results import Objects, Result, join_objects
from .batching import Request

Status = Literal["waiting", "running", "ok", "partial", "failed"]
# However many frames are skipped, a turn ends soon enough for a stop to be prompt.
_MOST_FRAMES_A_TURN = 64


@dataclass(slots=True, eq=False)
class _Frame:
    number: int
    seconds: float
    width: int
    height: int
    parts: list[Any]
    missing: int
    decoded_at: float


@dataclass(slots=True, eq=False)
class Delivery:
    """A run of one source's results, in order. `last` marks that the source has ended."""

    source: SourceRun
    results: list[Result]
    last: bool
    made_at: float


class SourceRun:
    """Decoders call `read_burst` and `end`, workers `receive`, and the consumer `settle`."""

    def __init__(
        self,
        source: Source,
        nodes: Sequence[tuple[Detector, int]],
        deliver: Callable[[Delivery | BaseException], None],
    ) -> None:
        self.name = source.name
        self.path = source.path
        self.nodes = nodes
        self.status: Status = "waiting"
        self.message: str | None = None
        self.decoder: str | None = None
        self.software_reason: str | None = None
        self.expected_frames = 0
        self.frames = 0
        self.skipped = 0
        self.processed = 0
        self.inference_seconds = 0.0
        self.output_seconds = 0.0
        self._deliver = deliver
        self._lock = threading.Lock()
        self._in_flight: deque[_Frame] = deque()
        self._ended = False

    def read_burst(
        self, reader: VideoReader, device: Device, requests: list[Request], limit: int
    ) -> bool:
        """Add the requests for up to `limit` frames. False at the end of the source."""
        self.status = "running"
        now, entered = time.monotonic(), 0
        for _ in range(_MOST_FRAMES_A_TURN):
            due = [detector for detector, every in self.nodes if self.frames % every == 0]
            decoded = reader.read(wanted=bool(due))
            if decoded is None:
                return False
            seconds, picture = decoded
            if picture is None:
                self.skipped += 1
            else:
                if isinstance(picture, HostPicture):
                    device.copies.allow("pixels", f"{reader.software_reason}")
                    picture = device.adopt(picture)
                format = picture.format
                parts = [None] * len(due)
                frame = _Frame(
                    self.frames, seconds, format.width, format.height, parts, len(due), now
                )
                self._in_flight.append(frame)
                for index, detector in enumerate(due):
                    placement = detector.placement(format)
                    requests.append(Request(detector, picture, placement, self, (frame, index)))
                entered += 1
            self.frames += 1
            if entered == limit:
                break
        return True

    @property
    def entered(self) -> int:
        """Frames that were sent to the models."""
        return self.frames - self.skipped

    @property
    def settled(self) -> bool:
        return self.status not in ("waiting", "running")

    @property
    def share_done(self) -> float:
        if self.settled:
            return 1.0
        return (self.processed + self.skipped) / max(self.expected_frames, self.frames + 1)

    def end(self, fault: str | None) -> None:
        """No more frames will be read."""
        with self._lock:
            self.message = fault
            self._ended = True
            self._deliver_ready()

    def receive(self, tickets: Sequence[tuple[_Frame, int]], found: Sequence[Objects]) -> None:
        with self._lock:
            for (frame, index), objects in zip(tickets, found, strict=True):
                frame.parts[index] = objects
                frame.missing -= 1
            self._deliver_ready()

    def fail(self, tickets: Sequence[object], error: BaseException) -> None:
        self._deliver(error)

    def _deliver_ready(self) -> None:
        in_flight, results, now = self._in_flight, [], time.monotonic()
        while in_flight and not in_flight[0].missing:
            frame = in_flight.popleft()
            objects = join_objects(frame.parts)
            results.append(
                Result(self.name, frame.number, frame.seconds, frame.width, frame.height, objects)
            )
            self.inference_seconds += now - frame.decoded_at
        last = self._ended and not in_flight
        if results or last:
            self._deliver(Delivery(self, results, last, now))

    def settle(self, interruption: str | None = None) -> None:
        """Fix the status, once the last result is consumed or the run is cut short."""
        if not self.settled:
            self.message = self.message or interruption
            self.status = "ok" if not self.message else "partial" if self.processed else "failed"
            self.nodes = ()

    def report(self) -> dict[str, Any]:
        """Once settled, frames = processed + skipped + dropped + failed."""
        return {
            "status": self.status,
            "message": self.message and f"{self.name}: {self.message}",
            "decoder": self.decoder,
            "software_reason": self.software_reason,
            "frames": self.frames,
            "processed": self.processed,
            "skipped": self.skipped,
            "dropped": 0,
            "failed": self.entered - self.processed if self.settled else 0,
        }
