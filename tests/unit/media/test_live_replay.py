"""Files replayed at their own pace, and what a reader does when its turns come late."""

import contextlib
import threading
import time
from dataclasses import replace

import av
import numpy as np
import pytest

import videoinfer as vi
from tests.fakes.nvdec import FakeNvdecPool
from tests.support.cameras import LOOP, shown_index
from tests.support.clips import Clip
from tests.support.live_reading import play, stepping, stopped_clock, taking
from tests.support.waiting import wait_for
from videoinfer import devices
from videoinfer.frames import DevicePicture
from videoinfer.media.decode.hardware import open_decoders
from videoinfer.media.decode.hardware.nvdec import NvdecPool
from videoinfer.media.decode.live.packets import Timer
from videoinfer.media.decode.live.reader import FrameSequencer, LiveReader
from videoinfer.media.decode.session import DecodeOptions
from videoinfer.media.decode.video_reader import VideoReader

REORDERED = replace(LOOP, b_frames=2)
# x265's keyframes are followed by frames that are shown earlier and refer to the GOP before.
OPEN_GOP = replace(LOOP, codec="libx265", b_frames=3)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    paths = {}

    def written(clip):
        if clip not in paths:
            paths[clip] = clip.write(tmp_path_factory.mktemp("clip") / "clip")
        return paths[clip]

    return written


@pytest.fixture
def clock(monkeypatch):
    return stopped_clock(monkeypatch)


def check_true(frames, clip):
    """Each frame shows what its number says, at the time that its number says."""
    assert frames
    for frame in frames:
        assert shown_index(clip, frame.picture) == frame.number % clip.frames
        assert frame.seconds == pytest.approx(frame.number / 25, abs=0.002)


@contextlib.contextmanager
def decoding_on(backend):
    device = devices.open_device(backend["device"])
    pool = open_decoders("auto", device, capacity=4)
    with device.activate(), contextlib.closing(pool) if pool else contextlib.nullcontext():
        yield pool


def luma(picture):
    if not isinstance(picture, DevicePicture):
        return picture.planes[0][..., 0]
    import cupy

    (width, height), pitch = picture.format.stored_size, picture.pitches[0]
    memory = cupy.cuda.UnownedMemory(picture.pointers[0], pitch * height, picture)
    rows = cupy.ndarray((height, pitch), "u1", cupy.cuda.MemoryPointer(memory, 0))
    return rows.get()[:, :width]


def check_like_reader(frames, path):
    """Against software decoding of the file, which NVDEC's luma equals exactly."""
    reader = VideoReader(path)
    pictures = [picture for _, picture in iter(reader.read, None)]
    reader.close()
    assert frames
    for frame in frames:
        expected = pictures[frame.number % len(pictures)]
        np.testing.assert_array_equal(luma(frame.picture), luma(expected))
        np.testing.assert_allclose(frame.picture.format.to_stored, expected.format.to_stored)
        np.testing.assert_allclose(frame.picture.format.to_rgb, expected.format.to_rgb)


def test_a_file_takes_its_own_time_and_ends(each_device, written):
    path = written(Clip(frames=15))
    with decoding_on(each_device) as pool, taking(path, hardware=pool) as taker:
        frames = taker.to_end()
        assert time.monotonic() >= frames[-1].due >= frames[0].due + 0.47
        assert [frame.number for frame in frames] == list(range(15))
        assert taker.reader.message is None and not taker.reader.pending
        check_like_reader(frames, path)


@pytest.mark.parametrize(
    "clip",
    [
        Clip(rotation=90, mirrored=True),
        Clip(pixel_aspect=2, standard="bt601", full_range=True),
        Clip(container="mpegts", codec="libx265"),
        Clip(container="h264"),
        Clip(container="avi"),
        Clip(container="webm", codec="libvpx-vp9", size=(321, 241)),
    ],
    ids=["turned", "anamorphic", "hevc", "raw", "avi", "odd"],
)
def test_looping_gives_the_readers_pictures_with_time_going_on(each_device, written, clock, clip):
    path = written(clip)
    with decoding_on(each_device) as pool, stepping(path, loop=True, hardware=pool) as taker:
        frames, _ = play(taker, clock, 1)
        assert (
            len(frames) > 20
            and taker.reader.sequencer.dropped == taker.reader.sequencer.failed == 0
        )
        assert [frame.number for frame in frames] == list(range(len(frames)))
        times = [frame.seconds for frame in frames]
        np.testing.assert_allclose(times, np.arange(len(frames)) / 25, atol=0.002)
        check_like_reader(frames, path)


