"""`LiveReader` with its settings as keywords."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..session import DecodeOptions
from . import reader
from .packets import Timer


class LiveReader(reader.LiveReader):
    """A `LiveReader` that makes its own options."""

    def __init__(
        self,
        location: Path | str,
        *,
        on_ready: Callable[[], None],
        pacer: Timer,
        loop: bool = False,
        **settings: Any,
    ) -> None:
        options = DecodeOptions(**settings)
        super().__init__(location, options, on_ready=on_ready, timer=pacer, loop=loop)
