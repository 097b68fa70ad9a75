"""Files that are stopped, killed, resumed and short of room, and recordings."""

import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.support.encoded import (
    CODECS,
    boxes,
    check_video,
    decode,
    disk_with_room_for,
    noise,
    picture,
    setup,
    steady,
    write,
)
from videoinfer.errors import OutputError
from videoinfer.media.encode.file_writer import FileWriter, unfinished_path
from videoinfer.media.encode.live_writers import SegmentWriter

KILLED_WHILE_FINISHING = """
import itertools, os, pathlib, sys
from tests.support.encoded import setup, steady, write
from videoinfer.media.encode.file_writer import FileWriter
video, calls = FileWriter(pathlib.Path(sys.argv[1]), setup()), itertools.count()
write(video, steady(12))
print(video.checkpoint(), flush=True)
write(video, steady(12, 12), 100)
video.checkpoint()
video.finish(lambda: next(calls) == 10 and os.kill(os.getpid(), 9))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.mp4"


def names(path):
    return sorted(other.name for other in path.parent.iterdir())


def begin(path, count=12, **settings):
    """The size of a journal with so many frames."""
    video = FileWriter(path, setup(**settings))
    write(video, steady(count))
    size = video.checkpoint()
    video.close()
    return size


def complete(path, size, first=12, **settings):
    video = FileWriter(path, setup(**settings), size)
    write(video, steady(9, first), first)
    assert video.finish(lambda: False)
    check_video(path, steady(first + 9))


@pytest.mark.parametrize("codec", CODECS)
def test_checkpoints_anywhere(path, codec):
    times = [number / 25 + (number > 13) * 0.5 for number in range(30)]
    times[7] = times[6]
    video = FileWriter(path, setup(codec=codec))
    for start, end in itertools.pairwise([0, 0, 1, 3, 3, 7, 18, 30]):
        write(video, times[start:end], start)
        assert video.checkpoint() == unfinished_path(path).stat().st_size
    assert not path.exists()
    assert video.finish(lambda: False)
    check_video(path, times)


@pytest.mark.parametrize("codec", CODECS)
def test_a_torn_tail_and_other_headers(path, codec):
    video = FileWriter(path, setup(codec=codec, preset="ultrafast", b_frames=0))
    write(video, steady(12))
    size = video.checkpoint()
    write(video, steady(12, 12), draw=noise)
    torn = video.checkpoint() - 100
    video.close()
    with unfinished_path(path).open("r+b") as file:
        file.truncate(torn)
    complete(path, size, codec=codec, preset="medium", b_frames=5)


def test_a_time_that_is_repeated_across_runs(path):
    video = FileWriter(path, setup(), begin(path, 3))
    write(video, [0.08, 0.08], 3)
    video.finish(lambda: False)
    check_video(path, [0, 0.04, 0.08, 0.08, 0.08])


def test_killed_while_finishing(path):
    command = [sys.executable, "-c", KILLED_WHILE_FINISHING, path]
    killed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
    assert killed.returncode == -signal.SIGKILL
    assert names(path) == ["a.mp4.part", "a.mp4.tmp"]
    complete(path, int(killed.stdout))
    assert names(path) == ["a.mp4", "a.mp4.part"]


@pytest.mark.parametrize("calls", [0, 25])
def test_stopping_a_finish(path, calls):
    path.write_bytes(b"an earlier video")
    video, asked = FileWriter(path, setup()), itertools.count()
    write(video, steady(30))
    assert not video.finish(lambda: next(asked) == calls)
    assert next(asked) == calls + 1
    assert names(path) == ["a.mp4", "a.mp4.part"]
    assert path.read_bytes() == b"an earlier video"
    size = video.checkpoint()
    video.close()
    complete(path, size, 30)


def test_finishing_again_with_nothing_new(path):
    size = begin(path)
    for _ in range(2):
        assert FileWriter(path, setup(), size).finish(lambda: False)
        check_video(path, steady(12))


def test_no_frames(path):
    video = FileWriter(path, setup())
    with pytest.raises(OutputError, match=r"a\.mp4: it has no frames"):
        video.finish(lambda: False)
    video.close()


@pytest.mark.parametrize("kind", [FileWriter, SegmentWriter])
def test_a_gap_that_mp4_cannot_hold(path, kind):
    writer = kind(path, setup())
    write(writer, [0, 21_000])
    with pytest.raises(OutputError, match="over 6 hours apart"):
        writer.write(picture(2), 45_000)
    writer.close()


def test_the_stored_format(path):
    shutil.copy(ROOT / "tests/stored/video-1/a.mp4.part", path.parent)
    complete(path, unfinished_path(path).stat().st_size)


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 2]) + content[place:][1:]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda content: flipped(content, 16), "has format 3, from a later version"),
        (lambda content: flipped(content, 0), "is damaged"),
        (lambda content: flipped(content, 35), "is damaged"),
        (lambda content: flipped(content, -1), "is damaged"),
        (lambda content: flipped(content, -8), "is damaged"),
        (lambda content: content[:-1], "is shorter than at its last checkpoint"),
        (lambda content: b"", "is damaged"),
    ],
)
def test_a_journal_that_is_refused_stays_as_it_is(path, spoil, complaint):
    size, side = begin(path), unfinished_path(path)
    side.write_bytes(spoilt := spoil(side.read_bytes()))
    with pytest.raises(OutputError, match=rf"a\.mp4\.part {complaint}.*--overwrite"):
        FileWriter(path, setup(), size)
    assert side.read_bytes() == spoilt


def test_other_refusals(path):
    with pytest.raises(OutputError, match="is missing"):
        FileWriter(path, setup(), 100)
    size, side = begin(path), unfinished_path(path)
    with pytest.raises(OutputError, match="holds h264 of 256x64, not av1 of 256x64"):
        FileWriter(path, setup(codec="av1"), size)
    side.write_bytes(flipped(side.read_bytes(), size // 2))
    video = FileWriter(path, setup(), size)
    with pytest.raises(OutputError, match="is damaged"):
        video.finish(lambda: False)
    video.close()
    assert names(path) == ["a.mp4.part"]


def test_a_full_disk_while_writing(path):
    size = begin(path)
    video = FileWriter(path, setup(), size)
    with disk_with_room_for(size + 5000), pytest.raises(OutputError, match=r"a\.mp4: File too"):
        write(video, steady(100, 12), draw=noise)
    # There is room again, but a frame is missing.
    with pytest.raises(OutputError):
        video.checkpoint()
    video.close()
    complete(path, size)


def test_a_full_disk_while_finishing(path, capfd):
    size = begin(path)
    video = FileWriter(path, setup(), size)
    path.with_name("a.mp4.tmp").symlink_to("/dev/full")
    with pytest.raises(OutputError, match=r"a\.mp4: No space left on device"):
        video.finish(lambda: False)
    video.close()
    assert names(path) == ["a.mp4.part"]
    complete(path, size)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["pipe:1", "-a%d é猫.mp4", "new/a:b/\udcff.mkv"])
def test_names_are_plain_paths(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = Path(name)
    complete(path, begin(path))
    path.unlink()
    recording = SegmentWriter(path, setup())
    write(recording, steady(3))
    recording.close()
    check_video(path, steady(3))


@pytest.mark.parametrize("b_frames", [None, 2])
@pytest.mark.parametrize("codec", CODECS)
def test_a_recording_starts_at_zero(path, capfd, codec, b_frames):
    times = [number / 25 + (number > 13) * 3 for number in range(40)]
    times[7] = times[6]
    recording = SegmentWriter(path, setup(codec=codec, b_frames=b_frames, keyframe_seconds=0.4))
    write(recording, [seconds + 86_400 for seconds in times])
    recording.close()
    recording.close()
    frames = check_video(path, times)
    assert any(frame.is_b_frame for frame in frames) == bool(b_frames and codec != "av1")
    assert boxes(path)[:5] == ["ftyp", "moov", "moof", "mdat", "moof"]
    assert b"colrnclx\0\1\0\1\0\1\0" in path.read_bytes()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("codec", CODECS)
def test_what_a_kill_leaves_of_a_recording(path, codec):
    recording = SegmentWriter(path, setup(codec=codec, keyframe_seconds=60))
    write(recording, steady(110))
    left = Path(shutil.copy(path, path.with_name("left.mp4")))
    recording.close()
    check_video(left, steady(100))


def test_a_recording_replaces_nothing_and_leaves_no_empty_file(path):
    SegmentWriter(path, setup()).close()
    assert not path.exists()
    path.write_bytes(b"earlier")
    with pytest.raises(OutputError, match=r"a\.mp4: File exists"):
        SegmentWriter(path, setup())
    assert path.read_bytes() == b"earlier"


def test_a_full_disk_ends_a_recording(path, capfd):
    recording = SegmentWriter(path, setup(keyframe_seconds=0.4))
    write(recording, steady(25))
    with disk_with_room_for(path.stat().st_size + 50):
        with pytest.raises(OutputError, match=r"a\.mp4: File too large"):
            write(recording, steady(25, 25), 25)
        with pytest.raises(OutputError):
            recording.write(picture(0), 9)
        recording.close()
    del recording
    assert [frame.number for frame in decode(path)] == list(range(20))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "code",
    [
        "from videoinfer.media.encode.encoder import EncodeOptions, Encoder, EncoderSetup;"
        "Encoder(EncoderSetup((64, 64), 25, EncodeOptions(codec='av1'), None, 1), live=False)",
        "import sys, videoinfer.media.samples as s; s.write_sample('av1', sys.argv[1])",
    ],
    ids=["encoder", "sample"],
)
def test_av1_prints_nothing_in_a_fresh_process(monkeypatch, tmp_path, code):
    monkeypatch.delenv("SVT_LOG", raising=False)
    command = [sys.executable, "-c", code, tmp_path / "a.mkv"]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT) == b""
