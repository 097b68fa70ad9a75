"""`videoinfer search`: what it prints, its page and its clips."""

import json
import os
import shutil
from contextlib import closing
from datetime import datetime
from pathlib import Path

import av
import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import videoinfer as vi
from tests.support import awkward, recordings, words
from tests.support.awkward_cases import CASES
from tests.support.clips import COLOURS, Clip
from tests.support.event_clips import frames_of, packets_of, place
from tests.support.folders import NOON, record, write_lines
from tests.support.jobs import command, tuned
from videoinfer.jobs.checkpoint_store import CheckpointStore
from videoinfer.media.decode.file_decoder import FileDecoder
from videoinfer.media.decode.session import DecodeOptions
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sources.names import utc_stamp
from videoinfer.tools.search.clips import save_clips
from videoinfer.tools.search.excerpt import VideoFile, write_excerpt

FIELDS = "source track_id label start end frame box score thumbnail".split()
SEEN = range(52, 88)


def draw(number, size=(160, 120)):
    """The frame's number as bits along the bottom, and on the frames `SEEN` a striped red box."""
    rgb = np.full((120, 160, 3), 128, np.uint8)
    rgb[100:] = 255 * np.unpackbits(np.uint8(number)).repeat(20)[:, None]
    if number in SEEN:
        rgb[10:74, 40:104] = COLOURS["rectangle"]
        rgb[14:70:4, 44:100] = 170, 0, 0
    return rgb


def write(path, frames, **options):
    return recordings.write(path, frames, draw=draw, **options)


def numbers(clip):
    with av.open(clip) as file:
        assert file.streams.video[0].codec_context.name == "h264"
    return [int(np.packbits(rgb[110, 10::20, 1] > 128)[0]) for _, rgb in frames_of(str(clip))]


@pytest.fixture(scope="module")
def index(tmp_path_factory, shapes_model):
    """Runs a job that indexes with the model of colour words."""
    folder = tmp_path_factory.mktemp("models")
    script, models = folder / "index.lua", [str(shapes_model), str(words.write_model(folder))]
    script.write_text(
        "local shapes, words = vi.model {{ file = {!r} }}, vi.model {{ file = {!r} }}\n"
        "function graph(stream) stream:infer(shapes):track():index(words) end".format(*models)
    )

    def run(videos, out, *flags):
        result = command("run", videos, "--out", out, "--graph", script, "--device", "cpu", *flags)
        assert result.exit_code == 0, result.output
        return out

    return run


@pytest.fixture(scope="module")
def indexed(tmp_path_factory, index):
    folder = tmp_path_factory.mktemp("indexed")
    write(folder / "videos/gate [b]<i>.mp4", range(105))
    Clip(frames=12).write(folder / "videos/yard/a,b.mp4")
    return index(folder / "videos", folder / "out")


@pytest.fixture
def out(indexed, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    return shutil.copytree(indexed, tmp_path / "out")


def search(*arguments, status=0):
    result = command("search", *arguments, "--json")
    assert result.exit_code == status, result.output
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def test_the_table_the_lines_and_the_page_have_the_hits_of_python(out):
    hits, query = vi.search(out, "a red thing"), "a red thing"
    assert sorted(hit.source for hit in hits) == ["gate [b]<i>.mp4", "yard/a,b.mp4"]
    lines, messages = search(out, *query.split())
    assert [list(line) for line in lines] == [FIELDS] * 2
    assert [(line["thumbnail"], line["score"]) for line in lines] == [
        (str(out / hit.thumbnail), hit.score) for hit in hits
    ]
    assert str(out / "search.html") in messages

    printed = command("search", out, query).stdout
    [row] = [line for line in printed.splitlines() if "gate [b]<i>.mp4" in line]
    assert "rectangle" in row and "to 0:08.7" in row and str(out / "search.html") in printed
    page = (out / "search.html").read_text()
    assert page.count("data:image/jpeg") == 2 and "&lt;i&gt;" in page and "<i>" not in page
    for tool in ("report", out), ("counts", out):
        assert "thumbnails" not in command(*tool).output
    assert 'id="omissions"' not in (out / "report.html").read_text()


def test_filters_and_a_picture(out, tmp_path):
    def sources(*flags):
        return [line["source"] for line in search(out, *flags)[0]]

    assert sources("red", "--source", "yard/a,b.mp4") == ["yard/a,b.mp4"]
    assert sources("red", "--start", "3") == ["gate [b]<i>.mp4"]
    assert sources("red", "--end", "3", "--label", "Rectangle, patch") == ["yard/a,b.mp4"]
    assert len(sources("red", "--top", "1")) == 1
    for flag, typo, meant in ("--label", "patsh", "patch"), ("--source", "yard/a.mp4", "yard/a,b"):
        lines, messages = search(out, "red", flag, typo)
        assert not lines and f"did you mean '{meant}" in messages
    Image.new("RGB", (40, 40), COLOURS["patch"]).save(tmp_path / "green.png")
    assert search(out, "--like", tmp_path / "green.png")[0][0]["label"] == "patch"


def test_a_query_that_matches_nothing_says_so_and_leaves_no_older_page(out):
    search(out, "red")
    lines, messages = search(out, "an \x1b[31m<b>elephant", "--clips", out / "clips")
    assert not lines and 'Nothing matches "an ?[31m<b>elephant"' in messages
    page = (out / "search.html").read_text()
    assert "data:image/jpeg" not in page and "&lt;b&gt;elephant" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "or --like IMAGE"),
        (["red", "--like", "a.jpg"], "or --like IMAGE"),
        (["--like", "a.jpg"], "a.jpg: cannot read it"),
        (["my car.JPG"], "--like 'my car.JPG'"),
        (["red", "--start", "noon"], "such as 2026-03-01T14:30"),
        (["red", "--clips", __file__], "takes the name of a folder"),
    ],
)
def test_mistakes_name_their_fix(indexed, arguments, message):
    lines, messages = search(indexed, *arguments, status=2)
    assert not lines and message in messages


