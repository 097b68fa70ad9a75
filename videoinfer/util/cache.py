"""Files that are slow to make, and writes that are never seen half done."""

import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import platformdirs

from ..errors import ModelError

_POLL_SECONDS = 0.1


def cache_folder(kind: str) -> Path:
    return Path(
        os.environ.get("VIDEOINFER_CACHE") or platformdirs.user_cache_dir("videoinfer"), kind
    )


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def cache_path(kind: str, name: str, key: object) -> Path:
    """The repr of `key` must cover everything that the content depends on."""
    return cache_folder(kind) / hashlib.sha256(repr(key).encode()).hexdigest()[:24] / name


def cached_file(
    kind: str,
    name: str,
    key: object,
    make: Callable[[], bytes],
    while_waiting: Callable[[], None] = lambda: None,
) -> Path:
    """The file at `cache_path`, made if it is not there, by one process while others wait.

    `while_waiting` is called now and then, and may end the wait by raising.
    """
    path = cache_path(kind, name, key)
    if path.exists():
        return path
    with locked(path.parent.name, while_waiting):
        if not path.exists():
            content = make()
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content)
            except OSError as error:
                advice = "Set VIDEOINFER_CACHE to a writable folder."
                raise ModelError(f"cannot write {path}: {error.strerror}. {advice}") from error
    return path


@contextmanager
def locked(name: str, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Keep out all threads and processes that share the cache, if its folder can be locked."""
    with ExitStack() as lock:
        # Without a lock, the worst is that two do the work.
        with suppress(OSError):
            _take_lock(lock, cache_folder("locks") / name, while_waiting)
        yield


def _take_lock(stack: ExitStack, path: Path, while_waiting: Callable[[], None]) -> None:
    """It ends with the stack, or with the process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = stack.enter_context(path.open("ab"))
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        while_waiting()
        time.sleep(_POLL_SECONDS)
