"""Writes small, ordinary but awkward video files, and checks results against what they hold.

Shown correctly, every clip is a grey picture with a red rectangle that moves right in the upper
half and a green patch at rest in the lower right. Confusing BT.601 with BT.709, or full range with
limited, moves both colours by more than 8 levels. Boxes are [x0, y0, x1, y1], far edges excluded,
in upright, square pixels. Times are seconds from the first frame delivered.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import numpy as np

from tests.support.clips import to_yuv
from videoinfer.media.encode.backends import svt_restrained

COLOURS = {"background": (128, 128, 128), "rectangle": (220, 40, 40), "patch": (30, 200, 60)}
# The H.273 codes for matrix, primaries and transfer.
MATRICES = {601: (6, 6, 6), 709: (1, 1, 1), 2020: (9, 9, 14)}
ENCODER_OPTIONS = {
    "libx264": {"crf": "12", "preset": "veryfast", "sc_threshold": "0"},
    "libx265": {"crf": "10", "x265-params": "log-level=none:pools=none:open-gop=0:scenecut=0"},
    "libvpx-vp9": {"crf": "8", "b": "0", "cpu-used": "5"},
    "libvpx": {"crf": "8", "b": "2M", "cpu-used": "5"},
    "libsvtav1": {"crf": "10"},
}
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00" + b"Mac OS X".ljust(16) + bytes(4072)


@dataclass(frozen=True)
class Video:
    """One run of frames from one encoder."""

    container: str = "mp4"
    codec: str = "libx264"
    pix_fmt: str = "yuv420p"
    size: tuple[int, int] = (320, 240)  # as displayed
    matrix: int = 709
    full_range: bool = False
    tagged: bool = True
    rotation: int = 0  # counter-clockwise degrees that a player applies
    mirrored: bool = False  # applied after the rotation
    sar: Fraction = Fraction(1)
    frames: int = 24
    rate: Fraction = Fraction(25)
    gaps_ms: tuple[int, ...] = ()  # repeating frame spacing; overrides the rate
    start: Fraction = Fraction(0)  # seconds; MP4 hides frames before zero with an edit list
    gop: int = 12
    b_frames: int = 2
    lost_packets: int = 0  # missing from the start
    audio_first: bool = False
    cover_art: bool = False
    rewrite: Callable[[list], None] | None = None  # changes the packets before they are written
    encoder_options: dict[str, str] = field(default_factory=dict)
    muxer_options: dict[str, str] = field(default_factory=dict)

    @property
    def time_base(self) -> Fraction:
        return Fraction(1, 1000) if self.gaps_ms else 1 / self.rate

    def ticks(self) -> list[int]:
        """Each frame's timestamp, then the time at which the last frame ends."""
        gaps = islice(cycle(self.gaps_ms or (1,)), self.frames)
        return list(accumulate(gaps, initial=round(self.start / self.time_base)))


@dataclass(frozen=True)
class Case:
    """One file: its runs of frames end to end, then an optional edit of the bytes.

    `about` is only for whoever reads the list of cases.
    """

    name: str
    about: str
    parts: Sequence[Video] = ()
    edit: Callable[[bytes], bytes] = bytes
    shown: slice = field(default_factory=lambda: slice(None))
    status: str | None = "ok"  # None: a scan passes it over


def boxes(size: tuple[int, int], index: int) -> dict[str, list[int]]:
    """Where the two shapes are in the given frame."""
    x, y = size[0] // 80 * 4, size[1] // 80 * 4
    left = 2 * x + index % 36 * (x // 8 * 2 + 2)
    return {
        "rectangle": [left, 3 * y, left + 4 * x, 8 * y],
        "patch": [14 * x, 13 * y, 19 * x, 17 * y],
    }


def stored_scene(video: Video, index: int) -> np.ndarray:
    """Each pixel's place in COLOURS, as the file stores it: squeezed, mirrored and turned."""
    scene = np.zeros(video.size[::-1], np.uint8)
    for shape, (x0, y0, x1, y1) in boxes(video.size, index).items():
        scene[y0:y1, x0:x1] = list(COLOURS).index(shape)
    scene = np.rot90(scene[:, ::-1] if video.mirrored else scene, -video.rotation // 90)
    columns = (np.arange(int(scene.shape[1] / video.sar)) + 0.5) * float(video.sar)
    return scene[:, columns.astype(int)]


def yuv_frame(video: Video, scene: np.ndarray) -> av.VideoFrame:
    """Convert by the standards' formulas, so that no scaler's defaults come into it."""
    frame = av.VideoFrame(scene.shape[1], scene.shape[0], video.pix_fmt)
    bits = frame.format.components[0].bits
    colours = np.array(list(COLOURS.values()))
    components = to_yuv(colours, f"bt{video.matrix}", video.full_range, bits)
    for plane, values in zip(frame.planes, components, strict=True):
        down, across = round(frame.height / plane.height), round(frame.width / plane.width)
        rows = np.frombuffer(memoryview(plane), "u1" if bits == 8 else "<u2")
        levels = np.rint(values).astype(rows.dtype)
        rows.reshape(plane.height, -1)[:, : plane.width] = levels[scene[::down, ::across]]
    return frame


def encode(video: Video, first_index: int = 0) -> bytes:
    """The bytes of a file that holds this run of frames."""
    options = {"fflags": "+bitexact", **video.muxer_options}
    if video.container == "mpegts":
        options.setdefault("mpegts_flags", "initial_discontinuity")
    with TemporaryDirectory() as folder:
        path = Path(folder, "clip")
        with av.open(str(path), "w", video.container, container_options=options) as out:
            out.metadata["title"] = "Cafe door"
            audio = out.add_stream("aac", 48000, layout="mono") if video.audio_first else None
            stream = add_video_stream(out, video)
            if video.cover_art:
                cover: Any = out.add_stream("png", width=300, height=300, pix_fmt="rgb24")
                cover.disposition = av.stream.Disposition.attached_pic
                picture = av.VideoFrame.from_ndarray(np.zeros((300, 300, 3), np.uint8))
                out.mux(cover.encode(picture) + cover.encode())
            if audio:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 96000), "f4"), "fltp", "mono")
                silence.sample_rate, silence.pts = 48000, 0
                out.mux(audio.encode(silence) + audio.encode())
            with svt_restrained():
                stream.codec_context.open(strict=False)
            ticks, packets = video.ticks(), []
            for index, tick in enumerate(ticks[:-1], first_index):
                frame = yuv_frame(video, stored_scene(video, index))
                frame.pts, frame.time_base = tick, video.time_base
                packets += stream.encode(frame)
            packets += stream.encode()
            for packet in packets:
                packet.duration = ticks[ticks.index(packet.pts) + 1] - packet.pts
            if video.rewrite:
                video.rewrite(packets)
            out.mux(packets[video.lost_packets :])
        return path.read_bytes()


