"""A file's annotated video has its sound, in step with the picture."""

import itertools
from fractions import Fraction

import av
import numpy as np
import pytest

import videoinfer as vi
from tests.support.encoded import boxes, disk_with_room_for, setup, steady, write
from tests.support.jobs import command, summary, tuned
from tests.support.running import run_graph
from videoinfer.errors import OutputError
from videoinfer.media.encode.file_writer import FileWriter
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sources.spec import SourceSpec

RATE, FLASH = 48000, 30


def clip(path, *codecs, video_start=0.0, audio_start=0.0, spoil=lambda packet: packet, **muxing):
    """Two seconds of video with a flash on frame 30, when each audio track begins to beep."""
    with av.open(str(path), "w", container_options=muxing) as file:
        video = file.add_stream("libx264", 25, {"preset": "veryfast", "g": "10"})
        video.codec_context.width = video.codec_context.height = 64
        tracks = [file.add_stream(codec, RATE, layout="mono") for codec in codecs]
        for track, language in zip(tracks, ("deu", "fra"), strict=False):
            track.metadata["language"] = language
        packets = []
        for index in range(50):
            rgb = np.full((64, 64, 3), 255 * (index >= FLASH), np.uint8)
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame.pts, frame.time_base = index + round(25 * video_start), Fraction(1, 25)
            packets += video.encode(frame)
        packets += video.encode()
        for track, first in itertools.product(tracks, range(0, 2 * RATE, 960)):
            first += round(audio_start * RATE)
            seconds = (first + np.arange(960)) / RATE
            tone = np.sin(6000 * seconds) * (seconds >= video_start + FLASH / 25) / 2
            frame = av.AudioFrame.from_ndarray(tone[None].astype(np.float32), "fltp", "mono")
            frame.rate, frame.pts, frame.time_base = RATE, first, Fraction(1, RATE)
            packets += map(spoil, track.encode(frame))
        packets += [packet for track in tracks for packet in track.encode()]
        file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def beeps(path):
    """For each track, the times at which it turns loud."""
    with av.open(str(path)) as file:
        loud = {stream.index: [-1.0] for stream in file.streams.audio}
        for packet in file.demux(*file.streams.audio) if loud else ():
            for frame in packet.decode():
                samples = np.flatnonzero(np.abs(frame.to_ndarray()[0]) > 0.2)
                loud[packet.stream.index] += (frame.time + samples / frame.rate).tolist()
    return [np.array(own[1:])[np.diff(own) > 0.5].tolist() for own in loud.values()]


def finished(source, frames=50, stopped=lambda: False):
    file = FileWriter(source.with_name("out.mp4"), setup())
    write(file, steady(frames))
    assert file.finish(stopped, SourceSpec("source", source)) == file.path.exists()
    file.close()
    return file


@pytest.mark.parametrize(
    ("name", "codec", "starts"),
    [
        ("a.mp4", "aac", {}),
        ("a.mp4", "aac", {"video_start": -0.4, "audio_start": -0.4}),
        ("a.mp4", "aac", {"audio_start": 0.5}),
        ("a.mkv", "libopus", {"video_start": 0.6}),
        ("a.ts", "aac", {"video_start": 100, "audio_start": 99.7}),
        ("a.ts", "ac3", {"video_start": 95443, "audio_start": 95443}),
        ("a.mov", "pcm_s16le", {}),
        ("a.mov", "pcm_alaw", {"audio_start": 0.5}),
        ("a.mkv", "pcm_s16le", {"video_start": 0.6}),
    ],
)
def test_sound_is_in_step(name, codec, starts, tmp_path):
    file = finished(clip(tmp_path / name, codec, **starts))
    # An edit list hides the frames before time 0.
    expected = FLASH / 25 + min(starts.get("video_start", 0), 0)
    np.testing.assert_allclose(beeps(file.path), [[expected]], atol=0.01)
    assert not file.message and boxes(file.path).index("moov") < boxes(file.path).index("mdat")


