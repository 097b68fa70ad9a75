"""A file opened with one decoder, from its first frame or from further on."""

from __future__ import annotations

import zlib
from collections.abc import Generator, Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path

import av
import numpy as np

from ...errors import SourceError
from ...frames import UntaggedMatrix
from .decoding import Decoded, Decoding
from .demuxer import Demuxer, Numbered, TrackChoice
from .frames import SIZE_LIMIT, check_size
from .gop import DecodeHints, GopSplitter, Undecoded
from .hardware.pool import Decoder, DecoderPool, StreamFormat
from .resume_point import Target

# How many packets are searched for a first keyframe, and then for a first frame.
_MAX_OPENING_PACKETS = 10_000
# A shorter file ends before further decoders have paid for their opening.
MIN_FRAMES_TO_SHARE = 1500


class Playback:
    """Raises `HardwareFailure`, here or from `frames`, if hardware is offered and will not do.

    Likewise `Irregular`, if a shortcut will not.

    Attributes:
        frames: Those after the one from `take_first` or `jump`.
    """

    def __init__(
        self,
        path: Path,
        threads: int,
        hardware: DecoderPool | None,
        untagged: UntaggedMatrix | None,
        shortcuts: DecodeHints,
        choice: TrackChoice,
    ) -> None:
        self._shortcuts = shortcuts
        self.software_reason: str | None = None
        self._hardware, self._untagged = hardware, untagged
        self._borrowed: StreamFormat | None = None
        self._started = False
        self._first: Decoded | None = None
        self._decoding: Decoding | None = None
        self.frames: Iterator[Decoded] = iter(())
        self.demuxer = Demuxer(path, choice)
        try:
            self._start(path, threads, choice)
        except BaseException:
            self.close()
            raise

    def _start(self, path: Path, threads: int, choice: TrackChoice) -> None:
        software = self.demuxer.stream.codec_context
        size = software.width, software.height
        check_size(size, float(self.demuxer.stream.sample_aspect_ratio or 1))
        # Frames before the first keyframe refer to pictures that the file lacks.
        searched = islice(self.demuxer.packets, _MAX_OPENING_PACKETS)
        opening = list(islice(dropwhile(lambda item: not item[2].is_keyframe, searched), 1))
        if not opening:
            # None is marked, which leaves it to the decoder to find a way in.
            self.demuxer.close()
            self.demuxer = Demuxer(path, choice)
            software = self.demuxer.stream.codec_context
        codec = software.codec.canonical_name
        if self._hardware and (reason := self._hardware.why_not(codec)):
            self._hardware, self.software_reason = None, reason
        software.thread_count = 1 if self._hardware else threads
        # DV's aspect is read from the decoder, which must therefore not run ahead.
        software.thread_type = "SLICE" if codec == "dvvideo" else "AUTO"
        software.open()
        # The first frame is always decoded in software: that alone gives the container's display
        # matrix, which a reused hardware decoder knows nothing of.
        cutter = None if self._hardware else self._cutter(software, None)
        self._decoding = decoding = Decoding(self.demuxer, software, None, self._untagged, cutter)
        # A keyframe can be too damaged to be known for one.
        decoding.damaged = self.demuxer.count > 1 and self.demuxer.index_starts_at_keyframe()
        self.frames = decoding.frames(self._opening(opening))
        self._first = first = next(self.frames, None)
        self._started = True
        if first is None:
            # FFmpeg reports no size for one that is far too large.
            why = "" if all(size) else f": its size is missing, or far past {SIZE_LIMIT}"
            raise SourceError(f"it has no frame that can be decoded{why}")
        self.frame_bytes = sum(plane.buffer_size for plane in first[0].planes)
        if self._hardware:
            wanted = StreamFormat.of(software, first[0])
            self._start_hardware(self._hardware, wanted, opening, first[0].pts)

    def _opening(self, kept: list[Numbered]) -> Iterator[Numbered]:
        """All the packets. Those that the first frame takes are added to `kept`."""

        def until_first_frame() -> Iterator[Numbered]:
            yield from kept[:]
            while not self._started and (item := next(self.demuxer.packets, None)):
                if len(kept) == _MAX_OPENING_PACKETS:
                    raise SourceError(f"none of its first {len(kept):,} frames can be decoded")
                kept.append(item)
                yield item

        return chain(until_first_frame(), self.demuxer.packets)

    def _start_hardware(
        self, pool: DecoderPool, wanted: StreamFormat, opening: list[Numbered], pts: int | None
    ) -> None:
        software, self._borrowed = self._decoding, wanted
        assert software
        decoder = pool.borrow(wanted)
        cutter = self._cutter(decoder, (pool, wanted) if pool.has_many_engines else None)
        self._decoding = Decoding(self.demuxer, decoder, pool, self._untagged, cutter)
        self._decoding.damaged = software.damaged
        self._decoding.appearance.software_turn = software.appearance.turn
        self.frames = self._decoding.frames(chain(opening, self.demuxer.packets))
        self._first = next(self.frames, None)
        if self._first is None or self._first[0].pts != pts:
            raise pool.refusal(wanted)

    def _cutter(
        self, decoder: Decoder, further: tuple[DecoderPool, StreamFormat] | None
    ) -> GopSplitter | None:
        shortcuts, is_long = self._shortcuts, self.demuxer.expected_frames >= MIN_FRAMES_TO_SHARE
        further = further if is_long and shortcuts.device else None
        if (shortcuts.sampling or further) and GopSplitter.suits(shortcuts, decoder):
            return GopSplitter(shortcuts, self.demuxer, decoder, further)
        return None

    @property
    def hardware_name(self) -> str | None:
        return self._hardware.name if self._hardware else None

    @property
    def damaged(self) -> bool:
        return self._decoding is not None and self._decoding.damaged

    @property
    def lost_at_end(self) -> int:
        return self._decoding.lost_at_end if self._decoding else 0

    @property
    def frame_seconds(self) -> float:
        assert self._decoding
        return self._decoding.frame_seconds

    def checksum(self, frame: av.VideoFrame | Undecoded) -> int | None:
        """Of the first plane without its padding. Hardware may store or round it otherwise."""
        if self._hardware or isinstance(frame, Undecoded):
            return None
        plane = frame.planes[0]
        rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
        row_bytes = plane.width * frame.format.components[0].bits // 8
        return zlib.crc32(rows[::2, :row_bytes].tobytes())

    def take_first(self) -> Decoded | None:
        first, self._first = self._first, None
        return first

    def jump(self, target: Target, *, seek: bool) -> Generator[None, None, Decoded | None]:
        """Go to that frame in short steps. None if it is not found as described."""
        entry, decoding, self._first = target.entry, self._decoding, None
        assert decoding
        for mark in entry.headers:
            if decoding.fed < mark.number < entry.packet.number:
                found = yield from self.demuxer.find(mark, seek=seek)
                if not (found and decoding.take_headers(*found)):
                    return None
        found = yield from self.demuxer.find(entry.packet, seek=seek)
        if not found:
            return None
        self.frames = decoding.frames(chain([found], self.demuxer.packets), entry)
        for count, decoded in enumerate(self.frames):
            frame, timestamp, _, _, keyframe, offset, _ = decoded
            # Pictures that lead the entry refer to frames that were skipped, which is no damage.
            decoding.damaged &= count > 0
            if keyframe and keyframe.packet == entry.packet and keyframe.turn != entry.turn:
                return None  # HEVC's decoder has missed an orientation on the way.
            place = keyframe.packet.number if keyframe else -1, offset
            if place >= (target.keyframe, target.offset):
                sums = {target.checksum, self.checksum(frame)} - {None}
                right = place == (target.keyframe, target.offset) and timestamp == target.timestamp
                return decoded if right and len(sums) < 2 else None
            yield
        return None

    def close(self, *, finished: bool = False) -> None:
        # A hardware decoder must be freed now, while the caller has the GPU's context current.
        decoding, self._decoding, self._first, self.frames = self._decoding, None, None, iter(())
        if decoding:
            decoding.stop()
        if self._hardware and self._borrowed and decoding:
            # Only a decoder that saw nothing unusual is sure to be as good as new.
            appearance = decoding.appearance
            clean = finished and not (decoding.damaged or appearance.changes or appearance.sticks)
            self._hardware.give_back(self._borrowed, decoding.context if clean else None)
            self._borrowed = None
        self.demuxer.close()
