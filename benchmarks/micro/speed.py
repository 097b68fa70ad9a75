"""What `speed` costs on one core, beside the tracker.

Usage: python -m benchmarks.micro.speed
"""

import time

import numpy as np

from videoinfer.analytics.ground import SpeedOptions
from videoinfer.analytics.speed import SpeedMeter
from videoinfer.analytics.tracker import StreamTracker, TrackOptions

from .tracker import scene

SIZE = 2400, 1600
GROUND = SpeedOptions(
    points=((0, 1), (1, 1), (0.8, 0), (0.2, 0)), metres=((0, 0), (40, 0), (40, 60), (0, 60))
)


def microseconds_a_frame(boxes, frames_a_call: int) -> tuple[float, float]:
    """Of processor time: the meter's, and the tracker's."""
    tracker, meter, objects = StreamTracker(TrackOptions()), SpeedMeter(GROUND), boxes.shape[1]
    detected, offsets = np.ones(frames_a_call, bool), np.arange(frames_a_call + 1) * objects
    scores, classes = np.full(offsets[-1], 0.8, np.float32), np.zeros(offsets[-1], np.int32)
    taken = []
    for first in range(0, len(boxes), frames_a_call):
        frames = np.arange(first, first + frames_a_call)
        given = frames / 25, detected, offsets, boxes[frames].reshape(-1, 4)
        started = time.thread_time()
        tracks = tracker.update(*given, scores, classes, None)[0]
        tracked = time.thread_time()
        meter.update(SIZE, *given, tracks, tracker.live_ids())
        taken.append([time.thread_time() - tracked, tracked - started])
    meter_time, tracker_time = np.median(taken, axis=0) / frames_a_call * 1e6
    return meter_time, tracker_time


def main() -> None:
    for objects in 10, 100:
        # Clear of the frame's edges, where nothing is measured.
        boxes = scene(objects, 3200) + np.float32(150)
        for frames_a_call in 16, 1:
            speed, tracking = microseconds_a_frame(boxes, frames_a_call)
            print(
                f"{objects} objects, {frames_a_call} frames a call: {speed:.1f} us a frame, "
                f"and {tracking:.1f} us for the tracker"
            )


if __name__ == "__main__":
    main()
