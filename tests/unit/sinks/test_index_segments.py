"""A large index's segments: searching them, and their upkeep."""

import os
import shutil
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from tests.support.numbered_entries import MODEL, SOURCES, best, entry, frames, put, vectors
from tests.support.waiting import wait_for
from videoinfer.errors import OutputError
from videoinfer.sinks.index import upkeep
from videoinfer.sinks.index.database import IndexDatabase
from videoinfer.sinks.index.store import IndexFilter, IndexStore
from videoinfer.sinks.index.upkeep import SegmentSizes, keep_up
from videoinfer.util.open_files import lock_while_open

SMALL = SegmentSizes(50, 200)
# Like words, it lies outside the cone.
QUERY = vectors([10**6])[0] - vectors([10**6 + 1])[0]
NUMBERS = range(5400)


def kept_up(store, sizes=SMALL, purge_before=0):
    """Gives the sizes of the segments, after upkeep in this process."""
    store.flush()
    with closing(IndexDatabase(store.path / "entries.sqlite")) as database:
        keep_up(database, sizes, purge_before)
        rows = database.read("SELECT name, rows FROM segments ORDER BY first_key")
    assert {name for name, _ in rows} == {path.name for path in store.path.glob("segments/*")}
    return [size for _, size in rows]


@pytest.fixture
def store(tmp_path):
    with IndexStore(tmp_path) as store:
        yield store
        store.close(wait=False)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A segment with an index, one without, and entries with none, moved to an awkward path."""
    folder = tmp_path_factory.mktemp("index")
    with IndexStore(folder / "first") as store:
        put(store, NUMBERS[:5200])
        store.put(MODEL, [entry(0)], np.zeros((1, MODEL.length), np.float32))
        assert kept_up(store, SegmentSizes(100, 4500)) == [4500, 700]
        put(store, NUMBERS[5200:])
    moved = (folder / "first").rename(folder / os.fsdecode(b"a ?#%41'\n\xff"))
    with IndexStore(moved) as store:
        yield store


@pytest.mark.parametrize(
    ("conditions", "passes"),
    [
        ({}, lambda e: True),
        *(({"sources": [name]}, lambda e, name=name: e.source == name) for name in SOURCES),
        ({"sources": ["\0", "\udcff"]}, lambda e: False),
        ({"labels": ["dog", "cat"]}, lambda e: e.label == "dog"),
        ({"start": 449, "end": 449.5}, lambda e: e.end >= 449 and e.start <= 449.5),
        ({"wall_end": float("inf")}, lambda e: e.wall_start),
        ({"wall_start": 1.8e9 + 5391}, lambda e: e.wall_end and e.wall_end >= 1.8e9 + 5391),
        ({"start": 300, "labels": ["dog"]}, lambda e: e.end >= 300 and e.label == "dog"),
    ],
)
def test_a_filter_gives_the_best_that_pass_it(large, conditions, passes, caplog):
    expected = best([n for n in NUMBERS[1:] if passes(entry(n))], QUERY, 10)
    found = frames(large.nearest("one", QUERY, 11, IndexFilter(**conditions)))
    assert [number for number in found if number][:10] == expected
    assert not caplog.records


def test_segments_are_merged_up_to_a_limit(store):
    sizes = []
    for start in range(0, 300, 50):
        put(store, range(start, start + 50))
        sizes.append(kept_up(store))
        assert frames(store.nearest("one", QUERY, 5)) == best(range(start + 50), QUERY, 5)
    assert sizes == [[50], [100], [100, 50], [200], [200, 50], [200, 100]]


def test_deleted_entries_are_never_found_and_leave_the_disk(store):
    def traces():
        files = filter(os.path.isfile, store.path.glob("segments/**/*"))
        return [path for path in files if b"secret" in path.read_bytes()]

    ranked = best(range(1000), QUERY, 1000)
    put(store, ranked[:150], source="secret")
    put(store, ranked[150:], source="kept")
    assert kept_up(store, sizes := SegmentSizes(50, 1000)) == [1000]
    vector = store.get("one", entry(ranked[0]).id)[1].astype("<f2").tobytes()
    assert vector in (store.path / "entries.sqlite").read_bytes()
    store.delete("secret")
    assert vector not in (store.path / "entries.sqlite").read_bytes()
    assert frames(store.nearest("one", QUERY, 10)) == ranked[150:160]
    assert kept_up(store, sizes) == [1000] and traces()
    assert kept_up(store, sizes, time.time()) == [850] and not traces()
    store.delete("kept")
    assert kept_up(store, sizes) == []


def test_a_damaged_segment_costs_only_time(store, caplog):
    put(store, range(100))
    kept_up(store)
    [segment] = store.path.glob("segments/*")
    for path in segment.glob("*/data/*"):
        path.write_bytes(b"")
    assert frames(store.nearest("one", QUERY, 5)) == best(range(100), QUERY, 5)
    assert f"{segment} cannot be read" in caplog.text
    # As a build that was killed leaves it.
    segment.rename(segment.with_name("unfinished"))
    assert kept_up(store) == [100]
    caplog.clear()
    assert frames(store.nearest("one", QUERY, 5)) == best(range(100), QUERY, 5)
    assert not caplog.records


def test_no_segment_fills_the_disk(store, monkeypatch):
    put(store, range(100))
    usage = shutil.disk_usage(".")._replace(free=20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OutputError, match="nearly full"):
        kept_up(store)


def test_upkeep_happens_by_itself(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(upkeep, "_POLL_SECONDS", 0)
    monkeypatch.setattr(upkeep, "_BACKGROUND_NICENESS", 0)
    with IndexStore(tmp_path, SMALL) as store:
        put(store, range(60), source="a")
        wait_for(lambda: store._database.read("SELECT * FROM segments"))
        store.delete("a")
    assert not list(store.path.glob("segments/*")) and not caplog.records


def test_upkeep_that_was_interrupted_is_done_later(store, tmp_path):
    def helpers():
        return set(psutil.Process().children()) - others

    others, writer = set(psutil.Process().children()), IndexStore(tmp_path, SMALL)
    put(store, range(100))
    kept_up(store)
    with (store.path / "upkeep.lock").open("ab") as lock:
        lock_while_open(lock)
        writer.delete_files(SOURCES)
        writer.close(interrupted=lambda: bool(helpers()))
    assert not helpers() and list(store.path.glob("segments/*"))
    with IndexStore(tmp_path) as later:
        later.update_segments()
    assert not list(store.path.glob("segments/*"))
