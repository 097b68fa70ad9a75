"""An index's entries: writing, deleting and searching them."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from tests.conftest import ROOT
from tests.support.numbered_entries import MODEL, SOURCES, best, entry, frames, put, vectors
from tests.support.waiting import wait_for
from videoinfer.errors import OutputError, SettingsError, is_disk_full
from videoinfer.sinks.index.store import IndexStore

QUERY = vectors([10**6])[0]


@pytest.fixture
def store(tmp_path):
    with IndexStore(tmp_path) as store:
        yield store


def size_of(store):
    return sum(path.stat().st_size for path in store.path.rglob("*"))


def test_reading_creates_nothing(store, tmp_path):
    assert not (store.models() or store.counts("one") or store.entry_bytes())
    assert store.nearest("one", QUERY, 5) == store.delete("a") == store.expire(1e12) == []
    assert store.get("one", "a") is None
    store.close()
    assert not list(tmp_path.iterdir())


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lancedb", None)
    with pytest.raises(SettingsError, match=r"\[search\] extra"):
        IndexStore.require()


def test_a_reader_sees_what_is_put_without_a_flush(store, tmp_path):
    with IndexStore(tmp_path) as reader:
        assert not reader.models()
        put(store, [3])
        found, vector = wait_for(lambda: reader.get("one", entry(3).id))
        assert found == entry(3) and vector == pytest.approx(vectors([3])[0], abs=1e-3)
        assert frames(reader.of_track("one", SOURCES[3], 3)) == [3]
        assert not reader.of_track("one", "\udcff", 3) and not reader.get("one", "\udcff")


def test_counts_follow_every_writer(store, tmp_path):
    with IndexStore(tmp_path) as other:
        for total, writer in enumerate((store, other, store, other), 1):
            put(writer, [total], source="a")
            writer.flush()
            assert store.counts("one") == [("a", "car", total)]
        other.delete_files(["b", "a"])
    assert store.counts("one") == []


def test_replacements_take_no_room(store):
    model = replace(MODEL, length=768)
    for turn in range(30):
        for number in range(10):
            put(store, [number], model, label=f"label-{turn}-")
        store.flush()
    assert {count.label for count in store.counts("one")} == {"label-29-"}
    assert sum(count.entries for count in store.counts("one")) == 10
    assert store.entry_bytes() == size_of(store) // 10 < 10_000 - 4096


def test_a_search_follows_changes_to_what_it_has_cached(store):
    numbers = list(range(1300))
    put(store, numbers)
    store.flush()
    first, *others = expected = best(numbers, QUERY, 20)
    assert frames(store.nearest("one", 7 * QUERY, 20)) == expected
    store.put(MODEL, [entry(first), entry(5000), entry(5001)], np.stack([-QUERY, QUERY, 0 * QUERY]))
    store.flush()
    assert frames(store.nearest("one", QUERY, 20)) == [5000, *others]
    shutil.rmtree(store.path)
    put(store, range(2000, 2600))
    store.flush()
    assert frames(store.nearest("one", QUERY, 20)) == best(range(2000, 2600), QUERY, 20)


def test_models_are_kept_apart(store):
    other = replace(MODEL, fingerprint="two", file="/\udcff/b.onnx")
    put(store, range(4))
    put(store, range(2, 8), other)
    store.flush()
    assert store.models() == [other, MODEL]
    assert sorted(frames(store.nearest("one", QUERY, 99))) == [0, 1, 2, 3]
    assert store.delete(SOURCES[2], fingerprint="two") == ["2.jpg", "6.jpg"]
    put(store, [9], moved := replace(MODEL, file="/moved.onnx"))
    store.close()
    assert store.models() == [moved, other] and store.get("one", entry(2).id)
    with pytest.raises(ValueError, match="expected 60 numbers"):
        store.nearest("one", QUERY[:8], 1)


def test_files_and_cameras_of_one_name_are_deleted_apart(store):
    put(store, range(1, 1200, 2), source="a")
    put(store, range(1201, 2400, 2), source="a", is_live=True)
    assert len(store.delete("a", after_frame=5)) == 597
    assert store.thumbnails("a") == {"1.jpg", "3.jpg", "5.jpg"}
    assert store.expire(1.8e9 + 1205) == ["1201.jpg", "1203.jpg"]
    assert len(store.expire(2e9, limit=550)) == 550 and len(store.expire(2e9)) == 48
    assert store.file_sources() == {"a"} and len(store.delete("a")) == 3
    assert store.models() == [] and size_of(store) < 20_000


def test_what_a_full_disk_refuses_is_written_later(store):
    put(store, [0])
    store.flush()
    store._database.read("PRAGMA max_page_count = 1")
    put(store, range(1, 200))
    with pytest.raises(OutputError, match=r"cannot write .*No space left") as raised:
        store.flush()
    assert is_disk_full(raised.value)
    store._database.read("PRAGMA max_page_count = 100000")
    store.flush()
    assert len(store.nearest("one", QUERY, 999)) == 200


def test_a_later_format_and_a_damaged_file_are_refused(store):
    put(store, [0])
    store.close()
    with closing(sqlite3.connect(path := store.path / "entries.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(OutputError, match="newer videoinfer"):
        store.models()
    path.write_bytes(b"x" * 4096)
    with pytest.raises(OutputError, match="is damaged"):
        store.models()


WRITER = """
import itertools, pathlib, sys
from tests.support.numbered_entries import put
from videoinfer.sinks.index.store import IndexStore

store = IndexStore(pathlib.Path(sys.argv[1]))
for number in itertools.count(int(sys.argv[2]), 2):
    put(store, [number])
    store.flush()
    assert "lancedb" not in sys.modules
    print(number, flush=True)
"""


def test_killed_writers_lose_nothing_that_they_flushed(store, tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    options = {"stdout": subprocess.PIPE, "env": {**os.environ, "PYTHONPATH": str(ROOT)}}
    writers = [subprocess.Popen([*command, first], **options) for first in "01"]
    try:
        flushed = {int(writer.stdout.readline()) for writer in writers for _ in range(10)}
        assert flushed <= set(frames(store.nearest("one", QUERY, 10**6)))
    finally:
        for writer in writers:
            writer.kill()
    for writer in writers:
        flushed.update(map(int, writer.communicate()[0].split()))
    found = frames(store.nearest("one", QUERY, 10**6))
    assert flushed <= set(found)
    assert len(found) == len(set(found)) == sum(count.entries for count in store.counts("one"))
