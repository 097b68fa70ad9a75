"""Entries and vectors for an index that follow from their numbers."""

import numpy as np
from msgspec.structs import replace

from videoinfer.sinks.index.entry import IndexEntry, IndexModel

# Its length is no multiple of eight.
MODEL = IndexModel(fingerprint="one", name="a", length=60, file="/a.onnx", settings={"size": 8})
SOURCES = ["gate.mp4", "it's \\", "\\' OR 1 = 1 --", 'é"%\n']


def entry(number, **changes):
    wall_start = 1.8e9 + number if number % 2 else None
    made = IndexEntry(
        id=f"{number:020}",
        source=SOURCES[number % 4],
        track_id=number,
        label="dog" if number % 97 == 0 else "car",
        start=number / 10,
        end=number / 10 + 2,
        wall_start=wall_start,
        wall_end=wall_start and wall_start + 2,
        frame=number,
        time=number / 10 + 1,
        box=(1.5, 2.5, 30.1, 40.1),
        file=None,
        quality=number % 10 / 10,
        thumbnail=f"{number}.jpg",
        is_live=False,
        last_frame=number,
    )
    return replace(made, **changes)


def vectors(numbers, length=MODEL.length):
    """Unit vectors in a narrow cone."""
    made = 1 + np.sin(np.outer(np.add(numbers, 1), np.sqrt(np.arange(length) + 1.5) * 1000))
    return (made / np.linalg.norm(made, axis=1, keepdims=True)).astype(np.float32)


def put(store, numbers, model=MODEL, **changes):
    store.put(model, [entry(n, **changes) for n in numbers], vectors(numbers, model.length))


def frames(matches):
    return [found.frame for found, _ in matches]


def best(numbers, query, count):
    """The right answer, for vectors that are stored with 16 bits."""
    scores = vectors(numbers).astype(np.float16).astype(np.float32) @ query
    return [numbers[place] for place in np.argsort(-scores)[:count]]
