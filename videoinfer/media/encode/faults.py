"""Turns what goes wrong in a writer into OutputError."""

from __future__ import annotations

from types import TracebackType

import av

from ...errors import OutputError


class Guard:
    """Surrounds each of a writer's calls. After one has failed, all fail: frames are missing."""

    def __init__(self, target: object) -> None:
        self._target = target
        self.failure: str | None = None

    def __enter__(self) -> None:
        if self.failure:
            raise OutputError(self.failure)

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, OSError | av.FFmpegError):
            self.failure = f"cannot write {self._target}: {error.strerror or error}"
            raise OutputError(self.failure) from error

    def shut(self) -> None:
        self.failure = self.failure or f"cannot write {self._target}: it has been closed"
