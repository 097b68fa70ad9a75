"""Files that are slow to make are made once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from videoinfer.util.cache import cached_file


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path))


def test_one_makes_a_file_while_others_wait_or_give_up():
    is_making, is_awaited = threading.Event(), threading.Event()

    def slowly():
        is_making.set()
        assert is_awaited.wait(20)
        return b"first"

    def give_up():
        raise InterruptedWait

    with ThreadPoolExecutor(1) as pool:
        pool.submit(cached_file, "kind", "name", 1, slowly)
        assert is_making.wait(20)
        assert cached_file("kind", "name", 2, lambda: b"other").read_bytes() == b"other"
        with pytest.raises(InterruptedWait):
            cached_file("kind", "name", 1, lambda: b"second", give_up)
        path = cached_file("kind", "name", 1, lambda: b"third", is_awaited.set)
    assert path.read_bytes() == b"first"


class InterruptedWait(Exception):
    pass


def test_a_file_is_made_even_where_no_lock_can_be_had(tmp_path):
    (tmp_path / "locks").write_text("a file in the folder's place")
    assert cached_file("kind", "name", 1, lambda: b"made").read_bytes() == b"made"
