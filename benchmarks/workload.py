"""The folder of videos that is measured, and what counts as its steady rate."""

import math
import os
from collections.abc import Callable
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np

ENCODERS = {"h264": ("libx264", {}), "hevc": ("libx265", {"x265-params": "log-level=error"})}


def encode(footage: Path, target: Path, frames: int, codec: str = "h264", **encoding: str) -> Path:
    """The footage, looped and scaled to 1080p30 at 4 Mbit/s with a GOP of 60."""
    encoder, options = ENCODERS[codec]
    with av.open(footage) as source, av.open(target, "w") as out:
        scaled = [
            frame.reformat(1920, 1080, "yuv420p")
            for frame in islice(source.decode(video=0), frames)
        ]
        stream = out.add_stream(
            encoder, 30, {"preset": "veryfast", "g": "60", "b": "4M"} | options | encoding
        )
        context = stream.codec_context
        context.width, context.height = 1920, 1080
        context.pix_fmt, context.thread_type = "yuv420p", "AUTO"
        for index, frame in enumerate(islice(cycle(scaled), frames)):
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, 30), 0
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return target


def fill_folder(folder: Path, files: int, make: Callable[[Path], object]) -> list[Path]:
    """A new folder with one video, which `make` writes, under so many names."""
    folder.mkdir()
    paths = [folder / f"{index:03}.mp4" for index in range(files)]
    make(paths[0])
    for path in paths[1:]:
        os.link(paths[0], path)
    return paths


def make_folder(
    footage: Path, folder: Path, files: int, frames: int, **encoding: str
) -> list[Path]:
    return fill_folder(folder, files, lambda path: encode(footage, path, frames, **encoding))


def repeat(source: Path, target: Path, times: int) -> Path:
    with av.open(source) as clip, av.open(target, "w") as out:
        stream = out.add_stream_from_template(clip.streams.video[0])
        length = clip.streams.video[0].duration
        for index in range(times):
            clip.seek(0)
            for packet in clip.demux(video=0):
                if packet.size:
                    packet.pts, packet.dts = (t + index * length for t in (packet.pts, packet.dts))
                    packet.stream = stream
                    out.mux(packet)
    return target


def _rate_between(
    samples: list[tuple[float, int]], start_frames: float, end_frames: float
) -> float:
    """NaN if both counts were reached within one sample."""
    seconds, frames = np.transpose(samples)
    first, last = np.searchsorted(frames, [start_frames, end_frames])
    if first == last:
        return math.nan
    return float((frames[last] - frames[first]) / (seconds[last] - seconds[first]))


def steady_rate(samples: list[tuple[float, int]]) -> float:
    """Frames a second between 10% and 90% of the frames, from (seconds, frames so far)."""
    return _rate_between(samples, 0.1 * samples[-1][1], 0.9 * samples[-1][1])


def whole_rate(samples: list[tuple[float, int]]) -> float:
    """From the first result to the last, for work whose results may come in a few large lumps."""
    return _rate_between(samples, 1, samples[-1][1])


def seconds_at_tenths(samples: list[tuple[float, int]]) -> list[float]:
    """When each tenth of the frames was done. Even steps show that a rate was a steady one."""
    seconds, frames = np.transpose(samples)
    return seconds[np.searchsorted(frames, np.arange(1, 11) * frames[-1] / 10)].tolist()
