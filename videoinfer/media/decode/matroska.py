"""Matroska's elements, for the few things that PyAV does not show."""

from collections.abc import Iterator

MAGIC = b"\x1a\x45\xdf\xa3"
SEGMENT, CLUSTER, TRACKS, TRACK_ENTRY, VIDEO = 0x18538067, 0x1F43B675, 0x1654AE6B, 0xAE, 0xE0
CODEC_ID, CODEC_PRIVATE, PIXEL_WIDTH, PIXEL_HEIGHT = 0x86, 0x63A2, 0xB0, 0xBA
# PixelCropLeft, Top, Right and Bottom.
PIXEL_CROP = 0x54CC, 0x54BB, 0x54DD, 0x54AA


def elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The id and content of each EBML element."""
    end = 0
    while end < len(data):
        size_at = end + 9 - data[end].bit_length()
        start = size_at + 9 - data[size_at].bit_length()
        name = int.from_bytes(data[end:size_at])
        end = start + int.from_bytes(data[size_at:start]) % (1 << 7 * (start - size_at))
        yield name, data[start:end]


def element_lengths(head: bytes) -> tuple[int, int | None] | None:
    """The length of an element's header, and of its content if stated. None if it is no element."""
    name_bytes = 9 - head[0].bit_length()
    if name_bytes > 4 or not head[name_bytes]:
        return None
    size_bytes = 9 - head[name_bytes].bit_length()
    unknown = (1 << 7 * size_bytes) - 1
    size = int.from_bytes(head[name_bytes : name_bytes + size_bytes]) & unknown
    return name_bytes + size_bytes, None if size == unknown else size
