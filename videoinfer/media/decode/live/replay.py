"""A file's packets, each due at its own time, read by whichever thread wants them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import av

from ....errors import SourceError
from ..demuxer import Demuxer, Numbered, TrackChoice
from ..losses import MISSING
from ..picture_order import PictureOrder
from ..resume_point import PacketMark
from ..slice_headers import picture_order
from .supply import PacketPacer, PacketQueue, QueuedPacket, StreamInfo
from .timing import LiveTimeouts


class Replay(PacketQueue):
    """Reads one packet ahead, so as to know when the next is due."""

    def __init__(self, path: Path, timing: LiveTimeouts, *, loop: bool) -> None:
        super().__init__(timing)
        self._path = path
        self._loop = loop
        self._file: Demuxer | None = None
        self._packets: Iterator[Numbered] | None = None
        self._first: PacketMark
        self._due = self._origin = 0.0
        self._begun = False
        self._has_key = False
        self._track: StreamInfo
        self._strides: PacketPacer
        self._pictures = PictureOrder()

    @property
    def between_passes(self) -> bool:
        return self._begun and self._packets is None

    def begin(self, now: float) -> None:
        """The file's time starts here, so that waiting for a decoder costs it no frame."""
        if not self._begun:
            self._begun = True
            self._due = self._origin = self.queue[0].due = now
            self.state = "running"

    def fill(self, now: float) -> None:
        queue = self.queue
        try:
            while not self.finished and (
                not queue or (self._due <= now and self._begun and not self.is_full)
            ):
                if self._packets is not None:
                    self._read(self._packets)
                elif queue:
                    # Seeking flushes the software decoder, which must be done with the last pass.
                    return
                else:
                    self._start_pass()
        except av.FFmpegError as error:
            self._fail(f"it cannot be read as video ({error.strerror})")
        except OSError as error:
            self._fail(error.strerror or str(error))

    def _fail(self, message: str) -> None:
        self.message = message
        if self._packets is not None:
            self._end_pass()
        self.finished = True

    def _read(self, packets: Iterator[Numbered]) -> None:
        numbered = next(packets, None)
        if numbered is None:
            self._end_pass()
            return
        number, timestamp, packet = numbered
        if self._has_key or packet.is_keyframe:
            self._has_key = True
            self._pictures.note(number, packet)
            self._pictures.orders.clear()
            is_frame = not packet.is_discard
            stride = self._strides.before(packet.dts)
            if is_frame and self.count:
                self._due += stride
            self._put(packet, timestamp, self._track, self._due, is_frame)

    def _end_pass(self) -> None:
        self._packets = None
        if self._has_key:
            self.queue.append(QueuedPacket(None, self._track, self._due, self.count))
        else:
            self.message = self.message or "it has no keyframe"
        if self._file and not self._loop:
            self.message = self.message or self._file.fault() or self._file.skipped_part
            if self._pictures.breaks:
                self.message = self.message or MISSING
        self.finished = not (self._loop and self._has_key)

    def _start_pass(self) -> None:
        self._has_key = False
        self._packets = self._rewind() or self._open()
        played = self._due - self._origin + self._track.frame_seconds
        self._track = replace(self._track, start_seconds=played if self._begun else 0)
        self._strides = PacketPacer(self._track)

    def _open(self) -> Iterator[Numbered]:
        self.close()
        self._file = file = Demuxer(self._path, TrackChoice(self._timing.rate, alone=True))
        self._track = StreamInfo.of(file.stream, bare=file.bare, rate=self._timing.rate)
        self.notices = file.notices
        if not self._loop:
            self._pictures = picture_order(file.stream.codec_context)
        first = next(file.packets, None)
        if first is None:
            raise SourceError("it has no frame that can be decoded")
        number, timestamp, packet = first
        self._first = PacketMark(number, packet.pos, packet.size, timestamp)
        return chain([first], file.packets)

    def _rewind(self) -> Iterator[Numbered] | None:
        """Seeking is far cheaper than opening again, but not all formats come back to the start."""
        if self._file is None:
            return None
        steps = self._file.find(self._first, seek=True)
        try:
            while True:
                next(steps)
        except StopIteration as end:
            return chain([end.value], self._file.packets) if end.value else None

    def close(self) -> None:
        super().close()
        self._packets = None
        if self._file:
            self._file.close()
            self._file = None
            # They hold a decoder with its frames, and a source is remembered after its end.
            for name in ("_track", "_strides"):
                vars(self).pop(name, None)
