"""The lock that keeps a GPU quiet while a CUDA graph is recorded."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import wait_for
from videoinfer.devices.capture_lock import CaptureLock


def test_a_recorder_is_alone_and_nobody_deadlocks():
    lock, working, company = CaptureLock(), set(), []

    def work(name):
        for turn in range(60):
            with lock.shared(), lock.shared():
                working.add(name)
                time.sleep(0.0005)
                working.remove(name)
                if (turn + name) % 10 == 0:
                    with lock.exclusive():
                        working.add(name)
                        time.sleep(0.001)
                        company.append(len(working))
                        working.remove(name)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert company == [1] * 36


def test_a_thread_that_waits_outside_lets_a_capture_and_its_helper_through():
    lock, order = CaptureLock(), []

    def record():
        with lock.shared(), lock.exclusive():
            order.append("recorded")

    def help_out():
        with lock.shared():
            order.append("helped")

    with ThreadPoolExecutor(2) as pool, lock.shared():
        pool.submit(record)
        wait_for(lambda: lock._writers)
        helper = pool.submit(help_out)
        with lock.outside():
            helper.result(timeout=10)
        assert lock._inside == {threading.get_ident()}
    assert order == ["recorded", "helped"]
