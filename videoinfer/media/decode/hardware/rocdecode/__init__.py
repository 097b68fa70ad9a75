"""rocDecode through rocPyDecode, behind an FFmpeg decoder's interface. Frames stay on the GPU.

rocDecode gives only pixels and a stamp: the serial number that we pass as each packet's pts. So
colour and pixel aspect come from decoding a keyframe in software whenever the sequence header
changes, frame types come from the packets, and a packet that it cannot decode is noticed by its
frame being missing.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, cast

import av
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

from .....devices.gpu import GpuDevice
from ...formats import FrameTooLarge, check_size
from ...timestamps import MAX_HELD
from ..pool import Decoder, DecoderPool, HardwareFailure, StreamFormat, decode_alone
from .binding import Plane, RocBinding, RocSession, Surface
from .bitstream import Bitstream, NalBitstream, Unreadable

# rocDecode's pixel format, by the one that software decodes to.
_SURFACE_FORMATS = {"yuv420p": "nv12", "yuvj420p": "nv12", "yuv420p10le": "p010le"}


@dataclass(slots=True, eq=False)
class RocFrame:
    """What reading needs of a PyAV frame on a GPU. It gets its planes once it is decoded.

    Attributes:
        is_hidden: An edit list hides it.
        may_lead: It may be shown before the first keyframe, and then lacks what it refers to.
    """

    pts: int | None
    key_frame: bool
    pict_type: PictureType
    width: int
    height: int
    format: av.VideoFormat
    sw_format: av.VideoFormat
    colorspace: int
    color_range: int
    color_trc: int
    color_primaries: int
    planes: tuple[Plane, ...] = ()
    surface: Surface | None = None
    is_hidden: bool = False
    may_lead: bool = False

    is_corrupt: ClassVar[bool] = False
    interlaced_frame: ClassVar[bool] = False
    rotation: ClassVar[int] = 0
    side_data: ClassVar[Mapping[str, Any]] = MappingProxyType({})


class RocDecoder:
    """A `Decoder` on rocDecode, for one thread at a time."""

    thread_count = 1

    def __init__(self, binding: RocBinding, wanted: StreamFormat) -> None:
        self._binding, self._wanted = binding, wanted
        self._stream = binding.device.stream()
        # FFmpeg's decoder that is called av1 works only with hardware.
        name = "libdav1d" if wanted.codec == "av1" else wanted.codec
        self._software = cast(VideoCodecContext, av.CodecContext.create(name, "r"))
        wanted.configure(self._software)
        self._bitstream = Bitstream(wanted.codec)
        if wanted.codec in ("h264", "hevc"):
            self._bitstream = NalBitstream(wanted.codec, wanted.extradata)
            self._software.extradata = None
        self._session: RocSession | None = None
        self._header = b""
        self._stamp = 0
        self._pending: dict[int, RocFrame] = {}
        self._at_start = True
        # After a start that is not clean: its stamp until it is shown, and whether B-frames follow.
        self._open_start: int | None = None
        self._may_lead = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._software, name)

    def decode(self, packet: Any) -> list[av.VideoFrame]:
        try:
            frames = self._drain() if packet is None else self._decode(packet)
        except (Unreadable, RuntimeError, MemoryError, FrameTooLarge, av.FFmpegError) as error:
            self._session = None
            self.flush_buffers()
            cause = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise HardwareFailure(f"rocDecode refused {self._wanted.codec} ({cause})") from None
        return cast(list[av.VideoFrame], frames)

    def flush_buffers(self) -> None:
        session, self._session = self._session, None
        if session:
            with suppress(RuntimeError, MemoryError):
                if not self._at_start:
                    session.decode(b"", 0)
                self._session = session
        self._pending.clear()
        self._at_start = True

    def _decode(self, packet: Any) -> list[RocFrame]:
        if packet.is_corrupt:
            raise Unreadable("a packet is damaged")
        coded, frames = self._bitstream.read(packet), []
        data, is_new = coded.data, self._bitstream.header != self._header
        if is_new and not self._at_start:
            if not coded.is_clean:
                raise Unreadable("the format changes in an open group of pictures")
            frames = self._drain()
        self._stamp += 1
        if self._at_start:
            data = self._bitstream.preamble() + data
            # rocDecode cannot be made to forget its pictures, except by a clean keyframe.
            if is_new or not (self._session and coded.is_clean):
                self._open_session(data)
            self._at_start, self._may_lead = False, not coded.is_clean
            self._open_start = None if coded.is_clean else self._stamp
        elif coded.has_picture:
            self._may_lead &= coded.is_b
        if coded.has_picture:
            kind = PictureType.B if coded.is_b else PictureType.I if coded.is_key else PictureType.P
            frame = RocFrame(packet.pts, coded.is_key, kind, *self._frame_fields)
            frame.is_hidden, frame.may_lead = packet.is_discard, self._may_lead and coded.is_b
            self._pending[self._stamp] = frame
        return frames + self._send(data) if data else frames

    def _open_session(self, data: bytes) -> None:
        codec, self._session = self._wanted.codec, None
        packet = av.Packet(len(data))
        packet.update(data)
        first = decode_alone(self._software, packet)
        if first is None:
            raise Unreadable("it cannot start at this keyframe")
        check_size((first.width, first.height))
        layout, bits = _SURFACE_FORMATS.get(first.format.name), first.format.components[0].bits
        if not layout or (codec, bits) not in self._binding.formats:
            raise Unreadable(f"it does not decode {first.format.name}")
        if first.interlaced_frame:
            raise Unreadable("it does not decode interlaced video")
        pixels = av.VideoFormat(layout)
        colours = first.colorspace, first.color_range, first.color_trc, first.color_primaries
        self._frame_fields = first.width, first.height, pixels, pixels, *colours
        self._header = self._bitstream.header
        self._session = RocSession(self._binding, self._stream, codec, first)

    def _send(self, data: bytes) -> list[RocFrame]:
        assert self._session
        frames = []
        for stamp, surface in self._session.decode(data, self._stamp):
            if not (frame := self._pending.pop(stamp, None)):
                raise RuntimeError("it gave a frame that belongs to no packet")
            frame.planes, frame.surface = surface.planes, surface
            if stamp == self._open_start:
                self._open_start = None
            self._require_shown(stamp - MAX_HELD if frame.pict_type == PictureType.B else stamp)
            if not frame.is_hidden and self._open_start is None:
                frames.append(frame)
        self._require_shown(self._stamp - MAX_HELD)
        return frames

    def _drain(self) -> list[RocFrame]:
        if self._at_start:
            return []
        frames = self._send(b"")
        self._require_shown(self._stamp + 1)
        self._at_start = True
        return frames

    def _require_shown(self, before: int) -> None:
        while (oldest := next(iter(self._pending), before)) < before:
            if not self._pending.pop(oldest).may_lead:
                raise RuntimeError("a packet gave no frame")


class RocDecodePool(DecoderPool):
    """Lends rocDecode decoders on one GPU. Raises `DeviceError` where there is no rocDecode."""

    name, title = "rocdecode", "rocDecode"
    gives_true_sizes = True
    conceals_loss = True

    def __init__(self, device: GpuDevice, *, capacity: int) -> None:
        super().__init__(capacity)
        self._binding = RocBinding(device)
        self.codecs = frozenset(codec for codec, _ in self._binding.formats)

    def decoded(self, decoder: Decoder, frame: av.VideoFrame) -> bool:
        return True  # It has no software to turn to.

    def _open(self, wanted: StreamFormat) -> Decoder:
        return RocDecoder(self._binding, wanted)
