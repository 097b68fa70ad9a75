"""A missing packet is noticed and counted, and a healthy recording raises no alarm."""

import struct
from dataclasses import replace
from fractions import Fraction

import pytest

from tests.fakes.nvdec import FakeNvdecPool
from tests.support import awkward
from tests.support.awkward import Case, Video
from tests.support.awkward_cases import OPEN_HEVC
from tests.support.decoders import FAKES, REAL, rig_of
from tests.support.reading import in_parallel, numbered, resume_points, sampled_by
from videoinfer.config import Sampling

FRAMES = 64
MISSING = "some of its frames are missing"
PLAIN = Video(size=(160, 160), frames=FRAMES, gop=21, b_frames=0)
PYRAMID = replace(PLAIN, b_frames=3, encoder_options={"b_strategy": "0"})
STREAMS = {
    "h264": PLAIN,
    "h264 pyramid": PYRAMID,
    "h264 open": replace(PYRAMID, gop=20, encoder_options={"x264-params": "b-adapt=0:open-gop=1"}),
    "hevc": replace(PLAIN, codec="libx265"),
    "hevc open": replace(PYRAMID, codec="libx265", encoder_options=OPEN_HEVC.encoder_options),
    "mpeg2": replace(PLAIN, codec="mpeg2video", gop=15, b_frames=2),
}
RAW = {"libx264": "h264", "libx265": "hevc", "mpeg2video": "mpeg2video"}
UNEVEN = (33, 34, 100, 17, 250, 33, 33, 33, 33, 33, 33, 5000)


def write(folder, *parts, edit=bytes):
    return awkward.write(Case("a", "", parts, edit), folder)


def without(folder, video, *gone):
    """The file, and the numbers of the frames whose packets are gone."""
    numbers = []

    def remove(packets):
        shown = sorted(packet.pts for packet in packets)
        numbers.extend(shown.index(packets[index].pts) for index in gone)
        packets[:] = [packet for index, packet in enumerate(packets) if index not in gone]

    return write(folder, replace(video, rewrite=remove)), numbers


def true_times(video):
    return {n: round(float(tick * video.time_base), 4) for n, tick in enumerate(video.ticks()[:-1])}


@pytest.mark.parametrize("form", ["steady", "uneven", "raw"])
@pytest.mark.parametrize("stream", list(STREAMS)[:-1])
def test_later_frames_keep_their_numbers_and_times(stream, form, tmp_path):
    video = replace(STREAMS[stream], gaps_ms=UNEVEN if form == "uneven" else ())
    video = replace(video, container=RAW[video.codec] if form == "raw" else "matroska")
    # In turn: a keyframe or its neighbour, each kind of frame, and the wrap of frame_num.
    for index in (21, 22, 23, 24, 37):
        path, gone = without(tmp_path, video, index)
        times, total, lost, fault = numbered(path)
        assert (total, lost, fault) == (FRAMES, FRAMES - len(times), MISSING), index
        assert gone[0] not in times and FRAMES - 1 in times
        later = {number: seconds for number, seconds in times.items() if number > gone[0]}
        assert later.items() <= true_times(video).items(), index


@pytest.mark.parametrize("container", ["mpegts", "mpeg2video"])
def test_mpeg2_numbers_its_pictures_too(container, tmp_path):
    for index in (10, 13, 19, 20, 21):
        path, gone = without(tmp_path, replace(STREAMS["mpeg2"], container=container), index)
        times, total, _, fault = numbered(path)
        assert (total, fault) == (FRAMES, MISSING) and gone[0] not in times, index
        assert times.items() <= true_times(PLAIN).items(), index


@pytest.mark.parametrize("stream", ["h264", "h264 pyramid", "hevc open"])
def test_a_run_of_packets_is_counted_by_steady_timestamps(stream, tmp_path):
    path, _ = without(tmp_path, replace(STREAMS[stream], container="mpegts"), *range(12, 31))
    times, total, _, fault = numbered(path)
    assert (total, fault) == (FRAMES, MISSING)
    assert times.items() <= true_times(PLAIN).items()


@pytest.mark.parametrize(("stream", "length"), [("mpeg2", 3), ("h264 pyramid", 48)])
def test_a_run_may_end_anywhere_and_wrap_the_numbers(stream, length, tmp_path):
    video = replace(STREAMS[stream], container="matroska", frames=80, gop=80, b_frames=2)
    for start in range(10, 16):
        path, _ = without(tmp_path, video, *range(start, start + length))
        times, total, _, fault = numbered(path)
        assert (total, fault) == (80, MISSING), start
        assert times.items() <= true_times(video).items(), start


def test_timestamps_that_were_made_after_the_loss_hide_nothing(tmp_path):
    def restamp(packets):
        del packets[30]
        for packet in packets[30:]:
            packet.pts = packet.dts = packet.pts - 1

    times, *outcome = numbered(write(tmp_path, replace(PLAIN, rewrite=restamp)))
    assert 30 not in times and outcome == [FRAMES, 1, MISSING]


