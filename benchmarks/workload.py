"""The folder of videos that is measured, and what counts as its steady rate."""

import math
import os
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import cycle, islice, product
from pathlib import Path

import av
import numpy as np

ENCODERS = {"h264": ("libx264", {}), "hevc": ("libx265", {"x265-params": "log-level=error"})}
MIXED_SIZES = (704, 576), (1280, 720), (1920, 1080), (2560, 1440)
MIXED_CRFS = "22", "28", "33"


def encode(
    footage: Path,
    target: Path,
    frames: int,
    codec: str = "h264",
    size: tuple[int, int] = (1920, 1080),
    **encoding: str,
) -> Path:
    """The footage, looped and scaled, at 30 frames/s with a GOP of 60: by default at 4 Mbit/s."""
    encoder, options = ENCODERS[codec]
    with av.open(footage) as source, av.open(target, "w") as out:
        scaled = [
            frame.reformat(*size, "yuv420p") for frame in islice(source.decode(video=0), frames)
        ]
        stream = out.add_stream(
            encoder, 30, {"preset": "veryfast", "g": "60", "b": "4M"} | options | encoding
        )
        context = stream.codec_context
        context.width, context.height = size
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


def make_mixed_folder(
    footage: Path, folder: Path, files: int = 600, frames: int = 60
) -> list[Path]:
    """A new folder of clips in 24 encodings, as from different devices, in a shuffled order."""
    folder.mkdir()
    encodings = list(product(MIXED_SIZES, MIXED_CRFS, ENCODERS))
    paths = [folder / f"{index:03}.mp4" for index in range(files)]
    shuffled = random.Random(0).sample(paths, files)

    def make(index: int) -> None:
        (size, crf, codec), (first, *others) = encodings[index], shuffled[index :: len(encodings)]
        encode(footage, first, frames, codec, size, crf=crf, b="0")
        for path in others:
            os.link(first, path)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(make, reversed(range(min(files, len(encodings))))))
    return paths


def repeat(source: Path, target: Path, times: int, lead_frames: int = 0) -> Path:
    """Copy a clip's packets so many times over.

    Its first `lead_frames` come once more at the start, which shifts the keyframes' phase. That
    needs a clip without B-frames.
    """
    with av.open(source) as clip, av.open(target, "w") as out:
        video, start = clip.streams.video[0], 0
        stream = out.add_stream_from_template(video)
        for frames in [lead_frames, *[video.frames] * times]:
            clip.seek(0)
            for packet in islice(clip.demux(video), frames):
                packet.pts, packet.dts = packet.pts + start, packet.dts + start
                packet.stream = stream
                out.mux(packet)
            start += video.duration * frames // video.frames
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
