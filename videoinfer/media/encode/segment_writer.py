"""The video of a live source: fragmented MP4, which can be played however it ends."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .encoder import Encoder, EncoderSetup, Writer
from .faults import Guard
from .muxing import MP4_OPTIONS, Coded, Muxer, check_mp4_gap

_OPTIONS = MP4_OPTIONS | {
    # With the header put off until the first fragment, B-frames do not delay the start.
    "movflags": "frag_keyframe+delay_moov+default_base_moof",
    "frag_duration": "2000000",
    "flush_packets": "1",
}


class SegmentWriter(Writer):
    """Its first frame is at time 0. It refuses a path that exists. For one thread at a time."""

    def __init__(self, path: Path, setup: EncoderSetup) -> None:
        self.path = path
        self._guard = Guard(path)
        self._origin: float | None = None
        with self._guard:
            self._encoder = Encoder(setup, live=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(path, "x")
            self._muxer = Muxer(self._file, "mp4", _OPTIONS, setup.options.codec)

    def write(self, nv12: NDArray[np.uint8], seconds: float) -> None:
        if self._origin is None:
            self._origin = seconds
        seconds -= self._origin
        with self._guard:
            check_mp4_gap(self._encoder.last_ticks, seconds)
            self._add(self._encoder.encode(nv12, seconds))

    def close(self) -> None:
        """Writes the last frames, unless a call has failed. An empty file is removed."""
        if self._file.closed:
            return
        try:
            if not self._guard.failure:
                with self._guard:
                    self._add(self._encoder.drain())
                    self._muxer.close()
                    os.fsync(self._file.fileno())
        finally:
            self._guard.shut()
            self._encoder.close()
            with Guard(self.path), self._file:
                if not self._file.tell():
                    self.path.unlink(missing_ok=True)

    def _add(self, packets: Iterable[Coded]) -> None:
        for coded in packets:
            self._muxer.add(coded, self._encoder.frame_ticks)
