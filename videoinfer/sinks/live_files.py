"""Tells live sources' output from all else in a folder, so that only it is served and deleted.

Note [Whose file]: a name alone proves nothing, since users copy results, and a file source may be
named like a camera's segment. So a file counts only if its path is exactly what a known camera
would write, and no link leads to it. A camera is known by its history or, in older folders, by a
file of records that name it as their source.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec

from ..sources.names import (
    CLIPS_ENDING,
    CROPS_ENDING,
    MAX_NAME_BYTES,
    TABLE_ENDING,
    THUMBNAIL_STEM,
    THUMBNAILS_ENDING,
    VIDEO_ENDING,
)
from ..sources.spec import SourceSpec
from ..stats import Seconds
from .history import has_history, history_folder, latest_records
from .output_dir import OutputDir

# Records, tables and recordings lie side by side, and are rotated. The others have a folder each.
FileGroup = Literal["segments", "clips", "crops", "thumbnails"]
_FOLDERS = {"clips": CLIPS_ENDING, "crops": CROPS_ENDING, "thumbnails": THUMBNAILS_ENDING}
RECORDS_ENDING, CROP_ENDING = ".jsonl", ".jpg"
_STAMP = r"([0-9]{8}T[0-9]{6}Z)"
_SEGMENT_ENDINGS = RECORDS_ENDING, VIDEO_ENDING, TABLE_ENDING, f"{TABLE_ENDING}.part"
_PATTERNS: dict[FileGroup, re.Pattern[str]] = {
    "segments": re.compile(rf"(.+)\.{_STAMP}({'|'.join(map(re.escape, _SEGMENT_ENDINGS))})"),
    "clips": re.compile(rf"(.+){re.escape(CLIPS_ENDING)}/{_STAMP}(?:-[0-9]+)*(\.mp4)"),
    "crops": re.compile(rf"(.+){re.escape(CROPS_ENDING)}/{_STAMP}-[0-9]+-[0-9]+(\.jpg)"),
    "thumbnails": re.compile(
        rf"(.+){re.escape(THUMBNAILS_ENDING)}/{_STAMP}-{THUMBNAIL_STEM}(\.jpg)"
    ),
}
_NOT_THERE = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG, errno.ENXIO
_SOURCE = re.compile(rb'\s*\{\s*"source"\s*:\s*("(?:[^"\\]|\\.)*")')
# Room for the longest name, however it is escaped.
_HEAD_BYTES = 8 * MAX_NAME_BYTES
_TAIL_BYTES = 2**18


class LiveFile(NamedTuple):
    """What the path of a file below the output folder says. `start` is in seconds since 1970."""

    start: float
    path: str
    camera: str
    ending: str


def bytes_on_disk(status: os.stat_result) -> int:
    """A small file takes a whole block."""
    return max(status.st_size, status.st_blocks * 512)


class LiveRecord(msgspec.Struct, gc=False):
    """A live source's record, without its objects."""

    source: str
    frame: int
    wall_time: Seconds
    events: tuple[dict[str, Any], ...] = ()


_decode = msgspec.json.Decoder(LiveRecord).decode


def record_of(camera: str, line: bytes) -> LiveRecord | None:
    """None if the line is damaged, or is not that camera's."""
    try:
        record = _decode(line)
    except (ValueError, RecursionError):
        return None
    return record if record.source == camera else None


def parse_path(path: str, groups: Collection[FileGroup] = tuple(_PATTERNS)) -> LiveFile | None:
    for group in groups:
        if match := _PATTERNS[group].fullmatch(path):
            try:
                start = datetime.fromisoformat(match[2]).timestamp()
            except ValueError:
                return None
            return LiveFile(start, path, match[1], match[3])
    return None


