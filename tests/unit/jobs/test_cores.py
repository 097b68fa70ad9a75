"""When a command keeps to a few cores, and when it spreads out again."""

import os
import threading

import pytest

from tests.support.waiting import wait_for
from videoinfer.jobs import process

ALL = list(range(16))


def load(**busy):
    return {core: busy.get(f"c{core}", 0.1) for core in ALL}


def test_the_quietest_cores_are_kept_while_they_are_enough():
    chooser = process.CoreChooser(ALL)
    for idle_or_busy in 0.1, 9:
        chooser.update(idle_or_busy, load())
        assert chooser.cores == ALL
    chooser.update(2, load(c1=1, c8=1, c14=1))
    assert chooser.cores == [2, 3, 4, 5, 6, 7]
    chooser.update(2, load(c2=1, c3=1))
    assert chooser.cores == [2, 3, 4, 5, 6, 7]


def test_a_process_that_needs_more_tries_ever_more_seldom():
    chooser, narrowed = process.CoreChooser(ALL), []
    for _ in range(200):
        chooser.update(3, dict.fromkeys(ALL, 0.2 if chooser.cores == ALL else 0.9))
        narrowed.append(chooser.cores != ALL)
    assert sum(narrowed[:50]) >= 3 and sum(narrowed[100:]) <= 2


def test_every_thread_is_moved_and_moved_back(monkeypatch):
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        pytest.skip("there is only one core")
    monkeypatch.setattr(process, "_CORES", -1)
    monkeypatch.setattr(process, "_CHECK_SECONDS", 0.02)
    monkeypatch.setattr(
        process.CoreChooser, "update", lambda c, *_: setattr(c, "cores", allowed[:1])
    )
    over = threading.Event()
    other = threading.Thread(target=over.wait, args=[60])
    other.start()
    with process.few_cores(on_gpu=True):
        wait_for(lambda: os.sched_getaffinity(other.native_id) == {allowed[0]})
    assert os.sched_getaffinity(other.native_id) == os.sched_getaffinity(0) == set(allowed)
    over.set()
