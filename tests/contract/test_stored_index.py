"""A search index that a released version wrote, which every later version must open."""

import shutil

import pytest
from msgspec.structs import replace

from tests.conftest import ROOT
from tests.support.numbered_entries import MODEL, SOURCES, best, entry, frames, put, vectors
from videoinfer.sinks.index.store import IndexFilter, IndexStore


@pytest.fixture
def store(tmp_path):
    """Entries up to 299 have a segment, and the last two of those have been replaced."""
    shutil.unpack_archive(ROOT / "tests/stored/index-1.tar.xz", tmp_path)
    with IndexStore(tmp_path) as store:
        yield store
        store.close(wait=False)


def test_it_opens_whole_and_unchanged(store, caplog):
    def files():
        return {path: path.read_bytes() for path in store.path.rglob("*") if path.is_file()}

    before = files()
    assert store.models() == [MODEL, replace(MODEL, fingerprint="old", length=4)]
    scene = entry(1, is_live=True, track_id=None, label="scene", file="b.mp4")
    assert store.get("old", scene.id)[0] == scene
    found = store.nearest("one", query := vectors([7])[0], 999)
    assert [own for own, _ in found] == [entry(n) for n in best(range(310), query, 999)]
    only = IndexFilter(sources=[SOURCES[3]])
    assert frames(store.nearest("one", query, 5, only)) == best(range(3, 310, 4), query, 5)
    store.close()
    assert files() == before and not caplog.records


def test_it_takes_more_entries(store):
    put(store, [5, 400])
    store.flush()
    assert frames(store.nearest("one", vectors([400])[0], 1)) == [400]
    assert sum(count.entries for count in store.counts("one")) == 311
