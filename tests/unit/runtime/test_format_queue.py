"""Like files are read in runs, and no file waits for ever or holds up the end for it."""

import os
import random
from collections import Counter

import pytest

from videoinfer.runtime import format_queue
from videoinfer.runtime.format_queue import FormatQueue


@pytest.fixture
def queue_of(tmp_path, monkeypatch):
    """Its files are their places in `formats`. `sniffed` has the paths that have been read."""

    def make(formats, sizes=()):
        queue = FormatQueue()
        queue.sniffed = []
        for number in range(len(formats)):
            queue.add(number, tmp_path / str(number))
        for number, size in enumerate(sizes):
            (tmp_path / str(number)).touch()
            os.truncate(tmp_path / str(number), size)

        def sniff(path):
            queue.sniffed.append(path)
            return formats[int(path.name)]

        monkeypatch.setattr(format_queue, "sniff_format", sniff)
        return queue

    return make


def read(queue, formats, places):
    """The order of the files, and how many found no idle decoder of their format."""
    order, reading, idle, openings, chance = [], [], Counter(), 0, random.Random(0)
    while queue or reading:
        while len(reading) < places and (file := queue.take()) is not None:
            order.append(file)
            reading.append(file)
            openings += not idle[formats[file]]
            idle -= Counter([formats[file]])
        queue.look_ahead(60)
        queue.finish(file := reading.pop(chance.randrange(len(reading))))
        # Few are kept, as on a small GPU.
        idle = Counter([formats[file], *idle.elements()][:4])
    return order, openings


@pytest.mark.parametrize("kinds", [3, 24, 60])
def test_a_shuffled_folder_opens_few_decoders(queue_of, kinds):
    formats = [f"format {number % kinds}" for number in range(600)]
    random.Random(kinds).shuffle(formats)
    order, openings = read(queue_of(formats), formats, 16)
    assert sorted(order) == list(range(600)) and order[:16] == list(range(16))
    assert openings <= 40 + 1.5 * kinds


def test_nothing_is_sniffed_before_the_first_files_and_never_all(queue_of):
    queue = queue_of(["a", "b"] * 5000)
    assert [queue.take(), queue.take(), queue.sniffed] == [0, 1, []]
    queue.look_ahead(60)
    assert len(queue.sniffed) == 2 + format_queue._WINDOW


def test_a_rare_format_is_overtaken_only_so_often(queue_of):
    formats = ["a", "rare", *["a"] * 3000]
    assert read(queue_of(formats), formats, 1)[0].index(1) == 1 + 2 * format_queue._WINDOW


def test_a_long_file_is_not_overtaken_by_much_shorter_ones(queue_of):
    formats, sizes = "abababab", [2**30] * 3 + [2**26] + [2**20] * 4
    assert read(queue_of(formats, sizes), formats, 1)[0] == [0, 2, 1, 3, 5, 7, 4, 6]


def test_files_of_one_format_or_of_none_keep_their_order(queue_of):
    for formats in (["a"] * 50, [None] * 50):
        assert read(queue_of(formats), formats, 4)[0] == list(range(50))


def test_a_file_that_is_put_first_comes_next(queue_of):
    queue = queue_of("aaa")
    queue.look_ahead(60)
    queue.finish(queue.take())
    queue.add_first("track")
    assert [queue.take() for _ in range(4)] == ["track", 1, 2, None]


def test_a_short_run_of_small_files_waits_for_the_decoders_that_it_has(queue_of):
    queue = queue_of("aaaaa")
    queue.look_ahead(60)
    assert [queue.take(min_run=1) for _ in range(4)] == [0, 1, 2, None]
    queue.finish(0)
    assert [queue.take(min_run=1), queue.take(min_run=1), queue.take()] == [3, None, 4]


@pytest.mark.parametrize(("formats", "size"), [("aaa", 2**30), ([None] * 3, 1), ("abc", 1)])
def test_no_file_waits_that_is_large_or_has_no_decoder_to_wait_for(queue_of, formats, size):
    queue = queue_of(formats, [size] * 3)
    queue.look_ahead(60)
    assert [queue.take(min_run=8) for _ in formats] == [0, 1, 2]
