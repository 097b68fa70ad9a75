"""Speeds of scripted tracks in perspective, whose true speeds are known."""

import re

import numpy as np
import pytest

from tests.support.perspective import CAR, PERSON, PinholeCamera, jittered, journey
from videoinfer.analytics.ground import SpeedOptions
from videoinfer.analytics.speed import SpeedMeter
from videoinfer.errors import SettingsError
from videoinfer.util.options import parse_options
from videoinfer.util.saved_state import restore_state, save_state

BRIDGE, ROAD = PinholeCamera(8, 14, 1100), [[-4, 16], [4, 16], [4, 60], [-4, 60]]
POLE, STREET = PinholeCamera(6, 15, 900, 10, 3), [[-8, 18], [12, 18], [12, 30], [-8, 30], [2, 24]]
WALL, YARD = PinholeCamera(3, 15, 900), [[-2, 6], [2, 6], [3, 15], [-3, 15]]
DRONE, SQUARE = PinholeCamera(60, 90, 1000), [[-20, -15], [20, -15], [20, 15], [-20, 15]]
# All but one begin or end beyond the frame's edge.
SCENES = {
    "towards": (BRIDGE, ROAD, (2, 90), (2, 12), CAR, [30, 130]),
    "away": (BRIDGE, ROAD, (2, 12), (-2, 90), CAR, [30, 130]),
    "across": (POLE, STREET, (-14, 25), (22, 22), CAR, [15, 60]),
    "walker": (WALL, YARD, (-6, 6), (3, 14), PERSON, [4, 12]),
    "from above": (DRONE, SQUARE, (-30, -10), (30, 10), CAR, [10, 80]),
}


def measure(
    boxes,
    fps=25,
    camera=BRIDGE,
    options=None,
    *,
    times=None,
    detected=None,
    batch=None,
    rough=False,
):
    """Of one track. With `batch`, its meter is saved and restored after so many frames."""
    options = SpeedOptions(**options or camera.calibration(ROAD))
    count, meter, speeds = len(boxes), SpeedMeter(options), []
    times = np.arange(count) / fps if times is None else times
    detected = np.ones(count, bool) if detected is None else detected
    xyxy = boxes.clip(0, camera.size * 2).astype(np.float32)
    for start in range(0, count, batch or count):
        own = slice(start, start + (batch or count))
        tracks = np.zeros(len(xyxy[own]), np.int64)
        frames = times[own], detected[own], np.arange(len(tracks) + 1)
        speeds.append(meter.update(camera.size, *frames, xyxy[own], tracks, tracks[:1]))
        saved, meter = save_state(meter.to_data()), SpeedMeter(options)
        meter.restore(restore_state(saved))
    return np.hstack(speeds)[int(rough)]


def known(speeds):
    return speeds[np.isfinite(speeds)]


def driving(kmh=60, fps=25):
    return BRIDGE.boxes(journey((2, 70), (2, 16), kmh, fps))


@pytest.mark.parametrize("fps", [5, 12.5, 30, 60])
@pytest.mark.parametrize("scene", SCENES)
def test_speeds_are_within_3_percent(scene, fps):
    camera, metres, start, end, sides, speeds = SCENES[scene]
    for kmh in speeds:
        boxes = camera.boxes(journey(start, end, kmh, fps), sides)
        given = fps, camera, camera.calibration(metres)
        exact = measure(boxes, *given)
        assert np.isfinite(exact).mean() > 0.55
        np.testing.assert_allclose(known(exact), kmh, rtol=0.03)
        # With jitter a frame may be further off, but a track is not, and there is no bias.
        tracks = [known(measure(jittered(boxes, 0.02, seed), *given)) for seed in range(10)]
        np.testing.assert_allclose([own.mean() for own in tracks], kmh, rtol=0.03)
        errors = np.concatenate(tracks) / kmh - 1
        assert abs(errors.mean()) < 0.01 and np.median(abs(errors)) < 0.02


