"""The answer to a request that cannot be met."""

from __future__ import annotations

from ..errors import VideoInferError


class Refusal(VideoInferError):
    """An expected failure that has an HTTP status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
