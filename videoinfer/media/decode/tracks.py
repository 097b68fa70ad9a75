"""Which of a container's video tracks is read, and what is said of the others."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from ...errors import SourceError

_ARTWORK = Disposition.attached_pic | Disposition.timed_thumbnails
_MAX_NAMED = 8


def video_tracks(container: InputContainer, ids: Collection[int] = ()) -> list[av.VideoStream]:
    """The tracks that are not cover art and have these ids. Neither rule may leave none."""
    tracks = list(container.streams.video)
    tracks = [track for track in tracks if not track.disposition & _ARTWORK] or tracks
    return [track for track in tracks if track.id in ids] or tracks


def rank(track: av.VideoStream) -> tuple[bool, bool, int]:
    """Greater for the track that is more worth reading, and equal for those of one size."""
    context = track.codec_context
    if context is None:
        return False, False, 0
    # A poster may be larger than the video.
    return True, track.frames != 1, context.width * context.height


def largest(tracks: Sequence[av.VideoStream]) -> av.VideoStream | None:
    """The track of the highest `rank`. Among equals, the default track or else the first."""
    return max(
        tracks, key=lambda t: (rank(t), bool(t.disposition & Disposition.default)), default=None
    )


def select(container: InputContainer, track: object) -> av.VideoStream:
    """Tell the demuxer to fetch nothing else."""
    if not isinstance(track, av.VideoStream) or track.codec_context is None:
        raise SourceError("it has no video that FFmpeg can decode")
    for other in container.streams:
        if other.index != track.index:
            other.discard = Discard.all
    return track


def demux(container: InputContainer, stream: av.VideoStream | av.AudioStream) -> Iterator[Any]:
    # At the end of a file, PyAV trips over streams that appeared on the way.
    with suppress(IndexError):
        for packet in container.demux(stream):
            # An empty packet would end the decoding; some files mark a repeated frame with one.
            if packet.size:
                yield packet


def describe(track: av.VideoStream) -> str:
    context = track.codec_context
    what = f"{context.name}, {context.width}x{context.height}" if context else "an unknown codec"
    return f"video track {track.index + 1} ({what})"


def unread_notices(names: Iterable[str]) -> list[str]:
    """One notice that names all that is not read, or none if there are no names."""
    named = list(names)
    more = [f"{len(named) - _MAX_NAMED:,} more"] * (len(named) > _MAX_NAMED)
    return [f"not read: {', '.join(named[:_MAX_NAMED] + more)}"] if named else []
