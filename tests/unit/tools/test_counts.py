"""The table of `videoinfer counts`, mostly from folders that are written by hand."""

import codecs
import csv
import io
import tracemalloc
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.contract.test_stored_jobs import unpack
from tests.support import recordings
from tests.support.folders import (
    NOON,
    cross,
    record,
    visit,
    write_lines,
    write_source,
    write_summary,
)
from tests.support.jobs import command, records, results
from videoinfer.sinks.history import CameraHistory, CountPeriod, store_history
from videoinfer.sinks.output_dir import OutputDir
from videoinfer.sinks.timezone import store_timezone
from videoinfer.sources.names import utc_stamp
from videoinfer.tools.counts import tally
from videoinfer.tools.intervals import Intervals
from videoinfer.tools.report.histogram import TimeHistogram

ENTRY = {"lines": {"entry": {"in": 0, "out": 0}}}


def table(folder, interval="1m"):
    result = command("counts", folder, "--interval", interval, "--watched-share")
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def column(rows, *names, **wanted):
    chosen = [row for row in rows if wanted.items() <= row.items()]
    return [" ".join(row[name] or "-" for name in names) for row in chosen]


def watched(folder, interval="1m", **wanted):
    rows = table(folder, interval)
    return column(rows, "count", "watched_share", **{"direction": "in", **wanted})


def frames(source, seconds, at=None, started=None, lost=(0, 0)):
    """At 25 a second. `at` has further fields by the second. `lost` seconds have no numbers."""
    for second in seconds:
        number = round(25 * (second - lost[1] * (second >= lost[0])))
        clock = {} if started is None else {"wall_time": started + second}
        yield record(source, number, time=second, **clock, **(at or {}).get(second, {}))


def write_camera(folder, name, started, seconds, **options):
    lines = list(frames(name, seconds, started=started, **options))
    return write_lines(folder / f"{name}.{utc_stamp(lines[0]['wall_time'])}.jsonl", lines)


def events(*happenings):
    return {"events": list(happenings)}


def enter(zone, track, **fields):
    return visit(1, name=zone) | {"track_id": track, **fields}


def leave(zone, track, seconds, **fields):
    return visit(0, seconds, zone) | {"track_id": track, **fields}


def test_counts_stays_speeds_and_movements(tmp_path):
    at = {
        1: events(cross("in", speed_kmh=30), cross("in", speed_kmh=45), cross("in")),
        2: events(enter("north", 1, label="van"), enter("north", 2), {"type": "cross"}),
        4: events(leave("north", 1, 2, speed_kmh=10), leave("north", 2, 2)),
        5: events(enter("middle", 1), enter("north", 2), enter("north", 3), enter("middle", 3)),
        60: events(cross("out", label="bus"), enter("east", 1)),
        70: events(leave("east", 1, 10, speed_kmh=20), leave("north", 2, 65)),
    }
    write_lines(tmp_path / "a.jsonl", frames("a", range(150), at))
    write_summary(
        tmp_path, {"a": {"lines": {"back": {}}, "zones": {"lawn": {"most": 2, "entered": 0}}}}
    )
    rows = table(tmp_path)
    names = "start source kind name direction label count mean_seconds mean_kmh watched_share"
    assert list(rows[0]) == names.split()
    assert column(rows, *names.split()[2:-1], start="0") == [
        "line back in - 0 - -",
        "line back out - 0 - -",
        "line entry in bus 0 - -",
        "line entry in car 3 - 37.5",
        "line entry out bus 0 - -",
        "line entry out car 0 - -",
        "zone east - car 0 - -",
        "zone lawn - - - - -",
        "zone middle - car 2 - -",
        "zone north - car 3 33.5 -",
        "zone north - van 1 2 10",
        "movement north east car 1 58 15",
    ]
    assert column(rows, "start", "count", "mean_seconds", "watched_share", name="east") == [
        "0 0 - 1",
        "60 1 10 1",
        "120 0 - 0.5",
    ]


@pytest.mark.parametrize("step", [1, 10])
@pytest.mark.parametrize("is_live", [False, True])
def test_frames_that_never_came_are_blank_but_sampled_ones_are_not(tmp_path, step, is_live):
    seconds = [*range(0, 60, step), *range(150, 240, step)]
    lines = frames("a", seconds, {160: events(cross("in"))}, NOON, lost=(150, 90))
    write_lines(tmp_path / ("a.20261225T120000Z.jsonl" if is_live else "a.jsonl"), lines)
    assert watched(tmp_path) == ["0 1", "- 0", "1 0.5", "0 1"]


