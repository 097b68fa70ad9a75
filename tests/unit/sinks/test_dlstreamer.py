"""Records in DL Streamer's JSON."""

import json

import numpy as np

from tests.support.records import answers, make_records
from videoinfer.results import mask_from_window
from videoinfer.sinks.dlstreamer import encode_messages, has_message


def decoded(records):
    indices = [index for index in range(len(records.frames)) if has_message(records, index)]
    return [json.loads(message) for message in encode_messages(records, indices)]


def test_an_oriented_box_and_its_text():
    records = make_records(objects=2)
    records.objects.obb = np.array([[50, 60.04, 30, 8, -0.5], [np.nan] * 5], np.float32)
    records.objects.attributes["plate"] = answers({"text": "007", "score": 0.9}, None)
    slanted, plain = decoded(records)[0]["objects"]
    assert slanted["extra_params"] == {"obb": [50, 60, 30, 8, -0.5]}
    assert slanted["plate"]["label"] == "007" and "extra_params" not in plain


def test_a_tracked_and_classified_object():
    records = make_records(first=60, objects=1, wall_times=[86400.0126], params={"site": "north"})
    records.objects.xyxy[0] = 160, 90, 288, 162
    records.objects.tracker_id = np.array([0])
    records.objects.attributes["colour"] = answers({"label": "white", "score": 0.93})
    box = {"x_min": 0.25, "x_max": 0.45, "y_min": 0.25, "y_max": 0.45}
    assert decoded(records) == [
        {
            "resolution": {"width": 640, "height": 360},
            "source": "gate",
            "timestamp": 2_400_000_000,
            "system_timestamp": "1970-01-02T00:00:00.013Z",
            "tags": {"site": "north"},
            "objects": [
                {"x": 160, "y": 90, "w": 128, "h": 72, "region_id": 0, "id": 1}
                | {
                    "roi_type": "person",
                    "detection": {
                        "bounding_box": box,
                        "confidence": 0.9,
                        "label": "person",
                        "label_id": 0,
                    },
                    "colour": {"label": "white", "confidence": 0.93, "model": {"name": "colour"}},
                }
            ],
        }
    ]


def test_regions_parents_tracks_and_events_refer_to_each_other():
    events = [{"type": "arrival", "track_id": 4}, {"type": "dusk"}]
    records = make_records(frames=2, extras={1: {"events": events}})
    records.objects.parent = np.array([-1, -1, -1, 0])
    records.objects.tracker_id = np.array([-1, -1, 4, -1])
    first, second = decoded(records)
    assert "events" not in first and not any("id" in item for item in first["objects"])
    parent, child = second["objects"]
    assert (parent["region_id"], child["region_id"], child["parent_id"]) == (0, 1, 0)
    assert "parent_id" not in parent and "id" not in child
    assert second["events"] == [{"type": "arrival", "track_id": parent["id"]}, {"type": "dusk"}]
    assert events[0]["track_id"] == 4 and parent["id"] == 5


def test_empty_and_failed_frames_have_no_message_but_answers_about_a_frame_do():
    shares = {"road": {"shares": {"tar": 0.5}}}
    extras = {
        1: {"error": "a rule failed"},
        2: {"attributes": {"weather": {"label": "fog", "score": 0.5}}, "segmentation": shares},
        3: {"attributes": {"scene": {"embedding": np.array([0.6, 0.8], np.float32)}}},
    }
    classified, embedded = decoded(make_records(frames=4, objects=0, extras=extras))
    assert classified["objects"] == [
        {"x": 0, "y": 0, "w": 640, "h": 360, "extra_params": {"segmentation": shares}}
        | {"weather": {"label": "fog", "confidence": 0.5, "model": {"name": "weather"}}}
    ]
    assert "objects" not in embedded and embedded["timestamp"] == 120_000_000
    assert embedded["tensors"] == [
        {"name": "scene", "model_name": "scene", "precision": "FP32", "layout": "ANY"}
        | {"dims": [2], "data": [0.6, 0.8]}
    ]


def test_keypoints_are_fractions_of_the_box_which_is_clipped_to_the_frame():
    records = make_records()
    records.objects.xyxy[0] = -50, 260, 200, 400
    points = records.objects.keypoints = np.full((2, 3, 3), np.nan, np.float32)
    points[0, :2] = [50, 310, 0.9], [-20, 360, 0.1]
    posed, plain = decoded(records)[0]["objects"]
    assert [posed[key] for key in "xywh"] == [0, 260, 200, 100]
    assert posed["detection"]["bounding_box"]["y_max"] == 1
    (tensor,) = posed["tensors"]
    assert tensor["name"] == tensor["type"] == "keypoints" and tensor["dims"] == [2, 2]
    assert tensor["data"] == [0.25, 0.5, -0.1, 1] and tensor["confidence"] == [0.9, 0.1]
    assert "tensors" not in plain


def test_nothing_is_lost_and_no_attribute_overwrites_a_field():
    records, top = make_records(objects=1), [{"label": "Ann", "score": 0.7}]
    objects, mask = records.objects, mask_from_window(np.ones((2, 2), bool), 1, 1, (360, 640))
    objects.tracker_id, objects.predicted = np.array([6]), np.array([True])
    objects.masks = answers(mask)
    objects.attributes = {
        "id": answers(top[0] | {"top": top}),
        "plate": answers({"text": "AB 123"}),
        "age": answers({"years": 31}),
        "raw": answers({"tensors": {"out": np.arange(4, dtype=np.int32).reshape(2, 2)}}),
    }
    (found,) = decoded(records)[0]["objects"]
    assert found["id"] == 7 and found["id_attribute"]["label"] == "Ann"
    assert found["plate"] == {"label": "AB 123", "model": {"name": "plate"}}
    assert found["extra_params"] == {
        "predicted": True,
        "mask": mask.to_rle(),
        "attributes": {"id": {"top": top}, "age": {"years": 31}},
    }
    (tensor,) = found["tensors"]
    assert (tensor["layer_name"], tensor["precision"]) == ("out", "I64")
    assert (tensor["dims"], tensor["data"]) == ([2, 2], [0, 1, 2, 3])
