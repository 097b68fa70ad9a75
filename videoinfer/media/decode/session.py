"""One decoder at work on one stream, for files and cameras alike."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from ...config import Sampling
from ...frames import Crop, DevicePicture, HostPicture, Picture, PictureFormat, UntaggedMatrix
from . import formats
from .hardware.pool import Decoder, DecoderPool, HardwareFailure, StreamFormat, decode_alone
from .nal import ParameterSet, first_units, length_size
from .parameter_sets import ParameterSets
from .timestamps import DEFAULT_RATE, Rate, Timestamps, stated_rate

UPRIGHT = (1, 0, 0, 1)
# These can state an orientation for each frame.
_ORIENTED_CODECS = frozenset({"h264", "hevc", "mjpeg"})
_MAX_CREDIBLE_RATE = 240
# By codec, the bytes with which a sequence header may begin, and those of a PPS.
_SEQUENCE = {
    "h264": b"\x07\x27\x47\x67",
    "hevc": b"\x42",
    "mpeg1video": b"\xb3",
    "mpeg2video": b"\xb3",
    "mpeg4": bytes(range(0x20, 0x30)),
}
_PICTURE_PARAMETERS = {"h264": b"\x08\x28\x48\x68", "hevc": b"\x44"}


@dataclass(frozen=True)
class DecodeOptions:
    """The settings of a reader, whether of a file or of a live source.

    Attributes:
        codec_threads: For each software decoder.
        hardware: Where to borrow decoders. None means software.
        untagged: The matrix for video that names none. By default it follows the height.
        sampling: Frames that it does not take come without their pictures.
        rate: Frames a second, for video that states none.
    """

    codec_threads: int = 1
    hardware: DecoderPool | None = None
    untagged: UntaggedMatrix | None = None
    sampling: Sampling | None = None
    rate: float | None = None


@dataclass(frozen=True, slots=True, eq=False)
class StreamInfo:
    """The video of one connection, or of one pass through a file. It outlives its container.

    Attributes:
        software: FFmpeg's software decoder for it.
        tick_seconds: The unit of its timestamps.
        pixel_aspect: The container's. It overrides the one that the codec begins with.
        start_seconds: For a pass through a file, how long all passes before it were.
        notices: Messages for the user that are not faults.
    """

    software: VideoCodecContext
    tick_seconds: float
    frame_seconds: float
    pixel_aspect: float | None
    crop: Crop
    start_seconds: float | None = None
    notices: tuple[str, ...] = ()

    @classmethod
    def of_live(cls, stream: av.VideoStream, *, bare: bool, rate: float | None) -> Self:
        """A `bare` stream's pixel aspect comes from wherever probing stopped, so it is left out."""
        own = Rate.of(stream, rate)
        # A short probe may take the time base for the rate.
        is_credible = own.is_raw or own.frame_seconds * _MAX_CREDIBLE_RATE >= 1
        crop = formats.stated_crop(stream)
        return cls(
            stream.codec_context,
            own.tick_seconds,
            own.frame_seconds if is_credible else 1 / DEFAULT_RATE,
            None if bare else formats.stated_aspect(stream, crop) or None,
            crop,
            notices=(own.notice,) if own.notice else (),
        )


@dataclass(frozen=True)
class SequenceInfo:
    """What a sequence header says: a stored size, a pixel aspect or 0, and perhaps a rate."""

    size: tuple[int, int]
    pixel_aspect: float
    rate: float | None


