"""A file's packets, each due at its own time, read by whichever thread wants them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import av

from ...errors import SourceError
from ..reader import _Container
from .supply import Arrival, Strides, Supply, Track
from .timing import Timing


class Replay(Supply):
    """Reads one packet ahead, so as to know when the next is due."""

    def __init__(self, path: Path, timing: Timing, *, loop: bool) -> None:
        super().__init__(timing)
        self._path = path
        self._loop = loop
        self._file: _Container | None = None
        self._packets: Iterator[Any] | None = None
        self._first: tuple[int | None, int] = None, 0
        self._due = self._origin = 0.0
        self._begun = False
        self._has_key = False
        self._track: Track
        self._strides: Strides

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

    def _read(self, packets: Iterator[Any]) -> None:
        packet = next(packets, None)
        if packet is None:
            self._end_pass()
        elif self._has_key or packet.is_keyframe:
            self._has_key = True
            is_frame = not packet.is_discard
            stride = self._strides.before(packet.dts)
            if is_frame and self._begun:
                self._due += stride
            self._put(packet, self._track, self._due, packet.size, is_frame)

    def _end_pass(self) -> None:
        self._packets = None
        if self._has_key:
            self.queue.append(Arrival(None, self._track, self._due, self.count))
        else:
            self.message = self.message or "it has no keyframe"
        self.finished = not (self._loop and self._has_key)

    def _start_pass(self) -> None:
        self._has_key = False
        self._packets = self._rewind() or self._open()
        played = self._due - self._origin + self._track.frame_seconds
        self._track = replace(self._track, start_seconds=played if self._begun else 0)
        self._strides = Strides(self._track)

    def _open(self) -> Iterator[Any]:
        self.close()
        if not self._path.is_file():
            raise SourceError("it is not a regular file" if self._path.exists() else "no such file")
        self._file = _Container(self._path, 1)
        self._track = Track.of(self._file.stream)
        packets = self._file.packets
        first = next(packets, None)
        if first is None:
            raise SourceError("it has no frame that can be decoded")
        self._first = first.pts, first.size
        return chain([first], packets)

    def _rewind(self) -> Iterator[Any] | None:
        """Seeking is far cheaper than opening again, but not all formats come back to the start."""
        if self._file is None or self._first[0] is None:
            return None
        try:
            self._file._container.seek(self._first[0], stream=self._file.stream)
            packets = self._file.packets = self._file._read_packets()
            first = next(packets, None)
        except av.FFmpegError:
            return None
        if first is None or (first.pts, first.size) != self._first:
            return None
        return chain([first], packets)

    def close(self) -> None:
        super().close()
        self._packets = None
        if self._file:
            self._file.close()
            self._file = None
