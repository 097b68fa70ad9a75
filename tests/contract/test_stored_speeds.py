"""The speeds' part of a checkpoint, as an earlier release wrote it."""

from pathlib import Path

import numpy as np
import pytest

from videoinfer.analytics.ground import SpeedOptions
from videoinfer.analytics.speed import SpeedMeter
from videoinfer.util.saved_state import restore_state

STORED = Path(__file__).parents[1] / "stored/speeds-1.msgpack"
# From above, at ten pixels a metre.
SIZE = 1000, 1000
GROUND = SpeedOptions(
    points=((0, 0), (1, 0), (1, 1), (0, 1)), metres=((0, 0), (100, 0), (100, 100), (0, 100))
)


def drive(meter, frames):
    """Track 7 goes at 36 km/h."""
    count, tracks = len(frames), np.full(len(frames), 7)
    xyxy = ([100, 400, 140, 420] + frames[:, None] * [10, 0, 10, 0]).astype(np.float32)
    batch = frames / 10, np.ones(count, bool), np.arange(count + 1)
    return meter.update(SIZE, *batch, xyxy, tracks, tracks[:1])[0]


def test_a_track_of_format_1_keeps_its_speed():
    """It was saved after 15 frames."""
    meter = SpeedMeter(GROUND)
    meter.restore(restore_state(STORED.read_bytes()))
    assert drive(meter, np.array([15])) == pytest.approx([36], rel=0.01)
