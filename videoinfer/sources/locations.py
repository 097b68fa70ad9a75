"""From a location as it was typed to a path or a URL."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import SourceError
from ..util.urls import check_url, file_url_path, is_mistyped_url, is_url

Location = str | os.PathLike[str]


def local_path(location: Location, folder: Path | None = None) -> Path:
    """The absolute path for a `file://` URL or a path, which starts from `folder` if relative."""
    text = os.fspath(location)
    if in_url := file_url_path(text):
        text = in_url
    elif is_url(text):
        # The rest of a URL may hold a password.
        scheme = text.partition("://")[0]
        raise SourceError(f"{scheme}:// sources are not supported here: give a file or a folder")
    if not text:
        raise SourceError("a source's path is empty")
    if "\0" in text:
        raise SourceError("a source's path has a NUL character")
    # No shell has seen a path that comes from a list.
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    path = folder / path if folder else path.absolute()
    if is_mistyped_url(text) and not os.path.lexists(path):
        raise SourceError(
            "a source is neither a file nor a URL such as rtsp://user:password@host/path "
            "(it is not shown, since it may hold a password)"
        )
    return path


def locate(location: Location, folder: Path | None = None) -> Path | str:
    """An absolute path, or a URL that has been checked."""
    if isinstance(location, str) and is_url(location) and not file_url_path(location):
        return check_url(location)
    return local_path(location, folder)
