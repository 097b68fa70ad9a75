"""What a file's header says of its start and length."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen
from typing import TypeVar

import av
from av.container import InputContainer
from PIL import Image, JpegImagePlugin

from ...errors import SourceError
from ...sources.clock import StatedTime
from ...sources.discovery import is_still
from ...sources.names import printable
from ...sources.start_times import HeaderReaders
from ...util.process import start_helper
from .demuxer import OPEN_ARGUMENTS

# Apple's key comes first: it survives an export, and has the UTC offset.
_START_KEYS = "com.apple.quicktime.creationdate", "creation_time", "modification_date"
# A clock that was never set counts from 1904, 1970 or 1980.
_FIRST_YEAR = 1990
_TIMEOUT_SECONDS = 120
_EXIF, _TAKEN, _OFFSET, _FRACTION = 0x8769, 0x9003, 0x9011, 0x9291
_BAD_EXIF = SyntaxError, ValueError, struct.error, Image.DecompressionBombError

_T = TypeVar("_T")


@contextmanager
def _header(path: Path) -> Iterator[InputContainer]:
    """Open it with no codec allowed, which is quick. Raises OSError or FFmpegError."""
    if not path.is_file():
        raise FileNotFoundError
    with path.open("rb", buffering=0) as file:
        options = {"fd": str(file.fileno()), "protocol_whitelist": "fd", "codec_whitelist": "none"}
        with av.open("fd:", "r", container_options=options, **OPEN_ARGUMENTS) as container:
            yield container


def stated_length(path: Path) -> float | None:
    """A video's duration in seconds, by its header."""
    if not is_still(path):
        with suppress(OSError, av.FFmpegError, IndexError), _header(path) as container:
            video = container.streams.video[0]
            own = float((video.duration or 0) * (video.time_base or 0))
            return own or (container.duration or 0) / 1e6 or None
    return None


def creation_time(path: Path) -> StatedTime | None:
    """None for a file that cannot be read. Raises SourceError if it states no credible time."""
    try:
        text = _exif_time(path) if is_still(path) else _container_time(path)
    except (OSError, av.FFmpegError):
        return None
    problem = "has no creation time"
    if text:
        problem = f"has the creation time {text[:40]!r}, which cannot be right"
        with suppress(ValueError):
            moment = datetime.fromisoformat(text.strip())
            if _FIRST_YEAR <= moment.year <= datetime.now().year + 1:
                return StatedTime(path, moment, 0 if moment.microsecond else 1, path.stem)
    raise SourceError(
        f"{printable(str(path))} {problem}. Put its start into its name, and give --clock a pattern"
    )


def _container_time(path: Path) -> str | None:
    with _header(path) as container:
        tables = [container.metadata, *(stream.metadata for stream in container.streams.video)]
    tables = [{key.lower(): value for key, value in table.items()} for table in tables]
    return next((table[key] for key in _START_KEYS for table in tables if table.get(key)), None)


def _exif_time(path: Path) -> str | None:
    if not path.is_file():
        raise FileNotFoundError
    try:
        with _open_image(path) as image:
            tags = image.getexif().get_ifd(_EXIF)
    except _BAD_EXIF:
        return None
    taken, fraction, offset = (
        str(tags.get(tag, "")).strip("\0 :") for tag in (_TAKEN, _FRACTION, _OFFSET)
    )
    return taken and f"{taken.replace(':', '-', 2)}.{fraction or 0}{offset}"


def _open_image(path: Path) -> Image.Image:
    # `Image.open` refuses a phone's 200 megapixels, although a JPEG's EXIF needs no decoding.
    with suppress(SyntaxError):
        return JpegImagePlugin.JpegImageFile(path)
    return Image.open(path)


HEADER_READERS = HeaderReaders(creation_time, stated_length)


class HeaderProcess:
    """Reads headers for a job's coordinator, in a child process that starts on first use.

    A file that crashes or hangs that process counts as unreadable.
    """

    def __init__(self) -> None:
        self._helper: tuple[Popen[bytes], Connection] | None = None

    def __enter__(self) -> HeaderReaders:
        return HeaderReaders(partial(self.call, creation_time), partial(self.call, stated_length))

    def __exit__(self, *_: object) -> None:
        if self._helper:
            (process, connection), self._helper = self._helper, None
            process.kill()
            process.wait()
            connection.close()

    def call(self, read: Callable[[Path], _T], path: Path) -> _T | None:
        _, connection = self._helper = self._helper or start_helper(_serve)
        try:
            connection.send((read, path))
            if not connection.poll(_TIMEOUT_SECONDS):
                raise TimeoutError
            answer: _T | SourceError = connection.recv()
        except (EOFError, OSError):
            self.__exit__()
            return None
        if isinstance(answer, SourceError):
            raise answer
        return answer


def _serve(connection: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            read, path = connection.recv()
            try:
                connection.send(read(path))
            except SourceError as error:
                connection.send(error)
