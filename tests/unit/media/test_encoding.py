"""Options and encoders, judged by decoding what they make."""

import errno
from contextlib import nullcontext
from dataclasses import replace
from typing import get_args
from unittest.mock import Mock

import av
import numpy as np
import pytest

from tests.support.encoded import (
    CODECS,
    boxes,
    check_video,
    decode,
    noise,
    picture,
    setup,
    steady,
    write,
)
from videoinfer.errors import OutputError, SettingsError
from videoinfer.media.encode import backends
from videoinfer.media.encode.backends import (
    SOFTWARE,
    CodecSettings,
    EncodeOptions,
    Preset,
    check_url,
)
from videoinfer.media.encode.file_writer import FileWriter
from videoinfer.util.options import parse_options

# A late start, equal times, and gaps both shorter and longer than a group of pictures.
UNEVEN = np.cumsum([0.3, 0.04, 0, 0, 0.011, 0.9, 0.04, 0.04, 7] + [0.033, 0.05] * 8 + [0.7, 0.04])


@pytest.fixture
def make(tmp_path):
    def make(times, draw=picture, **settings):
        video = FileWriter(tmp_path / "a.mp4", setup(**settings))
        write(video, times, draw=draw)
        assert video.finish(lambda: False)
        return video.path

    return make


@pytest.mark.parametrize("times", [steady(30), UNEVEN, [0]], ids=["steady", "uneven", "one"])
@pytest.mark.parametrize("codec", CODECS)
def test_frames_times_colours_and_tags(make, capfd, codec, times):
    path = make(times, codec=codec)
    check_video(path, times)
    assert [name for name in boxes(path) if name != "free"] == ["ftyp", "moov", "mdat"]
    assert b"colrnclx\0\1\0\1\0\1\0" in path.read_bytes()
    with av.open(path) as container:
        tag = container.streams.video[0].codec_context.codec_tag
        assert tag == {"h264": "avc1", "hevc": "hvc1", "av1": "av01"}[codec]
        end = (container.start_time + container.duration) / 1e6
    assert end == pytest.approx(times[-1] + 0.04, abs=1e-3)
    assert capfd.readouterr() == ("", "")


def test_times_past_32_bits_of_ticks(make):
    times = [hour * 3600 + step / 25 for hour in range(15) for step in range(4)]
    check_video(make(times), times)


@pytest.mark.parametrize("codec", CODECS)
def test_keyframes_follow_the_clock(make, codec):
    times = steady(20) + [0.8 + step / 10 for step in range(9)]
    frames = decode(make(times, codec=codec, keyframe_seconds=0.4))
    assert [frame.number for frame in frames if frame.is_keyframe] == [0, 10, 20, 24, 28]


@pytest.mark.parametrize("codec", CODECS)
def test_bitrate(make, codec):
    for bitrate in 200_000, 600_000:
        path = make(steady(100), noise, codec=codec, bitrate=bitrate)
        assert path.stat().st_size * 8 / 4 == pytest.approx(bitrate, rel=0.3)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize(("b_frames", "longest"), [(0, 0), (1, 1), (None, 3)])
def test_b_frames(make, codec, b_frames, longest):
    frames = decode(make(steady(20), lambda _: picture(0), codec=codec, b_frames=b_frames))
    kinds = "".join("B" if frame.is_b_frame else " " for frame in frames)
    assert max(map(len, kinds.split(" "))) == longest


def test_av1_reorders_only_with_b_frames(make):
    def shown_again(b_frames):
        with av.open(make(steady(20), noise, codec="av1", b_frames=b_frames)) as container:
            return sum(0 < packet.size < 8 for packet in container.demux())

    assert shown_again(0) == 0 < shown_again(3)


@pytest.mark.parametrize("codec", CODECS)
def test_preset(make, codec):
    fast, again, slow = (
        make(steady(4), noise, codec=codec, preset=preset).read_bytes()
        for preset in ("ultrafast", "ultrafast", "slow")
    )
    assert fast == again != slow


@pytest.mark.parametrize(
    ("codec", "size"), [("h264", (2, 2)), ("h264", (16, 16)), ("hevc", (64, 66)), ("av1", (66, 64))]
)
def test_smallest_frames(make, codec, size):
    path = make(steady(5), lambda number: noise(number, size), codec=codec, size=size)
    with av.open(path) as container:
        assert [(frame.width, frame.height) for frame in container.decode()] == [size] * 5


@pytest.mark.parametrize(
    ("codec", "size"), [("h264", (16386, 2)), ("hevc", (16, 16)), ("av1", (2, 2))]
)
def test_sizes_past_a_limit(tmp_path, codec, size):
    with pytest.raises(OutputError, match=rf"a\.mp4: .* {size[0]}x{size[1]}: each side must be"):
        FileWriter(tmp_path / "a.mp4", setup(size, codec=codec))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rate", [0, float("nan"), 1e-9, 90_000])
def test_a_senseless_rate_moves_no_frame(make, rate):
    check_video(make(steady(5), codec="av1", rate=rate), steady(5))


