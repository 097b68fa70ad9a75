"""The clips' part of a checkpoint, and an open clip, as an earlier release wrote them."""

import shutil
from pathlib import Path

import pytest

from tests.support.event_clips import frames_of, place
from videoinfer.media.encode.clip_cutter import ClipCutter
from videoinfer.sinks.clips import _State
from videoinfer.util.saved_state import unwrap

STORED = Path(__file__).parents[1] / "stored/clips-1"


def test_an_open_clip_of_format_1_goes_on_from_its_ring(tmp_path):
    """It was saved after 32 frames, of which the clip of the event on frame 6 has 12."""
    state = unwrap("clips", (STORED / "state.msgpack").read_bytes(), _State)
    assert (state.labels, state.counts) == (None, {"clips": 1, "events": 1, "missed": 0})
    (tmp_path / "a.mp4.clips").mkdir()
    path = shutil.copy(STORED / "6.mp4", tmp_path / "a.mp4.clips")
    cutter = ClipCutter(tmp_path, is_live=False)
    cutter.restore(state.cutter)
    name, seconds = cutter.cut(0.4, 1.2, 2.0, lambda: "another.mp4")
    cutter.close()
    assert (name, seconds) == ("a.mp4.clips/6.mp4", pytest.approx(1.2))
    shown = [(round(25 * seconds), place(rgb)) for seconds, rgb in frames_of(path)]
    assert shown == [(number, number) for number in range(32)]
