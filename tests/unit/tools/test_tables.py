"""`read`, on folders written by hand."""

import json
import sys

import pyarrow.parquet
import pytest

from tests.support.folders import NOON, cross, record, thing, visit, write_lines, write_source
from videoinfer.errors import SettingsError
from videoinfer.sinks.parquet import SCHEMA, write_table
from videoinfer.tools.tables import read


def test_objects_are_those_of_the_parquet_table(tmp_path):
    rich = thing(track_id=3, keypoints=[[1, 2, 0.5]], attributes={"ocr": {"text": "AB 1"}})
    path = write_source(tmp_path, "gate/a.mp4", [thing(), rich], [], [thing("bus")])
    with path.open("rb") as jsonl:
        write_table(jsonl, path.stat().st_size, tmp_path / "table", lambda: False)
    objects, events = read(str(tmp_path))
    assert objects.schema == SCHEMA and objects.num_rows == 3
    assert objects.to_pylist() == pyarrow.parquet.read_table(tmp_path / "table").to_pylist()
    assert events.num_rows == 0 and "dwell_seconds" in events.column_names


def test_events_lose_no_field(tmp_path):
    own = {"type": "mine", "count": "many", "frame": [1], "track_id": 2**63, "speed_kmh": 3}
    events = [cross("in", speed_kmh=31.5), visit(0, 2.5), own]
    lines = [record("cam", 7, events=events, wall_time=NOON + 0.25)]
    write_lines(tmp_path / "cam.20261225T120000Z.jsonl", lines)
    crossing, leaving, mine = read(tmp_path).events.to_pylist()
    assert crossing.items() >= (events[0] | {"source": "cam", "frame": 7, "fields": None}).items()
    assert leaving.items() >= events[1].items() and leaving["wall_time"].timestamp() == NOON + 0.25
    assert (mine["type"], mine["count"], mine["frame"], mine["speed_kmh"]) == ("mine", None, 7, 3)
    assert json.loads(mine["fields"]) == {"count": "many", "frame": [1], "track_id": 2**63}


def test_it_reads_a_running_job_and_chooses_sources(tmp_path, caplog):
    write_source(tmp_path, "a.mp4", [thing()])
    write_lines(tmp_path / "b.mp4.jsonl.part", [record("b.mp4", 0, thing())], tail='{"sour')
    assert read(tmp_path).objects["source"].to_pylist() == ["a.mp4", "b.mp4"]
    assert "unfinished or damaged: 1" in caplog.text
    assert read(tmp_path, source="b.mp4").objects["source"].to_pylist() == ["b.mp4"]
    with pytest.raises(SettingsError, match=r"unknown source 'a\.mp'.*a\.mp4"):
        read(tmp_path, source=["a.mp"])


def test_many_small_files_share_a_chunk_and_a_damaged_one_is_named(tmp_path):
    for number in range(9):
        write_lines(tmp_path / f"{number}.jpg.jsonl", [record(f"{number}.jpg", 0, thing())], "{")
    objects = read(tmp_path).objects
    assert objects.num_rows == 9 and len(objects.to_batches()) <= 2
    write_source(tmp_path, "4.jpg", [thing(box="wide")])
    with pytest.raises(SettingsError, match=r"4\.jpg\.jsonl is damaged"):
        read(tmp_path)


def test_it_says_what_is_missing(tmp_path, monkeypatch):
    with pytest.raises(SettingsError, match="has no results"):
        read(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SettingsError, match=r"\[parquet\] extra"):
        read(tmp_path)
