from collections import Counter
from types import SimpleNamespace

import pytest

from videoinfer.server.image_pacer import ImagePacer


def camera(is_behind=False, state="running"):
    return SimpleNamespace(is_behind=is_behind, state=state)


def test_a_flood_is_slowed_to_what_the_cameras_can_spare_and_never_stopped():
    """An image takes a millisecond. Frames are 2 ms later for each that passes `spare` a second."""
    now, lag, started, worst, gate = 0.0, 0.0, Counter(), Counter(), camera()
    pacer = ImagePacer(lambda: [gate], lambda: now)
    while now < 40:
        now += (seconds := pacer.delay(1) + 0.001)
        phase = int(now // 5)
        spare = (2000, 200, 200, 0, 0, 2000, 2000, 2000, 0)[phase]
        lag = min(0.25, max(0, lag + 0.002 * (1 - spare * seconds)))
        gate.is_behind = lag > 0.06
        started[phase] += 1
        worst[phase] = max(worst[phase], lag)
    rates = [started[phase] / 5 for phase in range(8)]
    assert rates[0] > 990 and rates[6] > 990 and 9 < rates[4] < 11
    # At 0.25 s, frames are dropped.
    assert 100 < rates[2] < 220 and worst[2] < 0.15


@pytest.mark.parametrize(
    ("cameras", "pixels", "rate"),
    [
        ([], 1, 1000),
        ([camera(True), camera()], 1, 1000),
        ([camera(True, "reconnecting")], 1, 1000),
        ([camera(True), camera(True), camera()], 1, 10),
        ([camera(True)], 2_500_000, 2),
    ],
)
def test_it_takes_most_of_the_running_cameras_and_counts_pixels(cameras, pixels, rate):
    now, started = 0.0, 0
    pacer = ImagePacer(lambda: cameras, lambda: now)
    while now < 20:
        now += pacer.delay(pixels) + 0.001
        started += now > 10
    assert started / 10 == pytest.approx(rate, rel=0.1)
