"""Opens FFmpeg's encoders with the right settings: NVENC or VAAPI if possible, else software."""

import errno
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal, cast, get_args

import av
import msgspec
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext
from msgspec import Meta

from ...devices.base import Device
from ...devices.gpu import GpuDevice
from ...errors import DeviceError, OutputError, SettingsError, SourceError
from ...util import urls
from ..vaapi import render_nodes, vaapi_device, working_node

Family = Literal["software", "nvenc", "vaapi"]

Codec = Literal["h264", "hevc", "av1"]
Preset = Literal[
    "ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower", "veryslow"
]
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps")
SOFTWARE = {"h264": "libx264", "hevc": "libx265", "av1": "libsvtav1"}
_DEFAULT_B_FRAMES = 3
_PRESETS = get_args(Preset)
_NVENC_PRESETS = dict(zip(_PRESETS, "p1 p1 p2 p3 p3 p4 p5 p6 p7".split(), strict=True))
_SVT_PRESETS = dict(zip(_PRESETS, (12, 11, 10, 9, 8, 7, 6, 4, 2), strict=True))
# x265 and SVT-AV1 accept smaller frames than one block of 64 pixels, but then corrupt the heap.
_SIDE_LIMITS = {"libx264": (2, 16384), "libx265": (64, 16384), "libsvtav1": (64, 8704)}
# BT.709 and limited range both have this number in each of FFmpeg's four lists.
_BT709_LIMITED = 1
_TRIAL_FRAMES = 3
# FFmpeg's errors for a missing driver library, encoding engine or codec.
_NO_NVENC_ERRORS = (errno.EPERM, errno.ENOENT, errno.ENOSYS)
_PLAIN_SIZE = (640, 360)

_nvenc_refusals: dict[tuple[int, str], str] = {}
_nvenc_lock = threading.Lock()


class EncodeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The codec, quality and keyframe interval of one video.

    Attributes:
        bitrate: In bit/s. None gives constant quality.
        b_frames: The maximum in a row. None leaves it to the writer: live video gets none.
    """

    codec: Codec = "h264"
    # SVT-AV1 takes no more than 100 Mbit/s.
    bitrate: Annotated[int, Meta(ge=10_000, le=100_000_000)] | None = None
    keyframe_seconds: Annotated[float, Meta(gt=0, le=600)] = 2.0
    b_frames: Annotated[int, Meta(ge=0, le=16)] | None = None
    preset: Preset = "veryfast"


@dataclass(frozen=True)
class CodecSettings:
    """Translates `EncodeOptions` into the FFmpeg options of each encoder.

    `live` trades compression for delay: a frame's packet comes as soon as B-frames allow.
    """

    options: EncodeOptions
    rate: float
    threads: int
    live: bool

    @property
    def b_frames(self) -> int:
        if self.options.b_frames is not None:
            return self.options.b_frames
        return 0 if self.live else _DEFAULT_B_FRAMES

    def software(self) -> dict[str, str]:
        return {"h264": self._x264, "hevc": self._x265, "av1": self._svt}[self.options.codec]()

    def nvenc(self, gpu: int) -> dict[str, str]:
        options = self.options
        settings = {
            "gpu": str(gpu),
            "preset": _NVENC_PRESETS[options.preset],
            "tune": "ll" if self.live else "hq",
            "rc": "vbr",
            "g": str(self._max_gop()),
            "forced-idr": "1",
            # Not every GPU has B-frames for every codec, so they are used only on request.
            "bf": str(options.b_frames or 0),
            **self._rate_control({"b": "0", "cq": "28" if options.codec == "av1" else "22"}),
        }
        if options.codec == "h264":
            settings["profile"] = "high"
        if self.live:
            settings |= {"delay": "0", "zerolatency": "0" if options.b_frames else "1"}
        return settings

    def vaapi(self) -> dict[str, str]:
        """Drivers have no scale of presets in common, so `preset` is left out."""
        is_av1 = self.options.codec == "av1"
        quality = {"rc_mode": "CQP", "b": "0", "global_quality": "80" if is_av1 else "22"}
        return {
            "g": str(self._max_gop()),
            # Unlike SVT-AV1's, this AV1 encoder reorders its packets, which AV1 in MP4 must not.
            "bf": str(0 if is_av1 else self.options.b_frames or 0),
            **({"async_depth": "1"} if self.live else {}),
            **self._rate_control(quality),
        }

    def _max_gop(self) -> int:
        """Keyframes are forced by the clock, so the encoder's own count must not get in first."""
        return max(1000, round(4 * self.rate * self.options.keyframe_seconds))

    def _rate_control(self, constant_quality: dict[str, str]) -> dict[str, str]:
        if (bitrate := self.options.bitrate) is None:
            return constant_quality
        # Without a cap, an encoder takes longer to find its rate than a checkpoint leaves it.
        buffer = bitrate if self.live else 2 * bitrate
        return {"b": str(bitrate), "maxrate": str(bitrate), "bufsize": str(buffer)}

    def _x26x(self) -> dict[str, str]:
        return {
            "preset": self.options.preset,
            "g": str(self._max_gop()),
            "forced-idr": "1",
            "bf": str(self.b_frames),
            **({"tune": "zerolatency"} if self.live else {}),
            **self._rate_control({"crf": "20"}),
        }

    def _x264(self) -> dict[str, str]:
        return self._x26x() | {
            "threads": str(self.threads),
            "thread_type": "slice" if self.live else "frame",
            "sc_threshold": "0",
        }

    def _x265(self) -> dict[str, str]:
        parameters = f"log-level=none:info=0:open-gop=0:scenecut=0:pools={self.threads}"
        if self.b_frames:
            # x265 insists on looking further ahead than its B-frames reach.
            parameters += f":rc-lookahead={self.b_frames + (1 if self.live else 12)}"
        frame_threads = 1 if self.live else min(4, (self.threads + 1) // 2)
        return self._x26x() | {"threads": str(frame_threads), "x265-params": parameters}

    def _svt(self) -> dict[str, str]:
        options = self.options
        # Its levels of parallelism, 1 to 6, stand for about 1, 2, 4... cores.
        parameters = f"lp={min(6, self.threads.bit_length())}"
        settings = {"preset": str(_SVT_PRESETS[options.preset]), "g": str(self._max_gop())}
        if options.bitrate is not None:
            # Its variable rate, the only one with reordering, misses by far with forced keyframes.
            settings["b"] = str(options.bitrate)
            return settings | {"svtav1-params": f"{parameters}:pred-struct=1:rc=2"}
        levels = min(5, max(2, self.b_frames.bit_length()))
        parameters += f":hierarchical-levels={levels}" if self.b_frames else ":pred-struct=1"
        return settings | {"crf": "22", "svtav1-params": parameters}


def open_context(
    size: tuple[int, int],
    settings: CodecSettings,
    gpu: int | None,
    vaapi_nodes: Sequence[str] | None,
) -> tuple[VideoCodecContext, Family, str | None]:
    """An open encoder, its family, and the reason if it is software in place of hardware."""
    reasons = []
    if gpu is not None:
        if not isinstance(opened := open_nvenc(size, settings, gpu), str):
            return opened, "nvenc", None
        reasons.append(opened)
    if vaapi_nodes is not None:
        if not isinstance(opened := open_vaapi(size, settings, vaapi_nodes), str):
            return opened, "vaapi", None
        reasons.append(opened)
    return open_software(size, settings), "software", "; ".join(reasons) or None


def nvenc_gpu(device: Device) -> int | None:
    return device.index if isinstance(device, GpuDevice) and device.platform == "cuda" else None


def try_encoder(family: Family, codec: Codec, device: Device) -> str | None:
    """Encode a few frames and decode them again. None if that works, and otherwise why not."""
    # Some GPUs code AV1 only in whole blocks.
    size, settings = (640, 384), CodecSettings(EncodeOptions(codec=codec), 25, 1, live=False)
    with device.activate():
        opened: VideoCodecContext | str
        if family == "software":
            try:
                opened = open_software(size, settings)
            except OutputError as error:
                return str(error)
        elif family == "vaapi":
            opened = open_vaapi(size, settings, render_nodes(device))
        elif (gpu := nvenc_gpu(device)) is None:
            return f"NVENC needs a cuda device, and this one is {device.name}. Use --device cuda."
        elif isinstance(opened := open_nvenc(size, settings, gpu), str):
            return f"{opened}. It needs a GPU with NVENC, and the driver's libnvidia-encode."
        try:
            return opened if isinstance(opened, str) else round_trip(opened, codec)
        except av.FFmpegError as error:
            return f"{family} opens for {codec}, but then fails ({error.strerror})"
        finally:
            del opened  # While the GPU's context is current.


def open_software(size: tuple[int, int], settings: CodecSettings) -> VideoCodecContext:
    name = SOFTWARE[settings.options.codec]
    refusal = f"{name} cannot encode frames of {size[0]}x{size[1]}"
    min_side, max_side = _SIDE_LIMITS[name]
    if min(size) < min_side or max(size) > max_side:
        raise OutputError(f"{refusal}: each side must be from {min_side} to {max_side} pixels")
    try:
        return open_codec(name, size, settings.rate, settings.software())
    except av.codec.codec.UnknownCodecError:
        raise OutputError(f"this build of PyAV has no {name}; choose another codec") from None
    except av.FFmpegError as error:
        raise OutputError(f"{refusal} with these options ({error.strerror})") from error


def open_nvenc(size: tuple[int, int], settings: CodecSettings, gpu: int) -> VideoCodecContext | str:
    """The encoder, or why there is none."""
    name = f"{settings.options.codec}_nvenc"
    # One at a time, so that the files that start together do not each find out.
    with _nvenc_lock:
        if known := _nvenc_refusals.get((gpu, name)):
            return known
        try:
            return open_codec(name, size, settings.rate, settings.nvenc(gpu))
        except av.codec.codec.UnknownCodecError:
            return f"this build of PyAV has no {name}"
        except av.FFmpegError:
            return _diagnose_nvenc(name, size, gpu)


def _diagnose_nvenc(name: str, size: tuple[int, int], gpu: int) -> str:
    """Says why NVENC did not open, by trying the plainest encoder.

    Left to pick its device, FFmpeg gives one error for every refusal. Handed one, it passes on
    the driver's, which tells a GPU without NVENC from one whose sessions are all taken.
    """
    try:
        device = HWAccel("cuda", device=str(gpu), options={"primary_ctx": "0"})
        open_codec(name, _PLAIN_SIZE, 25, {"bf": "0"}, device)
    except av.FFmpegError as error:
        if error.errno not in _NO_NVENC_ERRORS:
            return f"{name} has no session or memory free on GPU {gpu} ({error.strerror})"
        _nvenc_refusals[gpu, name] = f"GPU {gpu} or its driver has no {name}"
        return _nvenc_refusals[gpu, name]
    return f"{name} does not take frames of {size[0]}x{size[1]} with these options"


def open_vaapi(
    size: tuple[int, int], settings: CodecSettings, nodes: Sequence[str]
) -> VideoCodecContext | str:
    """The encoder, or why there is none."""
    name = f"{settings.options.codec}_vaapi"
    try:
        node = working_node(nodes)
        # PyAV makes the encoder's pool of surfaces as it opens it.
        return _vaapi_problem(size, settings.options.codec, node) or open_codec(
            name, size, settings.rate, settings.vaapi(), vaapi_device(node)
        )
    except DeviceError as error:
        return str(error)
    except av.codec.codec.UnknownCodecError:
        return f"this build of PyAV has no {name}"
    except av.FFmpegError as error:
        return (
            f"{name} does not take frames of {size[0]}x{size[1]} with these options "
            f"({error.strerror}); vainfo lists what the driver encodes"
        )


@functools.lru_cache(maxsize=64)
def _vaapi_problem(size: tuple[int, int], codec: Codec, node: str) -> str | None:
    """Some drivers fail only at the first frame, and some silently pad the picture."""
    settings = CodecSettings(EncodeOptions(codec=codec), 25, 1, live=False).vaapi()
    return round_trip(open_codec(f"{codec}_vaapi", size, 25, settings, vaapi_device(node)), codec)


def open_codec(
    name: str,
    size: tuple[int, int],
    rate: float,
    settings: dict[str, str],
    device: HWAccel | None = None,
) -> VideoCodecContext:
    context = cast(VideoCodecContext, av.CodecContext.create(name, "w", device))
    context.width, context.height = size
    context.pix_fmt = "yuv420p" if name in ("libx265", "libsvtav1") else "nv12"
    context.framerate = frames_per_second = Fraction(rate).limit_denominator(1001)
    context.time_base = 1 / frames_per_second
    context.colorspace = context.color_primaries = context.color_trc = _BT709_LIMITED
    context.color_range = _BT709_LIMITED
    context.options = dict(settings)
    with svt_restrained():
        context.open()
    return context


def round_trip(context: VideoCodecContext, codec: Codec) -> str | None:
    """Encodes and decodes a few frames, and says what is wrong. The encoder is used up."""
    width, height = context.width, context.height
    packets = []
    for number in range(_TRIAL_FRAMES):
        grey = np.full((height * 3 // 2, width), 128, np.uint8)
        frame = av.VideoFrame.from_numpy_buffer(grey, "nv12")
        frame.pts = number
        packets += context.encode(frame)
    packets += context.encode(None)
    name = "libdav1d" if codec == "av1" else codec
    decoder = cast(VideoCodecContext, av.CodecContext.create(name, "r"))
    decoder.thread_count = 1
    sizes = [(f.width, f.height) for packet in [*packets, None] for f in decoder.decode(packet)]
    if len(sizes) != _TRIAL_FRAMES:
        return f"{context.name} makes {len(sizes)} frames of {_TRIAL_FRAMES}"
    if sizes[0] != (width, height):
        return f"{context.name} makes {sizes[0][0]}x{sizes[0][1]} of {width}x{height}"
    return None


@contextmanager
def svt_restrained() -> Iterator[None]:
    """Open an encoder inside this, to keep SVT-AV1 from changing the process.

    Under root, SVT-AV1 gives its threads and its caller the highest real-time priority. Whatever
    the caller starts inherits that, and nothing else on the machine gets a core while they work.
    """
    # It prints to stderr by itself, and this is its only switch.
    os.environ.setdefault("SVT_LOG", "0")
    if sys.platform != "linux":
        yield
        return
    original, earlier = _scheduling(0), _threads()
    try:
        yield
    finally:
        if (imposed := _scheduling(0)) != original:
            for thread in (*(_threads() - earlier), 0):
                with suppress(ProcessLookupError):
                    if _scheduling(thread) == imposed:
                        os.sched_setscheduler(thread, *original)


def _threads() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


def _scheduling(thread: int) -> tuple[int, os.sched_param]:
    """0 is the calling thread."""
    return os.sched_getscheduler(thread), os.sched_getparam(thread)


def check_url(url: str) -> str:
    """The URL as FFmpeg needs it. Raises SettingsError unless video can be published there."""
    try:
        checked = urls.check_url(url, _SCHEMES)
    except SourceError as error:
        raise SettingsError(str(error)) from None
    if "udp" in urls.split_flags(checked)[1]:
        raise SettingsError("video is published over TCP only, so leave #udp out of the URL")
    return checked
