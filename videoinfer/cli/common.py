"""The flags that commands share, and how they report."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from ..engines import engine_names
from ..errors import VideoInferError, describe_error
from ..util.urls import hide_logins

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
    logger, handler = logging.getLogger("videoinfer"), _Handler()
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
