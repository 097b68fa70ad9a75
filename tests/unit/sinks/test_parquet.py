"""Tables, as Arrow, pandas and DuckDB read them."""

import json
import os
import sys
import threading
from datetime import UTC, datetime

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest

import videoinfer.sinks
from tests.support.folders import NOON, record, thing, write_lines
from tests.support.records import make_records
from videoinfer.errors import OutputError, SettingsError
from videoinfer.jobs.pipeline import parquet_sink
from videoinfer.sinks import parquet
from videoinfer.sinks.jsonl import encode_lines
from videoinfer.sinks.output_dir import OutputDir, table_path
from videoinfer.sinks.parquet import ParquetSink

ANSWERS = {"colour": {"label": 'r"ød', "score": 0.8}, "face": {"embedding": [0.1, -1e-07]}}
ANSWERS |= {"odd": {"text": 7}, "plate": {"text": "007", "score": 0.9}}
MASK = {"size": [360, 640], "counts": "a\\1O0"}
POINTS = [[1.5, 2.5, 0.125], [-3.0, 4.1, 1.0]]
RICH = thing("人", 1, track_id=10**9 + 7, predicted=True, parent=0, zones=["door", "hall"])
RICH |= {"keypoints": POINTS, "mask": MASK, "attributes": ANSWERS, "obb": [5, 6, 7.5, 8, -0.25]}
RICH |= {"speed_kmh": 48.3}


def convert(*paths):
    tables = ParquetSink(folder := OutputDir(paths[0].parent), lambda: None, lambda: False)
    for path in paths:
        folder.announce(path)
    tables.close()


def rows(path):
    convert(path)
    return pq.read_table(table_path(path)).to_pylist()


def frames(path):
    return [row["frame"] for row in rows(path)]


def cars(path, count, tail=""):
    return write_lines(path, [record("a", frame, thing()) for frame in range(count)], tail)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(parquet, "_BLOCK_BYTES", 500)


def test_every_field_has_the_value_of_the_json(tmp_path):
    live = {"wall_time": NOON + 0.123, "revision": 3, "params": {"lane": 2}, "file": "1.mp4"}
    others = {"events": [{"type": 1}], "attributes": {"sky": {"label": "grey"}}}
    lines = [record("a", 0, thing()), record("a", 1, **others), record("a", 2, RICH, **live)]
    plain, rich = rows(write_lines(tmp_path / "a.mp4.jsonl", lines))

    where = {"source": "a", "frame": 0, "time": 0.0, "width": 640, "height": 360, "id": 0}
    what = {"label": "car", "class_id": 2, "score": 0.9137, "model": "yolo"}
    box = {"x0": 10.2, "y0": 20.0, "x1": 110.7, "y1": 220.5}
    absent = "wall_time track_id parent zones keypoints mask attributes params obb text".split()
    absent += "speed_kmh", "file"
    assert plain == where | what | box | dict.fromkeys(absent) | {"predicted": False, "revision": 0}
    assert json.loads(rich.pop("attributes")) == ANSWERS
    assert json.loads(rich.pop("params")) == {"lane": 2}
    assert rich == where | what | box | {
        "frame": 2,
        "time": 0.08,
        "wall_time": datetime(2026, 12, 25, 12, 0, 0, 123_000, UTC),
        "id": 1,
        "label": "人",
        "track_id": 10**9 + 7,
        "predicted": True,
        "parent": 0,
        "zones": ["door", "hall"],
        "keypoints": [{"x": 1.5, "y": 2.5, "score": 0.125}, {"x": -3, "y": 4.1, "score": 1}],
        "mask": MASK,
        "obb": {"cx": 5, "cy": 6, "width": 7.5, "height": 8, "radians": -0.25},
        "text": "007",
        "speed_kmh": 48.3,
        "file": "1.mp4",
        "revision": 3,
    }


def test_what_a_job_writes(tmp_path):
    records = make_records(frames=3, wall_times=[NOON + n / 1000 for n in (1, 7, 999)])
    records.objects.xyxy[0, 0] = float("nan")
    path = tmp_path / "gate.20261225T120000Z.jsonl"
    path.write_bytes(encode_lines(records))
    found = rows(path)
    assert table_path(path).name == "gate.20261225T120000Z.parquet"
    assert [row["x0"] for row in found] == [None, 11.2, 10.2, 11.2, 10.2, 11.2]
    assert [row["wall_time"].microsecond for row in found[::2]] == [1000, 7000, 999_000]