def test_a_folder_without_an_index_is_left_as_it_is(tmp_path):
    assert "--index" in search(tmp_path, "red", "--label", "car", status=2)[1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("obstacle", ["own page", "read-only"])
def test_the_page_goes_to_the_cache_if_it_must(out, obstacle, monkeypatch):
    def refusing(path, *arguments, opened=os.open, **options):
        # Permissions do not stop root.
        if Path(path).parent == out and arguments[0] & os.O_CREAT:
            raise PermissionError
        return opened(path, *arguments, **options)

    (out / "search.html").write_text("mine")
    if obstacle == "read-only":
        (out / "search.html").unlink()
        monkeypatch.setattr(os, "open", refusing)
    page = Path(search(out, "red")[1].rpartition(" in ")[2].strip())
    assert not page.is_relative_to(out) and "data:image/jpeg" in page.read_text()
    assert obstacle == "read-only" or (out / "search.html").read_text() == "mine"


def test_a_clip_has_the_sources_packets_and_replaces_no_file(out, indexed, tmp_path):
    flags = out, "red", "--start", "3", "--clips", tmp_path / "clips"
    [line], _ = search(*flags)
    clip = Path(line["clip"])
    assert numbers(clip) == list(range(40, 99))
    assert packets_of(clip)[1:5] == packets_of(indexed.parent / "videos" / line["source"])[41:45]
    assert f'href="../clips/{clip.name}"' in (out / "search.html").read_text()
    assert search(*flags)[0] == [line]
    clip.write_text("mine")
    [again], _ = search(*flags)
    assert sorted(clip.parent.iterdir()) == sorted([clip, Path(again["clip"])])
    assert clip.read_text() == "mine"


def test_a_source_that_has_moved_or_changed_is_not_cut(index, tmp_path):
    video = write(tmp_path / "videos/a.mp4", range(50, 70))
    flags = index(video, tmp_path / "out"), "red", "--clips", tmp_path / "clips"
    moved = video.rename(tmp_path / "a.mp4")
    [line], messages = search(*flags, status=1)
    assert line["clip"] is None and f"{video} is gone" in messages
    write(video, range(51, 71))
    assert "has changed since" in search(*flags, status=1)[1]
    assert not list((tmp_path / "clips").iterdir())
    video.unlink()
    index(moved, tmp_path / "out")
    assert numbers(search(*flags)[0][0]["clip"]) == list(range(50, 70))


def test_a_hit_spans_joined_files_that_overlap(index, tmp_path):
    spans = (0, 10), (30, 70), (50, 80), (80, 110), (110, 120)
    files = [write(tmp_path / "gate" / recordings.stamped(a), range(a, b)) for a, b in spans]
    flags = "--join", "--clock", recordings.PATTERN, "--fps", "5"
    flags = index(tmp_path / "gate", tmp_path / "out", *flags), "red", "--clips", tmp_path / "clips"
    files[0].unlink()
    [line], _ = search(*flags)
    first, last = (round(10 * line[key]) for key in ("start", "end"))
    assert (last, line["wall_end"]) == (
        86,
        datetime.fromisoformat("2024-05-01T12:00:08.6Z").timestamp(),
    )
    assert numbers(line["clip"]) == list(range(first - 10, last + 11))
    assert line["file"] in (tmp_path / "out/search.html").read_text()
    assert "for its footage" in search(*flags[:-1], tmp_path / "gate/../gate", status=2)[1]
    write(files[2], range(20))
    assert f"{files[2]} has changed" in search(*flags, status=1)[1]


def test_stills_are_cut_at_the_jobs_rate(index, tmp_path):
    (tmp_path / "stills").mkdir()
    for number in range(48, 60):
        Image.fromarray(draw(number)).save(tmp_path / f"stills/{number}.png")
    out = index(tmp_path / "stills", tmp_path / "out", "--join", "--rate", "5")
    [line], _ = search(out, "red", "--clips", tmp_path / "clips")
    first = 48 + round(5 * line["start"])
    assert numbers(line["clip"]) == list(range(first, 60))
    assert frames_of(line["clip"])[-1][0] == pytest.approx((59 - first) / 5)

    [line], _ = search(index(tmp_path / "stills/55.png", tmp_path / "one"), "red", "--clips", out)
    assert numbers(line["clip"]) == [55, 55]


def test_a_raw_stream_is_cut_at_the_jobs_rate(index, tmp_path):
    raw = tmp_path / "a.mjpeg"
    with raw.open("wb") as file:
        for number in range(40, 110):
            Image.fromarray(draw(number)).save(file, "JPEG", quality=95)
    [line], _ = search(index(raw, tmp_path / "out", "--rate", "10"), "red", "--clips", tmp_path)
    assert numbers(line["clip"]) == list(range(30 + round(10 * line["start"]), 98))


def test_a_further_track_is_cut_from_itself(index, tmp_path):
    plain, seen = (write(tmp_path / f"{first}.mp4", range(first, first + 20)) for first in (0, 60))
    with av.open(tmp_path / "both.mkv", "w") as both, av.open(plain) as one, av.open(seen) as other:
        streams = [both.add_stream_from_template(own.streams.video[0]) for own in (one, other)]
        for stream, own in zip(streams, (one, other), strict=True):
            for packet in filter(lambda packet: packet.size, own.demux(video=0)):
                packet.stream = stream
                both.mux(packet)
    [line], _ = search(index(tmp_path / "both.mkv", tmp_path / "out"), "red", "--clips", tmp_path)
    assert line["source"] == "both.mkv.track2" and numbers(line["clip"]) == list(range(60, 80))


def test_what_was_pixelated_is_cut_only_from_the_annotated_video(index, tmp_path):
    def stripes(rgb):
        return np.abs(np.diff(rgb[30:60, 60:90, 0].astype(int), axis=0)).mean()

    video = write(tmp_path / "a.mp4", range(40, 100))
    flags = index(video, tmp_path / "out", "--pixelate", "rectangle"), "--clips", tmp_path / "clips"
    Image.fromarray(draw(60)).save(tmp_path / "like.png")
    flags += "--like", tmp_path / "like.png"
    [line], _ = search(*flags)
    assert set(numbers(line["clip"])) >= set(SEEN)
    assert max(stripes(rgb) for _, rgb in frames_of(line["clip"])) < stripes(draw(60)) / 4
    # As from a graph that keeps its file clear, and pixelates a stream.
    summary = json.loads(true := (tmp_path / "out/summary.json").read_text())
    videos = summary["sources"]["a.mp4"]["videos"]
    videos[:] = videos[0] | {"pixelated": False}, videos[0] | {"target": "rtsp://server/a"}
    (tmp_path / "out/summary.json").write_text(json.dumps(summary))
    assert "but not in the annotated video" in search(*flags, status=1)[1]
    (tmp_path / "out/summary.json").write_text(true)
    (tmp_path / "out/a.mp4.annotated.mp4").unlink()
    for _ in ("with the summary", "without"):
        [line], messages = search(*flags, status=1)
        assert line["clip"] is None and "has no annotated video" in messages
        (tmp_path / "out/summary.json").unlink(missing_ok=True)


@pytest.mark.parametrize("flags", [(), ("--pixelate", "rectangle")])
def test_an_unfinished_file_is_cut_only_if_nothing_is_pixelated(
    index, flags, tmp_path, monkeypatch
):
    def keeping(ledger, entries, *more, store=CheckpointStore.store):
        points = [entry.resume_point or entry for entry in entries]
        unfinished.extend(point for point in points if point.checkpoint)
        store(ledger, entries, *more)

    unfinished = []
    monkeypatch.setattr(CheckpointStore, "store", keeping)
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    out = index(write(tmp_path / "a.mp4", range(50, 130)), tmp_path / "out", *flags)
    (out / "summary.json").unlink()
    with closing(CheckpointStore(out)) as ledger:
        ledger.store(unfinished[:1])
    [line], messages = search(out, "red", "--clips", tmp_path / "clips", status=len(flags) // 2)
    assert "must finish first" in messages if flags else set(numbers(line["clip"])) >= set(SEEN)


def test_an_index_from_python_is_searched_though_it_has_no_clips(out):
    for path in [*out.rglob("*.json*"), CheckpointStore.path_in(out)]:
        path.unlink()
    lines, messages = search(out, "red", "--clips", out / "clips", status=1)
    assert len(lines) == 2 and "Index it with videoinfer run" in messages


def test_stills_that_are_days_apart_follow_within_a_second(tmp_path):
    files = [
        VideoFile(tmp_path / f"{n}.png", DecodeOptions(), first_seconds=n * 1e5) for n in (1, 2)
    ]
    for number, file in enumerate(files):
        Image.fromarray(draw(number)).save(file.path)
    write_excerpt(files, (0, 3e5), tmp_path / "clip.mp4")
    assert [seconds for seconds, _ in frames_of(tmp_path / "clip.mp4")] == [0, 1]


def test_a_cameras_clip_is_from_the_recordings_of_its_run(indexed, tmp_path, caplog):
    def run(start, recorded):
        """Its own time passes at half the clock's speed, and its files begin every 60 frames."""
        for part, own in enumerate(np.arange(240).reshape(4, 60).tolist()):
            stem = f"out/door.{utc_stamp(start + 12 * part)}"
            lines = [record("door", n, time=n / 10, wall_time=start + n / 5) for n in own]
            write_lines(tmp_path / f"{stem}.jsonl", lines)
            if part in recorded:
                write(tmp_path / f"{stem}.annotated.mp4", own)

    def hit(start, first, last):
        times = {"start": first / 10, "wall_start": start + first / 5}
        times |= {"end": last / 10, "wall_end": start + last / 5}
        return replace(found, source="door", is_live=True, **times)

    found = vi.search(indexed, "red")[0]
    run(NOON, recorded=[0, 1, 3])
    run(NOON + 100, recorded=[])
    hits = [hit(NOON, 52, 87), hit(NOON, 100, 170), hit(NOON, 150, 160), hit(NOON + 100, 190, 200)]
    whole, cut_short, *lacking = save_clips(tmp_path / "out", hits, tmp_path / "clips")
    assert numbers(whole) == list(range(42, 98)) and numbers(cut_short) == list(range(85, 120))
    assert lacking == [None, None]
    assert "hit 2 lacks 5 s" in caplog.text and caplog.text.count("nothing was recorded") == 2


@pytest.mark.parametrize(
    "clip",
    [
        Clip(frames=48, rotation=90),
        Clip(frames=48, mirrored=True),
        Clip(frames=48, container="mpegts", codec="libx265"),
        Clip(frames=48, container="mpegts", codec="mpeg2video", pixel_aspect=2),
    ],
)
def test_any_video_gives_upright_h264_without_decoding_all_before(clip, tmp_path, monkeypatch):
    file, sent, send = VideoFile(clip.write(tmp_path / "a"), DecodeOptions()), [], FileDecoder._send
    monkeypatch.setattr(FileDecoder, "_send", lambda *own: sent.append(own[1]) or send(*own))
    first, _ = write_excerpt([file], (1.59, 1.81), tmp_path / "clip.mp4")
    shown = [place(rgb, clip) for _, rgb in frames_of(tmp_path / "clip.mp4")]
    assert shown == list(range(round(25 * first), shown[-1] + 1))
    assert 30 < shown[0] <= 40 and shown[-1] >= 45
    assert not any(packet and packet.pts == 25 for packet in sent)


@pytest.mark.parametrize(
    "name", ["decoding_order.mkv", "chroma_change.ts", "turn_change.ts", "packed.avi"]
)
def test_times_are_the_jobs_where_timestamps_are_not(name, tmp_path):
    path = awkward.write(CASES[name], tmp_path)
    times = [result.time for result in vi.run(path, model=None, images=True, device="cpu")]
    span = times[13] - 0.01, times[30] + 0.01
    first, _ = write_excerpt([VideoFile(path, DecodeOptions())], span, tmp_path / "clip.mp4")
    shown = [first + seconds for seconds, _ in frames_of(tmp_path / "clip.mp4")]
    assert shown == pytest.approx(times[13:31], abs=1e-3)


def test_a_long_track_is_copied_whole(tmp_path):
    file = VideoFile(write(tmp_path / "a.mp4", np.arange(760) % 256), DecodeOptions())
    write_excerpt([file], (3.2, 72), tmp_path / "clip.mp4")
    assert numbers(tmp_path / "clip.mp4") == list(np.arange(30, 721) % 256)
    assert packets_of(tmp_path / "clip.mp4")[-2] == packets_of(file.path)[719]
