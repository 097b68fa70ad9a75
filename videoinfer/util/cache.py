"""Files that are slow to make, and writes that are never seen half done."""

import hashlib
import os
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import platformdirs

from ..errors import ModelError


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


def cached_file(kind: str, name: str, key: object, make: Callable[[], bytes]) -> Path:
    """The file at `cache_path`, made if it is not there."""
    path = cache_path(kind, name, key)
    if not path.exists():
        content = make()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        except OSError as error:
            raise ModelError(
                f"cannot write {path}: {error.strerror}. Set VIDEOINFER_CACHE to a writable folder."
            ) from error
    return path
