"""Plain float64 versions of what the kernels do, sharing no code with the package."""

import numpy as np

from tests.support.clips import STANDARDS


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


def deinterlaced(plane):
    result, last = plane.astype(float), len(plane) - 1
    for y in range(1, len(plane), 2):
        near = [n + 2 if n < 0 else n - 2 if n > last else n for n in range(y - 2, y + 3)]
        rows = plane[near].astype(float)
        # Rows 0, 2 and 4 are the field that is rebuilt. Each step is from the other field to it.
        steps = np.diff(rows, axis=0) * np.array([-1, 1, -1, 1])[:, None]
        depths = [(sign * steps[n : n + 3]).min(axis=0) for sign in (1, -1) for n in (0, 1)]
        reach = 2 * np.maximum(np.max(depths, axis=0), 0)
        result[y] += np.clip(np.ceil((rows[1] + rows[3]) / 2) - rows[2], -reach, reach)
    return result


# From linear BT.709, as BT.2087 and SMPTE EG 432-1 give them.
FROM_BT709 = {
    "bt709": np.eye(3),
    "bt2020": np.array(
        [
            [0.627403896, 0.329283038, 0.043313066],
            [0.069097289, 0.919540395, 0.011362316],
            [0.016391439, 0.088013308, 0.895595253],
        ]
    ),
    "p3": np.array(
        [
            [0.822461969, 0.177538031, 0],
            [0.033194199, 0.966805801, 0],
            [0.017082631, 0.072397441, 0.910519929],
        ]
    ),
}
_PQ = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_HLG = 0.17883277, 0.28466892, 0.55991073
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])


def hdr_signal(rgb, transfer, primaries="bt2020"):
    """`[3, ...]` SDR levels as HDR levels, by BT.2408's display-light mapping."""
    nits = 203 * np.tensordot(FROM_BT709[primaries], (rgb / 255) ** 2.4, 1)
    if transfer == "pq":
        m1, m2, c1, c2, c3 = _PQ
        y = (nits / 10000) ** m1
        return 255 * ((c1 + c2 * y) / (1 + c3 * y)) ** m2
    a, b, c = _HLG
    scene = nits / 1000 / np.tensordot(_LUMINANCE, nits / 1000, 1).clip(1e-12) ** (0.2 / 1.2)
    upper = a * np.log((12 * scene - b).clip(1e-12)) + c
    return 255 * np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def tone_mapped(rgb, transfer, primaries="bt2020"):
    signal = rgb / 255
    if transfer == "pq":
        m1, m2, c1, c2, c3 = _PQ
        root = signal ** (1 / m2)
        nits = 10000 * ((root - c1).clip(0) / (c2 - c3 * root)) ** (1 / m1)
    else:
        a, b, c = _HLG
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
        nits = 1000 * scene * np.tensordot(_LUMINANCE, scene, 1) ** 0.2
    light = np.tensordot(np.linalg.inv(FROM_BT709[primaries]), nits / 203, 1).clip(0)
    peak = light.max(axis=0).clip(0.6)
    return 255 * (light * (1 - 0.4**2 / (peak - 0.2)) / peak) ** (1 / 2.4)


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
