"""Reads one file, and after a failure goes on from the same frame with a simpler decoder."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain, dropwhile, islice
from pathlib import Path

import av

from ...config import Sampling
from ...errors import SourceError
from ...frames import Picture
from .demuxer import MAIN_TRACK, Demuxer, NumberedPacket, TrackChoice
from .file_decoder import DecodedFrame, FileDecoder, FramesWithheld
from .formats import SIZE_LIMIT, FrameTooLarge, check_size, stated_crop
from .gop import IrregularStream
from .gop_splitter import SPLIT_CODECS, DecodeHints, GopSplitter, GopStats
from .hardware.pool import HardwareFailure, StreamFormat
from .packet_tap import TappedStream
from .parameter_sets import ParameterSets
from .picture_order import MISSING
from .resume_point import ResumePoint, SeekTarget
from .session import UPRIGHT, DecodeOptions, DecodeSession, StreamInfo
from .timestamps import Clock, SkippedFrame

# How many packets are searched for a first keyframe, and then for a first frame.
_MAX_OPENING_PACKETS = 10_000
# A shorter file ends before further decoders have paid for their opening.
MIN_FRAMES_TO_SHARE = 1500
_CATCH_UP_SECONDS = 0.1
_DAMAGED = "some of its frames are damaged"
_DEFAULT_OPTIONS = DecodeOptions()

# After any of these the reader goes on from its resume point, with a simpler decoder.
_RECOVERABLE = HardwareFailure, FramesWithheld, IrregularStream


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


def run_briefly(steps: Iterator[None]) -> bool:
    """Take steps for about a tenth of a second. True if none is left."""
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    return all(time.monotonic() <= deadline for _ in steps)


class VideoReader:
    """The frames of one video or image file. For one thread at a time.

    Damage in the file ends the frames normally, and `fault` tells of it. A transient fault
    raises `SourceError`, after which the reader gives no more frames but `resume_point` holds.

    Args:
        start: From an earlier reader of the same file. Call `catch_up` before `read`.
        hints: Lets a long file use further hardware decoders.

    Attributes:
        decoder: The pool's name or "software", or both joined by "+" if hardware gave up part way.
        software_reason: Why hardware was not used although it was offered.
        gop_stats: How it was split for `hints` or sampling. Holding it keeps nothing else alive.
        number: The next frame's number. Lost frames keep their numbers.
        lost: How many frames before the next are missing, or cannot be decoded.
        ended: No frame is left.
        further_tracks: The numbers of the file's other tracks that deserve readers.
        starts_at_keyframe: If not, the frames before its first one are left out.
        expected_frames: The header's claim, or 0.
        frame_seconds: The nominal time between frames.
        frame_bytes: About how much memory one frame takes.
    """

    def __init__(
        self,
        path: Path,
        options: DecodeOptions = _DEFAULT_OPTIONS,
        *,
        choice: TrackChoice = MAIN_TRACK,
        start: ResumePoint | None = None,
        hints: DecodeHints | None = None,
    ) -> None:
        largest = start.largest_track if start else choice.largest
        self._choice = replace(choice, rate=options.rate, largest=largest)
        self._path, self._options, self._hints = path, options, hints or DecodeHints()
        self.software_reason: str | None = None
        self.gop_stats = GopStats()
        # The reader stays one frame ahead, so that the clock can see the next timestamp.
        self._next: DecodedFrame | None = None
        self.ended = False
        self._fault: str | None = None
        self._failure: str | None = None
        self._began_on: str | None = None
        self._tapped: TappedStream | None = None
        with _as_source_error("it cannot be read as video"):
            # Kept until reading or a seek takes it.
            self._first: DecodedFrame | None = self._open(None)
        demuxer = self._file.demuxer
        self.expected_frames = demuxer.expected_frames
        self.further_tracks = demuxer.further_tracks
        self.frame_seconds = self._file.frame_seconds
        self._clock = Clock(
            demuxer.rate.tick_seconds, self.frame_seconds, self._hints.first_seconds
        )
        if self._file.splitter:
            self._file.splitter.clock = self._clock
        self.number = self.lost = 0
        self._goal = start
        self._steps = self._seek(start) if start else None
        if not start:
            self._next, self._first = self._first, None

    @property
    def seconds(self) -> float:
        """The time of the last frame that was read."""
        return self._clock.seconds

    @property
    def next_seconds(self) -> float:
        return self._clock.expects(self._next and self._next[1])

    @property
    def orientation(self) -> tuple[float, ...]:
        """The display matrix in force, row by row."""
        return self._file.session.orientation or UPRIGHT

    def catch_up(self) -> bool:
        """Work towards `start` for about a tenth of a second. True once the reader is there."""
        if self._failure:
            raise SourceError(self._failure)
        if self._steps:
            with self._failing():
                if not run_briefly(self._steps):
                    return False
            self._steps = self._goal = None
        return True

    def read(self, *, wanted: bool = True) -> tuple[float, Picture | None] | None:
        """The next frame's time and, if wanted, its picture; None at the end."""
        current = self._next
        if current is None:
            while not self.catch_up():
                pass
            return None if self.ended else self.read(wanted=wanted)
        frame, timestamp, wrapper, _, _, _, _ = current
        if self._hints.tap or self._tapped:
            self._tap_frame(current)
        try:
            if wanted and (sampling := self._options.sampling):
                wanted = self._is_sampled(current, sampling)
            picture = wrapper.wrap(frame) if wanted else None
            following = next(self._file.frames)
        except _RECOVERABLE as error:
            self._goal = self.resume_point()
            if pool := self._file.session.pool:
                self._began_on = pool.name
            self._next, self._steps = None, self._seek(self._goal, error.with_traceback(None))
            return self.read(wanted=wanted)
        except (StopIteration, FrameTooLarge) as error:
            with self._failing():
                cause = str(error) or self._file.demuxer.fault()
            self.lost += self._file.lost_at_end
            self.number += 1 + self._file.lost_at_end
            self._fault, self.ended, self._next = cause or self._damage(), True, None
            return self._clock.advance(timestamp), picture
        except (av.FFmpegError, OSError, MemoryError):
            with self._failing():
                raise
        self._next = following
        self.number += 1
        _, next_timestamp, _, _, _, _, lost = following
        seconds = self._clock.advance(timestamp, next_timestamp)
        if lost or next_timestamp is None:
            self._count_lost(lost, is_timed=next_timestamp is not None)
        return seconds, picture

    def _tap_frame(self, decoded: DecodedFrame) -> None:
        self._tap_packets(self._file)
        frame, timestamp, wrapper, _, _, _, _ = decoded
        if (tap := self._hints.tap) and self._tapped and frame.pts is not None:
            tap.decoded(self._tapped, frame.pts, timestamp, wrapper.format)

    def _tap_packets(self, file: FileDecoder) -> None:
        tap, demuxer = self._hints.tap, file.demuxer
        if tap and not self._tapped:
            is_ordered = not (demuxer.has_decoding_times or demuxer.rate.is_raw)
            self._tapped = tap.stream(file.session.stream, is_ordered=is_ordered)
        self._tapped = file.tapped = self._tapped if tap else None

    def _count_lost(self, lost: int, *, is_timed: bool) -> None:
        self.number += lost
        self.lost += lost
        if lost and self._file.demuxer.rate.is_raw:
            # FFmpeg has made its timestamps by counting packets.
            self._clock.forget_timestamps()
            is_timed = False
        if not is_timed:
            self._clock.frame_seconds = self._file.frame_seconds
            self._clock.lost_seconds = lost * self._clock.frame_seconds

    def _is_sampled(self, decoded: DecodedFrame, sampling: Sampling) -> bool:
        frame, timestamp, *_, offset, _ = decoded
        before = self._clock.seconds if self.number else self._hints.previous_seconds
        if not sampling.takes(self._clock.expects(timestamp), before, offset == 0):
            return False
        if isinstance(frame, SkippedFrame):
            raise IrregularStream("its clock jumps")
        return True

    def resume_point(self) -> ResumePoint:
        """The place before the next frame."""
        if self._goal:
            return self._goal
        target = None
        if self._next:
            frame, timestamp, _, entry, keyframe, offset, _ = self._next
            if entry and keyframe:
                checksum = self._file.checksum(frame)
                target = SeekTarget(entry, keyframe.packet.number, offset, timestamp, checksum)
        return ResumePoint(
            self.number - self.lost,
            self._clock.state(),
            target,
            self.ended,
            self._damage(),
            lost=self.lost,
            largest_track=self._choice.largest,
        )

    def fault(self) -> str | None:
        """After the last frame: why some may be missing or wrong."""
        return self._damage() or (MISSING if self.lost else None)

    def _damage(self) -> str | None:
        damaged = _DAMAGED if self._file.damaged else None
        return self._fault or self._file.demuxer.skipped_part or damaged

    def notices(self) -> list[str]:
        """Messages for the user so far that are not faults."""
        demuxer = self._file.demuxer
        if demuxer.rate.notice and self.number > 1:
            return [demuxer.rate.notice, *demuxer.notices]
        return demuxer.notices

    def close(self, *, keeps_decoder: bool = False) -> None:
        """`keeps_decoder`: nothing has been read, so the pool may lend the decoder again."""
        if self._next:
            self._goal = self.resume_point()
        self._failure, self._next, self._steps = "it has been closed", None, None
        self._close_file(finished=self.ended or keeps_decoder)

    def _open(self, clock: Clock | None) -> DecodedFrame:
        """Open the file in the fastest way that works, and give its first frame."""
        while True:
            try:
                with ExitStack() as cleanup:
                    first = self._start(cleanup, clock)
                    cleanup.pop_all()
            except _RECOVERABLE as error:
                self._fall_back(error)
                continue
            session = self._file.session
            self.software_reason = session.software_reason or self.software_reason
            fell_back = self._began_on and not session.pool
            self.decoder = f"{self._began_on}+software" if fell_back else session.name
            return first

    def _start(self, cleanup: ExitStack, clock: Clock | None) -> DecodedFrame:
        demuxer = cleanup.enter_context(closing(Demuxer(self._path, self._choice)))
        size = demuxer.stream.codec_context.width, demuxer.stream.codec_context.height
        check_size(size, float(demuxer.stream.sample_aspect_ratio or 1))
        # Frames before the first keyframe refer to pictures that the file lacks.
        searched = islice(demuxer.packets, _MAX_OPENING_PACKETS)
        opening = list(islice(dropwhile(lambda item: not item[2].is_keyframe, searched), 1))
        self.starts_at_keyframe = not opening or demuxer.count == 1
        if not opening:
            # None is marked, which leaves it to the decoder to find a way in.
            demuxer.close()
            demuxer = cleanup.enter_context(closing(Demuxer(self._path, self._choice)))
        stream, rate, first = demuxer.stream, demuxer.rate, None
        info = StreamInfo(
            stream.codec_context, rate.tick_seconds, rate.frame_seconds, None, stated_crop(stream)
        )

        def until_first_frame() -> Iterator[NumberedPacket]:
            """Keeps the packets, which a hardware decoder will need again."""
            yield from opening[:]
            while not first and (item := next(demuxer.packets, None)):
                if len(opening) == _MAX_OPENING_PACKETS:
                    raise SourceError(f"none of its first {len(opening):,} frames can be decoded")
                opening.append(item)
                yield item

        session = DecodeSession(info, self._options)
        splitter = None if session.offered else self._splitter(demuxer, session, clock)
        # A keyframe can be too damaged to be recognised as one.
        damaged = demuxer.count > 1 and demuxer.index_starts_at_keyframe()
        file = cleanup.enter_context(closing(FileDecoder(demuxer, session, splitter, damaged)))
        self._tap_packets(file)
        first = file.start(chain(until_first_frame(), demuxer.packets))
        if first is None:
            # FFmpeg reports no size for one that is far too large.
            why = "" if all(size) else f": its size is missing, or far past {SIZE_LIMIT}"
            raise SourceError(f"it has no frame that can be decoded{why}")
        self.frame_bytes = sum(plane.buffer_size for plane in first[0].planes)
        if pool := session.offered:
            file.close()
            sets = ParameterSets.of(stream.codec_context, opening[0][2])
            if self._hints.reserve:
                self._hints.reserve(pool.cost(StreamFormat.of(info.software, first[0], sets)))
            session = cleanup.enter_context(closing(session.on_hardware(first[0], sets=sets)))
            splitter = self._splitter(demuxer, session, clock)
            file = FileDecoder(demuxer, session, splitter, file.damaged)
            cleanup.callback(file.close)
            self._tap_packets(file)
            pts, first = first[0].pts, file.start(chain(opening, demuxer.packets))
            if first is None or first[0].pts != pts:
                raise pool.refusal(session.hardware_format)
        self._file = file
        # So that it is known before the first read whether clips will need pictures.
        self._tap_frame(first)
        return first

    def _splitter(
        self, demuxer: Demuxer, session: DecodeSession, clock: Clock | None
    ) -> GopSplitter | None:
        pool, stats = session.pool, self.gop_stats
        is_long = demuxer.expected_frames >= MIN_FRAMES_TO_SHARE
        may_share = bool(pool and pool.has_many_engines and is_long and self._hints.device)
        if not (self._options.sampling or may_share):
            return None
        if session.codec not in SPLIT_CODECS:
            stats.sequential_reason = "only H.264 and HEVC are decoded in parts"
        if stats.sequential_reason:
            return None
        return GopSplitter(session, self._hints, stats, clock, may_share)

    def _fall_back(self, error: Exception) -> None:
        """Choose the next decoder: software, sequential or single-threaded, as the error asks."""
        if isinstance(error, HardwareFailure):
            self._options, self.software_reason = replace(self._options, hardware=None), str(error)
        elif isinstance(error, IrregularStream):
            self.gop_stats.sequential_reason = str(error)
        else:
            self._options = replace(self._options, codec_threads=1)

    def _close_file(self, *, finished: bool = False) -> None:
        self._first = None
        self._file.close(finished=finished)
        self._file.demuxer.close()

    def _reopen(self) -> None:
        self._close_file()
        self._first = self._open(self._clock)

    def _seek(self, goal: ResumePoint, failure: Exception | None = None) -> Iterator[None]:
        """Reach the resume point in short steps, with another decoder after each failure."""
        self._clock.restore(goal.clock)
        while not goal.ended:
            if failure:
                self._fall_back(failure)
                self._reopen()
            try:
                self._next = yield from self._reach(goal)
                break
            except _RECOVERABLE as error:
                failure = error.with_traceback(None)
        self._clock.frame_seconds = self._file.frame_seconds
        self.number, self.lost = goal.frames + goal.lost, goal.lost
        self.ended, self._fault = goal.ended, goal.fault
        self._goal = None

    def _reach(self, goal: ResumePoint) -> Generator[None, None, DecodedFrame]:
        """By seeking, failing that by skipping packets, and failing that by decoding them all."""
        if goal.target and goal.target.entry.packet.number >= self._file.demuxer.count:
            for seek in (True, False):
                self._first = None
                if found := (yield from self._file.jump(goal.target, seek=seek)):
                    return found
                self._reopen()
        decoded, self._first = self._first, None
        for _ in range(goal.frames):
            decoded = next(self._file.frames, None)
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
            self._goal, self._next, self._failure = self.resume_point(), None, str(error)
            raise