def test_a_still_scene_is_watched_however_rare_its_refresh(tmp_path):
    write_lines(tmp_path / "a.jsonl", frames("a", [0, 1, 2, 3, 170, 171, 172, 173]))
    stats = {"frames": 25 * 300, "skipped": 7490, "still": 7490, "failed": 2, "finished": True}
    write_summary(tmp_path, {"a": ENTRY | stats})
    assert watched(tmp_path) == [*["0 1"] * 4, "0 0.999"]


@pytest.mark.parametrize("stats", [{"failed": 1500}, {"dropped": 1500, "skipped": 9, "still": 9}])
def test_frames_that_were_lost_or_failed_are_blank(tmp_path, stats):
    errors = {second: {"error": "a rule"} for second in range(150, 240)}
    write_lines(tmp_path / "a.jsonl", frames("a", [*range(60), *range(120, 300)], errors))
    write_summary(tmp_path, {"a": ENTRY | stats})
    assert watched(tmp_path) == ["0 1", "- 0", "0 0.5", "- 0", "0 1"]


def test_cameras_are_blank_where_files_are_gone_or_the_server_was_off(tmp_path):
    for minute in (1, 3):
        write_camera(tmp_path, "gate", NOON, range(60 * minute, 60 * minute + 60))
    write_camera(tmp_path, "gate", NOON + 300, range(60))
    write_camera(tmp_path, "yard", NOON, range(60))
    write_summary(tmp_path, {name: ENTRY | {"url": "u"} for name in ("gate", "yard", "down")})
    assert watched(tmp_path, source="gate") == ["- 0", "0 1"] * 3
    assert watched(tmp_path, source="yard") == ["0 1", *["- 0"] * 5]
    assert watched(tmp_path, source="down") == ["- 0"] * 6


def test_the_columns_and_the_notice_of_partly_watched_intervals(tmp_path, caplog):
    write_lines(tmp_path / "a.jsonl", frames("a", range(150), {1: events(cross("in"))}))
    header, *rows = command("counts", tmp_path, "--interval", "1m").stdout.splitlines()
    assert header == "start,source,kind,name,direction,label,count,mean_seconds,mean_kmh"
    assert rows[0] == "0,a,line,entry,in,car,1,,"
    assert "1 interval(s) were watched only in part" in caplog.text
    assert "'a' from 120: 50.0%" in caplog.text


@pytest.mark.parametrize(
    ("gate", "flags"), [(":motion { refresh_seconds = 18 }", []), ("", ["--fps", "0.125"])]
)
def test_a_short_gap_among_skipped_frames(tmp_path, shapes_model, gate, flags):
    script, out = tmp_path / "graph.lua", tmp_path / "out"
    script.write_text(f"""function graph(stream)
      stream{gate}:infer(vi.model {{ file = "{shapes_model}", size = 160 }}):track()
        :line {{ name = "entry", points = {{ {{ 0.5, 1 }}, {{ 0.5, 0 }} }} }}
    end""")
    for first in (0, 150):
        recordings.write(tmp_path / "in" / recordings.stamped(first), [0] * 120)
    joining = "--join", "--clock", recordings.PATTERN, "--device", "cpu"
    command("run", tmp_path / "in", "--graph", script, "--out", out, *joining, *flags)
    assert watched(out, "3s") == [*["0 1"] * 4, "- 0", *["0 1"] * 4]
    spans = [line["watched"] for line in records(out / "in.jsonl") if "watched" in line]
    assert [(own[0][1], own[1][0]) for own in spans] == [(11.9, 15)]


def test_a_cameras_records_tell_a_still_scene_from_missing_results(tmp_path, caplog):
    at = {170: {"watched": [[62, 120], [150, 170]]}, 400: {"watched": [[300, 400]]}}
    for seconds in ([60, 61, 62], [170, 171, 172], [400, 401]):
        write_camera(tmp_path, "gate", NOON, seconds, at=at)
    history = CameraHistory(periods=(CountPeriod(NOON, ("entry",), ()),))
    store_history(OutputDir(tmp_path), "gate", history, None, 0, True)
    assert watched(tmp_path) == ["0 1", "0 0.368", "- 0", "- 0", "0 1", "0 0.7"]
    assert "oldest results have been deleted: 1, such as 'gate'" in caplog.text
    assert command("report", tmp_path).exit_code == 0
    assert "what is left, from 2026-12-25 12:01:00" in (tmp_path / "report.html").read_text()


