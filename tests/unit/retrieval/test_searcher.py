import io
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import videoinfer as vi
from tests.support import networks, words
from videoinfer.retrieval.pictures import read_picture
from videoinfer.sinks.timezone import store_timezone

from .conftest import painted

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()


def tracks(hits):
    return [hit.track_id for hit in hits]


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_words_find_what_they_describe_and_nothing_else(add, tmp_path):
    for track_id, paint in enumerate(["red", "green", "blue"]):
        add(track_id, paint)
    with vi.Searcher(tmp_path) as searcher:
        [hit] = searcher.search("a green thing")
        assert (hit.track_id, hit.source, hit.model) == (1, "a.mp4", "words")
        assert 0.5 < hit.score <= 1 and Path(hit.thumbnail).is_file()
        assert searcher.search("  A GREEN thing. ") == [hit]
        assert searcher.search("an elephant") == []
        add(3, "green")
        assert sorted(tracks(searcher.search("green"))) == [1, 3]


def test_a_picture_in_any_form_or_a_hit_finds_its_like(add, tmp_path):
    ids = [add(track_id, paint) for track_id, paint in enumerate(["red", "blue", "red"])]
    blue = Image.fromarray(painted("blue"))
    blue.save(path := tmp_path / "blue.webp")
    with vi.Searcher(tmp_path) as searcher:
        for like in path, str(path), painted("blue"), encoded(blue.convert("CMYK"), "JPEG"):
            [hit] = searcher.search(like=like, top=1)
            assert hit.track_id == 1 and hit.score > 0.99
        assert tracks(searcher.search(like=ids[0])) == [2, 1]
        assert tracks(searcher.search(like=searcher.hit(ids[2]), top=1)) == [0]
        # Another folder's hit, with an id that this one has too.
        foreign = replace(searcher.hit(ids[2]), thumbnail=str(path))
        assert tracks(searcher.search(like=foreign, top=1)) == [1]
        with pytest.raises(vi.SettingsError, match="no entry"):
            searcher.appearances(foreign)


def test_threads_share_a_searcher_from_its_first_query(add, tmp_path):
    add(0, "red"), add(1, "blue")
    queries = [{"text": "red"}, {"like": painted("blue"), "top": 1}] * 8
    with vi.Searcher(tmp_path) as searcher, ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda query: tracks(searcher.search(**query)), queries)
        assert list(found) == [[0], [1]] * 8


def test_a_picture_is_read_as_a_viewer_shows_it():
    shown = np.vstack([painted("red", 8, 4), painted("blue", 8, 4)])
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encoded(Image.fromarray(np.rot90(shown)), "PNG", exif=exif)
    assert np.array_equal(read_picture(turned), shown)
    assert np.array_equal(read_picture(Image.open(io.BytesIO(turned))), shown)
    assert (read_picture(Image.new("RGBA", (4, 4), (9, 0, 0, 0))) == 255).all()
    assert (read_picture(encoded(Image.new("RGBA", (4, 4), (9, 0, 0, 0)), "PNG")) == 255).all()
    assert (read_picture(encoded(Image.new("L", (4, 4), 70), "PNG")) == 70).all()
    assert read_picture(painted("red", 1, 60_000)).shape == (1, 2048, 3)
    thermal = np.tile(np.linspace(7000, 8000, 64).astype(np.uint16), (64, 1))
    assert np.ptp(read_picture(encoded(Image.fromarray(thermal), "PNG"))) > 200


def test_filters_choose_by_source_label_and_either_clock(add, tmp_path):
    store_timezone(tmp_path, "Europe/Berlin")
    add(0, "red", label="car", start=0, end=10)
    add(1, "red", source="b.mp4", start=20, end=30, clock=NOON)
    add(2, "red", source="c.mp4", start=40, end=50, clock=NOON + 86400)
    with vi.Searcher(tmp_path) as searcher:

        def found(**filters):
            return sorted(tracks(searcher.search("red", **filters)))

        assert found(label="Car") == [0]
        assert found(source=["b.mp4", "c.mp4"]) == [1, 2]
        assert found(start=5, end="25") == [0, 1]
        assert found(start="2026-03-01T13:00:25", end="2026-03-01 13:01") == [1]
        assert found(start="2026-03-01T13:00:25Z") == found(start=NOON + 31) == [2]
        assert found(start=date(2026, 3, 1), end="2026-03-01") == found(end="20260301") == [1]
        assert found(start="10.5s", end="40 s") == [1, 2]
        assert found(source="a.mp4", start="0:09.5", end="1:00:00") == [0]
        assert found(source="a.mp4", start="0:10.5") == []
        with pytest.raises(vi.SettingsError, match="may be a time of day"):
            found(start="13:00")
        notes = []
        assert found(source="a.mov", note=notes.append) == []
        assert found(source="a.mp4", end="2026-03-01", note=notes.append) == []
        assert "did you mean 'a.mp4'?" in notes[0] and "--clock" in notes[1]


