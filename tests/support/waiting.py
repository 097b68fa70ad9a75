"""For tests of things that happen on other threads and in other processes."""

import socket
import time


def wait_for(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause)
    return outcome


def free_port(kind=socket.SOCK_STREAM, port=0):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", port))
        return probe.getsockname()[1]
