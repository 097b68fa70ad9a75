"""What all routes share: errors with a status, and the threads that work for the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar, TypeVarTuple

from ..errors import VideoInferError, describe_error, describe_failure
from ..util.threads import executor
from ..util.urls import redact

Outcome = TypeVar("Outcome")
Arguments = TypeVarTuple("Arguments")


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


class Pools:
    """An executor for each kind of work, so that a flood of one kind holds up no other.

    See Note [The pipeline comes first].
    """

    def __init__(self) -> None:
        self.reports = executor("reports", 2)
        self.removals = executor("removals", 1)
        self.encoder = executor("encoder", 1)
        self.images = executor("images", 2)

    def close(self) -> None:
        for pool in (self.reports, self.removals, self.encoder, self.images):
            pool.shutdown(cancel_futures=True)


async def on(
    pool: Executor, function: Callable[[*Arguments], Outcome], *arguments: *Arguments
) -> Outcome:
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
