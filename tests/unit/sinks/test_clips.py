"""Clips of files: which frames they have, whatever the file is and however it is read."""

import json
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest
from msgspec.structs import replace as replace_fields

import videoinfer as vi
from tests.fakes.nvdec import FakeNvdecPool
from tests.support import clips
from tests.support.clips import Clip
from tests.support.encoded import disk_with_room_for
from tests.support.event_clips import frames_of, marking, packets_of, place
from tests.support.jobs import command, results, tuned
from tests.support.recordings import copy_packets
from tests.support.running import run_graph
from videoinfer.errors import OutputError, SettingsError
from videoinfer.jobs.checkpoint_store import CheckpointStore
from videoinfer.media.decode import packet_tap
from videoinfer.media.decode.nal import split_units
from videoinfer.media.decode.packet_tap import ClipPacket, ClipTrack
from videoinfer.media.encode import clip_cutter
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sinks.clips import ClipSink
from videoinfer.sources.names import check_name
from videoinfer.tools.inventory import Inventory

SPAN = {"before_seconds": 0.4, "after_seconds": 0.4}
PLAIN = Clip(frames=60)


@pytest.fixture
def model(shapes_model):
    return vi.model(shapes_model, size=160)


def check_clips(found, out, clip, before=0.4, after=0.4):
    """Each event's clip has its seconds, frame by frame. Gives the clips' names by frame."""
    names = {}
    for result in found:
        for event in result.events:
            frames, offset = frames_of(out / event["clip"]), event["clip_seconds"]
            first = result.frame - round(offset * 25)
            assert first <= max(0, result.frame - before * 25)
            assert first + len(frames) > min(clip.frames - 1, result.frame + after * 25)
            assert [place(rgb, clip) for _, rgb in frames] == [
                (first + step) % 48 for step in range(len(frames))
            ]
            times = [seconds for seconds, _ in frames]
            np.testing.assert_allclose(times, np.arange(len(frames)) / 25, atol=0.002)
            names[result.frame] = event["clip"]
    return names


@dataclass(frozen=True)
class DecodingTimes(Clip):
    """As a careless muxer writes it, with each packet's decoding time for both times."""

    def write(self, path):
        with av.open(super().write(path.with_stem("right"))) as source, av.open(path, "w") as out:
            stream = out.add_stream_from_template(source.streams.video[0])
            for number, packet in enumerate(p for p in source.demux() if p.size):
                packet.pts = packet.dts = number
                packet.stream, packet.time_base = stream, Fraction(1, 25)
                out.mux(packet)
        return path


@pytest.mark.parametrize(
    ("name", "clip", "is_copied"),
    [
        ("a.mp4", PLAIN, True),
        ("a.ts", replace(PLAIN, container="mpegts"), True),
        ("a.mkv", replace(PLAIN, container="matroska", codec="libx265"), True),
        ("a.mp4", replace(PLAIN, codec="libsvtav1"), True),
        ("a.mp4", replace(PLAIN, rotation=90), True),
        ("a.h264", replace(PLAIN, container="h264", b_frames=0), True),
        ("a.avi", replace(PLAIN, container="avi"), False),
        ("a.mp4", DecodingTimes(frames=60), False),
        ("a.mp4", replace(PLAIN, mirrored=True), False),
        ("a.mp4", replace(PLAIN, pixel_format="yuv444p"), False),
        ("a.mpg", replace(PLAIN, container="mpeg", codec="mpeg2video"), False),
    ],
    ids="mp4 ts hevc av1 turned raw avi careless mirrored 444 mpeg2".split(),
)
def test_a_clip_has_its_seconds_upright_and_in_order(name, clip, is_copied, model, tmp_path):
    path, out = clip.write(tmp_path / name), tmp_path / "out"
    # Wrong timestamps show only after some frames, whose pictures must be at hand.
    every = 1 if isinstance(clip, DecodingTimes) else 4
    found, summary = run_graph(marking(model, [36], every=every, **SPAN), path, out=out)
    assert check_clips(found, out, clip) == {36: f"{name}.clips/36.mp4"}
    assert summary["sources"][name]["sinks"]["clips"] == {"clips": 1, "events": 1, "missed": 0}
    [written] = out.rglob("*.mp4")
    last = frames_of(written)[-1][1]
    assert last.shape == (240, 320, 3)
    assert any(np.array_equal(last, rgb) for _, rgb in frames_of(path)) == is_copied
    if clip == PLAIN:
        # A keyframe gains the parameter sets.
        assert all(map(bytes.endswith, packets_of(written), packets_of(path)[24:]))


