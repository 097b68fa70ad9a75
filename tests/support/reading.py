"""What a reader gives, in a form that can be compared."""

import contextlib
import functools
import hashlib
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tests.support import awkward
from tests.support.awkward_cases import CASES
from videoinfer.config import Sampling
from videoinfer.devices.base import CpuDevice
from videoinfer.frames import HostPicture
from videoinfer.media.decode.demuxer import MAIN_TRACK
from videoinfer.media.decode.gop_splitter import DecodeHints, GopStats
from videoinfer.media.decode.resume_point import ResumePoint
from videoinfer.media.decode.session import DecodeOptions
from videoinfer.media.decode.video_reader import VideoReader


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="awkward-")


@functools.cache
def clip(name):
    """The path of an awkward clip, which is written once for all tests."""
    return awkward.write(CASES[name], Path(_folder().name))


@dataclass(eq=False)
class Splitting(DecodeHints):
    """Hints, with the sampling to ask for, and the `stats` of the reader that last had them."""

    sampling: Sampling | None = None
    stats: GopStats | None = None


def sampled_by(sampling):
    return Splitting(sampling=sampling)


def opened(path, threads=1, *, choice=MAIN_TRACK, start=None, hints=None, **settings):
    hints = hints or Splitting()
    options = DecodeOptions(threads, sampling=hints.sampling, **settings)
    reader = VideoReader(path, options, choice=choice, start=start, hints=hints)
    hints.stats = reader.gop_stats
    return contextlib.closing(reader)


def described(read):
    """A frame's time, format and a digest of its pixels."""
    seconds, picture = read
    form, digest = picture.format, hashlib.md5()
    for plane in picture.planes if isinstance(picture, HostPicture) else ():
        digest.update(plane.tobytes())
    shown = form.width, form.height, form.to_stored.tolist(), form.to_rgb.round(6).tolist()
    return seconds, form.stored_size, shown, digest.hexdigest()


@contextlib.contextmanager
def _caught_up(path, threads, **options):
    """A reader that has reached its `start`."""
    with opened(path, threads, **options) as reader:
        while not reader.catch_up():
            pass
        yield reader


def read_all(path, threads=1, **options):
    """The frames that are left, and the fault."""
    with _caught_up(path, threads, **options) as reader:
        return [described(read) for read in iter(reader.read, None)], reader.fault()


def resume_points(path, threads=1, **options):
    """One before each frame and one at the end, each after a round trip through JSON."""
    with _caught_up(path, threads, **options) as reader:
        marks = [reader.resume_point()]
        while reader.read(wanted=False):
            marks.append(reader.resume_point())
    return msgspec.json.decode(msgspec.json.encode(marks), type=list[ResumePoint])


def in_parallel(sampling=None, *, device=None, decoders=4, ahead_frames=1000):
    return Splitting(device or CpuDevice(), decoders, ahead_frames, sampling)


def read_some(path, hints, threads=1, **options):
    """By frame number, those that come with a picture; how many there are in all; the fault."""
    with _caught_up(path, threads, hints=hints, **options) as reader:
        first = options["start"].frames if "start" in options else 0
        frames = [read[1] and described(read) for read in iter(reader.read, None)]
        taken = {number: frame for number, frame in enumerate(frames, first) if frame}
        return taken, first + len(frames), reader.fault()


def numbered(path, threads=1, **options):
    """By frame number, the times of those that come with a picture; the total; lost; the fault."""
    with _caught_up(path, threads, **options) as reader:
        times, number = {}, reader.number
        for seconds, picture in iter(reader.read, None):
            times |= {number: round(seconds, 4)} if picture else {}
            number = reader.number
        return times, reader.number, reader.lost, reader.fault()


def at_rate(frames, fps):
    slots = [math.floor((frame[0] + 0.001) * fps) for frame in frames]
    return {n: frame for n, frame in enumerate(frames) if n == 0 or slots[n] != slots[n - 1]}