class SequenceHeaderReader:
    """Finds and reads the sequence headers of one stream, which may change as it runs."""

    def __init__(self, context: VideoCodecContext) -> None:
        self._codec, self._extradata = context.codec.canonical_name, context.extradata
        self._length_bytes = length_size(self._codec, self._extradata)

    def find(self, keyframe: Any) -> bytes | None:
        """The sequence header that the packet carries."""
        if keyframe.has_sidedata("new_extradata"):
            return bytes(keyframe.get_sidedata("new_extradata"))
        header = self._unit(keyframe, _SEQUENCE)
        # After its size, aspect and rate, MPEG-2 gives a bit rate, which may vary.
        return header[:5] if header and header[0] == 0xB3 else header

    def has_picture_parameters(self, keyframe: Any) -> bool:
        return self._unit(keyframe, _PICTURE_PARAMETERS) is not None

    def _unit(self, packet: Any, kinds: dict[str, bytes]) -> bytes | None:
        if not (first_bytes := kinds.get(self._codec)):
            return None
        units = first_units(packet, self._length_bytes)
        return next((unit for unit in units if unit[0] in first_bytes), None)

    def parse(self, keyframe: Any) -> SequenceInfo | None:
        """What its sequence header says, found by decoding the keyframe alone.

        PyAV's frames do not tell their pixel aspect, and the stream's own decoder has run ahead
        by the time that a frame comes out, further with more threads.
        """
        if self._codec not in _SEQUENCE:
            return None
        context = cast(VideoCodecContext, av.CodecContext.create(self._codec, "r"))
        context.extradata, context.thread_count = self._extradata, 1
        try:
            context.decode(keyframe)
        except MemoryError:
            raise
        except av.FFmpegError:
            return None
        aspect = float(context.sample_aspect_ratio or 0)
        return SequenceInfo((context.width, context.height), aspect, stated_rate(context))


@dataclass(slots=True, eq=False)
class FrameWrapper:
    """Makes pictures of frames that share a size, pixel format and colour tags.

    Attributes:
        interlaced_format: For frames that say they are interlaced. Broadcasts switch from frame to
            frame, which needs no new wrapper or decoder.
        convert: None if the frames can be read in place.
    """

    format: PictureFormat
    interlaced_format: PictureFormat
    on_device: bool
    convert: formats.Conversion | None

    def wrap(self, frame: av.VideoFrame) -> Picture:
        format = self.interlaced_format if frame.interlaced_frame else self.format
        if self.on_device:
            planes = frame.planes
            pointers = tuple([plane.buffer_ptr for plane in planes])
            pitches = tuple([plane.line_size for plane in planes])
            return DevicePicture(format, pointers, pitches, frame)
        if self.convert:
            return self.convert(frame, format)
        layout = format.layout
        views = []
        for plane, components in zip(frame.planes, layout.planes, strict=True):
            rows = np.frombuffer(memoryview(plane), layout.dtype).reshape(plane.height, -1)
            rows = rows[:: 1 if plane.line_size > 0 else -1, : plane.width * components]
            views.append(rows.reshape(plane.height, plane.width, components))
        return HostPicture(format, tuple(views))