def test_a_line_is_watched_only_while_it_is_drawn(tmp_path):
    path = write_camera(tmp_path, "gate", NOON, range(240))
    with path.open("a") as file:
        file.write('{"source": "gate", "fra')
    changes = {0: ("old",), 90: ("new", "old"), 180: ("new",)}
    periods = tuple(CountPeriod(NOON + second, lines, ()) for second, lines in changes.items())
    store_history(OutputDir(tmp_path), "gate", CameraHistory(periods=periods), None, 0, False)
    assert watched(tmp_path, name="old") == ["0 1", "0 1", "0 1", "- 0"]
    assert watched(tmp_path, name="new") == ["- 0", "0 0.5", "0 1", "0 1"]


def test_without_a_history_a_change_of_graph_may_have_added_a_line(tmp_path):
    at = {second: {"revision": 1} for second in range(60, 180)}
    at[5], at[130] = events(cross("in", "old")), at[130] | events(cross("in", "new"))
    write_camera(tmp_path, "gate", NOON, range(180), at=at)
    assert watched(tmp_path, name="old") == ["1 1", "0 1", "0 1"]
    assert watched(tmp_path, name="new") == ["- 0", "0 1", "1 1"]


def test_an_id_of_an_earlier_run_is_another_track(tmp_path):
    write_camera(tmp_path, "gate", NOON, range(9), at={1: events(enter("north", 1))})
    later = {1: events(enter("east", 1)), 2: events(enter("west", 1))}
    write_camera(tmp_path, "gate", NOON + 9, range(9), at=later)
    assert column(table(tmp_path), "name", "direction", "count", kind="movement") == ["east west 1"]


def test_memory_does_not_grow_with_records_or_tracks(tmp_path, monkeypatch):
    monkeypatch.setattr(tally, "_MAX_ROUTES", 50)

    def peak_bytes(tracks):
        at = {}
        for track in range(tracks):
            at[2 * track] = events(enter("a", track))
            at[2 * track + 1] = events(
                leave("a", track, 1), enter("b", track), leave("b", track, 0)
            )
        write_lines(tmp_path / "a.jsonl", frames("a", at, at))
        tracemalloc.start()
        try:
            assert column(table(tmp_path, "1d"), "count", kind="movement") == [str(tracks)]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1)
    # Uncollected garbage comes to about 100 kB, and a route for each track to 1.5 MB.
    assert peak_bytes(4000) < peak_bytes(500) + 300_000


@pytest.mark.parametrize(
    ("zone", "day", "hours", "starts"),
    [
        ("Europe/Berlin", "2026-10-25", 1, "00:00+02 01:00+02 02:00+02 02:00+01 03:00+01"),
        ("Europe/Berlin", "2026-03-29", 1, "00:00+01 01:00+01 03:00+02 04:00+02"),
        ("Europe/Berlin", "2026-10-25", 6, "00:00+02 06:00+01 12:00+01 18:00+01 00:00+01"),
        ("Europe/Berlin", "2026-03-29", 2, "00:00+01 03:00+02 04:00+02"),
        ("Europe/Berlin", "2026-03-29", 24, "00:00+01 00:00+02 00:00+02"),
        ("Asia/Kathmandu", "2026-03-29", 1, "00:00+05 01:00+05"),
        ("America/Santiago", "2026-09-06", 12, "01:00-03 12:00-03 00:00-03"),
        ("America/Havana", "2026-11-01", 1, "00:00-04 00:00-05 01:00-05"),
    ],
)
def test_intervals_follow_the_local_clock(zone, day, hours, starts):
    intervals = Intervals(3600 * hours, ZoneInfo(zone))
    midnight = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone)).timestamp()
    found = list(intervals.between(midnight + 1, midnight + 2 * 86_400))
    texts = [intervals.text(start) for start, _ in found]
    assert [text[11:16] + text[19:22] for text in texts[: len(starts.split())]] == starts.split()
    assert all(intervals.around(end - 0.5) == (start, end) for start, end in found[::-1])


