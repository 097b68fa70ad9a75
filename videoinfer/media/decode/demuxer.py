"""Opens a file, chooses its video track, and numbers that track's packets."""

import errno
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from ...errors import SourceError
from ...sources.discovery import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES
from .mpegts import JoinFollower, Multiplex
from .pages import JPEG, TIFF, BrokenPage, photographs, refuse_animated_webp, tiff_pages
from .resume_point import PacketMark
from .timestamps import Rate
from .tracks import describe, largest, rank, select, unread_notices, video_tracks
from .truncation import EndedFile

# A number, a timestamp and a PyAV packet.
NumberedPacket = tuple[int, int | None, Any]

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
# Recorders put private data into raw streams, and then only the suffix tells the format.
_RAW_BY_SUFFIX = {
    **dict.fromkeys([".264", ".h264"], "h264"),
    **dict.fromkeys([".265", ".h265", ".hevc"], "hevc"),
    **dict.fromkeys([".mjpeg", ".mjpg"], "mjpeg"),
}
_PLAYLISTS = (b"#EXTM3U", b"ffconcat")
# Bare streams have no header or index. All can be entered at any packet, but for two of them FFmpeg
# makes up timestamps, which would differ after a seek.
_SEEKS_BY_BYTE = frozenset({"h264", "hevc", "mpeg", "mpegts"})
_BARE_STREAMS = _SEEKS_BY_BYTE | {"m4v", "mpegvideo"}
_DECODING_TIMES_ONLY = frozenset({"asf", "avi"})
# Demuxers use these system codes for bad data.
_BAD_DATA = frozenset({errno.EDOM, errno.EINVAL, errno.ENOSYS, errno.EPERM, errno.ERANGE})
_TILED_IMAGES = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypavif")
# Profile 5, whose colours only its proprietary metadata gives.
_DOLBY_VISION_ONLY = frozenset({"dvh1", "dvhe"})
_STILL_BYTES = (JPEG, b"\x89PNG", *TIFF, b"BM")


@dataclass(frozen=True)
class TrackChoice:
    """Which video of a file is read, and how.

    Attributes:
        rate: Frames a second, if it states none. Readers set it from their `DecodeOptions`.
        track: A further track's number, counting all of the file's streams from 1.
        largest: The main track is the largest, and goes on in recordings joined under other ids.
            False only to resume from an older checkpoint, made of the stream that FFmpeg prefers.
        alone: Nobody will read further tracks of the same size, so they are named as unread.
    """

    rate: float | None = None
    track: int | None = None
    largest: bool = True
    alone: bool = False


MAIN_TRACK = TrackChoice()
MAIN_TRACK_ALONE = TrackChoice(alone=True)


