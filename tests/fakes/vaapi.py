"""PyAV with VAAPI, as its source describes it, over FFmpeg's software codecs.

Like most GPUs it decodes 4:2:0 alone, and H.264 only in 8 bits.
"""

import errno
import functools
import os
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import av.filter

from videoinfer.media import vaapi
from videoinfer.media.encode import backends
from videoinfer.media.encode.backends import SOFTWARE

_create = av.CodecContext.create
_SURFACES = {"yuv420p": "nv12", "yuvj420p": "nv12", "yuv420p10le": "p010le"}
_QUIET = {"libx265": {"x265-params": "log-level=none:pools=none:open-gop=0"}}


@dataclass
class Acceleration:
    device_type: str
    device: str | None = None
    allow_software_fallback: bool = True
    is_hw_owned: bool = False


@dataclass
class Machine:
    """
    Attributes:
        driverless: The nodes that open, but on which VAAPI does not start.
        pads_to: Its encoders round the height up to a multiple of this, and do not say so.
        opened: The name and node of each codec.
    """

    nodes: tuple = ("/dev/dri/renderD128", "/dev/dri/renderD129")
    driverless: tuple = ()
    encodes: tuple = ("h264", "hevc", "av1")
    pads_to: int = 1
    opened: list = field(default_factory=list)

    def install(self, monkeypatch):
        monkeypatch.setattr(vaapi, "hwdevices_available", lambda: ["vaapi"])
        monkeypatch.setattr(vaapi, "HWAccel", Acceleration)
        monkeypatch.setattr(vaapi, "_FOLDER", SimpleNamespace(glob=lambda _: map(Path, self.nodes)))
        monkeypatch.setattr(vaapi, "_SYSFS", Path(os.devnull))
        monkeypatch.setattr(av, "CodecContext", SimpleNamespace(create=self.create))
        fresh = functools.cache(backends._vaapi_problem.__wrapped__)
        monkeypatch.setattr(backends, "_vaapi_problem", fresh)
        return self

    def create(self, codec, mode=None, hwaccel=None):
        if not isinstance(hwaccel, Acceleration):
            assert not codec.endswith("_vaapi"), "without a device it gets no frames context"
            return _create(codec, mode, hwaccel)
        assert hwaccel.device_type == "vaapi"
        assert not hwaccel.is_hw_owned, "Python cannot read a VAAPI surface"
        # Given no node, FFmpeg takes the first that opens, and tries no other.
        node = hwaccel.device or min(self.nodes, default=None)
        if node not in self.nodes:
            av.error.err_check(-errno.EINVAL)
        if node in self.driverless:
            av.error.err_check(-errno.EIO)
        self.opened.append((codec, node))
        return _Decoder(codec, hwaccel) if mode == "r" else _Encoder(codec, self)


class _Proxy:
    def __getattr__(self, name):
        return getattr(self._context, name)

    def __setattr__(self, name, value):
        is_own = name.startswith("_")
        (object.__setattr__ if is_own else setattr)(self if is_own else self._context, name, value)


class _Decoder(_Proxy):
    is_hwaccel = True

    def __init__(self, codec, acceleration):
        self._context = _create("libdav1d" if codec == "av1" else codec, "r")
        self._may_fall_back = acceleration.allow_software_fallback

    def _takes(self, name):
        return name in _SURFACES and (self._context.name, name) != ("h264", "yuv420p10le")

    @property
    def pix_fmt(self):
        return "vaapi" if self._takes(self._context.pix_fmt) else self._context.pix_fmt

    def decode(self, packet=None):
        frames = self._context.decode(packet)
        if self._context.pix_fmt and self.pix_fmt != "vaapi" and not self._may_fall_back:
            raise av.error.InvalidDataError(errno.EINVAL, "Invalid data found")
        return [self._download(f) if self._takes(f.format.name) else f for f in frames]

    def _download(self, frame):
        """A filter keeps all of a frame's properties, as PyAV's download does."""
        graph, tags = av.filter.Graph(), (frame.colorspace, frame.color_range)
        frame.colorspace, frame.color_range = 2, 2 if "yuvj" in frame.format.name else 1
        limits = "full" if "yuvj" in frame.format.name else "limited"
        graph.link_nodes(
            graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
            ),
            graph.add("scale", f"in_range={limits}:out_range={limits}:threads=1"),
            graph.add("format", _SURFACES[frame.format.name]),
            graph.add("buffersink"),
        ).configure()
        graph.push(frame)
        downloaded = graph.pull()
        downloaded.colorspace, downloaded.color_range = tags
        return downloaded


class _Encoder(_Proxy):
    def __init__(self, name, machine):
        self._name, self._codec, self._machine = name, name.removesuffix("_vaapi"), machine
        self._context = _create(SOFTWARE[self._codec], "w")

    name = property(lambda self: self._name)
    height = property(lambda self: self._height)
    pix_fmt = property(lambda self: "vaapi" if self._context.is_open else self._context.pix_fmt)

    def open(self):
        context = self._context
        assert context.pix_fmt == "nv12", "it is what the surfaces hold"
        assert ("rc_mode" in context.options) != (context.options["b"] != "0")
        if self._codec not in self._machine.encodes:
            av.error.err_check(-errno.ENOSYS)
        self._height = context.height
        context.height += -context.height % self._machine.pads_to
        kept = {name: context.options[name] for name in ("g", "bf")}
        context.options = kept | {"crf": "15", "forced-idr": "1"} | _QUIET.get(context.name, {})
        context.pix_fmt, context.thread_count = "yuv420p", 1
        context.open()

    def encode(self, frame=None):
        assert frame is None or frame.format.name == "nv12"
        return self._context.encode(frame)
