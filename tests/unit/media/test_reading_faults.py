"""Files that are cut short, damaged, too large or no video at all, and storage that fails."""

import errno
import os
import random
import socket
import struct
import zlib
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support import awkward
from tests.support.awkward import Case, Video
from tests.support.reading import clip, described, opened, read_all, resume_points
from videoinfer import SourceError
from videoinfer.media.decode import demuxer, file_decoder

SMALL = Video(size=(160, 120), frames=36)
WITH_AUDIO = replace(SMALL, audio_first=True)
# Large enough that FFmpeg does not have all of it in its buffer.
UNCOMPRESSED = replace(SMALL, container="mov", codec="v210", pix_fmt="yuv422p10le")
FRAGMENTS = "frag_keyframe+empty_moov+default_base_moof"
WHOLE = {
    "a.mp4": replace(WITH_AUDIO, muxer_options={"movflags": "faststart"}),
    "fragments.mp4": replace(SMALL, muxer_options={"movflags": FRAGMENTS}),
    "indexed.mp4": replace(WITH_AUDIO, muxer_options={"movflags": f"{FRAGMENTS}+global_sidx"}),
    "a.mkv": replace(WITH_AUDIO, container="matroska"),
    "live.mkv": replace(WITH_AUDIO, container="matroska", muxer_options={"live": "1"}),
    "a.webm": replace(SMALL, container="webm", codec="libvpx-vp9"),
    "a.avi": replace(WITH_AUDIO, container="avi"),
    "live.avi": replace(SMALL, container="avi"),
    "a.flv": replace(WITH_AUDIO, container="flv"),
    "live.flv": replace(SMALL, container="flv", muxer_options={"flvflags": "no_duration_filesize"}),
    "a.ts": replace(WITH_AUDIO, container="mpegts"),
    "a.m2ts": replace(SMALL, container="mpegts", muxer_options={"mpegts_m2ts_mode": "1"}),
    "a.asf": replace(SMALL, container="asf", muxer_options={"packet_size": "100"}),
    "a.mpg": replace(SMALL, container="vob", codec="mpeg2video"),
    "a.ivf": replace(SMALL, container="ivf", codec="libvpx-vp9"),
}
# With these, a cut between two packets shows too.
STATE_THEIR_LENGTH = {"a.mp4", "indexed.mp4", "a.mkv", "a.webm", "a.avi", "a.flv", "a.asf"}


def unfinalised_avi(data):
    data = data[: data.rindex(b"idx1")]
    movie = data.index(b"movi")
    return data[:4] + bytes(4) + data[8 : movie - 4] + bytes(4) + data[movie:]


def write(folder, name, *parts, edit=bytes):
    return awkward.write(Case(name, "", parts, edit), folder)


