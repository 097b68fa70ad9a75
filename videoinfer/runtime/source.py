"""One source on its way through a pipeline: what it has read, and what became of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from ..devices.base import Device
from ..media.reader import VideoReader
from ..media.sources import Source
from ..pictures import HostPicture, Picture
from ..results import Records
from .burst import Burst
from .flow import Flow, Passage
from .plan import Plan

Status = Literal["waiting", "running", "ok", "partial", "failed"]
# However many frames are skipped, a turn ends soon enough for a stop to be prompt.
_MOST_FRAMES_A_TURN = 64


@dataclass(slots=True, eq=False)
class Delivery:
    """A run of one source's results, in order, or without any, the mark that it has ended."""

    source: SourceRun
    records: Records | None
    made_at: float


class SourceRun:
    """Decoders call `read_burst` and `end`, and the consumer `count` and `settle`.

    Attributes:
        plan: For the frames still to be read. It may be replaced at any time.
    """

    def __init__(
        self, source: Source, plan: Plan, deliver: Callable[[Delivery | BaseException], None]
    ) -> None:
        self.name = source.name
        self.path = source.location
        self.plan: Plan | None = plan
        self.status: Status = "waiting"
        self.message: str | None = None
        self.decoder: str | None = None
        self.software_reason: str | None = None
        self.expected_frames = 0
        self.frames = 0
        self.skipped = 0
        self.consumed = 0
        self.crops_skipped = 0
        self.inference_seconds = 0.0
        self.output_seconds = 0.0
        self._errors = 0
        self._first_error: str | None = None
        self._deliver = deliver
        self._flow: Flow | None = None

    @property
    def entered(self) -> int:
        """Frames that were sent to the graph."""
        return self.frames - self.skipped

    @property
    def processed(self) -> int:
        return self.consumed - self._errors

    @property
    def settled(self) -> bool:
        return self.status not in ("waiting", "running")

    @property
    def share_done(self) -> float:
        if self.settled:
            return 1.0
        return (self.consumed + self.skipped) / max(self.expected_frames, self.frames + 1)

    def read_burst(self, reader: VideoReader, device: Device, limit: int) -> bool:
        """Send up to `limit` frames into the graph. False at the end of the source."""
        self.status = "running"
        plan, read = self.plan, list[tuple[int, float, Picture]]()
        assert plan
        always = 1 in plan.intervals
        try:
            for _ in range(_MOST_FRAMES_A_TURN):
                wanted = always or any(self.frames % every == 0 for every in plan.intervals)
                decoded = reader.read(wanted=wanted)
                if decoded is None:
                    return False
                seconds, picture = decoded
                if picture is None:
                    self.skipped += 1
                else:
                    if isinstance(picture, HostPicture):
                        device.copies.allow("pixels", f"{reader.software_reason}")
                        picture = device.adopt(picture)
                    read.append((self.frames, seconds, picture))
                self.frames += 1
                if len(read) == limit:
                    break
            return True
        finally:
            for _, alike in groupby(read, key=lambda frame: frame[2].format):
                numbers, times, pictures = map(list, zip(*alike, strict=True))
                self._running_flow().enter(Burst(self.name, numbers, times, pictures, device), plan)

    def _running_flow(self) -> Flow:
        self._flow = self._flow or Flow(self._done, self._deliver)
        return self._flow

    def end(self, fault: str | None) -> None:
        """No more frames will be read."""
        self.message = fault
        self._running_flow().end()

    def _done(self, passage: Passage | None) -> None:
        now, records = time.monotonic(), None
        if passage:
            records = passage.burst.records(passage.plan.revision)
            self.crops_skipped += passage.burst.crops_skipped
            self.inference_seconds += (now - passage.entered_at) * len(passage.burst)
        self._deliver(Delivery(self, records, now))

    def count(self, records: Records, start: int, end: int) -> None:
        """These of the records have reached the consumer."""
        self.consumed += end - start
        for index in records.extras:
            if start <= index < end and (error := records.error(index)):
                self._errors += 1
                self._first_error = self._first_error or f"frame {records.frames[index]}: {error}"

    def settle(self, interruption: str | None = None) -> None:
        """Fix the status, once the last result is consumed or the run is cut short."""
        if not self.settled:
            failures = (
                self._first_error and f"{self._errors} frame(s) failed, first {self._first_error}"
            )
            self.message = "; ".join(filter(None, [self.message or interruption, failures])) or None
            self.status = "ok" if not self.message else "partial" if self.processed else "failed"
            if self._flow:
                self._flow.discard()
            self.plan = self._flow = None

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
            "failed": self.entered - self.processed if self.settled else self._errors,
            "crops_skipped": self.crops_skipped,
        }
