"""rocPyDecode as its source describes it, over FFmpeg's software decoders and host memory.

It is as unhelpful as the real one. A bad packet only goes missing, pictures that lack their
references come out all the same, a new format loses the frames that were waiting, and a surface is
overwritten once it is released. What would be undefined there raises AssertionError here.
"""

import ctypes
import enum
import sys
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import av
import numpy as np

POISON = 0xA5
_SURFACES = 24
_SOFTWARE = {"AVC": "h264", "HEVC": "hevc", "VP9": "vp9", "AV1": "libdav1d"}
Codec = enum.Enum("rocDecVideoCodec", [f"rocDecVideoCodec_{name}" for name in _SOFTWARE])


@dataclass(slots=True)
class Packet:
    frame_pts: int
    bitstream_size: int
    bitstream_adrs: int
    frame_adrs: int = 0
    pkt_flags: int = POISON  # Older releases leave it uninitialised.


def get_packet(pts, size, buffer):
    assert -(2**31) <= pts < 2**31 and size <= len(buffer)
    # Only the address is kept.
    return Packet(pts, size, np.frombuffer(buffer, np.uint8).ctypes.data)


@dataclass
class Machine:
    """What a test may choose, and see.

    Attributes:
        crop: The left and top of the picture in its surface.
        extra_rows: Between the planes, beyond those that rocDecode reckons with.
        has_display_area: Early versions lack it in their surface info.
        loses: Picks the packets that the parser gives up on, by their count in the decoder.
    """

    codecs: tuple = tuple(_SOFTWARE)
    crop: tuple = (0, 0)
    extra_rows: int = 0
    has_display_area: bool = True
    loses: object = lambda count: False
    opened: list = field(default_factory=list)

    def install(self, monkeypatch):
        types = SimpleNamespace(rocDecVideoCodec=Codec, OUT_SURFACE_MEM_DEV_INTERNAL=0)
        module = SimpleNamespace(
            decoder=lambda *given, **named: Decoder(self, *given, **named),
            GetRocPyDecPacket=get_packet,
        )
        monkeypatch.setitem(sys.modules, "rocpydecode", SimpleNamespace(decTypes=types))
        monkeypatch.setitem(sys.modules, "pyRocVideoDecode.decoder", module)
        return self


def _aligned(value, step):
    return -(-value // step) * step


class Decoder:
    def __init__(
        self, machine, codec, device_id=0, mem_type=0, b_force_zero_latency=False,
        crop_rect=None, max_width=0, max_height=0, clk_rate=1000,
    ):  # fmt: skip
        assert isinstance(codec, Codec) and isinstance(device_id, int)
        assert mem_type == 0 and crop_rect is None, "only whole internal surfaces are modelled"
        assert not b_force_zero_latency, "it gives decoding order, and no stamps"
        self._machine, self._name = machine, codec.name.split("_")[1]
        self._software = av.CodecContext.create(_SOFTWARE[self._name], "r")
        self._software.thread_count = 1
        self._software.options = {"flags": "+output_corrupt", "flags2": "+showall"}
        self._format = self._info = None
        self._due, self._late = deque(), []
        self._ungot = self._packets = 0

    def IsCodecSupported(self, device_id, codec_id, bit_depth):
        name = codec_id.name.split("_")[1]
        return name in self._machine.codecs and bit_depth in ((8,) if name == "AVC" else (8, 10))

    def DecodeFrame(self, packet):
        assert not self._due, "the surfaces of the last call are about to be reused"
        assert packet.pkt_flags == 0, "the parser obeys these, and one of them ends the stream"
        self._late += self._parse(packet)
        # Its H.264 and HEVC parsers hold frames for longer than FFmpeg does.
        held = 3 if packet.bitstream_size and self._name in ("AVC", "HEVC") else 0
        while len(self._late) > held:
            frame = self._late.pop(0)
            if (frame.width, frame.height, frame.format.name) != self._format:
                self._configure(frame)
            self._due.append((frame.pts, self._fill(frame)))
        self._ungot = len(self._due)
        return self._ungot

    def _parse(self, packet):
        software = self._software
        if not packet.bitstream_size:
            frames = software.decode(None)
            software.flush_buffers()
            return frames
        data = ctypes.string_at(packet.bitstream_adrs, packet.bitstream_size)
        if self._name in ("AVC", "HEVC"):
            assert data.startswith((b"\0\0\1", b"\0\0\0\1")), "not Annex B"
        coded = av.Packet(len(data))
        coded.update(data)
        coded.pts, self._packets = packet.frame_pts, self._packets + 1
        try:
            return [] if self._machine.loses(self._packets) else software.decode(coded)
        except av.FFmpegError:
            return []

    def _configure(self, frame):
        if "420" not in frame.format.name:
            raise RuntimeError(" { HandleVideoSequence } Codec not supported on this GPU ")
        self._due.clear()
        self._format = frame.width, frame.height, frame.format.name
        self._machine.opened.append(self._format)
        (left, top), sample = self._machine.crop, 1 + frame.format.name.endswith("10le")
        right, bottom = left + frame.width, top + frame.height
        self._pitch, self._rows = _aligned(right * sample, 256), _aligned(bottom, 16)
        rest = [(frame.height + 1) // 2, left, top, right, bottom]
        self._info = np.uint32(
            [_aligned(frame.width, 2), _aligned(frame.height, 2), self._pitch, self._rows]
            + (rest if self._machine.has_display_area else [sample, 8 * sample, 1, 0, 0])
        )
        shape = self._rows * 3 // 2 + self._machine.extra_rows, self._pitch
        self._free = deque(np.full(shape, POISON, np.uint8) for _ in range(_SURFACES))

    def _fill(self, frame):
        assert self._free, "no surface is free"
        surface, (left, top) = self._free.popleft(), self._machine.crop
        dtype, shift = ("<u2", 6) if frame.format.name.endswith("10le") else ("u1", 0)
        y, u, v = (
            np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
            for plane in frame.planes
        )
        chroma = np.stack([u, v], axis=-1).reshape(len(u), -1)
        for row, plane in (top, y), (self._rows + self._machine.extra_rows + top // 2, chroma):
            surface.view(dtype)[row : row + len(plane), left : left + plane.shape[1]] = (
                plane << shift
            )
        return surface

    def GetFrameYuv(self, packet, separate_planes=False):
        """The oldest that has not been released, as often as frames were announced."""
        if not self._ungot:
            packet.frame_adrs = 0
            return -1
        self._ungot -= 1
        packet.frame_pts, packet.frame_adrs = self._due[0][0], self._due[0][1].ctypes.data
        return packet.frame_pts

    def ReleaseFrame(self, packet):
        pts, surface = self._due.popleft()
        assert pts == packet.frame_pts, "released out of order"
        surface[:] = POISON
        self._free.append(surface)

    def _known(self):
        assert self._format, "some versions abort if asked before the first frame"
        return self

    def GetWidth(self):
        return self._known()._format[0]

    def GetHeight(self):
        return self._known()._format[1]

    def GetStride(self):
        return self._known()._pitch

    def GetOutputSurfaceInfo(self):
        return self._known()._info.ctypes.data
