"""Ultralytics' `track` on the same videos with the same weights, at its best process count.

It runs in half precision and batches of 16, with videoinfer's thresholds. It writes no results.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import onnx

from .endless import Work, rates_by_processes

CONFIDENCE, NMS_IOU = 0.25, 0.45


def load_yolov8n(file: Path):
    """Ultralytics' own network with the ONNX file's weights, so that it finds the same objects."""
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    import torch
    from ultralytics import YOLO

    model = YOLO("yolov8n.yaml")
    # An export has its batch norms folded into the convolutions, under their names in PyTorch.
    network = model.model.eval().fuse(verbose=False).requires_grad_(False)
    stored = {item.name: item for item in onnx.load(file).graph.initializer}
    if missing := [name for name in network.state_dict() if name not in stored]:
        raise ValueError(f"{file} is not Ultralytics' export of YOLOv8n: it lacks {missing[0]}")
    network.load_state_dict(
        {
            name: torch.tensor(onnx.numpy_helper.to_array(stored[name]))
            for name in network.state_dict()
        }
    )
    return model


def _prepare(file: Path, paths: list[Path], device: str) -> Work:
    track = load_yolov8n(file).track
    settings = {"conf": CONFIDENCE, "iou": NMS_IOU, "tracker": "bytetrack.yaml"}
    settings |= {"quantize": 16, "batch": 16, "device": device, "verbose": False}

    def results(thread: int) -> Iterator[int]:
        while True:
            for _ in track(paths[thread % len(paths)], stream=True, **settings):
                yield 1

    return results


def ultralytics_rates(
    file: Path, paths: list[Path], process_counts: list[int], device: str = "cuda"
) -> dict[int, float]:
    # Ultralytics sets this when imported, which in these processes is too late for NumPy.
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        return rates_by_processes(partial(_prepare, file, paths, device), process_counts)
