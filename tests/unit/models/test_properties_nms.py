"""Seeded: NMS and the limit on objects, on every device, against a plain reference."""

from fractions import Fraction

import numpy as np
import pytest

from tests.support.tasks import SIZE, run_task
from videoinfer.util import boxes


def overlap(a, b):
    """Exact, since every corner is a multiple of a half."""
    across, down = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    if not (shared := across * down):
        return 0
    both = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - shared
    return Fraction(shared) / Fraction(both)


def survivors(candidates, iou_limit):
    kept = []
    for row in sorted(candidates, key=lambda row: -row[4]):
        if all(other[5] != row[5] or overlap(other, row) <= iou_limit for other in kept):
            kept.append(row)
    return kept


def random_row(random, anchors, classes):
    """Coarse values, so that boxes repeat, scores tie and overlaps land exactly on the limit."""
    grid = random.choice([1, 8, 16])
    centres = random.integers(-1, np.array(SIZE[::-1]) // grid + 2, (anchors, 2)) * grid
    # Some have no area, and some are inside out.
    sizes = random.integers(-1, 64 // grid + 1, (anchors, 2)) * grid
    steps = random.choice([2, 8, 1024])
    scores = random.integers(steps + 1, size=(anchors, classes)) / steps
    scores *= random.random((anchors, 1)) < random.choice([0, 0.05, 0.5, 1, 1])
    return np.hstack([centres, sizes, scores])


def test_nms_and_the_limit_on_objects(stream, caplog):
    compared = limited = 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        # Around the sizes of a warp and of a block.
        anchors = int(random.choice([12, 31, 33, 128, 255, 256, 257, 600]))
        names = list("abcde"[: random.integers(1, 6)])
        labels = [name for name in names if random.random() < 0.7] or names
        confidence, iou_limit = (
            random.choice([0, 0.25, 0.5]),
            random.choice([0, 0.25, 0.5, 0.75, 1]),
        )
        max_objects = int(random.choice([1, 7, 40, 1000]))
        tables = [random_row(random, anchors, len(names)) for _ in range(random.integers(1, 4))]
        caplog.clear()
        found = run_task(
            stream,
            "detect",
            [np.array([table.T for table in tables], random.choice(["f4", "f2"]), order="C")],
            head="yolov8",
            names=names,
            labels=labels,
            resize="stretch",
            normalized_boxes=False,
            confidence=float(confidence),
            nms_iou=float(iou_limit),
            max_objects=max_objects,
        )
        overflows = False
        for index, table in enumerate(tables):
            centres, sizes, scores = np.split(table, [2, 4], axis=1)
            corners = centres - sizes / 2, centres + sizes / 2
            rows = np.column_stack([*corners, scores.max(axis=1), scores.argmax(axis=1)]).tolist()
            rows = [row for row in rows if row[4] > confidence and names[int(row[5])] in labels]
            kept = survivors(rows, iou_limit)
            overflows |= len(kept) > max_objects
            expected = np.reshape(kept[:max_objects], (-1, 6))
            expected[:, :4] = np.clip(expected[:, :4], 0, SIZE[::-1] * 2) * ([2, 160 / 96] * 2)
            expected = expected[(expected[:, 2:4] > expected[:, :2]).all(axis=1)]
            objects = found[index : index + 1].objects
            actual = np.column_stack([objects.xyxy, objects.confidence, objects.class_id])
            np.testing.assert_allclose(actual, expected, atol=1e-3, err_msg=f"seed {seed}")
            compared += len(expected)
        assert ("Raise max_objects" in caplog.text) == overflows, f"seed {seed}"
        limited += overflows
    assert compared > 1000 and 10 < limited < 50


@pytest.mark.parametrize("extent", [(4000, 4000), (1, 200_000), (200_000, 1)])
def test_nms_compares_only_boxes_that_lie_together(monkeypatch, extent):
    """10,000 objects, each with a weaker duplicate. All pairs would be 200 million comparisons."""
    random, compared, shared_areas = np.random.default_rng(0), [], boxes.shared_areas
    corners = np.mgrid[: extent[0] : 40, : extent[1] : 40].reshape(2, -1).T[:10_000]
    count = len(corners)
    best = np.column_stack([corners, corners + 20, 1 + random.random(count), np.zeros(count)])
    rows = np.vstack([best, best + np.array([1, 1, 1, 1, -1, 0])])

    def counting(a, b):
        compared.append(np.broadcast(a[..., 0], b[..., 0]).size)
        return shared_areas(a, b)

    monkeypatch.setattr(boxes, "shared_areas", counting)
    assert boxes.greedy_nms(rows, 0.45, len(rows)) == np.argsort(-best[:, 4]).tolist()
    assert sum(compared) < 100 * len(rows)


@pytest.mark.parametrize("count", [0, 1, 8, 9, 65, 700])
def test_the_index_finds_exactly_the_pairs_that_overlap(count):
    random = np.random.default_rng(count)
    corners = random.integers(100, size=(count, 2))
    rows = np.hstack([corners, corners + random.geometric(0.1, (count, 2))])
    groups = random.integers(3, size=count)
    found = boxes.BoxIndex(rows, groups).overlapping(rows, groups)
    expected = (boxes.shared_areas(rows[:, None], rows) > 0) & (groups[:, None] == groups)
    assert sorted(zip(*found, strict=True)) == list(zip(*expected.nonzero(), strict=True))
