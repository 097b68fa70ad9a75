"""Every decoder gives what software gives: the stand-ins always, and real ones where they exist."""

import functools

import pytest

from tests.support import awkward
from tests.support.awkward import Case, Video
from tests.support.clips import Clip
from tests.support.decoders import FAKES, REAL, read, rig_of, seen
from tests.support.jobs import command, records, summary, tuned
from tests.support.live_reading import play, stepping, stopped_clock
from tests.support.reading import clip, resume_points
from tests.support.running import run_graph
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.runtime.pool_sizes import PoolSizes

# Hardware that has the codec at all takes these.
ORDINARY = """
    plain.mp4 rotate_90.mp4 mirrored.mp4 full_range.mp4 hevc_10bit.mp4 coded_1088.mp4 width_854.mp4
    anamorphic.mp4 variable_rate.mp4 edit_list.mp4 raw.h264 pyramid.avi open_gop.mp4
    open_gop_hevc.mkv resolution_change.ts
""".split()
# Software may have to step in for these, with the same result.
HARDER = """
    odd_size.webm odd_change.ivf av1.mp4 h264_10bit.mp4 interlaced.ts depth_change.ts
    chroma_change.ts aspect_change_libx265.ts turn_change.ts restart.flv headers_once.h264
    mid_open_gop.ts mid_open_gop.mkv trimmed.mp4 open_gop.avi
""".split()
# What each stand-in's hardware or binding cannot do among them.
BEYOND = {
    "rocdecode": {"h264_10bit.mp4", "interlaced.ts", "chroma_change.ts", "turn_change.ts"},
    "vaapi": {"h264_10bit.mp4", "chroma_change.ts"},
}

hardware_only = pytest.mark.parametrize("rig", [*FAKES, *REAL], indirect=True)


@pytest.fixture(params=["software", *FAKES, *REAL])
def rig(request, monkeypatch):
    with rig_of(request.param, monkeypatch) as rig:
        yield rig


@functools.cache
def in_software(name):
    return read(clip(name))


@pytest.mark.parametrize("name", ORDINARY + HARDER)
@hardware_only
def test_frames_times_and_pixels_are_softwares(rig, name):
    found, expected = read(clip(name), rig), in_software(name)
    assert (found.frames, found.fault) == (expected.frames, expected.fault)
    assert (found.decoder == rig.name) == (found.reason is None)
    if name in ORDINARY or rig.machine:
        assert (found.decoder == rig.name) == (name not in BEYOND.get(rig.name, ())), found.reason
    if found.decoder == rig.name:
        assert found.on_device == {rig.name != "vaapi"}


def test_an_odd_width(rig, tmp_path):
    video = Video("webm", "libvpx-vp9", size=(321, 240), frames=6)
    path = awkward.write(Case("a.webm", "", [video]), tmp_path)
    found = read(path, rig)
    assert found.frames == read(path).frames and found.frames[0][1] == (321, 240)
    assert found.decoder == rig.name or rig.name != "nvdec"


def test_a_crop_at_the_left_and_top(rig, tmp_path):
    video = Video(size=(384, 256), frames=6, encoder_options={"x264-params": "crop-rect=64,8,2,4"})
    path = awkward.write(Case("a.mp4", "", [video]), tmp_path)
    if rig.machine and rig.name == "rocdecode":
        rig.machine.crop = 64, 8
    found = read(path, rig)
    assert found.frames == read(path).frames and found.frames[0][1] == (318, 244)
    # FFmpeg cannot apply this crop on a GPU, so real NVDEC and VAAPI may leave it to software.
    if rig.machine or rig.name == "rocdecode":
        assert found.decoder == rig.name, found.reason


@hardware_only
def test_a_codec_that_it_lacks_goes_to_software(rig):
    found = read(clip("mjpeg.avi"), rig)
    assert found.frames == in_software("mjpeg.avi").frames
    assert (found.decoder, found.reason) == ("software", f"{rig.pool.title} is not used for mjpeg")


@hardware_only
def test_a_decoder_serves_the_next_file(rig, monkeypatch):
    opened, original = [], rig.pool._open
    monkeypatch.setattr(rig.pool, "_open", lambda wanted: opened.append(wanted) or original(wanted))
    for name in ("plain.mp4", "rotate_180.mp4", "plain.mp4"):
        found = read(clip(name), rig)
        assert (found.frames, found.decoder) == (in_software(name).frames, rig.name)
    assert len(opened) == 1


