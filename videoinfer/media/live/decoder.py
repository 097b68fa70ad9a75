"""The decoder of one live source, on NVDEC where it can and in software where it must."""

from __future__ import annotations

import threading
from typing import Any

import av
from av.video.codeccontext import VideoCodecContext

from ...errors import SourceError
from ...pictures import ColourStandard, Picture
from ..frames import FrameWrapper, display_turn, yuv_layout
from ..nvdec import NVDEC_CODECS, NvdecPool, StreamFormat
from .supply import Track

# The driver opens one decoder at a time. If feeds queued there, they would hold every thread of
# the pool for seconds, and starve the feeds that are already running.
_opening_turn = threading.Lock()


def _decode_alone(context: VideoCodecContext, keyframe: Any) -> av.VideoFrame | None:
    """A keyframe's picture at once, however the stream is reordered."""
    if keyframe.is_discard:
        shown = av.Packet(keyframe.size)
        shown.update(bytes(keyframe))
        keyframe = shown
    try:
        return next(iter([*context.decode(keyframe), *context.decode(None)]), None)
    finally:
        context.flush_buffers()


class LiveDecoder:
    """For one thread at a time. `prepare` it at a keyframe before decoding from there.

    Attributes:
        name: "nvdec", "software" or "nvdec+software", as for a file; None until it is open.
    """

    def __init__(
        self, codec_threads: int, nvdec: NvdecPool | None, untagged: ColourStandard | None
    ) -> None:
        self.name: str | None = None
        self.software_reason: str | None = None
        self.frame_bytes = 0
        self._codec_threads = codec_threads
        self._nvdec = nvdec
        self._untagged = untagged
        self._borrowed: StreamFormat | None = None
        self._context: VideoCodecContext | None = None
        self._software: VideoCodecContext | None = None
        self._signature: tuple[object, ...] = ()
        self._format_changed = False
        self._just_flushed = False
        self._spoilt = False

    def prepare(self, track: Track, keyframe: Any, *, is_first: bool) -> bool:
        """False if it must be tried again, because another feed is opening a decoder.

        Raises:
            SourceError: The keyframe cannot be decoded.
        """
        if track.software is self._software and not (
            self._spoilt or (is_first and self._format_changed)
        ):
            return True
        uses_nvdec = self._nvdec and track.software.codec.canonical_name in NVDEC_CODECS
        if uses_nvdec and not _opening_turn.acquire(blocking=False):
            return False
        try:
            self._open(track, keyframe, is_first=is_first)
        except av.FFmpegError as error:
            raise SourceError(f"a keyframe cannot be decoded ({error.strerror})") from None
        finally:
            if uses_nvdec:
                _opening_turn.release()
        return True

    def _open(self, track: Track, keyframe: Any, *, is_first: bool) -> None:
        # What the container says of the pixels holds for the start, and the video may have changed.
        aspect = track.pixel_aspect if is_first or not self._format_changed else None
        self._software, software = None, track.software
        if not software.is_open:
            # Each frame thread would delay the picture by a frame.
            software.thread_type = "SLICE"
            software.thread_count = self._codec_threads
            if software.codec.name == "libdav1d":
                software.options = {"max_frame_delay": "1"}
        # As for a file, only software gives the display matrix and the true size.
        first = _decode_alone(software, keyframe)
        if first is None:
            raise SourceError("a keyframe gave no picture")
        self._turn = display_turn(first, software.codec.canonical_name)
        self._size = first.width, first.height
        self._aspect = aspect or float(software.sample_aspect_ratio or 1)
        self.frame_bytes = sum(plane.buffer_size for plane in first.planes)
        self.close()
        self._context, self.name, self.software_reason = software, "software", None
        if self._nvdec:
            wanted = StreamFormat.of(software, first)
            self.software_reason = self._open_nvdec(self._nvdec, wanted, keyframe)
            if self.software_reason:
                self._spoilt = True
                self.close()
                self._context = software
        self._software, self._signature = software, ()
        self._format_changed = self._spoilt = False

    def _open_nvdec(self, pool: NvdecPool, wanted: StreamFormat, keyframe: Any) -> str | None:
        """Move to NVDEC, or say why not."""
        what = f"{wanted.codec} {wanted.pixel_format} {wanted.width}x{wanted.height}"
        if wanted.codec not in NVDEC_CODECS:
            return f"NVDEC is not used for {wanted.codec}"
        self._borrowed = wanted
        try:
            context = pool.borrow(wanted)
            frame = _decode_alone(context, keyframe)
        except av.FFmpegError as error:
            return f"NVDEC refused {what} ({error.strerror})"
        if frame is None or frame.sw_format is None or not yuv_layout(frame.sw_format.name):
            return f"NVDEC does not decode {what}"
        self._context, self.name = context, "nvdec"
        return None

    def decode(self, packet: Any) -> list[av.VideoFrame]:
        """With None, the frames that it still holds."""
        assert self._context
        try:
            return self._context.decode(packet)
        except av.FFmpegError as error:
            # Bad data passes, but a decoder that cannot even start again may be at fault itself.
            self._spoilt |= self._just_flushed or not isinstance(error, av.InvalidDataError)
            raise SourceError(f"a frame cannot be decoded ({error.strerror})") from None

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
            frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range
        )  # fmt: skip
        if signature != self._signature:
            self._change_format(frame)
            self._signature = signature
        self._just_flushed = False
        try:
            return self._wrapper.wrap(frame) if wanted else None
        except av.FFmpegError as error:
            raise SourceError(f"a frame cannot be converted ({error.strerror})") from None

    def _change_format(self, frame: av.VideoFrame) -> None:
        assert self._context
        if self._signature:
            self._format_changed = True
            if self._just_flushed and self._borrowed:
                # A flushed decoder does not notice the change, and keeps surfaces of the old size.
                self._spoilt = True
                raise SourceError("the video changed its format while frames were dropped")
            self._size = frame.width, frame.height
            self._aspect = float(self._context.sample_aspect_ratio or self._aspect)
            self.frame_bytes = sum(plane.buffer_size for plane in frame.planes)
        self._wrapper = FrameWrapper(frame, self._size, self._turn, self._aspect)
        if self.name == "nvdec" and not self._wrapper.on_device:
            self.name = "nvdec+software"
            self.software_reason = f"the video changed to {frame.format.name}, beyond NVDEC"

    def close(self) -> None:
        if self._nvdec and self._borrowed:
            # Only a decoder that saw nothing unusual is sure to be as good as new.
            clean = not (self._spoilt or self._format_changed)
            self._nvdec.give_back(self._borrowed, self._context if clean else None)
        self._borrowed = self._context = self._software = None
