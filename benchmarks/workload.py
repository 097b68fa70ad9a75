"""The folder of videos that is measured, and what counts as its steady rate."""

import os
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np


def make_folder(
    footage: Path, folder: Path, files: int, frames: int, **encoding: str
) -> list[Path]:
    """Copies of the footage, looped and scaled to 1080p30 H.264 at 4 Mbit/s with a GOP of 60."""
    folder.mkdir()
    paths = [folder / f"{index:03}.mp4" for index in range(files)]
    with av.open(footage) as source, av.open(paths[0], "w") as out:
        scaled = [
            frame.reformat(1920, 1080, "yuv420p")
            for frame in islice(source.decode(video=0), frames)
        ]
        stream = out.add_stream(
            "libx264", 30, {"preset": "veryfast", "g": "60", "b": "4M"} | encoding
        )
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt, codec.thread_type = 1920, 1080, "yuv420p", "AUTO"
        for index, frame in enumerate(islice(cycle(scaled), frames)):
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, 30), 0
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    for path in paths[1:]:
        os.link(paths[0], path)
    return paths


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


def steady_rate(samples: list[tuple[float, int]]) -> float:
    """Frames a second between 10% and 90% of the frames, from (seconds, frames so far)."""
    seconds, frames = np.transpose(samples)
    first, last = np.searchsorted(frames, [0.1 * frames[-1], 0.9 * frames[-1]])
    return float((frames[last] - frames[first]) / (seconds[last] - seconds[first]))
