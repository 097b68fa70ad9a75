"""Ctrl-C and SIGTERM end a command promptly, whatever it is doing."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

_SIGNALS = signal.SIGINT, signal.SIGTERM
# Short, since the system then takes its own time to free a GPU.
_PLUGIN_SECONDS = 0.5
_STUCK_SECONDS = 2.0


class Signals:
    """Until `call` is given something to stop, a signal ends the process, which loses nothing."""

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._received_at: float | None = None

    def __enter__(self) -> Self:
        # Python's own handler would wait for a model that is being built.
        # The first process of a container gets no signal for which it has no handler.
        end = (lambda number, _: os._exit(128 + number)) if os.getpid() == 1 else signal.SIG_DFL
        self._previous = {number: signal.signal(number, end) for number in _SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def received(self) -> bool:
        return self._received_at is not None

    def call(self, stop: Callable[[], None]) -> None:
        def handle(*_: object) -> None:
            self._received_at = self._received_at or time.monotonic()
            stop()
            if time.monotonic() - self._received_at > _STUCK_SECONDS:
                # A dead disk, say. One more signal is then as a crash, which loses little.
                os._exit(1)

        for number in _SIGNALS:
            signal.signal(number, handle)

    def leave_soon(self, exit_status: int, *, has_plugins: bool) -> None:
        """Everything is stored. After a signal, do not wait for batches or for libraries to unload.

        Plugins get a moment to end as Python programs do, since they may have files open.
        """
        if self._received_at is not None:
            sys.stdout.flush()
            if not has_plugins:
                os._exit(exit_status)
            wait = self._received_at + _PLUGIN_SECONDS - time.monotonic()
            timer = threading.Timer(max(wait, 0.1), os._exit, [exit_status])
            timer.daemon = True
            timer.start()