@pytest.mark.parametrize(
    "name", ["open_gop.mp4", "open_gop_hevc.mkv", "hevc_10bit.mp4", "headers_once.h264"]
)
def test_resume_points_pass_to_and_from_software(rig, name):
    path, frames = clip(name), in_software(name).frames
    with rig.device.activate():
        own, softwares = resume_points(path, hardware=rig.pool), resume_points(path)
    for index in (len(frames) * 2 // 3, len(frames) - 1):
        assert own[index].target.entry == softwares[index].target.entry
        assert read(path, start=own[index]).frames == frames[index:]
        rest = read(path, rig, softwares[index])
        assert (rest.frames, rest.decoder) == (frames[index:], rig.name), rest.reason


@pytest.mark.parametrize("name", ["truncated.mp4", "truncated.mkv"])
def test_a_cut_is_noticed(rig, name):
    found, expected = read(clip(name), rig), in_software(name)
    assert found.fault == "it is cut short"
    # Hardware may paint over the frame that was cut.
    assert found.frames[: len(expected.frames)] == expected.frames
    assert len(found.frames) - len(expected.frames) in (0, 1)


def test_a_bad_packet_is_noticed_and_costs_only_its_frame(rig, tmp_path):
    def spoil(packets):
        packets[14].update(b"\0\0\0\1\x41" + b"\0\x80" * 2 + b"\x80" * (packets[14].size - 9))

    video = Video(frames=36, b_frames=0, rewrite=spoil)
    path = awkward.write(Case("a.mp4", "", [video]), tmp_path)
    found, expected = read(path, rig), read(path)
    assert found.fault == "some of its frames are damaged"
    assert [frame[0] for frame in found.frames] == [frame[0] for frame in expected.frames]
    assert found.frames[:14] + found.frames[-12:] == expected.frames[:14] + expected.frames[-12:]


@pytest.mark.parametrize("name", ["rotate_90.mp4", "open_gop_hevc.mkv", "resolution_change.ts"])
def test_a_live_source_loops_and_drops(rig, monkeypatch, name):
    clock, expected = stopped_clock(monkeypatch), in_software(name).frames
    with rig.device.activate(), stepping(clip(name), loop=True, hardware=rig.pool) as taker:
        before, _ = play(taker, clock, 2.5)
        assert [frame.number for frame in before] == list(range(len(before))) and len(before) > 40
        clock.now += 1
        after, _ = play(taker, clock, 1.5)
        assert after and taker.reader.sequencer.dropped and not taker.reader.sequencer.failed
        assert (taker.reader.sequencer.decoder, taker.reader.sequencer.software_reason) == (
            rig.name,
            None,
        )
        for frame in taker.frames:
            assert seen(frame.picture, rig.device) == expected[frame.number % len(expected)][1:]


def test_a_whole_pipeline(rig, shapes_model, videos):
    options = {"device": rig.device.name, "engine": "onnxruntime", "decoder": rig.name}
    results, report = run_graph(lambda s: s.infer(shapes_model), videos.folder / "gate", **options)
    for name, source in report["sources"].items():
        videos.clips[f"gate/{name}"].check([result for result in results if result.source == name])
        assert (source["decoder"], source["software_reason"]) == (rig.name, None)
    assert len(report["sources"]) == 2 and report["copies"]["pixels_to_device"]["count"] == 0


@hardware_only
def test_a_job_goes_on_with_another_decoder(rig, shapes_model, tmp_path, monkeypatch):
    video, out = Clip(frames=80).write(tmp_path / "a.mp4"), tmp_path / "out"
    given = ["run", video, "--model", shapes_model, "--out", out, "--device", rig.device.name]
    given += ["--engine", "onnxruntime"]
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    with monkeypatch.context() as patch:
        original = VideoReader.read

        def failing(reader, **options):
            if reader.resume_point().frames == 70:
                reader._failure, reader._next = "the disk failed", None
            return original(reader, **options)

        patch.setattr(VideoReader, "read", failing)
        assert command(*given, "--decoder", "software").exit_code == 1
    assert command(*given, "--decoder", rig.name).exit_code == 0
    source = summary(out)["sources"]["a.mp4"]
    assert source["decoder"] == rig.name and source["resumed_from"] > 0
    assert [line["frame"] for line in records(out / "a.mp4.jsonl")] == list(range(80))