@pytest.fixture
def two_sizes(tmp_path, written):
    clips = [Clip(frames=24, container="mpegts", size=size) for size in [(320, 240), (480, 272)]]
    (tmp_path / "two.ts").write_bytes(b"".join(written(clip).read_bytes() for clip in clips))
    return tmp_path / "two.ts"


def test_size_may_change_even_among_dropped_frames(each_device, two_sizes, clock):
    with decoding_on(each_device) as pool, stepping(two_sizes, loop=True, hardware=pool) as taker:
        play(taker, clock, 2.5)
        assert taker.reader.sequencer.dropped == 0 and taker.frames[-1].picture.format.width == 320
        clock.now += 0.7
        play(taker, clock, 2)
        assert taker.reader.sequencer.dropped > 0 and taker.frames[-1].number > 120
        check_like_reader(taker.frames, two_sizes)


@pytest.mark.parametrize("clip", [REORDERED, OPEN_GOP], ids=["h264", "hevc"])
def test_nvdec_is_really_used_also_after_drops(cuda, written, clock, clip):
    with decoding_on(cuda) as pool:
        for _ in range(2):
            with stepping(written(clip), loop=True, hardware=pool) as taker:
                play(taker, clock, 0.3)
                clock.now += 1
                play(taker, clock, 2)
                assert (taker.reader.sequencer.decoder, taker.reader.sequencer.software_reason) == (
                    "nvdec",
                    None,
                )
                assert taker.reader.sequencer.dropped > 0 and taker.reader.sequencer.failed == 0
                assert all(isinstance(frame.picture, DevicePicture) for frame in taker.frames)
                check_like_reader(taker.frames, written(clip))


def test_a_refusing_nvdec_leaves_software_and_the_reason(written, clock):
    pool = FakeNvdecPool(refuses=True)
    with stepping(written(REORDERED), hardware=pool) as taker:
        check_true(play(taker, clock, 1)[0], REORDERED)
    assert taker.reader.sequencer.decoder == "software" and pool.lent == 0 and not pool._idle
    assert "NVDEC refused h264 yuv420p 320x240" in taker.reader.sequencer.software_reason


def test_a_file_loses_nothing_while_other_sources_open_their_decoders(written, clock):
    with stepping(written(REORDERED), hardware=SoftwarePool(0, capacity=4)) as taker:
        with taker.reader.sequencer.openings.lock:
            assert play(taker, clock, 6)[0] == [] and taker.reader.sequencer.decoder is None
        frames, worst = play(taker, clock, 1)
        assert frames[0].number == taker.reader.sequencer.dropped == 0 and worst < 0.02


@pytest.mark.parametrize(("delay", "opens_after"), [(0.05, 0), (0.2, 1)])
def test_a_decoder_is_opened_once_the_running_sources_keep_up(written, clock, delay, opens_after):
    """Or after a second, if they never do."""
    options = {"loop": True, "hardware": SoftwarePool(0, capacity=4)}
    with stepping(written(LOOP), **options) as running, stepping(written(LOOP), **options) as new:
        began = clock.now
        play(running, clock, 0.2)
        asked = clock.now + delay
        while not new.frames:
            clock.now += delay
            running.take(16)
            new.take()
        assert clock.now == pytest.approx(began + 1 if opens_after else asked, abs=0.21)
        assert not running.reader.sequencer.dropped


class SoftwarePool(NvdecPool):
    """Lends software decoders, so that the lending itself runs without a GPU."""

    opened = 0

    def _open(self, wanted):
        self.opened += 1
        context = av.CodecContext.create(wanted.codec, "r")
        context.extradata, context.thread_count = wanted.extradata, 1
        return context

    def decoded(self, decoder, frame):
        return frame.width < 400 or self.takes_wide


