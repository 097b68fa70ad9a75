"""When a run has kept up with its cameras."""

from types import SimpleNamespace

import pytest

from videoinfer.runtime.summary import _keeps_up


def camera(refused=0, undecoded=0):
    sequencer = SimpleNamespace(frames=1000, skipped=0, dropped=undecoded)
    reader = SimpleNamespace(sequencer=sequencer, reconnects=0)
    return SimpleNamespace(refused=refused, reader=reader)


@pytest.mark.parametrize(
    ("cameras", "keeps_up"),
    [
        ([camera(refused=10, undecoded=40)], True),
        ([camera(refused=30)] * 100, False),
        ([camera(undecoded=80), *[camera()] * 99], True),
        ([camera(undecoded=900), *[camera()] * 99], False),
    ],
)
def test_few_frames_may_be_dropped_in_all_and_of_each_camera(cameras, keeps_up):
    assert _keeps_up(cameras) == keeps_up
