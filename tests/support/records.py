"""Records as a pipeline would hand them on, without running one."""

import numpy as np

from videoinfer.results import plain_objects
from videoinfer.sinks.base import ResultBatch

NAMES = np.array(["person", "car"], object)


def make_records(source="gate", first=0, frames=1, objects=2, **fields):
    rows = [[10.25 + n, 20, 110 + n, 220.5, 0.9, n % 2] for n in range(objects)] * frames
    numbers = list(range(first, first + frames))
    return ResultBatch(
        source,
        numbers,
        [number / 25 for number in numbers],
        640,
        360,
        plain_objects(np.array(rows).reshape(-1, 6), NAMES, "detector"),
        [objects * (n + 1) for n in range(frames)],
        **{"extras": {}, "revision": 0, **fields},
    )


def answers(*values):
    return np.fromiter(values, object, len(values))
