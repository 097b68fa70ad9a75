"""A cache on disk for what only saves time: whatever goes wrong with it, the work is done again.

Note [Never a stale answer]: an entry is found by a hash of its key, of the source of the packages
that work such things out, and of the versions of Python and of every installed library. So a key
needs to name only the inputs, and those by their content, never by a path or a time.
"""

import hashlib
import logging
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .cache import cache_folder

log = logging.getLogger(__name__)

# An entry is a CRC-32 of its name and content, and then the content.
_VERSION, _HEADER_BYTES = 1, 4
_MAX_BYTES = 4 * 2**30
# What any entry counts for, which bounds their number too.
_MIN_ENTRY_BYTES = 2**19
# Results may be going to the same disk.
_MIN_FREE_BYTES = 2 * 2**30
_PACKAGES = "engines", "models"


def memoized(key: object, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key, in any process. See Note [Never a stale answer]."""
    if (content := recall(key)) is None:
        remember(key, content := make())
    return content


def recall(key: object) -> bytes | None:
    """None if there is no such entry, or it is damaged. Keys are equal if their reprs are."""
    path = _path(key)
    try:
        with path.open("rb", buffering=0) as file:
            header, content = file.read(_HEADER_BYTES), file.readall()
    except OSError:
        return None
    if header != _header(path, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def remember(key: object, content: bytes) -> None:
    """Store an entry if there is room, in place of those that have been unused for longest."""
    path = _path(key)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(path.parent).free
        if len(content) > min(_MAX_BYTES // 2, free - _MIN_FREE_BYTES):
            return
        # No fsync, which would take longer than the work: the header shows what a crash has cut.
        with temporary.open("wb") as file:
            file.writelines([_header(path, content), content])
        temporary.replace(path)
        _evict(path.parent)
    except OSError as error:
        log.debug("cannot write to the cache: %s", error)
        with suppress(OSError):
            temporary.unlink()


def _header(path: Path, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(_HEADER_BYTES)


def _path(key: object) -> Path:
    name = hashlib.sha256(repr((_VERSION, _SOFTWARE, key)).encode()).hexdigest()
    return cache_folder("memo") / name


def _evict(folder: Path) -> None:
    """Other processes may be doing the same. A killed writer's file goes like any other."""
    entries = []
    with os.scandir(folder) as listing:
        for entry in listing:
            with suppress(FileNotFoundError):
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.name))
    room = _MAX_BYTES
    for _, size, name in sorted(entries, reverse=True):
        room -= max(size, _MIN_ENTRY_BYTES)
        if room < 0:
            (folder / name).unlink(missing_ok=True)


def _software() -> str:
    """Installers put a library's version into a folder's name, which is far quicker to list."""
    digest, root = hashlib.sha256(sys.version.encode()), Path(__file__).parent.parent
    for file in sorted(file for name in _PACKAGES for file in (root / name).rglob("*.py")):
        digest.update(file.read_bytes())
    for folder in sys.path:
        with suppress(OSError):
            names = sorted(os.listdir(folder or "."))  # noqa: PTH208
            for name in (name for name in names if name.endswith((".dist-info", ".egg-info"))):
                digest.update(os.fsencode(name))
    return digest.hexdigest()


# Now, since an upgrade may replace the files under a server that goes on running the old ones.
_SOFTWARE = _software()
