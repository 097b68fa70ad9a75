"""A source file's audio, made ready for its annotated video.

Each track is first written to a temporary MP4 of its own. Whatever is wrong with it shows there,
where it costs no more than that track, and its length is known before the video's index is sized.
"""

import heapq
import math
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, groupby, islice, pairwise, takewhile
from pathlib import Path
from typing import IO, Any

import av
from av.container import OutputContainer
from av.stream import Discard

from ...errors import SourceError
from ...sources.spec import SourceSpec
from ..decode.demuxer import OPEN_ARGUMENTS, Demuxer, TrackChoice
from ..decode.timestamps import DEFAULT_RATE
from ..decode.tracks import demux
from ..decode.video_reader import VideoReader
from .muxer import MAX_GAP_SECONDS, MP4_OPTIONS, Packet, copy_audio_stream

# MP4 can also hold PCM and Vorbis, but few players then read them.
_COPIED = frozenset({"aac", "ac3", "alac", "dts", "eac3", "flac", "mp2", "mp3", "opus"})
_AAC_RATES = 8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000
_AAC_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1"}
_MAX_TRACKS = 32
# A decoder needs some packets from before the start. The edit list hides them.
_PREROLL_SECONDS = 0.2
# A timestamp that is out of line by more than this is wrong, or the clock has been reset.
_JUMP_SECONDS = 0.5
# Encoded audio follows on without a gap unless its timestamps are further off than this.
_JITTER_SECONDS = 0.02
_BAD_INPUT = av.FFmpegError, SourceError, ValueError


@dataclass(frozen=True)
class _TrackWriter:
    """Copies or transcodes one audio stream of a source, with the video's times.

    Attributes:
        start: The timestamp of the first frame, in seconds.
        joins: The bytes at which recordings with other ids begin.
    """

    video: tuple[Path, TrackChoice]
    index: int
    start: float
    joins: list[int]
    stopped: Callable[[], bool]

    def write(self, file: IO[bytes], *, copy: bool) -> int:
        """Writes an MP4. Gives the number of packets, which is 0 if it cannot be done this way."""
        with ExitStack() as stack:
            demuxer = stack.enter_context(closing(Demuxer(*self.video)))
            offsets = stack.enter_context(closing(self._offsets()))
            stream = demuxer.stream.container.streams[self.index]
            if not (isinstance(stream, av.AudioStream) and stream.codec_context):
                return 0
            if copy and (self.joins or stream.codec_context.codec.canonical_name not in _COPIED):
                return 0
            demuxer.stream.discard, stream.discard = Discard.all, Discard.default
            packets = self._across_joins(demuxer, stream, stack)
            packets = _retimed(takewhile(lambda _: not self.stopped(), packets), offsets)
            count = 0
            with av.open(file, "w", "mp4", container_options=MP4_OPTIONS) as output:
                if copy:
                    target = copy_audio_stream(output, stream)
                else:
                    target = _add_aac(output, stream)
                    packets = _encoded(packets, target)
                for packet in packets:
                    packet.stream = target
                    output.mux_one(packet)
                    count += 1
            return count

    def _across_joins(
        self, demuxer: Demuxer, stream: av.AudioStream, stack: ExitStack
    ) -> Iterator[Packet]:
        """Its packets, and then those of the track that has its place in each later recording."""
        place = demuxer.stream.container.streams.audio.index(stream)
        streams: tuple[av.AudioStream, ...] = (stream,)
        for start, end in pairwise([0, *self.joins, math.inf]):
            if start:
                # Its last packet is decoded later, so it must stay open.
                container = stack.enter_context(demuxer.open_at(int(start)))
                streams = container.streams.audio[place : place + 1]
            for packet in chain.from_iterable(map(_packets, streams)):
                if (packet.pos or 0) >= end:
                    break
                yield packet

    def _offsets(self) -> Generator[float, None, None]:
        """What turns timestamps into the video's times: at first, and after each clock reset."""
        offset = -self.start
        yield offset
        with closing(Demuxer(*self.video)) as demuxer:
            step = 1 / float(demuxer.stream.guessed_rate or DEFAULT_RATE)
            tick = float(demuxer.stream.time_base or 0)
            packets = takewhile(lambda _: not self.stopped(), demuxer.packets)
            # Decoding times, since B-frames would mix those from before and after a reset.
            times = (packet.dts * tick for *_, packet in packets if packet.dts is not None)
            last = next(times, 0.0)
            for seconds, following in pairwise(times):
                if max(seconds, following) < last - _JUMP_SECONDS:
                    offset += last + step - seconds
                    yield offset
                elif following > last and not last <= seconds <= following:
                    seconds = last + step
                last = seconds


