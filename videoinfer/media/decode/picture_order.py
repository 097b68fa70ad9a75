"""Chooses how a codec's pictures are numbered, and numbers those of MPEG-1 and MPEG-2."""

import re
from typing import Any

from av.video.codeccontext import VideoCodecContext

from .nal import H264Order, HevcOrder, PictureOrder, unwrapped

MISSING = "some of its frames are missing"
_next_mpeg_header = re.compile(b"\0\0\1[\0\xb8]").search


class MpegOrder(PictureOrder):
    """Numbers the pictures of MPEG-1 and MPEG-2, which count from each GOP's header."""

    def __init__(self) -> None:
        super().__init__()
        self._group_start = self._previous = 0
        self._ends_in_b_frame = False

    def note(self, number: int, packet: Any) -> None:
        view, is_closed = memoryview(packet), None
        found = _next_mpeg_header(view)
        if found and view[found.end() - 1]:
            is_closed = bool(int.from_bytes(view[found.end() : found.end() + 4]) & 0x60)
            found = _next_mpeg_header(view, found.end())
        if not found:
            return
        head = int.from_bytes(view[found.end() : found.end() + 2])
        count, is_b_frame = head >> 6, head >> 3 & 7 == 3
        if is_closed is not None and self._sequence and self._ends_in_b_frame:
            # The picture that it refers to is missing.
            self.breaks.append(number)
            self.missing[self._sequence] += 1
            self._highest += 1
        if is_closed or not self._sequence:
            self._group_start = 0
            self._begin(number, count)
        elif is_closed is not None:
            self._group_start = self._highest + 1 - self._base
            self.open_keyframes.append(number)
        else:
            count = unwrapped(count, self._previous, 10)
            if not self._follows(self._group_start + count):
                self._group_start, count = 0, count & 1023
                if packet.is_keyframe:
                    self._begin(number, count)
                else:
                    # The hole of a keyframe that B-frames lead is within its own group.
                    self._lose_start(number, count, int(not is_b_frame))
        if self._base + self._group_start + count >= self._highest:
            self._ends_in_b_frame = is_b_frame
            if is_b_frame:
                self.breaks.append(number)  # The later picture that it refers to is missing.
        self._previous, self.has_disposable = count, True
        self._put(number, packet, self._group_start + count)


def picture_order(context: VideoCodecContext) -> PictureOrder:
    codec = context.codec.canonical_name
    if codec in ("h264", "hevc"):
        return (H264Order if codec == "h264" else HevcOrder)(context.extradata)
    return MpegOrder() if codec in ("mpeg1video", "mpeg2video") else PictureOrder()