def test_pandas_and_duckdb_open_unlike_files_together(tmp_path):
    convert(
        write_lines(tmp_path / "0-empty.jsonl", []),
        write_lines(tmp_path / "1-nothing-found.jsonl", [record("b", 0)]),
        cars(tmp_path / "a.jsonl", 3),
        write_lines(tmp_path / "gate/c.jsonl", [record("c", 0, RICH, wall_time=NOON)]),
    )
    paths = sorted(tmp_path.rglob("*.parquet"))
    assert [pq.read_schema(path) for path in paths] == [parquet.SCHEMA] * 4
    assert {pq.read_metadata(path).metadata[b"videoinfer.format"] for path in paths} == {b"1"}
    assert pd.read_parquet(paths).label.value_counts().to_dict() == {"car": 3, "人": 1}

    def ask(what, condition):
        files = f"read_parquet('{tmp_path}/**/*.parquet')"
        return duckdb.connect().sql(f"SELECT {what} FROM {files} WHERE {condition}").fetchall()

    assert ask("count(*)", "NOT predicted") == [(3,)]
    asked = "attributes->>'$.colour.label', keypoints[2].y, epoch(wall_time)"
    assert ask(asked, "'door' IN zones") == [('r"ød', 4.1, NOON)]


def test_a_long_file_is_read_in_blocks(tmp_path, small_blocks):
    def objects(frame):
        return [thing(id=n, attributes={"n": [frame, n]}) for n in range(frame % 7)]

    lines = [record("a", frame, *objects(frame), params={"f": frame}) for frame in range(40)]
    found = rows(write_lines(tmp_path / "a.jsonl", lines))
    expected = [[frame, n] for frame in range(40) for n in range(frame % 7)]
    assert [[row["frame"], row["id"]] for row in found] == expected
    assert [json.loads(row["attributes"])["n"] for row in found] == expected
    assert all(json.loads(row["params"])["f"] == row["frame"] for row in found)
    assert pq.read_metadata(tmp_path / "a.parquet").num_row_groups > 10


@pytest.mark.parametrize("whole_lines", [0, 3])
@pytest.mark.parametrize("tail", ['{"source": "a", "frame": 3, "objects": [{"i', "\0" * 50])
def test_a_torn_last_line_is_left_out(tmp_path, caplog, whole_lines, tail):
    assert frames(cars(tmp_path / "a.jsonl", whole_lines, tail)) == list(range(whole_lines))
    assert "leaves out 1 damaged line" in caplog.text


def test_lines_after_a_damaged_one_are_kept(tmp_path):
    last = json.dumps(record("a", 9, RICH))
    assert frames(cars(tmp_path / "a.jsonl", 2, f'{{"sour\n\n{last}\r\n{last}')) == [0, 1, 9, 9]


def test_foreign_and_vanished_files_get_no_table(tmp_path, caplog):
    convert(write_lines(tmp_path / "notes.jsonl", [{"note": 1}]), tmp_path / "gone.jsonl")
    assert not list(tmp_path.glob("*.parquet*"))
    assert "notes.jsonl gets no table" in caplog.text


def test_only_a_table_that_is_out_of_date_is_made_again(tmp_path, monkeypatch):
    path, table = cars(tmp_path / "a.jsonl", 2), tmp_path / "a.parquet"

    def is_made_again():
        before = table.stat().st_ino
        convert(path)
        return table.stat().st_ino != before

    convert(path)
    assert not is_made_again()
    os.utime(cars(path, 3), (1, 1))
    assert frames(path) == [0, 1, 2]
    os.utime(table, (0, 0))
    assert is_made_again()
    table.write_bytes(table.read_bytes()[:-20])
    assert is_made_again()
    pq.write_table(pq.read_table(table).drop_columns(["obb", "text"]), table)
    assert is_made_again()
    monkeypatch.setattr(parquet, "TABLE_FORMAT", 2)
    assert is_made_again()


def test_a_stop_leaves_no_partial_table(tmp_path, small_blocks, monkeypatch, caplog):
    earlier = cars(tmp_path / "earlier.jsonl", 1)
    convert(earlier)
    folder, begun, usual = OutputDir(tmp_path), threading.Event(), parquet._rows
    tables = ParquetSink(folder, lambda: None, begun.is_set)

    def held_until_the_stop(block):
        begun.set()
        assert tables._giving_up.wait(60)
        return usual(block)

    monkeypatch.setattr(parquet, "_rows", held_until_the_stop)
    for path in (cars(tmp_path / "a.jsonl", 50), cars(tmp_path / "b.jsonl", 1), earlier):
        folder.announce(path)
    tables.close()
    assert "no time for 2 table(s)" in caplog.text
    assert [path.name for path in tmp_path.glob("*.parquet*")] == ["earlier.parquet"]


@pytest.mark.skipif(not os.path.lexists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk(tmp_path):
    (tmp_path / "a.parquet.part").symlink_to("/dev/full")
    failed = threading.Event()
    tables = ParquetSink(folder := OutputDir(tmp_path), failed.set, lambda: False)
    folder.announce(cars(tmp_path / "a.jsonl", 1))
    assert failed.wait(60)
    with pytest.raises(OutputError, match=r"cannot write .*a\.parquet: No space left on device$"):
        tables.close()
    assert not list(tmp_path.glob("*.parquet*"))


def test_without_pyarrow(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, parquet.__name__)
    monkeypatch.delattr(videoinfer.sinks, "parquet")
    with pytest.raises(SettingsError, match=r"its \[parquet\] extra"):
        parquet_sink(OutputDir(tmp_path), lambda: None, lambda: False)