class AudioTracks:
    """The audio tracks of one source, timed from its first frame. Close it after use.

    Attributes:
        streams: Templates for the video's container.
        packet_count: The sum over all the tracks.
        message: What has been left out, and why.
    """

    def __init__(self) -> None:
        self.streams: list[av.AudioStream] = []
        self.packet_count = 0
        self.message: str | None = None
        self._stack = ExitStack()

    def read(self, source: SourceSpec, scratch: Path, stopped: Callable[[], bool]) -> None:
        """Raises OSError only if the folder `scratch` cannot be written."""
        track_number = source.track.number if source.track else None
        video = Path(source.location), TrackChoice(track=track_number)
        try:
            with closing(Demuxer(*video)) as demuxer:
                indices = [stream.index for stream in demuxer.stream.container.streams.audio]
                joins = demuxer.find_joins(stopped) if indices else []
            if joins:
                indices = [index for index in indices if _begins_before(video, index, joins[0])]
            start = _first_frame_seconds(*video) if indices else 0
        except (OSError, *_BAD_INPUT) as error:
            self.message = f"it has no sound, since its source cannot be read again ({error})"
            return
        lost = []
        for number, index in enumerate(indices, 1):
            track = _TrackWriter(video, index, start, joins, stopped)
            if number > _MAX_TRACKS or not any(self._add(track, scratch, c) for c in (True, False)):
                lost.append(str(number))
        if lost and not stopped():
            self.message = f"it lacks audio track {', '.join(lost)}, which cannot be read"

    def _add(self, track: _TrackWriter, scratch: Path, copy: bool) -> bool:
        with ExitStack() as stack, suppress(*_BAD_INPUT):
            file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            if count := track.write(file, copy=copy):
                file.seek(0)
                written = stack.enter_context(av.open(file, "r", "mp4", **OPEN_ARGUMENTS))
                if written.streams.audio and written.streams.audio[0].codec_context:
                    self.streams.append(written.streams.audio[0])
                    self.packet_count += count
                    self._stack.enter_context(stack.pop_all())
                    return True
        return False

    def packets(self) -> Iterator[tuple[float, int, Packet]]:
        """All tracks' packets in order of time, as (seconds, place in `streams`, packet)."""

        def of(place: int, stream: av.AudioStream) -> Iterator[tuple[float, int, Packet]]:
            for packet in _packets(stream):
                yield _seconds(packet) or 0, place, packet

        return heapq.merge(*map(of, range(len(self.streams)), self.streams), key=lambda x: x[0])

    def close(self) -> None:
        self._stack.close()


def _begins_before(video: tuple[Path, TrackChoice], index: int, position: int) -> bool:
    """FFmpeg also lists the streams of later recordings, if they are near the file's start."""
    with closing(Demuxer(*video)) as demuxer:
        stream: Any = demuxer.stream.container.streams[index]
        stream.discard = Discard.default
        return any((packet.pos or 0) < position for packet in islice(_packets(stream), 1))


def _first_frame_seconds(path: Path, choice: TrackChoice) -> float:
    """The first frame's timestamp. A stream that was cut may begin with packets that give none."""
    with (
        closing(Demuxer(path, choice)) as demuxer,
        closing(VideoReader(path, choice=choice)) as reader,
    ):
        reader.read(wanted=False)
        timestamp, seconds = reader.resume_point().clock.origin or (0, 0.0)
        return timestamp * float(demuxer.stream.time_base or 0) - seconds


def _seconds(packet: Packet) -> float | None:
    return None if packet.pts is None else packet.pts * float(packet.time_base)


def _packets(stream: av.AudioStream) -> Iterator[Packet]:
    """The stream's undamaged packets, as far as they can be read."""
    container: Any = stream.container
    with suppress(av.FFmpegError):
        yield from (packet for packet in demux(container, stream) if not packet.is_corrupt)


def _retimed(packets: Iterable[Packet], offsets: Iterator[float]) -> Iterator[Packet]:
    """The packets with the video's times. Those whose times would not rise are left out."""
    offset, last, end, written = next(offsets), None, 0.0, -_PREROLL_SECONDS
    for packet, following in pairwise(chain(packets, [None])):
        assert packet is not None
        seconds, after = _seconds(packet), _seconds(following) if following else None
        if seconds is None:
            seconds = -offset if last is None else end
        elif last is not None and abs(seconds - end) > _JUMP_SECONDS:
            if after is None or abs(after - end) < abs(after - seconds):
                seconds = end
            elif seconds < end:
                offset = next(offsets, offset + end - seconds)
        last, end = seconds, seconds + (packet.duration or 0) * float(packet.time_base)
        # An edit list marks what it cuts out, and what precedes a cut, to be discarded.
        is_cut = packet.is_discard and written > 0
        if written < seconds + offset < written + MAX_GAP_SECONDS and not is_cut:
            written = seconds + offset
            packet.pts = packet.dts = round(written / float(packet.time_base))
            yield packet


def _add_aac(output: OutputContainer, source: av.AudioStream) -> av.AudioStream:
    given = source.codec_context
    rate = next((rate for rate in _AAC_RATES if rate >= given.rate), _AAC_RATES[-1])
    layout = _AAC_LAYOUTS.get(given.layout.nb_channels, "stereo")
    stream = output.add_stream("aac", rate, layout=layout)
    stream.metadata["language"], stream.disposition = source.language or "und", source.disposition
    return stream


def _encoded(packets: Iterable[Packet], target: av.AudioStream) -> Iterator[Packet]:
    end, rate = None, target.codec_context.rate
    for frame in _decoded(packets, target):
        start = (end or 0) if frame.time is None else round(frame.time * rate)
        if end is not None and start < end + _JITTER_SECONDS * rate:
            if start < end - _JITTER_SECONDS * rate:
                continue
            start = end
        frame.pts, frame.time_base, end = start, Fraction(1, rate), start + frame.samples
        yield from target.encode(frame)
    yield from target.encode()


def _decoded(packets: Iterable[Packet], target: av.AudioStream) -> Iterator[av.AudioFrame]:
    """The packets' frames, resampled to the target's format. What cannot be decoded is left out."""

    def frames() -> Iterator[Any]:
        for packet in packets:
            with suppress(av.FFmpegError):
                yield from packet.decode()

    wanted = target.codec_context
    for _, alike in groupby(frames(), lambda f: (f.format.name, f.layout.name, f.rate)):
        resampler = av.AudioResampler(wanted.format, wanted.layout, wanted.rate)
        for frame in chain(alike, [None]):
            yield from resampler.resample(frame)
