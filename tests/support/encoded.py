"""Numbered NV12 frames for the encoders, and what comes back when their output is decoded."""

import contextlib
import resource
from types import SimpleNamespace

import av
import numpy as np

from videoinfer.media.encode.backends import EncodeOptions
from videoinfer.media.encode.encoder import EncoderSetup

CODECS = ["h264", "hevc", "av1"]
SIZE = (256, 64)
# The top half has a bar of each. The bottom half has the frame's number, as eight bits.
COLOURS = np.array([(220, 40, 40), (30, 200, 60), (40, 60, 230), (235, 225, 30)])
_BT709 = np.array([[46.56, 156.63, 15.81], [-25.66, -86.34, 112], [112, -101.73, -10.27]]) / 255


def setup(size=SIZE, rate=25, gpu=None, **options):
    return EncoderSetup(size, rate, EncodeOptions(**options), gpu, threads=2)


def picture(number):
    width, height = SIZE
    rgb = np.empty((height, width, 3))
    rgb[: height // 2] = COLOURS.repeat(width // 4, axis=0)
    rgb[height // 2 :] = 255 * np.unpackbits(np.uint8(number % 256)).repeat(width // 8)[:, None]
    yuv = (rgb @ _BT709.T + (16, 128, 128)).round().astype(np.uint8)
    return np.vstack([yuv[..., 0], yuv[::2, ::2, 1:].reshape(-1, width)])


def noise(number, size=SIZE):
    """A texture that drifts and flickers, which takes up any bitrate."""
    shape = size[1] * 3 // 2, size[0]
    texture = np.roll(np.random.default_rng(0).integers(60, 180, shape), 2 * number, axis=1)
    return (texture + np.random.default_rng(number).integers(0, 12, shape)).astype(np.uint8)


def write(writer, times, first=0, draw=picture):
    """Through one buffer, which is spoilt after each call."""
    for number, seconds in enumerate(times, first):
        frame = draw(number)
        writer.write(frame, seconds)
        frame[:] = 0


def steady(count, first=0):
    return [number / 25 for number in range(first, first + count)]


def number_in(row):
    """From the brightness along a row of the bottom half."""
    return int(np.packbits(np.asarray(row)[16::32] > 128)[0])


def seen(frame):
    """A frame of `picture`. Its colours are converted as its own tags say."""
    rgb = frame.to_ndarray(format="rgb24", src_colorspace=None, interpolation="POINT").astype(int)
    return SimpleNamespace(
        seconds=frame.time,
        number=number_in(rgb[48, :, 1]),
        colour_error=np.abs(rgb[16, 32::64] - COLOURS).max(),
        is_keyframe=frame.key_frame,
        is_b_frame=frame.pict_type == av.video.frame.PictureType.B,
        tags=(frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range),
    )


def decode(path):
    with path.open("rb") as file, av.open(file, "r") as container:
        return [seen(frame) for frame in container.decode(video=0)]


def check_video(path, times):
    frames = decode(path)
    assert [frame.number for frame in frames] == list(range(len(times)))
    np.testing.assert_allclose([frame.seconds for frame in frames], times, rtol=0, atol=1e-4)
    assert max(frame.colour_error for frame in frames) <= 5
    assert {frame.tags for frame in frames} == {(1, 1, 1, 1)}
    return frames


def boxes(path):
    """The names of an MP4's outermost boxes."""
    content, names, place = path.read_bytes(), [], 0
    while place < len(content):
        names.append(content[place + 4 : place + 8].decode())
        place += int.from_bytes(content[place : place + 4])
    return names


@contextlib.contextmanager
def disk_with_room_for(size):
    """No file of this process can grow past so many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
