"""The spans that a source's records get, where frames are skipped and some are lost."""

from videoinfer.media.decode.watched import WatchLog


def watched(seen, taken, recorded, *, dropped=(), is_live=False):
    """By the time of each record that has any. Frames are due ten times a second."""
    log, found = WatchLog(), {}
    for seconds in seen:
        log.see(seconds, 0.1)
        spans = log.take() if seconds in taken else None
        if spans and seconds not in dropped:
            own = log.for_records([spans], [0] if seconds in recorded else [], is_live=is_live)
            found |= {seconds: own[0]} if own else {}
    return found


def test_only_a_cameras_records_tell_of_a_pause():
    assert watched(range(30), range(30), [0, 1, 20]) == {}
    assert watched(range(30), range(30), [0, 1, 20], is_live=True) == {20: [(1, 20)]}


def test_a_gap_between_two_samples():
    seen = [*range(4), *range(8, 21)]
    assert watched(seen, [0, 10, 20], [0, 10, 20]) == {10: [(0, 3), (8, 10)]}


def test_a_dropped_sample_leaves_its_time_unwatched():
    samples = range(0, 21, 5)
    found = watched(range(21), samples, [0, 20], dropped=[10], is_live=True)
    assert found == {20: [(0, 5), (10, 20)]}
