"""A reader that starts at a resume point, or loses NVDEC, gives what an unbroken one gives."""

import errno
import random
from dataclasses import replace
from fractions import Fraction

import av
import msgspec
import pytest

from tests.fakes.nvdec import FakeNvdecPool
from tests.support import awkward
from tests.support.awkward import Case, Video
from tests.support.awkward_cases import CASES, OPEN_GOP, without_repeated_headers
from tests.support.reading import clip, described, opened, read_all, resume_points
from videoinfer import SourceError, devices
from videoinfer.media.decode import demuxer, file_decoder, video_reader
from videoinfer.media.decode.hardware.nvdec import NvdecPool
from videoinfer.media.decode.resume_point import ResumePoint

READABLE = [name for name, case in CASES.items() if case.status in ("ok", "partial")]
SMALL = Video(size=(80, 80), frames=400, gop=10)
LONG = {
    "open.mp4": replace(SMALL, encoder_options=OPEN_GOP.encoder_options),
    "trimmed.mp4": replace(SMALL, start=Fraction(-1)),
    "fragments.mp4": replace(SMALL, muxer_options={"movflags": "frag_keyframe+empty_moov"}),
    "cues.mkv": replace(SMALL, container="matroska"),
    "live.mkv": replace(SMALL, container="matroska", muxer_options={"live": "1"}),
    "a.avi": replace(SMALL, container="avi"),
    "a.flv": replace(SMALL, container="flv"),
    "a.ts": replace(SMALL, container="mpegts"),
    "refresh.ts": replace(CASES["intra_refresh.ts"].parts[0], size=(160, 80), frames=400),
    "a.m2v": replace(SMALL, container="mpeg2video", codec="mpeg2video"),
    "raw.h264": replace(SMALL, container="h264"),
}


def places(name, count, wanted):
    """The end, the last frame, and seeded others."""
    return sorted({count, count - 1, *random.Random(name).sample(range(count), min(count, wanted))})


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or method(*given))
    return calls


@pytest.mark.parametrize("name", READABLE)
def test_any_resume_point_holds_for_any_decoder(name):
    path = clip(name)
    frames, fault = read_all(path)
    made = [resume_points(path, threads=4), resume_points(path, hardware=FakeNvdecPool())]
    assert [mark.frames for mark in made[0]] == list(range(len(frames) + 1))
    for turn, index in enumerate(places(name, len(frames), 4)):
        options = [{"threads": 3}, {"hardware": FakeNvdecPool()}, {}][turn % 3]
        start = made[turn % 2][index]
        if start.target:  # As NVDEC makes them, so that no comparison of pixels hides a fault.
            start = msgspec.structs.replace(
                start, target=msgspec.structs.replace(start.target, checksum=None)
            )
        assert read_all(path, start=start, **options) == (frames[index:], fault), index


def test_resume_points_pass_between_nvdec_and_software(cuda, subtests):
    device = devices.open_device(cuda["device"])
    pool = NvdecPool(device.index, capacity=2)

    def without_pixels(frames):
        return [(seconds, size, shown[:3]) for seconds, size, shown, _ in frames]

    with device.activate():
        for name in READABLE:
            with subtests.test(name):
                path = clip(name)
                frames, fault = read_all(path)
                on_gpu, on_cpu = resume_points(path, hardware=pool), resume_points(path)
                for index in places(name, len(frames), 2):
                    assert read_all(path, start=on_gpu[index]) == (frames[index:], fault)
                    rest, rest_fault = read_all(path, start=on_cpu[index], hardware=pool)
                    assert without_pixels(rest) == without_pixels(frames[index:])
                    assert rest_fault == fault
        pool.close()


@pytest.mark.parametrize("name", LONG)
def test_a_late_resume_point_costs_two_groups_of_pictures(name, tmp_path, monkeypatch):
    edit = without_repeated_headers if name == "raw.h264" else bytes
    path = awkward.write(Case(name, "long", [LONG[name]], edit), tmp_path)
    (frames, _), start = read_all(path), resume_points(path)[-25]
    decoded = count_calls(monkeypatch, file_decoder.FileDecoder, "_send")
    demuxed = count_calls(monkeypatch, demuxer, "PacketMark")
    with opened(path, start=start) as resumed:
        while not resumed.catch_up():
            pass
        assert len(decoded) < 35
        assert len(demuxed) < 30 or name in ("live.mkv", "a.flv", "a.m2v")  # These have no index.
        assert [described(read) for read in iter(resumed.read, None)] == frames[-24:]


