"""The decoder of one live source, in hardware where it can and in software where it must."""

from __future__ import annotations

import threading
from typing import Any

import av
from av.video.codeccontext import VideoCodecContext

from ....errors import SourceError
from ....frames import Picture, UntaggedMatrix
from ..appearance import DisplayGeometry
from ..frames import check_size
from ..hardware.pool import Decoder, DecoderPool, HardwareFailure, StreamFormat, decode_alone
from ..headers import Headers
from .supply import StreamInfo

# The driver opens one decoder at a time. If feeds queued there, they would hold every thread of
# the pool for seconds, and starve the feeds that are already running.
_opening_turn = threading.Lock()
# One failure may be a lost packet. So many in a row mean that the stream does not suit.
_MAX_FAILURES = 3


class LiveDecoder:
    """For one thread at a time. `prepare` it at a keyframe before decoding from there.

    Attributes:
        name: The pool's or "software", whichever is at work now; None until one is open.
    """

    def __init__(
        self, codec_threads: int, hardware: DecoderPool | None, untagged: UntaggedMatrix | None
    ) -> None:
        self.name: str | None = None
        self.software_reason: str | None = None
        self._codec_threads = codec_threads
        self._hardware = hardware
        self._untagged = untagged
        self._borrowed: StreamFormat | None = None
        self._context: Decoder | None = None
        self._software: VideoCodecContext | None = None
        self._appearance: DisplayGeometry | None = None
        self._header: bytes | None = None
        self._signature: tuple[object, ...] = ()
        self._changed = False
        self._just_flushed = False
        self._spoilt = False
        self._failures: list[str] = []

    def prepare(self, track: StreamInfo, keyframe: Any, *, is_first: bool) -> bool:
        """False if it must be tried again, because another feed is opening a decoder.

        Raises:
            SourceError: The keyframe cannot be decoded.
        """
        # A flushed NVDEC decoder may miss a change of format, and keep surfaces of the old size.
        header = Headers(track.software).find(keyframe)
        may_differ = (
            self._borrowed and header is not None and (self._changed or header != self._header)
        )
        is_outdated = self._spoilt or (self._changed and is_first) or may_differ
        if track.software is self._software and not is_outdated:
            return True
        takes_turn = self._hardware and track.software.codec.canonical_name in self._hardware.codecs
        if takes_turn and not _opening_turn.acquire(blocking=False):
            return False
        try:
            self._changed |= track.software is self._software and bool(may_differ)
            self._open(track, keyframe, is_first=is_first)
            self._header = header
        except av.FFmpegError as error:
            raise SourceError(f"a keyframe cannot be decoded ({error.strerror})") from None
        finally:
            if takes_turn:
                _opening_turn.release()
        return True

    def _open(self, track: StreamInfo, keyframe: Any, *, is_first: bool) -> None:
        stated_aspect = track.pixel_aspect if is_first or not self._changed else None
        self._software, software = None, track.software
        if not software.is_open:
            check_size((software.width, software.height))
            # Each frame thread would delay the picture by a frame.
            software.thread_type = "SLICE"
            software.thread_count = self._codec_threads
            if software.codec.name == "libdav1d":
                software.options = {"max_frame_delay": "1"}
        # As for a file, only software gives the container's display matrix.
        first = decode_alone(software, keyframe)
        if first is None:
            raise SourceError("a keyframe gave no picture")
        appearance = DisplayGeometry(software, None, self._untagged, track.crop)
        appearance.pixel_aspect = stated_aspect or float(software.sample_aspect_ratio or 1)
        appearance.wrapper(first, new_sequence=False)
        self.close()
        self._context, self._appearance = software, appearance
        self.name, self.software_reason = "software", None
        if self._hardware:
            try:
                self._open_hardware(
                    self._hardware, StreamFormat.of(software, first), track, keyframe
                )
            except HardwareFailure as failure:
                self.software_reason, self._spoilt = str(failure), True
                self.close()
                self._context, self._appearance = software, appearance
        self._first_aspects = self._context.sample_aspect_ratio, appearance.pixel_aspect
        self._software, self._signature = software, ()
        self._changed = self._spoilt = False

    def _open_hardware(
        self, pool: DecoderPool, wanted: StreamFormat, track: StreamInfo, keyframe: Any
    ) -> None:
        if reason := pool.why_not(wanted.codec) or self._given_up():
            raise HardwareFailure(reason)
        self._borrowed = wanted
        context = pool.borrow(wanted)
        try:
            frame = decode_alone(context, keyframe)
        except av.FFmpegError as error:
            raise pool.refusal(wanted, error.strerror) from None
        if frame is None:
            raise pool.refusal(wanted)
        appearance = DisplayGeometry(context, pool, self._untagged, track.crop)
        assert self._appearance
        appearance.software_turn = self._appearance.turn
        appearance.pixel_aspect = self._appearance.pixel_aspect
        appearance.wrapper(frame, new_sequence=False)
        self._context, self._appearance, self.name = context, appearance, pool.name

    def _given_up(self) -> str | None:
        """Why not to try the hardware this time."""
        return self._failures.pop() if len(self._failures) >= _MAX_FAILURES else None

    def decode(self, packet: Any) -> list[av.VideoFrame]:
        """With None, the frames that it still holds."""
        assert self._context
        try:
            return self._context.decode(packet)
        except av.FFmpegError as error:
            # Bad data passes, but a decoder that cannot even start again may be at fault itself.
            self._spoilt |= self._just_flushed or not isinstance(error, av.InvalidDataError)
            raise SourceError(f"a frame cannot be decoded ({error.strerror})") from None
        except HardwareFailure as failure:
            self._spoilt = True
            self._failures.append(str(failure))
            raise SourceError(str(failure)) from None

    def flush(self) -> None:
        """Forget all frames, so as to start again at a keyframe."""
        if self._context and not self._just_flushed:
            self._context.flush_buffers()
            self._just_flushed = True

    def picture(self, frame: av.VideoFrame, *, wanted: bool) -> Picture | None:
        """Call it for every frame, wanted or not.

        Raises:
            SourceError: The frame is not fit for use.
        """
        if frame.is_corrupt:
            raise SourceError("a frame is damaged")
        signature = (
            frame.width, frame.height, frame.format.name,
            frame.colorspace, frame.color_range, frame.rotation,
        )  # fmt: skip
        if signature != self._signature or frame.key_frame:
            self._look_again(frame, signature)
        self._just_flushed = False
        try:
            return self._wrapper.wrap(frame) if wanted else None
        except av.FFmpegError as error:
            raise SourceError(f"a frame cannot be converted ({error.strerror})") from None

    def _look_again(self, frame: av.VideoFrame, signature: tuple[object, ...]) -> None:
        assert self._context and self._appearance
        if self._signature and signature[:3] != self._signature[:3]:
            self._changed = True
            if self._just_flushed and self._borrowed:
                # In a codec whose keyframes `prepare` cannot read.
                self._spoilt = True
                raise SourceError("the video changed its format while frames were dropped")
        if frame.key_frame:
            if not self._just_flushed and self._signature:
                self._failures.clear()
            # The container's aspect overrides the one that the stream began with, not others.
            coded, (first_coded, stated) = self._context.sample_aspect_ratio, self._first_aspects
            self._appearance.pixel_aspect = stated if coded == first_coded else float(coded or 1)
        try:
            self._wrapper = self._appearance.wrapper(frame, new_sequence=False)
        except HardwareFailure as failure:
            # The next keyframe moves it to software.
            self._spoilt = True
            raise SourceError(str(failure)) from None
        self._changed |= self._appearance.changes > 0
        self._signature = signature

    def close(self) -> None:
        if self._hardware and self._borrowed:
            # Only a decoder that saw nothing unusual is sure to be as good as new.
            sticks = self._appearance is not None and self._appearance.sticks
            clean = not (self._spoilt or self._changed or sticks)
            self._hardware.give_back(self._borrowed, self._context if clean else None)
        # A hardware decoder must be freed now, while the caller has the GPU's context current.
        self._borrowed = self._context = self._software = self._appearance = None
