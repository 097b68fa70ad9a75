"""Settings of the whole process, which a command or a worker may make and a library may not."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .cores import few_cores


def allow_many_descriptors() -> None:
    """A source takes two or three, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


@contextmanager
def at_speed(device_name: str) -> Iterator[None]:
    """For the time when the models are loaded and frames are flowing."""
    thresholds = gc.get_threshold()
    # A full collection would go through all that the libraries hold, and stall every thread.
    gc.freeze()
    # Frames make many small containers and no cycles.
    gc.set_threshold(10_000)
    try:
        with few_cores(on_gpu=device_name != "cpu"):
            yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
