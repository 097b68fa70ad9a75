"""What all hardware decoders share: they are kept open from one file to the next.

Opening or closing an NVDEC decoder holds up all the others, which costs a folder of short videos a
third of its speed. A flushed decoder takes the next file of the same format at no cost.
"""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol, Self

import av
from av.video.codeccontext import VideoCodecContext


class Decoder(Protocol):
    """The part of PyAV's codec context that reading needs. Frames carry their packet's `pts`."""

    width: int
    height: int
    sample_aspect_ratio: Any
    thread_count: int

    def decode(self, packet: Any) -> list[av.VideoFrame]:
        """With None, the frames that it still holds. Raises FFmpegError or `HardwareFailure`."""

    def flush_buffers(self) -> None: ...


def decode_alone(context: Decoder, keyframe: Any) -> av.VideoFrame | None:
    """A keyframe's picture at once, however the stream is reordered."""
    if keyframe.is_discard:
        shown = av.Packet(keyframe.size)
        shown.update(bytes(keyframe))
        keyframe = shown
    try:
        return next(iter([*context.decode(keyframe), *context.decode(None)]), None)
    finally:
        context.flush_buffers()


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
    color_trc: int
    color_primaries: int
    reorder_depth: int

    @classmethod
    def of(cls, context: VideoCodecContext, frame: av.VideoFrame) -> Self:
        """From a software decoder and the first frame that it gave."""
        return cls(
            context.codec.canonical_name,
            context.extradata,
            frame.width,
            frame.height,
            frame.format.name,
            frame.colorspace,
            frame.color_range,
            frame.color_trc,
            frame.color_primaries,
            context.reorder_depth,
        )

    def __str__(self) -> str:
        return f"{self.codec} {self.pixel_format} {self.width}x{self.height}"

    def configure(self, context: VideoCodecContext) -> None:
        context.extradata = self.extradata
        context.width, context.height = self.width, self.height
        context.colorspace, context.color_range = self.colorspace, self.color_range
        context.color_trc, context.color_primaries = self.color_trc, self.color_primaries
        context.reorder_depth = self.reorder_depth
        # More threads can ask for more surfaces than the hardware has.
        context.thread_count = 1


class HardwareFailure(Exception):
    """A hardware decoder cannot go on with a stream, so software must. The message says why."""


class DecoderPool(ABC):
    """Lends one kind of hardware decoder. Call it inside `Device.activate`. Thread-safe.

    Attributes:
        name: As in `--decoder` and the summary.
        title: As in messages.
        codecs: Those that are worth trying, by FFmpeg's names.
        gives_true_sizes: Its frames are cropped as the stream asks, and never rounded up.
        conceals_loss: It shows pictures whose references are missing, where FFmpeg withholds them.
        has_many_engines: A stream may use only a part of the hardware, so long files are shared.
    """

    name: str
    title: str
    codecs: frozenset[str]
    gives_true_sizes = False
    takes_odd_heights = True
    conceals_loss = False
    has_many_engines = False

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._idle: list[tuple[StreamFormat, Decoder]] = []
        self._lent = 0

    def borrow(self, wanted: StreamFormat) -> Decoder:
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
        try:
            return self._open(wanted)
        except av.FFmpegError as error:
            raise self.refusal(wanted, error.strerror) from error

    def give_back(self, kept: StreamFormat, reusable: Decoder | None) -> None:
        if reusable is not None:
            reusable.flush_buffers()
        with self._lock:
            self._lent -= 1
            if reusable is not None:
                self._idle.append((kept, reusable))

    def close(self) -> None:
        self._idle.clear()

    def why_not(self, codec: str) -> str | None:
        return None if codec in self.codecs else f"{self.title} is not used for {codec}"

    def refusal(self, what: object, cause: object = None) -> HardwareFailure:
        """With the cause that the decoder gave, or none if it just did not deliver."""
        if cause is None:
            return HardwareFailure(f"{self.title} does not decode {what}")
        return HardwareFailure(f"{self.title} refused {what} ({cause})")

    @abstractmethod
    def decoded(self, decoder: Decoder, frame: av.VideoFrame) -> bool:
        """Whether the hardware made this frame, in a layout that can be read."""

    @abstractmethod
    def _open(self, wanted: StreamFormat) -> Decoder: ...
