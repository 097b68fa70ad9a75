"""A place in a video file, as checkpoints store it."""

from __future__ import annotations

import math
from typing import Literal

import msgspec

from ...stats import JoinStats


class PacketMark(msgspec.Struct, frozen=True):
    """Enough to find a packet again, and to check that it is the same one.

    Attributes:
        number: Counts the video's packets from 0.
        position: In the file, if the demuxer knows it.
    """

    number: int
    position: int | None
    size: int
    timestamp: int | None


class RandomAccessPoint(msgspec.Struct, frozen=True):
    """A keyframe from which decoding can start, and what it inherits.

    Attributes:
        headers: The keyframes, up to this one, that carried the parameter sets in force.
        orientation: The display matrix in force, row by row.
    """

    packet: PacketMark
    headers: tuple[PacketMark, ...]
    orientation: tuple[float, ...] = msgspec.field(name="turn")


class SeekTarget(msgspec.Struct, frozen=True):
    """The way to a frame from an earlier keyframe, and what should be found there.

    Attributes:
        keyframe: The packet number of the frame's own keyframe, which is the next after `entry`.
        offset: How many frames after that keyframe it comes.
        checksum: A CRC of the frame's first plane, if software decoded it.
    """

    entry: RandomAccessPoint
    keyframe: int
    offset: int
    timestamp: int | None
    checksum: int | None


class ClockState(msgspec.Struct, frozen=True):
    """The last frame's time, the last timestamp believed, and one timestamp with its time.

    `lost_seconds` pass before the next frame, which has no timestamp to say so.
    """

    seconds: float
    timestamp: int | None
    origin: tuple[int, float] | None
    lost_seconds: float = 0.0


class WallClock(msgspec.Struct, frozen=True):
    """A frame's wall time is `origin` + its time, but at least `floor` + half of its time."""

    origin: float
    floor: float = -math.inf


class JoinPoint(msgspec.Struct, frozen=True, kw_only=True):
    """A place among joined files.

    Attributes:
        index: Which file is being read.
        inside: The place in that file.
        number: What is added to the numbers of its frames.
        lost: How many frames the files before it have lost.
        first: The time of its first frame.
        previous: The time of the last frame before that.
        fault: The first fault in the files before it.
        faults: How many faults those have had.
    """

    index: int
    inside: ResumePoint | None = None
    number: int = 0
    lost: int = 0
    first: float = 0.0
    previous: float | None = None
    clock: WallClock | None = None
    stats: JoinStats = msgspec.field(default_factory=JoinStats)
    fault: str | None = None
    faults: int = 0


class ResumePoint(msgspec.Struct, frozen=True):
    """The place before a frame. It holds for any decoder and any number of threads.

    Attributes:
        frames: How many came before, apart from the `lost` ones.
        target: None near the start, where frames are simply counted off, and at the end.
        ended: No frame is left.
        fault: What has been found wrong so far.
        largest_track: As `TrackChoice.largest`. A file goes on with the track that it began with.
    """

    frames: int
    clock: ClockState
    target: SeekTarget | None
    ended: bool
    fault: str | None
    version: Literal[1] = 1
    lost: int = 0
    largest_track: bool = False
    joined: JoinPoint | None = None
