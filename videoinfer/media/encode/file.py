"""The video of a file source: resumable while it is written, and one plain MP4 at the end."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...errors import OutputError
from ...sources.spec import SourceSpec
from .audio import AudioTracks
from .encoder import Encoder, EncoderSetup, Writer
from .faults import Guard
from .muxing import MP4_OPTIONS, TICKS_PER_SECOND, Coded, Muxer, check_mp4_gap
from .packet_journal import PacketJournal, VideoFormat

# Syncing cannot be interrupted, so it is done in pieces that a slow disk takes in a moment.
_SYNC_BYTES = 16 * 2**20


def unfinished_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


class VideoFile(Writer):
    """Works in `unfinished_path(path)` until `finish`. For one thread at a time.

    Args:
        resume: What `checkpoint` returned. The frames written after that call are forgotten.

    Attributes:
        message: After `finish`, what it lacks of its source's audio.
    """

    def __init__(self, path: Path, setup: EncoderSetup, resume: int | None = None) -> None:
        self.path = path
        self.message: str | None = None
        # Always the same name, so that a later run clears up after one that was killed.
        self._temporary = path.with_name(f"{path.name}.tmp")
        self._codec = setup.options.codec
        self._guard = Guard(path)
        with self._guard:
            self._encoder = Encoder(setup, live=False)
            self._side = PacketJournal(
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

    def finish(self, stopped: Callable[[], bool], audio_from: SourceSpec | None = None) -> bool:
        """Makes the MP4, atomically and durably, and closes. The side file stays.

        If `stopped()` turns true first, it returns False and stays open.
        """
        with self._guard, closing(AudioTracks()) as audio:
            for coded in self._encoder.drain():
                self._side.add(coded)
                if stopped():
                    return False
            if not self._side.contents.frames:
                raise OutputError("it has no frames")
            if audio_from:
                audio.read(audio_from, self.path.parent, stopped)
                self.message = audio.message
            try:
                with self._temporary.open("wb") as file:
                    if not self._copy(file, audio, stopped):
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

    def _copy(self, file: BinaryIO, audio: AudioTracks, stopped: Callable[[], bool]) -> bool:
        # FFmpeg's faststart would move the whole file a second time, and could not be stopped.
        options = MP4_OPTIONS | {"moov_size": str(self._index_bytes(audio))}
        muxer, unsynced = Muxer(file, "mp4", options, self._codec, audio.streams), 0
        with closing(self._side.packets()) as packets:
            frames = _decodable(packets, self._side.contents.lead)
            # The first frame describes the video, so it must come before any audio.
            muxer.add(next(frames), self._encoder.frame_ticks)
            video = ((coded.dts / TICKS_PER_SECOND, -1, coded) for coded in frames)
            parts: list[Iterable[tuple[float, int, Any]]] = [video, audio.packets()]
            for _, place, item in heapq.merge(*parts, key=lambda entry: entry[0]):
                if stopped():
                    return False
                if isinstance(item, Coded):
                    unsynced += len(item.data)
                    muxer.add(item, self._encoder.frame_ticks)
                else:
                    unsynced += item.size
                    muxer.add_audio(place, item)
                if unsynced > _SYNC_BYTES:
                    os.fsync(file.fileno())
                    unsynced = 0
        if stopped():
            return False
        muxer.close()
        file.flush()
        os.fsync(file.fileno())
        return True

    def _index_bytes(self, audio: AudioTracks) -> int:
        """Room for a packet in every table of the index, even if each is a chunk of its own."""
        packets = self._side.contents.frames + audio.packet_count
        return 4096 * (1 + len(audio.streams)) + 48 * packets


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
