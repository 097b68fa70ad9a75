"""Lets a command or a worker end without taking everything apart, which takes seconds."""

import atexit
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

# How the names of plugins' modules begin.
PLUGIN_PREFIX = "videoinfer_plugin_"
_status: int | None = None
_left_open: list[object] = []


def skip_teardown(exit_status: int) -> None:
    """End with this status once threads have been joined and libraries' exit handlers have run.

    A process with plugins ends as Python programs do, since they may have files open.
    """
    global _status
    _status = exit_status


def leave_to_exit(resources: Iterable[object]) -> None:
    """After `skip_teardown`, hold what is slow to free: the system frees it with the process."""
    if _is_skipping():
        _left_open.extend(resources)


def _is_skipping() -> bool:
    return _status is not None and not any(n.startswith(PLUGIN_PREFIX) for n in list(sys.modules))


# Handlers run last to first, so a process imports this before its libraries.
@atexit.register
def _exit_if_asked() -> None:
    if _status is not None and _is_skipping():
        # If output cannot be written, Python's own ending says so.
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(_status)
