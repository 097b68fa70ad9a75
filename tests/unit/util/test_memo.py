"""The cache of what only saves time gives the right answer, or none."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from videoinfer.util import memo


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "memo"


def test_work_is_done_once_for_a_key():
    assert memo.memoized(("a", 1), lambda: b"first") == b"first"
    assert memo.memoized(("a", 1), lambda: b"second") == b"first"
    assert memo.memoized(("a", 2), lambda: b"") == b""
    assert memo.recall(("a", 2)) == b""


@pytest.mark.parametrize(
    "damage",
    [lambda c: b"", lambda c: c[:-1], lambda c: bytes(len(c)), lambda c: c.replace(b"r", b"l")],
    ids=["emptied", "cut", "zeroed", "changed"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    memo.remember("key", b"right")
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert memo.memoized("key", lambda: b"again") == b"again"
    assert memo.recall("key") == b"again"


def test_an_entry_under_anothers_name_is_not_believed():
    memo.remember("one", b"1")
    memo._path("one").rename(memo._path("two"))
    assert memo.recall("two") is None


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.parent.write_text("a file in the folder's place")
    assert [memo.memoized("key", lambda n=n: bytes([n])) for n in (1, 2)] == [b"\1", b"\2"]


def test_a_disk_that_is_nearly_full_is_left_to_the_results(folder, monkeypatch):
    monkeypatch.setattr(memo.shutil, "disk_usage", lambda path: SimpleNamespace(free=2**30))
    assert memo.memoized("key", lambda: b"content") == b"content"
    assert not list(folder.iterdir())


def test_what_has_been_unused_for_longest_makes_room(folder, monkeypatch):
    monkeypatch.setattr(memo, "_MAX_BYTES", 3 * memo._MIN_ENTRY_BYTES)
    for key in range(3):
        memo.remember(key, b"content")
        os.utime(memo._path(key), (key, key))
    memo.recall(0)
    memo.remember(3, b"content")
    assert [key for key in range(4) if memo.recall(key)] == [0, 2, 3]
    assert len(list(folder.iterdir())) == 3


def test_another_version_of_a_library_finds_nothing(tmp_path, monkeypatch):
    def install(version):
        (tmp_path / version / f"library-{version}.dist-info").mkdir(parents=True, exist_ok=True)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path / version)
            monkeypatch.setattr(memo, "_SOFTWARE", memo._software())

    install("1.0")
    memo.remember("key", b"old")
    install("1.1")
    assert memo.recall("key") is None
    install("1.0")
    assert memo.recall("key") == b"old"


def test_readers_see_only_whole_entries_while_others_write():
    contents = [bytes([n]) * (n * 50_000) for n in range(1, 5)]

    def write_and_read(content):
        memo.remember("key", content)
        return memo.recall("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 10)) <= set(contents)
