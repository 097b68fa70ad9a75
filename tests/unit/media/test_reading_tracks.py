"""Files with several video tracks, and recordings that were joined end to end."""

import shutil
from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import av
import msgspec
import numpy as np
import pytest

from tests.support import awkward
from tests.support.awkward import COLOURS, Case, Video
from tests.support.clips import Clip
from tests.support.jobs import command, records, results, summary, tuned
from tests.support.reading import opened, read_all, resume_points
from videoinfer.jobs.job import Job
from videoinfer.media.decode.demuxer import TrackChoice
from videoinfer.media.decode.resume_point import ResumePoint
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.runtime.pool_sizes import PoolSizes

FRONT, REAR, SMALL = (160, "rectangle"), (160, "patch"), (80, "rectangle")
UNREAD = "not read: video track 1 (h264, 80x80)"
TS = Video("mpegts", size=(160, 120), frames=15, gop=5)


def write_tracks(path, *tracks, frames=10):
    with av.open(path, "w") as file:
        streams = [file.add_stream("libx264", 25, {"crf": "8", "g": "5"}) for _ in tracks]
        for stream, (side, _) in zip(streams, tracks, strict=True):
            stream.width = stream.height = side
            stream.codec_context.colorspace = 6
        for _ in range(frames):
            for stream, (side, shape) in zip(streams, tracks, strict=True):
                picture = np.full((side, side, 3), COLOURS["background"], np.uint8)
                picture[16:64, 16:64] = COLOURS[shape]
                file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        for stream in streams:
            file.mux(stream.encode())
    return path


def seen(out):
    return {
        name: [(line["width"], line["objects"][0]["label"]) for line in records(out / name)]
        for name in results(out)
    }


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_the_largest_track_is_read_and_the_rest_are_told_of(suffix, tmp_path):
    with opened(write_tracks(tmp_path / f"a.{suffix}", SMALL, FRONT, REAR)) as reader:
        assert [picture.format.width for _, picture in iter(reader.read, None)] == [160] * 10
        assert (reader.further_tracks, reader.notices(), reader.fault()) == ([3], [UNREAD], None)


def test_an_older_resume_point_goes_on_with_the_track_that_it_began(tmp_path):
    path, choice = write_tracks(tmp_path / "a.mp4", SMALL, FRONT), TrackChoice(largest=False)
    frames, _ = read_all(path, choice=choice)
    stored = msgspec.to_builtins(resume_points(path, choice=choice)[7])
    del stored["lost"], stored["largest_track"], stored["clock"]["lost_seconds"]
    start = msgspec.convert(stored, ResumePoint)
    assert frames[0][1] == (80, 80) and read_all(path, start=start) == (frames[7:], None)
    assert read_all(path, start=resume_points(path, start=start)[1]) == (frames[8:], None)
    with opened(path, start=start) as reader:
        assert reader.further_tracks == [2]


@pytest.mark.parametrize("limit", [20, 60, 80])
def test_a_stopped_job_loses_no_track_or_notice(limit, tmp_path, shapes_model, monkeypatch):
    path, out = write_tracks(tmp_path / "a.mp4", SMALL, FRONT, REAR, frames=60), tmp_path / "out"
    run = "run", path, "--out", out, "--model", shapes_model, "--device", "cpu"
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))

    def stopping(job):
        def take(*arguments):
            if job.progress()[1] >= limit and job.summary().sources["a.mp4"].status != skip:
                job.stop()
            return usual_take(*arguments)

        # At 60, just after the main track has ended.
        usual_take, skip = job._core.take, "running" if limit == 60 else None
        job._core.take = take
        finish(job)

    with monkeypatch.context() as patch:
        finish = Job.finish
        patch.setattr(Job, "finish", stopping)
        assert command(*run).exit_code == 1
    assert command(*run).exit_code == 0
    assert seen(out) == {"a.mp4.jsonl": [FRONT] * 60, "a.mp4.track3.jsonl": [REAR] * 60}
    assert summary(out)["processed"] < 120
    assert summary(out)["sources"]["a.mp4"]["message"] == f"a.mp4: {UNREAD}"


def test_a_track_takes_no_other_files_name(tmp_path, shapes_model):
    path, out = write_tracks(tmp_path / "a.mp4", FRONT, REAR), tmp_path / "out"
    other = shutil.move(write_tracks(tmp_path / "b.mp4", SMALL), tmp_path / "a.mp4.track2")
    for flags in (), ("--overwrite",):
        command(
            "run", path, other, "--out", out, "--model", shapes_model, "--device", "cpu", *flags
        )
        found = seen(out)
        assert found.pop("a.mp4.jsonl")[0] == FRONT and found.pop("a.mp4.track2.jsonl")[0] == SMALL
        assert list(found.values()) == [[REAR] * 10]


def under(pid, video=TS, **changes):
    ids = {"mpegts_start_pid": pid, "mpegts_pmt_start_pid": 4000 + pid, "mpegts_service_id": pid}
    return replace(video, muxer_options={key: str(n) for key, n in ids.items()}, **changes)


def join(folder, *parts, name="a.ts"):
    return awkward.write(Case(name, "", parts), folder)


# FFmpeg looks at the first five seconds, and at the end.
SLOW = replace(TS, rate=Fraction(2))


@pytest.mark.parametrize(
    "parts",
    [
        [under(40), under(50)],
        [under(40), under(50, size=(320, 240)), under(40), under(60)],
        [under(40, SLOW), under(50, SLOW, audio_first=True), under(40, SLOW)],
    ],
    ids=["two", "four", "unprobed"],
)
def test_a_stream_that_goes_on_under_another_id_is_one_video(parts, tmp_path):
    path = join(tmp_path, *parts)
    frames, fault = read_all(path)
    alike = [replace(part, muxer_options={}, audio_first=False) for part in parts]
    expected, _ = read_all(join(tmp_path, *alike, name="b.ts"))
    assert (len(frames), fault) == (15 * len(parts), None)
    assert [frame[1:] for frame in frames] == [frame[1:] for frame in expected]
    with opened(path) as reader:
        assert not (reader.further_tracks or reader.notices())
    for index, start in list(enumerate(resume_points(path)))[::4]:
        assert read_all(path, start=start) == (frames[index:], None), index


def test_an_older_resume_point_repeats_no_frame_of_joined_recordings(tmp_path):
    path = join(tmp_path, under(40), under(50, frames=6), under(40))
    start = resume_points(path, choice=TrackChoice(largest=False))[17]
    frames, fault = read_all(path, start=start)
    assert [frame[1:] for frame in frames] == [frame[1:] for frame in read_all(path)[0][23:]]
    assert "--overwrite" in fault


def test_what_cannot_be_read_with_the_first_recording_is_a_fault(tmp_path):
    path = join(tmp_path, under(40), under(50, codec="libx265"), under(40))
    frames, fault = read_all(path)
    assert len(frames) == 30 and "it goes on in hevc" in fault
    assert read_all(path, start=resume_points(path)[-2])[1] == fault
    for container in ("mp4", "flv"):
        frames, fault = read_all(join(tmp_path, *[replace(TS, container=container)] * 2))
        assert len(frames) == 15 and "another file is joined on" in fault


def test_dolby_vision_without_a_base_layer_is_named(tmp_path):
    path = Clip(codec="libx265").write(tmp_path / "a.mp4")
    for tag, count in (b"hev1", 0), (b"dvhe", 1):
        path.write_bytes(path.read_bytes().replace(b"hev1", tag))
        with closing(VideoReader(path)) as reader:
            assert sum("Dolby Vision" in text for text in reader.notices()) == count
