"""The lock that keeps a GPU quiet while a CUDA graph is recorded."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import wait_for
from videoinfer.devices.capture_lock import CaptureLock


def test_a_recorder_is_alone_and_nobody_deadlocks():
    gate, working, company = CaptureLock(), set(), []

    def work(name):
        for turn in range(60):
            with gate.shared(), gate.shared():
                working.add(name)
                time.sleep(0.0005)
                working.remove(name)
                if (turn + name) % 10 == 0:
                    with gate.exclusive():
                        working.add(name)
                        time.sleep(0.001)
                        company.append(len(working))
                        working.remove(name)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert company == [1] * 36


def test_a_thread_that_waits_outside_lets_a_recording_and_its_helper_through():
    gate, order = CaptureLock(), []

    def record():
        with gate.shared(), gate.exclusive():
            order.append("recorded")

    def help_out():
        with gate.shared():
            order.append("helped")

    with ThreadPoolExecutor(2) as pool, gate.shared():
        pool.submit(record)
        wait_for(lambda: gate._writers)
        helper = pool.submit(help_out)
        with gate.outside():
            helper.result(timeout=10)
        assert gate._inside == {threading.get_ident()}
    assert order == ["recorded", "helped"]