@pytest.mark.usefixtures("short_gops")
@pytest.mark.parametrize(("stream", "index"), [("h264 pyramid", 21), ("hevc open", 26)])
def test_threads_sampling_parts_and_resuming_change_nothing(stream, index, tmp_path):
    path, _ = without(tmp_path, STREAMS[stream], index)
    times, *outcome = whole = numbered(path)
    assert numbered(path, threads=4) == whole
    assert numbered(path, hints=in_parallel(), hardware=FakeNvdecPool()) == whole
    for sampling in Sampling(4), Sampling(None):
        some, *sampled = numbered(path, hints=sampled_by(sampling))
        assert some.items() <= times.items() and sampled == outcome
    for start in resume_points(path)[::3]:
        rest = {n: seconds for n, seconds in times.items() if n >= start.frames + start.lost}
        assert numbered(path, start=start) == (rest, *outcome)


@pytest.mark.parametrize("kind", [*FAKES, *REAL])
@pytest.mark.parametrize("stream", ["h264", "hevc"])
def test_hardware_gives_the_same_numbers(kind, stream, tmp_path, monkeypatch):
    path, _ = without(tmp_path, STREAMS[stream], 25)
    with rig_of(kind, monkeypatch) as rig, rig.device.activate():
        times, total, lost, fault = numbered(path, hardware=rig.pool)
    # A decoder may paint over what another withholds.
    assert numbered(path)[0].items() <= times.items() <= true_times(PLAIN).items()
    assert (total, lost, fault) == (FRAMES, FRAMES - len(times), MISSING)


def stop_early(packets):
    """Before the B-frames that belong ahead of the last frame."""
    del packets[max(range(34), key=lambda index: packets[index].pts) + 1 :]


def two_edits(data):
    """Shows frames 5 to 14 and 30 to 44. The index is at the end, so no packet moves."""
    at = data.rindex(b"elst") - 4
    delay = int.from_bytes(data[at + 20 : at + 24])
    edits = [(400, delay + 5 * 512, 1 << 16), (600, delay + 30 * 512, 1 << 16)]
    edited = bytearray(data[: at + 12] + struct.pack(">7I", 2, *edits[0], *edits[1]))
    edited += data[at + 28 :]
    for name in (b"moov", b"trak", b"edts", b"elst"):
        box = data.rindex(name) - 4
        edited[box : box + 4] = (int.from_bytes(data[box : box + 4]) + 12).to_bytes(4)
    return bytes(edited)


@pytest.mark.parametrize("stream", STREAMS)
def test_a_healthy_recording_raises_no_alarm(stream, tmp_path):
    video = STREAMS[stream]
    raw, ts = replace(video, container=RAW[video.codec]), replace(video, container="mpegts")
    # Without the mark of a discontinuity, as most recorders write it.
    ts = replace(ts, muxer_options={"mpegts_flags": "0"})
    gaps = () if stream == "mpeg2" else UNEVEN  # Which takes only standard rates.
    for parts, frames in [
        ([replace(video, container="matroska", gaps_ms=gaps)], FRAMES),
        ([replace(video, start=Fraction(-7, 25))], FRAMES - 7),
        ([ts, replace(ts, start=Fraction(600)), ts], 3 * FRAMES),
        ([replace(raw, rewrite=stop_early), raw], None),
        ([replace(video, rewrite=stop_early)], None),
    ]:
        times, total, lost, fault = numbered(write(tmp_path, *parts))
        assert (total, lost, fault) == (frames or len(times), 0, None), parts
    assert numbered(write(tmp_path, video, edit=two_edits))[1:] == (25, 0, None)


def from_second_keyframe(packets):
    del packets[: [index for index, packet in enumerate(packets) if packet.is_keyframe][1]]


@pytest.mark.usefixtures("short_gops")
@pytest.mark.parametrize("kind", [*FAKES, *REAL])
@pytest.mark.parametrize("stream", ["h264 open", "hevc open", "mpeg2"])
def test_no_frame_is_lost_where_cuts_are_joined(stream, kind, tmp_path, monkeypatch):
    """At a keyframe that is no IDR picture, or in MPEG-2 one of another size."""
    first = replace(STREAMS[stream], container="mpegts", frames=32)
    change = {"size": (192, 160)} if stream == "mpeg2" else {"rewrite": from_second_keyframe}
    second = replace(first, start=Fraction(600), **change)
    frames = sum(len(numbered(write(tmp_path, part))[0]) for part in (first, second))
    times, *outcome = whole = numbered(path := write(tmp_path, first, second))
    assert (len(times), outcome) == (frames, [frames, 0, None])
    with rig_of(kind, monkeypatch) as rig, rig.device.activate():
        assert numbered(path, hardware=rig.pool) == whole
    if kind == next(iter(FAKES)):
        assert numbered(path, threads=4) == whole
        assert numbered(path, hints=in_parallel(), hardware=FakeNvdecPool()) == whole
        assert [*numbered(path, hints=sampled_by(Sampling(4)))[1:]] == outcome
        for start in resume_points(path)[28:38]:
            rest = {n: seconds for n, seconds in times.items() if n >= start.frames}
            assert numbered(path, start=start) == (rest, *outcome)
