"""What a report finds in a folder and counts, and its command."""

import json
import os
import random
import shutil
from collections import Counter
from contextlib import closing
from datetime import UTC

import pytest

from tests.support.folders import (
    NOON,
    cross,
    record,
    thing,
    visit,
    write_lines,
    write_source,
    write_summary,
)
from tests.support.jobs import command, results, summary
from videoinfer.jobs.checkpoint_store import CheckpointStore, SourceEntry
from videoinfer.sources.names import utc_stamp
from videoinfer.tools.inventory import Inventory
from videoinfer.tools.report.charts import charts
from videoinfer.tools.report.events import MAX_CROPS, ZoneTotals
from videoinfer.tools.report.formats import duration, video_time
from videoinfer.tools.report.histogram import MAX_BINS, TimeHistogram
from videoinfer.tools.report.thumbnails import source_thumbnail
from videoinfer.tools.report.totals import FolderTotals


def read(folder):
    inventory = Inventory(folder)
    totals = FolderTotals(inventory)
    totals.read()
    totals.omitted = dict(inventory.omissions.counts)
    totals.statuses = {row.source.name: row.source.status for row in totals.rows}
    return totals


def tracked(*ids, label="car"):
    return [thing(label, track_id=track) for track in ids]


def test_tracks_are_counted_once_in_each_source(tmp_path):
    write_source(tmp_path, "a", tracked(0, 1), [], tracked(1, 1025, label="van"), tracked(0))
    write_source(tmp_path, "gate/b", [*tracked(1, 1, 10**9 + 1), thing()], {"error": "a rule"})
    totals = read(tmp_path)
    assert (totals.whole.frames, totals.whole.objects) == (5, {"car": 7, "van": 2})
    assert totals.whole.tracks == {"car": 4, "van": 1}
    assert [(row.tracks, row.failed_frames) for row in totals.rows] == [(3, 0), (2, 1)]


def test_text_is_counted_and_stays_text_unless_its_video_may_hide_it(tmp_path):
    def sign(text):
        return thing(attributes={"colour": {"label": "red"}, "rec": {"text": text, "score": 1}})

    ticker = {"attributes": {"rec": {"text": "007"}}}
    write_source(tmp_path, "a", [sign("<b>出口</b>")], [sign("007"), sign("<b>出口</b>")], ticker)
    write_source(tmp_path, "b", [sign("007"), sign(7), thing(attributes=[1])])
    write_source(tmp_path, "private", [sign("AB 123")])
    videos = {"b": [{"pixelated": False}], "private": [{"pixelated": False}, {"pixelated": True}]}
    write_summary(tmp_path, {n: {"videos": own, "finished": True} for n, own in videos.items()})
    totals = read(tmp_path)
    assert totals.texts.counts == {"007": 3, "<b>出口</b>": 2}
    assert totals.texts.first["007"] == ("a", 0.04, None)
    assert totals.omitted == {"The text of sources whose pictures may be pixelated": 1}
    assert command("report", tmp_path).exit_code == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;b&gt;出口&lt;/b&gt;" in page and "AB 123" not in page


def test_a_track_has_the_label_that_it_mostly_had(tmp_path):
    write_source(tmp_path, "a", tracked(0, label="truck"), tracked(0), tracked(0))
    assert read(tmp_path).whole.tracks == {"car": 1}


def test_a_cameras_tracks_last_across_files_but_not_across_runs(tmp_path):
    def write(started, *frames):
        times = [started + frame / 25 for frame in frames]
        pairs = zip(frames, times, strict=True)
        lines = [record("gate", frame, *tracked(1, 2), wall_time=time) for frame, time in pairs]
        write_lines(tmp_path / f"gate.{utc_stamp(times[0])}.jsonl", lines)

    write(NOON, 0, 25)
    write(NOON, 50, 75)
    write(NOON + 3.5, 25, 50)
    # The first files of this run have been cleared away.
    write(NOON + 600, 1000, 1025)
    write_source(tmp_path, "gate", tracked(1))
    totals = read(tmp_path)
    found = [(row.source.is_live, row.frames, row.tracks, row.seconds) for row in totals.rows]
    assert found == [(False, 1, 1, 0), (True, 8, 6, 5)]
    live = totals.histograms["Live sources"]
    assert live.start_of(min(live.bins)) == NOON


def test_a_zones_most_leaves_out_the_lost_tracks_that_the_summary_does(tmp_path):
    write_source(tmp_path, "a", {"events": [visit(1), visit(2), visit(3)]})
    write_summary(tmp_path, {"a": {"zones": {"queue": {"most": 2}}}})
    assert read(tmp_path).events.zones["queue"].most == 2


