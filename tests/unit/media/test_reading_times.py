"""Seeded properties of timestamp repair."""

import random
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
from av.video.frame import PictureType

from videoinfer.media.decode.timestamps import Clock, Timestamps

SEEDS = range(200)


def times_of(stamps, clock=None):
    clock = clock or Clock(tick_seconds=0.001, frame_seconds=0.04)
    return [clock.advance(*pair) for pair in pairwise([*stamps, None])]


def test_times_start_at_zero_and_rise_whatever_comes():
    for seed in SEEDS:
        rng = random.Random(seed)
        choices = [None, 0, 40, 41, 2**40, -(2**40)]
        stamps = [rng.choice([*choices, rng.randrange(2000), 40 * n]) for n in range(60)]
        times = times_of(stamps)
        assert times[0] == 0 and all(a < b for a, b in pairwise(times)), seed


def test_sound_timestamps_are_left_alone():
    for seed in SEEDS:
        rng = random.Random(seed)
        gaps = rng.choices([1, 17, 33, 40, 250, 3_600_000], k=60)
        stamps = list(accumulate(gaps, initial=rng.randrange(-(2**33), 2**33)))
        assert times_of(stamps) == pytest.approx([(s - stamps[0]) / 1000 for s in stamps]), seed


def test_lone_faults_leave_no_trace_at_a_steady_rate():
    for seed in SEEDS:
        rng = random.Random(seed)
        stamps = [10**9 + 40 * n for n in range(100)]
        for at in rng.sample(range(3, 97, 4), 8):
            fault = rng.choice(["missing", "repeated", "ahead", "behind", "reset"])
            jump = rng.randrange(200, 10**7)
            if fault == "reset":
                stamps[at:] = [stamp and stamp - jump - 10**7 for stamp in stamps[at:]]
            else:
                stamps[at] = {
                    "missing": None,
                    "repeated": stamps[at - 1],
                    "ahead": stamps[at] + jump,
                    "behind": stamps[at] - jump,
                }[fault]
        assert times_of(stamps) == pytest.approx([0.04 * n for n in range(100)]), seed


def test_a_clock_that_ticks_once_a_second():
    times = times_of([n // 25 * 1000 for n in range(100)])
    assert times == pytest.approx([0.04 * n for n in range(100)])


def test_a_restored_clock_goes_on_alike():
    for seed in SEEDS:
        rng = random.Random(seed)
        stamps = [rng.choice([None, 0, 40 * n, 40 * n, rng.randrange(999)]) for n in range(30)]
        first, second, cut = Clock(0.001, 0.04), Clock(0.001, 0.04), rng.randrange(29)
        for pair in pairwise(stamps[: cut + 1]):
            first.advance(*pair)
        second.restore(first.state())
        assert times_of(stamps[cut:], second) == times_of(stamps)[cut:], seed


def coding_order(rng):
    """Frames by their place in display order, and which are B-frames, in random pyramids."""

    def between(low, high):
        if high - low < 2:
            return []
        middle = rng.randrange(low + 1, high)
        return [middle, *between(low, middle), *between(middle, high)]

    anchors = list(accumulate(rng.choices(range(1, 9), k=20), initial=0))
    order = [0] + [n for low, high in pairwise(anchors) for n in [high, *between(low, high)]]
    return order, set(order) - set(anchors)


@pytest.mark.parametrize("stored", ["display order", "decoding order", "frames lost"])
def test_reordered_frames_get_their_own_times(stored):
    for seed in SEEDS:
        rng = random.Random(seed)
        order, b_frames = coding_order(rng)
        true = list(accumulate(rng.choices([20, 40, 100], k=len(order))))
        lost = set(rng.sample(order, 6)) if stored == "frames lost" else set()
        timestamps, fed, ahead = Timestamps(outlier_ticks=2000), 0, rng.randrange(16)
        for shown in sorted(set(order) - lost):
            number = order.index(shown)
            while fed <= min(number + ahead, len(order) - 1):
                timestamps.put(fed, true[fed if stored == "decoding order" else order[fed]])
                fed += 1
            frame = SimpleNamespace(pict_type=PictureType.B if shown in b_frames else PictureType.P)
            assert timestamps.take(number, frame) == true[shown], seed
