"""The tracker and a counter together, on scripted boxes whose true counts are known."""

from itertools import pairwise

import numpy as np
import pytest

from tests.support.traffic import CAR, SIZE, TRUCK, traffic
from videoinfer.analytics.counting import LineOptions, TrackCounter, ZoneOptions
from videoinfer.analytics.tracker import StreamTracker, TrackOptions
from videoinfer.util.saved_state import restore_state, save_state

LABELS = ["", "", "car", "", "", "", "", "truck"]
MIDDLE = ZoneOptions(name="middle", points=((0.4, 0.4), (0.6, 0.4), (0.6, 0.6), (0.4, 0.6)))


def gate(x, **options):
    """`in` is to the right."""
    return LineOptions(name="gate", points=((x, 1), (x, 0)), **options)


def detections(*frames):
    """From each frame's boxes, which may go on with a score and a class. The frame cuts them."""
    rows = [[n, *box, *(0.9, CAR)[len(box) - 4 :]] for n, seen in enumerate(frames) for box in seen]
    rows = np.array(rows, float)
    rows[:, 1:5] = rows[:, 1:5].clip(0, SIZE * 2)
    return rows[(rows[:, 3:5] - rows[:, 1:3]).min(axis=1) >= 20]


def count(line_or_zone, rows, fps, labels=LABELS, batch=1000, first_id=0):
    """Gives the events, the totals and the tracker. Between batches, all is saved and restored."""
    options, frames = TrackOptions(), int(rows[-1, 0]) + 3
    events, saved = [], []
    for start, end in pairwise([*range(0, frames, batch), frames]):
        tracker = StreamTracker(options, first_id)
        counter = TrackCounter(line_or_zone, LABELS, options.timeouts[0])
        for state, data in zip((tracker, counter), saved, strict=False):
            state.restore(restore_state(data))
        found = rows[(start <= rows[:, 0]) & (rows[:, 0] < end)]
        offsets = np.searchsorted(found[:, 0], np.arange(start, end + 1))
        spans = np.arange(start, end) / fps, np.ones(end - start, bool), offsets
        xyxy = found[:, 1:5].astype(np.float32)
        tracker.see_frames_of(SIZE)
        ids, _, infos = tracker.update(*spans, xyxy, found[:, 5], found[:, 6], None)
        totals, emitted, _ = counter.update(SIZE, *spans, xyxy, ids, infos, np.isin(LABELS, labels))
        events += [event | {"frame": start + frame} for frame, event in emitted]
        saved = [save_state(state.to_data()) for state in (tracker, counter)]
    return events, totals.at(-1), tracker


def car(x, *rest):
    return x - 50, 300, x + 50, 360, *rest


ONCE = {"in": 1, "out": 0}


@pytest.mark.parametrize("missed", [(), (40, 45), (21, 26), (35, 50), (10, 30), (50, 68)])
def test_a_car_that_waits_on_the_line(missed):
    braking = [640 - 200 * (1 - n / 20) ** 2 for n in range(20)]
    places = [*braking, *[644, 636] * 20, *range(656, 900, 16)]
    frames = [[] if missed and n in range(*missed) else [car(x)] for n, x in enumerate(places)]
    assert count(gate(0.5), detections(*frames), 10)[1] == ONCE


@pytest.mark.parametrize(
    ("side", "step", "fps"),
    [(24, 12, 25), (24, 24, 25), (24, 60, 25), (24, 110, 25), (60, 60, 2), (60, 180, 2)],
)
def test_fast_objects_and_low_rates(side, step, fps):
    frames = [[(x, 300, x + side, 300 + side)] for x in range(10, 1200, step)]
    assert count(gate(0.55), detections([], *frames), fps)[1] == ONCE


def test_a_crossing_before_the_track_has_its_id():
    assert count(gate(0.5), detections([], *[[car(x)] for x in range(620, 900, 40)]), 10)[1] == ONCE


@pytest.mark.parametrize("place", [0.01, 0.03, 0.1, 0.9, 0.97, 0.99])
@pytest.mark.parametrize("step", [5, 30, 120])
@pytest.mark.parametrize("way", ["right", "left", "down", "up"])
def test_a_line_near_the_edge(place, step, way):
    line = gate(place)
    frames = [[car(x)] for x in range(-200, 1500, step)]
    if way in ("down", "up"):
        line = LineOptions(name="gate", points=((0, place), (1, place)))
        frames = [[(500, y - 100, 600, y)] for y in range(-200, 1000, step)]
    frames, expected = (
        (frames, ONCE) if way in ("right", "down") else (frames[::-1], {"in": 0, "out": 1})
    )
    assert count(line, detections(*frames), 10)[1] == expected


@pytest.mark.parametrize(
    "places",
    [
        [None] * 5 + [20, 23, 18, None, None] * 20,
        [*range(400, 70, -10), *range(70, 400, 10)],
        [*range(400, 70, -10), *[70, 72, None, 69] * 20],
        [None] * 5 + [*range(300, 600, 10)],
    ],
    ids=["parked-half-out", "turns-back", "parks-short", "appears-inside"],
)
def test_what_stays_short_of_a_line_near_the_edge(places):
    frames = [[] if x is None else [car(x)] for x in places]
    assert count(gate(0.015), detections(*frames), 10)[1] == {"in": 0, "out": 0}


def test_one_who_stands_and_is_hidden_for_a_while_makes_one_stay():
    shakes = np.random.default_rng(0).normal(0, 2, (250, 4))
    frames = [[] if 100 <= n < 133 else [shakes[n] + (620, 260, 660, 360)] for n in range(250)]
    totals = count(MIDDLE, detections(*frames), 25)[1]
    assert (totals["entered"], totals["left"]) == (1, 0)


