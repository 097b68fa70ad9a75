"""What commands share: arguments and flags, how they report, and how a signal ends them."""

import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

import typer
from rich.console import Console
from rich.text import Text

from ..engines import engine_names
from ..errors import VideoInferError, describe_error
from ..util.urls import hide_logins

FolderArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="The --out of a job or server.")
]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="As for run --model.")]
DeviceFlag = Annotated[str, typer.Option("--device", help="auto, cpu, cuda:N or hip:N.")]
EngineFlag = Annotated[str, typer.Option("--engine", help=f"{engine_names()}.")]
DecoderFlag = Annotated[
    str, typer.Option("--decoder", help="auto, software, nvdec, vaapi[:NODE] or rocdecode.")
]
PluginFlag = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin", metavar="FILE.py", help="Heads and callbacks that the script may name."
    ),
]
SkipCheckFlag = Annotated[
    bool,
    typer.Option(
        "--skip-engine-check", help="Use an engine even if it disagrees with ONNX Runtime."
    ),
]

messages = Console(stderr=True, highlight=False)
_SIGNALS = signal.SIGINT, signal.SIGTERM
# Short, since the system then takes its own time to free a GPU.
_PLUGIN_SECONDS = 0.5
_STUCK_SECONDS = 2.0


def plain(text: str, style: str = "") -> Text:
    """Names from files and models as mere text: no markup, and no codes for the terminal."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text), style)


class _Handler(logging.Handler):
    """Shows the package's log on the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        messages.print(plain(record.getMessage(), style), soft_wrap=True)


@contextmanager
def reporting(exit_status: int, advice: str = "") -> Iterator[None]:
    """Show the package's log, and end with one message on an expected error."""
    logger, handler = logging.getLogger("videoinfer"), _Handler(logging.INFO)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    except (VideoInferError, MemoryError) as error:
        messages.print(plain(f"error: {hide_logins(describe_error(error))}", "red"), soft_wrap=True)
        if advice:
            messages.print(plain(advice), soft_wrap=True)
        raise typer.Exit(exit_status) from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class Signals:
    """Until `call` is given something to stop, a signal ends the process, which loses nothing."""

    received_at: float | None = None

    def __enter__(self) -> Self:
        # Python's own handler would wait for a model that is being built.
        # The first process of a container gets no signal for which it has no handler.
        end = (lambda number, _: os._exit(128 + number)) if os.getpid() == 1 else signal.SIG_DFL
        self._previous = {number: signal.signal(number, end) for number in _SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def call(self, stop: Callable[[], None]) -> None:
        def handle(*_: object) -> None:
            self.received_at = self.received_at or time.monotonic()
            stop()
            if time.monotonic() - self.received_at > _STUCK_SECONDS:
                # A dead disk, say. One more signal is then as a crash, which loses little.
                os._exit(1)

        for number in _SIGNALS:
            signal.signal(number, handle)

    def leave_soon(self, exit_status: int, *, has_plugins: bool) -> None:
        """Everything is stored. After a signal, do not wait for batches or for libraries to unload.

        Plugins get a moment to end as Python programs do, since they may have files open.
        """
        if self.received_at is not None:
            sys.stdout.flush()
            if not has_plugins:
                os._exit(exit_status)
            wait = self.received_at + _PLUGIN_SECONDS - time.monotonic()
            timer = threading.Timer(max(wait, 0.1), os._exit, [exit_status])
            timer.daemon = True
            timer.start()