def test_open_gops_are_encoded_once_no_idr_is_near(model, tmp_path, monkeypatch):
    """Chromium cannot start at their keyframes."""
    monkeypatch.setitem(clips._QUALITY, "libx264", {"x264-params": "open-gop=1:scenecut=0:crf=12"})
    monkeypatch.setattr(packet_tap, "_MAX_IDR_SECONDS", 2)
    path = Clip(frames=140).write(tmp_path / "a.mp4")
    found, _ = run_graph(marking(model, [30, 56, 120], every=2, **SPAN), path, out=tmp_path)
    events = [event for result in found for event in result.events]
    assert [event["clip_seconds"] for event in events] == [1.2, 2.24, 0.8]
    for event, frame in zip(events, [30, 56, 120], strict=True):
        first = split_units(packets_of(tmp_path / event["clip"])[0], 4)
        assert first[-1][0] & 31 == 5
        shown = {round(at * 25): place(rgb) for at, rgb in frames_of(tmp_path / event["clip"])}
        at = round(event["clip_seconds"] * 25)
        assert [shown[at + step] for step in range(-10, 11)] == [
            (frame + step) % 48 for step in range(-10, 11)
        ]


def test_what_an_edit_list_hides_lies_before_the_clips_start(model, tmp_path):
    with (
        av.open(PLAIN.write(tmp_path / "a.mp4")) as source,
        av.open(tmp_path / "b.mp4", "w") as out,
    ):
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            cut = round(0.2 / packet.time_base)
            packet.stream, packet.pts, packet.dts = stream, packet.pts - cut, packet.dts - cut
            out.mux(packet)
    found, _ = run_graph(marking(model, [8], every=8, **SPAN), tmp_path / "b.mp4", out=tmp_path)
    [event] = found[1].events
    shown = [(round(at * 25), place(rgb)) for at, rgb in frames_of(tmp_path / event["clip"])]
    assert event["clip_seconds"] == 0.32
    assert [own for own in shown if own[0] >= 0][:19] == [(at, at + 5) for at in range(19)]


def test_wide_pixels_stay_wide(model, tmp_path):
    path = replace(PLAIN, pixel_aspect=2).write(tmp_path / "a.mp4")
    run_graph(marking(model, [0], every=8, **SPAN), path, out=tmp_path)
    with av.open(tmp_path / "a.mp4.clips/0.mp4") as clip:
        assert clip.streams.video[0].sample_aspect_ratio == 2


def test_overlapping_events_share_a_clip_up_to_its_longest(model, tmp_path, monkeypatch):
    monkeypatch.setattr(clip_cutter, "MAX_CLIP_SECONDS", 2.5)
    clip, marks = Clip(frames=150), [0, 18, 36, 54, 72, 120, 148]
    path = clip.write(tmp_path / "a.mp4")
    found, _ = run_graph(marking(model, marks, every=2, **SPAN), path, out=tmp_path)
    firsts = [0, 0, 0, 54, 54, 120, 148]
    assert list(check_clips(found, tmp_path, clip).values()) == [
        f"a.mp4.clips/{first}.mp4" for first in firsts
    ]


@pytest.mark.parametrize("sampling", [{"fps": 2}, {"keyframes": True}])
@pytest.mark.parametrize("on_nvdec", [False, True])
def test_sampling_leaves_every_frame_in_the_clip(sampling, on_nvdec, model, tmp_path, monkeypatch):
    path, pool = PLAIN.write(tmp_path / "a.mp4"), FakeNvdecPool()
    if on_nvdec:
        monkeypatch.setattr("videoinfer.runtime.core.choose_decoders", lambda *a, **k: (pool, None))
    found, _ = run_graph(marking(model, range(30, 60), **SPAN), path, out=tmp_path, **sampling)
    assert check_clips(found, tmp_path, PLAIN) and bool(pool.packets) == on_nvdec


def test_only_the_named_types_get_clips(model, tmp_path):
    path = PLAIN.write(tmp_path / "a.mp4")
    found, _ = run_graph(marking(model, [8], every=8, events="cross"), path, out=tmp_path)
    assert found[1].events == [{"type": "mark"}] and not list(tmp_path.glob("*.clips"))


def test_what_is_refused(model, tmp_path):
    path = Clip().write(tmp_path / "a.mp4")
    with pytest.raises(SettingsError, match="needs a folder"):
        run_graph(marking(model, []), path)
    with pytest.raises(SettingsError, match="one clips"):
        run_graph(lambda s: (marking(model, [])(s), s.clips()), path, out=tmp_path)


