"""The video of a file source: resumable while it is written, and one plain MP4 at the end."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...errors import OutputError
from .encoder import Encoder, Setup, Writer
from .faults import Guard
from .muxing import MP4_OPTIONS, TICKS_PER_SECOND, Coded, Muxer, check_mp4_gap
from .side_file import SideFile, VideoFormat

# Syncing cannot be interrupted, so it is done in pieces that a slow disk takes in a moment.
_SYNC_BYTES = 16 * 2**20


def unfinished_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


class VideoFile(Writer):
    """Works in `unfinished_path(path)` until `finish`. For one thread at a time.

    Args:
        resume: What `checkpoint` returned. The frames written after that call are forgotten.
    """

    def __init__(self, path: Path, setup: Setup, resume: int | None = None) -> None:
        self.path = path
        # Always the same name, so that a later run clears up after one that was killed.
        self._temporary = path.with_name(f"{path.name}.tmp")
        self._codec = setup.options.codec
        self._guard = Guard(path)
        with self._guard:
            self._encoder = Encoder(setup, live=False)
            self._side = SideFile(
                unfinished_path(path), VideoFormat(self._codec, setup.size), resume
            )
            self._encoder.last_ticks = self._side.contents.last
            self._temporary.unlink(missing_ok=True)

    def write(self, nv12: NDArray[np.uint8], seconds: float) -> None:
        with self._guard:
            check_mp4_gap(self._encoder.last_ticks, seconds)
            for coded in self._encoder.encode(nv12, seconds):
                self._side.add(coded)

    def checkpoint(self) -> int:
        """Makes all frames so far recoverable, once the side file is synced, and gives its size."""
        with self._guard:
            for coded in self._encoder.drain():
                self._side.add(coded)
            return self._side.checkpoint()

    def finish(self, stopped: Callable[[], bool]) -> bool:
        """Makes the MP4, atomically and durably, and closes. The side file stays.

        If `stopped()` turns true first, it returns False and stays open.
        """
        with self._guard:
            for coded in self._encoder.drain():
                self._side.add(coded)
                if stopped():
                    return False
            if not self._side.contents.frames:
                raise OutputError("it has no frames")
            try:
                with self._temporary.open("wb") as file:
                    if not self._copy(file, stopped):
                        return False
                self._temporary.replace(self.path)
            finally:
                self._temporary.unlink(missing_ok=True)
            _sync_folder(self.path.parent)
        self.close()
        return True

    def close(self) -> None:
        """Abandons what came after the last checkpoint."""
        self._guard.shut()
        self._encoder.close()
        self._side.close()

    def _copy(self, file: BinaryIO, stopped: Callable[[], bool]) -> bool:
        # FFmpeg's faststart would move the whole file a second time, and could not be stopped.
        options = MP4_OPTIONS | {"moov_size": str(self._index_bytes())}
        muxer, unsynced = Muxer(file, "mp4", options, self._codec), 0
        with closing(self._side.packets()) as packets:
            for coded in _decodable(packets, self._side.contents.lead):
                if stopped():
                    return False
                muxer.add(coded, self._encoder.frame_ticks)
                unsynced += len(coded.data)
                if unsynced > _SYNC_BYTES:
                    os.fsync(file.fileno())
                    unsynced = 0
        muxer.close()
        file.flush()
        os.fsync(file.fileno())
        return True

    def _index_bytes(self) -> int:
        """Room for a frame in every table of the index, even if each is a chunk of its own."""
        return 4096 + 48 * self._side.contents.frames


def _decodable(packets: Iterable[Coded], lead: int) -> Iterator[Coded]:
    """With each one decoded before it is shown. See Note [Encoders count frames]."""
    starts_late = False
    for index, coded in enumerate(packets):
        dts = coded.dts - lead
        if not index:
            starts_late = coded.pts > TICKS_PER_SECOND // 1000
        elif starts_late:
            # FFmpeg misplaces a late start if a B-frame is decoded before time 0.
            dts = max(dts, index)
        yield coded._replace(dts=dts)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