class Demuxer:
    """One video stream of a file.

    Attributes:
        packets: Each has its number in place of its `pts`, so that a frame names its packet.
            Raises `OSError` or `MemoryError` for a transient fault.
        count: The next packet's number.
        bare: The container says nothing of the video that the codec does not.
        has_decoding_times: Its timestamps are in the order of the packets, not of the frames.
        further_tracks: The numbers of the other tracks that are as large as the largest.
        notices: What else the file has that is not read. More may be found on the way.
    """

    def __init__(self, path: Path, choice: TrackChoice = MAIN_TRACK) -> None:
        self.further_tracks: list[int] = []
        self.notices: list[str] = []
        self._choice = choice
        self._follower: JoinFollower | None = None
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
        head = self._file.read(32)
        if head[4:12] in _TILED_IMAGES or path.suffix.lower() in UNREAD_IMAGE_SUFFIXES:
            raise SourceError("HEIC, AVIF and raw images are not read: convert it to JPEG")
        if head.startswith(_PLAYLISTS):
            raise SourceError("it is a playlist, not a video: name the files that it lists")
        refuse_animated_webp(head)
        # FFmpeg does not know a JPEG that has a video appended, as phones make them.
        known = "jpeg_pipe" if head.startswith(JPEG) else None
        probing = {} if head.startswith(_STILL_BYTES) else _PROBING
        try:
            stream = self._open_as(known, probing)
        except (av.InvalidDataError, SourceError):
            if path.suffix.lower() not in _RAW_BY_SUFFIX:
                raise
            stream = self._open_as(_RAW_BY_SUFFIX[path.suffix.lower()], probing)
        self.stream = stream
        if stream.codec_context.codec_tag in _DOLBY_VISION_ONLY:
            self.notices.append("its colours are wrong: convert it from Dolby Vision to HDR10")
        self.has_decoding_times = self._format in _DECODING_TIMES_ONLY
        self.bare = self._format in _BARE_STREAMS
        # A photograph may have more pictures behind it: a preview, a depth map or a video.
        self._is_photograph = head.startswith(JPEG) and path.suffix.lower() in IMAGE_SUFFIXES
        self.rate = rate = Rate.of(stream, self._choice.rate)
        whole_seconds = (self._container.duration or 0) / 1e6
        seconds = (stream.duration or 0) * rate.tick_seconds or whole_seconds
        self.expected_frames: int = stream.frames or max(0, round(seconds / rate.frame_seconds))
        self.count = 0
        self._last: Any = None
        self._broken_end: str | None = None
        self.packets = self._read()

    def _open_as(self, container: str | None, probing: dict[str, str]) -> av.VideoStream:
        self._container = self._open_container(container, probing)
        self._format = self._container.format.name.partition(",")[0]
        try:
            return self._choose(self._container)
        except BaseException:
            self._container.close()
            raise

    def _open_container(
        self, name: str | None, probing: dict[str, str], start: int = 0
    ) -> InputContainer:
        self._file.seek(0)
        options = {"fd": str(self._file.fileno()), "skip_initial_bytes": str(start), **_OPTIONS}
        container: InputContainer = av.open(
            "fd:", "r", name, options=probing, container_options=options, **OPEN_ARGUMENTS
        )
        return container

    def open_at(self, start: int) -> InputContainer:
        """Open the file again from that byte on. Earlier containers lose their place in it."""
        return self._open_container(self._format, _PROBING, start)

    def find_joins(self, stopped: Callable[[], bool]) -> list[int]:
        """The bytes at which its video goes on under other ids. This may use up the packets."""
        if not self._follower:
            return []
        any(stopped() for _ in self.packets)
        return self._follower.joins

    def _choose(self, container: InputContainer) -> av.VideoStream:
        choice, tracks, multiplex = self._choice, video_tracks(container), None
        if self._format in ("mpegts", "mpeg"):
            multiplex = Multiplex(self._file.fileno(), is_transport=self._format == "mpegts")
            if len(tracks) > 1:
                tracks = video_tracks(container, multiplex.first_streams(0))
        main = largest(tracks)
        if choice.track is not None:
            own = next((track for track in tracks if track.index + 1 == choice.track), None)
            if own is None:
                raise SourceError(f"its file has no video track {choice.track}")
            stream = select(container, own)
        else:
            stream = select(container, main if choice.largest else container.streams.best("video"))
            others = [track for track in tracks if track.index != stream.index]
            peers = [t for t in others if main and rank(t) == rank(main) and not choice.alone]
            self.further_tracks = [track.index + 1 for track in peers]
            self.notices += unread_notices(describe(t) for t in others if t not in peers)
        if multiplex:
            self._follower = JoinFollower(
                multiplex,
                container,
                stream,
                {track.id for track in (stream, *tracks)},
                self.open_at,
                self.notices,
                follows=choice.track is None,
                only_at_end=not choice.largest,
            )
        return stream

    def _unnumbered(self) -> Iterator[Any]:
        if self._follower:
            return self._follower.packets()
        # As `tracks.demux`, but without a Python generator to resume for each packet.
        packets = filter(attrgetter("size"), self._container.demux(self.stream))
        if self._is_photograph:
            return photographs(packets, self.notices)
        return tiff_pages(packets) if self._format == "tiff_pipe" else packets

    def _read(self) -> Generator[NumberedPacket, None, None]:
        decoding_times = self.has_decoding_times
        try:
            for packet in self._unnumbered():
                timestamp = packet.dts if decoding_times else packet.pts
                packet.pts = number = self.count
                self.count, self._last = number + 1, packet
                yield number, timestamp, packet
        except IndexError:
            pass  # At the end of a file, PyAV trips over streams that appeared on the way.
        except BrokenPage as error:
            self._broken_end = str(error)
        except av.FFmpegError as error:
            if self._is_transient(error):
                raise
            self._broken_end = error.strerror
        if os.fstat(self._file.fileno()).st_size < self._size:
            raise SourceError("it shrank while it was being read")

    def _is_transient(self, error: av.FFmpegError) -> bool:
        if error.errno == errno.EIO:
            # Demuxers also say this on running out of file. FFmpeg shares our offset in it.
            return self._file.tell() < self._size
        return error.errno in errno.errorcode and error.errno not in _BAD_DATA

    def index_starts_at_keyframe(self) -> bool:
        """False too for an index that calls every entry a keyframe, and so says nothing."""
        index = self.stream.index_entries
        return len(index) > 1 and index[0].is_keyframe and not index[1].is_keyframe

    @property
    def skipped_part(self) -> str | None:
        """Why a part of the video has been passed over, if one has."""
        return self._follower.fault if self._follower else None

    def fault(self) -> str | None:
        """After the last packet: any sign that the file is truncated or damaged."""
        if self._last is not None:
            with open(self._file.fileno(), "rb", closefd=False) as file:
                ended = EndedFile(file, self._size, self.stream, self._last)
                if fault := ended.fault(self._format):
                    return fault
        return self._broken_end and f"it cannot be read to its end ({self._broken_end})"

    def find(self, mark: PacketMark, *, seek: bool) -> Generator[None, None, NumberedPacket | None]:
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
        """Move to the packet or a little before, if there is a quick way. `count` is then off."""
        index, by_byte = self.stream.index_entries, self._format in _SEEKS_BY_BYTE
        by_time = not self.bare and len(index) and mark.timestamp is not None
        if mark.position is None or not (by_byte or by_time):
            return False
        self.packets.close()
        self.packets = self._read()
        try:
            if self._follower:
                self._follower.seek(mark.position)
            elif by_byte:
                self._container.seek(mark.position, unsupported_byte_offset=True)
            else:
                # Matroska loads its index at the first seek. Past the end of an index, FFmpeg
                # would read on in one long call.
                self._container.seek(index[-1].timestamp, stream=self.stream)
                timestamp = min(mark.timestamp or 0, index[-1].timestamp)
                self._container.seek(timestamp, stream=self.stream)
        except av.FFmpegError:
            self.packets.close()
        return True

    def close(self) -> None:
        self.packets.close()
        if self._follower:
            self._follower.close()
            self._follower = None
        self._container.close()
        self._file.close()
