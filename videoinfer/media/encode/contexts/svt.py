"""Keeps SVT-AV1 from changing the process that opens it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def svt_restrained() -> Iterator[None]:
    """Open an encoder inside this.

    Under root, SVT-AV1 gives its threads and its caller the highest real-time priority. Whatever
    the caller starts inherits that, and nothing else on the machine gets a core while they work.
    """
    # It prints to stderr by itself, and this is its only switch.
    os.environ.setdefault("SVT_LOG", "0")
    if sys.platform != "linux":
        yield
        return
    usual, earlier = _scheduling(0), _threads()
    try:
        yield
    finally:
        if (imposed := _scheduling(0)) != usual:
            for thread in (*(_threads() - earlier), 0):
                with suppress(ProcessLookupError):
                    if _scheduling(thread) == imposed:
                        os.sched_setscheduler(thread, *usual)


def _threads() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


def _scheduling(thread: int) -> tuple[int, os.sched_param]:
    """0 is the calling thread."""
    return os.sched_getscheduler(thread), os.sched_getparam(thread)
