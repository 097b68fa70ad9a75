"""Whether a file's own structure says that it should be longer, or that another follows it.

FFmpeg mostly ends such a file without a word. Durations are no evidence, since audio may outlast
the video, and nor is a size that a live recorder never came back to fill in.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import av

from . import matroska

_HEAD_BYTES = 4096
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_FLV_FILE_SIZE = b"\0\x08filesize\0"
_JPEG_START_OF_SCAN, _JPEG_END = 0xDA, b"\xff\xd9"


@dataclass(frozen=True)
class EndedFile:
    """A file whose stream has been read to its end."""

    file: BinaryIO
    size: int
    stream: av.VideoStream
    last_packet: Any

    def fault(self, container: str) -> str | None:
        """Any sign of truncation. `container` is FFmpeg's first name for its format."""
        if start := self._joined_file_start(container):
            return f"another file is joined on at byte {start:,}, and is not read: cut it there"
        is_cut_short = _CHECKS.get(container)
        return "it is cut short" if is_cut_short and is_cut_short(self) else None

    def _joined_file_start(self, container: str) -> int | None:
        """Where a second file begins that FFmpeg has not read, as after `cat a.mp4 b.mp4`."""
        last = self.last_packet.pos
        if last is not None and container == "mov":
            boxes = self.chain(0, _mp4_box)
            return next((at for at, head, _ in boxes if at > last and head[4:8] == b"ftyp"), None)
        if last is not None and container == "flv":
            tags = self.chain(last, _flv_tag)
            return next((at for at, head, _ in tags if head[:3] == b"FLV"), None)
        return None

    def read(self, position: int, count: int) -> bytes:
        self.file.seek(position)
        return self.file.read(count)

    def chain(
        self, position: int, length: Callable[[bytes], int | None]
    ) -> Iterator[tuple[int, bytes, int | None]]:
        """The place, first bytes and length of each of a chain of elements, and of what ends it.

        `length` gives None for what is no element.
        """
        step: int | None = 1
        while step and position < self.size:
            # A header that is itself cut short then claims more than there is.
            head = self.read(position, 16).ljust(16, b"\1")
            yield position, head, (step := length(head))
            position += step or 0

    def overruns(self, position: int | None, length: Callable[[bytes], int | None]) -> bool:
        """Whether the chain that starts there ends past the end of the file."""
        if position is None:
            return False
        ends = (at + (step or 0) for at, _, step in self.chain(position, length))
        return max(ends, default=position) > self.size


def _mp4_box(head: bytes) -> int | None:
    length = int.from_bytes(head[:4])
    length = int.from_bytes(head[8:]) if length == 1 else length
    return length if length >= 8 else None


def _mp4(file: EndedFile) -> bool:
    index = file.stream.index_entries
    if len(index) and index[-1].pos + index[-1].size > file.size:
        return True
    # The index of a fragmented file covers only the fragments that are there.
    fragmented = False
    for position, head, length in file.chain(0, _mp4_box):
        if position + 8 > file.size:
            return fragmented
        kind = head[4:8]
        fragmented |= kind == b"moof"
        if not length:
            return False
        if position + length > file.size:
            return fragmented and kind in (b"moof", b"mdat")
        if kind == b"sidx":
            box = file.read(position, min(length, 1 << 20))
            starts = range(32 if box[8:9] == b"\0" else 40, len(box), 12)
            promised = sum(int.from_bytes(box[at : at + 4]) & 0x7FFFFFFF for at in starts)
            if position + length + promised > file.size:
                return True
    return False


def _matroska(file: EndedFile) -> bool:
    def length(head: bytes) -> int | None:
        element = matroska.element_lengths(head)
        return element and element[0] + (element[1] or 0)

    start = file.read(0, _HEAD_BYTES).find(matroska.SEGMENT.to_bytes(4))
    segment = matroska.element_lengths(file.read(start, 16).ljust(16)) if start >= 0 else None
    if segment and segment[1]:
        return start + segment[0] + segment[1] > file.size
    index = file.stream.index_entries
    cluster = index[-1].pos if len(index) else 0
    return file.read(cluster, 4) == matroska.CLUSTER.to_bytes(4) and file.overruns(cluster, length)


def _avi(file: EndedFile) -> bool:
    def chunk(head: bytes) -> int | None:
        if head[:4] in (b"RIFF", b"LIST"):
            return 12
        size = int.from_bytes(head[4:8], "little")
        return 8 + size + size % 2 if head[:2].isalnum() else None

    def riff(head: bytes) -> int | None:
        size = int.from_bytes(head[4:8], "little")
        return 8 + size if head[:4] == b"RIFF" and 0 < size < 0x7FFFFFFF else None

    position = file.last_packet.pos
    return file.overruns(0, riff) or file.overruns(position and position - 8, chunk)


def _flv_tag(head: bytes) -> int | None:
    return 15 + int.from_bytes(head[1:4]) if head[0] in (8, 9, 18) else None


def _flv(file: EndedFile) -> bool:
    stated = file.read(0, _HEAD_BYTES).partition(_FLV_FILE_SIZE)[2][:8]
    if len(stated) == 8 and struct.unpack(">d", stated)[0] > file.size:
        return True
    return file.overruns(file.last_packet.pos, _flv_tag)


def _asf(file: EndedFile) -> bool:
    properties = file.read(0, _HEAD_BYTES).partition(_ASF_FILE_PROPERTIES)[2]
    if len(properties) < 73 or properties[72] & 1:  # A broadcast, whose size means nothing.
        return False
    return int.from_bytes(properties[24:32], "little") > file.size


def _transport_stream(file: EndedFile) -> bool:
    tail = file.read(max(0, file.size - 1024), 1024)[::-1]
    for stride, whole in ((188, 188), (192, 188), (204, 204)):
        lengths = [n + 1 for n in range(stride) if tail[n::stride][:4] == b"GGGG"]
        if lengths:
            return whole not in lengths
    return False


def _jpeg(file: EndedFile) -> bool:
    picture = bytes(file.last_packet)
    # The headers are stepped over, since they may hold a whole thumbnail.
    position = 2
    while picture[position : position + 1] == b"\xff" and position + 4 <= len(picture):
        if picture[position + 1] == _JPEG_START_OF_SCAN:
            break
        position += 2 + int.from_bytes(picture[position + 2 : position + 4])
    return picture.find(_JPEG_END, position) < 0


def _ivf(file: EndedFile) -> bool:
    def frame(head: bytes) -> int | None:
        size = int.from_bytes(head[:4], "little")
        return size and 12 + size

    return file.overruns(file.last_packet.pos, frame)


_CHECKS = {
    "asf": _asf,
    "avi": _avi,
    "flv": _flv,
    "ivf": _ivf,
    "jpeg_pipe": _jpeg,
    "matroska": _matroska,
    "mov": _mp4,
    "mpegts": _transport_stream,
}
