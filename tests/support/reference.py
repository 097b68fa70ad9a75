"""Plain float64 versions of what the kernels do, sharing no code with the package."""

import numpy as np

from .clips import STANDARDS


def bilinear(plane, x, y):
    """Sample at positions where pixel (0, 0) spans 0 to 1, repeating the edge."""
    x, y = np.clip(x - 0.5, 0, plane.shape[1] - 1), np.clip(y - 0.5, 0, plane.shape[0] - 1)
    left, top = x.astype(int), y.astype(int)
    right, bottom = (
        np.minimum(left + 1, plane.shape[1] - 1),
        np.minimum(top + 1, plane.shape[0] - 1),
    )
    across, down = x - left, y - top
    upper = plane[top, left] * (1 - across) + plane[top, right] * across
    lower = plane[bottom, left] * (1 - across) + plane[bottom, right] * across
    return upper * (1 - down) + lower * down


def to_rgb(y, cb, cr, standard, full_range, bits):
    red, blue, _ = STANDARDS[standard]
    unit, peak = 2 ** (bits - 8), 2**bits - 1
    y = y / peak if full_range else (y - 16 * unit) / (219 * unit)
    cb, cr = ((c - 128 * unit) / (peak if full_range else 224 * unit) for c in (cb, cr))
    r, b = y + 2 * (1 - red) * cr, y + 2 * (1 - blue) * cb
    return np.clip(np.stack([r, (y - red * r - blue * b) / (1 - red - blue), b]) * 255, 0, 255)


def resized(components, shift, rows, columns):
    """Each upright component, stretched to a size."""
    height, width = components[0].shape
    y, x = np.meshgrid(
        (np.arange(rows) + 0.5) * height / rows,
        (np.arange(columns) + 0.5) * width / columns,
        indexing="ij",
    )
    chroma = [bilinear(plane, x / 2 ** shift[0], y / 2 ** shift[1]) for plane in components[1:]]
    return [bilinear(components[0], x, y), *chroma]


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def nms(candidates, limit):
    """Rows of x0, y0, x1, y1, score and class; ties go to the earlier row."""
    kept = []
    for row in sorted(candidates.tolist(), key=lambda row: -row[4]):
        if all(other[5] != row[5] or iou(other, row) <= limit for other in kept):
            kept.append(row)
    return np.reshape(kept, (-1, 6))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def candidates(centres, sizes, class_scores, confidence):
    """From arrays with one row for each anchor."""
    rows = np.column_stack(
        [centres - sizes / 2, centres + sizes / 2, class_scores.max(1), class_scores.argmax(1)]
    )
    return rows[rows[:, 4] > confidence]
