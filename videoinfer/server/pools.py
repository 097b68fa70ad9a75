"""The threads that work for the event loop. See Note [The pipeline comes first]."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Outcome = TypeVar("Outcome")
Arguments = TypeVarTuple("Arguments")


class Pools:
    """One for each kind of work, so that a flood of one kind holds up no other."""

    def __init__(self) -> None:
        self.reports = ThreadPoolExecutor(2, "videoinfer-reports")
        self.removals = ThreadPoolExecutor(1, "videoinfer-removals")
        self.encoder = ThreadPoolExecutor(1, "videoinfer-encoder")
        self.images = ThreadPoolExecutor(2, "videoinfer-images")

    def close(self) -> None:
        for pool in (self.reports, self.removals, self.encoder, self.images):
            pool.shutdown(cancel_futures=True)


async def on(
    pool: Executor, function: Callable[[*Arguments], Outcome], *arguments: *Arguments
) -> Outcome:
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