def test_a_lent_decoder_serves_loops_drops_and_the_next_source(written, clock):
    pool, clip = SoftwarePool(0, capacity=4), Clip(rotation=90, frames=24)
    for _ in range(2):
        with stepping(written(clip), loop=True, hardware=pool) as taker:
            play(taker, clock, 1.2)
            clock.now += 0.7
            play(taker, clock, 1)
        assert (
            taker.reader.sequencer.decoder == "nvdec"
            and taker.reader.sequencer.dropped
            and not taker.reader.sequencer.failed
        )
        check_like_reader(taker.frames, written(clip))
    assert (pool.opened, pool._lent) == (1, 0)


@pytest.mark.parametrize("takes_wide", [True, False])
def test_a_lent_decoder_is_replaced_when_it_may_miss_a_change(two_sizes, clock, takes_wide):
    pool = SoftwarePool(0, capacity=4)
    pool.takes_wide = takes_wide
    with stepping(two_sizes, hardware=pool) as taker:
        play(taker, clock, 0.5)
        clock.now += 0.6 * takes_wide
        play(taker, clock, 2)
    numbers = [frame.number for frame in taker.frames if frame.number >= 24]
    # Software takes over at the keyframe after a refusal.
    assert numbers == list(range(24 if takes_wide else 36, 48))
    assert (pool.opened, pool._lent) == (2, 0)
    assert taker.reader.sequencer.decoder == ("nvdec" if takes_wide else "software")
    check_like_reader(taker.frames, two_sizes)


def test_untagged_video_takes_the_matrix_that_is_asked_for(written, clock):
    matrices = []
    for clip, untagged in [
        (Clip(), None),
        (Clip(tagged=False), "bt709"),
        (Clip(tagged=False), None),
    ]:
        with stepping(written(clip), untagged=untagged) as taker:
            matrices.append(play(taker, clock, 1)[0][0].picture.format.to_rgb)
    assert np.allclose(matrices[0], matrices[1]) and not np.allclose(matrices[0], matrices[2])


def test_unwanted_frames_are_skipped(written, clock):
    with stepping(written(REORDERED)) as taker:
        taker.wanted = lambda number: number % 5 == 0
        frames, _ = play(taker, clock, 3)
    check_true(frames, REORDERED)
    assert [frame.number for frame in frames] == list(range(0, 48, 5))
    assert (taker.reader.sequencer.frames, taker.reader.sequencer.skipped, taker.reader.ended) == (
        48,
        38,
        True,
    )


def test_a_stream_without_reordering_is_not_held_back(written, clock):
    with stepping(written(LOOP), codec_threads=4) as taker:
        for number in range(5):
            assert [frame.number for frame in taker.take()] == [number]
            clock.now += 0.0401


@pytest.mark.parametrize(("pause", "lost"), [(0.2, 0), (0.36, 3)])
def test_a_hiccup_costs_only_the_frames_that_are_late(written, clock, pause, lost):
    with stepping(written(LOOP)) as taker:
        play(taker, clock, 0.04)
        clock.now += pause
        _, worst = play(taker, clock, 2)
    check_true(taker.frames, LOOP)
    assert (taker.reader.sequencer.dropped, taker.reader.sequencer.frames) == (
        lost,
        48,
    ) and worst <= 0.25


@pytest.mark.parametrize("clip", [LOOP, REORDERED, OPEN_GOP], ids=["plain", "b", "open"])
@pytest.mark.parametrize("pause", [0.5, 0.9, 5])
def test_after_a_long_wait_it_goes_on_from_a_keyframe(written, clock, clip, pause):
    with stepping(written(clip), loop=True) as taker:
        play(taker, clock, 0.3)
        clock.now += pause
        frames, worst = play(taker, clock, 2)
        assert (
            taker.reader.sequencer.dropped > 0
            and taker.reader.sequencer.failed == 0
            and worst <= 0.25
        )
    assert len(frames) > 40
    check_true(taker.frames, clip)
    check_like_reader(taker.frames, written(clip))


