"""Lets a command or a worker end without taking its libraries apart, which takes up to seconds."""

import atexit
import os
import sys
from contextlib import suppress

# How the names of plugins' modules begin.
PLUGIN_PREFIX = "videoinfer_plugin_"
_status: int | None = None


def skip_teardown(exit_status: int) -> None:
    """End with this status once threads have been joined and libraries' exit handlers have run.

    A process with plugins ends as Python programs do, since they may have files open.
    """
    global _status
    if not any(name.startswith(PLUGIN_PREFIX) for name in list(sys.modules)):
        _status = exit_status


# Handlers run last to first, so a process imports this before its libraries.
@atexit.register
def _exit_if_asked() -> None:
    if _status is not None:
        # If output cannot be written, Python's own ending says so.
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(_status)
