"""Puts made-up entries into an output folder's index, and reads all that an index has."""

from collections import defaultdict

import numpy as np

from tests.support.jobs import records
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


def add_index(project):
    """To the script of a copy of `projects.py`'s, whose records and line numbers stay."""
    script, place = project / "graph.lua", "  tracked:infer(colour"
    script.write_text(script.read_text().replace(place, f"tracked:index(look){place}"))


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


def assert_thumbnails_match(out):
    assert thumbnails_in_index(out) == set(out.glob("**/*.thumbnails/*"))


def assert_each_track_once(out, model):
    """With the times of its records, and with no thumbnail missing or left over."""
    times = defaultdict(list)
    for path in out.rglob("*.jsonl"):
        for line in records(path):
            for found in line["objects"]:
                if "track_id" in found and not found.get("predicted"):
                    times[line["source"], found["track_id"]].append(line["time"])
    tracks = [entry for entry, _ in entries_in(out)[model] if entry.track_id is not None]
    assert sorted(
        (e.source, e.track_id, round(e.start, 2), round(e.end, 2)) for e in tracks
    ) == sorted((*track, round(own[0], 2), round(own[-1], 2)) for track, own in times.items())
    assert_thumbnails_match(out)
