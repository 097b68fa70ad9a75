"""Compares the packets and pictures of two files, to tell whether one continues the other."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from ...errors import SourceError
from ...sources.clock import TOLERANCE_SECONDS
from ...sources.discovery import is_still
from ...sources.series import time_in
from .demuxer import Demuxer
from .file_headers import stated_length
from .formats import check_size

_BAD_INPUT = av.FFmpegError, MemoryError, OSError, SourceError, IndexError, StopIteration
# Pictures are compared in grey, at this many pixels a side.
_GRID = 32
# At most so many packets are decoded in search of a file's first or last pictures.
_MAX_PACKETS = 600
# In grey levels. A picture with less is blank, and blank ones match even in unrelated videos.
_MIN_CONTRAST = 0.5
# The share of a picture's contrast by which half of it may differ from another of the same view.
_SAME_VIEW = 0.3
# A match differs `_CLOSER` times less than other pictures do. Compression alone may add `_NOISE`.
_CLOSER, _NOISE = 3, 0.5

_Grey = NDArray[np.float32]


def repeated_packets(before: Path, after: Path) -> float | None:
    """The seconds of overlap, if `after` begins with the very packets that `before` ends with."""
    with suppress(*_BAD_INPUT):
        with closing(Demuxer(after)) as demuxer:
            shown = (packet for *_, packet in demuxer.packets if packet.is_keyframe)
            if (keyframe := next(shown)).is_discard:
                return None
            size, content = keyframe.size, bytes(keyframe)
        with closing(Demuxer(before)) as demuxer:
            rate = demuxer.rate
            found = [
                n for n, _, own in demuxer.packets if own.size == size and bytes(own) == content
            ]
            # A still scene may have identical keyframes, and a copy of a whole file is no overlap.
            if len(found) == 1 and found[0]:
                return (demuxer.count - found[0]) * rate.frame_seconds
    return None


def repeated_pictures(before: Path, after: Path, limit: int) -> int | None:
    """The frames of overlap, up to `limit`, by the pictures. None too if nothing moves in them."""
    with suppress(*_BAD_INPUT):
        first = _first_picture(after)
        changes = [_difference(first, own) for own in reversed(_last_pictures(before, limit))]
        if _CLOSER * min(changes, default=0) + _NOISE < changes[0]:
            return 1 + changes.index(min(changes))
    return None


def looks_split(paths: Sequence[Path]) -> bool:
    """Whether one begins where another ends: by the times in their names, or by their pictures."""
    if any(_times_adjoin(one, other) for one, other in pairwise(paths)):
        return True
    with suppress(*_BAD_INPUT):
        following = _first_picture(paths[0])
        for one, other in pairwise(paths):
            first, following = following, _first_picture(other)
            contrast, change = following.std(), _difference(first, following)
            if np.median(np.abs(first - following)) > _SAME_VIEW * contrast + 1:
                return False
            # Copies of one file do not differ at all.
            if not change or contrast < _MIN_CONTRAST:
                continue
            if (
                is_still(one)
                or _difference(_last_pictures(one, 1)[0], following) < change / _CLOSER
            ):
                return True
    return False


def _times_adjoin(one: Path, other: Path) -> bool:
    with suppress(ValueError):
        digits = (re.sub("[^0-9]", "", time_in(path.stem) or "") for path in (one, other))
        start, end = (datetime.strptime(own.ljust(14, "0"), "%Y%m%d%H%M%S") for own in digits)
        if start < end and (length := stated_length(one)):
            return abs((end - start).total_seconds() - length) <= TOLERANCE_SECONDS
    return False


def _difference(one: _Grey, other: _Grey) -> float:
    """The mean squared difference, so that what has moved outweighs the noise."""
    return float(np.square(one - other).mean())


def _first_picture(path: Path) -> _Grey:
    with closing(Demuxer(path)) as demuxer:
        packets = (packet for *_, packet in islice(demuxer.packets, _MAX_PACKETS))
        return next(_pictures(demuxer, packets))


def _last_pictures(path: Path, count: int) -> list[_Grey]:
    """The file's last `count` pictures, or fewer if their keyframe is too far back."""
    with closing(Demuxer(path)) as demuxer:
        tail = deque((packet for *_, packet in demuxer.packets), _MAX_PACKETS)
        keyframes = [at for at, packet in enumerate(tail) if packet.is_keyframe] or [len(tail)]
        start = max((at for at in keyframes if at <= len(tail) - count), default=keyframes[0])
        return list(_pictures(demuxer, islice(tail, start, None)))[-count:]


def _pictures(demuxer: Demuxer, packets: Iterable[Any]) -> Iterator[_Grey]:
    """The packets' frames, scaled down to grey thumbnails."""
    decoder = demuxer.stream.codec_context
    check_size((decoder.width, decoder.height))
    for packet in chain(packets, [None]):
        for frame in decoder.decode(packet):
            small = frame.reformat(_GRID, _GRID, "gray", interpolation="AREA")
            yield small.to_ndarray().astype(np.float32)
