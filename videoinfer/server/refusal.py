"""The answer to a request that cannot be met."""

from __future__ import annotations

from ..errors import VideoInferError, describe_error, describe_failure
from ..util.urls import redact


class HttpError(VideoInferError):
    """An expected failure that has an HTTP status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def explain(error: Exception) -> str:
    """A message that is fit to show, also for what a plugin raises."""
    expected = isinstance(error, VideoInferError | MemoryError)
    text = describe_error(error) if expected else describe_failure(error, type(error).__name__)
    return redact(text).encode(errors="replace").decode()
