"""Labels, fonts and the atlas."""

import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.scenes import (
    HEIGHT,
    SIZE,
    WIDTH,
    device_of,
    extent,
    grey,
    luma,
    marked,
    nv12_picture,
    objects,
    only,
    painted,
    result,
)
from videoinfer.errors import SettingsError
from videoinfer.overlay import text as overlay_text
from videoinfer.overlay.painter import Painter
from videoinfer.overlay.regions import Regions
from videoinfer.overlay.text import Atlas, check_font, current_atlas, printable

BOX = [20, 60, 60, 100]


def bar_font(heights):
    """A TrueType file in which each character is a bar of its height, in thousandths of an em."""

    def words(*numbers):
        return struct.pack(f">{len(numbers)}H", *(number & 0xFFFF for number in numbers))

    codes, count = sorted(map(ord, heights)), len(heights) + 1
    bars = [
        words(1, 100, 0, 900, top, 3, 0, 0x101, 0x101, 100, 0, 800, 0, 0, top, 0, -top, 0)
        for top in [50, *(heights[chr(code)] for code in codes)]
    ]
    groups = [word for glyph, code in enumerate(codes, 1) for word in (0, code, 0, code, 0, glyph)]
    tables = {
        b"cmap": words(
            0, 1, 3, 10, 0, 12, 12, 0, 0, 16 + 2 * len(groups), 0, 0, 0, len(codes), *groups
        ),
        b"glyf": b"".join(bars),
        b"head": words(1, 0, 1, 0, 0, 0, 0x5F0F, 0x3CF5, 0, 1000, *[0] * 10, 1000, 1000, *[0] * 6),
        b"hhea": words(1, 0, 800, -200, 0, 1000, *[0] * 11, count),
        b"hmtx": words(1000, 100) * count,
        b"loca": words(*range(0, 18 * count + 1, 18)),
        b"maxp": words(1, 0, count, 4, 1, 0, 0, 2, *[0] * 8),
    }
    directory, offset = words(1, 0, len(tables), 0, 0, 0), 12 + 16 * len(tables)
    for tag, table in tables.items():
        directory += tag + words(0, 0, 0, offset, 0, len(table))
        offset += len(table)
    return directory + b"".join(tables.values())


@pytest.fixture
def font(tmp_path):
    (tmp_path / "bars.ttf").write_bytes(bar_font({"é": 300, "猫": 700}))
    return str(tmp_path / "bars.ttf")


@pytest.fixture
def small_atlas(monkeypatch):
    monkeypatch.setattr(overlay_text, "ATLAS_BYTES", 40 * 256)
    monkeypatch.setattr(overlay_text, "_atlas", Atlas())


def labelled(label, box=BOX, font=None, **fields):
    return only(result(objects(box, label=label, **fields)), labels=True, font=font)


def test_a_label_has_class_track_score_and_attributes():
    def answers(answer):
        return {"attributes": {"a": np.array([answer]), "b": np.array([{"embedding": [1]}])}}

    unsure = result(objects(BOX))
    unsure.objects.confidence[:] = 0.4
    scenes = [
        labelled("person"),
        labelled("car"),
        labelled("person", tracker_id=[0]),
        only(unsure, labels=True),
        labelled("person", **answers({"label": "red"})),
        labelled("person", **answers({"text": "AB 12"})),
    ]
    assert len({painted(scene).tobytes() for scene in scenes}) == len(scenes)
    plain = labelled("person", tracker_id=[-1], **answers(None))
    np.testing.assert_array_equal(painted(plain), painted(scenes[0]))


@pytest.mark.parametrize(
    ("label", "right", "is_told"),
    [("plate", 0.01, False), ("sign", 1, False), ("sign", 0.01, True)],
)
def test_a_pixelated_object_does_not_tell_its_attributes(label, right, is_told):
    def drawn(**fields):
        scene = only(result(objects(BOX, label=label, **fields)), labels=True, pixelate=("plate",))
        scene.pixelated = Regions([("plate", (0, 0, right, 1))])
        return painted(scene)

    assert (drawn(attributes={"a": np.array([{"text": "AB 12"}])}) != drawn()).any() == is_told


@pytest.mark.parametrize("owner", ["object", "frame"])
@pytest.mark.parametrize(("key", "is_told"), [("text", False), ("label", True)])
def test_text_that_may_have_been_read_under_a_mosaic_is_not_told(owner, key, is_told):
    def drawn(answer):
        found = result(objects(BOX, label="sign"), attributes={"a": answer} if answer else {})
        if owner == "object":
            found = result(objects(BOX, label="sign", attributes={"a": np.array([answer])}))
        scene = only(result(), labels=True, pixelate=("plate",))
        scene.restore(only(found, labels=True, pixelate=("plate",)).to_data())
        # Over the left half of the box.
        scene.pixelated = Regions([("plate", (0, 0, (BOX[0] + BOX[2]) / 2 / found.width, 1))])
        return painted(scene)

    assert (drawn({key: "AB 12"}) != drawn(None)).any() == is_told