@pytest.mark.parametrize("first", ["2026-02-20", "2026-09-20"])
def test_the_reports_daily_bars_follow_the_local_clock(first):
    zone = ZoneInfo("Europe/Berlin")
    days = [datetime.fromisoformat(first).replace(tzinfo=zone) + timedelta(n) for n in range(80)]
    histogram = TimeHistogram(zone)
    for day in days:
        for time in (day, day.replace(hour=23, minute=59)):
            histogram.at(time.timestamp()).frames += 1
    bars = {histogram.start_of(number): own.frames for number, own in histogram.bins.items()}
    assert bars == {day.timestamp(): 2 for day in days}


def test_a_recording_across_the_end_of_summer_time(tmp_path):
    started = datetime.fromisoformat("2026-10-25T02:00+02:00").timestamp()
    lines = frames("a", range(0, 7200, 60), {3600: events(cross("in"))}, started)
    write_lines(tmp_path / "a.jsonl.part", lines)
    store_timezone(tmp_path, "Europe/Berlin")
    assert column(table(tmp_path, "1h"), "start", "count", "watched_share", direction="in") == [
        "2026-10-25T02:00:00+02:00 0 1",
        "2026-10-25T02:00:00+01:00 1 1",
    ]
    assert watched(tmp_path, "1d") == ["1 0.08"]
    assert column(table(tmp_path, "1w"), "start")[0] == "2026-10-19T00:00:00+02:00"


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", " @a", "-b", "c;+d", "007", "1-2", "12", "2026-06-15", 'e,"f"\ng', "Süd-Ost"]
    write_source(tmp_path, "=a", events(*(cross("in", name, label="+x") for name in names)))
    out = tmp_path / "new/counts.csv"
    assert command("counts", tmp_path, "--out", out).stdout == f"{out}\n"
    assert out.read_bytes().startswith(codecs.BOM_UTF8)
    rows = list(csv.DictReader(io.StringIO(out.read_text("utf-8-sig"))))
    marked = {"'=1+1", "' @a", "'-b", "c;'+d", "'007", "'1-2"}
    assert {row["name"] for row in rows} == {*marked, *names[6:]}
    assert set(column(rows, "source", "label")) == {"'=a '+x"}

    write_source(tmp_path, "=a", events(cross("in")))
    assert command("counts", tmp_path, "--out", out).exit_code == 0
    assert out.read_bytes().startswith(b"start,") and list(out.parent.iterdir()) == [out]


def test_a_stored_unfinished_job(tmp_path):
    unpack("counting-1", tmp_path)
    stored = [line for path in (tmp_path / "out").glob("*.jsonl*") for line in records(path)]
    types = [event["type"] for line in stored for event in line.get("events", ())]
    rows = table(tmp_path / "out", "1s")
    for kind, counted in (("line", "cross"), ("zone", "enter")):
        assert sum(map(int, column(rows, "count", kind=kind))) == types.count(counted) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "absent is not a folder"),
        ("plain", "plain has no results of a line or a zone"),
        ("good --interval 15", "--interval takes a time such as"),
        ("good --interval 0.5s", "whole seconds"),
        ("good --interval 9999999999999d", "at most 366d"),
        ("long --interval 36h", "whole days"),
        ("long --interval 1s", "over 10,000,000 rows, with 'a' from 1970-01-01T00:00:00+00:00"),
        ("good --out good/a.jsonl", "a name for results"),
        ("good --out link.csv", "a name for results"),
        ("good --out good/serve-summary.json", "a name for results"),
        ("good --out good/.videoinfer/a.csv", "a name for results"),
        ("good --out input.mp4", "it exists, and is no .csv file"),
        ("good --out plain", "--out takes the name of a file"),
    ],
)
def test_the_command_refuses(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_source(tmp_path / "plain", "a", [])
    (tmp_path / "link.csv").symlink_to(write_source(tmp_path / "good", "a", events(cross("in"))))
    write_source(tmp_path / "long", "a", {"wall_time": 0}, {"wall_time": NOON})
    (tmp_path / "input.mp4").write_text("video")
    before = results(tmp_path, "*.*")
    result = command("counts", *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert results(tmp_path, "*.*") == before
