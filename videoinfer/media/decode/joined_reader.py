"""Reads the files of a folder one after another, as one video."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import av
from msgspec.structs import replace

from ...errors import SourceError
from ...frames import Picture
from ...sources.names import printable
from ...sources.spec import SourceSpec
from ...stats import JoinStats
from .demuxer import MAIN_TRACK_ALONE
from .gop_splitter import DecodeHints, GopStats
from .join_timeline import PartEnd, Timeline, wall_time, with_overlap
from .resume_point import JoinPoint, ResumePoint, WallClock
from .session import DecodeOptions
from .timestamps import DEFAULT_RATE, assumed_rate_notice
from .video_reader import VideoReader, run_briefly

# An overlap that is longer than this, and than half of a file, is reported as a fault.
_MAX_OVERLAP_SECONDS = 10
_MID_GOP = (
    "a file begins between keyframes, so its frames up to the next one are missing; "
    "pieces of one MPEG-TS stream lose none if they are joined with cat"
)


class JoinedReader:
    """A `VideoReader` for a source's `parts`, one of which is open at a time.

    Frames' numbers and times go on. `read` gives None at the end of each file, and `catch_up` then
    goes on to the next. One that cannot be decoded is passed over, but a transient fault raises
    `SourceError`.

    Args:
        on_open: Called before each part is opened, with its `index`, `first` and `previous` as in
            a `JoinPoint`. It may raise OSError.

    Attributes:
        file: The name of the file that is being read.
        cuts: How many times this reader has passed a gap, across which nothing can be followed.
    """

    def __init__(
        self,
        source: SourceSpec,
        options: DecodeOptions,
        *,
        start: ResumePoint | None,
        hints: DecodeHints,
        on_open: Callable[[int, float, float | None], None],
    ) -> None:
        self._folder, self._parts, self._on_open = Path(source.location), source.parts, on_open
        self._options, self._hints = options, hints
        self.cuts = self.expected_frames = 0
        self.further_tracks: list[int] = []
        self.gop_stats, self.decoder = GopStats(), ""
        self.software_reason: str | None = None
        self._notices: list[str] = []
        self._timeline = Timeline(source, options.rate)
        self._still_seconds = self._timeline.still_seconds
        if self._timeline.assumes_rate:
            self._notices.append(assumed_rate_notice(DEFAULT_RATE))
        self._reader: VideoReader | None = None
        self._end: PartEnd | None = None
        self._steps: Iterator[None] | None = None
        if start and start.joined:
            self._at = start.joined
            self._open(self._at, start.joined.inside)
            self._steps = self._catch_up_inside()
        else:
            clock = None if source.start_time is None else WallClock(source.start_time)
            self._at = JoinPoint(index=-1, clock=clock)
            self._steps = self._next_part()
            while not self._reader:
                next(self._steps)

    @property
    def number(self) -> int:
        return self._at.number + (self._reader.number if self._reader else 0)

    @property
    def lost(self) -> int:
        return self._at.lost + (self._reader.lost if self._reader else 0)

    @property
    def stats(self) -> JoinStats:
        return self._at.stats

    @property
    def ended(self) -> bool:
        is_last = self._at.index == len(self._parts) - 1
        return is_last and (not self._reader or self._reader.ended)

    def wall_times(self, times: list[float]) -> list[float] | None:
        """The wall times of frames of the current file, or None without a clock."""
        clock = self._at.clock
        return [wall_time(clock, seconds) for seconds in times] if clock else None

    def catch_up(self) -> bool:
        """Work towards the next frame for about a tenth of a second. True once it is there."""
        if not self._steps and self._reader and self._reader.ended:
            self._steps = self._next_part()
        if self._steps and not run_briefly(self._steps):
            return False
        self._steps = None
        return True

    def read(self, *, wanted: bool = True) -> tuple[float, Picture | None] | None:
        if not self._reader:
            return None
        try:
            return self._reader.read(wanted=wanted)
        except SourceError as error:
            raise SourceError(f"{self.file}: {error}") from error

    def resume_point(self) -> ResumePoint:
        """The place after the frame that has just been read."""
        assert self._reader
        inside, ended = self._reader.resume_point(), self.ended
        joined, frames = replace(self._at, inside=inside), self.number - self.lost
        return ResumePoint(frames, inside.clock, None, ended, None, lost=self.lost, joined=joined)

    def fault(self) -> str | None:
        more = self._at.faults - 1
        return self._at.fault and self._at.fault + f" (and {more:,} more faults)" * (more > 0)

    def notices(self) -> list[str]:
        return self._notices + (self._reader.notices() if self._reader else [])

    def close(self) -> None:
        self._steps = None
        if reader := self._reader:
            number, lost, self._reader = self.number, self.lost, None
            self._at = replace(self._at, number=number, lost=lost)
            self._notices += [text for text in reader.notices() if text not in self._notices]
            self._note_decoder(reader)
            reader.close()

    def _open(self, at: JoinPoint, inside: ResumePoint | None = None) -> VideoReader:
        name, hints = self._parts[at.index].name, self._hints
        self.file, path = printable(name), self._folder / name
        # As for any file, its owner gives it further decoders once it is under way.
        hints.decoders, hints.first_seconds, hints.previous_seconds = 1, at.first, at.previous
        try:
            self._on_open(at.index, at.first, at.previous)
        except OSError as error:
            raise SourceError(error.strerror or str(error)) from error
        reader = VideoReader(
            path, self._options, choice=MAIN_TRACK_ALONE, start=inside, hints=hints
        )
        self._reader, self.frame_bytes = reader, reader.frame_bytes
        self.frame_seconds = self._still_seconds or reader.frame_seconds
        left = len(self._parts) - at.index
        self.expected_frames = at.number + left * max(reader.expected_frames, 1)
        self._note_decoder(reader)
        return reader

    def _note_decoder(self, reader: VideoReader) -> None:
        used = {*self.decoder.split("+"), *reader.decoder.split("+")} - {""}
        self.decoder = "+".join(sorted(used, key=lambda name: name == "software"))
        self.software_reason = reader.software_reason or self.software_reason
        whole, own = self.gop_stats, reader.gop_stats
        whole.max_decoders = max(whole.max_decoders, own.max_decoders)
        whole.sequential_reason = own.sequential_reason or whole.sequential_reason

    def _catch_up_inside(self) -> Iterator[None]:
        assert self._reader
        while not self._reader.catch_up():
            yield
        if self._reader.ended:
            yield from self._next_part()

    def _next_part(self) -> Iterator[None]:
        """Go to the first frame that is later than all so far, or else to the end."""
        while True:
            self._finish_part()
            if (index := self._at.index + 1) == len(self._parts):
                if not self._end:
                    raise SourceError(f"none of its files can be read: {self.fault()}")
                return
            stats = replace(self.stats, files=index + 1)
            self._at = replace(self._at, index=index, stats=stats, inside=None)
            reader = self._begin_part()
            yield
            end = None if self._still_seconds else self._end
            if reader and end and self._at.first < end.seconds:
                yield from self._skip_overlap(reader, end)
            if reader and not reader.ended:
                return

    def _finish_part(self) -> None:
        if not (reader := self._reader):
            return
        at, steps, fault = self._at, self._steps, reader.fault()
        if not self._end or reader.seconds > self._end.last:
            is_cut_short = bool(fault) and reader.number < reader.expected_frames
            self._end = PartEnd(
                at.index, at.first, reader.seconds, self.frame_seconds, is_cut_short
            )
        # Its hardware decoder goes back to the pool, from which the next file borrows it.
        self.close()
        self._steps = steps
        if fault:
            self._note_fault(fault)

    def _note_fault(self, fault: str) -> None:
        at = self._at
        self._at = replace(at, fault=at.fault or f"{self.file}: {fault}", faults=at.faults + 1)

    def _begin_part(self) -> VideoReader | None:
        placed, is_cut = self._timeline.place(self._at, self._end)
        try:
            reader = self._open(placed)
        except SourceError as error:
            if _is_transient(error, self._folder / self._parts[placed.index].name):
                raise SourceError(f"{self.file}: {error}") from error
            at, lost = self._at, int(bool(self._still_seconds))
            stats = replace(at.stats, unreadable=at.stats.unreadable + 1)
            self._at = replace(at, stats=stats, number=at.number + lost, lost=at.lost + lost)
            self._note_fault(str(error))
            return None
        self._at, self.cuts = placed, self.cuts + is_cut
        if self._end and not (is_cut or reader.starts_at_keyframe or _MID_GOP in self._notices):
            self._notices.append(_MID_GOP)
        return reader

    def _skip_overlap(self, reader: VideoReader, end: PartEnd) -> Iterator[None]:
        """Skip the frames that the file before has had. They get no numbers."""
        first, limit = self._at.first, end.last + end.frame_seconds / 2
        while not reader.ended and reader.next_seconds < limit:
            number, lost, at = reader.number, reader.lost, self._at
            self.read(wanted=False)
            number, lost = at.number + number - reader.number, at.lost + lost - reader.lost
            self._at = replace(at, number=number, lost=lost)
            yield
        seconds = reader.seconds + self.frame_seconds - first
        self._at = with_overlap(self._at, self._parts[self._at.index], end, seconds)
        if seconds > max(_MAX_OVERLAP_SECONDS, (end.seconds - end.first) / 2):
            self._note_fault(
                f"its first {seconds:,.0f} s are left out, since the file before has that time: "
                "is it from another camera, or was the clock put back?"
            )


def _is_transient(error: SourceError, path: Path) -> bool:
    """Whether a later run may be able to read the file, so that it must not be passed over."""
    cause = error.__cause__
    is_system = isinstance(cause, OSError) and not isinstance(cause, av.FFmpegError)
    with suppress(OSError):
        return is_system or isinstance(cause, MemoryError) or not path.exists()
    return True
