"""Output folders written by hand."""

import json

NOON = 1_798_200_000  # 2026-12-25 12:00:00 UTC


def thing(label="car", id=0, **fields):
    plain = {"box": [10.2, 20.0, 110.7, 220.5], "class_id": 2, "score": 0.9137, "model": "yolo"}
    return {"id": id, "label": label, **plain, **fields}


def record(source, frame, *objects, **fields):
    where = {"source": source, "frame": frame, "time": frame / 25, "width": 640, "height": 360}
    return {**where, "objects": list(objects), **fields}


def write_lines(path, records, tail=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each) + "\n" for each in records) + tail)
    return path


def write_source(folder, name, *frames):
    """Each frame is a list of objects, or the record's fields."""
    fields = [each if isinstance(each, dict) else {"objects": each} for each in frames]
    records = [record(name, number, **each) for number, each in enumerate(fields)]
    return write_lines(folder / f"{name}.jsonl", records)


def write_summary(folder, sources, file="summary.json", **fields):
    folder.mkdir(parents=True, exist_ok=True)
    states = {name: {"status": "ok", "message": None, **state} for name, state in sources.items()}
    (folder / file).write_text(json.dumps({"format": 1, "sources": states, **fields}))


def cross(direction, name="entry", **fields):
    who = {"name": name, "track_id": 1, "label": "car"}
    return {"type": "cross", **who, "direction": direction, "count": 1, **fields}


def visit(occupancy, dwell_seconds=None, name="queue"):
    """An event of leaving if it has `dwell_seconds`, and otherwise one of entering."""
    event = {"type": "enter", "name": name, "track_id": 1, "label": "car", "occupancy": occupancy}
    if dwell_seconds is None:
        return event
    return event | {"type": "leave", "dwell_seconds": dwell_seconds}