def test_each_track_is_copied_or_else_encoded(tmp_path):
    def packets(path):
        with av.open(str(path)) as file:
            return [bytes(packet) for packet in file.demux(audio=0)]

    source = clip(tmp_path / "a.mkv", "ac3", "pcm_s16le")
    path = finished(source).path
    with av.open(str(path)) as file:
        tracks = [(stream.codec_context.name, stream.language) for stream in file.streams.audio]
    assert tracks == [("ac3", "deu"), ("aac", "fra")] and packets(path) == packets(source)


def test_sound_follows_the_picture_over_a_reset_of_the_clock(tmp_path):
    part = clip(tmp_path / "a.ts", "aac", video_start=9, audio_start=9.2)
    (tmp_path / "b.ts").write_bytes(part.read_bytes() * 3)
    found = beeps(finished(tmp_path / "b.ts", 150).path)
    np.testing.assert_allclose(found, [[1.2, 3.2, 5.2]], atol=0.01)


def test_sound_goes_on_under_other_ids(tmp_path):
    first = clip(tmp_path / "a.ts", "aac", video_start=9, audio_start=9)
    second = clip(tmp_path / "b.ts", "mp2", video_start=3, audio_start=3, mpegts_start_pid="500")
    (tmp_path / "c.ts").write_bytes(first.read_bytes() + second.read_bytes() + first.read_bytes())
    file = finished(tmp_path / "c.ts", 250)
    # The clock goes back, and then leaves a gap of four seconds.
    np.testing.assert_allclose(beeps(file.path), [[1.2, 3.2, 9.2]], atol=0.03)
    assert file.message is None


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "aac"), ("a.mkv", "ac3"), ("a.mkv", "flac")])
def test_damaged_or_cut_sound_never_fails_the_video(name, codec, tmp_path):
    def spoil(packet):
        if random.random() < 0.2:
            packet.update(random.bytes(packet.size))
        return packet

    random = np.random.default_rng(0)
    source = clip(tmp_path / name, codec, spoil=spoil)
    source.write_bytes(source.read_bytes()[:-1000])
    with av.open(str(finished(source).path)) as file:
        assert len(list(file.decode(video=0))) == 50 and len(file.streams.audio) == 1


def test_a_source_that_is_gone_or_names_another_file_gives_no_sound(tmp_path):
    clip(tmp_path / "a.mp4", "aac")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    for name in ("list.mp4", "gone.mp4"):
        file = finished(tmp_path / name)
        assert beeps(file.path) == [] and "no sound" in file.message


def test_a_stop_or_a_full_disk_leaves_no_video_with_part_of_its_sound(tmp_path):
    source, calls = clip(tmp_path / "a.mkv", "flac"), itertools.count()
    assert not finished(source, 1, lambda: next(calls) > 5).path.exists()
    with pytest.raises(OutputError, match="too large"), disk_with_room_for(12_000):
        finished(source, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mkv", "out.mp4.part"]


def test_a_sampled_video_has_sound_and_a_pixelated_one_has_none(shapes_model, tmp_path):
    source, model = clip(tmp_path / "a.mp4", "aac"), vi.model(shapes_model, size=64)
    for pixelate, expected in [(None, [[1.2]]), ("patch", [])]:
        run_graph(lambda s: s.infer(model).video(pixelate=pixelate), source, out=tmp_path, fps=1)  # noqa: B023
        np.testing.assert_allclose(beeps(tmp_path / "a.mp4.annotated.mp4"), expected, atol=0.01)


def test_a_resumed_video_has_all_its_sound(shapes_model, tmp_path, monkeypatch):
    def failing(file, nv12, seconds):
        if seconds > 1.8:
            raise OutputError("stop")
        write_frame(file, nv12, seconds)

    write_frame, out = FileWriter.write, tmp_path / "out"
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    source = clip(tmp_path / "a.ts", "aac", video_start=5, audio_start=4.9)
    flags = "run", source, "--out", out, "--model", shapes_model, "--every", 16, "--video"
    with monkeypatch.context() as patch:
        patch.setattr(FileWriter, "write", failing)
        assert command(*flags).exit_code == 1
    assert command(*flags).exit_code == 0 and summary(out)["sources"]["a.ts"]["resumed_from"]
    np.testing.assert_allclose(beeps(out / "a.ts.annotated.mp4"), [[1.2]], atol=0.01)