class DecodeSession:
    """A decoder for one stream, with its frames' timestamps and formats. For one thread at a time.

    Every stream begins in software: that alone gives the container's display matrix, of which a
    reused hardware decoder knows nothing. `on_hardware` then gives the session that takes over.
    What to do about an error is up to the reader: a file seeks, and a camera waits for a keyframe.

    Args:
        low_delay: Give each frame as early as possible, at some cost in speed.

    Attributes:
        name: The decoder's name, as in the summary.
        pool: The pool that lent `decoder`, or None for software.
        offered: The pool that `on_hardware` would borrow from, if it takes this codec.
        software_reason: Why the hardware of the options is not offered.
        orientation: The display matrix in force, row by row.
        sequence_info: What the latest sequence header says. The reader sets it, if it knows.
        pixel_aspect: The pixel aspect in force, which the reader also sets.
        format_changed: The frames have not all had the same format.
    """

    def __init__(
        self, stream: StreamInfo, options: DecodeOptions, *, low_delay: bool = False
    ) -> None:
        software, hardware = stream.software, options.hardware
        self.stream, self.options = stream, options
        self.codec = software.codec.canonical_name
        self.software_reason = hardware.why_not(self.codec) if hardware else None
        self.offered = None if self.software_reason else hardware
        self.decoder: Decoder = software
        self.name = "software"
        self.pool: DecoderPool | None = None
        self.hardware_format: StreamFormat | None = None
        self.orientation: tuple[float, ...] | None = None
        self.sequence_info: SequenceInfo | None = None
        self.pixel_aspect = 1.0
        self.format_changed = False
        self._software_orientation: tuple[float, ...] | None = None
        self._container_orientation: tuple[float, ...] | None = None
        # HEVC's decoder has met an orientation that no flush will make it forget.
        self._keeps_orientation = False
        self._signature: tuple[object, ...] = ()
        self._description: tuple[object, ...] = ()
        self.reset_timestamps()
        if not software.is_open:
            self._open_software(software, low_delay=low_delay)

    def _open_software(self, software: VideoCodecContext, *, low_delay: bool) -> None:
        formats.check_size((software.width, software.height))
        # A file that hardware fails on is opened again, whereas a camera goes on with this decoder.
        is_probe = self.offered and not low_delay
        software.thread_count = 1 if is_probe else self.options.codec_threads
        if is_probe:
            # Nothing reads its pixels, and this saves a quarter of the time.
            software.options = {"skip_loop_filter": "all"}
        # Each frame thread delays the picture by a frame. DV's aspect is read from the decoder,
        # which must therefore not run ahead either.
        software.thread_type = "SLICE" if low_delay or self.codec == "dvvideo" else "AUTO"
        if low_delay and software.codec.name == "libdav1d":
            software.options = {"max_frame_delay": "1"}
        software.open()

    def on_hardware(
        self, first: av.VideoFrame, trial: Any = None, sets: ParameterSets | None = None
    ) -> Self:
        """A session on a borrowed decoder, given the first frame that this one has wrapped.

        With `trial`, a keyframe's packet, the decoder must first show that it can decode that.
        With `sets`, it may be one that has had other parameter sets.

        Raises:
            HardwareFailure: None can be opened, or it fails the trial.
        """
        pool, wanted = self.offered, StreamFormat.of(self.stream.software, first, sets)
        assert pool
        session = type(self)(self.stream, self.options)
        session.pool, session.name, session.hardware_format = pool, pool.name, wanted
        session._software_orientation, session.pixel_aspect = self.orientation, self.pixel_aspect
        try:
            session.decoder = pool.borrow(wanted)
            if trial is not None:
                session._try_keyframe(trial, pool)
        except BaseException:
            session.close()
            raise
        return session

    def _try_keyframe(self, keyframe: Any, pool: DecoderPool) -> None:
        try:
            frame = decode_alone(self.decoder, keyframe)
        except av.FFmpegError as error:
            raise pool.refusal(self.hardware_format, error.strerror) from None
        if frame is None:
            raise pool.refusal(self.hardware_format)
        self.wrapper(frame, True)

    def reset_timestamps(self) -> None:
        """Call it before packets that do not follow the last, as after a seek."""
        outlier_seconds = max(2, 8 * self.stream.frame_seconds)
        self.timestamps = Timestamps(outlier_seconds / (self.stream.tick_seconds or 1))

    def wrapper(
        self, frame: av.VideoFrame, is_keyframe: bool, starts_sequence: bool = False
    ) -> FrameWrapper:
        """The wrapper that makes a picture of this frame. Call it for every frame, wanted or not.

        Raises:
            HardwareFailure: The hardware has not made the frame as it should be.
            FrameTooLarge: It is past the size limit.
        """
        signature = (
            frame.width, frame.height, frame.format.name,
            frame.colorspace, frame.color_range, frame.rotation,
        )  # fmt: skip
        if is_keyframe or signature != self._signature:
            self.format_changed |= signature != self._signature and self.is_resized(frame)
            self._update_wrapper(frame, self._update_orientation(frame, starts_sequence))
            self._signature = signature
        return self._wrapper

    def is_resized(self, frame: av.VideoFrame) -> bool:
        """Whether its size or pixel format is not that of the last frame."""
        return self._signature[:3] not in ((), (frame.width, frame.height, frame.format.name))

    def _update_orientation(self, frame: av.VideoFrame, starts_sequence: bool) -> tuple[float, ...]:
        codec, orientation = self.codec, self.orientation
        is_stated = codec in _ORIENTED_CODECS and "DISPLAYMATRIX" in frame.side_data
        self._keeps_orientation |= is_stated and codec == "hevc"
        if orientation is None or is_stated:
            orientation = tuple(formats.display_matrix(frame, codec).ravel().tolist())
            if self.orientation is None and orientation != self._software_orientation:
                self._container_orientation = self._software_orientation
        # H.264's decoder reports an orientation once, and it lasts until the headers are next
        # repeated. The others report it with every frame.
        elif codec in _ORIENTED_CODECS and (starts_sequence or codec != "h264"):
            orientation = UPRIGHT
        self.orientation = self._container_orientation or orientation
        return self.orientation

    def _update_wrapper(self, frame: av.VideoFrame, orientation: tuple[float, ...]) -> None:
        size = self._true_size(frame, self.pool) if self.pool else (frame.width, frame.height)
        pixels = (frame.sw_format or frame.format).name
        colours = frame.colorspace, frame.color_range, frame.color_trc, frame.color_primaries
        description = size, pixels, colours, orientation, self.pixel_aspect
        if description != self._description:
            matrix = np.array(orientation, float).reshape(2, 2)
            format, convert = formats.describe_frame(
                frame, size, matrix, self.pixel_aspect, self.stream.crop, self.options.untagged
            )
            # PNG's interlacing is an order of storage, and has no fields.
            interlaced = replace(format, is_interlaced=self.codec not in formats.PNG_CODECS)
            self._wrapper = FrameWrapper(format, interlaced, frame.sw_format is not None, convert)
            self.format_changed |= bool(self._description)
            self._description = description

    def _true_size(self, frame: av.VideoFrame, pool: DecoderPool) -> tuple[int, int]:
        what = f"{self.codec} {(frame.sw_format or frame.format).name} {frame.width}x{frame.height}"
        if not pool.decoded(self.decoder, frame):
            raise pool.refusal(what)
        if pool.gives_true_sizes:
            return frame.width, frame.height
        # NVDEC rounds odd sizes up. The decoder knows better, unless it has reached the next size.
        sizes = [self.sequence_info.size] if self.sequence_info else []
        for width, height in [*sizes, (self.decoder.width, self.decoder.height)]:
            if frame.width - width in (0, width % 2) and frame.height - height in (0, height % 2):
                if height % 2 and not pool.takes_odd_heights:
                    raise HardwareFailure(f"{pool.title} misplaces colour at a height of {height}")
                return width, height
        # A crop at the left or top, which FFmpeg cannot apply on a GPU.
        raise HardwareFailure(f"{pool.title} does not crop {what} as the stream asks")

    def close(
        self, *, reusable: bool = False, sets: Mapping[tuple[int, int], ParameterSet] | None = None
    ) -> None:
        """Give back a hardware decoder, which needs the GPU's context to be current.

        Args:
            reusable: The reader has met no fault that may have left a mark on the decoder.
            sets: The parameter sets now in force, if `on_hardware` was given the first ones.
        """
        if self.pool and (kept := self.hardware_format):
            # Only a decoder that saw nothing unusual is sure to be as good as new.
            is_clean = reusable and not (self.format_changed or self._keeps_orientation)
            if kept.sets and is_clean:
                left = kept.sets.after(sets or {})
                kept, is_clean = replace(kept, sets=left or kept.sets), left is not None
            self.pool.give_back(kept, self.decoder if is_clean else None)
        self.decoder, self.hardware_format = self.stream.software, None
