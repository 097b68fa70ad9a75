"""The process that stands by to become the first worker."""

import os
import sys
from contextlib import closing

import psutil
import pytest

from videoinfer.jobs.head_start import HeadStart


def tell(connection):
    connection.send((os.getpid(), "videoinfer.runtime.core" in sys.modules))


@pytest.fixture
def begun():
    """Gives the new processes too."""
    before = set(psutil.Process().children())

    def begin(*choices):
        start.begin(*choices)
        return start, set(psutil.Process().children()) - before

    with closing(HeadStart()) as start:
        yield begin


@pytest.mark.parametrize("engine", ["auto", "mistyped"])
def test_the_first_helper_is_the_one_that_stood_by(begun, engine, capfd):
    start, [spare] = begun("cpu", engine, 2, 5)
    process, connection = start.start_helper(tell)
    start.close()
    with connection:
        assert connection.recv() == (spare.pid, True)
    assert process.wait() == 0
    assert capfd.readouterr() == ("", "")


def test_one_that_died_is_seen_to_have(begun):
    start, [spare] = begun("cpu", "auto", 2, 5)
    spare.kill()
    process, connection = start.start_helper(tell)
    with connection, pytest.raises((EOFError, ConnectionError)):
        connection.recv()
    assert process.wait() == -9


@pytest.mark.parametrize(
    ("device", "workers", "source_count", "expected"),
    [("auto", None, 96, 1), ("auto", None, 2, 0), ("cpu", None, 96, 0), ("cpu", 2, 2, 1)],
)
def test_one_stands_by_where_workers_are_likely_and_ends_if_unused(
    begun, device, workers, source_count, expected
):
    start, spares = begun(device, "auto", workers, source_count)
    start.close()
    assert [spare.is_running() for spare in spares] == [False] * expected