@pytest.mark.parametrize(("readers", "latest"), [(6, 0.32), (40, None)])
def test_under_lasting_overload_every_source_gets_frames(
    written, clock, monkeypatch, readers, latest
):
    """One thread that decodes 50 frames/s, for readers of 25 each, whose keyframes coincide."""
    send = FrameSequencer._send

    def slowly(*arguments):
        clock.now += 0.02
        return send(*arguments)

    monkeypatch.setattr(FrameSequencer, "_send", slowly)
    with contextlib.ExitStack() as stack:
        takers = [stack.enter_context(stepping(written(LOOP), loop=True)) for _ in range(readers)]
        delays, started = [], clock.now
        while clock.now < started + 15:
            for taker in takers:
                if taker.reader.pending:
                    delays += [clock.now - frame.due for frame in taker.take()]
                assert taker.reader.queued < 100
            clock.now += 0.001
    assert len(delays) > 0.6 * 15 * 50
    assert latest is None or max(delays) < latest
    for taker in takers:
        check_true(taker.frames, LOOP)
        assert taker.reader.sequencer.dropped > 0
        assert np.diff([started, *(frame.due for frame in taker.frames), clock.now]).max() < 5


def test_frames_after_a_damaged_one_fail_until_the_next_keyframe(written, tmp_path, clock):
    data = bytearray(written(LOOP).read_bytes())
    with av.open(written(LOOP)) as container:
        start = list(container.demux())[15].pos
    data[start : start + 4] = b"\xff" * 4
    (tmp_path / "damaged.mp4").write_bytes(data)
    with stepping(tmp_path / "damaged.mp4") as taker:
        frames, _ = play(taker, clock, 3)
    check_true(frames, LOOP)
    assert [frame.number for frame in frames] == [*range(15), *range(24, 48)]
    assert taker.reader.message == "9 of its 48 frames cannot be decoded"


def test_new_codec_settings_survive_the_drop_of_their_keyframe(written, tmp_path, clock):
    """FLV, like RTMP, announces a new size once, and not with each keyframe."""
    wide = replace(LOOP, size=(480, 272))
    with av.open(tmp_path / "two.flv", "w") as output, av.open(written(LOOP)) as first:
        stream = output.add_stream_from_template(first.streams.video[0])
        packets = list(first.demux())[:12]
        with av.open(written(wide)) as second:
            packets += list(second.demux())[12:48]
            extradata = second.streams.video[0].codec_context.extradata
        settings = av.packet.PacketSideData(
            av.packet.packet_sidedata_type_from_literal("new_extradata"), len(extradata)
        )
        settings.update(extradata)
        packets[12].set_sidedata(settings)
        for packet in packets:
            packet.stream = stream
            output.mux(packet)
    with stepping(tmp_path / "two.flv") as taker:
        play(taker, clock, 0.1)
        clock.now += 1
        frames, _ = play(taker, clock, 1)
    assert [frame.number for frame in frames] == list(range(24, 48))
    check_true(frames, wide)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "no such file"), (b"text", "cannot be read as video")]
)
def test_an_unreadable_file_ends_with_the_reason(tmp_path, content, message):
    if content:
        (tmp_path / "a.mp4").write_bytes(content)
    with taking(tmp_path / "a.mp4", loop=True) as taker:
        assert taker.to_end() == [] and message in taker.reader.message


def test_packets_that_wait_at_close_count_as_dropped(written, clock):
    with stepping(written(LOOP)) as taker:
        taker.take()
        clock.now += 0.21
        taker.take(limit=1)
    assert (len(taker.frames), taker.reader.sequencer.dropped, taker.reader.sequencer.frames) == (
        2,
        4,
        6,
    )


def test_a_bad_url_is_refused_at_once():
    with pytest.raises(vi.SourceError, match="not ftp://"):
        LiveReader("ftp://a", DecodeOptions(), on_ready=print, timer=Timer())


def test_the_timer_calls_in_order_never_early_and_outlives_a_failure(caplog):
    calls, start = [], time.monotonic()
    with contextlib.closing(Timer()) as timer:
        timer.call_at(start + 600, lambda: calls.append("never"))
        timer.call_at(start, lambda: 1 / 0)
        wait_for(lambda: "ZeroDivisionError" in caplog.text)
        start = time.monotonic() + 0.2
        for delay in (0.05, 0.01, 0.03):
            due = start + delay
            timer.call_at(due, lambda due=due: calls.append((due, time.monotonic())))
        wait_for(lambda: len(calls) == 3)
        assert sum("videoinfer" in thread.name for thread in threading.enumerate()) == 1
    assert calls == sorted(calls) and all(due <= called for due, called in calls)
