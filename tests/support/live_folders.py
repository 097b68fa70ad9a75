"""Output folders as live sources leave them, made without running any."""

import json
import os

from videoinfer.sinks.history import CameraHistory, store_history
from videoinfer.sinks.output_dir import OutputDir
from videoinfer.sources.names import utc_stamp

CROSS = {"type": "cross", "name": "gate", "track_id": 7, "label": "car", "direction": "in"}
CROSS["count"] = 1


def line(source, wall_time, *events, frame=0):
    record = {"source": source, "frame": frame, "time": 0.0, "width": 64, "height": 48}
    record |= {"objects": [], "wall_time": wall_time} | ({"events": events} if events else {})
    return json.dumps(record).encode() + b"\n"


def put(path, content, modified):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, (modified, modified))
    return path


def records_file(out, camera, start, *events):
    """With a record for each event, a second apart."""
    lines = [line(camera, start + at, event, frame=at) for at, event in enumerate(events)]
    path = out / f"{camera}.{utc_stamp(start)}.jsonl"
    return put(path, b"".join(lines) or line(camera, start), start + len(events))


def segment(out, camera, start, size=100):
    """Records with one crossing, and then a table, a recording, a crop and a clip of that size."""
    stamp = utc_stamp(start)
    endings = ".{}.parquet", ".{}.annotated.mp4", ".crops/{}-0-7.jpg", ".clips/{}-0.mp4"
    others = [put(out / (camera + e.format(stamp)), bytes(size), start + 1) for e in endings]
    return [records_file(out, camera, start, CROSS), *others]


def running(out, camera, path, size=0):
    """The history of a camera that is writing that file, or was when it crashed."""
    store_history(OutputDir(out), camera, CameraHistory(), path, size, False)
