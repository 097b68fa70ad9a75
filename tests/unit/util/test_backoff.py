"""The delays between attempts to connect."""

from videoinfer.util.backoff import Backoff


def test_delays_double_up_to_the_maximum_and_start_again_after_a_reset():
    backoff = Backoff(1, 5, 120)
    for limit in [1, 2, 4, 5, 5]:
        assert limit / 2 <= backoff.after_failure() <= limit
    backoff.reset()
    assert 0.5 <= backoff.after_failure() <= 1


def test_connections_that_are_lost_together_do_not_retry_together():
    assert len({Backoff(1, 5, 120).after_failure() for _ in range(10)}) > 1


def test_a_refused_login_waits_at_least_its_time_and_does_not_count_as_a_failure():
    backoff = Backoff(1, 5, 120)
    assert all(120 < backoff.after_refusal() <= 144 for _ in range(10))
    assert backoff.after_failure() <= 1