@pytest.mark.parametrize(("share", "memory"), [(0, 0), (0.03, 0), (0.02, 0.8)])
@pytest.mark.parametrize("fps", [0.2, 2, 25])
def test_one_that_stands_has_no_speed_however_its_box_shakes(fps, share, memory):
    for distance in 16, 40, 200:
        speeds = measure(jittered(BRIDGE.boxes([(2, distance)] * 500), share, 1, memory), fps)
        assert not known(speeds).any()
        assert distance > 100 or (speeds == 0).mean() > 0.85


@pytest.mark.parametrize("frames", [1, 10, 40])
@pytest.mark.parametrize(("side", "pixels"), [(0, 25), (3, -25)], ids=["left", "bottom"])
def test_being_partly_hidden_is_no_movement(side, pixels, frames):
    boxes = BRIDGE.boxes([(2, 30)] * 250)
    boxes[:, side] += pixels * np.clip((np.arange(250) - 80) / frames, 0, 1)
    speeds = measure(jittered(boxes, 0.01))
    assert not known(speeds).any() and speeds[-1] == 0


def test_jumps_gaps_and_predictions_change_nothing():
    boxes = driving(40)
    boxes[50, [1, 3]] += 40
    boxes[70:90, 3] -= 0.4 * (boxes[70:90, 3] - boxes[70:90, 1])
    np.testing.assert_allclose(measure(boxes)[20:70], 40, rtol=0.01)
    np.testing.assert_allclose(measure(boxes)[115:], 40, rtol=0.01)
    frames = np.r_[:30, 70:120:3]
    np.testing.assert_allclose(measure(driving(40)[frames], times=frames / 25)[20:], 40, rtol=0.01)
    boxes, detected = driving(40), np.arange(len(boxes)) % 5 == 0
    boxes[~detected] += 30
    np.testing.assert_allclose(measure(boxes, detected=detected)[20:], 40, rtol=0.01)


def test_a_car_that_brakes_waits_and_drives_on():
    seconds = np.arange(0, 20, 0.04)
    kmh = np.interp(seconds, [1, 6, 12, 15], [40, 0, 0, 15])
    boxes = BRIDGE.boxes(np.column_stack([0 * kmh, 80 - np.cumsum(kmh) * 0.04 / 3.6]))
    speeds = measure(boxes)
    # It lags by half of its window, and some more.
    assert np.nanmax(abs(speeds - kmh)) < 8
    assert (speeds[(seconds > 7.5) & (seconds < 12)] == 0).all()
    np.testing.assert_allclose(speeds[seconds > 17], 15, rtol=0.03)
    # Behind a motion gate, no frame comes while it waits.
    passed = (seconds < 7) | (seconds > 12.2)
    gated = measure(boxes[passed], times=seconds[passed])
    assert np.nanmax(abs(gated - kmh[passed])) < 8


@pytest.mark.parametrize(("before", "after"), [(20, 40), (45, 20), (0, 40)])
def test_a_change_of_speed_is_not_taken_for_jitter(before, after):
    kmh = np.repeat([before, after], [50, 100])
    boxes = BRIDGE.boxes(np.column_stack([0 * kmh, 70 - np.cumsum(kmh) / 25 / 3.6]))
    np.testing.assert_allclose(measure(boxes.round())[90:], after, rtol=0.03)


@pytest.mark.parametrize("fps", [5, 25])
def test_events_have_a_rough_speed_long_before_objects_have_one(fps):
    boxes = BRIDGE.boxes(journey((2, 16), (2, 40), 50, fps)).round()
    early = fps // 5
    assert np.isnan(measure(boxes, fps)[early])
    np.testing.assert_allclose(measure(boxes, fps, rough=True)[early:], 50, rtol=0.03)


def test_what_it_did_in_a_long_gap_is_not_known():
    times = np.arange(81) / 25 + (np.arange(81) >= 40) * 8
    speeds = measure(driving()[:81], times=times)
    np.testing.assert_allclose(known(speeds[50:]), 60, rtol=0.01)
    boxes = driving()[np.r_[:20, 60:80]]
    speeds = measure(boxes, times=times[20:60])
    assert np.isnan(speeds[20:24]).all()
    np.testing.assert_allclose(known(speeds), 60, rtol=0.01)


