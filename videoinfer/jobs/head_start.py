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
from typing import TYPE_CHECKING

from ..util.process import start_helper
from ..util.threads import start_thread

if TYPE_CHECKING:
    from ..devices.base import Device

# Fewer seldom get workers unasked. See `cluster/sizing.py`.
_MANY_SOURCES = 16


class HeadStart:
    """The driver's start, and a process to become the first worker. See Note [A head start]."""

    def __init__(self) -> None:
        self._spare: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._driver: threading.Thread | None = None

    def begin(self, device: str, engine: str, workers: int | None, source_count: int) -> None:
        """From the user's choices, none of which has been checked yet."""
        if expects_workers := bool(workers or (device != "cpu" and source_count >= _MANY_SOURCES)):
            with suppress(OSError):
                self._spare = start_helper(_stand_by)
                self._spare[1].send((device, engine))
        # A coordinator only counts the GPUs.
        self._driver = _start_driver(device, with_context=not expects_workers)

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


def _start_driver(device: str, *, with_context: bool) -> threading.Thread:
    # Not before the other process has been launched, since it brings NumPy.
    from ..devices.driver import start_cuda

    return start_thread("driver", partial(start_cuda, device, with_context=with_context))


def _import_for(device: str, engine: str) -> None:
    """The worker does all this again, and then tells its coordinator whatever is wrong."""
    _start_driver(device, with_context=True)
    from ..devices import open_device
    from ..engines import preload

    def import_engine(opened: "Device") -> None:
        with suppress(Exception):
            preload(engine, opened)

    import_module("..runtime.core", __package__)
    logging.disable()
    with suppress(Exception):
        # In the background, so that the worker can already read models and open decoders.
        start_thread("importer", import_engine, open_device(device))
    logging.disable(logging.NOTSET)
