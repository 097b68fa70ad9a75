"""The tracker's speed on one core, and its accuracy.

Usage: python -m benchmarks.micro.tracker [DETECTIONS]

DETECTIONS is a folder with TUD-Campus.det.txt, TUD-Stadtmitte.det.txt, PETS09-S2L1.det.txt and
PETS09-S2L1.gt.txt.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from videoinfer.analytics.tracker import StreamTracker, Tracker, TrackOptions

FRAMES_A_CALL = 16
START = """
import numba, time
from videoinfer import Tracker
started = time.perf_counter()
Tracker()
print(time.perf_counter() - started)
"""


def scene(objects: int, frames: int, spread: float = 1.0, jitter: float = 1.0):
    """Boxes of shape (frames, objects, 4) that wander over a 1080p frame."""
    random = np.random.default_rng(0)
    phases = random.uniform(0, 7, (objects, 2)) + np.arange(frames)[:, None, None] / 50
    corners = (random.uniform(0, [1920, 1080], (objects, 2)) + 100 * np.sin(phases)) * spread
    xyxy = np.concatenate([corners, corners + np.array([40, 80])], axis=2)
    return (xyxy + random.normal(0, jitter, xyxy.shape)).astype(np.float32)


def microseconds_a_frame(boxes, every: int = 1, embedding_size: int = 0) -> float:
    tracker, objects = StreamTracker(TrackOptions(predict=True)), boxes.shape[1]
    detected = np.arange(FRAMES_A_CALL) % every == 0
    offsets = np.concatenate([[0], np.cumsum(detected * objects)])
    scores, classes = np.full(offsets[-1], 0.8, np.float32), np.zeros(offsets[-1], np.int32)
    embeddings = None
    if embedding_size:
        vectors = np.random.default_rng(0).standard_normal((objects, embedding_size), np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        embeddings = np.tile(vectors, (detected.sum(), 1))
    taken = []
    for first in range(0, len(boxes), FRAMES_A_CALL):
        frames = np.arange(first, first + FRAMES_A_CALL)
        seconds, xyxy = frames / 25, boxes[frames[detected]].reshape(-1, 4)
        started = time.perf_counter()
        tracker.update(seconds, detected, offsets, xyxy, scores, classes, embeddings)
        taken.append(time.perf_counter() - started)
    return statistics.median(taken) / FRAMES_A_CALL * 1e6


def microseconds_a_public_call(boxes) -> float:
    tracker, scores, taken = Tracker(), np.full(boxes.shape[1], 0.8), []
    for xyxy in boxes:
        started = time.perf_counter()
        tracker.update(xyxy, scores)
        taken.append(time.perf_counter() - started)
    return statistics.median(taken) * 1e6


def main() -> None:
    ten = scene(10, 3200)
    for name, microseconds in {
        "no objects": microseconds_a_frame(scene(0, 3200)),
        "10 objects": microseconds_a_frame(ten),
        "10 objects, detector on every 4th frame": microseconds_a_frame(ten, every=4),
        "10 objects, embeddings of 512": microseconds_a_frame(ten, embedding_size=512),
        "10 objects, Tracker.update": microseconds_a_public_call(ten),
        "100 objects": microseconds_a_frame(scene(100, 320)),
        "1,000 objects": microseconds_a_frame(scene(1000, 48)),
        "1,000 identical boxes": microseconds_a_frame(scene(1000, 16, spread=0, jitter=0)),
        "1,000 boxes in one heap": microseconds_a_frame(scene(1000, 16, spread=0)),
    }.items():
        print(f"{name}: {microseconds:.1f} us a frame")

    with tempfile.TemporaryDirectory() as cache:
        for name in ["compiling", "loading from the cache"]:
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            seconds = subprocess.check_output([sys.executable, "-c", START], env=environment)
            print(f"{name}: {float(seconds):.1f} s")

    if len(sys.argv) > 1:
        from tests.support.mot import PETS, TUD, score

        for name, sequences, intervals in [("TUD", TUD, [1, 2, 5]), ("PETS", PETS, [1, 3])]:
            for every in intervals:
                print(f"{name}, every {every}:", score(Path(sys.argv[1]), sequences, every))


if __name__ == "__main__":
    main()
