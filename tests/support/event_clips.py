"""Events at chosen frames, and what their clips show."""

import av
import numpy as np

from tests.support.cameras import LOOP, frame_index


def marking(model, frames, video=None, every=1, **options):
    """A graph's function with clips, and an event on each of those frames."""

    def rule(frame):
        if frame.frame in frames:
            frame.emit("mark")

    def function(stream):
        stream.infer(model, every=every).rule(rule)
        stream.clips(**options)
        if video:
            stream.video(**video)

    return function


def frames_of(path):
    """Each frame's time and its upright RGB."""
    with av.open(path) as file:
        return [
            (frame.time, np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
            for frame in file.decode(video=0)
        ]


def place(rgb, clip=LOOP):
    """Which of 48 frames it is, by its rectangle."""
    columns = np.flatnonzero(((rgb[..., 0] > 180) & (rgb[..., 1] < 90)).sum(axis=0) > 8)
    scale = clip.size[0] / rgb.shape[1]
    return frame_index(clip, [columns[0] * scale, 0, (columns[-1] + 1) * scale])


def packets_of(path):
    with av.open(path) as file:
        return [bytes(packet) for packet in file.demux(video=0) if packet.size]