def test_a_speed_holds_for_a_while_at_the_edge_and_there_is_none_above_the_horizon():
    boxes = BRIDGE.boxes(journey((2, 40), (2, 12), 60, 25))
    speeds = measure(np.vstack([boxes, np.tile(boxes[-1], (60, 1))]))
    assert boxes[-1, 3] > 720
    assert speeds[len(boxes)] == pytest.approx(60, rel=0.01) and np.isnan(speeds[-1])
    flying = np.array([100.0, 20, 140, 60]) + np.arange(50)[:, None] * [5, 0, 5, 0]
    assert np.isnan(measure(flying)).all()


def test_the_ground_may_be_mirrored_turned_and_far_from_its_origin():
    boxes, options = jittered(driving(), 0.01), BRIDGE.calibration(ROAD)
    on_map = np.array(ROAD) @ [[0.6, 0.8], [0.8, -0.6]] + [631_420.5, 5_835_108.25]
    speeds = measure(boxes, options=options | {"metres": on_map.tolist()})
    np.testing.assert_allclose(speeds, measure(boxes), rtol=1e-4)


def test_batches_and_checkpoints_change_nothing():
    boxes = jittered(driving(30), 0.03)
    for batch in 1, 7:
        np.testing.assert_array_equal(measure(boxes, batch=batch), measure(boxes))


def test_tracks_are_kept_apart_and_forgotten_once_they_end():
    meter, fast, slow = SpeedMeter(SpeedOptions(**BRIDGE.calibration(ROAD))), driving(), driving(30)
    for turn in range(20):
        tracks = np.array([2 * turn + 1, -1, 2 * turn])
        xyxy = np.stack([fast[:30], fast[:30], slow[:30]], 1).reshape(-1, 4).astype(np.float32)
        frames = turn * 2 + np.arange(30) / 25, np.ones(30, bool), np.arange(31) * 3
        speeds = meter.update(BRIDGE.size, *frames, xyxy, np.tile(tracks, 30), tracks[::2].copy())
        np.testing.assert_allclose(speeds[0, -3:], [60, np.nan, 30], rtol=0.01)
        assert meter.to_data()["id"].tolist() == [2 * turn, 2 * turn + 1]


POINTS = BRIDGE.calibration(ROAD)["points"]
MORE = [*ROAD, [0, 25], [4, 35]]


@pytest.mark.parametrize(
    ("points", "metres", "message"),
    [
        (POINTS[:3], ROAD[:3], "four or more points, and as many metres; there are 3 and 3"),
        (POINTS, MORE, "there are 4 and 6"),
        (np.multiply(POINTS, 720), ROAD, "divide pixels by the width and height"),
        (POINTS, np.array(ROAD)[[0, 1, 3, 2]], "give points and metres in the same order"),
        (BRIDGE.calibration(MORE)["points"], np.array(MORE)[[0, 1, 2, 3, 5, 4]], "the same order"),
        (BRIDGE.calibration(MORE)["points"], [*MORE[:5], [4, 25]], "disagree by"),
        (POINTS, np.array(ROAD)[[0, 2, 1, 3]], "give points and metres in the same order"),
        (POINTS, [*ROAD[:3], [2, 20]], "no camera sees the ground like that"),
        (POINTS, [[0, 0], [0, 1], [0, 2], [0, 3]], "metres lie on one line"),
        (POINTS, [*ROAD[:3], [4, 30]], "lie on one line"),
        (POINTS, [*ROAD[:3], ROAD[0]], "lie on one line"),
        ([[0.1, 0.1], [0.333, 0.5], [0.567, 0.9], [0.9, 0.5]], ROAD, "lie on one line"),
        ([[0, 0], [0.5, 0], [1, 0], [0, 1]], [[0, 0], [5, 0], [10, 0], [0, 9]], "lie on one line"),
        (POINTS, np.divide(ROAD, 111_000) + 52, "convert degrees of latitude and longitude"),
        (POINTS, [*ROAD[:3], [np.inf, 0]], "metres must be numbers"),
    ],
)
def test_mistakes(points, metres, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        parse_options(SpeedOptions, {"points": points, "metres": metres}, "speed")
