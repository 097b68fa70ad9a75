"""Follows one video through MPEG-TS or MPEG-PS recordings that were joined end to end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import av
from av.container import InputContainer

from ...errors import SourceError
from .tracks import describe, largest, select, unread_notices, video_tracks
from .transport import Multiplex

# With fewer bytes between two packets, no other stream can have had a run there.
_MIN_GAP_BYTES = 5 * 188
_MAX_STEP_SECONDS = 1


def demux(container: InputContainer, stream: av.VideoStream | av.AudioStream) -> Iterator[Any]:
    # At the end of a file, PyAV trips over streams that appeared on the way.
    with suppress(IndexError):
        for packet in container.demux(stream):
            # An empty packet would end the decoding; some files mark a repeated frame with one.
            if packet.size:
                yield packet


class JoinFollower:
    """Gives a stream's packets, and then those of any stream that takes over from it.

    Args:
        open_at: Opens the file again from a byte on, and moves the offset that containers share.
        notices: Gains the streams that are not read.
        follows: False for a further track, since the main one gets what comes after both.
        only_at_end: For a bookmark whose frame numbers leave out what came in between.

    Attributes:
        fault: Why a part of the file could not be read.
        joins: The bytes at which other streams have taken over.
    """

    def __init__(
        self,
        multiplex: Multiplex,
        container: InputContainer,
        tracks: list[av.VideoStream],
        stream: av.VideoStream,
        open_at: Callable[[int], InputContainer],
        notices: list[str],
        *,
        follows: bool,
        only_at_end: bool,
    ) -> None:
        self.fault: str | None = None
        self.joins: list[int] = []
        self._multiplex, self._open_at, self._notices = multiplex, open_at, notices
        self._first_container = self._container = container
        self._stream, self._known = stream, {track.id for track in tracks}
        self._codec, self._follows = stream.codec_context.name, follows
        self._only_at_end = only_at_end
        self._max_step = _MAX_STEP_SECONDS / float(stream.time_base or 1)

    def packets(self) -> Iterator[Any]:
        is_transport = self._multiplex.is_transport
        while True:
            packets = demux(self._container, self._stream)
            last: Any = None
            for packet in self._without_false_damage(packets) if is_transport else packets:
                if packet.pos is not None:
                    may_join = (
                        last and is_transport and (packet.is_keyframe or self._jumps(last, packet))
                    )
                    if may_join and self._changes_stream(last, packet.pos):
                        break
                    last = packet
                yield packet
            else:
                if not (last and self._changes_stream(last, self._multiplex.size)):
                    return

    def _jumps(self, before: Any, packet: Any) -> bool:
        earlier, later = before.dts, packet.dts
        return (
            earlier is not None and later is not None and not 0 < later - earlier < self._max_step
        )

    def _without_false_damage(self, packets: Iterator[Any]) -> Iterator[Any]:
        """A new recording breaks the continuity counter, for which FFmpeg blames the last one."""
        for packet in packets:
            if not packet.is_corrupt:
                yield packet
                continue
            # The parser is a packet behind.
            near = [packet, *islice(packets, 2)]
            packet.is_corrupt = not any(map(self._begins_recording, near, near[1:]))
            yield from near

    def _begins_recording(self, before: Any, packet: Any) -> bool:
        start = packet.is_keyframe and packet.pos is not None and self._multiplex.at(packet.pos)
        return bool(start and (start.counter == 0 or self._jumps(before, packet)))

    def _changes_stream(self, last: Any, end: int) -> bool:
        if not self._follows or end - last.pos - last.size * 188 // 184 < _MIN_GAP_BYTES:
            return False
        position, beside = self._multiplex.newcomers(last.pos, end, self._known)
        self._known |= beside
        self._notices += unread_notices(f"video that begins later under id {i}" for i in beside)
        if position is not None and self._only_at_end and end < self._multiplex.size:
            self.fault = f"its video from byte {position:,} is not read: give --overwrite"
            return False
        return position is not None and self._enter(position)

    def _enter(self, position: int) -> bool:
        """Change to the stream that starts there, if the same decoder can take it."""
        offset, container = self._multiplex.offset, None
        try:
            container = self._open_at(position)
            tracks = video_tracks(container, self._multiplex.first_streams(position))
            stream = select(container, largest(tracks))
            if stream.codec_context.name != self._codec:
                raise SourceError(f"it goes on in {stream.codec_context.name}")
        except (SourceError, av.InvalidDataError, av.EOFError) as error:
            if container:
                container.close()
            self._multiplex.offset = offset
            self.fault = f"its video from byte {position:,} is not read ({error}): cut it there"
            return False
        self.close()
        self.joins.append(position)
        self._container, self._stream, self._known = container, stream, {t.id for t in tracks}
        self._notices += unread_notices(
            f"{describe(track)} from byte {position:,}" for track in tracks if track is not stream
        )
        return True

    def seek(self, position: int) -> None:
        """To the packet there, whichever stream has it."""
        start = self._multiplex.at(position)
        if start and start.stream_id != self._stream.id:
            self._enter(position)
        self._container.seek(position, unsupported_byte_offset=True)

    def close(self) -> None:
        """The first container is its owner's, whose decoder lives in it."""
        if self._container is not self._first_container:
            self._container.close()