def test_lines_and_zones_are_told_from_the_events_of_rules(tmp_path):
    lookalikes = [{"type": "cross"}, cross("up"), cross("in", name=7), visit(1, "long")]
    write_source(
        tmp_path,
        "a",
        {"events": [cross("in"), visit(1), visit(2), *lookalikes]},
        {"events": [visit(3), visit(2, 0.5)], "objects": [thing(zones=["queue"])] * 4},
        {"events": [cross("out"), {"type": "alarm", "name": [], "crop": 1}]},
    )
    inside = [thing(zones=["lawn"])] * 3
    write_source(tmp_path, "b", {"events": [cross("in"), visit(1), visit(0, 40)]}, inside)
    write_summary(tmp_path, {"a": {"lines": {"entry": {"in": 99}, "back": {"in": 0}}}})
    found = read(tmp_path).events
    crossings = {name: line.crossings for name, line in found.lines.items()}
    assert crossings == {"entry": {"in": 2, "out": 1}, "back": {}}
    assert found.zones == {
        "queue": ZoneTotals(4, 2, 2, 40.5, 40, Counter({0: 1, 4: 1})),
        "lawn": ZoneTotals(most=3),
    }
    assert (found.of_rules, found.with_crop) == ({"cross": 3, "leave": 1, "alarm": 1}, 0)


def test_endless_names_and_crops_are_bounded_and_still_counted(tmp_path):
    emitted = [{"type": f"plate {n}", "crop": f"{n}.jpg"} for n in range(3000)]
    write_source(tmp_path, "a", *({"events": [event]} for event in emitted))
    found = read(tmp_path).events
    assert len(found.of_rules) == 1001 and found.of_rules.total() == found.with_crop == 3000
    times = [crop.time for crop in found.crops()]
    assert len(times) == MAX_CROPS and times[0] < 30 and times[-1] > 90


