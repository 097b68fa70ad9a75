"""A small network for each task and head."""

import json

import numpy as np

from tests.support import detectors, networks

TASKS_OF_HEADS = {"dbnet": "obb", "heatmap": "pose", "simcc": "pose", "sigmoid_detr": "detect"}
EXPORTS = {
    "nms": detectors.ultralytics,
    "official": detectors.official_detr,
    "ssd": lambda: detectors.torchvision("ssd"),
}


def made_up(task):
    """A network with a task's or a head's outputs. Most are the same for every image."""
    if task in EXPORTS:
        return EXPORTS[task]()
    random = np.random.default_rng(0)
    boxes = np.array([[x, y, 14, 14, 0.9, 0.1] for x in (12, 32, 52) for y in (22, 42)])
    boxes = np.vstack([boxes, np.zeros((78, 6))])
    outputs = {
        "detect": [boxes.T],
        "pose": [np.hstack([boxes, np.tile([20, 30, 0.9], (84, 2))]).T],
        "segment": [np.hstack([boxes, np.ones((84, 2))]).T, random.normal(size=(2, 16, 16))],
        "semantic": [np.stack([np.tri(16, k=4), np.full((16, 16), 0.5)])],
        "classify": [np.array([2.0, -1.0])],
        "obb": [np.hstack([boxes * [1, 1, 1, 0.5, 1, 1], np.full((84, 1), 0.5)]).T],
        "dbnet": [np.pad(np.full((1, 8, 40), 0.9), [(0, 0), (28, 28), (12, 12)])],
        "text": [np.eye(3)[[0, 1, 0, 2, 2, 0, 1, 0]] * 0.97 + 0.01],
        "depth": [1 + np.tri(64)],
        "heatmap": [np.pad(np.full((2, 1, 1), 0.9), [(0, 0), (5, 10), (9, 6)])],
        "simcc": [np.eye(128)[[30, 90]]] * 2,
        "sigmoid_detr": [boxes[:, 4:] * 6 - 3, boxes[:, :4] / 64],
    }.get(task, [random.normal(size=8)])
    settings = {"task": task, "names": ["a", "b"], "masks": True, "keypoint_shape": [2, 3]}
    settings["std"] = [1, 1, 1]
    if task in TASKS_OF_HEADS:
        settings |= {"task": TASKS_OF_HEADS[task], "head": task}
        settings["names"] = settings["names"][: 2 if task == "sigmoid_detr" else 1]
    return networks.answering(outputs, metadata={"videoinfer": json.dumps(settings)})
