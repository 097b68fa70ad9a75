"""An orientation inside a stream turns the same frames, however the file is read."""

from dataclasses import replace

import pytest

from tests.fakes.nvdec import FakeNvdecPool
from tests.support import awkward
from tests.support.awkward import Case, Video
from tests.support.awkward_cases import OPEN_HEVC, with_orientation
from tests.support.live_reading import decoded_live
from tests.support.reading import (
    at_rate,
    in_parallel,
    read_all,
    read_some,
    resume_points,
    sampled_by,
)
from videoinfer.config import Sampling

H264 = Video("mpegts", size=(192, 128), frames=100, gop=20)
HEVC = replace(H264, codec="libx265", encoder_options={
    "x265-params": "log-level=none:pools=none:open-gop=0:scenecut=0:min-keyint=20"})  # fmt: skip
VIDEOS = {
    "h264": H264,
    "hevc": HEVC,
    "open hevc": replace(HEVC, encoder_options=OPEN_HEVC.encoder_options),
}
# Degrees, by the number of the packet that states them.
MESSAGES = [{0: 90, 60: 180}, {27: 90}, {40: 270}, {0: 90, 40: 0}]

pytestmark = pytest.mark.usefixtures("short_gops")


def write(folder, video, messages, name="turned.ts"):
    def insert(packets):
        for number, degrees in messages.items():
            packets[number] = with_orientation(packets[number], video.codec, degrees)

    return awkward.write(Case(name, "turned", [replace(video, rewrite=insert)]), folder)


def turned_sideways(frames):
    return [n for n, (_, _, (width, height, *_), _) in enumerate(frames) if width < height]


@pytest.mark.parametrize("messages", MESSAGES, ids=str)
@pytest.mark.parametrize("name", VIDEOS)
def test_gop_splitting_and_resuming_keep_the_orientation(tmp_path, name, messages):
    path = write(tmp_path, VIDEOS[name], messages)
    frames, fault = read_all(path)
    assert turned_sideways(frames) and fault is None
    assert read_all(path, threads=3)[0] == frames
    assert read_some(path, in_parallel(), hardware=FakeNvdecPool())[0] == dict(enumerate(frames))
    assert read_some(path, sampled_by(Sampling(2)))[0] == at_rate(frames, 2)
    assert read_some(path, sampled_by(Sampling(None)))[0].items() <= dict(enumerate(frames)).items()
    marks = resume_points(path)
    for first in (30, 45, 65, 85):
        for options in {}, {"threads": 3}, {"hardware": FakeNvdecPool()}:
            assert read_all(path, start=marks[first], **options)[0] == frames[first:]


def test_an_orientation_in_hevc_lasts_until_the_next(tmp_path):
    frames, _ = read_all(write(tmp_path, replace(HEVC, b_frames=0), {5: 90, 47: 0}))
    assert turned_sideways(frames) == list(range(5, 47))


@pytest.mark.parametrize("name", ["h264", "hevc"])
def test_the_container_s_orientation_comes_before_the_stream_s(tmp_path, name):
    video = replace(VIDEOS[name], container="mp4", rotation=90)
    expected = read_all(write(tmp_path, video, {}, "plain.mp4"))
    path = write(tmp_path, video, {0: 270, 40: 180}, "both.mp4")
    assert read_all(path) == read_all(path, hardware=FakeNvdecPool()) == expected


def test_h264_that_states_its_orientation_at_keyframes_is_still_shared(tmp_path):
    path, hints = write(tmp_path, H264, dict.fromkeys(range(0, 100, 20), 90)), in_parallel()
    read_some(path, hints, hardware=FakeNvdecPool())
    assert (hints.stats.max_decoders, hints.stats.sequential_reason) == (4, None)


def play_live(path, hardware):
    decoded_live(path, hardware, packets=1)


@pytest.mark.parametrize("play", [read_all, play_live])
def test_a_reused_decoder_brings_no_orientation_to_the_next_file(tmp_path, play):
    following, pool = write(tmp_path, HEVC, {27: 180}, "next.ts"), FakeNvdecPool()
    play(write(tmp_path, HEVC, {0: 90}), hardware=pool)
    assert read_all(following, hardware=pool) == read_all(following)
