"""The video of a file source: resumable while it is written, and one plain MP4 at the end.

Until then its packets are in a journal (see docs/reference/formats.md). FFmpeg's containers
cannot be reopened to append, and their readers skip damage in silence.
"""

import heapq
import os
import struct
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...errors import OutputError
from ...sources.spec import SourceSpec
from .audio import AudioTracks
from .encoder import Encoder, EncoderSetup, VideoWriter, WriteErrors
from .muxer import MP4_OPTIONS, TICKS_PER_SECOND, EncodedPacket, Muxer

VERSION = 1
_MAGIC = b"videoinfer video"
_START = struct.Struct("<16sI")
_RECORD = struct.Struct("<II")
_TIMES = struct.Struct("<qq")
_LENGTH = struct.Struct("<I")
_FORMAT, _KEYFRAME, _FRAME, _CHECKPOINT = b"V", b"K", b"F", b"C"
_ADVICE = "Start this source again with --overwrite."
# Syncing cannot be interrupted, so it is done in pieces that a slow disk takes in a moment.
_SYNC_BYTES = 16 * 2**20


def unfinished_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


class FileWriter(VideoWriter):
    """Writes a file source's MP4, through a journal at `unfinished_path`. One thread at a time.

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
        self._errors = WriteErrors(path)
        with self._errors:
            self._encoder = Encoder(setup, live=False)
            video = JournalFormat(self._codec, setup.size)
            self._journal = PacketJournal(unfinished_path(path), video, resume)
            self._encoder.last_ticks = self._journal.contents.last
            self._temporary.unlink(missing_ok=True)

    def write(self, nv12: NDArray[np.uint8], seconds: float) -> None:
        with self._errors:
            self._encoder.check_mp4_gap(seconds)
            for encoded in self._encoder.encode(nv12, seconds):
                self._journal.add(encoded)

    def checkpoint(self) -> int:
        """Makes all frames so far recoverable, once the journal is synced, and gives its size."""
        with self._errors:
            for encoded in self._encoder.drain():
                self._journal.add(encoded)
            return self._journal.checkpoint()

    def finish(self, stopped: Callable[[], bool], audio_from: SourceSpec | None = None) -> bool:
        """Makes the MP4, atomically and durably, and closes. The journal stays.

        If `stopped()` turns true first, it returns False and stays open.
        """
        with self._errors, closing(AudioTracks()) as audio:
            for encoded in self._encoder.drain():
                self._journal.add(encoded)
                if stopped():
                    return False
            if not self._journal.contents.frames:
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
        self._errors.close()
        self._encoder.close()
        self._journal.close()

    def _copy(self, file: BinaryIO, audio: AudioTracks, stopped: Callable[[], bool]) -> bool:
        # Room for a packet in every table of the index, even if each is a chunk of its own.
        count = self._journal.contents.frames + audio.packet_count
        index_bytes = 4096 * (1 + len(audio.streams)) + 48 * count
        # FFmpeg's faststart would move the whole file a second time, and could not be stopped.
        options = MP4_OPTIONS | {"moov_size": str(index_bytes)}
        muxer, unsynced = Muxer(file, "mp4", options, self._codec, audio.streams), 0
        with closing(self._journal.packets()) as packets:
            frames = _decodable(packets, self._journal.contents.lead)
            # The first frame describes the video, so it must come before any audio.
            muxer.add(next(frames), self._encoder.frame_ticks)
            video = ((encoded.dts / TICKS_PER_SECOND, -1, encoded) for encoded in frames)
            parts: list[Iterable[tuple[float, int, Any]]] = [video, audio.packets()]
            for _, place, item in heapq.merge(*parts, key=lambda entry: entry[0]):
                if stopped():
                    return False
                if isinstance(item, EncodedPacket):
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


def _decodable(packets: Iterable[EncodedPacket], lead: int) -> Iterator[EncodedPacket]:
    """The packets, with each dts moved to before its pts. See Note [Encoders count frames]."""
    starts_late = False
    for index, encoded in enumerate(packets):
        dts = encoded.dts - lead
        if not index:
            starts_late = encoded.pts > TICKS_PER_SECOND // 1000
        elif starts_late:
            # FFmpeg misplaces a late start if a B-frame is decoded before time 0.
            dts = max(dts, index)
        yield encoded._replace(dts=dts)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class JournalFormat(msgspec.Struct, frozen=True):
    """A journal's codec and frame size, which must stay the same from one run to the next."""

    codec: str
    size: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.codec} of {self.size[0]}x{self.size[1]}"


