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
