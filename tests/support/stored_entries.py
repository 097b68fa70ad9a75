"""Puts made-up entries into an output folder's index, and reads all that an index has."""

import numpy as np

from tests.support.live_folders import put
from videoinfer.sinks.index.entry import IndexEntry, IndexModel
from videoinfer.sinks.index.store import IndexStore
from videoinfer.sources.names import utc_stamp


def indexed(out, source, start, end, *, live=True, length=4):
    """Stores the track that began at that wall time, and gives its thumbnail."""
    thumbnail = f"{source}.thumbnails/{f'{utc_stamp(start)}-' * live}0-7-0123abcd.jpg"
    model = IndexModel(fingerprint="made-up", name="made-up", length=length, file="none.onnx")
    times = {"start": 0, "end": end - start, "wall_start": start, "wall_end": end, "time": 0}
    view = {"frame": 0, "box": (0, 0, 9, 9), "file": None, "quality": 1, "thumbnail": thumbnail}
    track = {"source": source, "track_id": 7, "label": "car", "is_live": live, "last_frame": 9}
    with IndexStore(out) as store:
        entry = IndexEntry(id=thumbnail, **times, **view, **track)
        store.put(model, [entry], np.ones((1, length), np.float32))
    return put(out / thumbnail, bytes(3000), end)


def entries_in(out):
    """By model name, each entry with its vector, in order of id."""
    with IndexStore(out) as store:
        return {
            model.name: sorted(
                store.nearest(model.fingerprint, np.ones(model.length, np.float32), 10_000),
                key=lambda match: match[0].id,
            )
            for model in store.models()
        }


def thumbnails_in_index(out):
    return {out / entry.thumbnail for own in entries_in(out).values() for entry, _ in own}
