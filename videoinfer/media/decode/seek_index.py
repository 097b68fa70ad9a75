"""Finds where to start reading a file, so as to reach a time without decoding all before it.

A frame's time is what the `Clock` makes of its timestamp. So the container's own index would lead
to the wrong place in a file whose clock is reset. The packets are read instead, and are believed
only as far as their timestamps leave the clock nothing to repair.
"""

from bisect import bisect_right
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import av

from .demuxer import Demuxer, TrackChoice
from .nal import MAX_REORDER_FRAMES
from .resume_point import ClockState, PacketMark, RandomAccessPoint, ResumePoint, SeekTarget
from .session import DecodeOptions, SequenceHeaderReader
from .video_reader import VideoReader


class SeekIndex:
    """The keyframes of one file, read as far as they are asked for. For one thread at a time.

    The file stays open until its end is reached, or the index is dropped.

    Args:
        first_seconds: The time of its first frame.
    """

    def __init__(
        self, path: Path, options: DecodeOptions, choice: TrackChoice, first_seconds: float = 0.0
    ) -> None:
        self._found: list[tuple[float, ResumePoint]] = []
        self._coming = _keyframes(path, options, choice, first_seconds)

    def before(self, seconds: float) -> ResumePoint | None:
        """The last keyframe up to then that can be sought, or None for the start of the file."""
        found = self._found
        while (not found or found[-1][0] <= seconds) and (keyframe := next(self._coming, None)):
            found.append(keyframe)
        count = bisect_right(found, seconds, key=lambda keyframe: keyframe[0])
        return found[count - 1][1] if count else None


def _keyframes(
    path: Path, options: DecodeOptions, choice: TrackChoice, first_seconds: float
) -> Generator[tuple[float, ResumePoint], None, None]:
    """Each keyframe's resume point, and the earliest time that it serves. A fault ends them."""
    with suppress(OSError, av.FFmpegError):
        with closing(VideoReader(path, options, choice=choice)) as reader:
            orientation = reader.orientation
            reader.read(wanted=False)
            origin = reader.resume_point().clock.origin
        with closing(Demuxer(path, replace(choice, rate=options.rate))) as demuxer:
            if not origin or demuxer.rate.is_raw:
                return
            first = origin[0]
            clock = ClockState(first_seconds, first, (first, first_seconds))
            # Such a keyframe has the timestamp of a frame that leads it, and is lost in a seek.
            is_reordered = demuxer.has_decoding_times and demuxer.stream.codec_context.reorder_depth
            offset = first_seconds + MAX_REORDER_FRAMES * reader.frame_seconds * bool(is_reordered)
            for frames, timestamp, mark, headers in _steady_keyframes(demuxer, first):
                entry = RandomAccessPoint(mark, headers, orientation)
                target = SeekTarget(entry, mark.number, 0, timestamp, None)
                point = ResumePoint(frames, clock, target, False, None, largest_track=True)
                yield offset + (timestamp - first) * demuxer.rate.tick_seconds, point


def _steady_keyframes(
    demuxer: Demuxer, first: int
) -> Generator[tuple[int, int, PacketMark, tuple[PacketMark, ...]], None, None]:
    """For each keyframe after `first`: the frames before it, its timestamp, mark and headers.

    They end at the first timestamp that the clock would have to repair.
    """
    context = demuxer.stream.codec_context
    header_reader, headers = SequenceHeaderReader(context), tuple[PacketMark, ...]()
    may_reorder = context.reorder_depth > 0 and not demuxer.has_decoding_times
    # The timestamps since the last keyframe, and the latest of all before that.
    gop, earlier, newest, frames = set[int](), first - 1, first - 1, 0
    for number, timestamp, packet in demuxer.packets:
        if timestamp is None or packet.is_corrupt:
            return
        if packet.is_keyframe:
            mark = PacketMark(number, packet.pos, packet.size, timestamp)
            if header_reader.find(packet):
                headers = (mark,)
            elif header_reader.has_picture_parameters(packet):
                headers = (*headers[:1], mark)
        # Those that come before the first keyframe, or lead it, give no frames.
        if packet.is_discard or (timestamp < first and newest <= first):
            continue
        if packet.is_keyframe or not may_reorder:
            gop, earlier = set(), newest
        if timestamp <= earlier or timestamp in gop:
            return
        if packet.is_keyframe and timestamp > first:
            yield frames, timestamp, mark, headers
        gop.add(timestamp)
        newest, frames = max(newest, timestamp), frames + 1
