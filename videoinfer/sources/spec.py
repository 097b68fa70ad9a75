"""What identifies a source: its `SourceSpec`, its location, and its file's signature."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from ..errors import SettingsError, SourceError
from ..stats import Drawing
from ..util.local_cameras import camera_location
from ..util.urls import check_url, file_url_path, is_mistyped_url, is_url

Location = str | os.PathLike[str]
Pace = Literal["once", "loop"]
Params = Mapping[str, str | int | float | bool]

OTHER_TIME = "its time of modification differs (if it is a copy, make it with cp -p or rsync -a)"
GROWN = "it has grown"
SMALL_FILE_BYTES = 4 * 2**20
_END_BYTES = 2**16
_DISTINCTIVE_BYTES = 256


@dataclass(frozen=True, slots=True)
class FurtherTrack:
    """A file's further video track: the name of the main track's source, and its own number."""

    parent: str
    number: int


class Part(NamedTuple):
    """One of the files of a joined source.

    Attributes:
        name: In the source's folder.
        start_time: By the clock, in seconds since 1970, to within `resolution` seconds.
        missing_before: How many numbers its name's counter leaves out.
    """

    name: str
    start_time: float | None = None
    resolution: float = 1
    missing_before: int = 0


@dataclass(frozen=True, slots=True)
class SourceSpec:
    """A file or camera for a pipeline to read.

    Attributes:
        location: A `Path` for a file or a joined folder, absolute. A `str` for a local camera's
            device, or for a URL, which may hold a password.
        params: What the graph sees as `stream.params`.
        named: Whether the user chose the name.
        pace: For a file that is played as a camera: whether it plays "once" or in a "loop".
        track: None for the main track.
        drawings: The lines and zones that were drawn on the server's page.
        start_time: That of its first frame in seconds since 1970, unless its `parts` have theirs.
        parts: The files of a joined folder, in order.
        neighbours: The names of the next files in its folder, if they may continue it.
        is_arrays: Its frames come from Python, so it has no location and cannot be read again.
    """

    name: str
    location: Path | str = field(repr=False)
    params: Params = field(default_factory=dict)
    named: bool = False
    pace: Pace | None = None
    track: FurtherTrack | None = None
    drawings: tuple[Drawing, ...] = ()
    start_time: float | None = None
    parts: tuple[Part, ...] = field(default=(), repr=False)
    neighbours: tuple[str, ...] = ()
    is_arrays: bool = False

    @property
    def first_file(self) -> Path:
        """Of a file or a joined folder."""
        return Path(self.location, *(part.name for part in self.parts[:1]))

    @property
    def is_live(self) -> bool:
        return self.pace is not None or isinstance(self.location, str)

    @property
    def can_reread(self) -> bool:
        """If not, no later run completes its outputs, so a stop must."""
        return not (self.is_live or self.is_arrays)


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


def locate_source(location: Location | int, folder: Path | None = None) -> Path | str:
    """As `locate`, but it may also be a local camera."""
    if camera := camera_location(location, folder):
        return camera
    if not isinstance(location, str | os.PathLike):
        found = type(location).__name__
        raise SettingsError(f"a source is a path, a URL or a camera's number, not {found}")
    return locate(location, folder)


class FileSignature(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tells whether a file is still the one that was read, without reading a long one again.

    Attributes:
        digest: Covers a small file whole, and both ends of a larger one.
        end_digest: Covers only its end, which stays when a recorder rewrites its header.
        parts: For joined files, a few checksums of each so far. The rest is of the last of them.
        placed: Their names and times, if they are videos or are indexed. See `placed_parts`.
    """

    size: int
    modified_ns: int
    changed_ns: int
    digest: str
    end_digest: str | None = None
    parts: bytes = b""
    placed: bytes = b""

    @classmethod
    def of(cls, path: Path, size: int | None = None) -> Self:
        """With `size`, of only so many of its first bytes."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size if size is None else size
            if size <= SMALL_FILE_BYTES:
                content = file.read(size)
            else:
                content = file.read(_END_BYTES)
                file.seek(size - _END_BYTES)
                content += file.read(_END_BYTES)
        end = content[max(len(content) // 2, len(content) - _END_BYTES) :]
        digest, end_digest = (hashlib.sha256(part).hexdigest()[:32] for part in (content, end))
        # Space that a recorder has reserved looks the same in every file.
        is_distinctive = len(set(end[-_DISTINCTIVE_BYTES:])) > 1
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(size, *times, digest, end_digest if is_distinctive else None)

    def has_grown(self, path: Path) -> bool:
        """Whether the file is the same one with more behind it. Raises OSError."""
        if path.stat().st_size <= self.size:
            return False
        start = FileSignature.of(path, self.size)
        return start.digest == self.digest or start.end_digest == (self.end_digest or "")

    def difference(self, path: Path) -> str | None:
        """How the file differs from the one that was read. Raises OSError."""
        status = path.stat()
        if status.st_size != self.size:
            return f"its size was {self.size:,} bytes and is {status.st_size:,}"
        if (status.st_mtime_ns, status.st_ctime_ns) == (self.modified_ns, self.changed_ns):
            return None
        if FileSignature.of(path).digest != self.digest:
            return "its content differs"
        # Whole seconds, since that is all that some copies keep.
        is_same_time = status.st_mtime_ns // 10**9 == self.modified_ns // 10**9
        return None if is_same_time or self.size <= SMALL_FILE_BYTES else OTHER_TIME
