"""Turns NV12 frames into packets that have their frames' times.

Note [Encoders count frames]: an encoder is given each frame's number, and its time is put back on
the packet. Only x264 would make use of real times, and decoding times that an encoder makes up
would run backwards wherever a new encoder takes over. So the n-th packet is decoded at the time of
the n-th frame, which is too late for a B-frame. Live video takes the time of a frame some places
earlier. A file moves all decoding times forward at its end, by the minimum: that keeps
its durations, and players' seeking, exact at a variable rate.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from numpy.typing import NDArray

from ...devices.base import CopyCounter
from ...errors import OutputError
from .backends import CodecSettings, EncodeOptions, open_context
from .muxer import MAX_GAP_SECONDS, TICKS_PER_SECOND, EncodedPacket, Packet

# A keyframe is not put off by a whole frame for a time that was rounded.
_SLACK_TICKS = TICKS_PER_SECOND // 1000


@dataclass(frozen=True)
class EncoderSetup:
    """What an encoder is opened with, and which hardware it may try.

    Attributes:
        size: Width and height, both even.
        rate: Nominal frames/s. It steers the bitrate, and never a frame's time.
        gpu: The CUDA index on which to try NVENC.
        threads: For a software encoder.
        using_gpu: Surrounds all that may reach the GPU. See Note [Capture needs a quiet context].
        vaapi_nodes: VAAPI is tried next, on the first of these where it starts. None is not to try.
        copies: Counts the frames that go up to VAAPI.
    """

    size: tuple[int, int]
    rate: float
    options: EncodeOptions
    gpu: int | None
    threads: int
    using_gpu: Callable[[], AbstractContextManager[object]] = nullcontext
    vaapi_nodes: Sequence[str] | None = None
    copies: CopyCounter | None = None


class Encoder:
    """One video's encoder, for one thread at a time. Every keyframe carries its own headers.

    Args:
        min_step: Ticks by which a frame is put after one of the same time.

    Attributes:
        name: FFmpeg's name for the encoder now in use.
        last_ticks: The time of the last frame. Set it to continue another encoder's video.
    """

    def __init__(self, setup: EncoderSetup, *, live: bool, min_step: int = 1) -> None:
        # SVT-AV1 takes no more than 240 frames/s.
        rate = min(max(setup.rate, 0.01), 240) if 0 < setup.rate < math.inf else 25
        self._setup, self._min_step = setup, min_step
        self._settings = CodecSettings(setup.options, rate, max(1, setup.threads), live)
        self.frame_ticks = round(TICKS_PER_SECOND / rate)
        self._keyframe_ticks = round(setup.options.keyframe_seconds * TICKS_PER_SECOND)
        # AV1 reorders inside its packets.
        self._lead_frames = self._settings.b_frames if live and setup.options.codec != "av1" else 0
        self.last_ticks: int | None = None
        self._times: dict[int, int] = {}
        self._decoding_times: deque[int] = deque()
        self._remaining: Iterator[Packet] | None = None
        self._count = self._keyframe_due = 0
        self._context: VideoCodecContext | None = self._open()

    def encode(
        self, nv12: NDArray[np.uint8], seconds: float, *, keyframe: bool = False
    ) -> list[EncodedPacket]:
        """The packets that are ready. The array is not used after the call."""
        width, height = self._setup.size
        if nv12.shape != (height * 3 // 2, width):
            raise ValueError(f"expected NV12 of shape {height * 3 // 2, width}, not {nv12.shape}")
        earlier = list(self.drain()) if self._remaining else []
        if self._context is None:
            self._context = self._open()
        frame = self._frame(nv12, self._context.pix_fmt)
        frame.pts = self._count
        ticks = self._times[self._count] = self._assign_time(seconds)
        if keyframe or not self._count or ticks >= self._keyframe_due:
            frame.pict_type = PictureType.I
            self._keyframe_due = ticks + self._keyframe_ticks - _SLACK_TICKS
        self._count += 1
        with self._gpu_guard():
            packets = self._context.encode(frame)
        if self._family == "vaapi" and self._setup.copies:
            self._setup.copies.add("pixels", "to_device", nv12.nbytes)
        return earlier + [self._with_times(packet) for packet in packets]

    def check_mp4_gap(self, seconds: float) -> None:
        """Refuse a gap that an MP4 cannot hold, where FFmpeg would silently write wrong times."""
        last = self.last_ticks
        if last is not None and seconds - last / TICKS_PER_SECOND > MAX_GAP_SECONDS:
            raise OutputError("two frames are over 6 hours apart, which an MP4 cannot hold")

    def drain(self) -> Iterator[EncodedPacket]:
        """The packets of all frames so far. The next frame gets a new encoder, and a keyframe."""
        if self._context is not None and self._count:
            with self._gpu_guard():
                packets: Iterator[Packet] = self._context.encode_lazy(None)
                # Software may take seconds, and must be stoppable in between.
                packets = iter(list(packets)) if self._family == "nvenc" else packets
                self._remaining, self._context = packets, None
        for packet in self._remaining or ():
            yield self._with_times(packet)
        self._remaining = None

    def close(self) -> None:
        with self._gpu_guard():
            self._context = self._remaining = None

    def _gpu_guard(self) -> AbstractContextManager[object]:
        return self._setup.using_gpu() if self._family == "nvenc" else nullcontext()

    def _open(self) -> VideoCodecContext:
        setup = self._setup
        with setup.using_gpu():
            context, self._family, self.software_reason = open_context(
                setup.size, self._settings, setup.gpu, setup.vaapi_nodes
            )
        self.name, self._count = context.name, 0
        return context

    def _frame(self, nv12: NDArray[np.uint8], layout: str | None) -> av.VideoFrame:
        # PyAV uploads NV12 to VAAPI, whose context then names only itself as the layout.
        if layout in ("nv12", "vaapi"):
            # x264 has made its own copy by the time that it returns. NVENC may put that off.
            owned = nv12 if self.name == "libx264" else nv12.copy()
            return av.VideoFrame.from_numpy_buffer(owned, "nv12")
        height = self._setup.size[1]
        planar = np.empty_like(nv12)
        planar[:height] = nv12[:height]
        planar[height:].reshape(2, -1)[:] = nv12[height:].reshape(-1, 2).T
        return av.VideoFrame.from_numpy_buffer(planar, "yuv420p")

    def _assign_time(self, seconds: float) -> int:
        """Gives the next frame its time. See Note [Encoders count frames]."""
        ticks = round(seconds * TICKS_PER_SECOND)
        if self.last_ticks is None:
            earlier = range(self._lead_frames, 0, -1)
            self._decoding_times.extend(ticks - places * self.frame_ticks for places in earlier)
        else:
            ticks = max(ticks, self.last_ticks + self._min_step)
        self._decoding_times.append(ticks)
        self.last_ticks = ticks
        return ticks

    def _with_times(self, packet: Packet) -> EncodedPacket:
        assert packet.pts is not None
        pts, dts = self._times.pop(packet.pts), self._decoding_times.popleft()
        return EncodedPacket(bytes(packet), pts, dts, packet.is_keyframe)


class WriteErrors:
    """Surrounds each of a writer's calls, and turns I/O and FFmpeg errors into OutputError.

    After one call has failed, all fail, since frames are missing.
    """

    def __init__(self, target: object) -> None:
        self._target = target
        self.failure: str | None = None

    def __enter__(self) -> None:
        if self.failure:
            raise OutputError(self.failure)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError | av.FFmpegError):
            self.failure = f"cannot write {self._target}: {error.strerror or error}"
            raise OutputError(self.failure) from error

    def close(self) -> None:
        self.failure = self.failure or f"cannot write {self._target}: it has been closed"


class VideoWriter:
    """Base class of the writers of files, segments and streams, which each own an encoder."""

    _encoder: Encoder

    @property
    def encoder(self) -> str:
        """FFmpeg's name for it."""
        return self._encoder.name

    @property
    def software_reason(self) -> str | None:
        """Why it is software, if hardware was offered."""
        return self._encoder.software_reason
