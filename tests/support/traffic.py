"""Seeded road traffic as a detector might see it, with the true ids."""

import numpy as np

SIZE = 1280, 720
CAR, TRUCK = 2, 7
_POLE = 380, 520


def _lane(random, lane, frames, fps, speed, has_lights):
    """Rows of frame, id, xyxy and class. Vehicles keep their distance, and stop at a red light."""
    scale, vehicles, rows, count = 0.6 + 0.2 * lane, [], [], 0
    for frame in range(frames):
        if random.random() < 0.4 / fps and (not vehicles or vehicles[-1][0] > 500 * scale):
            is_truck, count = random.random() < 0.2, count + 1
            size = scale * random.uniform(0.85, 1.15, 2) * ((190, 90) if is_truck else (120, 55))
            wanted = scale * speed * random.uniform(0.85, 1.15)
            vehicles.append([0.0, wanted, wanted, *size, 1000 * lane + count, is_truck])
        ahead = np.inf
        for vehicle in vehicles:
            front, now, wanted, width, height, number, is_truck = vehicle
            is_red = has_lights and frame / fps % 16 > 10 and front < 900
            gap = max(min(ahead, 900 if is_red else np.inf) - front - 5, 0)
            now = min(wanted, now + 120 * scale / fps, (2 * 200 * scale * gap) ** 0.5, gap * fps)
            vehicle[:2] = front + now / fps, now
            ahead, bottom = front - width - 25 * scale, 200 + 70 * lane + 12 * lane**2
            left = SIZE[0] - front if lane % 2 else front - width
            box = left, bottom - height, left + width, bottom
            rows.append([frame, number, *box, TRUCK if is_truck else CAR])
        vehicles = [vehicle for vehicle in vehicles if vehicle[0] - vehicle[3] < SIZE[0]]
    return rows


def traffic(seed, fps=10, seconds=60, speed=350, has_lights=False):
    """The truth, as rows of frame, id and xyxy; and detections, of frame, xyxy, score and class.

    Boxes shake, blink, hide behind a pole, change class and come twice, and some show nothing.
    """
    random, frames = np.random.default_rng(seed), seconds * fps
    rows = np.array([r for n in range(4) for r in _lane(random, n, frames, fps, speed, has_lights)])
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    whole, count = rows[:, 2:6], len(rows)
    sides = np.tile(whole[:, 2:] - whole[:, :2], 2)
    xyxy = (whole + random.normal(0, 0.025, whole.shape) * sides).clip(0, SIZE * 2)
    hidden = (np.minimum(xyxy[:, 2], _POLE[1]) - np.maximum(xyxy[:, 0], _POLE[0])).clip(0)
    seen = (xyxy[:, 2] - xyxy[:, 0] - hidden > 0.35 * sides[:, 0]) & (random.random(count) > 0.08)
    other = CAR + TRUCK - rows[:, 6]
    classes = np.where(random.random(count) < 0.15, other, rows[:, 6])
    found = np.column_stack([rows[:, 0], xyxy, random.beta(6, 2.5, count), classes])[seen]
    twice = found[random.random(len(found)) < 0.15]
    twice[:, 1:5] += random.normal(0, 1, (len(twice), 4))
    twice[:, 5], twice[:, 6] = twice[:, 5] * 0.8, CAR + TRUCK - twice[:, 6]
    corners = random.uniform(0, np.subtract(SIZE, 100), (frames // 4, 2))
    alarms = [
        [random.integers(frames), *at, *at + random.uniform(40, 100, 2), score, CAR]
        for at, score in zip(corners, random.uniform(0.25, 0.55, len(corners)), strict=True)
    ]
    found = np.vstack([found, twice, alarms])
    truth = np.column_stack([rows[:, :2], whole.clip(0, SIZE * 2)])
    return truth, found[np.argsort(found[:, 0], kind="stable")]
