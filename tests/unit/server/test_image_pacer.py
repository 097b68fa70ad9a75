from collections import Counter

from videoinfer.server.image_pacer import ImagePacer


def test_a_flood_is_slowed_to_what_the_cameras_can_spare_and_never_stopped():
    """An image takes a millisecond. Cameras drop a frame for each that passes `spare` a second."""
    now, drops, last, started, dropped = 0.0, 0, 0.0, Counter(), Counter()
    pacer, credit = ImagePacer(lambda: drops, lambda: now), 0.0
    while now < 40:
        now += pacer.delay() + 0.001
        phase = int(now // 5)
        spare = (2000, 200, 200, 0, 0, 2000, 2000, 2000, 0)[phase]
        credit, last = min(10, credit + spare * (now - last)) - 1, now
        started[phase] += 1
        if credit < 0:
            credit, drops = 0, drops + 1
            dropped[phase] += 1
    rates = [started[phase] / 5 for phase in range(8)]
    assert rates[0] > 990 and rates[7] > 990 and 19 < rates[4] < 21
    # Unpaced, they would drop 4,000.
    assert 100 < rates[2] < 220 and dropped[2] < 50
