"""Joined files in a pipeline: their frames, times, gaps and overlaps."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

import videoinfer as vi
from tests.fakes.nvdec import FakeNvdecPool
from tests.support.recordings import (
    NOON,
    PATTERN,
    copy_packets,
    picture,
    stamped,
    write,
    write_pieces,
)
from tests.support.running import run_graph

START = NOON.replace(tzinfo=UTC).timestamp()
CUTS = list(pairwise([0, 17, 36, 37 + 9, 61, 88, 100]))


@pytest.fixture
def run(shapes_model):
    def run(source, every=1, **options):
        def graph(stream):
            tracks = stream.infer(vi.model(shapes_model, size=160), every=every).track()
            tracks.line(name="gate", points=[(0.5, 1), (0.5, 0)])
            tracks.zone(name="all", points=[(0, 0), (1, 0), (1, 1), (0, 1)])

        results, summary = run_graph(graph, source, **{"join": source.is_dir(), **options})
        return results, next(iter(summary["sources"].values()))

    return run


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    write_pieces(folder / "gate", CUTS)
    return write(folder / "whole.mp4", range(100)), folder / "gate"


def seen(results):
    return [
        (
            r.frame,
            round(r.time, 6),
            r.objects.xyxy.tolist(),
            r.objects.tracker_id.tolist(),
            r.events,
        )
        for r in results
    ]


@pytest.mark.parametrize("options", [{}, {"every": 3}, {"fps": 4}])
def test_pieces_give_what_the_whole_does(options, run, recording):
    whole, expected = run(recording[0], **options)
    results, stats = run(recording[1], clock=PATTERN, **options)
    assert seen(results) == seen(whole)
    assert stats["lines"] == expected["lines"] != {"gate": {"in": 0, "out": 0}}
    for key in ("zones", "frames", "skipped", "status", "message"):
        assert stats[key] == expected[key]
    assert [r.wall_time for r in results] == pytest.approx(
        [START + r.time for r in whole], abs=1e-4
    )
    assert [r.file for r in results] == [
        next(stamped(first) for first, end in CUTS if r.frame < end) for r in results
    ]


def test_one_hardware_decoder_reads_them_all(run, recording, tmp_path, monkeypatch):
    pool, opened = FakeNvdecPool(), []
    real = pool._open
    pool._open = lambda wanted: opened.append(wanted) or real(wanted)
    spans = list(pairwise(range(0, 101, 20)))
    for first, end in spans:
        copy_packets(recording[0], tmp_path / f"{first // 20}.mp4", first, end)
    whole, _ = run(recording[0], keyframes=True)
    monkeypatch.setattr("videoinfer.runtime.core.choose_decoders", lambda *a, **k: (pool, None))
    results, stats = run(tmp_path, keyframes=True)
    assert seen(results) == seen(whole)
    assert (stats["decoder"], stats["sequential_reason"], len(opened)) == ("nvdec", None, 1)


def test_a_gap_ends_tracks_and_takes_its_time(run, tmp_path):
    # The square is where it was, so only the gap can part its tracks.
    write_pieces(tmp_path, [(0, 20), (70, 90)])
    results, stats = run(tmp_path, clock=PATTERN, every=3)
    assert [r.frame for r in results] == list(range(0, 40, 3))
    assert (results[7].time, results[7].wall_time - START) == pytest.approx((7.1, 7.1), abs=1e-4)
    assert results[6].objects.tracker_id[0] not in results[-1].objects.tracker_id
    assert stats["joined"]["gaps"] == [{"file": stamped(70), "time": 2.0, "seconds": 5.0}]
    assert stats["status"] == "ok" and "1 gap(s) of 5.0 s" in stats["message"]


@pytest.mark.parametrize("is_copied", [False, True])
def test_an_overlap_is_read_once(is_copied, run, recording, tmp_path):
    if is_copied:
        # The names are too coarse for these, but the packets tell.
        for first, end in [(0, 40), (35, 70), (45, 100)]:
            copy_packets(recording[0], tmp_path / stamped(first), first, end)
    else:
        write_pieces(tmp_path, [(0, 53), (30, 100), (60, 67)])
    results, stats = run(tmp_path, clock=PATTERN)
    assert seen(results) == seen(run(recording[0])[0])
    assert (stats["frames"], stats["joined"]["overlap_seconds"]) == (100, 3.0)
    assert "2 overlap(s) of 3.0 s" in stats["message"]


def test_pictures_tell_an_overlap_that_the_names_cannot(run, recording, tmp_path):
    for first, end in [(0, 30), (20, 60), (43, 100)]:
        write(tmp_path / stamped(first), range(first, end), codec="mpeg4")
    results, stats = run(tmp_path, clock=PATTERN)
    assert [overlap["seconds"] for overlap in stats["joined"]["overlaps"]] == [1.0, 1.7]
    assert (len(results), stats["lines"]) == (100, run(recording[0])[1]["lines"])


@pytest.mark.parametrize("seconds", [2.25, 1.75])
def test_a_drifting_clock_is_followed_without_gaps(seconds, tmp_path):
    for number in range(12):
        name = f"{NOON + timedelta(seconds=number * seconds):{PATTERN}}.mp4"
        write(tmp_path / name, range(20 * number, 20 * number + 20))
    results = list(
        vi.run(tmp_path, model=None, images=True, clock=PATTERN, join=True, device="cpu")
    )
    assert [r.time for r in results] == pytest.approx(np.arange(240) / 10)
    walls = np.array([r.wall_time - START for r in results])
    assert (np.diff(walls) > 0).all()
    assert np.abs(walls[::20] - np.arange(12) * seconds).max() < 2


def test_bad_files_and_other_formats_in_the_middle(run, tmp_path):
    write(tmp_path / "1.mp4", range(10))
    write(tmp_path / "2.avi", range(10, 20), size=(320, 240), codec="mpeg4")
    (tmp_path / "3.mp4").touch()
    (tmp_path / "4.mp4").write_bytes(b"junk" * 99)
    write(tmp_path / "5.mp4", range(20, 30))
    write(tmp_path / "7.mp4", range(30, 40))
    write(tmp_path / "8.mp4", range(40, 45))
    results, stats = run(tmp_path)
    assert [r.frame for r in results] == list(range(45))
    assert [results[n].width for n in (9, 10, 20)] == [160, 320, 160]
    ids = [results[n].objects.tracker_id[0] for n in (9, 19, 29, 39, 44)]
    assert ids[0] == ids[1] < ids[2] < ids[3] == ids[4]
    assert (stats["status"], stats["finished"], stats["joined"]["unreadable"]) == (
        "partial",
        True,
        2,
    )
    assert [gap["file"] for gap in stats["joined"]["gaps"]] == ["5.mp4", "7.mp4"]
    assert "3.mp4: it cannot be read" in stats["message"]


def test_numbered_stills(run, tmp_path):
    for number in range(40):
        Image.fromarray(picture(number)).save(tmp_path / f"{number}.png")
    (tmp_path / "7.png").write_bytes(b"junk")
    results, stats = run(tmp_path, rate=10)
    assert [(r.frame, r.file) for r in results] == [(n, f"{n}.png") for n in range(40) if n != 7]
    assert [r.time for r in results] == pytest.approx([r.frame / 10 for r in results])
    assert (stats["failed"], stats["lines"]["gate"]["in"], stats["zones"]["all"]["entered"]) == (
        1,
        1,
        1,
    )


def test_missing_stills_take_their_time(run, tmp_path):
    for number in (0, 1, 3, 4, 54, 55):
        Image.fromarray(picture(number)).save(tmp_path / f"{number}.png")
    results, stats = run(tmp_path, rate=10)
    assert [r.time for r in results] == pytest.approx([0, 0.1, 0.3, 0.4, 5.4, 5.5])
    assert [gap["seconds"] for gap in stats["joined"]["gaps"]] == [0.1, 4.9]
    assert results[1].objects.tracker_id[0] == results[3].objects.tracker_id[0]
    assert results[3].objects.tracker_id[0] not in results[-1].objects.tracker_id


@pytest.mark.parametrize(
    ("stamps", "expected", "gap_seconds"),
    [
        ([0, 10, 20, 22, 32, 90, 100], [0, 10, 20, 22, 32, 90, 100], 48),
        ([0, 1, 1, 1, 1, 2, 2], [0.75, 1, 1.25, 1.5, 1.75, 2, 2.25], 0),
        ([0, 0, 0], [0, 0.04, 0.08], 0),
    ],
)
def test_stills_have_the_times_of_their_clock(stamps, expected, gap_seconds, run, tmp_path):
    for number, seconds in enumerate(stamps):
        name = stamped(10 * seconds).replace(".mp4", f"_{number}.png")
        Image.fromarray(picture(0)).save(tmp_path / name)
    results, stats = run(tmp_path, clock=PATTERN)
    assert [r.wall_time - START for r in results] == pytest.approx(expected, abs=1e-4)
    assert (stats["joined"]["gap_seconds"], stats["joined"]["overlaps"]) == (gap_seconds, [])


def test_a_file_runs_on_through_the_end_of_summer_time(run, tmp_path):
    clip = write(tmp_path / "20241027_025959+0200.mp4", range(20))
    results, _ = run(clip, clock=PATTERN + "%z", timezone="Europe/Berlin")
    assert (
        datetime.fromtimestamp(results[15].wall_time, UTC)
        .isoformat()
        .startswith("2024-10-27T01:00:00.5")
    )
    assert results[0].file is None


def entering_a_blank_view(number, size):
    rgb = np.full((120, 160, 3), 150, np.uint8)
    rgb[30:50, max(0, 3 * number - 20) : 3 * number] = 30
    return rgb


def test_a_split_recording_gets_a_notice_and_other_clips_do_not(
    run, recording, tmp_path, shapes_model
):
    assert "give --join" in run(recording[1], join=False)[1]["message"]
    _, untracked = run_graph(
        lambda s: s.infer(vi.model(shapes_model, size=160)), recording[1], fps=1
    )
    assert not any(own["message"] for own in untracked["sources"].values())
    write_pieces(tmp_path / "parts", CUTS[:3], lambda first: f"{first}.mp4")
    assert "give --join" in run(tmp_path / "parts", join=False)[1]["message"]
    for number in range(3):
        path, frames = tmp_path / "plain" / f"{number}.mp4", range(8 * number, 8 * number + 8)
        write(path, frames, draw=entering_a_blank_view)
    assert "give --join" in run(tmp_path / "plain", join=False)[1]["message"]
    for number, first in enumerate([0, 30, 5]):
        write(tmp_path / "same view" / f"clip{number}.mp4", range(first, first + 5))
        turned = lambda n, size: np.roll(picture(n), 40 * number, 0)  # noqa: B023, E731
        write(tmp_path / "others" / f"clip{number}.mp4", range(5), draw=turned)
    for folder in ("same view", "others"):
        assert run(tmp_path / folder, join=False)[1]["message"] is None


def test_frames_that_a_cut_between_keyframes_costs_are_reported(run, recording, tmp_path):
    copy_packets(recording[0], tmp_path / "card" / "1.ts", 0, 12)
    copy_packets(recording[0], tmp_path / "card" / "2.ts", 12, 30)
    results, stats = run(tmp_path / "card")
    assert len(results) == 27 and "begins between keyframes" in stats["message"]
