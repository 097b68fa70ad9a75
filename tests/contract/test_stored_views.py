"""The index's parts of a checkpoint, as an earlier release wrote them."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from videoinfer.analytics.views import Moment, ViewChooser
from videoinfer.sinks.index.best_views import mean_vector
from videoinfer.sinks.index.sink import _Saved
from videoinfer.util.saved_state import restore_state, unwrap

# Both were saved after 48 frames of a red box that grows.
STORED = Path(__file__).parents[1] / "stored/views-1"


def test_an_open_track_of_format_1_goes_on():
    chooser = ViewChooser()
    chooser.restore(restore_state((STORED / "subjects.msgpack").read_bytes()))
    [(_, subject)] = chooser.see([0], ["rectangle"], now := Moment(48, 4.8, None))
    assert (subject.first, subject.last, subject.votes) == ((0, 0, None), now, {"rectangle": 49})
    assert not subject.wants(0.4, 4.8) and subject.wants(0.4, 5.9) and subject.wants(0.6, 4.8)


def test_its_views_keep_their_vectors_and_thumbnail():
    saved = unwrap("index", (STORED / "views.msgpack").read_bytes(), _Saved)
    [views] = saved.views[0].values()
    assert (saved.last_frame, [view.frame for view in views]) == (47, [38, 28, 18])
    assert views[0].box == pytest.approx((81, 72, 179, 168), abs=0.01)
    assert mean_vector(views) == pytest.approx([0.977, 0.151, 0.15], abs=0.002)
    assert cv2.imdecode(np.frombuffer(views[0].jpeg, np.uint8), 1).shape == (157, 160, 3)