def test_a_resumed_reader_makes_the_same_resume_points():
    for name in ("open_gop.avi", "intra_refresh.ts", "headers_once.h264", "turn_change.ts"):
        marks = resume_points(clip(name))
        assert resume_points(clip(name), start=marks[26]) == marks[26:]


@pytest.mark.parametrize("wrong", [{"checksum": 1}, {"timestamp": -5}, {"keyframe": 3}])
def test_a_failed_arrival_falls_back_to_counting_frames(wrong, monkeypatch):
    path = clip("open_gop.mp4")
    (frames, _), start = read_all(path), resume_points(path)[35]
    start = msgspec.structs.replace(start, target=msgspec.structs.replace(start.target, **wrong))
    monkeypatch.setattr(video_reader, "_CATCH_UP_SECONDS", -1)
    with opened(path, start=start) as resumed:
        steps = 0
        while not resumed.catch_up():
            steps += 1
            assert resumed.resume_point() == start
        assert steps >= 35
        assert [described(read) for read in iter(resumed.read, None)] == frames[35:]


def test_a_resume_point_past_the_end_is_refused():
    with pytest.raises(SourceError, match="no longer has the 35 frames"):
        read_all(clip("plain.mp4"), start=resume_points(clip("open_gop.mp4"))[35])


def test_a_stored_resume_point_still_reads():
    stored = """{"frames": 30, "ended": false, "fault": null, "version": 1,
        "clock": {"seconds": 1.16, "timestamp": 29, "origin": [0, 0.0]},
        "target": {"keyframe": 24, "offset": 6, "timestamp": 30, "checksum": null, "entry": {
            "packet": {"number": 12, "position": null, "size": 1, "timestamp": 12},
            "headers": [], "turn": [1, 0, 0, 1]}}}"""
    path, start = clip("pyramid.avi"), msgspec.json.decode(stored, type=ResumePoint)
    rest, whole = read_all(path, start=start)[0], read_all(path)[0]
    assert [frame[1:] for frame in rest] == [frame[1:] for frame in whole[30:]]
    assert rest[0][0] == pytest.approx(1.2)


@pytest.mark.parametrize(
    "error",
    [
        av.error.PermissionError(errno.EPERM, "Operation not permitted"),
        av.error.MemoryError(errno.ENOMEM, "Cannot allocate memory"),
        av.InvalidDataError(1094995529, "Invalid data found when processing input"),
    ],
    ids=["refusal", "memory", "invalid"],
)
@pytest.mark.parametrize("name", ["trimmed.mp4", "open_gop.avi"])
def test_software_takes_over_from_the_same_frame(name, error):
    sound = FakeNvdecPool()
    whole = read_all(clip(name), hardware=sound)
    for packets in (0, 2, 17, 22, sound.packets - 2, sound.packets - 1):
        pool = FakeNvdecPool(fails_after=packets, error=error)
        with opened(clip(name), threads=2, hardware=pool) as video:
            began_on = video.decoder
            assert ([described(read) for read in iter(video.read, None)], video.fault()) == whole
            assert video.decoder == ("nvdec+software" if began_on == "nvdec" else "software")
            assert began_on == "nvdec" or packets < 17
            assert error.strerror in video.software_reason
            assert pool.lent == 0


@pytest.mark.parametrize(
    ("name", "pool", "decoder", "reason"),
    [
        ("plain.mp4", {}, "nvdec", ""),
        ("plain.mp4", {"refuses": True}, "software", "NVDEC refused h264 yuv420p 320x240"),
        ("h264_444.mp4", {}, "software", "NVDEC does not decode h264 yuv444p"),
        ("odd_size.webm", {}, "software", "NVDEC misplaces colour at a height of 241"),
        ("mjpeg.avi", {}, "software", "NVDEC is not used for mjpeg"),
        ("chroma_change.ts", {}, "nvdec+software", "NVDEC does not decode h264 yuv444p"),
    ],
)
def test_the_decoder_is_named_with_the_reason(name, pool, decoder, reason):
    pool = FakeNvdecPool(**pool)
    with opened(clip(name), hardware=pool) as video:
        assert [described(read) for read in iter(video.read, None)] == read_all(clip(name))[0]
    assert (video.decoder, pool.lent) == (decoder, 0)
    assert (video.software_reason or "").startswith(reason)


def test_nvdec_may_fail_while_catching_up():
    path = clip("open_gop.ts")
    rest = read_all(path, start=resume_points(path)[30], hardware=FakeNvdecPool(fails_after=8))
    assert rest == (read_all(path)[0][30:], None)
