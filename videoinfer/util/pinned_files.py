"""Reads scripts and plugins as they once were, so that another process can make the same graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_contents = ContextVar[dict[Path, bytes]]("contents")


@contextmanager
def pinned(contents: dict[Path, bytes]) -> Iterator[None]:
    """On this thread, `read_pinned` takes the files that `contents` has, and adds the others."""
    token = _contents.set(contents)
    try:
        yield
    finally:
        _contents.reset(token)


def read_pinned(path: Path, max_bytes: int = -1) -> bytes:
    """Outside `pinned`, it only reads the file. Raises OSError."""
    contents = _contents.get({})
    if path not in contents:
        with path.open("rb") as file:
            contents[path] = file.read(max_bytes)
    return contents[path]
