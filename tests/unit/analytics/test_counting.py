"""Lines and zones on scripted tracks, whose true counts are known."""

import numpy as np
import pytest

from videoinfer.analytics.counting import LineOptions, TrackCounter, ZoneOptions
from videoinfer.analytics.tracker.state import track_infos_of
from videoinfer.util.saved_state import restore_state, save_state

FPS, SIZE = 25, (1000, 1000)
# Boxes are 40 by 120, so the margin is 12 pixels.
LINE = LineOptions(name="door", points=((0.2, 0.5), (0.8, 0.5)))
ZONE = ZoneOptions(name="hall", points=((0.2, 0.4), (0.8, 0.4), (0.8, 0.6), (0.2, 0.6)))


def walk(*stops, step=5):
    """Where the feet are in each frame."""
    legs = [
        np.linspace(start, end, int(np.hypot(*np.subtract(end, start)) / step), endpoint=False)
        for start, end in zip(stops, stops[1:], strict=False)  # noqa: RUF007
    ]
    return [*np.concatenate(legs).tolist(), list(stops[-1])]


def shaken(path, pixels, seed=0):
    return (path + np.random.default_rng(seed).uniform(-pixels, pixels, (len(path), 2))).tolist()


def count(line_or_zone, *paths, batches=(16,), predicted=(), tracked=True, saving=False):
    """A path has None where its object is missed. Gives the events, the totals and the stays."""
    frames, events, stays = max(map(len, paths)), [], []
    new = lambda: TrackCounter(line_or_zone, ["person"], 1.0 if tracked else None)  # noqa: E731
    counter, start = new(), 0
    while start < frames:
        numbers = range(start, min(start + batches[start % len(batches)], frames))
        seen = [
            [(track, *path[n]) for track, path in enumerate(paths) if n < len(path) and path[n]]
            for n in numbers
        ]
        rows = np.array([row for frame in seen for row in frame]).reshape(-1, 3)
        infos = track_infos_of(np.zeros(len(rows), np.int32))
        infos["timeout"] = 1.0
        totals, emitted, dwell = counter.update(
            SIZE,
            np.array(numbers) / FPS,
            np.array([n not in predicted for n in numbers]),
            np.cumsum([0, *map(len, seen)]),
            (rows[:, [1, 2, 1, 2]] + [-20, -120, 20, 0]).astype(np.float32),
            rows[:, 0].astype(np.int64) if tracked else np.full(len(rows), -1),
            infos,
            np.ones(1, bool),
        )
        events += [event | {"frame": start + frame} for frame, event in emitted]
        stays += dwell.tolist()
        start = numbers.stop
        if saving:
            saved, counter = save_state(counter.to_data()), new()
            counter.restore(restore_state(saved))
    return events, totals.at(-1), stays


DOWN = walk((500, 400), (500, 600))
ON_THE_LINE = shaken([[500, 500]] * 200, 11)


def test_an_event_for_a_crossing():
    events, totals, _ = count(LINE, DOWN)
    who = {"name": "door", "track_id": 0, "label": "person"}
    assert events == [{"type": "cross", **who, "direction": "in", "count": 1, "frame": 23}]
    assert totals == {"in": 1, "out": 0}


@pytest.mark.parametrize(
    ("path", "directions"),
    [
        (DOWN[::-1], ["out"]),
        (DOWN + DOWN[::-1] + DOWN, ["in", "out", "in"]),
        (shaken(walk((500, 400), (500, 600), step=0.5), 10), ["in"]),
        (DOWN[:20] + ON_THE_LINE + DOWN[20:], ["in"]),
        (DOWN[:20] + ON_THE_LINE + DOWN[20::-1], []),
        (ON_THE_LINE + DOWN[20:], []),
        (DOWN[:20] + [[500, 500]] * 50 + DOWN[20:], ["in"]),
        (DOWN[:10] + [None] * 20 + DOWN[30:], ["in"]),
        (DOWN[:10] + [None] * 30 + DOWN[30:], []),
        ([[500, 100], [500, 900]], ["in"]),
        (walk((900, 400), (900, 600)), []),
        (walk((500, 400), (900, 450), (900, 550), (500, 600), (500, 400)), ["out"]),
        (walk((790, 400), (790, 505), (850, 505), (850, 600)), ["in"]),
        (walk((850, 400), (850, 505), (700, 505), (700, 600)), []),
        (walk((790, 400), (790, 505), (780, 495), (850, 495), (850, 600)), []),
    ],
    ids="up thrice jitter loiters turns-back starts-on-it stands-on-it lost lost-too-long leaps "
    "beside around-and-back through-then-aside aside-then-behind back-then-around".split(),
)
def test_crossings(path, directions):
    events, totals, _ = count(LINE, path)
    assert [event["direction"] for event in events] == directions
    assert totals == {way: directions.count(way) for way in ("in", "out")}


def test_in_is_to_the_right_of_the_line():
    upwards = LineOptions(name="up", points=((0.5, 0.9), (0.5, 0.1)), anchor="center")
    assert count(upwards, walk((400, 500), (600, 500)))[1] == {"in": 1, "out": 0}


def test_the_anchor_decides():
    path = walk((500, 400), (500, 540))
    by_top = LineOptions(name="door", points=LINE.points, anchor="top")
    assert count(LINE, path)[1]["in"] == 1 and count(by_top, path)[1]["in"] == 0