def add_video_stream(out: av.container.OutputContainer, video: Video) -> Any:
    """Set up the encoder and the tags that say how to display its frames."""
    options = ENCODER_OPTIONS.get(video.codec, {"qmin": "2", "qmax": "2"}) | video.encoder_options
    stream: Any = out.add_stream(video.codec, video.rate, options)
    codec = stream.codec_context
    codec.height, codec.width = stored_scene(video, 0).shape[:2]
    codec.pix_fmt, codec.time_base, codec.thread_count = video.pix_fmt, video.time_base, 1
    codec.gop_size, codec.max_b_frames = video.gop, video.b_frames
    codec.sample_aspect_ratio = video.sar
    if video.tagged:
        codec.colorspace, codec.color_primaries, codec.color_trc = MATRICES[video.matrix]
        codec.color_range = 2 if video.full_range else 1
    if video.rotation or video.mirrored:
        stream.set_display_rotation(video.rotation, hflip=video.mirrored)
    return stream


def cut_inside(index: int) -> Callable[[bytes], bytes]:
    """An edit that ends the file halfway through the given video packet."""

    def cut(data: bytes) -> bytes:
        with av.open(io.BytesIO(data), "r") as source:
            packet = list(source.demux(video=0))[index]
            return data[: (packet.pos or 0) + packet.size // 2]

    return cut


def cover_first(data: bytes) -> bytes:
    """Move an MP4's closing user-data box ahead of its tracks, which makes the cover stream 0."""
    tracks, user_data = data.index(b"trak", data.rindex(b"moov")) - 4, data.rindex(b"udta") - 4
    return data[:tracks] + data[user_data:] + data[tracks:user_data]


def expected_frames(case: Case) -> list[dict[str, Any]]:
    """What a correct reader delivers. A partial file may give one damaged frame more."""
    frames: list[dict[str, Any]] = []
    clock = Fraction(0)
    for video in case.parts if case.status in ("ok", "partial") else ():
        for tick, following in pairwise(video.ticks()):
            frames.append({"time": clock, "size": video.size, **boxes(video.size, len(frames))})
            clock += (following - tick) * video.time_base
    frames = frames[case.shown]
    return [{**frame, "time": float(frame["time"] - frames[0]["time"])} for frame in frames]


def write(case: Case, folder: Path) -> Path:
    firsts = accumulate((video.frames for video in case.parts), initial=0)
    (folder / case.name).write_bytes(case.edit(b"".join(map(encode, case.parts, firsts))))
    return folder / case.name


def check(case: Case, report: dict[str, Any] | None, results: list) -> None:
    """Assert that a source's entry in the summary, and its results, are right."""
    assert (report and report["status"]) == case.status, report
    frames = expected_frames(case)
    assert 0 <= len(results) - len(frames) <= (case.status == "partial")
    assert [result.frame for result in results] == list(range(len(results)))
    for result, frame in zip(results, frames, strict=False):
        assert (result.width, result.height) == frame["size"], f"frame {result.frame}"
        assert abs(result.time - frame["time"]) <= 0.002, f"frame {result.frame}"
        found = dict(zip(result.objects.labels, result.objects.xyxy, strict=True))
        assert found.keys() == {"rectangle", "patch"}, f"frame {result.frame}: a colour is wrong"
        for shape, box in found.items():
            # Chroma blurs at a shape's edge, and the model counts pure pixels alone.
            np.testing.assert_allclose(box, frame[shape], atol=5 + max(frame["size"]) / 320)