class JournalContents(msgspec.Struct, forbid_unknown_fields=True):
    """A summary of a journal's packets, stored with each checkpoint.

    Attributes:
        last: The latest time at which a frame is shown.
        lead: The maximum by which a frame is shown before its stored decoding time.
    """

    frames: int = 0
    last: int | None = None
    lead: int = 0


class PacketJournal:
    """An append-only file of checksummed packets and checkpoints.

    With `resume`, it is checked and then truncated to that size. A refusal changes nothing.
    """

    def __init__(self, path: Path, video: JournalFormat, resume: int | None) -> None:
        self._path = path
        self.contents = JournalContents()
        if resume is None:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            raise self._refusal("is missing")
        self._file = path.open("w+b" if resume is None else "r+b")
        try:
            if resume is None:
                self._file.write(_START.pack(_MAGIC, VERSION))
                self._append(_FORMAT + msgspec.json.encode(video))
            else:
                self._resume(video, resume)
        except BaseException:
            self.close()
            raise

    def add(self, encoded: EncodedPacket) -> None:
        kind = _KEYFRAME if encoded.is_keyframe else _FRAME
        self._append(kind + _TIMES.pack(encoded.pts, encoded.dts) + encoded.data)
        contents = self.contents
        contents.frames += 1
        contents.last = encoded.dts
        contents.lead = max(contents.lead, encoded.dts - encoded.pts)

    def checkpoint(self) -> int:
        """Hands everything to the system, and gives the size at which it can be resumed."""
        state = msgspec.json.encode(self.contents)
        # It ends in its length, so that it can be found from behind without reading the rest.
        length = _RECORD.size + len(_CHECKPOINT) + len(state) + _LENGTH.size
        self._append(_CHECKPOINT + state + _LENGTH.pack(length))
        self._file.flush()
        return self._file.tell()

    def packets(self) -> Generator[EncodedPacket, None, None]:
        """All of them. Nothing may be added until this has ended or been closed."""
        end = self._file.tell()
        try:
            place = self._file.seek(_START.size)
            while place < end:
                body = self._read(end - place)
                place += _RECORD.size + len(body)
                if (kind := body[:1]) in (_KEYFRAME, _FRAME):
                    pts, dts = _TIMES.unpack_from(body, 1)
                    yield EncodedPacket(body[1 + _TIMES.size :], pts, dts, kind == _KEYFRAME)
        finally:
            self._file.seek(end)

    def close(self) -> None:
        # What a full disk keeps it from writing lies after the last checkpoint.
        with suppress(OSError):
            self._file.close()

    def _append(self, body: bytes) -> None:
        self._file.write(_RECORD.pack(len(body), zlib.crc32(body)) + body)

    def _read(self, room: int) -> bytes:
        if room > _RECORD.size and len(head := self._file.read(_RECORD.size)) == _RECORD.size:
            length, checksum = _RECORD.unpack(head)
            body = self._file.read(min(length, room - _RECORD.size))
            if body and zlib.crc32(body) == checksum:
                return body
        raise self._refusal("is damaged")

    def _resume(self, video: JournalFormat, size: int) -> None:
        file = self._file
        magic, version = _START.unpack(file.read(_START.size).ljust(_START.size, b"\0"))
        if magic == _MAGIC and version > VERSION:
            raise self._refusal(f"has format {version}, from a later version of videoinfer")
        if (magic, version) != (_MAGIC, VERSION):
            raise self._refusal("is damaged")
        if not _START.size < size <= os.fstat(file.fileno()).st_size:
            raise self._refusal("is shorter than at its last checkpoint")
        if (stored := self._parse(self._read(size)[1:], JournalFormat)) != video:
            raise self._refusal(f"holds {stored}, not {video}")
        file.seek(size - _LENGTH.size)
        [length] = _LENGTH.unpack(file.read(_LENGTH.size))
        file.seek(max(0, size - length))
        self.contents = self._parse(self._read(length)[1 : -_LENGTH.size], JournalContents)
        file.seek(file.truncate(size))

    def _parse(self, text: bytes, schema: type[msgspec.Struct]) -> Any:
        try:
            return msgspec.json.decode(text, type=schema)
        except msgspec.DecodeError:
            raise self._refusal("is damaged") from None

    def _refusal(self, problem: str) -> OutputError:
        return OutputError(f"{self._path.name} {problem}. {_ADVICE}")