@pytest.mark.parametrize("is_covered", [True, False])
def test_what_the_graph_pixelates_is_covered_from_the_start(is_covered, model, tmp_path):
    path, options = PLAIN.write(tmp_path / "a.mp4"), {} if is_covered else {"pixelate": False}
    graph = marking(model, [30], video={"pixelate": "rectangle"}, every=3, **SPAN, **options)
    found, _ = run_graph(graph, path, out=tmp_path)
    [event] = found[10].events
    frames = frames_of(tmp_path / event["clip"])
    assert len(frames) > 20
    for number, (_, rgb) in enumerate(frames, 30 - round(event["clip_seconds"] * 25)):
        error = np.abs(rgb.astype(int) - PLAIN.shown(number)).max(axis=2)
        # Cells blur the rectangle's edges. Nothing is drawn around the patch.
        assert ((error > 40).sum() > 300) == is_covered, number
        assert (error[150:, 220:] > 60).sum() < 250


SCRIPT = """
function graph(stream)
  stream:infer(vi.model { file = %s, size = 160 }, { every = 2 }):rule(function(frame)
    if frame.frame %% 44 == 0 or frame.frame %% 44 == 14 then frame:emit("mark") end
  end)
  stream:clips { before_seconds = 0.4, after_seconds = 0.4, encode = %s }
end
"""


def job(tmp_path, shapes_model, source, out, *flags, encode=False):
    script = tmp_path / "graph.lua"
    script.write_text(SCRIPT % (json.dumps(str(shapes_model)), json.dumps(encode)))
    return command("run", source, "--graph", script, "--out", out, "--device", "cpu", *flags)


def split(path, folder, every):
    """Into files of so many packets."""
    folder.mkdir()
    with av.open(path) as source:
        stream, packets = source.streams.video[0], [p for p in source.demux() if p.size]
        for number, start in enumerate(range(0, len(packets), every)):
            with av.open(folder / f"part{number}.ts", "w") as out:
                copy = out.add_stream_from_template(stream)
                for packet in packets[start : start + every]:
                    packet.stream = copy
                    out.mux(packet)
    return folder


@pytest.mark.parametrize("kind", ["copied", "encoded", "joined"])
def test_a_resumed_job_has_the_same_whole_clips(kind, shapes_model, tmp_path, monkeypatch):
    clip, encode, flags = Clip(frames=120), kind == "encoded", ["--join"] * (kind == "joined")
    source = clip.write(tmp_path / "a.mp4")
    if flags:
        source = split(source, tmp_path / "parts", 48)
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    whole, out, write = tmp_path / "whole", tmp_path / "out", ClipSink.write
    assert not job(tmp_path, shapes_model, source, whole, *flags, encode=encode).exit_code

    def failing(sink, source, batch):
        # After its clip has grown past the last checkpoint.
        write(sink, source, batch)
        if batch.frames and batch.frames[-1] >= stop:
            raise OutputError("it broke")

    for stop in (44, 64, 100):  # noqa: B007
        with monkeypatch.context() as patch:
            patch.setattr(ClipSink, "write", failing)
            assert job(tmp_path, shapes_model, source, out, *flags, encode=encode).exit_code
    assert not job(tmp_path, shapes_model, source, out, *flags, encode=encode).exit_code
    [report] = json.loads((out / "summary.json").read_text())["sources"].values()
    assert report["resumed_from"] > 44 and report["sinks"]["clips"]["clips"] == 3
    [lines] = results(out).values()
    records = [json.loads(line) for line in lines.splitlines()]
    found = [type("Result", (), {"events": (), **record}) for record in records]
    names = set(check_clips(found, out, clip).values())
    assert len(names) == 3 and names == results(out, "*.mp4").keys()
    assert results(out) == results(whole)
    if not encode:
        assert all(packets_of(out / name) == packets_of(whole / name) for name in names)


def test_a_finished_file_leaves_no_packets_in_the_ledger(shapes_model, tmp_path, monkeypatch):
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    source, out = Clip(frames=120).write(tmp_path / "a.mp4"), tmp_path / "out"
    assert not job(tmp_path, shapes_model, source, out).exit_code
    with closing(CheckpointStore(out)) as ledger:
        [entry] = ledger.entries().values()
    assert entry.finished and not (entry.checkpoint or entry.resume_point)


