"""Tells any process which files are still being written, by a lock that ends with its writer."""

import fcntl
import io
from contextlib import suppress
from pathlib import Path


def lock_while_open(file: io.IOBase) -> None:
    """Keep retention away from a file that is open for writing, until it is closed."""
    # A file system without locks can still be written to.
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


def is_being_written(path: Path) -> bool:
    """Raises OSError, also if the file system has no locks and so cannot tell."""
    with path.open("rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError as error:
            cause = f"without file locks ({error.strerror}), it may still be written to"
            raise OSError(error.errno, cause) from error
    return False
