"""What is drawn and where, and that the kernel and its CPU reference agree on it."""

import numpy as np
import pytest

from tests.support.scenes import (
    HEIGHT,
    LINE,
    SIZE,
    WIDTH,
    ZONE,
    busy_result,
    device_of,
    extent,
    grey,
    luma,
    marked,
    mask_of,
    noise,
    nv12_picture,
    objects,
    only,
    painted,
    posed,
    result,
    scene_of,
)
from tests.unit.models.test_preprocess import with_pitch
from videoinfer.overlay.painter import Painter
from videoinfer.overlay.regions import Regions
from videoinfer.overlay.scene import LineOrZone
from videoinfer.results import Mask, join_objects

# In levels. Blending is in integers, but the edge of a stroke can round the other way.
TOLERANCE = 1
KINDS = {
    "boxes": True,
    "labels": True,
    "trail_seconds": 1.0,
    "masks": True,
    "skeletons": True,
    "zones": True,
    "pixelate": ("face", "person"),
}
on_gpus = pytest.mark.parametrize("stream", ["emulated", "gpu"], indirect=True)


@pytest.fixture
def paint(stream):
    return lambda *arguments, **more: painted(*arguments, **more, device=device_of(stream))


def covering(scene):
    """With just its objects' boxes as the regions to pixelate."""
    boxes = (scene.objects.xyxy.astype(float) / np.tile(scene.size, 2)).clip(0, 1).tolist()
    scene.pixelated = Regions(list(zip(scene.objects.labels, boxes, strict=True)))
    return scene


def assert_matches_cpu(stream, scene, size=SIZE):
    picture = nv12_picture(noise())
    found = Painter(stream.device).paint(with_pitch(picture, stream.device), scene, size)
    np.testing.assert_allclose(found.astype(int), painted(scene, picture, size), atol=TOLERANCE)
    assert (found != painted(only(), picture, size)).sum() > 100


@on_gpus
@pytest.mark.parametrize("kind", [*KINDS, "all"])
def test_the_kernel_agrees_with_the_cpu(stream, kind):
    options = KINDS if kind == "all" else {kind: KINDS[kind]}
    scene = covering(only(*map(busy_result, range(8)), lines_and_zones=[ZONE, LINE], **options))
    assert_matches_cpu(stream, scene)
    assert_matches_cpu(stream, scene, (300, 60))


@on_gpus
def test_thousands_of_objects_are_painted_in_order(stream):
    corners = np.random.default_rng(0).uniform(-20, SIZE, (3000, 2))
    found = objects(np.hstack([corners, corners + 15]), tracker_id=range(3000))
    assert_matches_cpu(stream, only(result(found), boxes=True))


def test_a_box_is_a_sharp_frame_of_its_colour(paint):
    canvas = paint(only(result(objects([20, 30, 100, 80])), boxes=True))
    assert extent(marked(canvas)) == (20, 30, 100, 80)
    assert not marked(canvas)[32:78, 22:98].any()
    # #3ddc97 in BT.709.
    assert (canvas[30:32, 22:98] == 172).all() and (canvas[32:78, 98:100] == 172).all()
    assert canvas[HEIGHT + 15, 50:52].tolist() == [114, 61]


def test_boxes_are_cut_off_at_the_edge_and_nonsense_is_left_out(paint):
    nonsense = [[np.nan, 0, 9, 9], [0, 0, np.inf, 9], [300, 10, 400, 50], [50, 50, 40, 40]]
    found = paint(scene_of(result(objects([[-1e30, 60, 50, 500], *nonsense]))))
    np.testing.assert_array_equal(found, paint(scene_of(result(objects([0, 60, 50, HEIGHT])))))


@pytest.mark.parametrize("share", [0.02, 0.5, 1])
def test_a_mask_tints_exactly_its_pixels(paint, share):
    pixels = np.random.default_rng(0).random((HEIGHT, WIDTH)) < share
    pixels[:, :33] = False
    scene = only(result(objects([0, 0, 9, 9], masks=np.array([mask_of(pixels)]))), masks=True)
    np.testing.assert_array_equal(marked(paint(scene)), pixels)
    doubled = paint(scene, size=(2 * WIDTH, 2 * HEIGHT))
    np.testing.assert_array_equal(marked(doubled), pixels.repeat(2, axis=0).repeat(2, axis=1))


@pytest.mark.parametrize("toggles", [[], [130, 700], [23_000], [121, 125, 611, 617]])
def test_runs_may_cross_columns_or_never_end(paint, toggles):
    mask = Mask(np.array(toggles, np.int32), (HEIGHT, WIDTH))
    scene = only(result(objects([0, 0, 9, 9], masks=np.array([mask]))), masks=True)
    np.testing.assert_array_equal(marked(paint(scene)), mask.to_array())


def test_semantic_classes_have_their_own_colours_and_the_background_none(paint):
    classes = np.arange(WIDTH)[None].repeat(HEIGHT, axis=0) // 70
    masks = {name: mask_of(classes == i) for i, name in enumerate(["background", "road", "sky"])}
    canvas = paint(only(result(segmentation={"s": {"masks": masks}}), masks=True))
    np.testing.assert_array_equal(marked(canvas), classes > 0)
    assert canvas[-1, 100] != canvas[-1, 180]


