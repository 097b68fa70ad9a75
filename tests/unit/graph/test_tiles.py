"""One whole object from its parts in several tiles."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from tests.support.clips import COLOURS
from tests.support.running import run_graph
from videoinfer.graph.ops.base import Roi
from videoinfer.graph.ops.tiles import TilesOptions, merge_tiles
from videoinfer.results import join_objects, mask_from_window, plain_objects
from videoinfer.util.boxes import shared_areas

# The default tiles share x 569-711 and y 320-400.
WIDTH, HEIGHT = 1280, 720
NAMES = np.array(["a", "b"], object)


def regions(**options):
    frame = SimpleNamespace(width=WIDTH, height=HEIGHT)
    return Roi(tiles=TilesOptions(**options).split).regions(frame).astype("f4")


def objects_of(rows):
    return plain_objects(np.reshape(rows, (-1, 6)), NAMES, "model")


def seen_in(tile, boxes):
    """What a perfect detector finds."""
    clipped = np.clip(boxes, np.tile(tile[:2], 2), np.tile(tile[2:], 2))
    return objects_of([[*box, 0.9, 0] for box in clipped if (box[2:] > box[:2]).all()])


def merged(parts, tiles, frames=None):
    frames = np.zeros(len(tiles), int) if frames is None else frames
    counts = np.array([len(part) for part in parts])
    return merge_tiles(join_objects(parts), counts, tiles, frames, 0.45)


def whole_boxes(boxes, **options):
    tiles = regions(**options)
    objects, _ = merged([seen_in(tile, boxes) for tile in tiles], tiles)
    return sorted(objects.xyxy.tolist())


def test_default_tiles_give_one_whole_box(each_device, shapes_model, tmp_path):
    boxes = {
        "small on a seam": (610, 100, 670, 180),
        "small on the corner": (610, 335, 670, 385),
        "half in": (480, 100, 660, 200),
        "wide": (520, 100, 760, 220),
        "tall": (200, 270, 260, 450),
        "on the corner": (520, 270, 760, 450),
        "larger than a tile": (100, 60, 1200, 680),
    }
    for name, (x0, y0, x1, y1) in boxes.items():
        picture = np.full((HEIGHT, WIDTH, 3), 110, np.uint8)
        picture[y0:y1, x0:x1] = COLOURS["rectangle"][::-1]
        cv2.imwrite(tmp_path / f"{name}.png", picture)
    results, _ = run_graph(lambda s: s.tiles().infer(shapes_model), tmp_path, **each_device)
    assert len(results) == len(boxes)
    for result in results:
        expected = np.array([boxes[result.source.removesuffix(".png")]])
        np.testing.assert_allclose(result.objects.xyxy, expected, atol=4, strict=False)
        assert len(result.objects) == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"whole": True}, {"columns": 5, "rows": 4}, {"overlap": 0.7}, {"overlap": 0.05}],
    ids=str,
)
def test_objects_of_any_size_come_out_once_and_whole(options):
    for seed in range(60):
        random, boxes = np.random.default_rng(seed), np.zeros((0, 4))
        for _ in range(40):
            corner = random.integers([WIDTH - 4, HEIGHT - 4])
            far = corner + random.integers(4, random.choice([12, 100, 900]), 2)
            box = np.concatenate([corner, np.minimum(far, [WIDTH, HEIGHT])])
            if not shared_areas(box, boxes).any():
                boxes = np.vstack([boxes, box])
        assert whole_boxes(boxes, **options) == sorted(boxes.tolist()), f"seed {seed}"


@pytest.mark.parametrize(
    "boxes",
    [
        [[500, 100, 640, 200], [640, 100, 780, 200]],
        [[500, 100, 660, 200], [620, 100, 780, 200]],
        [[500, 100, 780, 200], [500, 170, 780, 270]],
        [[400, 50, 900, 600], [540, 200, 620, 300]],
        [[400, 50, 900, 600], [540, 280, 740, 440]],
    ],
    ids=["touching", "overlapping", "one above the other", "in front", "in front, on the corner"],
)
def test_neighbours_on_a_seam_stay_two(boxes):
    assert whole_boxes(boxes) == sorted(boxes)


def test_tiles_that_only_touch():
    boxes = [[500, 300, 700, 500], [620, 100, 632, 120], [648, 100, 660, 120]]
    assert whole_boxes(boxes, overlap=0) == boxes


def test_frames_are_merged_apart_and_may_be_empty():
    tiles, box = regions(), [520, 270, 760, 450]
    parts = [seen_in(tile, boxes) for boxes in ([box], np.zeros((0, 4)), [box]) for tile in tiles]
    objects, frames = merged(parts, np.tile(tiles, (3, 1)), np.arange(3).repeat(4))
    assert (objects.xyxy.tolist(), frames.tolist()) == ([box, box], [0, 2])
    assert not merged(parts[4:8], tiles)[0]


def test_a_part_that_is_taken_for_another_class_joins_the_whole():
    left, right = [[500, 100, 680, 200, 0.6, 0]], [[569, 100, 680, 200, 0.5, 1]]
    objects, _ = merged([objects_of(left), objects_of(right)], regions(rows=1))
    assert (objects.xyxy.tolist(), list(objects.labels)) == ([left[0][:4]], ["a"])


def test_a_limb_in_the_next_tile_is_no_object():
    left, right = [[400, 100, 620, 500, 0.6, 0]], [[569, 200, 622, 240, 0.5, 0]]
    objects, _ = merged([objects_of(left), objects_of(right)], regions(rows=1))
    assert objects.xyxy.tolist() == [left[0][:4]]


@pytest.mark.parametrize("scores", [True, False])
def test_masks_and_keypoints_are_put_together(scores):
    pixels = np.zeros((HEIGHT, WIDTH), bool)
    pixels[:, 450:520] = pixels[350:500, 450:900] = True
    points = np.array([[460, 10], [640, 360], [890, 490], [460, 700]])
    tiles, parts = regions(), []
    for x0, y0, x1, y1 in tiles.astype(int):
        window = pixels[y0:y1, x0:x1]
        left, top, width, height = cv2.boundingRect(window.astype("u1"))
        part = objects_of([x0 + left, y0 + top, x0 + left + width, y0 + top + height, 0.9, 0])
        part.masks = np.array([mask_from_window(window, x0, y0, pixels.shape)])
        guesses = points.clip([x0, y0], [x1, y1])
        sureness = np.where((guesses == points).all(axis=1) | (not scores), 1, 0.2)
        part.keypoints = np.column_stack([guesses, sureness])[None].astype("f4")
        parts.append(part)
    objects, _ = merged(parts, tiles)
    assert objects.xyxy.tolist() == [[450, 0, 900, HEIGHT]]
    np.testing.assert_array_equal(objects.masks[0].to_array(), pixels)
    np.testing.assert_array_equal(objects.keypoints[0], np.column_stack([points, np.ones(4)]))
