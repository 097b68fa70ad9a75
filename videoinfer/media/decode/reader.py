"""Reads one file, in hardware where it can and in software where it must."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import av

from ...config import Sampling
from ...errors import SourceError
from ...frames import Picture, UntaggedMatrix
from .clock import Clock
from .decoding import Decoded, FramesWithheld
from .demuxer import MAIN_TRACK, TrackChoice
from .frames import FrameTooLarge
from .gop import DecodeHints, Irregular, Undecoded
from .hardware.pool import DecoderPool, HardwareFailure
from .losses import MISSING
from .playback import Playback
from .resume_point import ResumePoint, Target

_CATCH_UP_SECONDS = 0.1
# After any of these the reader goes on from its bookmark, in a plainer way.
_SETBACKS = HardwareFailure, FramesWithheld, Irregular
_DAMAGED = "some of its frames are damaged"


@contextmanager
def _as_source_error(what: str) -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except MemoryError as error:
        raise SourceError("there is not enough memory to read it") from error
    except av.FFmpegError as error:
        raise SourceError(f"{what} ({error.strerror})") from error
    except OSError as error:
        raise SourceError(error.strerror or str(error)) from error


class VideoReader:
    """The frames of one video or image file. For one thread at a time.

    Damage in the file ends the frames normally, and `fault` tells of it. A cause that may pass
    raises `SourceError`, after which the reader gives no more frames but its bookmark holds.

    Args:
        untagged: The matrix for video that names none. By default it follows the height.
        start: From an earlier reader of the same file. Call `catch_up` before `read`.
        shortcuts: With its `sampling`, other frames come without their pictures.
        choice: Which of its tracks, and at what rate if it states none.

    Attributes:
        decoder: The pool's name or "software", or both joined by "+" if hardware gave up part way.
        software_reason: Why hardware was not used although it was offered.
        number: Of the next frame. Lost frames keep their numbers.
        lost: How many frames before the next are missing, or cannot be decoded.
        further_tracks: The numbers of the file's other tracks that deserve readers.
        expected_frames: The header's claim, or 0.
        frame_seconds: The nominal time between frames.
        frame_bytes: About how much memory one frame takes.
    """

    def __init__(
        self,
        path: Path,
        *,
        codec_threads: int,
        hardware: DecoderPool | None = None,
        untagged: UntaggedMatrix | None = None,
        start: ResumePoint | None = None,
        shortcuts: DecodeHints | None = None,
        choice: TrackChoice = MAIN_TRACK,
    ) -> None:
        self._choice = replace(choice, largest=start.largest_track) if start else choice
        self._shortcuts = shortcuts or DecodeHints()
        self.software_reason: str | None = None
        self._path, self._threads = path, codec_threads
        self._hardware, self._untagged = hardware, untagged
        # The reader stays one frame ahead, so that the clock can see the next timestamp.
        self._next: Decoded | None = None
        self._ended = False
        self._fault: str | None = None
        self._failure: str | None = None
        self._began_on: str | None = None
        with _as_source_error("it cannot be read as video"):
            self._playback = self._open()
        demuxer = self._playback.demuxer
        self.expected_frames = demuxer.expected_frames
        self.further_tracks = demuxer.further_tracks
        self.frame_seconds = self._playback.frame_seconds
        self.frame_bytes = self._playback.frame_bytes
        self._clock = self._shortcuts.clock = Clock(demuxer.rate.tick_seconds, self.frame_seconds)
        self.number = self.lost = 0
        self._goal = start
        self._steps = self._travel(start) if start else None
        if not start:
            self._next = self._playback.take_first()

    def catch_up(self) -> bool:
        """Work towards `start` for about a tenth of a second. True once the reader is there."""
        if self._failure:
            raise SourceError(self._failure)
        if self._steps:
            deadline = time.monotonic() + _CATCH_UP_SECONDS
            with self._failing():
                for _ in self._steps:
                    if time.monotonic() > deadline:
                        return False
            self._steps = self._goal = None
        return True

    def read(self, *, wanted: bool = True) -> tuple[float, Picture | None] | None:
        """The next frame's time and, if wanted, its picture; None at the end."""
        current = self._next
        if current is None:
            while not self.catch_up():
                pass
            return None if self._ended else self.read(wanted=wanted)
        try:
            if wanted and self._shortcuts.sampling:
                wanted = self._is_sampled(current, self._shortcuts.sampling)
            picture = current[2].wrap(current[0]) if wanted else None
            following = next(self._playback.frames)
        except _SETBACKS as error:
            self._goal = self.bookmark()
            self._began_on = self._began_on or self._playback.hardware_name
            self._next, self._steps = None, self._travel(self._goal, error.with_traceback(None))
            return self.read(wanted=wanted)
        except (StopIteration, FrameTooLarge) as error:
            with self._failing():
                cause = str(error) or self._playback.demuxer.fault()
            self.lost += self._playback.lost_at_end
            self.number += 1 + self._playback.lost_at_end
            self._fault, self._ended, self._next = cause or self._damage(), True, None
            return self._clock.advance(current[1]), picture
        except (av.FFmpegError, OSError, MemoryError):
            with self._failing():
                raise
        self._next = following
        self.number += 1
        seconds = self._clock.advance(current[1], following[1])
        if following[6] or following[1] is None:
            self._pass_gap(following[6], is_timed=following[1] is not None)
        return seconds, picture

    def _pass_gap(self, lost: int, *, is_timed: bool) -> None:
        self.number += lost
        self.lost += lost
        if lost and self._playback.demuxer.rate.is_raw:
            # FFmpeg has made its timestamps by counting packets.
            self._clock.forget_timestamps()
            is_timed = False
        if not is_timed:
            self._clock.frame_seconds = self._playback.frame_seconds
            self._clock.lost_seconds = lost * self._clock.frame_seconds

    def _is_sampled(self, decoded: Decoded, sampling: Sampling) -> bool:
        frame, timestamp, *_, offset, _ = decoded
        before = self._clock.seconds if self.number else None
        if not sampling.takes(self._clock.expects(timestamp), before, offset == 0):
            return False
        if isinstance(frame, Undecoded):
            raise Irregular("its clock jumps")
        return True

    def bookmark(self) -> ResumePoint:
        """The place before the next frame."""
        if self._goal:
            return self._goal
        target = None
        if self._next:
            frame, timestamp, _, entry, keyframe, offset, _ = self._next
            if entry and keyframe:
                checksum = self._playback.checksum(frame)
                target = Target(entry, keyframe.packet.number, offset, timestamp, checksum)
        return ResumePoint(
            self.number - self.lost,
            self._clock.state(),
            target,
            self._ended,
            self._damage(),
            lost=self.lost,
            largest_track=self._choice.largest,
        )

    def fault(self) -> str | None:
        """After the last frame: why some may be missing or wrong."""
        return self._damage() or (MISSING if self.lost else None)

    def _damage(self) -> str | None:
        damaged = _DAMAGED if self._playback.damaged else None
        return self._fault or self._playback.demuxer.skipped_part or damaged

    def notices(self) -> list[str]:
        """What the user should know of it so far, although it is no fault."""
        demuxer = self._playback.demuxer
        if demuxer.rate.notice and self.number > 1:
            return [demuxer.rate.notice, *demuxer.notices]
        return demuxer.notices

    def close(self) -> None:
        if self._next:
            self._goal = self.bookmark()
        self._failure, self._next, self._steps = "it has been closed", None, None
        self._playback.close(finished=self._ended)

    def _open(self) -> Playback:
        while True:
            try:
                playback = Playback(
                    self._path,
                    self._threads,
                    self._hardware,
                    self._untagged,
                    self._shortcuts,
                    self._choice,
                )
            except _SETBACKS as error:
                self._avoid(error)
                continue
            self.software_reason = playback.software_reason or self.software_reason
            software = f"{self._began_on}+software" if self._began_on else "software"
            self.decoder = playback.hardware_name or software
            return playback

    def _avoid(self, error: Exception) -> None:
        if isinstance(error, HardwareFailure):
            self._hardware, self.software_reason = None, str(error)
        elif isinstance(error, Irregular):
            self._shortcuts.obstacle = str(error)
        else:
            self._threads = 1

    def _reopen(self) -> None:
        self._playback.close()
        self._playback = self._open()

    def _travel(self, goal: ResumePoint, setback: Exception | None = None) -> Iterator[None]:
        """Reach the bookmark in short steps, with another decoder after each setback."""
        self._clock.restore(goal.clock)
        while not goal.ended:
            if setback:
                self._avoid(setback)
                self._reopen()
            try:
                self._next = yield from self._reach(goal)
                break
            except _SETBACKS as error:
                setback = error.with_traceback(None)
        self._clock.frame_seconds = self._playback.frame_seconds
        self.number, self.lost = goal.frames + goal.lost, goal.lost
        self._ended, self._fault = goal.ended, goal.fault
        self._goal = None

    def _reach(self, goal: ResumePoint) -> Generator[None, None, Decoded]:
        """By seeking, failing that by skipping packets, and failing that by decoding them all."""
        if goal.target and goal.target.entry.packet.number >= self._playback.demuxer.count:
            for seek in (True, False):
                if found := (yield from self._playback.jump(goal.target, seek=seek)):
                    return found
                self._reopen()
        decoded: Decoded | None = self._playback.take_first()
        for _ in range(goal.frames):
            decoded = next(self._playback.frames, None)
            if decoded is None:
                break
            yield
        if decoded is None:
            raise SourceError(f"it no longer has the {goal.frames} frames that were read from it")
        return decoded

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            with _as_source_error("reading stopped"):
                yield
        except SourceError as error:
            self._goal, self._next, self._failure = self.bookmark(), None, str(error)
            raise
