"""Expected failures. Each message names what failed and, where there is one, the fix."""

import errno
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = Path(__file__).parent


class VideoInferError(Exception):
    """Base of every error that videoinfer raises on purpose."""


class SettingsError(VideoInferError, ValueError):
    """An argument, flag or model setting is not valid."""


class ModelError(VideoInferError, RuntimeError):
    """A model cannot be fetched, understood, built or run."""


class SourceError(VideoInferError, OSError):
    """A source cannot be found or read."""


class DeviceError(VideoInferError, RuntimeError):
    """A device or engine is absent or unusable."""


class CopyForbidden(DeviceError):
    """Zero copy is required, and pixels or tensors would have to cross between host and GPU."""


class OutputError(VideoInferError, OSError):
    """Results cannot be written."""


class UnsavableState(VideoInferError):
    """A rule keeps something that a checkpoint cannot hold."""


class UnreadableState(VideoInferError):
    """A checkpoint's state is damaged, or from another script or a later release."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error


def call_all(stages: Iterable[Callable[[], object]], failures: list[Exception]) -> None:
    """Call each whatever has failed, adding to `failures`, and then raise the first of those."""
    for stage in stages:
        try:
            stage()
        except Exception as error:
            failures.append(error)
    if failures:
        raise failures[0]


def is_disk_full(error: BaseException) -> bool:
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def describe_error(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        cause = f" ({error})" if str(error) else ""
        return f"memory ran out{cause}. Free some, or lower --open-sources or batch_size."
    return str(error)


def describe_failure(error: BaseException, origin: str = "") -> str:
    """`file:line: Kind: message` for an exception from a user's code, at its place in that code."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE)]
    if not theirs:
        return f"{origin}: {error}".removeprefix(": ")
    last = [frame for frame in theirs if frame.filename == theirs[0].filename][-1]
    return f"{Path(last.filename).name}:{last.lineno}: {type(error).__name__}: {error}"