@pytest.mark.parametrize(
    "values",
    [
        {"codec": "vp9"},
        {"bitrate": 4},
        {"bitrate": 10**12},
        {"keyframe_seconds": 0},
        {"keyframe_seconds": float("nan")},
        {"b_frames": 17},
        {"preset": "p4"},
    ],
)
def test_bad_options(values):
    with pytest.raises(SettingsError, match=f"video: {next(iter(values))} cannot be"):
        parse_options(EncodeOptions, values, "video")


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@127.0.0.1/a",
        "me:hunter2@127.0.0.1/a",
        "rtsp://me:hunter2@127.0.0.1:99999/a",
        "rtsp://me:hunter2@127.0.0.1/a#udp",
        "rtmp://me:hunter2@127.0.0.1/a\nb",
    ],
)
def test_bad_urls(url):
    with pytest.raises(SettingsError, match="URL") as caught:
        check_url(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("codec", CODECS)
def test_ffmpeg_knows_the_nvenc_settings(codec):
    if f"{codec}_nvenc" not in av.codecs_available:
        pytest.skip("this build of PyAV has no NVENC")
    options = av.CodecContext.create(f"{codec}_nvenc", "w").supported_options
    known = {option.name: option for option in options.generic + options.private}
    for index, preset in enumerate(get_args(Preset)):
        chosen = EncodeOptions(codec=codec, preset=preset, bitrate=10**6 if index % 2 else None)
        for name, value in CodecSettings(chosen, 25, 1, live=index > 4).nvenc(0).items():
            if value.isdigit():
                assert known[name].min <= int(value) <= known[name].max
            else:
                assert value in [choice.name for choice in known[name].choices]


class Nvenc:
    """A fake GPU, whose encoder is x264 at other settings."""

    def __init__(self, real_open):
        self.real_open, self.refusal, self.widest, self.attempts = real_open, None, 4096, 0

    def open(self, name, size, rate, settings, device=None):
        if name == "libx264":
            return self.real_open(name, size, rate, settings)
        assert name == "h264_nvenc"
        self.attempts += 1
        if code := self.refusal or (size[0] > self.widest and errno.ENOSYS):
            # Left to pick the device, FFmpeg hides the driver's reason.
            av.error.err_check(-code if device else -int.from_bytes(b"EXT ", "little"))
        return self.real_open("libx264", size, rate, {"preset": "ultrafast", "crf": "15"})


@pytest.fixture
def nvenc(monkeypatch):
    nvenc = Nvenc(backends.open_codec)
    monkeypatch.setattr(backends, "open_codec", nvenc.open)
    monkeypatch.setattr(backends, "_nvenc_refusals", {})
    return nvenc


def why_software(tmp_path, **settings):
    video = FileWriter(tmp_path / "a.mp4", setup(**settings))
    video.close()
    return video.software_reason


@pytest.mark.parametrize(("refusal", "entries"), [(None, 6), (errno.ENOSYS, 1)])
def test_the_gpu_is_held_for_nvenc_but_not_for_software(tmp_path, nvenc, refusal, entries):
    """For opening, and then for each of three frames, the draining and the closing."""
    nvenc.refusal, using_gpu = refusal, Mock(side_effect=nullcontext)
    video = FileWriter(tmp_path / "a.mp4", replace(setup(gpu=0), using_gpu=using_gpu))
    write(video, steady(3))
    assert video.finish(lambda: False)
    assert using_gpu.call_count == entries


def test_a_gpu_without_nvenc_is_asked_once(tmp_path, nvenc):
    assert why_software(tmp_path) is None
    assert not nvenc.attempts
    nvenc.refusal = errno.ENOSYS
    reason, attempts = why_software(tmp_path, gpu=0), nvenc.attempts
    assert reason == why_software(tmp_path, gpu=0) == "GPU 0 or its driver has no h264_nvenc"
    assert nvenc.attempts == attempts
    nvenc.refusal = None
    assert why_software(tmp_path, gpu=1) is None


def test_limits_of_nvenc_are_not_remembered(tmp_path, nvenc):
    assert "frames of 5000x64" in why_software(tmp_path, gpu=0, size=(5000, 64))
    nvenc.refusal = errno.ENOMEM
    assert "no session" in why_software(tmp_path, gpu=0)
    nvenc.refusal = None
    assert why_software(tmp_path, gpu=0) is None


def test_software_takes_over_at_a_checkpoint(tmp_path, nvenc):
    video = FileWriter(tmp_path / "a.mp4", setup(gpu=0))
    write(video, steady(10))
    video.checkpoint()
    nvenc.refusal = errno.ENOMEM
    write(video, steady(10, 10), 10)
    assert "no session" in video.software_reason
    video.finish(lambda: False)
    check_video(video.path, steady(20))


@pytest.mark.parametrize("codec", CODECS)
def test_whatever_this_machine_has(tmp_path, capfd, codec):
    video = FileWriter(tmp_path / "a.mp4", setup(gpu=0, codec=codec))
    write(video, steady(5))
    video.finish(lambda: False)
    assert video.encoder == (SOFTWARE[codec] if video.software_reason else f"{codec}_nvenc")
    check_video(video.path, steady(5))
    assert capfd.readouterr() == ("", "")