def test_a_users_folder_may_be_named_like_one_of_clips(shapes_model, tmp_path):
    """Earlier releases stored such names. The second run must not read the clips."""
    (videos := tmp_path / "videos/day.clips").mkdir(parents=True)
    Clip().write(videos / "a.mp4")
    for _ in range(2):
        assert not job(tmp_path, shapes_model, videos.parent, videos.parent).exit_code
    assert list(results(videos.parent)) == [check_name("day.clips/a.mp4") + ".jsonl"]
    assert (videos / "a.mp4.clips/0.mp4").exists()
    assert [len(source.files) for source in Inventory(videos.parent).sources] == [1]


def test_stills_make_a_clip(shapes_model, tmp_path):
    from PIL import Image

    (folder := tmp_path / "stills").mkdir()
    for number in range(30):
        Image.fromarray(PLAIN.shown(number)).save(folder / f"{number:03}.png")
    assert not job(tmp_path, shapes_model, folder, tmp_path / "out", "--join").exit_code
    frames = frames_of(tmp_path / "out/stills.clips/0.mp4")
    assert [place(rgb) for _, rgb in frames][:25] == list(range(25))


def test_a_file_whose_clip_cannot_be_written_fails_and_leaves_none(model, tmp_path):
    path = PLAIN.write(tmp_path / "a.mp4")
    with disk_with_room_for(1000):
        found, summary = run_graph(marking(model, [32], every=8), path, out=tmp_path)
    assert "cannot write" in summary["sources"]["a.mp4"]["message"]
    assert not any(result.events for result in found) and not list(tmp_path.glob("*.clips/*"))


def gop(start, size=1):
    track = ClipTrack("h264", 0.25)
    return [ClipPacket(bytes(size), start + n / 4, 0, None if n else track) for n in range(4)]


def test_the_ring_is_bounded_in_seconds_and_bytes(monkeypatch):
    monkeypatch.setattr(clip_cutter, "MAX_RING_BYTES", 100)
    ring = clip_cutter.PacketRing()
    for second in range(10):
        ring.extend(gop(second), keep_from=second - 2.5)
    assert ring.first == 24 and ring.since(23) is None and len(ring.since(26)) == 14
    assert ring.keyframe_for(7.5, 9.5) == (28, 7) and ring.keyframe_for(1, 9.5) == (24, 6)
    ring.extend(gop(10, size=24))
    assert ring.keyframe_for(7.5, 10.5) == (36, 9)
    # One GOP that is too large leaves nothing to start from until the next.
    ring.extend(gop(11, size=40))
    assert ring.keyframe_for(9, 11.5) is None
    ring.extend(gop(12))
    assert ring.keyframe_for(9, 12.5) == (48, 12)


@pytest.mark.parametrize("error", [-1e-12, 1e-12])
def test_rounding_errors_move_no_end_of_a_clip(error):
    packets = [replace_fields(p, seconds=p.seconds + error) for p in gop(0) + gop(1) + gop(2)]
    ring, span = clip_cutter.PacketRing(), clip_cutter.ClipSpan("a.mp4", 2, 4, 1 + error)
    ring.extend(packets)
    assert ring.keyframe_for(1, 1.5) == (4, 1 + error)
    assert clip_cutter._due(span, ring.since(4)) == packets[4:9]


def test_a_clip_does_not_begin_before_an_outage():
    ring = clip_cutter.PacketRing()
    ring.extend(gop(0) + gop(600))
    assert ring.keyframe_for(595, 600.5) == (4, 600)
    assert ring.keyframe_for(0.5, 600.5) == (0, 0)
    assert ring.keyframe_for(300, 305) is None


def test_joined_files_and_their_clips_on_nvdec(cuda, model, tmp_path):
    whole = PLAIN.write(tmp_path / "whole.mp4")
    with av.open(whole) as file:
        keys = [n for n, packet in enumerate(file.demux(video=0)) if packet.is_keyframe]
    for part, (first, end) in enumerate(pairwise([*keys, PLAIN.frames]), 1):
        copy_packets(whole, tmp_path / "gate" / f"part{part}.mp4", first, end)
    graph, boxes = marking(model, [36], **SPAN), []
    for source in whole, tmp_path / "gate":
        out, options = tmp_path / f"out-{source.stem}", {"join": source.is_dir()}
        found, summary = run_graph(
            graph, source, out=out, device="cuda", require_zero_copy=True, **options
        )
        assert list(check_clips(found, out, PLAIN)) == [36]
        assert summary["sources"][source.name]["decoder"] == "nvdec"
        boxes.append([result.objects.xyxy for result in found])
    assert len(keys) > 2 and len(boxes[0]) == PLAIN.frames
    np.testing.assert_allclose(*boxes, atol=0.5)