def test_after_a_change_of_model_old_entries_are_found_and_no_track_twice(add, tmp_path):
    add(0, "red"), add(1, "red"), add(1, "red", "newer"), add(2, "red", "newer")
    with vi.Searcher(tmp_path) as searcher:
        for query in {"text": "red"}, {"like": painted("red")}:
            found = {(hit.track_id, hit.model) for hit in searcher.search(**query, top=3)}
            assert found == {(0, "words"), (1, "newer"), (2, "newer")}
        assert sorted(tracks(searcher.search(like=searcher.entry("a.mp4", 0)))) == [1, 2]
        assert sorted(tracks(searcher.search("red", model="words"))) == [0, 1]


def test_a_second_model_for_one_class_ranks_its_likes_and_leaves_words_to_the_first(add, tmp_path):
    ids = [add(track_id, "red", label="person") for track_id in (0, 1, 3)]
    add(2, "blue", label="dog")
    for track_id, paint in {0: "red", 1: "red", 3: "grey"}.items():
        add(track_id, paint, "wordless", label="person")
    with vi.Searcher(tmp_path) as searcher:

        def found(**query):
            return [
                (hit.track_id, hit.model) for hit in searcher.search(**query, note=notes.append)
            ]

        notes = []
        assert found(like=ids[0]) == [(1, "wordless"), (3, "wordless"), (2, "words")]
        assert [model for _, model in found(like=painted("blue"))] == ["words"] * 4
        assert {model for _, model in found(like=painted("red"), label="person")} == {"wordless"}
        assert found(text="blue") == [(2, "words")] and not notes
        add(0, "blue", "wordless", source="b.mp4"), add(4, "blue", "wordless", label="person")
        assert found(text="blue") == [(2, "words")]
        assert notes == ["2 entries were left out: wordless has no text tower"]
        with pytest.raises(vi.SettingsError, match=r"no text tower\. Search by a picture"):
            searcher.search("red", model="wordless")


def test_a_model_must_be_the_one_that_made_the_vectors(add, tmp_path, painters):
    stored, vectors = painters["words"]
    path = tmp_path / "models" / "words.onnx"
    add(0, "red", (replace(stored, file=str(path)), vectors))
    for query in {"text": "red"}, {"like": painted("red")}:
        with pytest.raises(vi.SettingsError, match=r"no such file\. If it has moved"):
            vi.search(tmp_path, **query)
    assert tracks(vi.search(tmp_path, "red", model=stored.file)) == [0]
    words.write_model(path.parent)
    networks.save(words.text_tower(is_another=True), path.with_suffix(".text.onnx"))
    with pytest.raises(vi.SettingsError, match="are not of one model"):
        vi.search(tmp_path, "red")
    path.with_suffix(".json").write_text('{"channels": "bgr"}')
    for query in {"text": "red"}, {"like": painted("red")}:
        with pytest.raises(vi.SettingsError, match="other weights or settings"):
            vi.search(tmp_path, **query)
    shutil.rmtree(path.parent)
    add(1, "red", "newer")
    notes = []
    assert tracks(vi.search(tmp_path, "red", note=notes.append)) == [1]
    assert "left out" in notes[0] and str(path) in notes[0]
    renamed = words.write_model(tmp_path / "moved", "renamed")
    assert tracks(vi.search(tmp_path, "red", model=renamed)) == [0]


def test_an_event_finds_the_entry_of_its_time(add, tmp_path):
    first, second = (add(7, "red", start=start, end=start + 5, clock=NOON) for start in (0, 900))
    add(7, "red", start=30)
    with vi.Searcher(tmp_path) as searcher:
        assert searcher.entry("a.mp4", 7, NOON + 2).id == first
        assert searcher.entry("a.mp4", 7, NOON + 910).id == second
        assert searcher.entry("a.mp4", 7, NOON + 500) is searcher.entry("a.mp4", 8) is None


def png_of_size(width, height):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({}, "give one of them"),
        ({"text": "red", "like": b""}, "give one of them"),
        ({"text": " ?"}, "has no words"),
        ({"text": "red " * 100}, "too long"),
        ({"text": "red", "top": 0}, "top must be"),
        ({"text": "red", "start": "yesterday"}, "start cannot be"),
        ({"text": "red", "start": 1000 * NOON}, "start cannot be"),
        ({"text": "red", "end": float("nan")}, "end cannot be"),
        ({"text": "red", "start": 9, "end": 3}, "is after end"),
        ({"text": "red", "label": 3}, "label must be a name"),
        ({"text": "red", "model": "clip"}, "no model 'clip'. It has words"),
        ({"like": "missing.jpg"}, "missing.jpg: cannot read it"),
        ({"like": b"text"}, "JPEG, PNG or WebP"),
        ({"like": png_of_size(9, 9)}, "damaged"),
        ({"like": png_of_size(9000, 9000)}, "at most 50,000,000 pixels"),
        ({"like": np.zeros((4, 4))}, "uint8"),
    ],
)
def test_a_wrong_query_says_what_is_wrong(add, tmp_path, query, message):
    add(0, "red")
    with pytest.raises(vi.SettingsError, match=message):
        vi.search(tmp_path, **query)


def test_a_folder_without_an_index_says_how_to_make_one(tmp_path):
    with pytest.raises(vi.SettingsError, match="--index"):
        vi.search(tmp_path, "red")
    assert not list(tmp_path.iterdir())
