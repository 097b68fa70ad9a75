"""A recording at 10 frames/s in which a square crosses the picture, and its pieces as files."""

from datetime import datetime, timedelta
from fractions import Fraction
from itertools import groupby

import av
import numpy as np

from tests.support.clips import COLOURS

RATE = 10
NOON = datetime(2024, 5, 1, 12)
PATTERN = "%Y%m%d_%H%M%S"
_LOSSLESS = {"qp": "0", "preset": "ultrafast"}


def picture(number, size=(160, 120)):
    """The square takes 50 frames to cross. A dark wall gives the view some contrast."""
    rgb = np.full((120, 160, 3), 150, np.uint8)
    rgb[90:] = 40
    left = 8 + 2 * (number % 50)
    rgb[30:70, left : left + 40] = COLOURS["rectangle"]
    rgb[100:104, : 2 * (number % 80)] = 90
    return rgb.repeat(size[1] // 120, 0).repeat(size[0] // 160, 1)


def write(path, frames, *, size=(160, 120), codec="libx264", created=None, draw=picture):
    """With H.264 nothing is lost, so a frame is the same in whichever file it lies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as out:
        out.metadata.update({"creation_time": created} if created else {})
        stream = out.add_stream(codec, RATE, _LOSSLESS if codec == "libx264" else {"qmax": "2"})
        stream.width, stream.height = size
        stream.codec_context.gop_size, stream.codec_context.thread_count = 5, 1
        for at, number in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(draw(number, size), "rgb24")
            frame.pts, frame.time_base = at, Fraction(1, RATE)
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
    return path


def stamped(frame, start=NOON):
    """The name of a file that begins with this frame, to a whole second."""
    return f"gate_{start + timedelta(seconds=frame // RATE):{PATTERN}}.mp4"


def write_pieces(folder, spans, name=stamped):
    return [write(folder / name(first), range(first, end)) for first, end in spans]


def copy_packets(source, path, first, end):
    """As a recorder cuts: `first` is the number of a keyframe's packet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{source}") as whole, av.open(f"file:{path}", "w") as out:
        stream = out.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux(video=0) if packet.size][first:end]
        start = packets[0].pts
        for packet in packets:
            packet.pts, packet.dts, packet.stream = packet.pts - start, packet.dts - start, stream
            out.mux(packet)
    return path


def cut_without_loss(source, folder, frames):
    """Into `part1.mp4` and so on, of so many frames each, wherever its keyframes are."""
    folder.mkdir(parents=True)
    with av.open(f"file:{source}") as whole:
        video = whole.streams.video[0]
        for part, own in groupby(enumerate(whole.decode(video)), lambda item: item[0] // frames):
            with av.open(f"file:{folder}/part{part + 1}.mp4", "w") as out:
                stream = out.add_stream("libx264", video.average_rate, _LOSSLESS)
                for name in ("width", "height", "colorspace", "color_range"):
                    setattr(stream.codec_context, name, getattr(video.codec_context, name))
                for at, (_, frame) in enumerate(own):
                    frame.pts, frame.time_base = at, 1 / video.average_rate
                    out.mux(stream.encode(frame))
                out.mux(stream.encode(None))
