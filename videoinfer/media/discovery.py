"""From what the user typed to a list of named files."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from ..errors import SourceError
from .sources import Source

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]

IMAGE_SUFFIXES = frozenset(".bmp .jpeg .jpg .png .tif .tiff .webp".split())
_SUFFIXES = IMAGE_SUFFIXES | frozenset(
    ".264 .265 .3g2 .3gp .asf .avi .dav .f4v .flv .h264 .h265 .hevc .ivf .m2t .m2ts .m2v .m4v "
    ".mjpeg .mjpg .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .vob .webm .wmv .y4m".split()
)


def local_path(location: Location) -> Path:
    text = os.fspath(location)
    if scheme := re.match(r"[A-Za-z][\w+.-]+://", text):
        # The rest of a URL may hold a password.
        raise SourceError(f"{scheme[0]} sources are not supported: give a file or a folder")
    if not text:
        raise SourceError("a source's path is empty")
    return Path(text).absolute()


def printable(name: str) -> str:
    """A file name as valid text, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")


class Names:
    """Gives out names that stay distinct on file systems that ignore letter case."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._uses

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            del self._uses[name.casefold()]

    def claim(self, wanted: str) -> str:
        folder, slash, file = wanted.rpartition("/")
        # Room for ".jsonl" and its kin within the 255 bytes that a file's name may have.
        wanted = folder + slash + file.encode()[-230:].decode(errors="ignore")
        name, path, key = wanted, PurePosixPath(wanted), wanted.casefold()
        while name in self:
            self._uses[key] += 1
            name = f"{wanted.removesuffix(path.suffix)}~{self._uses[key]}{path.suffix}"
        self._uses[name.casefold()] = 1
        return name


def find_sources(locations: Iterable[Location]) -> list[Source]:
    """Each file named and each video or image below each folder named, once.

    A file that is missing is listed all the same, so that it fails alone when it is opened.
    """
    paths = [local_path(location) for location in locations]
    names = Names()
    sources: dict[str, Source] = {}
    for path in paths:
        for name, file in _scan(path) if os.path.isdir(path) else [(path.name, path)]:
            if (key := os.path.normpath(file)) not in sources:
                sources[key] = Source(names.claim(printable(name)), file)
    if not any(os.path.lexists(source.location) for source in sources.values()):
        where = ", ".join(printable(str(path)) for path in paths) or "an empty list of sources"
        raise SourceError(f"found no video or image at {where}")
    return list(sources.values())


def _scan(folder: Path) -> Iterator[tuple[str, Path]]:
    def report(error: OSError) -> None:
        log.warning("Passed over %s: %s", printable(error.filename), error.strerror)

    visited: set[str] = set()
    for parent, folders, files in os.walk(folder, onerror=report, followlinks=True):
        # Links are followed, since data sets are often put together from them, but only once.
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            file = Path(parent, name)
            if not name.startswith(".") and file.suffix.lower() in _SUFFIXES:
                yield file.relative_to(folder).as_posix(), file
