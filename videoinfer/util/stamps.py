"""Tells whether files have been replaced, without reading them."""

import os
from collections.abc import Iterable
from pathlib import Path

# Each file with its size and the time of its last change.
Stamps = tuple[tuple[Path, int, int], ...]


def stamps(files: Iterable[Path]) -> Stamps:
    """Of those that exist."""
    found = ((file, file.stat()) for file in filter(os.path.isfile, files))
    return tuple((file.absolute(), status.st_size, status.st_mtime_ns) for file, status in found)


def are_unchanged(before: Stamps) -> bool:
    return stamps(file for file, _, _ in before) == before
