"""Results in the JSON of DL Streamer's gvametaconvert. See docs/reference/publishing.md."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import numpy as np

from ..results import Prediction, encoder, known_obb, known_speeds
from .base import ResultBatch

Fields = dict[str, Any]

_OBJECT_KEYS = frozenset(
    "x y w h id region_id parent_id roi_type detection tensors keypoints extra_params "
    "zone_violations tripwire_crossings dwell_times".split()
)
_FRAME_FINDINGS = frozenset(["attributes", "segmentation", "events"])


def has_message(records: ResultBatch, index: int) -> bool:
    """DL Streamer sends nothing for an empty frame, so its consumers may not expect one."""
    if records.ends[index] > (records.ends[index - 1] if index else 0):
        return True
    return any(records.extras.get(index, {}).get(name) for name in _FRAME_FINDINGS)


def encode_messages(records: ResultBatch, indices: Sequence[int]) -> list[bytes]:
    """One message for each of the frames at these positions."""
    objects, starts = _objects(records), [0, *records.ends]
    return [
        encoder.encode(_frame(records, index, objects[starts[index] : starts[index + 1]]))
        for index in indices
    ]


def _frame(records: ResultBatch, index: int, objects: list[Fields]) -> Fields:
    frame: Fields = {
        "resolution": {"width": records.width, "height": records.height},
        "source": records.source,
        "timestamp": round(records.times[index] * 1e6) * 1000,
    }
    if records.wall_times:
        moment = datetime.fromtimestamp(round(records.wall_times[index], 3), UTC)
        frame["system_timestamp"] = moment.isoformat(timespec="milliseconds")[:-6] + "Z"
    if records.params:
        frame["tags"] = records.params
    if extras := records.extras.get(index):
        whole: Fields = {}
        for name, answer in extras.get("attributes", {}).items():
            _add_answer(whole, name, answer)
        if segmentation := extras.get("segmentation"):
            whole.setdefault("extra_params", {})["segmentation"] = segmentation
        if tensors := whole.pop("tensors", None):
            frame["tensors"] = tensors
        if whole:
            objects.append({"x": 0, "y": 0, "w": records.width, "h": records.height} | whole)
        if events := extras.get("events"):
            frame["events"] = [_event(event) for event in events]
    if objects:
        frame["objects"] = objects
    return frame


def _objects(records: ResultBatch) -> list[Fields]:
    objects = records.objects
    size = np.array([records.width, records.height] * 2, float)
    # Their pixels are unsigned, and a tracker's guess may reach outside the frame.
    boxes = np.minimum(np.maximum(objects.xyxy, 0), size)
    corners = np.rint(boxes).astype(int).tolist()
    regions = [n for start, end in pairwise([0, *records.ends]) for n in range(end - start)]
    found: list[Fields] = [
        {
            "x": left,
            "y": top,
            "w": right - left,
            "h": bottom - top,
            "region_id": region,
            "roi_type": label,
            "detection": {
                "bounding_box": {"x_min": x0, "x_max": x1, "y_min": y0, "y_max": y1},
                "confidence": score,
                "label": label,
                "label_id": class_id,
            },
        }
        for (left, top, right, bottom), (x0, y0, x1, y1), region, label, score, class_id in zip(
            corners,
            (boxes / size).round(6).tolist(),
            regions,
            objects.labels.tolist(),
            objects.confidence.astype(float).round(4).tolist(),
            objects.class_id.tolist(),
            strict=True,
        )
    ]

    def column(values: Any) -> Any:
        return () if values is None else zip(found, values.tolist(), strict=True)

    for fields, track in column(objects.tracker_id):
        if track >= 0:
            fields["id"] = _track_id(track)
    for fields, parent in column(objects.parent):
        if parent >= 0:
            fields["parent_id"] = parent
    for fields, predicted in column(objects.predicted):
        if predicted:
            fields["extra_params"] = {"predicted": True}
    for fields, mask in column(objects.masks):
        if mask is not None:
            fields.setdefault("extra_params", {})["mask"] = mask
    if objects.obb is not None:
        for fields, obb in zip(found, known_obb(objects.obb), strict=True):
            if obb:
                fields.setdefault("extra_params", {})["obb"] = obb
    if objects.speed_kmh is not None:
        for fields, speed in zip(found, known_speeds(objects.speed_kmh), strict=True):
            if speed is not None:
                fields.setdefault("extra_params", {})["speed_kmh"] = speed
    for name, inside in objects.zones.items():
        for fields, is_inside in column(inside):
            if is_inside:
                fields.setdefault("extra_params", {}).setdefault("zones", []).append(name)
    if objects.keypoints is not None:
        for fields, points, model in zip(found, objects.keypoints, objects.models, strict=True):
            _add_keypoints(fields, points[np.isfinite(points[:, 0])].astype(float), model)
    for name, answers in objects.attributes.items():
        for fields, answer in column(answers):
            if answer is not None:
                _add_answer(fields, name, answer)
    return found


def _track_id(ours: int) -> int:
    """To their consumers, 0 means that an object has no track."""
    return ours + 1


def _event(event: Fields) -> Fields:
    track = event.get("track_id")
    return event | {"track_id": _track_id(track)} if type(track) is int else event


def _add_keypoints(fields: Fields, points: Any, model: str) -> None:
    if len(points):
        corner, size = (fields["x"], fields["y"]), (fields["w"] or 1, fields["h"] or 1)
        tensor = _tensor("keypoints", model, ((points[:, :2] - corner) / size).round(5))
        scores = points[:, 2].round(3).tolist()
        fields["tensors"] = [
            tensor | {"type": "keypoints", "format": "keypoints", "confidence": scores}
        ]


def _add_answer(fields: Fields, name: str, answer: Prediction) -> None:
    """What their fields cannot hold goes, as it is, under `extra_params`."""
    rest = dict(answer)
    key = "label" if "label" in rest else "text"
    if isinstance(rest.get(key), str):
        result = {"label": rest.pop(key), "model": {"name": name}}
        if "score" in rest:
            result["confidence"] = rest.pop("score")
        fields[f"{name}_attribute" if name in _OBJECT_KEYS else name] = result
    if isinstance(rest.get("embedding"), np.ndarray):
        fields.setdefault("tensors", []).append(_tensor(name, name, rest.pop("embedding")))
    layers = rest.get("tensors")
    if isinstance(layers, Mapping) and all(isinstance(x, np.ndarray) for x in layers.values()):
        fields.setdefault("tensors", []).extend(
            _tensor(name, name, values) | {"layer_name": layer}
            for layer, values in rest.pop("tensors").items()
        )
    if rest:
        fields.setdefault("extra_params", {}).setdefault("attributes", {})[name] = rest


def _tensor(name: str, model: str, values: Any) -> Fields:
    whole = values.dtype.kind != "f"
    return {
        "name": name,
        "model_name": model,
        "precision": "U8" if values.dtype == np.uint8 else "I64" if whole else "FP32",
        "layout": "ANY",
        "dims": values.shape,
        "data": values.ravel().astype(np.int64) if whole else values.ravel(),
    }
