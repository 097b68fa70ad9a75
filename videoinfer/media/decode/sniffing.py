"""Guesses which files can share a decoder, from a few of their bytes.

No demuxer or codec sees them, so it is cheap, and safe in a job's coordinator. A wrong guess costs
only time.
"""

import os
import re
from collections.abc import Hashable
from pathlib import Path

from ...sources.discovery import IMAGE_SUFFIXES
from . import matroska
from .nal import HEVC_SPS, parameter_sets_among, parse_extradata

_HEAD_BYTES, _MAX_INDEX_BYTES, _MAX_BOXES = 2**14, 2**18, 8
# From the handler of an MP4's video track to its sample entry's codec, width and height.
_MP4_ENTRY = re.compile(b"hdlr.{8}vide.{0,400}?stsd.{12}(.{4}).{24}(.{4})", re.DOTALL)
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
# The start of an SPS of H.264 or HEVC, as far as its size, in a stream with start codes.
_SPS = re.compile(b"\0\0\1([\x27\x47\x67].{9}|\x42\x01.{24})", re.DOTALL)


def sniff_format(path: Path) -> Hashable:
    """Equal for files of the same codec and size, and in HEVC the same SPS. None if unknown."""
    try:
        # Opening a pipe would wait for ever.
        if path.suffix.lower() in IMAGE_SUFFIXES or not path.is_file():
            return None
        with path.open("rb", buffering=0) as file:
            head = file.read(_HEAD_BYTES)
            if head[4:8] in _FIRST_BOXES:
                return _mp4(_mp4_index(file.fileno()))
        if head.startswith(matroska.MAGIC):
            return _matroska(head)
        found = _SPS.search(head)
        return found and found[1]
    except (OSError, LookupError, ValueError, OverflowError):
        return None


def _mp4_index(descriptor: int) -> bytes:
    at = 0
    for _ in range(_MAX_BOXES):
        box = os.pread(descriptor, 16, at)
        if box[4:8] == b"moov":
            return os.pread(descriptor, min(int.from_bytes(box[:4]), _MAX_INDEX_BYTES), at)
        size = int.from_bytes(box[:4])
        at += int.from_bytes(box[8:]) if size == 1 else size
    return b""


def _mp4(index: bytes) -> Hashable:
    if not (entry := _MP4_ENTRY.search(index)):
        return None
    if entry[1] not in (b"hvc1", b"hev1"):
        return entry.groups()
    return entry[2], *_hevc_sequence(index[index.index(b"hvcC", entry.end()) + 4 :])


def _matroska(head: bytes) -> Hashable:
    segment = matroska.elements(dict(matroska.elements(head))[matroska.SEGMENT])
    tracks = next((inner for name, inner in segment if name == matroska.TRACKS), b"")
    for name, inner in matroska.elements(tracks):
        track = dict(matroska.elements(inner)) if name == matroska.TRACK_ENTRY else {}
        if matroska.VIDEO in track:
            video, codec = dict(matroska.elements(track[matroska.VIDEO])), track[matroska.CODEC_ID]
            sequence = _hevc_sequence(track[matroska.CODEC_PRIVATE]) if b"HEVC" in codec else []
            return codec, video[matroska.PIXEL_WIDTH], video[matroska.PIXEL_HEIGHT], *sequence
    return None


def _hevc_sequence(extradata: bytes) -> list[bytes]:
    units = parse_extradata(extradata, is_hevc=True)[1]
    return parameter_sets_among(units, "hevc").get(HEVC_SPS, [])