def test_skeletons_join_the_keypoints_that_are_sure(paint):
    box = [40, 5, 160, 115]
    keypoints = posed([box])

    def has_bone(first, second, *others):
        scene = only(
            result(join_objects([objects(box, keypoints=keypoints), *others])), skeletons=True
        )
        x, y = posed([box])[0, [first, second], :2].mean(axis=0).astype(int)
        return marked(paint(scene))[y, x]

    assert has_bone(5, 6) and has_bone(13, 15) and has_bone(7, 9) and not has_bone(15, 16)
    assert has_bone(5, 6, objects(box, keypoints=np.zeros((1, 21, 3), np.float32)))
    keypoints[0, 15, 2], keypoints[0, 9, :2], keypoints[0, 10, 0] = 0.2, np.nan, 1e30
    assert has_bone(5, 6) and not has_bone(13, 15) and not has_bone(7, 9)
    assert not has_bone(15, 15)
    # Any other number of keypoints is drawn as dots.
    keypoints = keypoints[:, :8]
    assert has_bone(5, 5) and not has_bone(5, 6)
    assert not has_bone(5, 6, objects(box, keypoints=np.zeros((1, 17, 3), np.float32)))


def test_a_trail_reaches_back_for_its_seconds(paint):
    walk = [result(objects([8 * i, 20, 8 * i + 20, 60], tracker_id=[4]), i) for i in range(20)]
    x0, y0, x1, y1 = extent(marked(paint(only(*walk, trail_seconds=0.55))))
    assert (x0, x1) == pytest.approx((162 - 5 * 8, 162), abs=2) and 58 <= y0 < y1 <= 62
    gone = result(objects([0, 0, 9, 9], tracker_id=[5]), 20)
    assert not marked(paint(only(*walk, gone, trail_seconds=0.55))).any()


def test_equal_ids_from_two_models_are_two_tracks(paint):
    def pair(frame):
        boxes = {"detector": [frame * 9, 0, 40, 20], "other": [frame * 9, 90, 40, 100]}
        parts = [objects(box, model=model, tracker_id=[1]) for model, box in boxes.items()]
        return result(join_objects(parts), frame)

    drawn = marked(paint(only(pair(0), pair(1), pair(2), trail_seconds=1)))
    assert drawn[20].any() and drawn[100].any() and not drawn[25:95].any()


def test_a_zone_is_tinted_inside_its_outline(paint):
    drawn = marked(paint(only(result(), lines_and_zones=[ZONE], zones=True)))
    assert drawn[60, 40] and drawn[95, 85]
    # In its notch, and beside it.
    assert not drawn[60, 90] and not drawn[:, 130:].any()


@pytest.mark.parametrize("rightwards", [True, False])
def test_the_arrow_points_to_the_side_that_counts_as_in(paint, rightwards):
    points = ((0.1, 0.5), (0.9, 0.5))[:: 1 if rightwards else -1]
    drawn = marked(
        paint(
            only(result(), lines_and_zones=[LineOrZone("line", "gate", points, (3, 1))], zones=True)
        )
    )
    arrow, label = (drawn[64:], drawn[:56])[:: 1 if rightwards else -1]
    assert 0 < arrow.any(axis=0).sum() < 20 and label.any(axis=0).sum() > 60


def test_counts_are_shown():
    def shown(kind, *counts):
        item = LineOrZone(kind, "long " * 20, ((0.1, 0.1), (0.9, 0.2), (0.5, 0.9)), counts)
        return painted(
            only(result(), lines_and_zones=[item], zones=True), grey((600, 120))
        ).tobytes()

    assert len({shown("zone", 1), shown("zone", 2)}) == 2
    assert len({shown("line", 1, 2), shown("line", 2, 1), shown("line", 1, 3)}) == 3


@pytest.mark.parametrize(("side", "cells"), [(6, 1), (24, 3), (100, 8)])
def test_pixelation_leaves_few_cells_whatever_the_size(paint, side, cells):
    found = objects([[10.5, 11, 9.5 + side, 9 + side], [150, 0, 190, 40]], label=["face", "car"])
    canvas = paint(covering(only(result(found), pixelate=("face",))), noise())
    assert extent(luma(canvas != noise())) == (10, 10, 10 + side, 10 + side)
    window = canvas[10 : 10 + side, 10 : 10 + side]
    chroma = canvas[HEIGHT + 5 :][: side // 2, 10 : 10 + side]
    for plane in (window, chroma[:, ::2], chroma[:, 1::2]):
        assert np.unique(plane, axis=0).shape[0] == np.unique(plane, axis=1).shape[1] == cells
    # Averages, and not single pixels of the picture.
    assert window.std() < noise().std() / 2


def test_pixelation_lies_under_all_else(paint):
    found = result(objects([[20, 40, 120, 110], [60, 60, 160, 100]], label="face"))
    hidden = paint(covering(only(found, pixelate=("face",))), noise())
    both = paint(covering(scene_of(found, pixelate=("face",))), noise())
    np.testing.assert_array_equal(both, paint(scene_of(found), hidden))
