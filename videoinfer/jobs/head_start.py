"""What a command sets going before it imports the pipeline. It must itself import next to nothing.

Note [A head start]: most of a start is imports, which hold the GIL. So the GPU's driver starts on a
thread beside them, and the first worker's imports run beside the coordinator's. Whether there will
be workers is only a guess by then, and a wrong one costs nothing but the head start.
"""

import logging
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection

from ..devices.driver import start_cuda
from ..devices.platforms import platforms_present
from ..util.process import start_helper
from ..util.threads import start_thread

# Fewer seldom get workers unasked. See `cluster/sizing.py`.
_MANY_SOURCES = 16


class HeadStart:
    """The driver's start, and a process to become the first worker. See Note [A head start]."""

    def __init__(self) -> None:
        self._spare: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._driver: threading.Thread | None = None

    def begin(self, device: str, engine: str, workers: int | None, source_count: int) -> None:
        """From the user's choices, none of which has been checked yet."""
        on_gpu = device != "cpu" and bool(platforms_present())
        if expects_workers := bool(workers or (on_gpu and source_count >= _MANY_SOURCES)):
            with suppress(OSError):
                self._spare = start_helper(_stand_by)
                self._spare[1].send((device, engine))
        # A coordinator only counts the GPUs.
        start = partial(start_cuda, device, with_context=not expects_workers)
        self._driver = start_thread("driver", start)

    def start_helper(
        self, serve: Callable[[Connection], object]
    ) -> tuple[subprocess.Popen[bytes], Connection]:
        """As the function of that name. The first call gets the process that is standing by."""
        spare, self._spare = self._spare, None
        if spare is None:
            return start_helper(serve)
        # If it has died, the caller finds that out as for any helper.
        with suppress(ConnectionError):
            spare[1].send((serve.__module__, serve.__name__))
        return spare

    def close(self) -> None:
        """End the process that is standing by, if it has not been taken."""
        spare, self._spare = self._spare, None
        if spare:
            spare[0].kill()
            spare[1].close()
            spare[0].wait()
        if self._driver:
            self._driver.join()


def _stand_by(connection: Connection) -> None:
    try:
        _import_for(*connection.recv())
        module, function = connection.recv()
    except (EOFError, ConnectionError):
        return
    getattr(import_module(module), function)(connection)


def _import_for(device: str, engine: str) -> None:
    start_thread("driver", partial(start_cuda, device, with_context=True))
    # The worker does all this again, and then tells its coordinator what there is to tell.
    logging.disable()
    with suppress(Exception):
        from ..devices import open_device
        from ..engines import preload

        import_module("..runtime.core", __package__)
        preload(engine, open_device(device))
    logging.disable(logging.NOTSET)