def test_hidden_legs_do_not_end_a_stay():
    frames = [[(620, 200, 660, 260 if 20 <= n < 35 else 300)] for n in range(40)]
    assert count(MIDDLE, detections(*frames), 10)[1]["entered"] == 1


def test_one_who_leaves_the_frame_soon_leaves_its_zone():
    whole = ZoneOptions(name="whole", points=((0, 0), (1, 0), (1, 1), (0, 1)))
    frames = [[car(x), (0, 0, 30, 30, 0.1)] for x in range(1000, 1500, 10)]
    events, *_ = count(whole, detections(*frames), 10)
    assert [(event["type"], event["frame"]) for event in events] == [("enter", 0), ("leave", 42)]


@pytest.mark.parametrize("line_or_zone", [gate(0.5), MIDDLE], ids=["line", "zone"])
def test_counts_go_by_the_class_that_a_track_has_mostly_had(line_or_zone):
    frames = [[car(x, 0.9, TRUCK if 500 < x < 700 else CAR)] for x in range(100, 1000, 10)]
    for labels, expected in (LABELS, {"car"}), (["car"], {"car"}), (["truck"], set()):
        events, *_ = count(line_or_zone, detections(*frames), 10, labels)
        assert {event["label"] for event in events} == expected


def test_an_event_has_any_id_exactly():
    rows = detections(*[[car(x)] for x in range(500, 800, 20)])
    [event], *_ = count(gate(0.5), rows, 10, first_id=2**62 + 1)
    assert event["track_id"] == 2**62 + 1


@pytest.mark.parametrize("seed", [11, 12, 13])
def test_noisy_traffic_whatever_the_batches_and_checkpoints(seed):
    truth, found = traffic(seed, seconds=30, has_lights=True)
    paths = [truth[truth[:, 1] == car][:, [2, 4]].mean(axis=1) for car in np.unique(truth[:, 1])]
    crossings = sum(path.min() < 750 and path.max() > 786 for path in paths)
    events, totals, tracker = count(gate(0.6), found, 10)
    assert crossings > 15 and abs(sum(totals.values()) - crossings) <= 1
    assert not tracker.is_rate_too_low
    assert count(gate(0.6), found, 10, batch=7)[:2] == (events, totals)


@pytest.mark.parametrize(("speed", "is_too_low"), [(30, False), (350, True)])
def test_the_rate_is_too_low_only_for_what_moves_fast(speed, is_too_low):
    _, found = traffic(14, fps=1, speed=speed)
    assert count(gate(0.6), found, 1, batch=7)[2].is_rate_too_low == is_too_low


def belt(places, missed=(), spacing=66):
    """Twelve like boxes, of which the first is at each of these places in turn."""
    return [
        [
            (x - spacing * n - 60, 300, x - spacing * n, 360)
            for n in range(12)
            if (frame, n) not in missed
        ]
        for frame, x in enumerate(places)
    ]


def test_a_row_of_parked_cars_that_blink_is_no_camera_move():
    places = range(460, 900, 120)
    halves = [[car(x) for x in places[first::2]] for first in (0, 1)]
    rows = detections(*[[car(x) for x in places]] * 10, *halves * 10)
    _, totals, tracker = count(gate(0.5), rows, 25)
    assert totals == {"in": 0, "out": 0} and tracker.live_ids().tolist() == [0, 1, 2, 3]


def test_a_belt_that_stops_and_starts():
    places = np.cumsum([15 * (frame % 50 < 25) for frame in range(250)])
    missed = set(map(tuple, np.argwhere(np.random.default_rng(0).random((250, 12)) < 0.1)))
    assert count(gate(0.5), detections(*belt(places, missed, 72)), 25)[1] == {"in": 12, "out": 0}


def test_one_that_is_missed_does_not_take_the_box_of_the_next_to_come_in():
    frames = belt(range(0, 1000, 6), missed={(15, 0), (37, 2)})
    assert count(gate(0.03), detections(*frames), 25)[1] == {"in": 12, "out": 0}


def test_false_alarms_in_turn_are_no_bouncing_object():
    frames = [[], [car(500)], [car(800)], [car(480)], [car(790)]]
    assert count(gate(0.5), detections(*frames), 25)[0] == []


def test_a_car_at_the_edge_that_is_partly_hidden_and_then_missed_has_not_left():
    whole, part = [(0, 300, 150, 400)], [(0, 300, 85, 400)]
    frames = [*[whole] * 30, [(0, 300, 130, 400)], part, [], *[whole] * 5]
    assert count(gate(0.015), detections(*frames), 10)[0] == []


def test_a_track_that_is_found_again_near_the_edge_has_not_left():
    frames = [[car(400 - 10 * n)] if n < 15 or n in (27, 29) else [] for n in range(30)]
    assert count(gate(0.015), detections(*frames), 10)[0] == []


def test_those_who_have_gone_through_a_door_do_not_raise_the_max_occupancy():
    # One every two seconds, each of whom is in the zone for 1.3 s and vanishes there.
    places = [range(10 * frame, -100, -200) for frame in range(200)]
    frames = [[car(x) for x in xs if x < 650] for xs in places]
    events, totals, _ = count(MIDDLE, detections(*frames), 10, batch=7)
    assert max(event["occupancy"] for event in events) > 1
    assert (totals["entered"], totals["most"]) == (8, 1)


def test_one_who_is_hidden_while_another_comes_in_counts_once_seen_again():
    first, second = (520, 260, 560, 360), (720, 260, 760, 360)
    frames = [[first]] * 20 + [[second]] * 10 + [[first]] * 5
    assert count(MIDDLE, detections(*frames[:30]), 10, batch=7)[1]["most"] == 1
    assert count(MIDDLE, detections(*frames), 10, batch=7)[1]["most"] == 2