def test_text_stands_out_from_every_plate():
    scenes = [labelled("person", tracker_id=[track]) for track in range(10)]
    scenes.append(only(result(attributes={"sky": {"label": "blue"}}), labels=True))
    for scene in scenes:
        x0, y0, x1, y1 = extent(marked(canvas := painted(scene)))
        plate = canvas[y0 + 1 : y1 - 1, x0 + 1 : x1 - 1].astype(int)
        assert np.abs(plate - plate[0, 0]).max() > 120


@pytest.mark.parametrize("box", [[-9, -9, 30, 30], [190, 0, 230, 9], [195, 118, 200, 120]])
def test_labels_stay_whole_at_the_edges(box):
    def cut_out(canvas):
        x0, y0, x1, y1 = extent(marked(canvas))
        return canvas[y0:y1, x0:x1]

    whole = cut_out(painted(labelled("person")))
    np.testing.assert_array_equal(cut_out(painted(labelled("person", box))), whole)


def test_a_label_wider_than_the_picture_is_shortened():
    canvas = painted(labelled("W" * 5000), size=(2 * WIDTH, HEIGHT))
    x0, _, x1, _ = extent(luma(canvas) > 128)
    assert WIDTH // 2 <= x0 < x1 <= WIDTH * 3 // 2 and x1 - x0 > WIDTH - 20


def test_a_frame_smaller_than_its_label(stream):
    scene = labelled("person", [0, 0, WIDTH, HEIGHT])
    assert marked(painted(scene, grey((2, 2)), device=device_of(stream))).all()


def test_text_grows_with_the_frame():
    def height(size):
        _, y0, _, y1 = extent(marked(painted(labelled("person"), grey(size))))
        return y1 - y0

    assert height((1920, 1080)) == pytest.approx(1.5 * height((1280, 720)), abs=2)
    assert height(SIZE) >= 14


def test_text_is_made_printable():
    assert printable("e\u0301\n\tb\0\x1b\u202ec\ud800") == "é bc"
    assert printable("a" * 61) == "a" * 59 + "…"


def test_the_named_font_gives_accents_and_cjk(font, caplog):
    check_font(font)
    atlas = Atlas()
    assert atlas.glyph(font, 20, "猫").corners == (2, -14, 18, 0)
    assert atlas.glyph(font, 20, "é").corners == (2, -6, 18, 0)
    # What it lacks comes from the built-in font.
    assert atlas.glyph(font, 20, "a").corners == atlas.glyph(None, 20, "a").corners
    assert not caplog.records
    joined = painted(labelled("é猫", font=font))
    np.testing.assert_array_equal(painted(labelled("e\u0301猫", font=font)), joined)
    assert (painted(labelled("猫é", font=font)) != joined).any()


def test_missing_characters_lose_their_accent_or_become_boxes_with_one_warning(font, caplog):
    def drawn(text):
        return painted(labelled(text, font=font)).tobytes()

    assert drawn("Ångström") == drawn("Angstrom")
    assert drawn("犬") == drawn("鳥") != drawn(" ")
    [record] = caplog.records
    assert f"{font} lacks characters" in record.getMessage()


def test_an_installed_font_gives_what_the_built_in_one_lacks(tmp_path, monkeypatch, caplog):
    (tmp_path / "fonts").mkdir()
    (tmp_path / "fonts/bars.ttf").write_bytes(bar_font({"猫": 700}))
    monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path))
    monkeypatch.setattr(overlay_text, "_SYSTEM_FONTS", ["absent.ttf", "bars.ttf"])
    assert Atlas().glyph(None, 20, "猫").corners == (2, -14, 18, 0)
    assert not caplog.records


def test_a_bad_font_is_refused_with_its_cause(tmp_path):
    (tmp_path / "text.ttf").write_text("not a font")
    causes = {"absent.ttf": "No such file", "": "is not a file", "text.ttf": "not a scalable TTF"}
    for name, cause in causes.items():
        with pytest.raises(SettingsError, match=cause):
            check_font(tmp_path / name)


def test_new_glyphs_reach_the_device_and_a_full_atlas_is_replaced(stream, small_atlas):
    device, first = device_of(stream), weakref.ref(current_atlas())
    painter, picture = Painter(device), device.adopt(nv12_picture(grey()))
    texts = ["abc", "abcdef", "ghijklmnopqr", "ABCDEFGH", "abc"]
    found = [painter.paint(picture, labelled(text), SIZE).copy() for text in texts]
    gc.collect()
    assert first() is None
    np.testing.assert_array_equal(found, [painted(labelled(text)) for text in texts])


def test_glyphs_beyond_the_room_of_an_atlas_are_blank(small_atlas):
    atlas = Atlas()
    widths = [atlas.glyph(None, size, "M").corners[2] for size in range(40, 60)]
    assert widths[0] > 0 == widths[-1] and atlas.used <= len(atlas.coverage)


def test_threads_share_an_atlas():
    def pixels(atlas, key):
        glyph = atlas.glyph(None, *key)
        x0, y0, x1, y1 = glyph.corners
        return atlas.coverage[glyph.start :][: (x1 - x0) * (y1 - y0)].tobytes()

    shared, alone = Atlas(), Atlas()
    keys = [(size, letter) for size in (17, 31) for letter in "abcdefghijklmnop" for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pixels, [shared] * len(keys), keys)) == [
            pixels(alone, k) for k in keys
        ]
    assert shared.used == alone.used
