"""What two files themselves show of whether the second goes on from the first."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import datetime
from itertools import islice, pairwise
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

_BAD_INPUT = av.FFmpegError, MemoryError, OSError, SourceError
_GRID = 32
# No more is decoded in search of a file's first or last picture.
_MAX_PACKETS = 600
# Of grey levels. A picture with less is blank, and blank follows blank in unrelated films.
_MIN_CONTRAST = 0.5
# The share of a picture's contrast by which half of it may differ from another of the same view.
_SAME_VIEW = 0.3

_Grey = NDArray[np.float32]


def repeated_seconds(before: Path, after: Path) -> float | None:
    """How much of the first's end the second begins with, if a recorder wrote it to both."""
    with suppress(*_BAD_INPUT, StopIteration):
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
            # A still scene may have like keyframes, and a copy is no overlap.
            if len(found) == 1 and found[0]:
                return (demuxer.count - found[0]) * rate.frame_seconds
    return None


def looks_split(paths: Sequence[Path]) -> bool:
    """Whether one begins where another ends: by the times in their names, or by their pictures."""
    if any(_times_adjoin(one, other) for one, other in pairwise(paths)):
        return True
    with suppress(*_BAD_INPUT, IndexError):
        following = _picture(paths[0], last=False)
        for one, other in pairwise(paths):
            first, following = following, _picture(other, last=False)
            contrast, change = following.std(), _difference(first, following)
            if np.median(np.abs(first - following)) > _SAME_VIEW * contrast + 1:
                return False
            # Copies of one file do not differ at all.
            if not change or contrast < _MIN_CONTRAST:
                continue
            if is_still(one) or _difference(_picture(one, last=True), following) < change / 3:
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
    """Squared, so that what has moved outweighs the noise."""
    return float(np.square(one - other).mean())


def _picture(path: Path, *, last: bool) -> _Grey:
    """Its first or last frame, small and grey."""
    with closing(Demuxer(path)) as demuxer:
        stream, latest = demuxer.stream, list[av.VideoFrame]()
        decoder = stream.codec_context
        check_size((decoder.width, decoder.height), 1)
        packets: Any = (packet for *_, packet in demuxer.packets)
        if last:
            tail: list[Any] = []
            for packet in packets:
                if packet.is_keyframe:
                    tail.clear()
                if len(tail) < _MAX_PACKETS:
                    tail.append(packet)
            packets = tail
        for packet in islice(packets, _MAX_PACKETS):
            latest = decoder.decode(packet) or latest
            if latest and not last:
                break
        else:
            latest = decoder.decode(None) or latest
        small = latest[-1 if last else 0].reformat(_GRID, _GRID, "gray", interpolation="AREA")
        return small.to_ndarray().astype(np.float32)
