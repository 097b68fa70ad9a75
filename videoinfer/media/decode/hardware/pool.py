"""What all hardware decoders share: they are kept open from one file to the next.

Opening or closing an NVDEC decoder holds up all the others, which costs a folder of short videos a
third of its speed. A flushed decoder takes the next file that it suits at no cost.
"""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Protocol, Self

import av
from av.video.codeccontext import VideoCodecContext

from ....util.teardown import leave_to_exit
from ..parameter_sets import ParameterSets
from .memory import USUAL_PICTURES, MemoryBudget

# Within a memory budget, so many decoders may be open for each that is at work.
_KEPT_FACTOR = 4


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
    """All that a decoder is told about a stream, so that equal formats can share one.

    Attributes:
        sets: Only for a file. With them it may share a decoder with files of other formats.
    """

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
    pixel_aspect: Fraction
    sets: ParameterSets | None

    @classmethod
    def of(
        cls, context: VideoCodecContext, frame: av.VideoFrame, sets: ParameterSets | None = None
    ) -> Self:
        """From a software decoder and the first frame that it gave."""
        aspect = context.sample_aspect_ratio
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
            Fraction(aspect.numerator, aspect.denominator) if aspect else Fraction(0),
            sets,
        )

    @cached_property
    def frame_bytes(self) -> int:
        """The size of a frame on a GPU, where rows are padded."""
        pixels = av.VideoFormat(self.pixel_format)
        bits, sample_bytes = pixels.padded_bits_per_pixel, 1 + (pixels.components[0].bits > 8)
        row_bytes = -(-self.width * sample_bytes // 512) * 512
        return row_bytes * self.height * bits // (8 * sample_bytes)

    @property
    def pictures(self) -> int:
        """How many decoded pictures its decoder has room for."""
        return max(USUAL_PICTURES, self.own_pictures)

    @property
    def own_pictures(self) -> int:
        """How many the stream keeps, if that is known. HEVC's references include all."""
        waiting = self.reorder_depth if self.codec == "h264" else 0
        return self.sets.references + waiting if self.sets else 0

    def __str__(self) -> str:
        return f"{self.codec} {self.pixel_format} {self.width}x{self.height}"

    def configure(self, context: VideoCodecContext) -> None:
        context.extradata = self.extradata
        context.width, context.height = self.width, self.height
        # More threads can ask for more surfaces than the hardware has.
        context.thread_count = 1
        self.tag(context)

    def tag(self, context: VideoCodecContext) -> None:
        """Set what a decoder keeps from one stream to the next, unless that states its own."""
        context.colorspace, context.color_range = self.colorspace, self.color_range
        context.color_trc, context.color_primaries = self.color_trc, self.color_primaries
        context.reorder_depth, context.sample_aspect_ratio = self.reorder_depth, self.pixel_aspect


class HardwareFailure(Exception):
    """A hardware decoder cannot go on with a stream, so software must. The message says why."""


class DecoderPool(ABC):
    """Lends one kind of hardware decoder. Call it inside `Device.activate`. Thread-safe.

    Attributes:
        name: Its name in `--decoder` and the summary.
        title: Its name in messages.
        codecs: The codecs that are worth trying, by FFmpeg's names.
        gives_true_sizes: Its frames are cropped as the stream asks, and never rounded up.
        takes_odd_heights: Its frames are right where the height is odd.
        conceals_loss: It shows pictures whose references are missing, where FFmpeg withholds them.
        has_many_engines: A stream may use only a part of the hardware, so long files are shared.
        memory: Set it before the first `borrow`. Without it, `capacity` decoders are kept open.
    """

    name: str
    title: str
    codecs: frozenset[str]
    gives_true_sizes = False
    takes_odd_heights = True
    conceals_loss = False
    has_many_engines = False
    memory: MemoryBudget | None = None

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._idle: list[tuple[StreamFormat, Decoder]] = []
        self._lent = self._lent_bytes = 0

    def borrow(self, wanted: StreamFormat) -> Decoder:
        """A decoder for that format. Call `give_back` afterwards, even if this raises."""
        with self._lock:
            self._lent, self._lent_bytes = self._lent + 1, self._lent_bytes + self.cost(wanted)
            decoder = self._take_idle(wanted)
            evicted = [] if decoder else self._take_surplus()
        # Closing is slow, so it happens outside the lock.
        evicted.clear()
        try:
            if decoder:
                self._prepare(decoder, wanted)
                return decoder
            self._make_room(wanted)
            return self._open(wanted)
        except av.FFmpegError as error:
            raise self.refusal(wanted, error.strerror) from error

    def _take_idle(self, wanted: StreamFormat) -> Decoder | None:
        """The most recently used that suits, so that surplus decoders age and are closed first."""
        for index in reversed(range(len(self._idle))):
            if self._suits(self._idle[index][0], wanted):
                return self._idle.pop(index)[1]
        return None

    def _take_surplus(self) -> list[tuple[StreamFormat, Decoder]]:
        surplus, idle, memory = [], self._idle, self.memory
        while idle and (
            self._lent + len(idle) > self._capacity * (_KEPT_FACTOR if memory else 1)
            or (memory and self._lent_bytes + sum(self.cost(f) for f, _ in idle) > memory.limit)
        ):
            surplus.append(idle.pop(0))
        return surplus

    def _make_room(self, wanted: StreamFormat) -> None:
        while self.memory and not self.memory.has_room(wanted.frame_bytes, wanted.pictures):
            with self._lock:
                evicted, self._idle = self._idle[:1], self._idle[1:]
            if not evicted:
                raise self.refusal(wanted, "the GPU's memory is nearly full")
            evicted.clear()

    def cost(self, format: StreamFormat) -> int:
        """The bytes that its decoder counts for in `memory`."""
        return self.memory.cost(format.frame_bytes, format.pictures) if self.memory else 0

    def give_back(self, kept: StreamFormat, reusable: Decoder | None) -> None:
        if reusable is not None:
            reusable.flush_buffers()
        with self._lock:
            self._lent, self._lent_bytes = self._lent - 1, self._lent_bytes - self.cost(kept)
            if reusable is not None:
                self._idle.append((kept, reusable))

    def close(self) -> None:
        # Closing one takes a tenth of a second.
        leave_to_exit(self._idle)
        self._idle.clear()

    def why_not(self, codec: str) -> str | None:
        return None if codec in self.codecs else f"{self.title} is not used for {codec}"

    def refusal(self, what: object, cause: object = None) -> HardwareFailure:
        """The error to raise, with the decoder's own cause if it gave one."""
        if cause is None:
            return HardwareFailure(f"{self.title} does not decode {what}")
        return HardwareFailure(f"{self.title} refused {what} ({cause})")

    def _suits(self, kept: StreamFormat, wanted: StreamFormat) -> bool:
        """Whether a decoder that last had one format can take the other, after `_prepare`."""
        return kept == wanted

    def _prepare(self, decoder: Decoder, wanted: StreamFormat) -> None:  # noqa: B027
        """Undo what the last stream has left in a decoder, which has been flushed."""

    @abstractmethod
    def decoded(self, decoder: Decoder, frame: av.VideoFrame) -> bool:
        """Whether the hardware made this frame, in a layout that can be read."""

    @abstractmethod
    def _open(self, wanted: StreamFormat) -> Decoder: ...
