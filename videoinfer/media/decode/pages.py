"""The further pictures of an image file, which FFmpeg passes over."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any

import av
from PIL import JpegImagePlugin, MpoImagePlugin, TiffImagePlugin
from PIL.Image import DecompressionBombError

from ...errors import SourceError
from .formats import FrameTooLarge, check_size
from .tracks import unread_notices

JPEG = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
TIFF = b"II*\0", b"MM\0*"
_MOVIE = re.compile(b"ftyp(?:mp4|iso|qt  )")
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101
_MP_ENTRIES = 0xB002
_BAD_DATA = OSError, SyntaxError, ValueError, TypeError, KeyError, struct.error
_PILLOW_ERRORS = *_BAD_DATA, DecompressionBombError, Warning


class BrokenPage(Exception):
    """No further page can be read."""


def refuse_animated_webp(head: bytes) -> None:
    if head[8:16] == b"WEBPVP8X" and int.from_bytes(head[20:21]) & 2:
        raise SourceError("an animated WebP is not read: convert it to APNG, GIF or a video")


def tiff_pages(packets: Iterator[Any]) -> Iterator[Any]:
    """A packet for each page. Pillow makes a TIFF of each, if there are several."""
    for packet in islice(packets, 1):
        if not _has_second_page(memoryview(packet)):
            yield packet
            continue
        try:
            image = TiffImagePlugin.TiffImageFile(io.BytesIO(packet))
            pages = list(_full_pages(image))
        except _PILLOW_ERRORS as error:
            yield packet
            raise BrokenPage(f"its further pages: {error}") from None
        if pages == [0]:
            yield packet
            continue
        for page in pages or [0]:
            yield _page_packet(image, page)


def _has_second_page(data: memoryview) -> bool:
    order = "<" if bytes(data[:2]) == b"II" else ">"
    with suppress(struct.error):
        (directory,) = struct.unpack_from(f"{order}I", data, 4)
        (entries,) = struct.unpack_from(f"{order}H", data, directory)
        return any(struct.unpack_from(f"{order}I", data, directory + 2 + 12 * entries))
    return False


def _full_pages(image: TiffImagePlugin.TiffImageFile) -> Iterator[int]:
    """The numbers of the pages that are not previews or masks."""
    with suppress(EOFError):
        for page in count():
            image.seek(page)
            if not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
                yield page


def _page_packet(image: TiffImagePlugin.TiffImageFile, page: int) -> Any:
    single = io.BytesIO()
    try:
        image.seek(page)
        check_size(image.size)
        # A copy has been turned upright, and has none of the page's tags.
        image.copy().save(single, "TIFF", compression="raw")
    except (*_PILLOW_ERRORS, FrameTooLarge) as error:
        raise BrokenPage(f"page {page + 1}: {error}") from None
    packet = av.Packet(single.getvalue())
    packet.pts = packet.dts = page
    packet.is_keyframe = True
    return packet


def photographs(packets: Iterator[Any], notices: list[str]) -> Iterator[Any]:
    """The first JPEG and any more like it, such as a stereo pair's. `notices` names the rest."""
    first = next(packets, None)
    if first is None:
        return
    yield first
    main, previews, unread = None, 0, []
    has_movie = _has_movie(first)
    for packet in packets:
        if has_movie:
            break  # The rest is the video's data, even where it looks like a JPEG.
        has_movie = _has_movie(packet)
        if not (image := _opened_jpeg(packet)):
            continue
        if not main and (main := _opened_jpeg(first)):
            previews = _previews(first)
        if main and (image.size, image.mode) == (main.size, main.mode):
            yield packet
        elif previews:
            previews -= 1
        else:
            unread.append(f"a further picture ({image.width}x{image.height})")
    notices += unread_notices(unread + ["a film behind the photograph"] * has_movie)


def _has_movie(packet: Any) -> bool:
    view = memoryview(packet)
    return view[-2:] != _JPEG_END and _MOVIE.search(view) is not None


def _opened_jpeg(packet: Any) -> JpegImagePlugin.JpegImageFile | None:
    with suppress(*_PILLOW_ERRORS):
        return JpegImagePlugin.JpegImageFile(io.BytesIO(packet))
    return None


def _previews(packet: Any) -> int:
    """How many of the further pictures the file calls smaller copies of the first."""
    with suppress(*_PILLOW_ERRORS):
        entries = (MpoImagePlugin.MpoImageFile(io.BytesIO(packet)).mpinfo or {})[_MP_ENTRIES]
        return sum("Thumbnail" in entry["Attribute"]["MPType"] for entry in entries)
    return 0
