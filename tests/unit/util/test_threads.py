"""The pool on which sources take turns."""

import threading

import pytest

from videoinfer.util.threads import PoolTask, SourcePool, executor, is_own_thread


class Counting(PoolTask):
    """Has a turn's work for each time that it is given some."""

    def __init__(self, pool, total):
        super().__init__(pool)
        self.given, self.done, self.total, self.inside = [], 0, total, threading.Lock()

    def is_ready(self):
        return self.done < len(self.given)

    def take_turn(self):
        assert self.inside.acquire(blocking=False) and self.is_ready() and is_own_thread()
        self.done += 1
        self.inside.release()
        return self.done < self.total


@pytest.mark.parametrize("turns_inside", [1, 8])
def test_no_wake_up_is_lost_and_turns_never_overlap(turns_inside):
    def give(task):
        task.given.append(None)
        task.wake()

    errors = []
    pool = SourcePool("test", 3, errors.append, turns_inside=turns_inside)
    tasks = [Counting(pool, 500) for _ in range(5)]
    assert all(task.start() for task in tasks)
    with executor("givers", 4) as givers:
        list(givers.map(give, tasks * 500))
    pool.drain(lambda task: None)
    pool.close()
    assert not errors and [task.done for task in tasks] == [500] * 5
    assert not Counting(pool, 1).start() and not is_own_thread()


def test_a_turn_that_raises_is_its_tasks_last():
    errors = []
    pool = SourcePool("test", 1, errors.append)
    bad, good = Counting(pool, 1), Counting(pool, 1)
    bad.inside.acquire()
    for task in (bad, good):
        task.given.append(None)
        task.start()
    pool.drain(lambda task: None)
    pool.close()
    assert [type(error) for error in errors] == [AssertionError] and good.done == 1