def packets_of(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize("name", WHOLE)
def test_a_cut_shows_and_a_whole_file_raises_no_alarm(name, tmp_path):
    path = write(tmp_path, name, WHOLE[name], edit=unfinalised_avi if name == "live.avi" else bytes)
    whole, fault = read_all(path)
    assert (len(whole), fault) == (36, None)
    data, packets = path.read_bytes(), [packet for packet in packets_of(path) if packet[0]]
    path.write_bytes(data + bytes(4096))  # As from a recorder that reserves space.
    assert read_all(path) == (whole, None)
    chosen = random.Random(name).sample(packets[len(packets) // 3 :], 3)
    cuts = [position + size // 2 + 1 for position, size in chosen]
    cuts += [position for position, _ in chosen if name in STATE_THEIR_LENGTH]
    for cut in cuts:
        path.write_bytes(data[:cut])
        frames, fault = read_all(path)
        assert fault, cut
        assert len(frames) > 5 and frames[:-3] == whole[: len(frames) - 3]
        threaded, threaded_fault = read_all(path, threads=4)
        assert (len(threaded), threaded_fault) == (len(frames), fault)
        # What a decoder paints over a hole depends on what its buffers held before.
        rest, rest_fault = read_all(path, start=resume_points(path)[-3])
        assert ([frame[:3] for frame in rest], rest_fault) == ([f[:3] for f in frames[-2:]], fault)


def test_a_cut_between_indexed_fragments_shows(tmp_path):
    def cut(data):
        return data[: data.rindex(b"moof") - 4]

    video = replace(WHOLE["indexed.mp4"], audio_first=False)
    frames, fault = read_all(write(tmp_path, "a.mp4", video, edit=cut))
    assert (len(frames), fault) == (24, "it is cut short")


@pytest.mark.parametrize("bad", [0, 14, 33, 35])
def test_a_bad_packet_costs_no_more_with_threads_or_a_resume_point(bad, tmp_path):
    path = write(tmp_path, "a.mp4", replace(SMALL, b_frames=0))
    data, (position, _) = bytearray(path.read_bytes()), packets_of(path)[bad]
    data[position : position + 4] = b"\x7f\xff\xff\xff"
    path.write_bytes(data)
    frames, fault = read_all(path)
    assert (len(frames), fault) == (35 if bad else 24, "some of its frames are damaged")
    assert read_all(path, threads=6) == (frames, fault)
    for index, start in enumerate(resume_points(path, threads=6)):
        assert read_all(path, 1 + index % 2 * 5, start=start) == (frames[index:], fault), index


class FailingContainer:
    """Raises an error from the storage in place of the twentieth packet."""

    def __init__(self, container, error):
        self._container, self._error = container, error

    def __getattr__(self, name):
        return getattr(self._container, name)

    def demux(self, stream):
        for number, packet in enumerate(self._container.demux(stream)):
            if number == 20:
                raise self._error
            yield packet


def fail_demuxing(patch, error):
    real = av.open
    patch.setattr(av, "open", lambda *a, **named: FailingContainer(real(*a, **named), error))


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOMEM])
def test_a_cause_that_may_pass_raises_and_leaves_a_good_resume_point(code, tmp_path, monkeypatch):
    path = write(tmp_path, "a.mov", UNCOMPRESSED)
    frames = []
    with monkeypatch.context() as patch:
        kind = av.error.MemoryError if code == errno.ENOMEM else av.FFmpegError
        fail_demuxing(patch, kind(code, os.strerror(code)))
        with opened(path) as reader:
            for _ in range(2):  # Never the end of the file, however often it is asked.
                with pytest.raises(SourceError, match=f"{os.strerror(code)}|not enough memory"):
                    frames.extend(described(read) for read in iter(reader.read, None))
            start = reader.resume_point()
    rest, fault = read_all(path, start=start)
    assert frames and (frames + rest, fault) == read_all(path)


def test_a_demuxer_that_gives_up_ends_the_frames(monkeypatch):
    path = clip("open_gop.mp4")
    fail_demuxing(monkeypatch, av.InvalidDataError(1094995529, "Invalid data"))
    frames, fault = read_all(path, threads=4)
    assert (len(frames), fault) == (20, "it cannot be read to its end (Invalid data)")


def test_a_file_that_shrinks_is_not_taken_for_finished(tmp_path):
    path = write(tmp_path, "a.mov", UNCOMPRESSED)
    with opened(path) as reader, pytest.raises(SourceError, match="shrank"):
        os.truncate(path, path.stat().st_size // 2)
        list(iter(reader.read, None))


def png_header(width, height):
    def chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"")) + chunk(b"IEND", b"")


def wide_ts(width, height=32):
    return Video("mpegts", "libx265", size=(width, height), frames=1, b_frames=0)


def test_frames_past_the_limit_are_refused_from_the_header(tmp_path, monkeypatch, subtests):
    for suffix in ("png", "jpg", "tiff", "bmp"):
        Image.new("RGB", (8, 16_385)).save(tmp_path / f"tall.{suffix}")
    (tmp_path / "large.png").write_bytes(png_header(17_000, 15_000))
    write(tmp_path, "wide.ts", wide_ts(16_400))
    write(tmp_path, "aspect.mp4", Video(size=(20_000, 128), sar=Fraction(100), frames=1))
    monkeypatch.delattr(file_decoder.FileDecoder, "start")
    for path in tmp_path.iterdir():
        with subtests.test(path.name), pytest.raises(SourceError, match="limit of 16,384 pixels"):
            opened(path)


def test_a_size_that_ffmpeg_will_not_even_report(tmp_path):
    (tmp_path / "vast.png").write_bytes(png_header(100_000, 100_000))
    with pytest.raises(SourceError, match="limit of 16,384 pixels"):
        opened(tmp_path / "vast.png")


def test_a_frame_at_the_limit_is_read(tmp_path):
    Image.fromarray(np.zeros((8, 16_384, 3), np.uint8)).save(tmp_path / "wide.png")
    (frame,), fault = read_all(tmp_path / "wide.png")
    assert (frame[1], fault) == ((16_384, 8), None)


@pytest.mark.parametrize(
    "large",
    [wide_ts(16_400), replace(wide_ts(20_000, 128), sar=Fraction(100))],
    ids=["size", "aspect"],
)
def test_passing_the_limit_in_mid_stream_ends_the_frames(large, tmp_path):
    path = write(tmp_path, "a.ts", replace(wide_ts(160), frames=60), large, wide_ts(160))
    frames, fault = read_all(path, threads=3)
    assert len(frames) == 60 and "limit of 16,384 pixels" in fault
    for index, start in list(enumerate(resume_points(path)))[-3:]:
        assert read_all(path, start=start) == (frames[index:], fault)


def test_a_disguised_script_opens_nothing_else(tmp_path, monkeypatch, subtests):
    write(tmp_path, "private.ts", replace(SMALL, container="mpegts"))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n".format
        scripts = {
            "concat.mp4": "ffconcat version 1.0\nfile private.ts\n",
            "local.m3u8": playlist(tmp_path / "private.ts"),
            "remote.m3u8": playlist(url),
            "remote.mp4": playlist(url),
        }
        for name, script in scripts.items():
            (tmp_path / name).write_text(script)
        for name in ("concat.mp4", "local.m3u8"):
            with av.open(tmp_path / name) as unguarded:
                assert next(unguarded.decode(video=0))
        # Knowing a playlist by its first bytes only makes the message clearer.
        for starts, message in [(demuxer._PLAYLISTS, "it is a playlist"), ((), "cannot be read")]:
            monkeypatch.setattr(demuxer, "_PLAYLISTS", starts)
            for name in scripts:
                with subtests.test(name), pytest.raises(SourceError, match=message):
                    opened(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
