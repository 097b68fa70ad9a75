"""For tests of things that happen on other threads and in other processes."""

import secrets
import socket
import time


def wait_for(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause)
    return outcome


def free_port(kind=socket.SOCK_STREAM, port=0):
    """Below the ports that the kernel hands out, which any connection may take meanwhile."""
    while True:
        with socket.socket(type=kind) as probe:
            try:
                probe.bind(("127.0.0.1", port or 20_000 + secrets.randbelow(12_000)))
                return probe.getsockname()[1]
            except OSError:
                if port:
                    raise
