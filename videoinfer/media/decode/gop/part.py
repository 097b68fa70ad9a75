"""The packets from one entry to the next: the order of their frames, and which to decode."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import av
from av.video.frame import PictureType

from ..hardware.pool import Decoder, HardwareFailure
from .kinds import Kind

MAY_LACK_FRAMES = "it may lack some frames"
_DISORDER = "its timestamps do not give the order of its frames"


class Irregular(Exception):
    """The stream must go through one decoder, packet by packet. The message says why."""


class Undecoded:
    """Keeps the place of a frame that nobody wants. As with a frame, `pts` names its packet."""

    __slots__ = ("pts",)
    # The kind that may be shown ahead of earlier packets.
    pict_type = PictureType.B

    def __init__(self, pts: int) -> None:
        self.pts = pts


class Coded(NamedTuple):
    number: int
    timestamp: Any
    packet: Any
    kind: Kind


class Part:
    """All of it is decoded, unless `narrow` is called.

    Args:
        own: An entry, and what follows it apart from its leading pictures.
        joint: The next entry and its leading pictures, which are shown as the last of this part.

    Attributes:
        shown: In the order of their frames.
        wanted: The numbers of the packets whose frames are to be kept.
    """

    def __init__(self, own: Sequence[Coded], joint: Sequence[Coded]) -> None:
        coded = [*own, *joint[1:]]
        if any(item.packet.is_discard for item in coded):
            raise Irregular("its edit list hides frames")
        if any(item.timestamp is None for item in (*own, *joint)):
            raise Irregular(_DISORDER)
        self.shown = sorted(coded, key=lambda item: item.timestamp)
        if (
            self.shown[0] is not own[0]
            or any(a.timestamp == b.timestamp for a, b in pairwise(self.shown))
            or (len(joint) > 1 and self.shown[-1].timestamp >= joint[0].timestamp)
        ):
            raise Irregular(_DISORDER)
        # A B-frame is shown before one that it refers to.
        last = max(own, key=lambda item: item.timestamp)
        if last.kind is Kind.DISPOSABLE and any(
            a.timestamp > b.timestamp for a, b in pairwise(own)
        ):
            raise Irregular(MAY_LACK_FRAMES)
        self.wanted = {item.number for item in coded}
        # The next entry too: it may make a decoder drop the frames that it still holds.
        self._fed = [*own, *joint]

    def narrow(
        self, takes: Callable[[Coded, Coded], bool], *, reorders: bool, layered: bool
    ) -> None:
        """Want only the entry, and the frames that `takes` after seeing the one before."""
        entry = self.shown[0].number
        # Bookmarks count from keyframes.
        chosen = (b for a, b in pairwise(self.shown) if b.packet.is_keyframe or takes(b, a))
        self.wanted = wanted = {entry, *(item.number for item in chosen)}
        in_order = all(a.number < b.number for a, b in pairwise(self.shown))
        if reorders and in_order and len(wanted) > 1:
            # These may be decoding times, which only decoding all of the frames would show.
            return
        last = max(wanted)
        self._fed = [
            item
            for item in self._fed
            if item.number in wanted
            or (item.number < last and (layered or item.kind is not Kind.DISPOSABLE))
        ]

    def frames(self, decoder: Decoder) -> Iterator[av.VideoFrame | Undecoded]:
        """One for each of `shown`. The decoder must be flushed, and is so again at the end."""
        fed = {item.number for item in self._fed}
        packets = deque([*(item.packet for item in self._fed), None])
        ready = deque[av.VideoFrame]()
        for item in self.shown:
            if item.number not in fed:
                yield Undecoded(item.number)
                continue
            try:
                while packets and not ready:
                    ready.extend(decoder.decode(packets.popleft()))
            except (av.FFmpegError, HardwareFailure) as error:
                raise Irregular(f"a part of it could not be decoded alone ({error})") from None
            if not ready or (frame := ready.popleft()).pts != item.number:
                raise Irregular(_DISORDER)
            if frame.is_corrupt or frame.interlaced_frame:
                raise Irregular("it is damaged" if frame.is_corrupt else "it is interlaced")
            yield frame if item.number in self.wanted else Undecoded(item.number)
        decoder.flush_buffers()
