"""The lock that keeps a GPU quiet while a CUDA graph is recorded."""

import time
from concurrent.futures import ThreadPoolExecutor

from videoinfer.devices.gate import Gate


def test_a_recorder_is_alone_and_nobody_deadlocks():
    gate, working, company = Gate(), set(), []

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
