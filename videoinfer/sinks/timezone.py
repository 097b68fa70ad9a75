"""The time zone of an output folder, which is known also while it has no summary."""

from pathlib import Path

import msgspec

from ..errors import writing
from ..util.cache import write_atomically
from ..util.timezones import DEFAULT_TIMEZONE
from .output_dir import STATE_FOLDER, Versioned, read_versioned

TIMEZONE_FORMAT = 1
_FILE = Path(STATE_FOLDER, "timezone.json")


class _Stored(Versioned):
    """The content of the file."""

    timezone: str


def store_timezone(folder: Path, name: str) -> None:
    """As a job or a server starts. The default zone needs no file."""
    with writing(path := folder / _FILE):
        if name == DEFAULT_TIMEZONE:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, msgspec.json.encode(_Stored(TIMEZONE_FORMAT, name)))


def read_timezone(folder: Path) -> str:
    """The IANA name of the latest run's zone. Raises OutputError if its file is damaged."""
    stored = read_versioned(folder / _FILE, _Stored, TIMEZONE_FORMAT)
    return stored.timezone if stored else DEFAULT_TIMEZONE
