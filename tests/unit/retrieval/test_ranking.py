"""With made-up vectors, which put entries where real models were seen to put them."""

import numpy as np
import pytest
from msgspec.structs import replace

import videoinfer as vi
from tests.support import words

RED, GREEN, ANY_TEXT, PICTURE = 0, 1, 6, 5


def vector(logits):
    """One of the tiny model's, with these logits along the directions of its texts."""
    result = np.zeros(words.LENGTH)
    for direction, logit in logits.items():
        share = 0.85 if direction == ANY_TEXT else 0.15
        result[direction] = logit / words.LOGIT_SCALE / share**0.5
    result[PICTURE] = (1 - result @ result) ** 0.5
    return result


def tracks(hits):
    return [hit.track_id for hit in hits]


def test_blurs_that_lie_near_every_text_neither_match_nor_crowd_out_a_match(add, tmp_path):
    for track_id in range(120):
        add(track_id, vector({ANY_TEXT: 15, RED: 1}))
    add(500, vector({RED: 9}))
    with vi.Searcher(tmp_path) as searcher:
        assert tracks(searcher.search("red")) == [500]
        assert searcher.search("green") == []


def test_a_poor_view_needs_more_evidence_and_poor_views_hide_no_good_one(add, tmp_path):
    for track_id in range(120):
        add(track_id, vector({RED: 7}), quality=0.001)
    add(500, vector({RED: 6}), quality=0.9)
    add(501, vector({RED: 14}), quality=0.001)
    assert tracks(vi.search(tmp_path, "red")) == [501, 500]


def test_among_many_entries_a_doubtful_match_needs_a_filter(add, tmp_path, monkeypatch):
    monkeypatch.setattr("videoinfer.retrieval.words._FEW_ENTRIES", 1)
    for track_id in range(30):
        add(track_id, "green")
    add(50, vector({RED: 5.3}), source="b.mp4", quality=1.0), add(51, "red")
    with vi.Searcher(tmp_path) as searcher:
        assert tracks(searcher.search("red")) == [51]
        assert tracks(searcher.search("red", source="b.mp4")) == [50]


def test_words_do_not_match_what_a_generic_description_fits_far_better(add, tmp_path, monkeypatch):
    generic = ["a thing"] * 50 + ["green"]
    monkeypatch.setattr("videoinfer.retrieval.words._GENERIC", generic)
    add(0, vector({RED: 9, GREEN: 16})), add(1, vector({RED: 9, GREEN: 10}))
    assert tracks(vi.search(tmp_path, "red")) == [1]


def test_the_name_of_a_class_also_finds_its_doubtful_views(add, tmp_path):
    add(0, vector({RED: 4.5}), label="rectangle"), add(1, vector({RED: 4.5}))
    add(2, vector({GREEN: 9}), label="rectangle")
    with vi.Searcher(tmp_path) as searcher:
        assert (
            tracks(searcher.search("Rectangles")) == tracks(searcher.search("a rectangle")) == [0]
        )
        assert searcher.search("red") == []


@pytest.mark.parametrize("spread", [0.2, 1.0], ids=["strangers near", "strangers far"])
def test_appearances_are_the_sure_ones_in_order_of_time(add, tmp_path, painters, spread):
    model = replace(painters["wordless"][0], length=64), {}
    random = np.random.default_rng(0)
    common, anna, *others = random.normal(size=(12, 64))

    def see(track_id, look, source, start, **fields):
        noisy = common + spread * (look + 0.4 * random.normal(size=64))
        when = {"start": start, "end": start + 5, "clock": 2e9}
        return add(track_id, noisy, model, source=source, **when, **fields)

    first = see(0, anna, "hall", 50)
    see(1, anna, "yard", 10), see(2, anna, "hall", 90)
    for track_id, look in enumerate(others, 10):
        see(track_id, look, "yard", 2 * track_id - 12)
    # Two at once, of whom either may be she. Then a blur, and something of another class.
    see(3, anna, "gate", 70), see(4, anna, "gate", 72)
    see(5, anna, "lobby", 0, quality=0.01), see(6, anna, "lobby", 20, label="statue")
    with vi.Searcher(tmp_path) as searcher:
        assert tracks(searcher.appearances(first)) == [1, 0, 2]
        with pytest.raises(vi.SettingsError, match="no entry"):
            searcher.appearances("unknown")


@pytest.mark.parametrize(("quality", "expected"), [(0.15, [0]), (0.8, [0, 1, 2])])
def test_only_good_views_are_one_object_for_being_unlike_another_class(
    add, tmp_path, quality, expected
):
    """As at a door, where people come one at a time. Small views of strangers are this near."""
    for track_id in range(3):
        look = np.eye(words.LENGTH)[PICTURE] + 0.2 * np.eye(words.LENGTH)[track_id]
        last = add(2 - track_id, look, source=f"{2 - track_id}.mp4", quality=quality)
    add(9, vector({ANY_TEXT: 90}), label="dog")
    with vi.Searcher(tmp_path) as searcher:
        assert tracks(searcher.appearances(last)) == expected
