"""Geometry that PyAV cannot write, put into the headers of MP4 and Matroska files."""

import struct

MATROSKA_IDS = {
    "crop_bottom": 0x54AA,
    "crop_top": 0x54BB,
    "crop_left": 0x54CC,
    "crop_right": 0x54DD,
    "display_width": 0x54B0,
    "display_height": 0x54BA,
}
# For the muxer, so that nothing in the file depends on the length of its header.
STREAMED_MATROSKA = {"live": "1", "write_crc32": "0"}
_TRACKS, _TRACK, _VIDEO, _SEGMENT = 0x1654AE6B, 0xAE, 0xE0, 0x18538067
_DISPLAY_UNIT = 0x54B2


def box(kind, *numbers):
    return struct.pack(f">i4s{len(numbers)}i", 8 + 4 * len(numbers), kind, *numbers)


def clean_aperture(size, crop):
    """The `clap` box that cuts so much from the left, top, right and bottom."""
    (width, height), (left, top, right, bottom) = size, crop
    sides = width - left - right, 1, height - top - bottom, 1
    return box(b"clap", *sides, left - right, 2, top - bottom, 2)


def edit_mp4(path, boxes=b"", track_size=None):
    """Add boxes to the sample description of a file of one track whose index comes last."""
    data = bytearray(path.read_bytes())
    index = data.rindex(b"moov")
    if track_size:
        at = data.index(b"tkhd", index) + 80
        data[at : at + 8] = struct.pack(">2i", *(side << 16 for side in track_size))
    parents = b"moov trak mdia minf stbl stsd".split()
    starts = [data.index(kind, index) - 4 for kind in parents]
    starts.append(starts[-1] + 16)
    # The sample entry's own fields take 86 bytes.
    data[starts[-1] + 86 : starts[-1] + 86] = boxes
    for at in starts:
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + len(boxes)).to_bytes(4)
    path.write_bytes(data)
    return path


def element(name, content):
    return (
        name.to_bytes((name.bit_length() + 7) // 8) + (1 << 56 | len(content)).to_bytes(8) + content
    )


def projection_roll(degrees):
    return element(0x7670, element(0x7671, b"\0") + element(0x7675, struct.pack(">d", degrees)))


def edit_matroska(path, elements=b"", **numbers):
    """Add to the Video element of a file that was written with `STREAMED_MATROSKA`."""
    elements += b"".join(element(MATROSKA_IDS[key], n.to_bytes(4)) for key, n in numbers.items())

    def edited(data):
        at, result = 0, b""
        while at < len(data):
            size_at = at + 9 - data[at].bit_length()
            start = size_at + 9 - data[size_at].bit_length()
            name = int.from_bytes(data[at:size_at])
            end = start + int.from_bytes(data[size_at:start]) % (1 << 7 * (start - size_at))
            if name == _SEGMENT:
                return result + data[at:start] + edited(data[start:])
            if name in (_TRACKS, _TRACK, _VIDEO):
                result += element(name, edited(data[start:end]) + elements * (name == _VIDEO))
            elif name != _DISPLAY_UNIT:
                result += data[at:end]
            at = end
        return result

    path.write_bytes(edited(path.read_bytes()))
    return path
