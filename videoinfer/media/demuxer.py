"""An open file as a run of numbered video packets."""

from __future__ import annotations

import errno
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard

from ..errors import SourceError
from .bookmark import PacketMark
from .scan import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES
from .truncation import is_cut_short

# A number, a timestamp and a PyAV packet.
Numbered = tuple[int, int | None, Any]

# PyAV 18 refuses a file whose title is not UTF-8; 19 does not, and has dropped the argument.
OPEN_ARGUMENTS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
)
_OPTIONS = {
    # FFmpeg gets a descriptor and no name, so it judges by content and can open nothing else.
    "protocol_whitelist": "fd",
    # Its repairs invent timestamps out of order, and take a clock's reset for a wrap, a day later.
    "fflags": "-genpts",
    "correct_ts_overflow": "0",
}
# FFmpeg decodes a few frames on opening a video, before its size can be checked.
_PROBING = {"max_pixels": str(8192 * 8192)}
# Recorders put private data into raw streams, which then have only their name to be known by.
_RAW_BY_SUFFIX = {
    **dict.fromkeys([".264", ".h264"], "h264"),
    **dict.fromkeys([".265", ".h265", ".hevc"], "hevc"),
    **dict.fromkeys([".mjpeg", ".mjpg"], "mjpeg"),
}
_PLAYLISTS = (b"#EXTM3U", b"ffconcat")
# These have no header or index. All can be entered at any packet, but for two of them FFmpeg makes
# up timestamps, which would then differ.
_SEEKS_BY_BYTE = frozenset({"h264", "hevc", "mpeg", "mpegts"})
_BARE_STREAMS = _SEEKS_BY_BYTE | {"m4v", "mpegvideo"}
_DECODING_TIMES_ONLY = frozenset({"asf", "avi"})
# Demuxers use these system codes for bad data.
_BAD_DATA = frozenset({errno.EDOM, errno.EINVAL, errno.ENOSYS, errno.EPERM, errno.ERANGE})
_JPEG = b"\xff\xd8\xff"
_TILED_IMAGES = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypavif")
_STILL_BYTES = (_JPEG, b"\x89PNG", b"II*\0", b"MM\0*", b"BM")