@pytest.mark.parametrize("span", [3, 36_000, 10**9])
def test_bins_hold_exactly_their_frames_however_they_were_merged(span):
    draw, whole, times = random.Random(span), TimeHistogram(), []
    for share in (0.01, 1, 0.2):
        own, start = TimeHistogram(), draw.uniform(0, span * (1 - share))
        for _ in range(500):
            times.append(round(start + draw.uniform(0, span * share), 3))
            own.at(times[-1]).frames += 1
        whole.add(own)
    expected = Counter(round(time * 1000) // whole.width_ms for time in times)
    assert {number: time_bin.frames for number, time_bin in whole.bins.items()} == expected
    assert MAX_BINS / 6 < max(expected) - min(expected) < MAX_BINS


def test_sparse_records_are_drawn_without_gaps_but_an_outage_is_one():
    histogram = TimeHistogram(UTC)
    for second in (0, 1, 2, 3, 6, 7):
        histogram.at(NOON + second).frames += 1
    [chart] = charts(histogram, [])
    assert chart.covered == "M0 1000V0h4V1000zM6 1000V0h2V1000z"
    assert chart.x_ticks[:2] == [(0, "12:00:00"), (25, "12:00:02")]


def test_times_are_rounded_as_a_whole():
    seconds = 0.256, 59.97, 61, 3599.7, 36_090
    assert list(map(duration, seconds)) == ["0.26 s", "1 min", "1 min 1 s", "1 h", "10 h 2 min"]
    assert list(map(video_time, seconds)) == ["0:00.3", "1:00", "1:01", "59:59.7", "10:01:30"]


def test_a_folder_in_use_is_read_and_left_as_it_is(tmp_path):
    out = tmp_path / "out"
    write_source(out, "done", [thing()])
    write_lines(out / "open.jsonl.part", [record("open", 0, thing())], '{"source": "op')
    ledger = CheckpointStore(out)
    report = {"status": "partial", "message": "done: some of its frames are damaged"}
    done = SourceEntry("done", b"", "", finished=True, report=report)
    ledger.store([done, SourceEntry("open", b"", ""), SourceEntry("next", b"", "")])
    before = results(out, "*.[js]*")
    try:
        totals = read(out)
        assert results(out, "*.[js]*") == before
    finally:
        ledger.close()
    assert totals.statuses == {"done": "partial", "open": "unfinished", "next": "waiting"}
    assert totals.whole.frames == 2
    assert totals.omitted == {"Lines that are unfinished or damaged": 1}


def test_a_failure_outlasts_its_summary_until_the_file_is_mended(videos, shapes_model, tmp_path):
    def run(path):
        return command("run", path, "--model", shapes_model, "--out", out, "--device", "cpu")

    out, bad, good = tmp_path / "out", tmp_path / "bad.mp4", videos.folder / "a.mp4"
    bad.write_text("no video")
    run(bad)
    reason = summary(out)["sources"]["bad.mp4"]["message"]
    assert run(good).exit_code == 0
    assert read(out).statuses == {"a.mp4": "ok", "bad.mp4": "failed"}
    assert Inventory(out).sources[1].stats.message == reason

    shutil.copy(good, bad)
    assert run(bad).exit_code == 0
    (out / "summary.json").unlink()
    assert read(out).statuses == {"a.mp4": "ok", "bad.mp4": "ok"}


def test_an_input_is_shown_only_once_it_is_known_to_have_no_video(videos, tmp_path):
    def picture(**state):
        write_summary(tmp_path, {"a": state})
        return source_thumbnail(Inventory(tmp_path).sources[0])

    with closing(CheckpointStore(tmp_path)) as ledger:
        ledger.store([SourceEntry("a", bytes(videos.folder / "a.mp4"), "")])
    assert picture(finished=True)
    assert not picture(finished=True, videos=[{"encoder": "libx264"}])
    # A job that was stopped before it came back to the file has not seen its videos.
    assert not picture(status="partial", finished=False, processed=16)


def test_a_file_that_is_finished_meanwhile_is_counted(tmp_path):
    part = write_lines(tmp_path / "a.jsonl.part", [record("a", 0)])
    totals = FolderTotals(Inventory(tmp_path))
    part.rename(tmp_path / "a.jsonl")
    totals.read()
    assert totals.whole.frames == 1


def test_what_is_foreign_or_damaged_is_left_out_and_named(tmp_path):
    path = write_source(tmp_path, "a", [thing()], {"time": 1e300}, [thing()])
    shutil.copy(path, tmp_path / "a copy.jsonl")
    write_lines(tmp_path / "notes.jsonl", [{"source": "notes"}])
    (tmp_path / "binary.jsonl").write_bytes(b"\xff\0")
    os.mkfifo(tmp_path / "pipe.jsonl")
    (tmp_path / "summary.json").write_text('{"format": 1, "sour')
    write_summary(tmp_path, {"gone": {"processed": 5, "url": "x"}}, "serve-summary.json")
    CheckpointStore.path_in(tmp_path).parent.mkdir()
    CheckpointStore.path_in(tmp_path).write_text("no database" * 100)
    totals = read(tmp_path)
    assert totals.whole.objects == {"car": 2} and totals.statuses == {"a": "unknown", "gone": "ok"}
    assert totals.omitted == {
        "Summaries that cannot be read": 1,
        "Ledgers that cannot be read, for paths and statuses": 1,
        "Copies, and other files not named after their source": 1,
        "Files that do not start with a record": 2,
        "Lines that are unfinished or damaged": 1,
        "Sources whose results are no longer in the folder": 1,
    }


@pytest.mark.parametrize("stats", [{}, {"status": 1}, {"status": "ok", "processed": "many"}])
def test_a_summary_of_the_wrong_shape_is_left_out(tmp_path, stats):
    write_source(tmp_path, "a", [])
    (tmp_path / "summary.json").write_text(json.dumps({"format": 1, "sources": {"a": stats}}))
    assert read(tmp_path).omitted == {"Summaries that cannot be read": 1}


def test_the_command_prints_the_path(tmp_path):
    write_summary(tmp_path, {"a": {"status": "failed", "message": "a: no such file"}})
    for out, flags in (("report.html", []), ("new/[b].html", ["--out", tmp_path / "new/[b].html"])):
        result = command("report", tmp_path, *flags)
        assert (result.exit_code, result.stdout) == (0, f"{tmp_path / out}\n")
        assert "no such file" in (tmp_path / out).read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent is not a folder"),
        (["foreign"], "foreign has no results"),
        (["later"], "summary.json was written by a newer videoinfer"),
        (["good", "--out", "later"], "--out takes the name of a file"),
        (["good", "--out", "good/a.jsonl"], "that is a name for results"),
        (["good", "--out", "good/a.jsonl/b.html"], "cannot write good/a.jsonl/b.html"),
    ],
)
def test_the_command_refuses(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "foreign/a.jsonl", [{"note": 1}])
    write_source(tmp_path / "good", "a", [])
    write_source(tmp_path / "later", "a", [])
    (tmp_path / "later/summary.json").write_text(json.dumps({"format": 2, "sources": []}))
    result = command("report", *arguments)
    assert result.exit_code == 2 and message in result.stderr and result.stderr.count("\n") == 1
    assert not list(tmp_path.rglob("*.html"))