class LiveFiles:
    """The files that live sources have written into a folder. See Note [Whose file].

    `owned` and `open` are safe from any thread, and the rest is for one at a time.

    Args:
        sources: Gives sources whose own files `scan` leaves out.

    Attributes:
        latest: For each camera, the file of records that it wrote last, as of `read_histories`.
    """

    def __init__(
        self, folder: OutputDir, sources: Callable[[], Iterable[SourceSpec]] = tuple
    ) -> None:
        self.folder, self._sources = folder, sources
        self.latest: dict[str, str] = {}
        self._cameras: set[str] = set()
        self._history_stamps: dict[str, tuple[int, int]] = {}

    def read_histories(self) -> None:
        """Those that have changed."""
        with suppress(OSError), os.scandir(history_folder(self.folder)) as entries:
            for entry in entries:
                if entry.name.endswith(".json"):
                    stamp = entry.inode(), entry.stat().st_mtime_ns
                    if self._history_stamps.get(entry.name) != stamp:
                        self._history_stamps[entry.name] = stamp
                        self._note(Path(entry.path))

    def _note(self, history_path: Path) -> None:
        if found := latest_records(history_path):
            camera, records = found
            self._cameras.add(camera)
            if records:
                self.latest[camera] = records

    def discover(self) -> Iterator[None]:
        """Look through the whole folder for cameras with no history. Yields between entries."""
        self.read_histories()
        folders = [""]
        while folders:
            for path, entry in self._entries(folders.pop()):
                if entry.is_dir(follow_symlinks=False):
                    if not (
                        entry.name.startswith(".") or entry.name.endswith(tuple(_FOLDERS.values()))
                    ):
                        folders.append(path)
                elif path.endswith(RECORDS_ENDING) and (file := parse_path(path, ["segments"])):
                    with suppress(OSError):
                        if file.camera not in self._cameras and self.source_of(path) == file.camera:
                            self._cameras.add(file.camera)
                yield

    def scan(self, group: FileGroup) -> Iterator[tuple[LiveFile, os.stat_result] | None]:
        """In no order. It gives None for each other entry, so that a caller can pause anywhere."""
        self.read_histories()
        if group == "segments":
            folders = {camera.rpartition("/")[0] for camera in self._cameras}
        else:
            folders = {camera + _FOLDERS[group] for camera in self._cameras}
        inputs = set(self._inputs())
        for folder in folders:
            for path, entry in self._entries(folder):
                found, file = None, None if path in inputs else parse_path(path, [group])
                if file and file.camera in self._cameras and not self._is_a_files(file):
                    with suppress(OSError):
                        if entry.is_file(follow_symlinks=False):
                            found = file, entry.stat(follow_symlinks=False)
                yield found

    def _inputs(self) -> Iterator[str]:
        """The sources' files that may be a live source's output, as paths from the folder."""
        folder = os.path.realpath(self.folder.path)
        for source in self._sources():
            if isinstance(source.location, Path):
                for part in [part.name for part in source.parts] or [""]:
                    if re.search(_STAMP, part or source.location.name):
                        yield os.path.relpath(os.path.realpath(source.location / part), folder)

    def owned(self, path: str) -> LiveFile | None:
        """By its path alone, which may be any text."""
        file = parse_path(path)
        if not file or self._is_a_files(file) or not _is_plain(path):
            return None
        is_known = file.camera in self._cameras or has_history(self.folder, file.camera)
        return file if is_known else None

    def _is_a_files(self, file: LiveFile) -> bool:
        return file.path.removesuffix(file.ending) in self.folder.file_sources

    def open(self, path: str) -> BinaryIO | None:
        """None unless it is a regular file that no link leads to. Raises OSError."""
        below, _, name = path.rpartition("/")
        try:
            with self.directory(below) as parent:
                # Opening a pipe would wait for its writer.
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                descriptor = os.open(name, flags, dir_fd=parent)
        except OSError as error:
            if error.errno in _NOT_THERE:
                return None
            raise
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return os.fdopen(descriptor, "rb")
        os.close(descriptor)
        return None

    def status(self, path: str) -> os.stat_result | None:
        """None unless it is a regular file that no link leads to."""
        with suppress(OSError):
            if file := self.open(path):
                with file:
                    return os.fstat(file.fileno())
        return None

    def source_of(self, path: str) -> str | None:
        """Whose records a file begins with. None if it is damaged, or is not there."""
        if file := self.open(path):
            with file, suppress(ValueError):
                if match := _SOURCE.match(file.read(_HEAD_BYTES)):
                    return msgspec.json.decode(match[1], type=str)
        return None

    def duration(self, camera: str, path: str) -> float | None:
        """The seconds from a file's first record to its last, if they can be read."""
        with suppress(OSError):
            if file := self.open(path):
                with file:
                    first = record_of(camera, file.readline(_TAIL_BYTES))
                    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                    tail = (record_of(camera, line) for line in reversed(file.readlines()))
                    if first and (last := next(filter(None, tail), None)):
                        return max(0, last.wall_time - first.wall_time)
        return None

    @contextmanager
    def directory(self, path: str) -> Iterator[int]:
        """A descriptor of a folder below the output folder, reached through no link."""
        flags = os.O_RDONLY | os.O_DIRECTORY
        descriptor = os.open(self.folder.path, flags)
        try:
            if path and not _is_plain(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            for part in filter(None, path.split("/")):
                outer = descriptor
                descriptor = os.open(part, flags | os.O_NOFOLLOW, dir_fd=outer)
                os.close(outer)
            yield descriptor
        finally:
            os.close(descriptor)

    def _entries(self, folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        prefix = folder and f"{folder}/"
        with suppress(OSError), self.directory(folder) as parent, os.scandir(parent) as entries:
            for entry in entries:
                yield prefix + entry.name, entry


def _is_plain(path: str) -> bool:
    """Relative, and with no part that is hidden or leads up."""
    is_text = not re.search(r"[\0\ud800-\udfff]", path)
    return is_text and all(part[:1] not in ("", ".") for part in path.split("/"))