def video_stream(container: InputContainer) -> av.VideoStream:
    """The main video. The demuxer is told to fetch nothing else."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise SourceError("it has no video that FFmpeg can decode")
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all
    return stream


class Demuxer:
    """The main video stream of a file.

    Attributes:
        packets: Each has its number in place of its `pts`, so that a frame names its packet.
            Raises `OSError` or `MemoryError` for a cause that may pass.
        count: The next packet's number.
        bare: The container says nothing of the video that the codec does not.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise SourceError("it is not a regular file" if path.exists() else "no such file")
        self._file = path.open("rb", buffering=0)
        try:
            self._open(path)
        except BaseException:
            self._file.close()
            raise

    def _open(self, path: Path) -> None:
        self._size = os.fstat(self._file.fileno()).st_size
        head = self._file.read(12)
        if head[4:] in _TILED_IMAGES or path.suffix.lower() in UNREAD_IMAGE_SUFFIXES:
            raise SourceError("HEIC, AVIF and raw images are not read: convert it to JPEG")
        if head.startswith(_PLAYLISTS):
            raise SourceError("it is a playlist, not a video: name the files that it lists")
        # FFmpeg does not know a JPEG that has a film behind it, as phones make them.
        known = "jpeg_pipe" if head.startswith(_JPEG) else None
        probing = {} if head.startswith(_STILL_BYTES) else _PROBING
        try:
            stream = self._open_as(known, probing)
        except (av.InvalidDataError, SourceError):
            if path.suffix.lower() not in _RAW_BY_SUFFIX:
                raise
            stream = self._open_as(_RAW_BY_SUFFIX[path.suffix.lower()], probing)
        self.stream = stream
        self._format = self._container.format.name.partition(",")[0]
        self.bare = self._format in _BARE_STREAMS
        # A photograph may have more pictures behind it: a preview, a depth map or a film.
        self._one_packet = head.startswith(_JPEG) and path.suffix.lower() in IMAGE_SUFFIXES
        self.tick_seconds = float(stream.time_base or 0)
        self.frame_seconds = 1 / float(stream.guessed_rate or 25)
        seconds = (stream.duration or 0) * self.tick_seconds or (
            self._container.duration or 0
        ) / 1e6
        self.expected_frames: int = stream.frames or max(0, round(seconds / self.frame_seconds))
        self.count = 0
        self._last: Any = None
        self._broken_end: str | None = None
        self.packets = self._read()

    def _open_as(self, container: str | None, probing: dict[str, str]) -> av.VideoStream:
        self._file.seek(0)
        options = {"fd": str(self._file.fileno()), **_OPTIONS}
        self._container = av.open(
            "fd:", "r", container, options=probing, container_options=options, **OPEN_ARGUMENTS
        )
        try:
            return video_stream(self._container)
        except SourceError:
            self._container.close()
            raise

    def _read(self) -> Generator[Numbered, None, None]:
        decoding_times = self._format in _DECODING_TIMES_ONLY
        try:
            for packet in self._container.demux(self.stream):
                # An empty packet would end the decoding; some files mark a repeated frame with one.
                if packet.size:
                    timestamp = packet.dts if decoding_times else packet.pts
                    packet.pts = number = self.count
                    self.count, self._last = number + 1, packet
                    yield number, timestamp, packet
                    if self._one_packet:
                        break
        except IndexError:
            pass  # At the end of a file, PyAV trips over streams that appeared on the way.
        except av.FFmpegError as error:
            if self._may_pass(error):
                raise
            self._broken_end = error.strerror
        if os.fstat(self._file.fileno()).st_size < self._size:
            raise SourceError("it shrank while it was being read")

    def _may_pass(self, error: av.FFmpegError) -> bool:
        if error.errno == errno.EIO:
            # Demuxers also say this on running out of file. FFmpeg shares our offset in it.
            return self._file.tell() < self._size
        return error.errno in errno.errorcode and error.errno not in _BAD_DATA

    def index_starts_at_keyframe(self) -> bool:
        """False too for an index that marks every entry, and so says nothing."""
        index = self.stream.index_entries
        return len(index) > 1 and index[0].is_keyframe and not index[1].is_keyframe

    def fault(self) -> str | None:
        """After the last packet: why there should have been more."""
        with open(self._file.fileno(), "rb", closefd=False) as file:
            if is_cut_short(self._format, file, self._size, self.stream, self._last):
                return "it is cut short"
        return self._broken_end and f"it cannot be read to its end ({self._broken_end})"

    def find(self, mark: PacketMark, *, seek: bool) -> Generator[None, None, Numbered | None]:
        """Go forward to that packet, in short steps. None if it is not where it should be."""
        position = mark.position if seek and self._seek(mark) else None
        for number, timestamp, packet in self.packets:
            found = PacketMark(number, packet.pos, packet.size, timestamp)
            if position is not None:
                if (packet.pos or 0) > position:
                    break
                found = PacketMark(mark.number, packet.pos, packet.size, timestamp)
            if found == mark:
                packet.pts, self.count = mark.number, mark.number + 1
                return mark.number, timestamp, packet
            if position is None and number >= mark.number:
                break
            yield
        return None

    def _seek(self, mark: PacketMark) -> bool:
        """Move to the packet or a little before it, if there is a quick way. This loses count."""
        index, by_byte = self.stream.index_entries, self._format in _SEEKS_BY_BYTE
        by_time = not self.bare and len(index) and mark.timestamp is not None
        if mark.position is None or not (by_byte or by_time):
            return False
        self.packets.close()
        self.packets = self._read()
        try:
            if by_byte:
                self._container.seek(mark.position, unsupported_byte_offset=True)
            else:
                # Matroska loads its index at the first seek. Past the end of an index, FFmpeg
                # would read on in one long call.
                self._container.seek(index[-1].timestamp, stream=self.stream)
                self._container.seek(
                    min(mark.timestamp or 0, index[-1].timestamp), stream=self.stream
                )
        except av.FFmpegError:
            self.packets.close()
        return True

    def close(self) -> None:
        self.packets.close()
        self._container.close()
        self._file.close()