def test_a_prediction_that_overshoots_counts_for_nothing():
    path = [*DOWN[:19], [500, 530], [500, 590], *DOWN[18::-1]]
    assert count(LINE, path)[1] == {"in": 1, "out": 1}
    assert count(LINE, path, predicted={19, 20})[1] == {"in": 0, "out": 0}


THROUGH = walk((500, 300), (500, 700))


def test_a_stay_in_a_zone():
    events, totals, stays = count(ZONE, THROUGH)
    who = {"name": "hall", "track_id": 0, "label": "person"}
    assert events == [
        {"type": "enter", **who, "occupancy": 1, "frame": 20},
        {"type": "leave", **who, "occupancy": 0, "dwell_seconds": 1.72, "frame": 63},
    ]
    assert totals == {"occupancy": 0, "most": 1, "entered": 1, "left": 1, "dwell_seconds": 1.72}
    np.testing.assert_allclose(stays, [np.nan] * 20 + [*np.arange(43) / FPS] + [np.nan] * 18, 1e-6)


@pytest.mark.parametrize(
    ("path", "entered", "left"),
    [
        (shaken([[500, 400]] * 300, 11), 1, 0),
        (shaken(walk((500, 300), (500, 700), step=0.5), 5), 1, 1),
        (THROUGH + THROUGH[::-1], 2, 2),
        (THROUGH[:30] + [None] * 20 + THROUGH[50:], 1, 1),
        (walk((100, 300), (100, 700)), 0, 0),
    ],
    ids="loiters-on-the-edge jitter twice lost beside".split(),
)
def test_visits(path, entered, left):
    totals = count(ZONE, path)[1]
    assert (totals["entered"], totals["left"], totals["occupancy"]) == (
        entered,
        left,
        entered - left,
    )


def test_one_that_vanishes_inside_leaves_when_its_track_is_lost():
    events, *_ = count(ZONE, THROUGH[:41] + [None] * 60)
    assert (events[1]["frame"], events[1]["dwell_seconds"]) == (66, 0.8)


STANDS, HIDDEN = [[500, 500]], [None]


@pytest.mark.parametrize(
    ("path", "predicted", "lingers"),
    [
        (HIDDEN * 7 + STANDS * 200, (), [(57, 2.0)]),
        (STANDS * 50 + [[500, 900]], (), []),
        ((STANDS * 60 + [[500, 900]]) * 2, (), [(50, 2.0), (111, 2.0)]),
        (STANDS * 40 + HIDDEN * 20 + STANDS * 50, (), [(60, 2.4)]),
        (STANDS * 40 + HIDDEN * 100, (), []),
        (STANDS * 40 + HIDDEN * 20 + [[500, 900]], (), []),
        (STANDS * 60 + HIDDEN * 50, range(45, 60), []),
    ],
    ids="once too-short two-stays hidden gone found-outside only-predicted".split(),
)
def test_lingering(path, predicted, lingers):
    zone = ZoneOptions(name="hall", points=ZONE.points, linger_seconds=2)
    events, totals, _ = count(zone, path, predicted=predicted, batches=(1, 7, 3), saving=True)
    who = {"type": "linger", "name": "hall", "track_id": 0, "label": "person"}
    expected = [who | {"dwell_seconds": stay, "frame": frame} for frame, stay in lingers]
    assert [event for event in events if event["type"] == "linger"] == expected
    assert totals == count(ZONE, path, predicted=predicted)[1]


def test_a_concave_zone_and_the_edge_of_the_frame():
    corners = (0, 0.5), (0.3, 0.5), (0.3, 0.9), (0.7, 0.9), (0.7, 0.5), (1, 0.5), (1, 1), (0, 1)
    u_shape = ZoneOptions(name="u", points=corners)
    assert count(u_shape, walk((100, 700), (900, 700)))[1]["entered"] == 2
    assert count(u_shape, [[500, 1000]])[1]["occupancy"] == 1


def test_without_tracks_a_zone_has_only_its_occupancy():
    events, totals, _ = count(ZONE, THROUGH, THROUGH[10:], [[300, 500]] * 81, tracked=False)
    assert not events
    assert totals == {"occupancy": 1, "most": 3, "entered": 0, "left": 0, "dwell_seconds": 0}


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_whatever_the_batches_and_checkpoints(seed):
    rng, paths, truth = np.random.default_rng(seed), [], {"in": 0, "out": 0}
    for person in range(40):
        x, goes_in = rng.uniform(250, 750), bool(rng.integers(2))
        path = walk((x, 300), (x, 500)) + [[x, 500]] * rng.integers(60) + walk((x, 500), (x, 700))
        path = shaken(path if goes_in else path[::-1], 5, person)
        missed = (rng.random(len(path)) < 0.3) & (np.arange(len(path)) % 10 > 0)
        path = [None if gone else point for point, gone in zip(path, missed, strict=True)]
        paths.append([None] * rng.integers(100) + path)
        truth["in" if goes_in else "out"] += 1
    for line_or_zone, expected in (
        (LINE, truth),
        (ZONE, {"entered": 40, "left": 40, "occupancy": 0}),
    ):
        events, totals, _ = count(line_or_zone, *paths)
        assert totals.items() >= expected.items()
        assert count(line_or_zone, *paths, batches=(1, 7, 3), saving=True)[:2] == (events, totals)
