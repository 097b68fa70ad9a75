"""Errors as a server's clients see them."""

from ..errors import VideoInferError, describe_error, describe_failure
from ..util.urls import redact


class HttpError(VideoInferError):
    """An expected failure that has an HTTP status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[type["HttpError"], tuple[int, str]]:
        return HttpError, (self.status, str(self))


def explain(error: BaseException) -> str:
    """A message that is fit to show, also for what a plugin raises."""
    expected = isinstance(error, VideoInferError | MemoryError)
    text = describe_error(error) if expected else describe_failure(error, type(error).__name__)
    return redact(text).encode(errors="replace").decode()
