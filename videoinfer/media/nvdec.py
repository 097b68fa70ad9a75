"""NVDEC decoders, kept open from one file to the next.

Opening or closing a decoder holds up all the others, which costs a folder of short videos a third
of its speed. A flushed decoder takes the next file of the same format at no cost.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import cast

import av
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext

from .frames import yuv_layout

NVDEC_CODECS = frozenset(
    {"av1", "h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4", "vc1", "vp8", "vp9"}
)


@dataclass(frozen=True)
class StreamFormat:
    """All that a decoder is told about a stream, so that equal formats can share one."""

    codec: str
    extradata: bytes | None
    width: int
    height: int
    pixel_format: str
    colorspace: int
    color_range: int
    reorder_depth: int

    @classmethod
    def of(cls, context: VideoCodecContext, frame: av.VideoFrame) -> StreamFormat:
        """From a software decoder and the first frame that it gave."""
        return cls(
            context.codec.canonical_name,
            context.extradata,
            frame.width,
            frame.height,
            frame.format.name,
            frame.colorspace,
            frame.color_range,
            context.reorder_depth,
        )

    def configure(self, context: VideoCodecContext) -> None:
        context.extradata = self.extradata
        context.width, context.height = self.width, self.height
        context.colorspace, context.color_range = self.colorspace, self.color_range
        context.reorder_depth = self.reorder_depth
        # More threads can ask for more surfaces than NVDEC has.
        context.thread_count = 1


class NvdecFailure(Exception):
    """NVDEC cannot go on with a stream. The message says why."""


class NvdecPool:
    """Lends decoders. Call it with the GPU's primary context current. Thread-safe."""

    def __init__(self, gpu_index: int, *, capacity: int) -> None:
        self._gpu_index = gpu_index
        self._capacity = capacity
        self._lock = threading.Lock()
        self._idle: list[tuple[StreamFormat, VideoCodecContext]] = []
        self._lent = 0

    def borrow(self, wanted: StreamFormat) -> VideoCodecContext:
        """A decoder for that format. Call `give_back` afterwards, even if this raises."""
        with self._lock:
            self._lent += 1
            for index, (kept, _) in enumerate(self._idle):
                if kept == wanted:
                    return self._idle.pop(index)[1]
            surplus = max(0, self._lent + len(self._idle) - self._capacity)
            evicted, self._idle = self._idle[:surplus], self._idle[surplus:]
        # Closing is slow, so it happens outside the lock.
        evicted.clear()
        return self._open(wanted)

    def give_back(self, kept: StreamFormat, reusable: VideoCodecContext | None) -> None:
        if reusable is not None:
            reusable.flush_buffers()
        with self._lock:
            self._lent -= 1
            if reusable is not None:
                self._idle.append((kept, reusable))

    def decoded(self, frame: av.VideoFrame) -> bool:
        """Whether NVDEC made this frame: FFmpeg silently turns to software where it refuses."""
        return frame.sw_format is not None and yuv_layout(frame.sw_format.name) is not None

    def close(self) -> None:
        self._idle.clear()

    def _open(self, wanted: StreamFormat) -> VideoCodecContext:
        # FFmpeg cannot open the primary context itself once CuPy has: it wants other flags.
        acceleration = HWAccel(
            "cuda",
            device=str(self._gpu_index),
            is_hw_owned=True,
            options={"primary_ctx": "0", "current_ctx": "1"},
        )
        context = cast(VideoCodecContext, av.CodecContext.create(wanted.codec, "r", acceleration))
        wanted.configure(context)
        return context
