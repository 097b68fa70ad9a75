"""Where the page of `videoinfer search` lies. It has copies of thumbnails, so it goes with them."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

from ...errors import writing
from ...util.cache import cache_path

_NAME = "search.html"
# As its templates have them, within its first bytes.
_GENERATOR = b'<meta name="generator" content="videoinfer search">'
_EARLIEST_END = re.compile(rb'<meta name="videoinfer-earliest-end" content="([0-9]+)">')
_HEAD_BYTES = 256


def page_paths(folder: Path) -> tuple[Path, Path]:
    """In the folder, and in the cache for when it cannot be there."""
    return folder / _NAME, cache_path("search", _NAME, Path(os.path.realpath(folder)))


def earliest_end(path: Path) -> float | None:
    """Of the page's hits of live sources, or infinity if it has none. None for any other file."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if _GENERATOR in head:
                return float(found[1]) if (found := _EARLIEST_END.search(head)) else math.inf
    return None


def remove_page(folder: Path, ended_by: float = math.inf) -> None:
    """With a time, only if a live source's hit on it had ended by then. Raises OutputError."""
    for path in page_paths(folder):
        if (end := earliest_end(path)) is not None and end <= ended_by:
            with writing(path):
                path.unlink(missing_ok=True)
